"""Opens a session on a SavedModel."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from aiotf._core.job import Job
from aiotf._loading.diagnosis import check_checkpoint, check_ops_registered, with_kernel_remedy
from aiotf._loading.initialization import initialize
from aiotf._loading.model_files import find_folder, read_meta_graph
from aiotf._ops.libraries import OpLibraries, load_op_libraries
from aiotf._session.native_session import NativeSession
from aiotf._util.checks import c_string, require_path, unreadable
from aiotf._values.config import Config, parse_message
from aiotf.errors import (
    ClosedError,
    DataLossError,
    Error,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
)
from aiotf.executor import Pool

Tags: TypeAlias = "str | Iterable[str] | None"


@dataclass(frozen=True)
class Opened:
    runtime: NativeSession
    folder: Path
    meta_graph: Any  # without its GraphDef
    initializers: list[str]  # the operations that have given variables and tables their values


class Source:
    """Where a SavedModel comes from, and how it is opened. Made on the loop, so it touches no file."""

    def __init__(
        self, path: str | os.PathLike[str], tags: Tags, config: Any, target: str, op_libraries: OpLibraries
    ) -> None:
        self.path = require_path("path", path)
        self.tags = None if tags is None else _as_tags(tags)
        self.target = target
        self.op_libraries = as_list("op_libraries", op_libraries or ())
        self.config = parse_message("config", config, "ConfigProto")
        if not isinstance(config, Config):
            self.config.allow_soft_placement = True

    def open(self, job: Job, pool: Pool, kind: str) -> Opened:
        """On a worker. The caller must close the runtime."""
        try:
            return self._open(job, pool, kind)
        except Error as error:
            raise with_kernel_remedy(error) from None
        except OSError as error:
            raise unreadable(error.filename or self.path, error) from None
        except MemoryError:
            raise ResourceExhaustedError(f"The {kind} at {self.path} does not fit in memory.") from None

    def _open(self, job: Job, pool: Pool, kind: str) -> Opened:
        folder = find_folder(self.path)
        meta_graph = read_meta_graph(folder, self.tags)
        load_op_libraries(self.op_libraries)
        op_types = check_ops_registered(meta_graph.graph_def, folder)
        graph_bytes = len(meta_graph.graph_def)
        meta_graph.ClearField("graph_def")
        if job.stopped:
            raise ClosedError(f"Loading {folder} was stopped.")
        runtime = NativeSession(None, pool, self.config, self.target, f"{kind} at {folder}")
        with aborted_on_failure(runtime):
            try:
                runtime.load(job, folder, meta_graph.meta_info_def.tags, op_types, graph_bytes)
                check_checkpoint(runtime.graph, meta_graph, folder)
                return Opened(runtime, folder, meta_graph, initialize(job, runtime, meta_graph, folder))
            except (OutOfRangeError, DataLossError) as error:
                raise DataLossError(f"The model's files are damaged or cut short: copy them again. {error}") from None


@contextlib.contextmanager
def aborted_on_failure(runtime: NativeSession) -> Iterator[None]:
    try:
        yield
    except BaseException:
        runtime.lifetime.abort()
        runtime.lifetime.freed.wait()  # nothing else knows of it yet, so no close would wait for it
        raise


def as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, (str, os.PathLike)):
        return [values]
    if not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{name} must be a string or a list, not {values!r}.")
    return list(values)


def _as_tags(tags: Any) -> list[str]:
    given = as_list("tags", tags.split(",") if isinstance(tags, str) else tags)
    for tag in given:
        c_string("A tag", tag)
    return [tag.strip() for tag in given if tag.strip()]
