"""The rules for ops that move elements about, by the values of indices. Lists of tensors are among them."""

from dataclasses import replace

from aiotf._program.kinds import is_set
from aiotf._program.rows.element_wise import broadcast
from aiotf._program.rows.facts import CLEAN, ROWS, Cursor, Fact, Note, Padded, Positions, Rows, Size, Taints, either
from aiotf._program.rows.op import Op, Unclear, rule
from aiotf._program.rows.sizes import shape_taints


def _pick(op: Op, size: Size, index: int, column: int | None = None) -> None:
    """Note that an input's values pick elements on an axis of this size."""
    indices = op.inputs[index]
    if not isinstance(size, Rows):
        op.combine([size])
    elif (positions := op.positions(index, column=column)) is not None:
        op.require_same(positions.target, size)
    elif size == ROWS and (
        op.positions(index, "shifted") or indices.value in ((Cursor.NEXT_ROW,), (Cursor.OTHER_ROW,))
    ):
        op.mix()
    elif indices.value == (Cursor.THIS_ROW,) and size == ROWS:
        op.take(index, indices.taints | Taints(is_one_row=True))
    elif (taints := indices.taints_as_data(op.label)).doubt or (
        taints.placed and (indices.shape != () or taints.is_one_row)
    ):
        if size.ragged:
            raise Unclear
        op.take(index, taints._replace(placed="") | Taints(doubt=op.label, is_one_row=indices.row_axis is None))
    else:
        op.mix()


@rule("Gather GatherV2 ResourceGather")
def _gather(op: Op) -> Fact:
    source, indices = op.shape(0), op.shape(1)
    axis = op.axes(2, len(source))[0] if op.type == "GatherV2" else op.attr("batch_dims", "i")
    shared = op.attr("batch_dims", "i")
    shared += len(indices) * (shared < 0)
    _pick(op, source[axis], 1)
    leading = broadcast(op, [source[:shared], indices[:shared]])
    positions = op.positions(0) or (op.positions(0, column=-1) if axis < len(source) - 1 else None)
    return Fact((*leading, *source[shared:axis], *indices[shared:], *source[axis + 1 :]), positions=positions)


def _indexed_axes(op: Op, shape: tuple[Size, ...], index: int) -> int:
    """How many of the leading axes of `shape` an input of coordinates picks on."""
    depth = op.shape(index)[-1]
    if not isinstance(depth, int) or not depth:
        raise Unclear
    if any(isinstance(size, Rows) for size in shape[1:depth]):
        taints = op.inputs[index].taints_as_data(op.label)
        if taints.placed or taints.doubt:
            raise Unclear(lost=True)
    _pick(op, shape[0], index, column=-1)
    # With each index from its own row, one on a padded axis is taken to stay short of the padding.
    has_positions = op.inputs[index].positions is not None
    op.combine(size for size in shape[1:depth] if not (has_positions and isinstance(size, Padded)))
    return depth


@rule("GatherNd ResourceGatherNd")
def _gather_nd(op: Op) -> Fact:
    source = op.shape(0)
    return Fact(op.shape(1)[:-1] + source[_indexed_axes(op, source, 1) :])


@rule("ScatterNd TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def _scatter(op: Op) -> Fact:
    indices, shape = (0, tuple(op.sizes(2))) if op.type == "ScatterNd" else (1, op.shape(0))
    if op.inputs[indices].value and Cursor.THIS_ROW in (op.inputs[indices].value or ()):
        raise Unclear
    depth, updates, count = _indexed_axes(op, shape, indices), op.shape(indices + 1), len(op.shape(indices)) - 1
    scattered = broadcast(op, [op.shape(indices)[:-1], updates[:count]])
    if not isinstance(shape[0], Rows):
        if op.inputs[indices].taints_as_data(op.label).placed or op.inputs[indices].taints.doubt:
            raise Unclear(lost=True)
        op.combine(scattered)
    elif shape[0].pooled:
        op.mix()
    return Fact(shape[:depth] + broadcast(op, [shape[depth:], updates[count:]]))


@rule("XlaDynamicUpdateSlice")
def _update_slice(op: Op) -> Fact:
    shape, update = op.shape(0), op.shape(1)
    for size, part, start in zip(shape, update, op.sizes(2), strict=True):
        if not (isinstance(size, Rows) and start == 0 and size == part):
            if isinstance(start, Rows | Cursor) or (isinstance(size, Rows) and isinstance(part, Rows)):
                raise Unclear
            op.combine([size, part, start])
    return Fact(shape)


@rule("""
    SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd SegmentSumV2 SegmentMaxV2 SegmentMinV2 SegmentProdV2
    UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentJoin SparseSegmentSum
    SparseSegmentMean SparseSegmentSqrtN SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments
    SparseSegmentSqrtNWithNumSegments
""")
def _segments(op: Op) -> Fact:
    if op.type.startswith("Unsorted") and op.inputs[1].taints.uneven and op.inputs[2].taints_as_data(op.label).placed:
        return Fact((op.settle(0, 1, 2), *op.shape(0)[1:]))  # as when a ragged tensor's rows are reduced
    data, ids = op.shape(0), 1
    if op.type.startswith("Sparse"):  # it gathers first
        _pick(op, data[0], 1)
        data, ids = op.shape(1) + data[1:], 2
    count = len(op.shape(ids))
    summed = broadcast(op, [data[:count], op.shape(ids)])
    stated = op.sizes(ids + 1)[0] if len(op.inputs) > ids + 1 else None
    positions = op.positions(ids)
    if positions is None:
        taints = op.inputs[ids].taints_as_data(op.label)
        if taints.placed or taints.doubt or taints.mixed:
            raise Unclear(lost=True)
        op.combine([*summed, stated])
        return Fact(None if op.added.mixed else (stated, *data[count:]))
    if positions.target.pooled:
        op.mix()
    if len(op.inputs) > ids + 1:
        op.require_same(positions.target, stated)
    elif any(isinstance(size, Rows) and size.may_be_empty for size in summed):
        raise Unclear  # the result ends with the last row that has an element
    op.combine(size for size in summed if not isinstance(size, Rows))
    return Fact((positions.target, *data[count:]))


@rule("DynamicPartition")
def _partition(op: Op) -> list[Fact]:
    data, chooser = op.shape(0), op.shape(1)
    (rows,) = broadcast(op, [data[:1], chooser])
    if not isinstance(rows, Rows):
        raise Unclear
    axes = [op.ragged_axis(part, rows.pooled, by=[1]) for part in range(op.attr("num_partitions", "i"))]
    return [Fact((axis, *data[1:]), positions=op.positions(0)) for axis in axes]


@rule("DynamicStitch ParallelDynamicStitch")
def _stitch(op: Op) -> Fact:
    count = op.attr("N", "i")
    targets = {found.target if found else None for found in map(op.positions, range(count))}
    if len(targets) > 1 or None in targets:
        raise Unclear
    for part in range(count):
        broadcast(op, [op.shape(part), op.shape(count + part)[:1]])
    return Fact((targets.pop(), *op.shape(count)[1:]))


@rule("Where")
def _where(op: Op) -> Fact:
    fact, shape = op.inputs[0], op.shape(0)
    if not shape or not isinstance(shape[0], Rows) or shape[0].repeats != 1:
        raise Unclear
    if fact.fill != 0:
        op.combine(shape[1:])
    positions = Positions("indices", shape[0], op.label, -1 if len(shape) > 1 else None)
    return Fact((op.ragged_axis(pooled=shape[0].pooled), len(shape)), positions=positions)


@rule("Unique UniqueWithCounts")
def _unique(op: Op) -> list[Fact]:
    """Its values are fit only to be worked on one by one, and gathered again. Embedding columns do that."""
    (size,) = op.shape(0)
    if not isinstance(size, Rows):
        raise Unclear
    pool = op.ragged_axis(pooled=True)
    counts = Fact((pool,), taints=Taints(mixed=f"{op.label} joins different rows"))
    return [Fact((pool,)), Fact((size,), positions=Positions("indices", pool, op.label)), counts]


# A TF1 TensorArray has a handle, and a "flow" that each op passes on. The flow stands for the list.


@rule("TensorListReserve EmptyTensorList TensorArrayV3")
def _new_list(op: Op) -> list[Fact]:
    if op.type != "TensorArrayV3":
        op.take(0, CLEAN)  # the shape of its elements
    length = None if op.type == "EmptyTensorList" or is_set(op.node, "dynamic_size") else op.sizes(-1)[0]
    if is_set(op.node, "dynamic_size"):
        return [Fact(()), Fact((None,), note=Note.EMPTY_LIST, detail=Note.GROWING_LIST)]
    return [Fact(()), Fact((length,), note=Note.EMPTY_LIST)][op.type != "TensorArrayV3" :]


@rule("TensorListFromTensor TensorListStack TensorArrayScatterV3 TensorArrayGatherV3")
def _whole_list(op: Op) -> Fact:
    index = 2 if op.type.startswith("TensorArray") else 0
    if index:
        # `stack` and `unstack` give all the indices in order.
        if not op.node.input[1].partition(":")[0].rstrip("_0123456789").endswith("range"):
            raise Unclear
        if op.inputs[index].row_axis == 0 and op.positions(1) is None:
            op.doubt()
        op.take(1, Taints(mixed=op.inputs[1].taints.mixed))
    else:
        op.take(1, CLEAN)  # the shape of its elements
    fact = op.inputs[index]
    is_of_indices = op.type == "TensorListFromTensor" and fact.shape == (ROWS,)
    positions = op.positions(0) if is_of_indices else None
    return Fact(None if fact.note is Note.EMPTY_LIST else fact.shape, positions=positions)


@rule("TensorListLength TensorArraySizeV3")
def _list_length(op: Op) -> Fact:
    fact = op.take(-1, shape_taints(op.inputs[-1]))
    return Fact((), fact.shape and fact.shape[:1])


@rule("TensorListGetItem TensorArrayReadV3")
def _read_item(op: Op) -> Fact:
    index = 0 if op.type == "TensorListGetItem" else 2
    if not index:
        op.take(2, CLEAN)
    if op.inputs[index].note is Note.EMPTY_LIST:
        return Fact(note=Note.UNREACHED)
    length, *item = op.shape(index)
    is_at_this_row = not item and op.inputs[1].value == (Cursor.THIS_ROW,)
    if is_at_this_row and (found := op.inputs[index].positions) and found.target == ROWS and op.positions(index):
        return op.take(1)  # as in `map_fn(f, range(rows))`
    _pick(op, length, 1)
    return Fact(tuple(item))


@rule("TensorListSetItem TensorArrayWriteV3 TensorListPushBack")
def _write_item(op: Op) -> Fact:
    index, item = (3, 2) if op.type == "TensorArrayWriteV3" else (0, len(op.inputs) - 1)
    before, element = op.take(index, CLEAN), op.take(item, CLEAN)
    taints, length = element.taints_as_data(op.label), (before.shape or (None,))[0]
    grows = op.type == "TensorListPushBack" or is_set(op.node, "resize_if_index_out_of_bounds")
    grows |= Note.GROWING_LIST in (before.note, before.detail)
    if op.type != "TensorListPushBack" and (isinstance(length, Rows) or op.inputs[1].value == (Cursor.THIS_ROW,)):
        if not isinstance(length, Rows):
            op.doubt()
        length = length if isinstance(length, Rows) else ROWS
        _pick(op, length, 1)
        op.take(1, op.taken(1)._replace(is_one_row=False))
        taints = taints._replace(is_one_row=False)
    elif grows:
        length = None
    if before.shape is None and op.taken(1).doubt:  # the list's length is lost, but may be the number of rows
        op.take(1, op.taken(1)._replace(placed=""))
    after = Fact(None if element.shape is None else (length, *element.shape), taints=taints)
    if element.shape is None and isinstance(length, Rows) and not (taints.mixed or taints.uneven):
        after = Fact(taints=taints | Taints(doubt=op.label))
    after = either(before, after, op.label)
    return replace(after, note=Note.GROWING_LIST) if grows else after
