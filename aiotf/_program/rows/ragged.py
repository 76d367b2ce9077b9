"""The rules for ops that make, change and fill out sparse and ragged tensors."""

from dataclasses import replace

from aiotf._program.rows.element_wise import broadcast
from aiotf._program.rows.facts import Fact, Note, Padded, Positions, Rows, Size, Sizes, Taints
from aiotf._program.rows.layout import reshaped
from aiotf._program.rows.op import Op, Unclear, product, rule, sizes_of


def _sparse(op: Op, entries: Size, shape: Sizes) -> list[Fact]:
    """The indices, values and dense shape of a sparse tensor."""
    if not isinstance(shape[0], Rows):
        raise Unclear
    positions = Positions("indices", shape[0], op.label, -1)
    return [Fact((entries, len(shape)), positions=positions), Fact((entries,)), Fact((len(shape),), shape)]


def _splits(op: Op, owner: Size, entries: Rows) -> Fact:
    if not isinstance(owner, Rows):
        raise Unclear
    return Fact((None,), positions=Positions("splits", entries, op.label, owner=owner))


def _dense_shape(op: Op, indices: int, shape: int) -> Sizes:
    """Of a sparse input whose first axis is the rows."""
    sizes, positions = op.sizes(shape), op.positions(indices, column=-1)
    if positions is None:
        raise Unclear
    op.require_same(positions.target, sizes[0])
    return tuple(sizes)


def _owner(op: Op, splits: int, values: int) -> Rows:
    """The axis that a ragged input's values are shared out over."""
    positions = op.positions(splits, "splits")
    if positions is None:
        raise Unclear
    op.require_same(positions.target, op.shape(values)[0])
    return positions.owner


@rule("StringSplit StringSplitV2")
def _split_strings(op: Op) -> list[Fact]:
    return _sparse(op, op.ragged_axis(), (*op.shape(0), Padded(op.label)))


@rule("UnicodeDecode UnicodeDecodeWithOffsets")
def _decode(op: Op) -> list[Fact]:
    entries = op.ragged_axis()
    return [_splits(op, product(op.shape(0)), entries), Fact((entries,))]


@rule("StringNGrams")
def _ngrams(op: Op) -> list[Fact]:
    entries = op.ragged_axis()
    return [Fact((entries,)), _splits(op, _owner(op, 1, 0), entries)]


@rule("ParseExample ParseExampleV2")
def _parse(op: Op) -> list[Fact]:
    (rows,), attrs = op.shape(0), op.node.attr
    if not isinstance(rows, Rows):
        raise Unclear
    count = len(attrs["sparse_types"].list.type)
    sparse = [_sparse(op, op.ragged_axis(number), (rows, Padded(op.label, number))) for number in range(count)]
    dense = [sizes_of(shape) or () for shape in attrs["dense_shapes"].list.shape]
    ragged = [op.ragged_axis(count + number) for number in range(len(attrs["ragged_value_types"].list.type))]
    return [
        *(parts[part] for part in range(3) for parts in sparse),
        *(
            Fact((rows, *(Padded(op.label, number) if size is None else size for size in shape)))
            for number, shape in enumerate(dense, count)
        ),
        *(Fact((entries,)) for entries in ragged),
        *(_splits(op, rows, entries) for entries in ragged),
    ]


@rule("DecodeCSV")
def _decode_csv(op: Op) -> Fact:
    return Fact(op.shape(0))


@rule("SparseCross SparseCrossV2 SparseCrossHashed")
def _cross(op: Op) -> list[Fact]:
    count, attrs = op.attr("N", "i"), op.node.attr
    shapes = [_dense_shape(op, index, 2 * count + index) for index in range(count)]
    shapes += [op.shape(3 * count + index) for index in range(len(attrs["dense_types"].list.type))]
    (rows,), width = broadcast(op, [shape[:1] for shape in shapes]), product(shape[1] for shape in shapes)
    op.combine(shape[1] for shape in shapes[count:])
    if count:
        return _sparse(op, op.ragged_axis(), (rows, Padded(op.label)))
    return _sparse(op, product([rows, width]), (rows, width))


@rule("SparseReshape")
def _reshape(op: Op) -> list[Fact]:
    indices, _, shape = _sparse(op, op.shape(0)[0], reshaped(op, _dense_shape(op, 0, 1), op.sizes(2)))
    return [indices, shape]


@rule("SparseReorder")
def _reorder(op: Op) -> list[Fact]:
    return _sparse(op, op.shape(0)[0], _dense_shape(op, 0, 2))[:2]


@rule("SparseSlice")
def _slice(op: Op) -> list[Fact]:
    shape, start, size = _dense_shape(op, 0, 2), op.ints(3), op.sizes(4)
    if start[0] != 0 or size[0] != shape[0]:
        raise Unclear
    rest = [
        old if isinstance(old, Padded) or (old, at) == (new, 0) else new if isinstance(new, Padded) else None
        for old, new, at in zip(shape, size, start, strict=True)
    ]
    return _sparse(op, op.ragged_axis(), (shape[0], *rest[1:]))


@rule("SparseFillEmptyRows")
def _fill_empty_rows(op: Op) -> list[Fact]:
    shape, before = _dense_shape(op, 0, 2), op.shape(0)[0]
    entries = Rows(None, ragged=f"{getattr(before, 'ragged', before)} filled", origin=op.label)
    indices, values, _ = _sparse(op, entries, shape)
    return [indices, values, Fact(shape[:1]), Fact((before,), positions=Positions("indices", entries, op.label))]


@rule("SparseToDense")
def _sparse_to_dense(op: Op) -> Fact:
    default = op.inputs[3].value
    try:
        return Fact(_dense_shape(op, 0, 1), fill=default[0] if default else None)
    except Unclear:
        shape = op.inputs[1]
        (rank,) = op.shape(1)
        if not isinstance(rank, int) or rank < 2 or shape.taints.mixed:
            raise
        stated = shape.value or (None,) * rank
        widths = [size if isinstance(size, int) else Padded(op.label) for size in stated[1:]]
        return Fact((op.settle(0, 1, 2), *widths))


@rule("SparseReduceSum SparseReduceMax")
def _reduce(op: Op) -> Fact:
    shape = _dense_shape(op, 0, 2)
    axes, keeps = op.axes(3, len(shape)), op.attr("keep_dims", "b")
    op.combine(shape[axis] for axis in axes if not isinstance(shape[axis], Padded))
    return Fact(tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes))


@rule("SparseTensorDenseMatMul")
def _sparse_product(op: Op) -> Fact:
    if op.attr("adjoint_a", "b"):
        raise Unclear
    (rows, inner), weights = _dense_shape(op, 0, 2), op.shape(3)
    op.combine([inner, *weights])
    return Fact((rows, weights[0 if op.attr("adjoint_b", "b") else 1]))


@rule("RaggedTensorToSparse")
def _ragged_to_sparse(op: Op) -> list[Fact]:
    if len(op.inputs) != 2 or len(op.shape(1)) != 1:
        raise Unclear
    return _sparse(op, op.shape(1)[0], (_owner(op, 0, 1), Padded(op.label)))


@rule("RaggedTensorToTensor")
def _ragged_to_dense(op: Op) -> Fact:
    partitions = list(op.node.attr["row_partition_types"].list.s)
    depth, values, default = len(partitions) - partitions.count(b"FIRST_DIM_SIZE"), op.inputs[1], op.inputs[2].value
    inner = (values.shape or (None,))[1:]
    stated = op.sizes(0) if op.shape(0) else [-1] * (1 + depth + len(inner))
    try:
        if partitions == [b"ROW_SPLITS"]:
            rows = _owner(op, 3, 1)
        elif partitions == [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"] and (ids := op.positions(4)):
            rows = ids.target
            op.require_same(rows, op.sizes(3)[0])
            op.require_same(op.shape(4)[0], op.shape(1)[0])
        else:
            raise Unclear
    except Unclear:
        rows = op.settle(1, *range(3, len(op.inputs)))
    if stated[0] not in (-1, rows):
        op.doubt()
    widths = [Padded(op.label) if size == -1 else size for size in stated[1 : 1 + depth]]
    rest = [
        inner[at] if size == -1 and at < len(inner) else None if size == -1 else size
        for at, size in enumerate(stated[1 + depth :])
    ]
    if values.shape is None and None in stated:
        op.added |= Taints(uneven=op.label)
    return Fact((rows, *widths, *rest), fill=default[0] if default and len(default) == 1 else None)


@rule("Bincount DenseBincount")
def _count(op: Op) -> Fact:
    shape, (size,) = op.shape(0), op.sizes(1)
    if op.type == "DenseBincount" and len(shape) == 2:
        op.combine([size] if (op.inputs[0].fill or 0) < 0 else [size, shape[1]])
        return Fact((shape[0], size))
    if (ids := op.positions(0)) is None:
        if isinstance(size, Rows):
            raise Unclear
        op.combine([*shape, size])
        return Fact((size,))
    if ids.target.pooled:
        op.mix()
    op.require_same(ids.target, size)
    is_count = op.inputs[2].shape == (0,) and not op.attr("binary_output", "b") and len(shape) == 1
    counts = Fact((ids.target,))
    return replace(counts, note=Note.COUNTS, detail=shape[0]) if is_count else counts


@rule("RaggedBincount SparseBincount")
def _count_in_rows(op: Op) -> Fact:
    (size,) = op.sizes(-2)
    op.combine([size])
    try:
        rows = _owner(op, 0, 1) if op.type == "RaggedBincount" else _dense_shape(op, 0, 2)[0]
    except Unclear:
        rows = op.settle(*range(len(op.inputs) - 2), len(op.inputs) - 1)
    if op.type == "SparseBincount" and op.shape(2) != (2,):
        raise Unclear
    return Fact((rows, size))


@rule("DenseCountSparseOutput RaggedCountSparseOutput SparseCountSparseOutput")
def _count_sparsely(op: Op) -> list[Fact]:
    if op.type.startswith("Ragged"):
        rows: Size = _owner(op, 0, 1)
    else:
        rows, width = op.shape(0) if op.type.startswith("Dense") else _dense_shape(op, 0, 2)
        op.combine([width] if op.type.startswith("Dense") else [])
    most = op.attr("maxlength", "i", -1)
    return _sparse(
        op, op.ragged_axis(), (rows, most if most == op.attr("minlength", "i", -1) > 0 else Padded(op.label))
    )
