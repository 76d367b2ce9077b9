"""Proves shapes, by giving TensorFlow's own inference a twin of each node in a private graph.

The twins start from the shapes of the feeds and carry no claim, so what is inferred for them holds in every run.
A twin is made when its shape is first asked for.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from aiotf._graph.nodes import add_node
from aiotf._graph.operation import Output
from aiotf._graph.store import Store
from aiotf._ops.attrs import Constant, encode_attr
from aiotf._ops.registry import registered_ops
from aiotf._optimize.nodes import Node, Value, tensor_types
from aiotf._util.toposort import needs_first
from aiotf._values import protos
from aiotf._values.dtypes import Array, DType, Shape
from aiotf._values.tensors import adopt_tensor, delete_tensor, read_tensor
from aiotf.errors import Error
from aiotf.native import call, without_gil

# Inference reads the values of constants such as paddings and axes. Of a larger one, it gets only the shape.
_MOST_ELEMENTS_READ = 16
# For any other op, an attribute that holds a shape is a claim, as a loop's `output_shapes` is.
_ENFORCE_THEIR_SHAPES = frozenset(
    {"EnsureShape", "VarHandleOp", "VariableV2", "ParseExample", "ParseExampleV2", "ParseSingleExample"}
)


def merged(first: Shape, second: Shape) -> Shape:
    """All that two shapes of one tensor say. Where they disagree, the first is right."""
    if first is None or second is None or len(first) != len(second):
        return second if first is None else first
    return tuple(other if size is None else size for size, other in zip(first, second, strict=True))


class Shapes:
    def __init__(self) -> None:
        self._store = Store()
        self._twins: dict[Value, Output] = {}
        self._names = map(str, itertools.count())

    def clear(self) -> None:
        vars(self).clear()

    def declare(self, feed: Value, shape: Shape) -> None:
        self._twins[feed] = self._placeholder(feed, shape)

    def prove(self, value: Value) -> Shape:
        if value.array is not None:
            return tuple(value.array.shape)
        if value not in self._twins:
            for node in needs_first([value.producer], self._lacking):
                for output, twin in zip(node.outputs, self._make_twins(node), strict=True):
                    self._twins.setdefault(output, twin)
        return self._twins[value].shape

    def note_equal(self, old: Value, new: Value) -> None:
        """Keep what was proven of `old`. If more is known of `new`, infer the shapes that follow it again."""
        if old not in self._twins:
            return
        known = self._twins[old].shape
        if merged(known, new.shape) != known or (new.is_constant and new.dtype != DType.float32):
            pending = [output for user in old.users for output in user.outputs]
            while pending:
                if self._twins.pop(value := pending.pop(), None) is not None:
                    pending += [output for user in value.users for output in user.outputs]
        elif new.shape != known:
            self._twins[new] = self._twins[old]

    def evaluate(self, op: str, operand: Array) -> Array:
        """What TensorFlow's kernel for an op of one operand makes of a float32 array."""
        constant = {"dtype": protos.AttrValue(type=DType.float32), "value": encode_attr("tensor", operand, op)}
        (result,), tensor = self._add(op, self._add("Const", (), constant), {}), ctypes.c_void_p()
        call(without_gil.TF_TryEvaluateConstant, self._store.pointer, result._port, ctypes.byref(tensor))
        assert tensor.value, f"TensorFlow cannot evaluate {op}."
        try:
            return read_tensor(adopt_tensor(tensor.value), op)
        finally:
            delete_tensor(tensor.value)

    def _lacking(self, node: Node) -> list[Node]:
        return [value.producer for value in node.inputs if value not in self._twins and _can_infer(node.op)]

    def _make_twins(self, node: Node) -> Sequence[Output]:
        if node.op == "Const":
            return [self._constant(node.output)]
        if _can_infer(node.op) and (not node.is_shared or node.op in _ENFORCE_THEIR_SHAPES):
            twins, operands = (self._twins[value] for value in node.inputs), list[Any]()
            for argument, types in tensor_types(registered_ops()[node.op].input_arg, node.attrs):
                tensors = list(itertools.islice(twins, len(types)))
                operands.append(tensors if argument.number_attr or argument.type_list_attr else tensors[0])
            try:
                return self._add(node.op, operands, node.attrs)
            except Error:
                pass  # The shapes do not fit, which is for a run to report.
        return [self._placeholder(output, None) for output in node.outputs]

    def _constant(self, value: Value) -> Output:
        attrs, array = value.producer.attrs, value.array
        shape = tuple(dim.size for dim in attrs["value"].tensor.tensor_shape.dim) if array is None else array.shape
        if math.prod(shape) > _MOST_ELEMENTS_READ or value.dtype == DType.bfloat16:
            return self._placeholder(value, shape)
        if array is not None:
            attrs = {**attrs, "value": encode_attr("tensor", Constant(array, DType(value.dtype)), "A constant")}
        return self._add("Const", (), attrs)[0]

    def _placeholder(self, value: Value, shape: Shape) -> Output:
        attrs = {"dtype": protos.AttrValue(type=value.dtype), "shape": encode_attr("shape", shape, "A shape")}
        return self._add("Placeholder", (), attrs)[0]

    def _add(self, op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Output]:
        public = {key: value.SerializeToString() for key, value in attrs.items() if not key.startswith("_")}
        return add_node(self._store, op, next(self._names), operands, public).outputs


@functools.cache
def _can_infer(op: str) -> bool:
    """Not for a call, a TF1 loop's way back, or a list of tensors, whose shapes are claimed when it is made."""
    definition = registered_ops().get(op)
    if definition is None or op.endswith("NextIteration") or op.startswith(("TensorList", "TensorArray")):
        return False
    kinds = " ".join(attr.type for attr in definition.attr)
    return op in _ENFORCE_THEIR_SHAPES or not ("shape" in kinds or "func" in kinds)
