"""Opens a session on a SavedModel, or on a Keras file or a URL that it first turns into a local one."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from aiotf._core.job import Job
from aiotf._loading import keras_files
from aiotf._loading.checkpoint_files import reading_variables
from aiotf._loading.diagnosis import check_checkpoint, check_ops_registered, with_kernel_remedy
from aiotf._loading.initialization import initialize
from aiotf._loading.model_files import find_folder, read_meta_graph
from aiotf._loading.remote_models import download_model
from aiotf._loading.scratch import OUT_OF_SPACE, Scratch
from aiotf._loading.urls import Url, require_location
from aiotf._ops.libraries import OpLibraries, load_op_libraries
from aiotf._session.native_session import NativeSession
from aiotf._util.checks import c_string, is_file, unreadable
from aiotf._values.config import Config, parse_message
from aiotf.errors import (
    ClosedError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from aiotf.executor import Pool

Tags: TypeAlias = "str | Iterable[str] | None"


@dataclass(frozen=True)
class Opened:
    """A session whose variables and tables have their values, and what is known of the model that it runs."""

    runtime: NativeSession
    folder: Path  # as users know the model: its folder, file or URL
    files: Path | None  # the local folder with its assets, or None if it is no SavedModel
    meta_graph: Any  # without its GraphDef
    initializers: list[str]  # the operations that have given variables and tables their values


class ModelSource:
    """Where a model comes from, and how it is opened. Made on the loop, so it touches no file."""

    def __init__(
        self, path: str | os.PathLike[str], tags: Tags, config: Any, target: str, op_libraries: OpLibraries
    ) -> None:
        self.path = require_location("path", path)
        self.tags = None if tags is None else _as_tags(tags)
        self.target = target
        self.op_libraries = as_list("op_libraries", op_libraries or ())
        self.config = parse_message("config", config, "ConfigProto")
        if not isinstance(config, Config):
            self.config.allow_soft_placement = True

    def open(self, job: Job, pool: Pool, kind: str) -> Opened:
        """On a worker. The caller must close the runtime. `kind` is what messages call it: "model" or "session"."""
        scratch = Scratch()
        try:
            opened = self._open_or_explain(job, pool, kind, scratch)
        except BaseException:
            scratch.remove()
            raise
        opened.runtime.when_freed.callback(scratch.remove)
        with aborted_on_failure(opened.runtime):
            scratch.keep_side_files(opened.files)
        return opened

    def _open_or_explain(self, job: Job, pool: Pool, kind: str, scratch: Scratch) -> Opened:
        try:
            return self._open(job, pool, kind, scratch)
        except Error as error:
            explained = with_kernel_remedy(error)
            message = scratch.with_original_paths(str(explained))
            raise explained if message == str(explained) else type(error)(message) from None
        except OSError as error:
            if error.errno in OUT_OF_SPACE:
                raise ResourceExhaustedError(
                    f"There is no room for {self.path} in the temporary folder, TMPDIR."
                ) from None
            raise unreadable(error.filename or self.path, error) from None
        except MemoryError:
            raise ResourceExhaustedError(f"The {kind} at {self.path} does not fit in memory.") from None

    def _find(self, job: Job, scratch: Scratch) -> tuple[Path, Path]:
        """The version to open as users know it, and the local folder that holds it as a SavedModel."""
        known_as = local = self.path
        if isinstance(self.path, Url):
            known_as, local = download_model(job, self.path, scratch.new_folder())
            scratch.stands_for(local, known_as)
        if local.suffix.lower() in keras_files.SUFFIXES and is_file(local):
            folder = keras_files.export_keras_file(job, local, scratch.new_folder())
            scratch.stands_for(folder, known_as)
            return known_as, folder
        folder = find_folder(local)
        return known_as if isinstance(known_as, Url) else folder, folder

    def _open(self, job: Job, pool: Pool, kind: str, scratch: Scratch) -> Opened:
        known_as, folder = self._find(job, scratch)
        meta_graph = read_meta_graph(folder, self.tags)
        load_op_libraries(self.op_libraries)
        op_types = check_ops_registered(meta_graph.graph_def, folder)
        graph_bytes = len(meta_graph.graph_def)
        meta_graph.ClearField("graph_def")
        if job.stopped:
            raise ClosedError(f"Loading {folder} was stopped.")
        runtime = NativeSession(None, pool, self.config, self.target, f"{kind} at {known_as}")
        with aborted_on_failure(runtime), reading_variables(folder):
            runtime.load(job, folder, meta_graph.meta_info_def.tags, op_types, graph_bytes)
            check_checkpoint(runtime.graph, meta_graph, folder)
            return Opened(runtime, known_as, folder, meta_graph, initialize(job, runtime, meta_graph, folder))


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
