"""What a request's method and path ask for."""

import functools
import re
from typing import NamedTuple

from aiotf._formats.json_tensors import brief
from aiotf.serving._requests.errors import HttpError

RUNS = frozenset({"predict", "classify", "regress"})

_FIXED = {"/health": "health", "/metrics": "metrics", "/monitoring/prometheus/metrics": "metrics"}
_MODEL = re.compile(
    r"/v1/models/(?P<model>[^/:]+)(?:/versions/(?P<version>[0-9]{1,20})|/labels/(?P<label>[^/:]+))?"
    r"(?::(?P<run>predict|classify|regress)|/(?P<metadata>metadata))?",
    re.IGNORECASE | re.ASCII,
)


class Route(NamedTuple):
    action: str
    model: str = ""
    version: int | None = None
    label: str | None = None


@functools.lru_cache(maxsize=128)
def find_route(method: str, path: str, root: str, metrics_path: str | None) -> Route:
    """`root` is the mount point. Servers differ in whether `path` includes it, and in the slashes between the two."""
    below = [path.removeprefix(prefix) for prefix in (root, root.rstrip("/"), "")]
    route = next(filter(None, map(_match, below)), Route("metrics") if path == metrics_path else None)
    if route is None:
        raise HttpError(
            404, f"There is nothing at {brief(path)}. Use /v1/models/NAME[/versions/N or /labels/L]:predict."
        )
    allowed = ("POST",) if route.action in RUNS else ("GET", "HEAD")
    if method not in allowed:
        raise HttpError(405, f"{brief(path)} takes {allowed[0]}.", [(b"allow", ", ".join(allowed).encode())])
    return route


def _match(path: str) -> Route | None:
    if path in _FIXED:
        return Route(_FIXED[path])
    if match := _MODEL.fullmatch(path):
        action = (match["run"] or match["metadata"] or "status").lower()
        return Route(action, match["model"], int(match["version"]) if match["version"] else None, match["label"])
    return None
