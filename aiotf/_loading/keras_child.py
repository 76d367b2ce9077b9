"""The script that `keras_files.py` runs in a process of its own: `python keras_child.py FILE FOLDER REFUSAL`.

It exports FILE to FOLDER, or else writes to REFUSAL the name of an error class and the cause, as a JSON list.
It imports nothing of aiotf, and aiotf never imports it.
"""

import importlib
import json
import os
import re
import shutil
import sys
import threading
import zipfile
from pathlib import Path
from typing import Any

_EXPORT = "call model.export(folder), and open that folder."
_ONLY_WEIGHTS = f"It holds only weights, and no model. Build the model in Keras, call load_weights on it, {_EXPORT}"
_HAS_CODE = (
    "It has a Lambda layer with Python code in it, which Keras's safe mode does not run. If you trust the file, load "
    f"it with keras.models.load_model(path, safe_mode=False), {_EXPORT}"
)
_UNKNOWN_OBJECT = re.compile(
    r"(?:Could not locate (?:class|function) |Unknown [\w ]+: |Could not deserialize (?:class|function) "
    r"|Could not interpret [\w ]+ identifier: )'?([\w.>]+)"
)
# Keras 2 wrote these by itself, for TensorFlow's functions applied to a layer's output.
_KERAS_2_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


class Refusal(Exception):
    """Its arguments are the name of a class in `aiotf.errors`, and the cause with its remedy."""


def main(file: str, folder: str, refusal: str) -> None:
    # On Windows, a library that looks at standard input as it loads would wait for the read that watches the parent.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_exit_with_parent, args=[lifeline, Path(folder).parent], daemon=True).start()
    try:
        config, version = _read_config(file)
        # Before version 3.11.3, Keras ignores safe mode for an .h5 file.
        if re.search(r'"class_name":\s*"__lambda__"|"(function|output_shape)_type":\s*"lambda"', config):
            raise Refusal("InvalidArgumentError", _HAS_CODE)
        _export(_load(file, version), folder)
    except Refusal as error:
        Path(refusal).write_text(json.dumps(error.args))
    os._exit(0)  # TensorFlow takes most of a second to shut down


def _exit_with_parent(lifeline: int, scratch: Path) -> None:
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Refusal(
            "FailedPreconditionError",
            f"That needs Keras and TensorFlow's Python package, but `import {name}` failed: {error}. Run `pip install "
            "tensorflow keras h5py`, or run `aiotf convert` on a machine that has them.",
        ) from None


def _read_config(file: str) -> tuple[str, str]:
    """The model's description as JSON, and the version of Keras that wrote it."""
    h5py = _package("h5py")
    try:
        if h5py.is_hdf5(file):
            with h5py.File(file, "r") as opened:
                if "model_config" not in opened.attrs:
                    raise Refusal("InvalidArgumentError", _ONLY_WEIGHTS)
                return _text(opened.attrs["model_config"]), _text(opened.attrs.get("keras_version", ""))
        with zipfile.ZipFile(file) as archive:
            return _text(archive.read("config.json")), json.loads(archive.read("metadata.json"))["keras_version"]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise Refusal("DataLossError", f"It is damaged, cut short, or not a Keras file: {_brief(error)}.") from None


def _load(file: str, version: str) -> Any:
    _package("tensorflow")
    keras = _package("keras")
    # Keras goes by the suffix, but Keras 2 wrote HDF5 under the name .keras too.
    suffix = ".h5" if _package("h5py").is_hdf5(file) else ".keras"
    if not file.endswith(suffix):
        file = shutil.copyfile(file, Path(os.environ["TMPDIR"], f"renamed{suffix}")).as_posix()
    try:
        return keras.models.load_model(file, compile=False, safe_mode=True)
    except Exception as error:
        unknown = _UNKNOWN_OBJECT.findall(str(error))
        if "safe_mode" in str(error) or "unsafe_deserialization" in str(error):
            raise Refusal("InvalidArgumentError", _HAS_CODE) from None
        if unknown and unknown[-1] not in _KERAS_2_LAYERS and "keras.src.engine" not in str(error)[:500]:
            raise Refusal(
                "InvalidArgumentError",
                f"It has the custom layer or function {unknown[-1]!r}, whose code is not in the file. Load it where "
                f"that code is, with keras.models.load_model(path, custom_objects=...), {_EXPORT}",
            ) from None
        if version.startswith(("1.", "2.")):
            raise Refusal(
                "InvalidArgumentError",
                f"Keras 2 wrote it (version {version}), and Keras {keras.__version__} cannot read it: {_brief(error)}. "
                f"Run `pip install tf_keras`, load it with tf_keras.models.load_model, {_EXPORT}",
            ) from None
        raise Refusal(
            "InvalidArgumentError",
            f"Keras {keras.__version__} cannot read it: {_brief(error)}. Load it with Keras {version}, which wrote it, "
            + _EXPORT,
        ) from None


def _export(model: Any, folder: str) -> None:
    """As `model.export` does, but that changes the names of some inputs, and refuses others."""
    keras, tf = _package("keras"), _package("tensorflow")
    if not (tensors := getattr(model, "inputs", None)):
        raise Refusal(
            "InvalidArgumentError",
            f"It was saved before it was built, so its inputs are unknown. Load it in Keras, run it once, {_EXPORT}",
        )
    structure = getattr(model, "_inputs_struct", tensors[0] if len(tensors) == 1 else tensors)
    names = [tensor.name for tensor in keras.tree.flatten(structure)]
    if isinstance(structure, dict) and len(structure) == len(names):
        names = keras.tree.flatten({key: key for key in structure})  # the names that Keras's own `predict` takes
    # A stateful layer keeps a state for each row, so only then is the number of rows fixed.
    has_state = any(getattr(layer, "stateful", False) for layer in model._flatten_layers())
    aliases = [name if name.isidentifier() and name.isascii() else f"input__{at}" for at, name in enumerate(names)]
    specs = [
        tf.TensorSpec([tensor.shape[0] if has_state else None, *tensor.shape[1:]], tensor.dtype, alias)
        for tensor, alias in zip(keras.tree.flatten(structure), aliases, strict=True)
    ]

    def serve(*inputs: Any) -> Any:
        return model(keras.tree.pack_sequence_as(structure, inputs), training=False)

    try:
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", serve, input_signature=specs)
        archive.write_out(folder)
    except Exception as error:
        if isinstance(error, OSError | tf.errors.ResourceExhaustedError):
            raise Refusal("ResourceExhaustedError", f"Its export could not be written: {_brief(error)}.") from None
        raise Refusal("InvalidArgumentError", f"Keras reads it, but cannot export it: {_brief(error)}.") from None
    if aliases != names:
        _rename_inputs(Path(folder, "saved_model.pb"), dict(zip(aliases, names, strict=True)))


def _rename_inputs(file: Path, names: dict[str, str]) -> None:
    saved_model = _package("tensorflow.core.protobuf.saved_model_pb2").SavedModel.FromString(file.read_bytes())
    for signature in saved_model.meta_graphs[0].signature_def.values():
        for alias in [alias for alias in signature.inputs if names.get(alias, alias) != alias]:
            signature.inputs[names[alias]].CopyFrom(signature.inputs[alias])
            del signature.inputs[alias]
    file.write_bytes(saved_model.SerializeToString())


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _brief(error: BaseException) -> str:
    """Keras wraps an error in one for each layer around it, each with that layer's whole configuration."""
    cause = str(error).rpartition("Exception encountered: ")[2]
    return repr(" ".join(re.sub(r"\x1b\[\d+m", "", cause).split())[:300])


if __name__ == "__main__":
    main(*sys.argv[1:])
