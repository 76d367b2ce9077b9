"""Each op's own gradient is tested in test_graph_against_tensorflow.py. These are about putting them together."""

import random
import subprocess
import sys

import numpy as np
import pytest

import aiotf
from aiotf import errors
from tests.support import ROOT, child_environment
from tests.support.graphs import evaluate

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.everywhere
async def test_sums_weights_second_orders_and_what_is_not_connected():
    graph = aiotf.Graph()
    x, unused = graph.placeholder("float32", name="x"), graph.placeholder("float32")
    square = x * x
    cube = square * x
    rounded = graph.op("Cast", graph.op("Cast", x, DstT="int32") // 2, DstT="float32")
    assert graph.gradients([rounded, graph.op("StopGradient", x)], [x, unused]) == [None, None]
    fetches = [
        graph.gradients([square, cube], [x, square]),
        graph.gradients([square, cube], "x:0", [10, None]),
        graph.gradients(graph.gradients(cube, x), x),
        graph.gradients(x, x),
        graph.gradients(x * rounded, x),
    ]
    assert await evaluate(graph, fetches, {x: 5}) == [[85, 6], [175], [30], [1], [2]]


async def test_variables_read_in_several_ways():
    graph = aiotf.Graph()
    table = graph.variable([1.0, 2.0, 3.0])
    ys = [table * table.read(), graph.op("ResourceGather", table, [2, 2], dtype="float32")]
    assert (await evaluate(graph, graph.gradients(ys, table)[0])).tolist() == [2, 4, 8]


@pytest.mark.parametrize("in_branch", [False, True])
async def test_the_updates_of_one_step_do_not_see_each_other(in_branch):
    graph = aiotf.Graph()
    a, b = graph.variable(3.0), graph.variable(5.0)
    y = graph.cond(graph.constant(True), lambda: a * b, lambda: a) if in_branch else a * b
    step = [variable.assign_sub(grad) for variable, grad in zip((a, b), graph.gradients(y, [a, b]), strict=True)]
    reset = graph.initializer()
    async with aiotf.Session(graph) as session:
        for _ in range(50):
            await session.run(reset)
            assert await session.run(y, targets=step) == 15
            assert await session.run([a, b]) == [-2, 2]


async def test_gradients_inside_a_loop_reach_through_the_graph_around_it():
    graph = aiotf.Graph()
    weight, x = graph.variable(0.0), graph.constant(3.0)
    square = x * x

    def train(step, _):
        weight.assign_sub(0.25 * graph.gradients((weight - 8) ** 2, weight)[0])
        return step + 1, graph.gradients(square * x, x)[0]

    steps, slope = graph.while_loop(lambda step, _: step < 3, train, (0, 0.0))
    assert await evaluate(graph, [weight.read(control_inputs=steps), slope]) == [7, 27]


async def test_a_loop_whose_state_grows():
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [1])
    powers = graph.while_loop(lambda v: graph.op("Size", v) < 3, lambda v: graph.op("ConcatV2", [x, v * x], 0), x)
    assert await evaluate(graph, graph.gradients(powers, x), {x: [2]}) == [1 + 2 * 2 + 3 * 2**2]


def random_program(graph, chance, tensors, depth):
    def part(*more):
        # Seeded in advance, since a loop's body may be built twice.
        seed = chance.random()
        return lambda *state: random_program(graph, random.Random(seed), [*tensors, *more, *state], depth - 1)

    a, b = chance.choice(tensors), chance.choice(tensors[-2:])
    kind = chance.choice(["loop", "branch", "call", "product"]) if depth else None
    if kind == "loop":
        first, second, count = part(), part(), chance.randrange(4)
        state = graph.while_loop(lambda i, *_: i < count, lambda i, u, v: (i + 1, first(u, v), second(v, u)), (0, a, b))
        return state[1] - state[2] * a
    if kind == "branch":
        return graph.cond(graph.op("Sum", a, 0) > 0.123, part(), part()) * b
    if kind == "call":
        other = aiotf.Graph()
        arguments = [other.placeholder("float64", [2]) for _ in range(2)]
        result = random_program(other, chance, arguments, depth - 1)
        return graph.op(other.to_function(f"f{chance.getrandbits(40)}", arguments, result), a, b)
    return part()() * part()() if kind else graph.op("Sin", a * b + chance.choice(tensors))


@pytest.mark.parametrize("seed", range(12))
async def test_nested_loops_branches_and_calls_agree_with_finite_differences(seed):
    graph, point = aiotf.Graph(), np.random.default_rng(seed).uniform(-1, 1, (2, 2))
    x, start = graph.placeholder("float64", [2]), graph.placeholder("float64", [2])
    variable = graph.variable(start)
    y = graph.op("Sum", random_program(graph, random.Random(seed), [x, variable], 2) + x * variable, 0)
    grads = graph.gradients(y, [x, variable])
    async with aiotf.Session(graph) as session:

        async def at(fetch, values):
            await session.run(variable.initializer, {start: values[1]})
            return await session.run(fetch, {x: values[0]})

        steps = 1e-6 * np.eye(4).reshape(4, 2, 2)
        estimate = [(await at(y, point + step) - await at(y, point - step)) / 2e-6 for step in steps]
        np.testing.assert_allclose(np.ravel(await at(grads, point)), estimate, atol=1e-6)


def test_a_dilated_convolution_does_not_get_the_gradient_of_a_plain_one():
    graph = aiotf.Graph()
    kernel = graph.variable(np.ones((2, 1, 1, 1), np.float32))
    image = np.ones((1, 3, 1, 1), np.float32)
    y = graph.op("Conv2D", image, kernel, strides=[1] * 4, dilations=[1, 2, 1, 1], padding="VALID")
    # The CPU has no kernel for this gradient, so it cannot be run here.
    assert graph.gradients(y, kernel)[0].op.attrs["dilations"] == [1, 2, 1, 1]


def noisy(graph, x):
    return graph.cond(x > 0, lambda: x * graph.op("RandomUniform", [], dtype="float32"), lambda: x)


def through_a_list(graph, x):
    return graph.op("TensorListStack", graph.op("TensorListFromTensor", [x], []), [], element_dtype="float32")


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda g, x: g.gradients(g.op("Zeta", x, x), x), errors.UnimplementedError, "Zeta 'Zeta'.*StopGradient"),
        (lambda g, x: g.gradients(noisy(g, x), x), errors.UnimplementedError, "RandomUniform in it again"),
        (lambda g, x: g.gradients(through_a_list(g, x), x), errors.UnimplementedError, "TensorListStack"),
        (lambda g, x: g.gradients(x > 0, x), ValueError, "must be real or complex.* is bool"),
        (lambda g, x: g.gradients(x, g.variable(1)), ValueError, "must be real or complex.* is int32"),
        (lambda g, x: g.gradients(x.op, x), ValueError, "not the operation"),
        (lambda g, x: g.gradients(x, 1.0), ValueError, "must be an Output"),
        (lambda g, x: g.gradients(x, aiotf.Graph().constant(1.0)), ValueError, "another graph"),
        (lambda g, x: g.gradients([x], x, [1, 2]), ValueError, "grad_ys has 2 items, but ys has 1"),
        (lambda g, x: g.gradients(x, x, g.constant(1)), ValueError, "must be float32, not int32"),
    ],
)
async def test_a_mistake_is_named_and_the_graph_still_runs(mistake, error, cause):
    graph = aiotf.Graph()
    x = graph.constant(3.0)
    with pytest.raises(error, match=cause):
        mistake(graph, x)
    assert await evaluate(graph, graph.gradients(x * x, x)) == [6]


@pytest.mark.slow
def test_the_example_learns_its_line():
    command = [sys.executable, ROOT / "examples" / "train_regression.py"]
    finished = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    assert "weights [ 2.  -3.   0.5], bias 4.0" in finished.stdout
