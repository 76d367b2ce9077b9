"""A job's whole input: its files, read one after another."""

import argparse
import contextlib
import gzip
import zlib
from collections.abc import Generator, Iterator

from aiotf._platform.files import with_wildcards_expanded
from aiotf._scoring import read
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.notices import Notices
from aiotf._scoring.read.listing import InputListing
from aiotf._scoring.read.source import InputFile, TextFlags
from aiotf._scoring.records import Work
from aiotf.errors import DataLossError, InvalidArgumentError


class DataSet:
    """Only one of its files is open at a time."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.paths = with_wildcards_expanded(flags.source)
        self._flags = TextFlags(*(getattr(flags, name) for name in TextFlags._fields))
        self._noticed = Notices()
        listing = InputListing(self.paths, flags.format, flags.encoding is not None, flags.output, self._noticed)
        self.parts, self.folders = listing.parts, listing.contents
        self.formats = {part.format for part in self.parts}
        self._readers = {name: read.reader_of(name) for name in self.formats}
        self._open: InputFile | None = None
        for flag, value in self._flags._asdict().items():
            kind, formats = ("text", read.TEXT_FORMATS) if flag == "encoding" else ("CSV and TSV", read.TABLE_FORMATS)
            if value is not None and self.formats and self.formats.isdisjoint(formats):
                raise InvalidArgumentError(f"--{flag} is for {kind}, and the input's --format is {min(self.formats)}.")

    @property
    def can_be_read_again(self) -> bool:
        return not any(part.path == "-" or part.is_pipe for part in self.parts)

    def work(self, binder: FieldBinder, written: int, notices: Notices) -> Generator[Work, None, None]:
        """The blocks that hold the records after the first `written`."""
        notices.correction = self._noticed.correction
        for part in self.parts if len(self.parts) > 1 else ():
            if part.format == "parquet" and not part.is_pipe:
                from aiotf._scoring.read.parquet import check_parquet

                # A footer is quick to read, and shows damage or a missing column before hours are spent.
                with InputFile(part, self._flags, notices, False) as file, _naming(part.label):
                    check_parquet(file, binder)
        sizes = [max(part.status.st_size, 1) for part in self.parts]
        count, bytes_before, all_bytes = 0, 0, sum(sizes)
        for part, size in zip(self.parts, sizes, strict=True):
            self._open = file = InputFile(part, self._flags, notices, is_first=count == 0)
            with file, _naming(part.label):
                for chunk in self._readers[part.format](file, binder):
                    start, count = max(0, written - count), count + chunk.size
                    if count > written:
                        total = round(count * all_bytes / (bytes_before + chunk.done * size)) if chunk.done else None
                        is_one_of_many = part.path != self.paths[0] or len(self.paths) > 1
                        yield Work(chunk.decode(), start, total, part.label, is_one_of_many)
            bytes_before += size
        notices.finish()

    def close(self) -> None:
        """The reader's thread may still be waiting for a pipe, so this does not go through its generator."""
        if self._open is not None:
            self._open.close()


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Puts the file's name before a reader's error."""
    try:
        yield
    except (InvalidArgumentError, DataLossError) as error:
        raise InvalidArgumentError(f"{label}: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InvalidArgumentError(f"{label} is damaged, or not a gzip file: {error}.") from None
