"""The responses for a model's status and metadata. As in any protocol buffer's JSON, an int64 is a string."""

from typing import Any

from aiotf import DType, Model, TensorSpec

_DTYPE_NAMES = {DType.float16: "half", DType.float32: "float", DType.float64: "double"}


def status(version: int) -> dict[str, Any]:
    ok = {"error_code": "OK", "error_message": ""}
    return {"model_version_status": [{"version": str(version), "state": "AVAILABLE", "status": ok}]}


def metadata(name: str, version: int, model: Model) -> dict[str, Any]:
    signatures = {
        key: {
            "inputs": {name: _tensor_info(spec) for name, spec in signature.inputs.items()},
            "outputs": {name: _tensor_info(spec) for name, spec in signature.outputs.items()},
            "method_name": signature.method_name,
        }
        for key, signature in model.signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    axes = [{"size": str(-1 if size is None else size), "name": ""} for size in spec.shape or ()]
    return {
        "dtype": f"DT_{_DTYPE_NAMES.get(spec.dtype, spec.dtype.name).upper()}",
        "tensor_shape": {"dim": axes, "unknown_rank": spec.shape is None},
        "name": spec.name,
    }
