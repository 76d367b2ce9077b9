"""What to serve under one name, and the checks of the app's settings."""

import inspect
import math
import numbers
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from aiotf import Batching, CallInfo, Executor, Model, Operation, Output
from aiotf._formats.json_tensors import brief
from aiotf.errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Unpack

LARGEST_VERSION = 2**63 - 1


class LoadOptions(TypedDict, total=False):
    """The keywords of `Model.load` and `Model.from_graph`, for type checkers."""

    tags: str | Iterable[str] | None
    inputs: Mapping[str, str | Output]
    outputs: Mapping[str, str | Output]
    defaults: Mapping[str, Any] | None
    init: str | Operation | Iterable[str | Operation | Output]
    config: Any
    target: str
    executor: Executor | None
    batching: Batching | None
    op_libraries: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
    warmup: Any
    check_shapes: bool
    diagnose: bool
    optimize: bool
    precision: Literal["float32", "bfloat16"]
    on_call: Callable[[CallInfo], object] | None


class ModelSettings(LoadOptions, total=False):
    timeout: float | None
    max_pending: int | None


@dataclass(init=False)
class ModelConfig:
    """A model for `create_app`: its folder, which of the versions in it serve, and settings of its own.

    path: a folder of numbered versions, or one model. It may be a URL that `Model.load` takes.
    latest: serve this many of the highest versions. The default is 1.
    versions: serve these instead, or "all".
    labels: other names for versions, such as `{"stable": 1, "canary": 2}`.
    settings: `timeout`, `max_pending` and keywords for loading, in place of the app's.
    """

    path: str
    latest: int | None
    versions: frozenset[int] | None
    labels: Mapping[str, int]
    settings: Mapping[str, Any]

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        latest: int | None = None,
        versions: Collection[int] | Literal["all"] | None = None,
        labels: Mapping[str, int] | None = None,
        **settings: "Unpack[ModelSettings]",
    ) -> None:
        if not isinstance(path, (str, os.PathLike)) or path == "" or "\0" in os.fsdecode(path):
            raise InvalidArgumentError(f"A model must be an aiotf.Model or a path, not {brief(path)}.")
        self.path = absolute(os.fsdecode(path), os.curdir)
        self.latest = self.versions = None
        if versions is None:
            self.latest = 1 if latest is None else _whole("latest", latest, 1)
        elif latest is not None:
            raise InvalidArgumentError("Give either latest= or versions=, not both.")
        elif not isinstance(versions, str) and isinstance(versions, Collection) and len(versions):
            self.versions = frozenset(_whole("A version", number, 0) for number in versions)
        elif not isinstance(versions, str) or versions != "all":
            raise InvalidArgumentError(f'versions must list one or more numbers or be "all", not {brief(versions)}.')
        if not isinstance(labels, Mapping | None):
            raise InvalidArgumentError(f"labels must map names to versions, not be {brief(labels)}.")
        self.labels = {
            require_name("version", label): _whole("A label's version", number, 0)
            for label, number in (labels or {}).items()
        }
        for label, number in self.labels.items():
            if self.versions is not None and number not in self.versions:
                raise InvalidArgumentError(
                    f"The label {label!r} is for version {number}, but the versions are {sorted(self.versions)}."
                )
        self.settings = require_settings("ModelConfig", settings)


def absolute(path: str, folder: str) -> str:
    """A relative path starts from `folder`. A URL stays as it is."""
    if "://" in path:
        return path
    path = os.path.join(folder, os.path.expanduser(path))
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def require_name(kind: str, name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or not name.strip(".") or set(name) & set("/:"):
        raise InvalidArgumentError(f"{brief(name)} cannot name a {kind} in a URL. Use text without / and :.")
    return name


def require_limit(name: str, value: float | None) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value > 0:
        raise InvalidArgumentError(f"{name} must be a number above 0, not {brief(value)}.")
    return value


def require_settings(function: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check the settings that a model may have for itself. A limit of None comes back as infinity."""
    limits = {name: require_limit(name, settings[name]) for name in ("timeout", "max_pending") if name in settings}
    known = inspect.signature(opener(settings)).parameters.keys() - {"path", "graph"}
    if unknown := settings.keys() - known - limits.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    return {**settings, **limits}


def opener(settings: Mapping[str, Any]) -> Callable[..., Awaitable[Model]]:
    return Model.from_graph if "inputs" in settings or "outputs" in settings else Model.load


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= LARGEST_VERSION:
        raise InvalidArgumentError(f"{name} must be a whole number from {least} up, not {brief(value)}.")
    return int(value)
