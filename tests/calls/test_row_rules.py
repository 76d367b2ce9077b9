"""Single rules of the proof, on the idioms that come closest to fooling them."""

import logging

import numpy as np
import pytest

import aiotf
from tests.support.row_programs import count_of, floats, op, spikes

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

ROWS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture
def verdict(one_worker, caplog):
    caplog.set_level(logging.INFO, "aiotf")

    async def verdict(y, *calls):
        """What becomes of the last of these calls, whose inputs are named after the graph's placeholders."""
        ends = {"inputs": {name: y.graph[f"{name}:0"] for name in calls[0]}, "outputs": {"y": y}}
        async with await aiotf.Model.from_graph(y.graph, **ends, executor=one_worker, warmup=None) as model:
            answers = [await model.can_batch(inputs) for inputs in calls]
        return "refused" if not answers[-1] else "sampled" if "evidence of a sample" in caplog.text else "proven"

    return verdict


def rows(width=None):
    return aiotf.Graph().placeholder("float32", [None, width], name="x")


def item(x, index):
    return op("StridedSlice", x, op("Pack", [index]), op("Pack", [index + 1]), [1], shrink_axis_mask=1)


def size_in(sizes, axis):
    return item(sizes, sizes.graph.constant(axis, "int32"))


@pytest.mark.parametrize(("axis", "expected"), [(1, "proven"), (0, "refused")])
@pytest.mark.parametrize(
    "computed",
    [floats, lambda shape: floats(shape + 1), lambda shape: floats(shape // 2), lambda shape: floats(shape) / 2.0],
)
async def test_each_size_of_a_shape_is_followed_through_arithmetic_on_all(verdict, computed, axis, expected):
    x = rows()
    assert await verdict(x + spikes(x) * size_in(computed(op("Shape", x)), axis), {"x": ROWS}) == expected


async def test_a_product_of_sizes_that_follow_the_batch_follows_it_too(verdict):
    x = rows()
    assert await verdict(x + spikes(x) * floats(op("Prod", op("Shape", x) + 1, 0)), {"x": ROWS}) == "refused"


def for_each_index(x, step):
    """As `tf.map_fn(step, tf.range(len(x)))` does."""
    count, scalar = count_of(x), x.graph.constant([], "int32")
    indices = op("TensorListFromTensor", op("Range", 0, count, 1), scalar)

    def body(i, done):
        index = op("TensorListGetItem", indices, i, scalar, element_dtype="int32")
        return i + 1, op("TensorListSetItem", done, i, step(index))

    empty = op("TensorListReserve", x.graph.constant([4], "int32"), count, element_dtype="float32")
    done = x.graph.while_loop(lambda i, _: i < count, body, [x.graph.constant(0, "int32"), empty])[1]
    return op("TensorListStack", done, [4], element_dtype="float32")


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (item, "proven"),
        (lambda x, i: op("GatherV2", x, i, 0), "proven"),
        (lambda x, i: op("GatherV2", x, op("Abs", i), 0), "sampled"),
        (lambda x, i: op("GatherV2", spikes(x), op("Maximum", i - 1, 0), 0), "refused"),
    ],
)
async def test_a_map_over_the_indices_of_the_rows(verdict, step, expected):
    x = rows(4)
    assert await verdict(for_each_index(x, lambda i: step(x, i)), {"x": ROWS}) == expected


async def test_a_total_of_one_row_in_a_loop_that_cannot_be_followed_is_no_mix(verdict):
    x = rows()
    count = count_of(x)

    def body(i, done):
        return i + 1, op("TensorListSetItem", done, i, op("Max", item(x, i), 0))

    scalar = x.graph.constant([], "int32")
    start = [x.graph.constant(0, "int32"), op("TensorListReserve", scalar, count, element_dtype="float32")]
    done = x.graph.while_loop(lambda i, _: i <= count - 1, body, start)[1]
    assert await verdict(op("TensorListStack", done, scalar, element_dtype="float32"), {"x": ROWS}) == "sampled"


def centred(x):
    return x - op("Mean", spikes(x), 0)


def by_function(x, flag):
    return x.graph.cond(flag, lambda: centred(x), lambda: x)


def by_switch(x, flag):
    """As `tf.cond` does in TensorFlow 1."""
    if_false, if_true = op("Switch", x, flag)
    return op("Merge", [op("Identity", if_false), centred(if_true)])[0]


def by_selection(x, flag):
    return op("SelectV2", flag, centred(x), x)


@pytest.mark.parametrize("choose", [by_function, by_switch, by_selection])
@pytest.mark.parametrize(("flags", "expected"), [([False], "proven"), ([False, True], "refused")])
async def test_a_training_flag_that_is_fed_decides_which_branch_counts(verdict, choose, flags, expected):
    x = rows(4)
    y = choose(x, x.graph.placeholder("bool", [], name="training"))
    assert await verdict(y, *({"x": ROWS, "training": flag} for flag in flags)) == expected


@pytest.mark.parametrize("choose", [by_function, by_switch, by_selection])
@pytest.mark.parametrize(("flag", "expected"), [(False, "proven"), (True, "refused")])
async def test_so_does_one_that_keeps_its_default(verdict, choose, flag, expected):
    x = rows(4)
    y = choose(x, op("PlaceholderWithDefault", x.graph.constant(flag), shape=[]))
    assert await verdict(y, {"x": ROWS}) == expected


async def test_a_width_that_was_computed_from_the_padding_is_not_proven(verdict):
    text = aiotf.Graph().placeholder("string", [None], name="text")
    places, words, shape = op("StringSplitV2", text, " ")
    padded = op("SparseToDense", places, shape, op("StringLength", words), 0)
    width = size_in(op("Shape", op("Pad", padded, [[0, 0], [1, 0]])), 1)
    assert await verdict(op("StringLength", text) * width, {"text": ["a b", "cc d"]}) != "proven"


@pytest.mark.parametrize(("other", "expected"), [(0, "proven"), (1, "refused")])
async def test_two_parsed_features_are_not_padded_alike(verdict, other, expected):
    """Alone, a feature of one value is broadcast over the other. In a batch it may be padded with zeros."""
    graph = aiotf.Graph()
    examples = graph.placeholder("string", [None], name="examples")
    keys = [graph.constant(np.array(names, object), "string") for names in ([], [b"a", b"b"], [], [])]
    kinds = {"num_sparse": 2, "sparse_types": ["float32"] * 2, "ragged_value_types": [], "ragged_split_types": []}
    graph.op("ParseExampleV2", examples, *keys, [], dense_shapes=[], name="parse", **kinds)
    features = [op("SparseToDense", *(graph[f"parse:{at + part}"] for part in (0, 4, 2)), 0.0) for at in (0, 1)]
    records = [aiotf.encode_example({"a": [1.0, 2.0], "b": [3.0, 4.0]})] * 2
    assert await verdict(op("Sum", features[0] * features[other], 1), {"examples": records}) == expected


async def test_a_tensor_array_that_is_read_in_another_order_is_not_proven(verdict):
    x = rows(4)
    count = count_of(x)
    handle, flow = op("TensorArrayV3", count, dtype="float32")
    flow = op("TensorArrayScatterV3", handle, op("Range", 0, count, 1, name="range"), spikes(x), flow)
    backwards = op("Range", count - 1, -1, -1, name="range_1")
    y = x + op("TensorArrayGatherV3", handle, backwards, flow, dtype="float32")
    assert await verdict(y, {"x": ROWS}) != "proven"


async def test_a_reshape_that_may_cut_across_rows_is_not_proven(verdict):
    """Two rows of six fill three groups of four, although one such row alone is an error."""
    x = rows()
    y = op("Reshape", op("Softmax", op("Reshape", x, [-1, 4])), op("Shape", x))
    assert await verdict(y, {"x": ROWS}) == "sampled"


async def test_shuffled_rows_are_not_taken_for_a_random_layer(verdict):
    assert await verdict(op("RandomShuffle", rows(4)), {"x": np.ones((3, 4))}) == "refused"


async def test_rows_are_not_assumed_first_after_a_transpose_in_an_unknown_order(verdict):
    x = rows()
    steps = op("Transpose", x, op("InvertPermutation", x.graph.constant([1, 0], "int32")))
    assert await verdict(op("Sum", steps, 0), {"x": ROWS}) == "sampled"


async def test_nor_after_a_reshape_to_sizes_that_are_all_unknown(verdict):
    """The gradient of a reduction works out its shapes in this way."""
    x = rows()
    steps = op("Transpose", x, [1, 0])
    kept = op("DynamicStitch", [x.graph.constant(at, "int32") for at in ([0, 1], [0])], [op("Shape", steps), [1]])
    largest = op("Reshape", op("Max", steps, 0), op("Bitcast", kept, type="int32"))
    assert await verdict(op("Sum", steps - largest, 0), {"x": ROWS}) == "sampled"
