"""The rules for slices."""

from dataclasses import replace
from typing import Any

from aiotf._program.rows.facts import ROWS, Cursor, Fact, Padded, Rows, Size, Taints
from aiotf._program.rows.op import Op, Unclear, rule
from aiotf._program.rows.sizes import UNKNOWN, subscripts

_NO_END = (2**31 - 1, 2**63 - 1)  # as converters from other frameworks write it


@rule("Slice")
def _slice(op: Op) -> Fact:
    items = []
    for begin, count in zip(op.sizes(1), op.sizes(2), strict=True):
        end = None if count == -1 else count if begin == 0 and count is not None else UNKNOWN
        if isinstance(begin, int) and isinstance(count, int) and count >= 0:
            end = begin + count
        items.append(
            slice(
                UNKNOWN if begin is None else begin,
                Cursor.NEXT_ROW if (begin, count) == (Cursor.THIS_ROW, 1) else end,
                1,
            )
        )
        if isinstance(count, Rows | Padded | Cursor) and begin != 0:
            raise Unclear
    return _subscripted(op, items)


@rule("StridedSlice")
def _strided_slice(op: Op) -> Fact:
    begin = op.inputs[1].taints
    takes_one = op.attr("shrink_axis_mask", "i") & 1 and op.shape(0)[0] == ROWS
    if takes_one and begin.placed:
        if begin.doubt or begin.is_one_row:  # a loop may be going through the rows
            for index in 1, 2, 3:
                op.take(index, op.taken(index)._replace(placed="") | Taints(doubt=op.label, is_one_row=True))
        else:  # as `x[n - 1]` does
            op.mix()
        return Fact()
    items = subscripts(op, len(op.shape(0)))
    splits = op.inputs[0].positions
    if splits and splits.kind == "splits" and len(items) == 1 and isinstance(items[0], slice):
        bounds = items[0].start or 0, items[0].stop, items[0].step
        if bounds in ((0, -1, 1), (1, None, 1)):
            op.take(0)
            return Fact((splits.owner,), positions=replace(splits, kind="ends" if bounds[0] else "starts"))
    return _subscripted(op, items)


def _subscripted(op: Op, items: list[Any]) -> Fact:
    fact, source = op.inputs[0], op.shape(0)
    positions = fact.positions if fact.positions and fact.positions.kind == "indices" else None
    if positions and (positions.column is None or (positions.column == -1 and items[-1] is not None)):
        op.take(0)
    else:
        positions = None
    sizes, shape = iter(source), list[Size]()
    for item in items:
        size = 1 if item is None else _part(op, next(sizes), item)
        if not isinstance(item, tuple):
            shape.append(size)
    if positions and positions.column is not None:
        last = items[-1]
        start = last[0] if isinstance(last, tuple) else (last.start or 0) if last.step == 1 else None
        if not isinstance(start, int) or start < 0:
            raise Unclear
        positions = (
            None if start else replace(positions, column=None if isinstance(last, tuple) or shape[-1] == 1 else -1)
        )
    return Fact(tuple(shape), positions=positions, fill=fact.fill)


def _part(op: Op, size: Size, item: Any) -> Size:
    """What a subscript leaves of an axis."""
    bounds = item if isinstance(item, tuple) else (item.start, item.stop, item.step)
    if len(bounds) == 3 and bounds[0] in (None, 0) and bounds[1] in (None, size, *_NO_END) and bounds[2] == 1:
        return size
    if size == ROWS and bounds in ((Cursor.THIS_ROW,), (Cursor.THIS_ROW, Cursor.NEXT_ROW, 1)):
        op.added |= Taints(is_one_row=True)
        return 1
    if size == ROWS and bounds in ((Cursor.NEXT_ROW,), (Cursor.OTHER_ROW,)):
        op.mix()
        return 1
    if any(isinstance(bound, Rows | Cursor) for bound in bounds):
        if isinstance(size, Rows) or op.inputs[0].taints.doubt:
            raise Unclear
        op.added |= Taints(placed=op.label)  # as for `table[:rows]`
        return bounds[1] if bounds[0] in (None, 0) and bounds[1:] == (ROWS, 1) else None
    if isinstance(size, Rows) and (size.repeats != 1 or (len(bounds) == 3 and UNKNOWN in bounds)):
        raise Unclear
    op.combine([size, *(bound for bound in bounds if isinstance(bound, Padded))])
    if isinstance(item, slice) and isinstance(size, int) and all(isinstance(bound, int | None) for bound in bounds):
        return len(range(size)[item])
    if isinstance(item, slice) and isinstance(size, Rows | Padded):
        return size if isinstance(size, Padded) else Padded(op.label)
    return None
