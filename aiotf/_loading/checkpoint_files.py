"""The files of a TensorFlow checkpoint: PREFIX.index, PREFIX.data-00000-of-00001 and, from TF1, PREFIX.meta."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from aiotf._util.checks import is_file, is_folder, read_file
from aiotf._util.messages import listing
from aiotf._values import protos
from aiotf.errors import DataLossError, NotFoundError, OutOfRangeError

_Path = TypeVar("_Path", bound=Path)

_SUFFIX = re.compile(r"\.(meta|index|data-\d{5}-of-\d{5})")


def prefix_of(path: _Path) -> _Path:
    """Users name a checkpoint by its prefix, or by any of its files."""
    return path.with_suffix("") if _SUFFIX.fullmatch(path.suffix) else path


def is_part_of_checkpoint(file: Path, prefix: Path) -> bool:
    return prefix in (file, prefix_of(file))


def with_ending(prefix: Path, ending: str) -> Path:
    """`Path.with_suffix` would cut "model.ckpt-100" short."""
    return prefix.parent / (prefix.name + ending)


def meta_file_for(path: Path) -> Path | None:
    """The .meta file of the checkpoint that `path` names, or None if it names none that has one."""
    meta = with_ending(prefix_of(path), ".meta")
    if path == meta:
        return meta
    # "graph.pb" may have a "graph.pb.meta" of some other program beside it.
    return meta if is_file(meta) and not (path == prefix_of(path) and is_file(path) and path.suffix == ".pb") else None


def read_meta_file(file: Path) -> Any:
    """Its MetaGraphDef."""
    data = read_file(file)
    try:
        meta_graph = protos.MetaGraphDef.FromString(data)
        if protos.GraphDef.FromString(meta_graph.graph_def).node:
            return meta_graph
    except (DecodeError, UnicodeDecodeError):
        pass
    raise damaged(file, data, "a binary meta graph")


def damaged(file: Path, data: bytes, expected: str) -> DataLossError:
    if data.startswith(b"version https://git-lfs"):
        return DataLossError(f"{file} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    return DataLossError(f"{file} is damaged, cut short, or not {expected} ({len(data):,} bytes).")


def variables_beside(meta_file: Path) -> Path:
    """The prefix of the checkpoint that belongs to a .meta file."""
    prefix = prefix_of(meta_file)
    # In the format from before TensorFlow 0.12, the prefix is itself the only file.
    if is_file(with_ending(prefix, ".index")) or is_file(prefix):
        return prefix
    # A training run often writes its graph once, as "model.meta", and then "model.ckpt-275" and the like without it.
    others = [other for other in _prefixes_in(prefix.parent) if not is_file(with_ending(other, ".meta"))]
    if len(others) == 1:
        return others[0]
    found = (
        f" Give it the name of one of these checkpoints: {listing(other.name for other in others)}." if others else ""
    )
    raise NotFoundError(
        f"{meta_file} has variables, but {prefix.name}.index is not beside it. Copy the checkpoint's .index and .data "
        f"files too.{found}"
    )


def require_checkpoint(path: Path) -> Path:
    """The prefix of the checkpoint that `path` names."""
    for prefix in path, prefix_of(path):
        if is_file(with_ending(prefix, ".index")):
            return prefix
    folder = path if is_folder(path) else path.parent
    found = [prefix.name for prefix in _prefixes_in(folder)]
    hint = f" The checkpoints in {folder} are {listing(found)}." if found else ""
    raise NotFoundError(f"There is no checkpoint at {path}: {prefix_of(path).name}.index does not exist.{hint}")


@contextlib.contextmanager
def reading_variables(path: Path) -> Iterator[None]:
    """Explains TensorFlow's errors in reading the checkpoint that is at `path`, or below it."""
    try:
        yield
    except (OutOfRangeError, DataLossError) as error:
        raise DataLossError(f"The files of {path} are damaged or cut short: copy them again. {error}") from None
    except NotFoundError as error:
        if "[" in str(path) and "matching files" in str(error):
            raise NotFoundError(
                f"TensorFlow takes the '[' in {path} for a pattern. Rename it, or link to it."
            ) from None
        raise


def _prefixes_in(folder: Path) -> list[Path]:
    return sorted(prefix_of(index) for index in folder.glob("*.index"))
