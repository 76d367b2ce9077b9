"""Finds the SavedModel at a path and reads its meta graph, or says what is there instead."""

import os
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._graph.importing import SAVED_MODEL_START, parse_graph_def
from aiotf._loading import keras_files
from aiotf._loading.checkpoint_files import damaged, meta_file_for, prefix_of, read_meta_file, with_ending
from aiotf._program import kinds
from aiotf._program.references import node_of
from aiotf._util.checks import is_file, is_folder, read_file
from aiotf._util.messages import listing
from aiotf._values import protos
from aiotf.errors import Error, InvalidArgumentError, NotFoundError, UnimplementedError

GRAPH_FILE = "saved_model.pb"
# What a SavedModel may have besides its graph and its variables. Keras 2 describes its layers in the last.
SIDE_FILES = ("assets", "assets.extra", "keras_metadata.pb")
MODEL_PARTS = (GRAPH_FILE, "variables", *SIDE_FILES)

_TEXT_FILE = "saved_model.pbtxt"
_ARCHIVE = "an archive. Unpack it."
_FROM_GRAPH = "Open it with Model.from_graph, or with --inputs and --outputs on the command line."
_OTHER_FORMATS = {
    **dict.fromkeys(keras_files.SUFFIXES, "a Keras file. Give the path of that file."),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".tar"), _ARCHIVE),
    ".pbtxt": "in text format, and only the binary one is read. Save it with as_text=False.",
    ".tflite": "a TensorFlow Lite model, which needs that runtime.",
}
_ONLY_VARIABLES = (
    "a checkpoint with no .meta file, so it holds variables but no graph. Build the model in TensorFlow, restore it "
    "and export it, or call Session.restore on a graph that has those variables."
)


def find_folder(path: Path) -> Path:
    """The folder that holds saved_model.pb: `path`, or the highest of the numbered versions in it."""
    if is_file(path):
        if path.name == GRAPH_FILE:
            return path.parent
        if path.name == _TEXT_FILE:
            raise _text_form(path.parent)
        raise InvalidArgumentError(f"{path} is not a SavedModel but {_what_file_is(path)}")
    if not is_folder(path):
        if checkpoint := _as_checkpoint(path):
            raise InvalidArgumentError(f"{path} is not a SavedModel but {checkpoint}")
        raise NotFoundError(f"There is no model at {path}: that path does not exist.")
    if is_file(path / GRAPH_FILE):
        return path
    children = sorted(path.iterdir())
    versions = [child for child in children if child.name.isdecimal()]
    for folder in *sorted(versions, key=lambda child: int(child.name), reverse=True), path:
        # A version that cannot be read is an error: an older one would be served in its place, unnoticed.
        if is_file(folder / GRAPH_FILE):
            return folder
        if is_file(folder / _TEXT_FILE):
            raise _text_form(folder)
    raise NotFoundError(
        f"There is no model at {path}: it holds neither {GRAPH_FILE} nor numbered versions.{_hint(children)}"
    )


def read_meta_graph(folder: Path, tags: list[str] | None) -> Any:
    file = folder / GRAPH_FILE
    data = read_file(file)
    try:
        meta_graphs = protos.SavedModel.FromString(data).meta_graphs
    except (DecodeError, UnicodeDecodeError):
        meta_graphs = ()
    if not meta_graphs or not all(meta_graph.graph_def for meta_graph in meta_graphs):
        if frozen := _as_frozen_graph(data):
            raise InvalidArgumentError(f"Despite its name, {file} is not a SavedModel but {frozen}")
        raise damaged(file, data, "a SavedModel")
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


def advice_for_graph(path: Path) -> str:
    """Why `Model.from_graph` cannot open a path that has no .meta file. Empty if it may be a GraphDef's."""
    if is_folder(path):
        found = sorted(file.name for file in path.glob("*.meta"))
        return f"{path} is a folder. Give one of its checkpoints: {listing(found)}." if found else ""
    if path.suffix.lower() in keras_files.SUFFIXES:
        return f"{path} is a Keras file, which names its own inputs and outputs. Open it with Model.load."
    is_checkpoint = (prefix_of(path) != path or not is_file(path)) and _as_checkpoint(path)
    return f"{path} is {_ONLY_VARIABLES}" if is_checkpoint else ""


def _text_form(folder: Path) -> Error:
    return UnimplementedError(f"{folder} holds only {_TEXT_FILE}, the text form. Save the model with as_text=False.")


def _hint(children: list[Path]) -> str:
    if models := [child.name for child in children if os.path.isfile(child / GRAPH_FILE)]:
        return f" These folders in it are models: {listing(models)}."
    for child in children:
        if (
            child.suffix in (".pb", ".meta", *_OTHER_FORMATS)
            and child.name != "fingerprint.pb"
            and os.path.isfile(child)
        ):
            return f" {child.name} in it is {_what_file_is(child)}"
    return ""


def _what_file_is(file: Path) -> str:
    if file.suffix in _OTHER_FORMATS:
        return _OTHER_FORMATS[file.suffix]
    if file.suffix == ".pb":
        data = read_file(file)
        if data.startswith(SAVED_MODEL_START):
            return f"its graph under another name. Rename it to {GRAPH_FILE}."
        if frozen := _as_frozen_graph(data):
            return frozen
    return _as_checkpoint(file) or f"a file. Give the folder that holds {GRAPH_FILE}."


def _as_checkpoint(path: Path) -> str:
    """What to say of it if it is a checkpoint's prefix, or one of its files."""
    if (meta_file := meta_file_for(path)) and is_file(meta_file):
        nodes = parse_graph_def(read_meta_file(meta_file).graph_def, str(meta_file))[1]
        return (
            f"a TF1 checkpoint, which names no inputs or outputs. {_FROM_GRAPH} Its placeholders: "
            f"{_placeholders(nodes)}. Its likely outputs: {listing(_likely_outputs(nodes))}."
        )
    return _ONLY_VARIABLES if is_file(with_ending(prefix_of(path), ".index")) else ""


def _as_frozen_graph(data: bytes) -> str:
    """How to open it, or nothing if it is no GraphDef."""
    try:
        _, nodes = parse_graph_def(data, "the file")
    except InvalidArgumentError:
        return ""
    used = {node_of(source) for node in nodes for source in node.input}
    ends = [node.name for node in nodes if node.name not in used and node.input]
    found = f"Its placeholders: {_placeholders(nodes)}. Its last operations: {listing(ends)}."
    return f"a GraphDef, such as a frozen graph. {_FROM_GRAPH} {found}" if nodes else ""


def _placeholders(nodes: list[Any]) -> str:
    return listing(f"{node.name}:0" for node in nodes if node.op.startswith("Placeholder") and not _is_training(node))


def _likely_outputs(nodes: list[Any]) -> list[str]:
    """Last first. A training graph ends in updates, so these are the tensors that its author named, and activations."""
    fed = {node.name for node in nodes if node.op.startswith("Placeholder") and not _is_training(node)}
    likely = []
    for node in nodes:  # TF1 writes each node after its inputs
        if not _is_training(node) and any(node_of(source) in fed for source in node.input):
            fed.add(node.name)
            name = node.name.rpartition("/")[2].rstrip("0123456789_")
            is_named = "/" not in node.name and name.lower() != node.op.lower().removesuffix("v2")
            if is_named or node.op in ("Softmax", "Sigmoid", "ArgMax", "BiasAdd"):
                likely.append(node.name)
    return likely[::-1]


def _is_training(node: Any) -> bool:
    return node.op == "NoOp" or kinds.writes(node.op) or re.match(r"(save|gradients)(_\d+)?/", node.name) is not None
