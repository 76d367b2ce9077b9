"""Writing files so that they appear whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiotf._core.job import Job
from aiotf._loading.scratch import OUT_OF_SPACE
from aiotf._platform.files import sync_folder
from aiotf.errors import (
    ClosedError,
    Error,
    FailedPreconditionError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
)


@contextlib.contextmanager
def partial_folder(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`, and so on its disk. It is removed with whatever the block has not moved out."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".aiotf-partial-", dir=target.parent))
        try:
            yield folder
            sync_folder(target.parent)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except Error as error:
        # TensorFlow calls a file that exceeds the process's limit "out of range".
        kind: type[Error] = ResourceExhaustedError if isinstance(error, OutOfRangeError) else type(error)
        raise kind(f"Cannot save {target}. {error}") from None
    except OSError as error:
        kind = PermissionDeniedError if isinstance(error, PermissionError) else FailedPreconditionError
        kind = ResourceExhaustedError if error.errno in OUT_OF_SPACE else kind
        raise kind(f"Cannot save {target}: {error}.") from None


def prepare_to_move(job: Job, folder: Path) -> None:
    """Put the folder's contents on the disk, so that a power cut cannot leave empty files under their final names."""
    for path in *folder.rglob("*"), folder:
        if path.is_dir():
            sync_folder(path)
        else:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    if job.stopped or not job.is_wanted():
        raise ClosedError("The save was stopped.")
