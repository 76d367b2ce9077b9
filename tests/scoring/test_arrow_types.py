"""`aiotf predict` and `Model.predict` read the same values from every kind of Arrow column."""

import asyncio
import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotf
from aiotf._formats import arrow_cells
from aiotf.errors import InvalidArgumentError

CUBES = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
PAIRS = [[1, 2], [3, 4]]


def tensors(order):
    kind = pa.fixed_shape_tensor(pa.float32(), CUBES.shape[1:], permutation=order)
    column = pa.ExtensionArray.from_storage(kind, pa.array(CUBES.reshape(2, -1).tolist(), kind.storage_type))
    return column, "float32", CUBES.transpose(0, *[axis + 1 for axis in order]).tolist()


def in_lists(column, dtype, values):
    return pa.ListArray.from_arrays([0, len(column)], column), dtype, [values]


COLUMNS = {
    "tensor": tensors([0, 1, 2]),
    "permuted tensor": tensors([2, 0, 1]),
    "list of permuted tensors": in_lists(*tensors([1, 0, 2])),
    "decimal": (pa.array([Decimal("1.50"), Decimal("-2.00")]), "float32", [1.5, -2]),
    "whole decimal": (pa.array([Decimal(2**60 + 1)], pa.decimal256(40, 3)), "int64", [2**60 + 1]),
    "half": (pa.array(np.float16([1.5, 2])), "float32", [1.5, 2]),
    "uint64": (pa.array([2**63 - 1], pa.uint64()), "int64", [2**63 - 1]),
    "bool": (pa.array([True, False]), "int32", [1, 0]),
    "dictionary": (pa.array(["a", "b", "a"]).dictionary_encode(), "string", ["a", "b", "a"]),
    "list of dictionaries": in_lists(pa.array(["a", "a"]).dictionary_encode(), "string", ["a", "a"]),
    "runs": (pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8]), "int64", [7, 7, 8]),
    **{
        str(kind): (pa.array(["ab"], kind), "string", ["ab"])
        for kind in (pa.large_string(), pa.string_view(), pa.binary_view(), pa.large_binary(), pa.binary(2))
    },
    **{
        str(kind): (pa.array([[0, 0], *PAIRS], kind)[1:], "int32", PAIRS)
        for kind in [make(pa.int8()) for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)]
    },
    "fixed list": (pa.array([[0, 0], *PAIRS], pa.list_(pa.int8(), 2))[1:], "int32", PAIRS),
}
if hasattr(pa, "json_"):
    COLUMNS["json"] = pa.array(["{}"], pa.json_()), "string", ["{}"]
    COLUMNS["uuid"] = pa.array([b"0123456789abcdef"], pa.uuid()), "string", ["0123456789abcdef"]
    COLUMNS["bool8"] = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([5, 0], pa.int8())), "bool", [True, False]


def through_model(column, dtype, rank):
    async def call():
        graph = aiotf.Graph()
        x = graph.placeholder(dtype, [None] * rank)
        y = graph.op("Identity", x)
        async with await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": y}) as model:
            return (await model.predict(pa.table({"x": column})))["y"]

    return asyncio.run(call())


@pytest.mark.parametrize("name", COLUMNS)
def test_both_read_the_values_that_the_column_means(echo, name):
    column, dtype, expected = COLUMNS[name]
    rank = np.ndim(expected)
    for found in through_model(column, dtype, rank), arrow_cells.convert(column, aiotf.DType[dtype])[0]:
        assert (found.astype(str) if dtype == "string" else found).tolist() == expected
    try:
        pq.write_table(pa.table({"x": column}), "in.parquet")
    except pa.ArrowNotImplementedError:
        return  # Parquet cannot hold this type.
    assert echo("in.parquet", dtype=dtype, shape=[None] * rank).column() == expected


@pytest.mark.parametrize(
    "column",
    [
        pa.array([datetime.date(2024, 1, 2)]),
        pa.array([1], pa.duration("s")),
        pa.array([{"a": 1}]),
        pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
        pa.array([b"1"]),
        pa.nulls(1),
    ],
    ids=lambda column: str(column.type),
)
def test_both_refuse_what_is_no_number(echo, column):
    with pytest.raises(InvalidArgumentError, match="The column 'x'"):
        through_model(column, "int64", 1)
    pq.write_table(pa.table({"x": column}), "in.parquet")
    assert "The column 'x'" in echo("in.parquet", dtype="int64", status=1).errors


def test_a_null_tensor_spoils_only_its_own_row():
    column, _, expected = tensors([2, 0, 1])
    values, faults = arrow_cells.convert(column.take([0, None, 1]), aiotf.DType.float32)
    assert ([values[0].tolist(), values[2].tolist()], faults) == (expected, {1: "is empty"})
