"""Calls that TensorFlow accepts in eager execution and then crashes on."""

from collections.abc import Mapping
from typing import Any

from aiotf._binder import Binding, OpSpec
from aiotf.errors import UnimplementedError


def require_eager_op(spec: OpSpec) -> OpSpec:
    if spec.uses_refs:
        raise UnimplementedError(
            f"{spec.name} works on reference tensors, which only graphs have. "
            "Use its resource form, such as AssignVariableOp for Assign, or FIFOQueueV2 for FIFOQueue."
        )
    return spec


def check_functions(spec: OpSpec, binding: Binding, attrs: Mapping[str, Any]) -> None:
    pass
