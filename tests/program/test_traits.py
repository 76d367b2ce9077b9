"""What a run writes, and what is only a random layer's seed."""

import logging

import numpy as np
import pytest

import aiotf
from aiotf._graph.analysis import read_program
from aiotf._program.traits import traits_of
from aiotf._program.writes import written_variables


def draw(graph, seed):
    return graph.op("StatelessRandomUniform", graph.constant([1], "int32"), seed, dtype="float32")


def random_layer(graph, x, step=lambda x: [0, 1], output=lambda noise, state: noise):
    seed = graph.variable(np.array([1, 0], np.int64), name="seed")
    moved = seed.assign_add(step(x), name="move")
    y = x + output(draw(graph, seed), graph.op("Cast", seed, DstT="float32"))
    return graph.op("Identity", y, control_inputs=[moved])


def counter(graph, x):
    counted = graph.variable(0, name="calls").assign_add(1, name="count")
    return graph.op("Identity", random_layer(graph, x), control_inputs=[counted])


@pytest.mark.parametrize(
    ("build", "writer"),
    [
        (random_layer, ""),
        (counter, "count"),
        (lambda graph, x: random_layer(graph, x, step=lambda x: graph.op("Cast", x, DstT="int64")), "move"),
        (lambda graph, x: random_layer(graph, x, output=lambda noise, state: noise + state), "move"),
    ],
    ids=["a seed", "a counter beside it", "a seed written from a feed", "a seed that is fetched"],
)
def test_moving_a_seed_on_is_no_write(build, writer):
    graph = aiotf.Graph()
    y = build(graph, graph.placeholder("float32", [2]))
    side_effect = traits_of(read_program([y.op]), [y.name]).side_effect
    assert side_effect.startswith(f"its op AssignAddVariableOp '{writer}") if writer else not side_effect


def test_a_variable_is_written_through_loops_and_branches_and_not_by_being_read_in_them():
    graph = aiotf.Graph()
    read, written = graph.variable(1, name="read"), graph.variable(1, name="written")

    def body(i):
        return graph.cond(i > 0, lambda: graph.op("Identity", i, control_inputs=[written.assign(i)]), lambda: i) + read

    program = read_program([graph.while_loop(lambda i: i < 3, body, [graph.constant(0, "int32")])[0].op])
    assert written_variables(program, list(program.nodes.values())) == {"written"}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("build", "line"),
    [(random_layer, "Warmed up"), (counter, "not warmed up, since its op AssignAddVariableOp 'count")],
)
async def test_warm_up_runs_a_random_layer_and_names_real_state(caplog, build, line):
    caplog.set_level(logging.INFO, "aiotf")
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [2])
    ends = {"inputs": {"x": x}, "outputs": {"y": build(graph, x)}}
    async with await aiotf.Model.from_graph(graph, **ends, init=graph.initializer(), warmup="auto"):
        assert line in caplog.text
