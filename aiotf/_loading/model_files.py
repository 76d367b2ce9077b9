"""Finds the SavedModel at a path and reads its meta graph, or says what is there instead."""

import os
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._graph.importing import SAVED_MODEL_START, parse_graph_def
from aiotf._util.checks import is_file, is_folder, read_file
from aiotf._util.messages import listing
from aiotf._values import protos
from aiotf.errors import DataLossError, Error, InvalidArgumentError, NotFoundError, UnimplementedError

_FILE = "saved_model.pb"
_TEXT_FILE = "saved_model.pbtxt"
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]+:")
_KERAS = "a Keras file. Load it with Keras and call model.export(folder)."
_ARCHIVE = "an archive. Unpack it."
_OTHER_FORMATS = {
    **dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".tar"), _ARCHIVE),
    ".meta": "the meta graph of a TF1 checkpoint, which names no inputs or outputs. Restore it with "
    "tf.compat.v1.train.import_meta_graph, and export it with tf.compat.v1.saved_model.simple_save.",
    ".pbtxt": "in text format, and only the binary one is read. Save it with as_text=False.",
    ".tflite": "a TensorFlow Lite model, which needs that runtime.",
}


def find_folder(path: Path) -> Path:
    """The folder that holds saved_model.pb: `path`, or the highest of the numbered versions in it."""
    refuse_url(path)
    if is_file(path):
        if path.name == _FILE:
            return path.parent
        if path.name == _TEXT_FILE:
            raise _text_form(path.parent)
        raise InvalidArgumentError(f"{path} is not a SavedModel but {_what_file_is(path)}")
    if not is_folder(path):
        raise NotFoundError(f"There is no model at {path}: that path does not exist.")
    if is_file(path / _FILE):
        return path
    children = sorted(path.iterdir())
    versions = [child for child in children if child.name.isdecimal()]
    for folder in *sorted(versions, key=lambda child: int(child.name), reverse=True), path:
        # A version that cannot be read is an error: an older one would be served in its place, unnoticed.
        if is_file(folder / _FILE):
            return folder
        if is_file(folder / _TEXT_FILE):
            raise _text_form(folder)
    raise NotFoundError(
        f"There is no model at {path}: it holds neither {_FILE} nor numbered versions.{_hint(children)}"
    )


def refuse_url(path: Path) -> None:
    """By now "s3://bucket" has become the local path "<working folder>/s3:/bucket"."""
    for index, part in enumerate(path.parts):
        if _URL_SCHEME.fullmatch(part) and not os.path.exists(path):
            url = f"{part}//{'/'.join(path.parts[index + 1 :])}"
            raise NotFoundError(f"{url} is a URL, and only local paths are read. Download the model, or mount it.")


def read_meta_graph(folder: Path, tags: list[str] | None) -> Any:
    file = folder / _FILE
    data = read_file(file)
    try:
        meta_graphs = protos.SavedModel.FromString(data).meta_graphs
    except (DecodeError, UnicodeDecodeError):
        meta_graphs = ()
    if not meta_graphs or not all(meta_graph.graph_def for meta_graph in meta_graphs):
        if data.startswith(b"version https://git-lfs"):
            raise DataLossError(f"{file} is a Git LFS pointer, not the model. Run `git lfs pull`.")
        if frozen := _as_frozen_graph(data):
            raise InvalidArgumentError(f"Despite its name, {file} is not a SavedModel but {frozen}")
        raise DataLossError(f"{file} is damaged, cut short, or not a SavedModel ({len(data):,} bytes).")
    by_tags = {frozenset(meta_graph.meta_info_def.tags): meta_graph for meta_graph in reversed(meta_graphs)}
    if tags is not None:
        matches = [found for found in by_tags if found == set(tags)]
    elif len(by_tags) == 1:
        matches = list(by_tags)
    else:
        matches = (
            [found for found in by_tags if found == {"serve"}]
            or [found for found in by_tags if "serve" in found]
            or [found for found in by_tags if not found]  # a TF1 Hub module's graph for inference
        )
    if len(matches) == 1:
        return by_tags[matches[0]]
    choices = " or ".join(sorted(f"tags={sorted(found)}" for found in by_tags))
    if tags is None:
        raise InvalidArgumentError(f"{folder} has several meta graphs. Choose one: {choices}.")
    raise NotFoundError(f"{folder} has no meta graph tagged exactly {sorted(tags)}. Use {choices}.")


def _text_form(folder: Path) -> Error:
    return UnimplementedError(f"{folder} holds only {_TEXT_FILE}, the text form. Save the model with as_text=False.")


def _hint(children: list[Path]) -> str:
    if models := [child.name for child in children if os.path.isfile(child / _FILE)]:
        return f" These folders in it are models: {listing(models)}."
    for child in children:
        if child.suffix in (".pb", *_OTHER_FORMATS) and child.name != "fingerprint.pb" and os.path.isfile(child):
            return f" {child.name} in it is {_what_file_is(child)}"
    return ""


def _what_file_is(file: Path) -> str:
    if file.suffix in _OTHER_FORMATS:
        return _OTHER_FORMATS[file.suffix]
    if file.suffix == ".pb":
        data = read_file(file)
        if data.startswith(SAVED_MODEL_START):
            return f"its graph under another name. Rename it to {_FILE}."
        if frozen := _as_frozen_graph(data):
            return frozen
    return f"a file. Give the folder that holds {_FILE}."


def _as_frozen_graph(data: bytes) -> str:
    try:
        _, nodes = parse_graph_def(data, "the file")
    except InvalidArgumentError:
        return ""
    used = {source.lstrip("^").partition(":")[0] for node in nodes for source in node.input}
    inputs = [f"{node.name}:0" for node in nodes if node.op == "Placeholder"]
    ends = [node.name for node in nodes if node.name not in used and node.input]
    return (
        ""
        if not nodes
        else (
            "a GraphDef, such as a frozen graph. Open it with Model.from_graph, or with --inputs and --outputs on the "
            f"command line. Its placeholders: {listing(inputs)}. Its last operations: {listing(ends)}."
        )
    )
