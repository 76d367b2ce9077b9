"""Tables of pandas, Polars and Arrow as inputs."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import aiotf
from aiotf.errors import InvalidArgumentError
from tests.support import SHARED_MODELS, needs_shared_models, occupied, run_python, run_tensorflow

pytestmark = pytest.mark.anyio

PEOPLE = {
    "note": [None, "not", "an input"],
    "scores": [[0.5, 1.0], [2.0, 3.0], [4.0, 5.0]],
    "city": ["Zürich", "", "a\0"],
    "age": [31, 2**60 + 1, 7],
    "member": [True, False, True],
    "income": [1.5, 2.5, 3.5],
}
ECHO = {
    "scores": PEOPLE["scores"],
    "city": [city.encode() for city in PEOPLE["city"]],
    "age": PEOPLE["age"],
    "member": PEOPLE["member"],
    "income": [[1.5], [2.5], [3.5]],
}


def in_chunks(columns):
    table = pa.table(columns)
    return pa.concat_tables([table.slice(0, 1), table.slice(1)])


MAKERS = {
    "pandas": lambda columns: pd.DataFrame(columns).rename(lambda position: 1000 - position),
    "pandas from Arrow": lambda columns: pa.table(columns).to_pandas(),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "Polars": pl.DataFrame,
    "Arrow table": in_chunks,
    "record batch": pa.record_batch,
}


@pytest.fixture(scope="module")
def anyio_backend():
    """Tables are read on workers, whatever the loop."""
    return "asyncio"


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return run_tensorflow("tables", tmp_path_factory.mktemp("tables")) / "echo"


@pytest.fixture
async def model(echo):
    async with await aiotf.Model.load(echo) as model:
        yield model


def as_lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


async def mapped(model, inputs, **options):
    async with model.map(inputs, return_exceptions=True, **options) as results:
        return [result if isinstance(result, Exception) else as_lists(result) async for result in results]


async def test_columns_are_matched_by_name(model, make):
    assert as_lists(await model.predict(make(PEOPLE))) == ECHO
    assert as_lists(await model.predict(make(PEOPLE)[1:])) == {name: rows[1:] for name, rows in ECHO.items()}
    empty = await model.predict(make(PEOPLE)[:0])
    assert [empty[name].shape for name in ("age", "income", "scores")] == [(0,), (0, 1), (0, 2)]
    images = np.arange(8).reshape(2, 2, 2).tolist()
    assert as_lists(await model.predict(make({"image": images}), signature="images")) == {"image": images}


async def test_other_kinds_of_column(model):
    pairs = pa.array(PEOPLE["scores"], pa.list_(pa.float32(), 2))
    for table in (
        pd.DataFrame(PEOPLE).astype({"city": "category", "age": "category"}),
        pl.DataFrame(PEOPLE, schema_overrides={"city": pl.Categorical, "scores": pl.Array(pl.Float32, 2)}),
        pa.table({**PEOPLE, "city": pa.array(PEOPLE["city"]).dictionary_encode(), "scores": pairs}),
        pl.DataFrame(PEOPLE).to_arrow(compat_level=pl.CompatLevel.newest()),
    ):
        assert as_lists(await model.predict(table)) == ECHO
    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    stored_by_column = images.swapaxes(1, 2).copy().swapaxes(1, 2)
    tensors = [pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}) for x in (images, stored_by_column)]
    for table in pd.DataFrame({"image": list(images)}), pl.DataFrame({"image": images}), *tensors:
        assert as_lists(await model.predict(table, signature="images")) == {"image": images.tolist()}


async def test_decimals_are_numbers(model, make):
    exact = {name: [Decimal(number) for number in PEOPLE[name]] for name in ("age", "income")}
    exact["scores"] = [list(map(Decimal, row)) for row in PEOPLE["scores"]]
    table = make(PEOPLE | exact)
    assert as_lists(await model.predict(table)) == ECHO
    assert await mapped(model, table) == [{name: [rows[at]] for name, rows in ECHO.items()} for at in range(3)]
    matrix = make({"a": [Decimal("0.5")], "b": [1], "c": [Decimal("2.25")]})
    assert as_lists(await model.predict(matrix, signature="point")) == {"x": [[0.5, 1, 2.25]]}
    for lossy in "1.00000000000000000001", str(2**63):
        with pytest.raises(InvalidArgumentError, match="'age' must be int64"):
            await model.predict(make(PEOPLE | {"age": [Decimal(lossy)] * 3}))


async def test_a_null_is_refused_with_its_column_and_row(model, make):
    holes = [(name, None) for name in ECHO] + [("scores", [1.0, None])]
    for name, hole in holes:
        with pytest.raises(InvalidArgumentError, match=f"The column '{name}' has a null in row 2,"):
            await model.predict(make({**PEOPLE, name: [*PEOPLE[name][:2], hole]}))


async def test_nan_is_a_null_only_in_pandas(model):
    columns = {**PEOPLE, "income": [1.0, np.nan, 2.0]}
    for table in pl.DataFrame(columns), pa.table(columns):
        assert np.isnan((await model.predict(table))["income"][1, 0])
    with pytest.raises(InvalidArgumentError, match="'income' has a null in row 1"):
        await model.predict(pd.DataFrame(columns))


async def test_a_column_that_does_not_fit_is_named(model, make):
    for change, message in [
        ({"scores": [[1.0, 2.0], [1.0, 2.0], [3.0]]}, "'scores' has a list of 2 in row 0, but 1 in row 2"),
        ({"scores": [[1.0]] * 3}, r"'scores' has shape \[3, 1\], but \[any, 2\]"),
        ({"scores": [1.0] * 3}, r"'scores' has shape \[3\], but \[any, 2\]"),
        ({"age": [1.0, 2.5, 3.0]}, "'age' must be int64, which cannot hold 2.5"),
        ({"age": ["1", "2", "3"]}, "'age' must be int64, but holds '1'"),
        ({"age": [datetime.datetime(2020, 1, 1)] * 3}, "'age' must be int64, but holds"),
        ({"scores": [{"a": 1.0, "b": 2.0}] * 3}, "'scores' must be float32, but holds {"),
        ({"city": [1, 2, 3]}, "'city' must be string"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            await model.predict(make({**PEOPLE, **change}))
    with pytest.raises(InvalidArgumentError, match=r"no column 'age'\. Did you mean 'Age '\? Its columns are 'note'"):
        await model.predict(make({name.replace("age", "Age "): rows for name, rows in PEOPLE.items()}))


async def test_a_repeated_column_is_refused_if_it_is_an_input(model):
    frame = pd.DataFrame(PEOPLE)
    assert as_lists(await model.predict(pd.concat([frame, frame["note"]], axis=1))) == ECHO
    for table in pd.concat([frame, frame["age"]], axis=1), pa.table(PEOPLE).append_column("age", [[1, 2, 3]]):
        with pytest.raises(InvalidArgumentError, match="more than one column 'age'"):
            await model.predict(table)


async def test_a_sole_input_takes_a_table_of_its_width_as_an_array(model, make):
    for names in "abc", "xyz":
        table = make({name: [index + 0.0, index + 0.5] for index, name in enumerate(names)})
        rows = [[0, 1, 2], [0.5, 1.5, 2.5]]
        assert as_lists(await model.predict(table, signature="point")) == {"x": rows}
        assert await mapped(model, table, signature="point") == [{"x": [row]} for row in rows]
    with pytest.raises(InvalidArgumentError, match=r"no column 'x'.* the whole table must be float32"):
        await model.predict(make({"a": [1, 2], "b": [1, 2], "c": ["one", "two"]}), signature="point")


async def test_a_null_in_a_table_that_is_read_as_an_array_is_refused(model):
    with pytest.raises(InvalidArgumentError, match="'b' has a null in row 1"):
        await model.predict(pl.DataFrame({"a": [1, 2], "b": [1, None], "c": [1, 2]}), signature="point")


async def test_map_makes_a_call_of_each_row_and_a_bad_row_fails_alone(echo, make):
    ids = [[number] * (1 + number // 280) for number in range(300)]
    ids[200] = None
    async with await aiotf.Model.load(echo, batching=aiotf.Batching()) as model:
        results = await mapped(model, make({"ids": ids, "other": range(300)}), signature="tokens")
    assert "'ids' has a null in row 200," in str(results.pop(200))
    assert results == [{"ids": [row]} for row in ids if row is not None]


async def test_map_makes_a_call_of_each_table_in_an_iterable(model, make):
    assert await mapped(model, iter([make(PEOPLE), make(PEOPLE)])) == [ECHO, ECHO]
    assert await mapped(model, make(PEOPLE)[:0]) == []


async def test_a_table_may_be_changed_while_it_is_mapped(model):
    table, found = pd.DataFrame({"ids": [[number] for number in range(200)]}), []
    async with model.map(table, signature="tokens") as results:
        async for result in results:
            table["ids"] = None
            found.append(result["ids"].item())
    assert found == list(range(200))


@pytest.mark.parametrize("library", [pd, pl])
async def test_a_generator_may_refill_one_table(echo, one_worker, library):
    table = library.DataFrame({"a": [0], "b": [0], "c": [0]})

    def refilled():
        for number in range(3):
            (table.loc if library is pd else table)[0, "a"] = number
            yield table
        release.set()

    async with await aiotf.Model.load(echo, executor=one_worker) as model, occupied(one_worker) as release:
        results = await mapped(model, refilled(), signature="point", read_ahead=8)
    assert results == [{"x": [[number, 0, 0]]} for number in range(3)]


@needs_shared_models
async def test_old_exports_take_tables_also_to_warm_up(make):
    table = make({"id": [7, 8], "x": [2.0, 4.0]})
    async with await aiotf.Model.load(SHARED_MODELS / "half_plus_two_cpu", warmup=table) as model:
        assert (await model.predict(table))["y"].ravel().tolist() == [3, 4]


def test_each_library_works_without_the_others(echo):
    source = """
        import asyncio, importlib, sys
        import aiotf

        async def main():
            async with await aiotf.Model.load(sys.argv[1]) as model:
                await model.predict([[1]], signature="tokens")
                assert not {"pandas", "polars", "pyarrow"} & sys.modules.keys()
                sys.modules["pyarrow"] = None
                for name in "polars", "pandas":
                    table = importlib.import_module(name).DataFrame({"ids": [[1, 2]]})
                    assert (await model.predict(table, signature="tokens"))["ids"].tolist() == [[1, 2]]

        asyncio.run(main())
    """
    run_python(source, echo)
