"""One file or pipe of a job's input, as bytes or as text."""

import codecs
import contextlib
import functools
import gzip
import io
import os
import queue
import re
import stat
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple, cast

from aiotf._platform import monotonic
from aiotf._scoring.notices import Notices
from aiotf.errors import InvalidArgumentError

# How long a pipe's records wait for more, with which they could share a batch.
_PATIENCE_SECONDS = 0.02
_READ_BYTES = 1 << 16
_READS_AHEAD = 64
_MARKS_OF_OTHER_ENCODINGS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

UNDECODED = re.compile("[\ud800-\udfff]")  # What the decoder makes of a byte that is not of the encoding.
ENCODING_ADVICE = "Name the file's encoding, as in --encoding cp1252."

# The columns that a file has from the names of its folders, as in day=5/part-0.parquet.
Partition = Mapping[str, int | str | None]
PARTITIONS_UNSEEN = "it did not see the columns in the names of folders"


class Part(NamedTuple):
    """A file of the input that is not open yet."""

    path: str  # "-" for standard input
    format: str
    status: os.stat_result
    partition: Partition
    members: Sequence[tuple[str, str]] = ()  # For the format `files`: each record's name, and the path of its file.

    @property
    def label(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @property
    def is_pipe(self) -> bool:
        return self.format != "files" and not stat.S_ISREG(self.status.st_mode)


class TextFlags(NamedTuple):
    """The flags of these names, each None unless it is given."""

    encoding: str | None
    columns: list[str] | None
    decimal: str | None
    quoting: str | None


class InputFile(contextlib.ExitStack):
    """A part that is being read. `is_first` says that no record came before it."""

    def __init__(self, part: Part, flags: TextFlags, notices: Notices, is_first: bool) -> None:
        super().__init__()
        self.part, self.flags, self.notices, self.is_first = part, flags, notices, is_first
        self._is_gzipped = part.path.lower().endswith(".gz")
        # A byte that is not of the encoding becomes a lone surrogate, so that it spoils only its own record.
        self._decoder = codecs.getincrementaldecoder(flags.encoding or "utf-8")("surrogateescape")
        self._has_begun = self._has_ended = False
        self._peeked = ""

    @functools.cached_property
    def _raw(self) -> io.FileIO:
        """It is unbuffered, since closing a buffered file would wait for a thread that may be stuck on a pipe."""
        path = self.part.path
        return self.enter_context(io.FileIO(sys.stdin.fileno(), closefd=False) if path == "-" else io.FileIO(path))

    @functools.cached_property
    def content(self) -> IO[bytes]:
        """Its bytes, uncompressed."""
        file = open(self._raw.fileno(), "rb", closefd=False)  # noqa: SIM115
        return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if self._is_gzipped else file

    @functools.cached_property
    def _pipe(self) -> "_Pipe":
        return _Pipe(self._raw)

    def done(self) -> float | None:
        """The share of it that has been read, if that is known."""
        size = 0 if self.part.is_pipe else self.part.status.st_size
        return self._raw.tell() / size if size else None

    def peek_text(self) -> str:
        """Its first 64 KB or so, which the next read gives again."""
        self._peeked = self.read_text(_READ_BYTES)
        return self._peeked

    def read_text(self, size: int) -> str:
        """The text of about `size` bytes, or of what a slow pipe has sent so far. It is empty only at the end."""
        text, self._peeked = self._peeked, ""
        while not text and not self._has_ended:
            data = self._pipe.read(size) if self.part.is_pipe and not self._is_gzipped else self.content.read(size)
            self._has_ended = not data
            if not self._has_begun and self.flags.encoding is None and data.startswith(_MARKS_OF_OTHER_ENCODINGS):
                raise InvalidArgumentError("It is encoded as UTF-16 or UTF-32. Name which, as in --encoding utf-16.")
            try:
                text = self._decoder.decode(data, self._has_ended)
            except UnicodeError as error:
                raise InvalidArgumentError(f"It is not in the encoding {self.flags.encoding}: {error}.") from None
            if text and not self._has_begun:
                text, self._has_begun = text.removeprefix("\ufeff"), True
        return text

    def texts(self, size: int, keeps_line_ends: bool = False) -> Iterator[str]:
        """Whole lines, a `read_text` at a time. Every line end becomes "\\n", unless `keeps_line_ends`."""
        newlines = io.IncrementalNewlineDecoder(None, not keeps_line_ends)  # It never splits "\r\n".
        unfinished: list[str] = []
        while piece := self.read_text(size):
            text = newlines.decode(piece)
            if end := max(text.rfind("\n"), text.rfind("\r")) + 1:
                yield "".join([*unfinished, text[:end]])
                unfinished.clear()
            unfinished.append(text[end:])
        if last := "".join(unfinished) + newlines.decode("", final=True):
            yield last if last.endswith(("\n", "\r")) else last + "\n"


class _Pipe:
    """Reads with a time limit. That takes a thread, since Windows cannot `select` on a pipe."""

    def __init__(self, file: io.FileIO) -> None:
        self._arrived: queue.Queue[bytes | Exception] = queue.Queue(_READS_AHEAD)
        self._has_ended = False
        threading.Thread(target=self._receive, args=[file], name="aiotf-pipe", daemon=True).start()

    def _receive(self, file: io.FileIO) -> None:
        try:
            while data := os.read(file.fileno(), _READ_BYTES):
                self._arrived.put(data)
            self._arrived.put(b"")
        except (OSError, ValueError) as error:  # The ValueError is for a file that the job has closed.
            self._arrived.put(error)

    def read(self, size: int) -> bytes:
        """Waits for the first bytes, and then `_PATIENCE_SECONDS` for more, up to about `size` in all."""
        data, deadline = bytearray(), None
        with contextlib.suppress(queue.Empty):
            while len(data) < size and not self._has_ended:
                piece = self._arrived.get(timeout=deadline and max(deadline - monotonic(), 0))
                if isinstance(piece, Exception):
                    raise piece
                data += piece
                self._has_ended = not piece
                deadline = deadline or monotonic() + _PATIENCE_SECONDS
        return bytes(data)
