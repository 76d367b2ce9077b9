"""Generates programs on rows of four floats. Each is a few steps that keep rows apart, perhaps with one hidden mix."""

import random

import numpy as np

import aiotf

RARE = 5000.0  # a mix shows only in a batch that has a value this large
WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32) / 2


def op(kind, *inputs, **attrs):
    first = inputs[0][0] if isinstance(inputs[0], list) else inputs[0]
    graph = next(x.graph for x in (first, *inputs) if isinstance(x, aiotf.Output))
    return graph.op(kind, *inputs, **attrs)


def count_of(x):
    return op("GatherV2", op("Shape", x), 0, 0)


def shape_of(x, *sizes):
    return op("Pack", [x.graph.constant(size, "int32") if isinstance(size, int) else size for size in sizes])


def floats(x):
    return op("Cast", x, DstT="float32")


def turned(x):
    return op("Transpose", x, [1, 0])


def row_by_row(x, step=lambda row, total: row):
    """As `tf.map_fn` and `tf.scan` do. `step` also gets the sum of the rows so far."""
    rows, count = op("TensorListFromTensor", x, [4]), count_of(x)

    def body(i, total, done):
        row = op("TensorListGetItem", rows, i, [4], element_dtype="float32")
        return i + 1, total + row, op("TensorListSetItem", done, i, step(row, total))

    zero, zeros = x.graph.constant(0, "int32"), x.graph.constant(np.zeros(4, np.float32))
    empty = op("TensorListReserve", x.graph.constant([4], "int32"), count, element_dtype="float32")
    done = x.graph.while_loop(lambda i, *_: i < count, body, [zero, zeros, empty])[2]
    return op("TensorListStack", done, [4], element_dtype="float32")


def checked(x):
    holds = op("Assert", op("Max", x, [0, 1]) < 1e30, [op("Sum", x, 0)])
    return op("Identity", x, control_inputs=[holds])


def doubled_where_positive(x):
    places = op("Where", x > 0.0)
    return op("TensorScatterUpdate", x, places, op("GatherNd", x, places) * 2.0)


def two_towers(x):
    left, right = op("Split", 0, op("ConcatV2", [x, -x], 0) @ WEIGHTS, num_split=2)
    return left - right * 0.5


def own_largest(x):
    places = op("Pack", [op("Range", 0, count_of(x), 1), op("ArgMax", x, 1, output_type="int32")], axis=1)
    return x - op("ExpandDims", op("GatherNd", x, places), 1)


def sum_of_positives(x):
    places = op("Where", x > 0.0)
    rows = op("Unpack", places, num=2, axis=1)[0]
    return x + op("ExpandDims", op("UnsortedSegmentSum", op("GatherNd", x, places), rows, count_of(x)), 1)


SOUND = [
    lambda x: x @ WEIGHTS,
    lambda x: x - op("Mean", x, -1, keep_dims=True),
    lambda x: turned(op("Cumsum", turned(x), 0)),
    lambda x: op("TopKV2", x, 4)[0],
    lambda x: op("Reshape", op("Reshape", x, [-1, 2]) @ WEIGHTS[:2, :2], op("Shape", x)),
    lambda x: turned(op("Reshape", op("Abs", op("Reshape", turned(x), [-1])), shape_of(x, 4, count_of(x)))),
    lambda x: op("Einsum", [x, op("Tanh", x)], equation="bi,bj->bi"),
    lambda x: op("GatherV2", x, op("TopKV2", x, 4)[1], 1, batch_dims=1),
    lambda x: x + op("Fill", shape_of(x, count_of(x), 1), 1.0),
    lambda x: x + op("Sum", op("OneHot", op("ArgMin", x, 1), 4, 1.0, 0.0), 1, keep_dims=True),
    lambda x: x + op("ZerosLike", op("Max", x, 0)),
    lambda x: x.graph.cond(count_of(x) > 0, lambda: x, lambda: -x),
    lambda x: x + op("ExpandDims", op("MatrixDiagPart", op("MatMul", x, op("Tanh", x), transpose_b=True)), 1),
    lambda x: op("Slice", x, [0, 0], shape_of(x, count_of(x), 4)),
    row_by_row,
    checked,
    doubled_where_positive,
    two_towers,
    own_largest,
    sum_of_positives,
]


def spikes(x):
    """1 for a rare value, and else 0."""
    return floats(x > RARE / 2)


def halved_until_small(x):
    return x.graph.while_loop(lambda y: op("Max", y, [0, 1]) > RARE / 2, lambda y: y * 0.5, [x])[0]


def mean_in_place_of_spikes(x):
    usual = op("GatherNd", x, op("Where", x < RARE / 2))
    return op("SelectV2", x < RARE / 2, x, op("Mean", usual, 0))


MIXING = [
    lambda x: op("Maximum", x, op("Max", x, [0, 1]) - RARE / 2),
    lambda x: x + op("Sum", turned(spikes(x)), 1),
    lambda x: x + op("Cumsum", spikes(x), 0),
    lambda x: x + turned(op("TopKV2", turned(spikes(x)), count_of(x))[0]),
    lambda x: x + turned(op("Softmax", turned(spikes(x)))) * spikes(x),
    lambda x: x + op("MatMul", x, spikes(x), transpose_b=True) @ x,
    lambda x: x + op("Einsum", [spikes(x), x], equation="bi,cj->cj"),
    lambda x: x + op("GatherV2", spikes(x), op("ZerosLike", op("ArgMax", x, 1)), 0),
    lambda x: x + op("ReverseV2", spikes(x), [0]),
    lambda x: x + op("Slice", spikes(x), [0, 0], [1, 4]),
    lambda x: x + turned(op("Reshape", spikes(x), [4, -1])),
    lambda x: x + op("Reshape", turned(spikes(x)), op("Shape", x)),
    lambda x: x + spikes(x) * floats(count_of(x)),
    lambda x: x + op("Sum", spikes(x), 0) * op("Sum", op("OnesLike", x), 0),
    lambda x: x.graph.cond(op("Any", x > RARE / 2, [0, 1]), lambda: x / 255.0, lambda: x),
    lambda x: row_by_row(spikes(x), lambda row, total: total) + x,
    lambda x: x + op("GatherV2", spikes(x), count_of(x) // 2, 0),
    lambda x: x + op("GatherV2", spikes(x), (op("Range", 0, count_of(x), 1) + 1) % count_of(x), 0),
    halved_until_small,
    mean_in_place_of_spikes,
]


def nested(chance, step):
    """The step as it is, or inside a function, a loop or a branch."""

    def in_function(x):
        argument = x.graph.placeholder("float32", [None, 4])
        return x.graph.op(x.graph.to_function(f"f{chance.getrandbits(32)}", argument, step(argument)), x)

    def in_loop(x):
        start = [x.graph.constant(0, "int32"), x]
        return x.graph.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, op("EnsureShape", step(y), shape=[None, 4])), start
        )[1]

    def in_branch(x):
        return x.graph.cond(
            op("RandomUniform", x.graph.constant([], "int32"), dtype="float32") < 2.0, lambda: step(x), lambda: -x
        )

    return chance.choice([step, in_function, in_loop, in_branch])


def program(seed):
    """The graph, its input and output, and whether it mixes rows. Odd seeds do, and go through MIXING in turn."""
    chance, graph, mixes = random.Random(seed), aiotf.Graph(), seed % 2 == 1
    x = graph.placeholder("float32", [None, 4], name="x")
    y = op("Tanh", x)
    steps = [SOUND[seed // 2 % len(SOUND)], *chance.sample(SOUND, 2)]
    for position, step in enumerate(steps):
        if mixes and position == seed // 2 % len(steps):
            y = y + op("Sin", nested(chance, MIXING[seed // 2 % len(MIXING)])(y * 0.1 + x) / 100.0)
        y = nested(chance, step)(y)
    return graph, x, y, mixes
