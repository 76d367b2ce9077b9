"""The input of a job: a file, a pipe or a folder."""

import codecs
import contextlib
import gzip
import io
import os
import select
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, cast

from aiotf.errors import InvalidArgumentError

# How long a pipe's records wait for more, with which they could share a batch.
_PATIENCE_SECONDS = 0.02
_MARKS_OF_OTHER_ENCODINGS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@dataclass(frozen=True)
class InputFile:
    label: str
    path: str | None  # None for standard input
    files: list[str]  # a folder's, relative to it
    # Unbuffered, since closing a buffered file would wait for the reader's thread, which may be stuck on a pipe.
    _raw: io.FileIO | None

    def open(self) -> IO[bytes]:
        """Its bytes, uncompressed. The file is closed with the source."""
        assert self._raw is not None
        file = open(self._raw.fileno(), "rb", closefd=False)  # noqa: SIM115
        return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if self._is_gzipped else file

    def status(self) -> os.stat_result:
        return os.stat(self._raw.fileno() if self._raw else self.label)

    @property
    def is_pipe(self) -> bool:
        return self._raw is not None and not stat.S_ISREG(self.status().st_mode)

    @property
    def _is_gzipped(self) -> bool:
        return self.label.lower().endswith(".gz")

    def done(self) -> float | None:
        size = 0 if self.is_pipe else self.status().st_size
        return self._raw.tell() / size if self._raw and size else None

    def texts(self, size: int) -> Iterator[str]:
        """Whole lines, about `size` bytes at a time, or what a slow pipe has sent so far. Each ends with "\\n".

        A byte that is not UTF-8 comes as a lone surrogate, so that it spoils only its own record.
        """
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), True)
        unfinished: list[str] = []
        for index, data in enumerate(self._pieces(size)):
            if index == 0 and data.startswith(_MARKS_OF_OTHER_ENCODINGS):
                raise InvalidArgumentError("It is encoded as UTF-16 or UTF-32. Save it as UTF-8.")
            lines, newline, rest = decoder.decode(data).rpartition("\n")
            if newline:
                yield "".join([*unfinished, lines, newline])
                unfinished.clear()
            unfinished.append(rest)
        if last := "".join(unfinished) + decoder.decode(b"", final=True):
            yield last.removesuffix("\n") + "\n"

    def _pieces(self, size: int) -> Iterator[bytes]:
        if self._is_gzipped or not self.is_pipe:
            file = self.open()
            yield from iter(lambda: file.read(size), b"")
            return
        assert self._raw is not None
        while data := os.read(self._raw.fileno(), size):
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while len(data) < size and (left := deadline - time.monotonic()) > 0:
                if select.select([self._raw], [], [], left)[0]:
                    more = os.read(self._raw.fileno(), size)
                    if not more:  # a terminal reports its end only once
                        yield data
                        return
                    data += more
            yield data


def files_in(folder: str, below: str = "") -> Iterator[str]:
    """Their paths from `folder`, at any depth and in order of name. Hidden files and folders are left out.

    A link to a folder counts as a file, since following it might never end.
    """
    with os.scandir(os.path.join(folder, below)) as entries:
        found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    for name, is_folder in found:
        if not name.startswith("."):
            path = os.path.join(below, name)
            yield from files_in(folder, path) if is_folder else [path]


@contextlib.contextmanager
def open_source(path: str, output: str | None) -> Iterator[InputFile]:
    """In a folder, `output` is no input, even if an earlier job left it there."""
    if path != "-" and os.path.isdir(path):
        written = output and os.path.relpath(os.path.realpath(output), os.path.realpath(path))
        yield InputFile(path, path, [name for name in files_in(path) if name != written], None)
    elif path != "-":
        with io.FileIO(path) as file:
            yield InputFile(path, path, [], file)
    elif sys.stdin is None:
        raise InvalidArgumentError("Standard input is closed. Name a file to read.")
    else:
        with io.FileIO(sys.stdin.fileno(), closefd=False) as file:
            yield InputFile("standard input", None, [], file)
