"""What a request's method and path ask for."""

import functools
import re
from typing import NamedTuple

from aiotf._json_tensors import brief
from aiotf.serving._asgi import Refusal

RUNS = frozenset({"predict", "classify", "regress"})

_FIXED = {"/health": "health", "/metrics": "metrics", "/monitoring/prometheus/metrics": "metrics"}
_MODEL = re.compile(
    r"/v1/models/(?P<model>[^/:]+)(?:/versions/(?P<version>[0-9]{1,20}))?"
    r"(?::(?P<run>predict|classify|regress)|/(?P<metadata>metadata))?",
    re.IGNORECASE | re.ASCII,
)


class Route(NamedTuple):
    action: str
    model: str = ""
    version: int | None = None


@functools.lru_cache(maxsize=128)
def find_route(method: str, path: str) -> Route:
    if path in _FIXED:
        route = Route(_FIXED[path])
    elif match := _MODEL.fullmatch(path):
        action = (match["run"] or match["metadata"] or "status").lower()
        route = Route(action, match["model"], int(match["version"]) if match["version"] else None)
    else:
        raise Refusal(404, f"There is nothing at {brief(path)}. Use /v1/models/NAME[/versions/N]:predict.")
    allowed = ("POST",) if route.action in RUNS else ("GET", "HEAD")
    if method not in allowed:
        raise Refusal(405, f"{brief(path)} takes {allowed[0]}.", [(b"allow", ", ".join(allowed).encode())])
    return route
