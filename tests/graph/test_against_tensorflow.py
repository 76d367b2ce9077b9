"""Everything about graphs for which TensorFlow's Python is the oracle, so that it is started once."""

import pickle
import re

import numpy as np
import pytest

import aiotf
from aiotf import errors
from tests.support import run_tensorflow
from tests.support.gradient_table import GRADIENT_CALLS, differentiated_outputs, weights, with_variables
from tests.support.op_table import CALLS, Call, assert_same, read_answers

pytestmark = pytest.mark.anyio

# TensorFlow's Python has gradients for these. Neither its C library nor aiotf has, and the error says so.
NO_GRADIENT = {"Cholesky", "Digamma", "FFT", "MatrixInverse", "MatrixSolve", "Qr", "Xlogy"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def small_graph():
    graph = aiotf.Graph()
    add = graph.op("AddN", [graph.placeholder("int32", name="feed"), graph.constant(3, name="scalar")], name="add")
    graph.op("Neg", add, name="neg")
    return graph


def program():
    """With x = 3: 2 * 3**4 = 162, and its gradient 8 * 3**3 = 216."""
    graph = aiotf.Graph()
    x, start = graph.placeholder("float32", [], name="x"), graph.variable(2.0)
    _, power = graph.while_loop(lambda i, y: i < 4, lambda i, y: (i + 1, y * x), (0, start))
    y = graph.cond(x > 0, lambda: power, lambda: -power)
    graph.op("AddV2", y, *graph.gradients(y, x), name="result")
    graph.initializer()
    return graph


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("graphs"), small_graph()
    exported = {
        "graph_def": graph.to_graph_def(),
        "node_defs": [operation.to_node_def() for operation in graph],
        "program": program().to_graph_def(),
    }
    (folder / "exported.pickle").write_bytes(pickle.dumps(exported))
    return run_tensorflow("graphs", folder)


def load(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def make_function(body):
    graph = aiotf.Graph()
    arguments = [graph.placeholder("float32") for _ in range(body.arity)]
    return graph.to_function(f"apply_{body.op}", arguments, graph.op(body.op, *arguments))


def build(graph, call):
    inputs = [build(graph, value) if isinstance(value, Call) else value for value in call.inputs]
    return graph.op(call.op, *inputs, **call.attrs_with(make_function))


def outputs_of(built):
    return [] if isinstance(built, aiotf.Operation) else list(built) if isinstance(built, tuple) else [built]


def test_the_table_is_wide():
    assert len({call.op for call in CALLS}) >= 100


@pytest.mark.parametrize("index", range(len(CALLS)), ids=[call.op for call in CALLS])
async def test_an_op_answers_as_in_tf_raw_ops(oracle, index):
    graph, expected = aiotf.Graph(), read_answers(oracle)[index]
    built = build(graph, CALLS[index])
    assert isinstance(built, {0: aiotf.Operation, 1: aiotf.Output}.get(len(expected), tuple))
    outputs = outputs_of(built)
    operation = outputs[0].op if outputs else built
    # What an operation says of itself is enough to make it again.
    inputs = iter(operation.inputs)
    regrouped = [
        [next(inputs) for _ in value] if arg.is_list else next(inputs)
        for arg, value in zip(aiotf._ops.registry.op_def(operation.type).inputs, CALLS[index].inputs, strict=True)
    ]
    again = outputs_of(graph.op(operation.type, *regrouped, **operation.attrs))
    async with aiotf.Session(graph) as session:
        first, second = await session.run([outputs, again], targets=operation)
    for values in (first, second):
        assert_same([(out.dtype.name, value) for out, value in zip(operation.outputs, values, strict=True)], expected)
    assert [output.dtype for output in outputs] == [output.dtype for output in operation.outputs]


@pytest.mark.parametrize("index", range(len(GRADIENT_CALLS)), ids=[call.op for call in GRADIENT_CALLS])
async def test_a_gradient_is_that_of_a_gradient_tape(oracle, index):
    shapes, expected = load(oracle, "gradients")[index]
    graph, feeds = aiotf.Graph(), {}

    def feed(array):
        placeholder = graph.placeholder(array.dtype, array.shape)
        feeds[placeholder] = array
        return placeholder

    call, xs = with_variables(GRADIENT_CALLS[index], feed)
    ys = differentiated_outputs(call, outputs_of(build(graph, call)))
    grad_ys = [weights(shape, y.dtype.name) for y, shape in zip(ys, shapes, strict=True)]
    if call.op in NO_GRADIENT:
        with pytest.raises(errors.UnimplementedError, match=f"Cannot differentiate {call.op}"):
            graph.gradients(ys, xs, grad_ys)
        return
    found = graph.gradients(ys, xs, grad_ys)
    async with aiotf.Session(graph) as session:
        for x, grad, want in zip(xs, found, expected, strict=True):
            got = np.zeros_like(feeds[x]) if grad is None else await session.run(grad, feeds)
            assert (got.shape, got.dtype) == (feeds[x].shape, feeds[x].dtype)
            np.testing.assert_allclose(got, 0 if want is None else want, rtol=1e-3, atol=1e-4)


def test_tensorflow_reads_the_graph_def_and_each_node_def(oracle):
    expected = [
        ("feed", "Placeholder", [], {"dtype": "int32", "shape": "<unknown>"}),
        ("scalar", "Const", [], {"dtype": "int32", "value": 3}),
        ("add", "AddN", ["feed", "scalar"], {"T": "int32", "N": 2}),
        ("neg", "Neg", ["add"], {"T": "int32"}),
    ]
    read = load(oracle, "read_back")
    assert read["graph_def"] == read["node_defs"] == expected


def test_tensorflow_runs_our_variables_loops_branches_and_gradients(oracle):
    assert load(oracle, "read_back")["result"] == 162 + 216


async def test_a_tf1_loop_imports_and_runs_but_has_no_gradient(oracle):
    graph = aiotf.Graph.from_graph_def(oracle / "old_loop.pb")
    with pytest.raises(errors.UnimplementedError, match="Cannot differentiate Exit"):
        graph.gradients("power:0", "x:0")
    async with aiotf.Session(graph) as session:
        assert await session.run(graph["power:0"] + 1, {"x:0": 5}) == 126


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("old_loop.pbtxt", "text format.*as_text=False"),
        ("model", "is a SavedModel.*Model.load"),
        ("model/saved_model.pb", "is a SavedModel.*Model.load"),
        ("model/fingerprint.pb", "not a binary GraphDef"),
    ],
)
def test_another_kind_of_file_is_named(oracle, path, cause):
    with pytest.raises(errors.InvalidArgumentError, match=f"{re.escape(str(oracle / path))}.*{cause}"):
        aiotf.Graph.from_graph_def(oracle / path)
