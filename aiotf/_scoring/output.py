"""Where results go: to a stream as they come, or to a file that appears only when it is whole."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from aiotf import Executor
from aiotf._platform import IS_WINDOWS
from aiotf._platform.files import lock_file, sync_folder, write_unbuffered
from aiotf._scoring import checkpoint
from aiotf._scoring.checkpoint import Identity, Progress
from aiotf._scoring.write import Writer
from aiotf.errors import FailedPreconditionError, InvalidArgumentError

_LONGEST_NAME_BYTES = 200


class StreamOutput:
    """Standard output, a pipe or a device."""

    def __init__(self, file: IO[bytes], spool: Callable[[], IO[bytes]]) -> None:
        self._file = file
        self._open_spool = spool
        self._spool: IO[bytes] | None = None
        self.is_terminal = file.isatty()
        self.saved_records = 0

    def saved(self, identity: Identity) -> tuple[Progress, int] | None:
        return None

    def start(self, writer: Writer, identity: Identity | None, progress: Progress) -> None:
        self._convert = writer.convert
        self._spool = self._open_spool() if writer.convert else None

    async def append(self, data: bytes, threads: Executor) -> None:
        if self._spool:
            self._spool.write(data)
        else:
            await threads.run(write_unbuffered, self._file, data)  # a full pipe must not keep Ctrl-C waiting

    def save(self, progress: Progress) -> None:
        """A stream cannot be resumed."""

    def finish(self) -> None:
        if self._convert and self._spool:
            self._convert(self._spool, self._file)
            self._file.flush()


class FileOutput:
    """Results collect in a hidden partial file beside the target. A progress file says how much of it is good.

    The partial file reaches the disk before the progress file that counts it, and that one is replaced in one step.
    So whenever the process or the machine stops, the two agree. A lock on the partial file keeps out a second job.
    """

    is_terminal = False

    def __init__(self, path: str) -> None:
        self._target = Path(os.path.realpath(path))
        name = os.fsencode(self._target.name)
        stem = self._target.name if len(name) <= _LONGEST_NAME_BYTES else hashlib.sha256(name).hexdigest()
        self._partial_path, self._progress_path, self._next_path = (
            self._target.with_name(f".{stem}.{suffix}") for suffix in ("partial", "progress", "next")
        )
        try:
            self._partial = _open_locked(self._partial_path)
        except BlockingIOError:
            raise FailedPreconditionError(f"Another job is writing {path}. Wait for it, or end it.") from None
        except OSError as error:
            error.filename = path
            raise
        self._has_started = self._is_complete = False
        self.saved_records = 0

    def saved(self, identity: Identity) -> tuple[Progress, int] | None:
        """What an earlier run of this job saved, if anything, and the version of its progress file."""
        if not self._progress_path.exists():
            return None
        progress, version = checkpoint.read(self._progress_path, identity)
        size = self._partial.seek(0, os.SEEK_END)
        if size >= progress.bytes:
            return progress, version
        if not size and self._target.exists() and self._target.stat().st_size == progress.bytes:
            return None  # That run was killed just after its partial file had become the output.
        raise FailedPreconditionError(
            f"Cannot resume: {self._partial_path} is missing or cut short. Leave out --resume to start over."
        )

    def start(self, writer: Writer, identity: Identity | None, progress: Progress) -> None:
        """Goes on from `progress`. Until now, an earlier job's is untouched. Without an identity, none is saved."""
        self._convert, self._identity = writer.convert, identity
        if not progress.records:
            self._progress_path.unlink(missing_ok=True)
        self._has_started = True
        self.saved_records = progress.records
        self._partial.truncate(progress.bytes)
        self._partial.seek(progress.bytes)
        self._copy_mode(self._partial_path, stat.S_IWUSR)  # A later run must be able to write to it.

    async def append(self, data: bytes, threads: Executor) -> None:
        write_unbuffered(self._partial, data)

    def save(self, progress: Progress) -> None:
        if self._identity and progress.records > self.saved_records:
            if not self._partial.closed:  # On Windows, a `finish` that failed has synced and closed it.
                os.fsync(self._partial.fileno())
            with self._replacing(self._progress_path) as file:
                file.write(checkpoint.serialize(self._identity, progress))
            self.saved_records = progress.records

    def finish(self) -> None:
        """The progress is forgotten only once the output is on the disk under its own name."""
        if self._convert:
            with self._replacing(self._target) as file, open(self._partial.fileno(), "rb", closefd=False) as spool:
                self._convert(spool, file)
        else:
            os.fsync(self._partial.fileno())
            mode = self._target.stat().st_mode if self._target.exists() else None
            self._let_go()
            try:
                os.replace(self._partial_path, self._target)
            except OSError as error:
                self._is_complete = True
                cause = f"{error.strerror}. All the results are in {self._partial_path}"
                raise OSError(error.errno, cause, str(self._target)) from None
            if mode is not None:
                self._target.chmod(stat.S_IMODE(mode))
        with contextlib.suppress(PermissionError):  # A folder that may only be written to cannot be opened.
            sync_folder(self._target.parent)
        self._forget()
        if self._convert:
            self._let_go()
            self._partial_path.unlink()
        self._partial.close()

    def abandon(self, could_resume: bool) -> None:
        """Leaves nothing behind, unless there is progress that `--resume` could use, or a finished result."""
        with contextlib.closing(self._partial), contextlib.suppress(OSError):
            if self._has_started and not could_resume:
                self._forget()
            if not self._progress_path.exists() and not self._is_complete:
                self._let_go()
                self._partial_path.unlink()

    def _let_go(self) -> None:
        """Windows can neither rename nor delete an open file. Elsewhere it stays open meanwhile, to keep its lock."""
        if IS_WINDOWS:
            self._partial.close()

    def _forget(self) -> None:
        self.saved_records = 0
        self._progress_path.unlink(missing_ok=True)
        self._next_path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[IO[bytes]]:
        self._next_path.unlink(missing_ok=True)
        try:
            with open(self._next_path, "xb") as file:
                self._copy_mode(self._next_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(self._next_path, path)
        finally:
            self._next_path.unlink(missing_ok=True)

    def _copy_mode(self, path: Path, added: int = 0) -> None:
        if self._target.exists():
            path.chmod(stat.S_IMODE(self._target.stat().st_mode) | added)


def _open_locked(path: Path) -> IO[bytes]:
    """The name is known in advance, so in a shared folder a link might have been put there."""
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(os.open(path, flags, 0o666), "r+b", buffering=0))
        lock_file(file)
        # Before the lock was had, the job that held it may have finished and made this file its output.
        if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError
        stack.pop_all()
    return file


def is_stream(path: str | None) -> bool:
    return path in (None, "-", "/dev/stdout") or (os.path.exists(path or "") and not os.path.isfile(path or ""))


@contextlib.contextmanager
def open_output(path: str | None) -> Iterator[StreamOutput | FileOutput]:
    """None and "-" are standard output."""
    if path is not None and not is_stream(path):
        file = FileOutput(path)
        try:
            yield file
        except BaseException as error:
            # A job that met a bad record or a damaged input would only meet it again.
            file.abandon(could_resume=not isinstance(error, InvalidArgumentError))
            raise
        return
    with contextlib.ExitStack() as stack:
        if path is not None and path not in ("-", "/dev/stdout"):
            stream: IO[bytes] = stack.enter_context(open(path, "wb"))
        elif sys.stdout is None:
            raise InvalidArgumentError("Standard output is closed. Name a file with -o.")
        else:
            stream = sys.stdout.buffer
        yield StreamOutput(stream, lambda: stack.enter_context(tempfile.TemporaryFile()))
