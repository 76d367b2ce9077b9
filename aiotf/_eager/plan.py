"""One TFE_Execute, prepared for all the calls that share an op, its attributes and a device."""

import ctypes
import functools
import re
import uuid
from collections.abc import Sequence
from typing import Any

from aiotf._eager.cancel import Canceller
from aiotf._eager.context import SMALL, VIEW, NativeContext
from aiotf._eager.rules import check_operands
from aiotf._eager.tensor import Tensor
from aiotf._ops.binder import Binding, OpSpec
from aiotf._ops.function import Function
from aiotf._ops.preconditions import has_unsafe_kernel
from aiotf._ops.variables import ANONYMOUS_NAME
from aiotf._program import kinds
from aiotf._program.calls import functions_in
from aiotf._values import protos
from aiotf._values.dtypes import DType
from aiotf.native import check, thread_status, with_gil, without_gil

# Blocking ops that get on without another op's help.
_SELF_DRIVEN = re.compile(r".*(Iterator|Dataset).*|Batch|BatchFunction|Unbatch")
# Each has one output, and does work that the sizes of its inputs bound, whatever their values. Fill does not.
_BOUNDED = re.compile(
    r"Abs|Add|AddV2|ArgM(ax|in)|BiasAdd|Cast|Ceil|Cos|(Real|Floor)?Div|(Not|Greater|Less)?Equal|Exp|ExpandDims|Floor"
    r"|FloorMod|Greater|Identity|Less|Log|(Log)?Softmax|Logical(And|Not|Or)|MatMul|M(ax|in)(imum)?|Mean|Mul|Neg|Pow"
    r"|Prod|Rank|Reciprocal|Relu|Reshape|Round|Rsqrt|Shape|Sigmoid|Sign|Sin|Size|Sqrt|Square|Squeeze|Sub|Sum|Tanh"
    r"|SquaredDifference|Transpose|ZerosLike"
)
# Their outputs may share a part of an input's buffer, or the whole of it.
_SLICING = frozenset({"Slice", "StridedSlice", "Split", "SplitV", "Unpack"})
_FORWARDING = frozenset({"Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "Bitcast", "StopGradient"})
_MOST_PLANS = 4096
_LARGEST_KEPT_BYTES = 4096
# TFE_Execute writes the count back, which for these ops leaves it as it is.
_ONE = ctypes.c_int(1)
_ONE_OUTPUT = ctypes.addressof(_ONE)


class OpPlan:
    def __init__(self, runtime: NativeContext, target: Any, spec: OpSpec, binding: Binding, device: str | None) -> None:
        self.label = spec.name
        self.output_dtypes = binding.output_dtypes
        is_unsafe = isinstance(target, str) and has_unsafe_kernel(target, binding.given)
        self.check_operands = functools.partial(check_operands, spec, binding) if is_unsafe else None
        self._device = None if device is None else device.encode()
        self._new_outputs: Any = ctypes.c_void_p * len(self.output_dtypes)
        # The inputs' devices -> the outputs' placements, as TensorFlow chose them before.
        self.placements: dict[tuple[str, ...], list[tuple[str, str]]] = {}

        self.gives_resources = DType.resource in self.output_dtypes
        self._holds = None
        if spec.name == "VarHandleOp":
            self._holds = DType(protos.AttrValue.FromString(binding.attrs["dtype"]).type)

        op_types = {spec.name}
        names: dict[Function, str] = {}
        for function in (target, *binding.functions) if isinstance(target, Function) else binding.functions:
            names[function], inner = runtime.functions.register(runtime.pointer, function)
            op_types |= inner
        self._name = names.get(target, spec.name).encode()
        self.blocks = any(map(kinds.blocks, op_types))
        self.can_stop = spec.is_stateful or self.blocks or bool(names)
        self._waits_for_peer = any(kinds.blocks(op) and not _SELF_DRIVEN.fullmatch(op) for op in op_types)
        self._cancellations = runtime.cancellations
        self._computes = bool(names)
        self._slices_inside = bool(names) and not _SLICING.isdisjoint(op_types)
        self._shares_inputs = spec.name in _SLICING or spec.name in _FORWARDING
        self._is_bounded = not names and runtime.sole_placement is not None and bool(_BOUNDED.fullmatch(spec.name))
        # On tiny inputs it takes microseconds, less than handing the GIL over would. A first run makes the kernel.
        self.is_brief = False

        # TensorFlow infers the rest from single inputs. Lists are added item by item, which tells it nothing.
        attrs = {name: data for name, data in binding.attrs.items() if spec.takes_lists or name in binding.given}
        called = iter(binding.functions)
        for name, data in attrs.items():
            if name in spec.attrs and "func" in spec.attrs[name].type:
                value = protos.AttrValue.FromString(data)
                for reference in functions_in(value):
                    reference.name = names[next(called)]
                attrs[name] = value.SerializeToString()
        self.reusable = sum(map(len, attrs.values())) <= _LARGEST_KEPT_BYTES
        # All resources with an empty name would be one and the same.
        if "shared_name" in spec.attrs and self.gives_resources:
            given = protos.AttrValue.FromString(attrs.get("shared_name", b"")).s
            if not given:
                shared_name = ANONYMOUS_NAME if spec.name == "VarHandleOp" else uuid.uuid4().hex.encode()
                attrs["shared_name"] = protos.AttrValue(s=shared_name).SerializeToString()
                self.reusable &= shared_name is ANONYMOUS_NAME
        self._attrs = [(name.encode(), data, len(data)) for name, data in attrs.items()]

    def new_canceller(self) -> Canceller:
        return Canceller(self._cancellations, self._waits_for_peer, self._computes)

    def launch(
        self,
        runtime: NativeContext,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        canceller: Canceller | None,
        functions: Any = without_gil,
    ) -> int:
        """Run the op, or queue it if the thread has an async executor, and give `outputs` their handles."""
        status = thread_status()
        op = with_gil.TFE_NewOp(runtime.pointer, self._name, status)
        if not op:
            check(status, self.label)
        try:
            # Before the inputs: an attribute keeps its first value, and adding an input sets some.
            for name, data, size in self._attrs:
                (with_gil if self.reusable else without_gil).TFE_OpSetAttrValueProto(op, name, data, size, status)
            if self._device is not None:
                with_gil.TFE_OpSetDevice(op, self._device, status)
            if canceller is not None:
                with_gil.TFE_OpSetCancellationManager(op, canceller.pointer, status)
            for tensor in inputs:
                with_gil.TFE_OpAddInput(op, tensor._pointer, status)
            pointers = self._new_outputs()
            functions.TFE_Execute(op, pointers, ctypes.byref(ctypes.c_int(len(outputs))), status)
        finally:
            with_gil.TFE_DeleteOp(op)
        if with_gil.TF_GetCode(status):
            check(status, self.label)
        for tensor, pointer in zip(outputs, pointers[:]):  # noqa: B905  # strict= is slow
            tensor._own(pointer, status)
        if self._slices_inside or (self._shares_inputs and any(tensor._size_class > SMALL for tensor in inputs)):
            for tensor in outputs:
                tensor._size_class = max(tensor._size_class, VIEW)
        if self.gives_resources:
            outputs[0]._holds = inputs[0]._holds if self._name == b"Identity" else self._holds
        self.is_brief = self._is_bounded
        return status

    def run_briefly(self, runtime: NativeContext, inputs: Sequence[Tensor]) -> Tensor:
        """`launch` in sync mode, cut down to what a brief op needs. It keeps the GIL."""
        status = thread_status()
        op = with_gil.TFE_NewOp(runtime.pointer, self._name, status)
        for name, data, size in self._attrs:
            with_gil.TFE_OpSetAttrValueProto(op, name, data, size, status)
        for tensor in inputs:
            with_gil.TFE_OpAddInput(op, tensor._pointer, status)
        pointers = self._new_outputs()
        with_gil.TFE_Execute(op, pointers, _ONE_OUTPUT, status)
        with_gil.TFE_DeleteOp(op)
        pointer = pointers[0]
        if pointer is None:
            check(status, self.label)
        output = Tensor(runtime, self.output_dtypes[0])
        output._own(pointer, status)
        output._measure(status)
        return output


def plan_for(runtime: NativeContext, target: Any, spec: OpSpec, binding: Binding, device: str | None) -> OpPlan:
    plans = runtime.plans
    plan: OpPlan | None = plans.get((binding, device))
    if plan is None:
        plan = OpPlan(runtime, target, spec, binding, device)
        if plan.reusable:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[binding, device] = plan
    return plan
