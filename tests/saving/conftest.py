import pytest

import aiotf


@pytest.fixture
def anyio_backend():
    return "asyncio"


def counting_graph():
    """ "y:0" adds "x:0" to a variable and "word:0" to a mutable table, and a fixed table gives "id:0"."""
    graph = aiotf.Graph()
    x, word = graph.placeholder("float32", [2], name="x"), graph.placeholder("string", [None], name="word")
    total = graph.variable([1.0, 2.0], name="total")
    types = {"key_dtype": "string", "value_dtype": "int64"}
    seen, fixed = graph.op("MutableHashTableV2", **types, name="seen"), graph.op("HashTableV2", **types, name="fixed")
    zero = graph.constant(0, "int64")
    counts = graph.op("Identity", graph.op("LookupTableFindV2", seen, word, zero) + 1, name="counts")
    writes = [total.assign_add(x), graph.op("LookupTableInsertV2", seen, word, counts)]
    total.read(control_inputs=writes, name="y")
    graph.op("LookupTableFindV2", fixed, word, zero, name="id")
    fill = graph.op("LookupTableImportV2", fixed, graph.constant(["a"]), graph.constant([7], "int64"))
    graph.op("NoOp", control_inputs=[graph.initializer(), fill], name="start")
    return graph


async def open_counter(**settings):
    names = {"inputs": {"x": "x", "word": "word"}, "outputs": {name: name for name in ("y", "counts", "id")}}
    return await aiotf.Model.from_graph(counting_graph(), **names, init="start", **settings)
