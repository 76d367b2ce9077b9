"""Follows the small tensors from which a graph computes shapes, element by element.

So `Reshape(x, [Shape(x)[0], -1])` is known to keep the rows first, while `x / Shape(x)[0]` depends on the batch.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from aiotf._program.rows.facts import CLEAN, ROWS, Cursor, Fact, FromCount, Note, Padded, Rows, Taints
from aiotf._program.rows.op import Op, Unclear, product, rule, sizes_of
from aiotf._values.dtypes import Array, DType
from aiotf._values.tensors import array_from_proto

_MOST_ELEMENTS = 64
UNKNOWN = "unknown"  # a bound of a slice, where None would mean that there is no bound
INTEGERS = (DType.int32, DType.int64)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
    "Neg": operator.neg,
    "Abs": abs,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": operator.not_,
}
_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")


def calculate(op: Op, *operands: Any) -> Any:
    """One element of an element-wise op's output, or None for one that is not known but does not follow the batch."""
    kind, first, last = op.type, operands[0], operands[-1]
    if kind in ("Select", "SelectV2") and (isinstance(first, bool) or operands[1] == last):
        return operands[1] if first else last
    if kind == "Cast" and op.attr("DstT", "type") in INTEGERS:
        return int(first) if isinstance(first, bool | float) and math.isfinite(first) else first
    if any(isinstance(operand, FromCount) for operand in operands):
        raise Unclear
    if not any(isinstance(operand, Rows | Padded | Cursor) for operand in operands):
        if kind == "Cast":
            return first if first in (0, 1) and op.attr("DstT", "type") != DType.bool else None
        is_known = kind in _ARITHMETIC and None not in operands and not (kind.startswith("Floor") and last == 0)
        return _ARITHMETIC[kind](*operands) if is_known else None
    if Cursor.THIS_ROW in operands and kind in ("Add", "AddV2") and 1 in operands:
        return Cursor.NEXT_ROW
    if isinstance(first, Cursor) and kind in ("Add", "AddV2", "Sub") and isinstance(last, int):
        return Cursor.OTHER_ROW if last else first
    if kind in ("Maximum", "Minimum", "FloorMod") and {Cursor.NEXT_ROW, Cursor.OTHER_ROW} & {first, last}:
        return Cursor.OTHER_ROW
    if (kind, operands) in (("Less", (Cursor.THIS_ROW, ROWS)), ("LogicalAnd", (Cursor.ROWS_ARE_LEFT,) * 2)):
        return Cursor.ROWS_ARE_LEFT
    if kind == "LogicalAnd" and True in operands:
        return last if first is True else first
    if any(isinstance(operand, Cursor) for operand in operands):
        raise Unclear
    return _calculate_with_rows(kind, first, last)


def _calculate_with_rows(kind: str, first: Any, last: Any) -> Any:
    if kind == "Mul" and not any(isinstance(operand, int | float) and operand < 1 for operand in (first, last)):
        return product((first, last))
    if kind in ("Add", "AddV2", "Sub") and last == 0:
        return first
    if first == last == ROWS and kind in _ARITHMETIC and kind not in ("Add", "AddV2"):
        return first if kind in ("Maximum", "Minimum") else _ARITHMETIC[kind](1, 1)
    if kind == "FloorDiv" and isinstance(first, Rows) and last == ROWS and not first.ragged:
        return product([first.each, first.repeats])
    if kind == "Mul" and 0 in (first, last):
        return 0
    rows, number = (first, last) if isinstance(first, Rows) else (last, first)
    if isinstance(rows, Rows) and not rows.ragged and isinstance(number, int):
        if kind == "FloorDiv" and rows is first and number > 0 and rows.each and rows.each % number == 0:
            return replace(rows, each=rows.each // number)
        # A batch has at least one row. If each has no elements, it is empty alone too.
        if kind == "Maximum" and number <= bool(rows.each):
            return rows
        if kind in _COMPARISONS and number < 1:
            is_known = rows.each or number < 0
            return _ARITHMETIC[kind](*((1, number) if rows is first else (number, 1))) if is_known else None
    raise Unclear


def evaluate(op: Op) -> Fact | None:
    """The fact with its value, if the op is one that computes shapes and its inputs are small."""
    function = _ON_ARRAYS.get(op.type)
    if function is None and op.type not in _ARITHMETIC and op.type not in ("Cast", "Select", "SelectV2"):
        return None
    return _evaluated(op, function or _for_each_element(calculate))


def evaluate_other_sizes(op: Op) -> Fact | None:
    """For an element-wise op on a whole shape. In `cast(shape(x), float32)`, only the first size follows the batch."""
    elements = [element for fact in op.inputs for element in fact.value or ()]
    if any(isinstance(x, Padded | Cursor) or (isinstance(x, Rows) and x.ragged) for x in elements):
        return None
    if not any(isinstance(element, Rows | FromCount) for element in elements):
        return None
    return _evaluated(op, _for_each_element(_calculate_or_mark))


def _calculate_or_mark(op: Op, *operands: Any) -> Any:
    try:
        return calculate(op, *operands)
    except (Unclear, TypeError):
        return FromCount(op.label)


def _for_each_element(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *arrays: np.frompyfunc(lambda *operands: function(op, *operands), len(arrays), 1)(*arrays)


def _evaluated(op: Op, function: Callable[..., Any]) -> Fact | None:
    if all(fact.value is None for fact in op.inputs) or not all(map(_is_small, op.inputs)):
        return None
    arrays = [np.array(x.value or [None] * math.prod(x.shape), object).reshape(x.shape) for x in op.inputs]  # type: ignore[arg-type]
    try:
        result = function(op, *arrays)
    except (Unclear, TypeError, ValueError, IndexError):  # as from an index that is not known
        return None
    result = np.asarray(result, object)
    if result.size > _MOST_ELEMENTS:
        return None
    for index in range(len(arrays)):
        op.take(index)
    fact = Fact(result.shape, tuple(result.flat))
    if result.size and all(isinstance(element, FromCount) for element in result.flat):
        return Fact(result.shape, taints=fact.taints_as_data(op.label))
    return fact


def _is_small(fact: Fact) -> bool:
    if fact.shape is None or fact.positions or fact.note is Note.AT_LEAST or fact.taints.mixed or fact.taints.uneven:
        return False
    return all(isinstance(size, int) for size in fact.shape) and math.prod(fact.shape) <= _MOST_ELEMENTS  # type: ignore[arg-type]


def subscripts(op: Op, rank: int) -> list[Any]:
    """A StridedSlice as Python would write it: a slice or a 1-tuple for each axis, and None for each new one."""
    masks = [op.attr(f"{name}_mask", "i") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")]
    items: list[Any] = []
    for bit, bounds in enumerate(zip(op.sizes(1), op.sizes(2), op.sizes(3), strict=True)):
        from_start, to_end, is_ellipsis, is_new, shrinks = (mask >> bit & 1 for mask in masks)
        begin, end, stride = (UNKNOWN if bound is None else bound for bound in bounds)
        whole = slice(None if from_start else begin, None if to_end else end, stride)
        items.append(... if is_ellipsis else None if is_new else (begin,) if shrinks else whole)
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None, None, 1)] * (rank - sum(item not in (None, ...) for item in items))
    return items


def _slice(op: Op, array: Array, begin: Array, size: Array) -> Array:
    return array[tuple(slice(at, None if count == -1 else at + count) for at, count in zip(begin, size, strict=True))]


def _known(array: Array) -> Any:
    return array.astype(np.int64).tolist()


def _gather(op: Op, array: Array, indices: Array, axis: Array) -> Any:
    if op.attr("batch_dims", "i"):
        raise Unclear
    return np.take(array, np.array(_known(indices), np.int64), _known(axis))


def _product(op: Op, array: Array, axis: Array) -> Any:
    if array.ndim != 1 or axis.size != 1:
        raise Unclear
    return [product(array)] if op.attr("keep_dims", "b") else product(array)


def _broadcast_shapes(op: Op, first: Array, second: Array) -> Any:
    length = max(len(first), len(second))
    pairs = list(zip(*([1] * (length - len(shape)) + list(shape) for shape in (first, second)), strict=True))
    if any(1 not in pair and pair[0] != pair[1] and not all(isinstance(x, int | None) for x in pair) for pair in pairs):
        raise Unclear
    return [b if a == 1 or (a is None and b != 1) else a for a, b in pairs]


def _limited(count: int) -> int:
    if count > _MOST_ELEMENTS:
        raise Unclear
    return count


# Each takes the op and its inputs' values, as arrays of objects.
_ON_ARRAYS: dict[str, Any] = {
    "Pack": lambda op, *arrays: np.stack(arrays, op.attr("axis", "i")),
    "ConcatV2": lambda op, *arrays: np.concatenate(arrays[:-1], _known(arrays[-1])),
    "Reshape": lambda op, array, shape: array.reshape(_known(shape)),
    "ExpandDims": lambda op, array, axis: np.expand_dims(array, _known(axis.ravel())[0]),
    "Squeeze": lambda op, array: array.squeeze(tuple(op.node.attr["squeeze_dims"].list.i) or None),
    "Transpose": lambda op, array, order: array.transpose(_known(order)),
    "ReverseV2": lambda op, array, axes: np.flip(array, _known(axes)),
    "Fill": lambda op, shape, value: np.full(_limited(math.prod(_known(shape))), value).reshape(_known(shape)),
    "Range": lambda op, *bounds: (numbers := range(*(bound.item() for bound in bounds)))[: _limited(len(numbers))],
    "StridedSlice": lambda op, array, *_: array[
        tuple(x[0] if isinstance(x, tuple) else x for x in subscripts(op, array.ndim))
    ],
    "ZerosLike": lambda op, array: np.zeros_like(array),
    "OnesLike": lambda op, array: np.ones_like(array),
    "Slice": _slice,
    "GatherV2": _gather,
    "Prod": _product,
    "BroadcastArgs": _broadcast_shapes,
}


@rule("Const")
def _constant(op: Op) -> Fact:
    if "value" not in op.node.attr:  # weights, which were not read
        return Fact(op.static_shapes()[0])
    tensor = op.node.attr["value"].tensor
    fact = Fact(sizes_of(tensor.tensor_shape))
    is_followed = tensor.dtype in (*INTEGERS, DType.bool) or (tensor.dtype == DType.float32 and fact.shape == ())
    if not (is_followed and _is_small(fact)):
        return fact
    elements = array_from_proto(tensor, op.label).ravel().tolist()
    return replace(fact, value=tuple(None if element != element else element for element in elements))  # NaN


@rule("Shape ShapeN VariableShape")
def _shape(op: Op) -> list[Fact]:
    return [_shape_of(op, index) for index in range(len(op.inputs))]


def _shape_of(op: Op, index: int) -> Fact:
    fact = op.take(index, CLEAN)
    if fact.shape is None:
        return Fact((None,), taints=fact.taints)
    if None in fact.shape and (fact.taints.placed or (fact.positions and fact.positions.kind == "splits")):
        return Fact((len(fact.shape),), taints=fact.taints_as_data(op.label))
    return Fact((len(fact.shape),), fact.shape, taints=shape_taints(fact))


def shape_taints(fact: Fact) -> Taints:
    """Those of its taints that hold for its shape too. A shape that other rows decide is never known."""
    taints = fact.taints
    if fact.shape is None or taints is CLEAN:
        return taints
    return Taints(doubt=taints.doubt, is_one_row=taints.is_one_row and None in fact.shape)


@rule("Size")
def _size(op: Op) -> Fact:
    shape = _shape_of(op, 0)
    return Fact((), None if shape.value is None else (product(shape.value),), taints=shape.taints)


@rule("Rank")
def _rank(op: Op) -> Fact:
    shape = op.take(0, Taints(doubt=op.inputs[0].taints.doubt)).shape
    return Fact((), None if shape is None else (len(shape),))


@rule("Unpack")
def _unpack(op: Op) -> list[Fact]:
    fact, shape = op.take(0), op.shape(0)
    axis, count = op.attr("axis", "i") % len(shape), op.attr("num", "i")
    rest = shape[:axis] + shape[axis + 1 :]
    if fact.value is not None:
        parts = np.moveaxis(np.array(fact.value, object).reshape(shape), axis, 0).reshape(count, -1)  # type: ignore[arg-type]
        return [Fact(rest, tuple(part)) for part in parts]
    op.combine([shape[axis]])
    if fact.positions and fact.positions.column == axis - len(shape):
        return [Fact(rest, positions=replace(fact.positions, column=None)), *[Fact(rest)] * (count - 1)]
    return [Fact(rest, taints=fact.taints_as_data(op.label))] * count
