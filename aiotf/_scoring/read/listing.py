"""Which files make a job's input, and what their folders' names say.

`pyarrow.dataset` would do this for Parquet alone. It would also read the folder zip=007 as the number 7, and drop the
columns that the first file lacks.
"""

import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from urllib.parse import unquote

from aiotf._platform.files import is_hidden
from aiotf._scoring.notices import Notices
from aiotf._scoring.read import format_of, suffix_of
from aiotf._scoring.read.source import Part, Partition
from aiotf.errors import InvalidArgumentError

# What Spark and its kin write beside the parts of a data set.
_MARKER = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|\..*\.crc")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def files_in(folder: str, below: str = "") -> Iterator[str]:
    """Their paths from `folder`, with forward slashes, at any depth and in order of name. Hidden ones are left out.

    A link to a folder counts as a file, since following it might never end.
    """
    with os.scandir(os.path.join(folder, below)) as entries:
        found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries if not is_hidden(entry))
    for name, is_folder in found:
        yield from files_in(folder, f"{below}{name}/") if is_folder else [below + name]


class InputListing:
    """The parts that `paths` name. In a folder, `output` is no input, even if an earlier job left it there."""

    def __init__(
        self, paths: Sequence[str], chosen: str | None, is_encoded: bool, output: str | None, notices: Notices
    ) -> None:
        self._notices = notices
        self.contents = {path: _files_but(path, output) for path in paths if path != "-" and os.path.isdir(path)}
        plain_folders = [path for path in self.contents if chosen is None and suffix_of(path) != "parquet"]
        if chosen == "files" or plain_folders:
            if plain_folders and len(plain_folders) < len(paths):
                raise InvalidArgumentError(f"{plain_folders[0]} is a folder. Say what the input holds, with --format.")
            self.parts = [self._each_file_a_record(paths, chosen)]
            return
        files = []
        for path in paths:
            if path in self.contents:
                top = f"{os.path.basename(os.path.normpath(path))}/" if len(paths) > 1 else ""
                names = [name for name in self.contents[path] if self._is_data(path, top, name)]
                files += [(os.path.join(path, name), chosen or "parquet") for name in names]
            elif len(paths) == 1 or not _MARKER.fullmatch(os.path.basename(path)):
                files.append((path, chosen or ""))
        self.parts = []
        for (path, name), partition in zip(files, _partitions([path for path, _ in files]), strict=True):
            if path == "-" and sys.stdin is None:
                raise InvalidArgumentError("Standard input is closed. Name a file to read.")
            status = os.stat(sys.stdin.fileno() if path == "-" else path)
            is_regular = path != "-" and stat.S_ISREG(status.st_mode)
            self.parts.append(Part(path, format_of(path, name or None, is_regular, is_encoded), status, partition))

    def _is_data(self, folder: str, top: str, name: str) -> bool:
        """Spark marks what is not data with an underscore, but _day=5 is a partition.

        `top` is the folder's own name, among several paths.
        """
        marked = [step for step in (top + name).split("/") if step.startswith("_")]
        hidden = [step for step in marked if "=" not in step]
        if marked and not hidden:
            self._notices.correction = "it left out the partitions whose names start with _"
        elif hidden[:1] == ["_delta_log"]:
            risk = "Its log is not read, so rows that were deleted or replaced are scored too, if their files remain."
            self._notices.say("delta", f"{folder} holds a Delta table. {risk}")
        elif hidden and not _MARKER.fullmatch(hidden[0]):
            self._notices.say("hidden", f"{folder}: names that start with _ are left out, such as {top + name}.")
        return not hidden

    def _each_file_a_record(self, paths: Sequence[str], chosen: str | None) -> Part:
        members = []
        for path in paths:
            if path == "-":
                raise InvalidArgumentError("--format files reads files and folders, and not standard input.")
            if path not in self.contents:
                os.stat(path)  # A mistyped name is no bad record.
                members.append((PurePath(path).as_posix(), path))
            for name in self.contents.get(path, ()):
                file = os.path.join(path, name)
                members.append((PurePath(file).as_posix() if len(paths) > 1 else name, file))
                if name == "_SUCCESS" and chosen is None:
                    self._notices.say("parts", f"Each file of {path} is one record. If they are parts, pass --format.")
        return Part(paths[0] if len(paths) == 1 else "The input", "files", os.stat(paths[0]), {}, members)


def _files_but(folder: str, output: str | None) -> list[str]:
    written, root = PurePath(os.path.realpath(output or os.devnull)), os.path.realpath(folder)
    left_out = written.relative_to(root).as_posix() if written.is_relative_to(root) else None
    return [name for name in files_in(folder) if name != left_out]


def _partitions(paths: Sequence[str]) -> list[Partition]:
    """A column holds integers if that changes the spelling of none of its values, and otherwise text."""
    found = [
        {unquote(key): None if text == _NULL_PARTITION else unquote(text) for key, sign, text in steps if key and sign}
        for steps in ([folder.partition("=") for folder in PurePath(path).parts[:-1]] for path in paths)
    ]
    texts = {
        key
        for each in found
        for key, text in each.items()
        if not _PLAIN_INTEGER.fullmatch("0" if text is None else text)
    }
    return [{key: text if text is None or key in texts else int(text) for key, text in each.items()} for each in found]
