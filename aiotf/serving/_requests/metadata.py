"""A model's status and metadata, in the JSON form of TF Serving's messages. There, an int64 is a string."""

from typing import Any

from google.protobuf import json_format

from aiotf import Signature, TensorSpec
from aiotf._formats.serving_messages import DTYPE_NAMES, message_class
from aiotf._formats.tensor_protos import write_tensor
from aiotf.serving._catalog.served import Served
from aiotf.serving._catalog.versions import ServedVersion


def status(served: Served, number: int | None, label: str | None) -> dict[str, Any]:
    numbers = served.versions() if number is None and label is None else [served.choose(number, label).number]
    ok = {"error_code": "OK", "error_message": ""}
    return {"model_version_status": [{"version": str(each), "state": "AVAILABLE", "status": ok} for each in numbers]}


def metadata(name: str, version: ServedVersion) -> dict[str, Any]:
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version.number)},
        "metadata": {"signature_def": signature_def_map(version)},
    }


def signature_def_map(version: ServedVersion) -> dict[str, Any]:
    return {"signature_def": {key: _signature_def(signature) for key, signature in version.signatures.items()}}


def _signature_def(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": {name: _tensor_info(spec) for name, spec in signature.inputs.items()},
        "outputs": {name: _tensor_info(spec) for name, spec in signature.outputs.items()},
        "method_name": signature.method_name,
        "defaults": {name: _default(spec) for name, spec in signature.inputs.items() if spec.default is not None},
    }


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    return {"dtype": DTYPE_NAMES[spec.dtype], "tensor_shape": _shape(spec.shape), "name": spec.name}


def _default(spec: TensorSpec) -> dict[str, Any]:
    assert spec.default is not None
    tensor = message_class("TensorProto")()
    write_tensor(tensor, spec.default, spec.dtype)
    fields = json_format.MessageToDict(tensor, preserving_proto_field_name=True)
    return {**fields, "tensor_shape": _shape(spec.default.shape)}


def _shape(shape: tuple[int | None, ...] | None) -> dict[str, Any]:
    axes = [{"size": str(-1 if size is None else size), "name": ""} for size in shape or ()]
    return {"dim": axes, "unknown_rank": shape is None}
