"""The rules for ops that move elements about, by the shapes of their inputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

from aiotf._program.rows.element_wise import broadcast
from aiotf._program.rows.facts import CLEAN, ROWS, Cursor, Fact, Note, Padded, Positions, Rows, Size, Sizes
from aiotf._program.rows.op import Op, Unclear, product, rule


def moved(op: Op, shape: Sequence[Size], index: int = 0) -> Fact:
    """An input's elements in a new shape. Indices stay indices, unless they are only one column of it."""
    fact = op.inputs[index]
    counts = (
        {"note": fact.note, "detail": fact.detail} if fact.note is Note.COUNTS and tuple(shape) == fact.shape else {}
    )
    return Fact(tuple(shape), positions=op.positions(index), fill=fact.fill, **counts)


@rule("Reshape")
def _reshape(op: Op) -> Fact:
    fact = op.inputs[0]
    if fact.shape is None and fact.taints.doubt:
        raise Unclear
    return moved(op, reshaped(op, fact.shape if fact.shape is not None else (None,), op.sizes(1)))


def reshaped(op: Op, source: Sizes, target: list[Any]) -> Sizes:
    """The shape that results from the sizes `target`, of which one may be -1."""
    if any(isinstance(size, Cursor) for size in target):
        raise Unclear
    if padded := [size for size in (*source, *target) if isinstance(size, Padded)]:
        shape = tuple(padded[0] if size == -1 else size for size in target)
        if not (source[:1] == shape[:1] == (ROWS,) and padded[0] in source and padded[0] in shape):
            op.combine(padded)
            return (padded[0],) * len(target)
        return shape
    axis, stated_axis = Fact(source).row_axis, Fact(tuple(target)).row_axis
    if axis is None and stated_axis is None:
        rest = _ratio(product(source), product(size for size in target if size != -1))
        return tuple(rest if size == -1 else size for size in target)
    if axis is None or (stated_axis is None and -1 not in target):
        raise Unclear(lost=set(target) == {None})
    new_axis = target.index(-1) if stated_axis is None else stated_axis
    rows, sizes = cast(Rows, source[axis]), [None if size == -1 else size for size in target]
    stated = target[new_axis]
    if isinstance(stated, Rows) and -1 in target:
        per_row = [
            product([axis.each, axis.repeats]) if isinstance(axis, Rows) else axis for axis in (*source, *target)
        ]
        sizes[target.index(-1)] = _ratio(
            product(per_row[: len(source)]), product(x for x in per_row[len(source) :] if x != -1)
        )
        if stated != ROWS and sizes[target.index(-1)] is None and -1 in target[:new_axis]:
            raise Unclear(lost=True)
    # How many elements lie outside the rows' axis and inside it, now and after the reshape.
    outer = product([*source[:axis], rows.repeats]), product(sizes[:new_axis])
    inner = product([1 if rows.ragged else rows.each, *source[axis + 1 :]]), product(sizes[new_axis + 1 :])
    if rows.ragged or (isinstance(stated, Rows) and stated.ragged):
        if outer != (1, 1) or not (stated == rows or (stated_axis is None and _ratio(*inner) == 1)):
            raise Unclear
        sizes[new_axis] = rows
    else:
        sizes[new_axis] = _reshaped_rows(op, outer, inner, is_one_each=stated == ROWS)
        # With a row's length unknown, [rows, n] to [-1, 4] may succeed by giving one row's last elements to the next.
        known = product(size for size in (rows.each, *source[axis + 1 :]) if size is not None)
        if stated_axis is None and inner[0] is None and inner[1] is not None and _ratio(known, inner[1]) is None:
            op.doubt()
    return tuple(sizes)


def _reshaped_rows(op: Op, outer: tuple[Size, Size], inner: tuple[Size, Size], is_one_each: bool) -> Rows:
    """The rows stay whole if the new axis takes in whole neighbouring axes, and gives no row's elements away."""
    known = [pair for pair in (outer, inner) if None not in pair]
    if is_one_each:
        rows, is_sure = ROWS, bool(known)
        is_scrambled = any(old != new for old, new in known) if known else 1 in outer
    else:
        rows, is_sure = Rows(_ratio(*inner), _ratio(*outer)), outer[1] == 1 or outer in known
        is_scrambled = outer[0] == 1 != outer[1] or any(_ratio(*pair) is None for pair in known)
    if is_scrambled and not op.inputs[0].taints.doubt:
        op.mix()
    elif is_scrambled or not is_sure:
        op.doubt()
    return rows


def _ratio(whole: Size, part: Size) -> int | None:
    return whole // part if isinstance(whole, int) and isinstance(part, int) and part and whole % part == 0 else None


@rule("ExpandDims")
def _expand(op: Op) -> Fact:
    shape = op.shape(0)
    (axis,) = op.axes(1, len(shape) + 1)
    return moved(op, (*shape[:axis], 1, *shape[axis:]))


@rule("Squeeze")
def _squeeze(op: Op) -> Fact:
    shape = op.shape(0)
    axes = [axis % len(shape) for axis in op.node.attr["squeeze_dims"].list.i]
    if not axes:
        if None in shape:
            raise Unclear
        if op.inputs[0].follows_the_batch:
            op.doubt()  # a lone row loses its axis too
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    op.combine(shape[axis] for axis in axes if shape[axis] not in (1, None))
    return moved(op, [size for axis, size in enumerate(shape) if axis not in axes])


@rule("Transpose ConjugateTranspose")
def _transpose(op: Op) -> Fact:
    shape, positions = op.shape(0), op.inputs[0].positions
    if None in op.sizes(1):
        raise Unclear(lost=True)
    order = op.axes(1, len(shape))
    fact = moved(op, [shape[axis] for axis in order])
    if positions and positions.column is not None:
        op.take(0)
        return replace(
            fact, positions=replace(positions, column=order.index(positions.column % len(shape)) - len(shape))
        )
    return fact


@rule("Fill")
def _fill(op: Op) -> Fact:
    return Fact(_stated_shape(op, 0), note=Note.UNIFORM)


def _stated_shape(op: Op, index: int) -> Sizes:
    sizes = op.sizes(index)
    if any(isinstance(size, Cursor) for size in sizes):
        raise Unclear
    return tuple(sizes)


@rule("BroadcastTo")
def _broadcast_to(op: Op) -> Fact:
    if op.inputs[0].note is Note.COUNTS and op.shape(1) == (1,):  # as `tf.repeat` does, to the length that it has
        op.take(1, CLEAN)
        return op.inputs[0]
    return moved(op, broadcast(op, [op.shape(0), _stated_shape(op, 1)]))


@rule("Tile")
def _tile(op: Op) -> Fact:
    shape = []
    for size, times in zip(op.shape(0), _stated_shape(op, 1), strict=True):
        if times != 1 and isinstance(size, Rows):
            if size.ragged or isinstance(times, Rows | Padded):
                raise Unclear
            shape.append(replace(size, repeats=product([size.repeats, times])))
        else:
            if times != 1 and (isinstance(size, Padded) or (isinstance(times, Padded) and size != 1)):
                op.combine([size, times])
            shape.append(product([size, times]))
    return moved(op, shape)


@rule("Range")
def _range(op: Op) -> Fact:
    start, limit, step = (fact.value[0] if fact.value else None for fact in op.inputs)
    if isinstance(limit, Rows) and (start, step) == (0, 1):
        op.take(1)
        return Fact((limit,), positions=Positions("indices", limit, op.label))
    taints = [fact.taints_as_data(op.label) for fact in op.inputs]
    return Fact(None if any(found.mixed or found.placed or found.uneven for found in taints) else (None,))


@rule("OneHot")
def _one_hot(op: Op) -> Fact:
    fact, shape, off = op.inputs[0], op.shape(0), op.inputs[3].value
    axis = op.attr("axis", "i", -1) % (len(shape) + 1)
    (depth,) = _stated_shape(op, 1)
    op.combine([depth])
    fill = off[0] if off and fact.fill is not None and fact.fill < 0 else None
    return Fact((*shape[:axis], depth, *shape[axis:]), fill=fill)


@rule("Pack")
def _pack(op: Op) -> Fact:
    shape = broadcast(op, [op.shape(index) for index in range(len(op.inputs))])
    axis = op.attr("axis", "i") % (len(shape) + 1)
    positions = op.positions(0)
    column = positions and replace(positions, column=axis - len(shape) - 1 if len(op.inputs) > 1 else None)
    return Fact((*shape[:axis], len(op.inputs), *shape[axis:]), positions=column)


@rule("ConcatV2")
def _concatenate(op: Op) -> Fact:
    shapes = [op.shape(index) for index in range(len(op.inputs) - 1)]
    (axis,) = op.axes(-1, len(shapes[0]))
    if len(shapes) == 2 and op.inputs[0].value == (0,) and (ends := op.positions(1, "ends")):
        return Fact((None,), positions=replace(ends, kind="splits", owner=cast(Rows, shapes[1][0])))
    sizes: list[Any] = [shape[axis] for shape in shapes]
    rest = broadcast(op, [shape[:axis] + shape[axis + 1 :] for shape in shapes])
    total: Size = sum(sizes) if all(isinstance(size, int) for size in sizes) else None
    if any(isinstance(size, Rows) for size in sizes):
        first = sizes[0]
        if isinstance(first, Rows) and first.each and len(set(sizes)) == 1:
            total = replace(first, repeats=product([first.repeats, len(sizes)]))
        else:
            total = _among_other_elements(op, sizes)
    else:
        op.combine(size for size in sizes if isinstance(size, Padded))
    positions = op.positions(0, column=axis - len(shapes[0]))
    column = positions and replace(positions, column=axis - len(shapes[0]))
    return Fact((*rest[:axis], total, *rest[axis:]), positions=column)


def _among_other_elements(op: Op, sizes: Sequence[Size]) -> Rows:
    """An axis that has the rows somewhere. To work along it still joins them."""
    if any(isinstance(size, Padded) or (isinstance(size, Rows) and size.ragged) for size in sizes):
        raise Unclear(lost=True)
    op.doubt()
    return Rows(None, None)


@rule("Split SplitV")
def _split(op: Op) -> list[Fact]:
    data, axis_input = (1, 0) if op.type == "Split" else (0, 2)
    shape, count = op.shape(data), op.attr("num_split", "i")
    (axis,) = op.axes(axis_input, len(shape))
    size, parts = shape[axis], (_ratio(shape[axis], count),) * count if op.type == "Split" else _stated_shape(op, 1)
    if (
        (value := op.inputs[data].value) is not None
        and len(shape) == 1
        and all(isinstance(part, int) for part in parts)
    ):
        op.take(data)
        lengths = [len(value) - sum(cast(Any, parts)) - 1 if part == -1 else cast(int, part) for part in parts]
        return [
            Fact((length,), value[end - length : end]) for length, end in zip(lengths, accumulate(lengths), strict=True)
        ]
    if count == 1:
        return [moved(op, shape, data)]
    if isinstance(size, Rows) and (size.repeats != 1 or op.type == "SplitV"):
        repeats = _ratio(size.repeats, count)
        if repeats is None or op.type == "SplitV":
            raise Unclear
        parts = (replace(size, repeats=repeats),) * count
    else:
        op.combine([size, *parts])
    return [Fact((*shape[:axis], None if part == -1 else part, *shape[axis + 1 :])) for part in parts]


@rule("Pad PadV2 MirrorPad")
def _pad(op: Op) -> Fact:
    shape = list(op.shape(0))
    amounts = op.sizes(1)
    for axis, size in enumerate(shape):
        pair = amounts[2 * axis : 2 * axis + 2]
        if pair != [0, 0]:
            if isinstance(size, Rows):
                shape[axis] = _among_other_elements(op, [size])
                if isinstance(pair[0], int) and pair[0]:  # which moves each row to another's place
                    op.mix()
                continue
            if any(isinstance(amount, Rows | Cursor) for amount in pair):
                raise Unclear(lost=True)
            op.combine([size, *pair])
            shape[axis] = (
                size + sum(pair) if isinstance(size, int) and None not in pair and not op.added.mixed else None
            )
    return Fact(tuple(shape))


@rule("SpaceToBatchND BatchToSpaceND")
def _space_and_batch(op: Op) -> Fact:
    """These go around a dilated convolution."""
    first, *rest = op.shape(0)
    blocks = product(op.ints(1))
    op.combine([*rest, *op.sizes(2)])
    if not isinstance(first, Rows):
        op.combine([first])
        return Fact((None,) * (len(rest) + 1))
    repeats = product([first.repeats, blocks]) if op.type == "SpaceToBatchND" else _ratio(first.repeats, blocks)
    if not isinstance(repeats, int):
        raise Unclear
    return Fact((replace(first, repeats=repeats), *[None] * len(rest)))
