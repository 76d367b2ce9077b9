"""The loops here are spelled as Keras spells them. Their input is [steps, rows, width]."""

import numpy as np
import pytest

import aiotf
from aiotf._optimize.passes.recurrences import shorten_recurrences
from aiotf._optimize.recurrent import stepping
from tests.stopping.test_models import cancel_in_tensorflow, failed_a_check
from tests.stopping.test_models import outcomes as outcomes
from tests.support.optimizing import ops_run_by
from tests.support.passes import SEQUENCE, Builder, assert_declines, assert_rewrites

UNITS = 4


def lstm(g, x, h, c, order=(0, 1, 2, 3), bias=True, squash="Tanh", transposed=False):
    width = 4 * h.shape[-1]
    w = g.w(width, x.shape[-1]) if transposed else g.w(x.shape[-1], width)
    total = g.MatMul(x, w, transpose_b=transposed) + g.dense(h, width)
    if bias is not None:
        total = g.BiasAdd(total, g.w(width)) if bias is True else total + bias
    gates = g.Split(1, total, num_split=4)
    i, f, candidate, o = (gates[place] for place in order)
    c = g.Sigmoid(f) * c + g.Sigmoid(i) * getattr(g, squash)(candidate)
    return [g.Sigmoid(o) * g.Tanh(c), c]


def lstm_by_gates(g, x, h, c):
    """As Keras 2 spells one that has recurrent dropout."""
    kept = h * g.OnesLike(h)
    i, f, candidate, o = (g.BiasAdd(g.dense(x, UNITS), g.w(UNITS)) + g.dense(kept, UNITS) for _ in range(4))
    c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
    return [g.Sigmoid(o) * g.Tanh(c), c]


def gru(g, x, h):
    xz, xr, xh = g.Split(-1, g.BiasAdd(g.dense(x, 3 * UNITS), g.w(3 * UNITS)), num_split=3)
    inner = g.dense(h, 3 * UNITS) + g.w(3 * UNITS)
    hz, hr, hh = (columns(g, inner, start, start + UNITS) for start in range(0, 3 * UNITS, UNITS))
    z = g.Sigmoid(xz + hz)
    return [z * h + (1.0 - z) * g.Tanh(xh + g.Sigmoid(xr + hr) * hh)]


def simple(g, x, h):
    return [g.Tanh(g.dense(x, UNITS) + g.dense(h, UNITS))]


def columns(g, x, start, end, strides=(1, 1), **masks):
    return g.StridedSlice(x, [0, start], [0, end], strides, **{"begin_mask": 1, "end_mask": 1, **masks})


def size(g, x, axis):
    return g.StridedSlice(g.Shape(x), [axis], [axis + 1], [1], shrink_axis_mask=1)


class Layer:
    """A test changes one part of the loop by passing a function in its place."""

    def __init__(self, cell=simple, states=1, units=UNITS, **parts):
        self.cell, self.states, self.units = cell, states, units
        vars(self).update(parts)

    masked = False  # if so, a step is masked where its first element is negative
    only_last = False
    item_shape = (-1, -1)
    first_count = 0
    limit = room = staticmethod(lambda g, x: size(g, x, 0))
    listed = staticmethod(lambda g, x: g.TensorListFromTensor(x, g.const([-1] * (len(x.shape) - 1), "int32")))
    reserve = staticmethod(lambda g, shape, room: g.TensorListReserve(shape, room, element_dtype="float32"))
    mask = staticmethod(lambda g, x: g.Greater(g.Slice(x, [0, 0, 0], [-1, -1, 1]), 0.0))
    start = staticmethod(lambda g, zeros: zeros + g.w(zeros.shape[-1]))
    goes_on = staticmethod(lambda g, t, limit: t < limit)
    written_to = staticmethod(lambda g, found: found)
    place = staticmethod(lambda g, t: t)
    state = staticmethod(lambda g, mask, new, old: g.SelectV2(g.Tile(mask, [1, 1]), new, old))
    output = staticmethod(lambda g, mask, new, states, zeros: g.SelectV2(mask, new, zeros))
    unmasked_output = staticmethod(lambda g, t, states: states[0])
    fetches = staticmethod(lambda g, count, found, stacked, states: [stacked, *states])

    def __call__(self, g, x):
        limit, items = self.limit(g, x), self.listed(g, x)
        room = 1 if self.only_last else limit if self.room is Layer.room else self.room(g, x)
        masks = self.masked and g.TensorListFromTensor(self.mask(g, x), [-1, -1])
        zeros = g.Fill(g.Pack([size(g, x, 1), g.const(self.units, "int32")]), 0.0)
        found = self.reserve(g, g.const(self.item_shape, "int32"), room)

        def body(t, found, *before):
            item = g.TensorListGetItem(items, t, [-1] * (len(x.shape) - 2) + [x.shape[-1]], element_dtype="float32")
            states = self.cell(g, item, *before)
            if self.masked:
                mask = g.TensorListGetItem(masks, t, [-1, -1], element_dtype="bool")
                new, states = states[0], [self.state(g, mask, *pair) for pair in zip(states, before, strict=True)]
                output = self.output(g, mask, new, states, zeros)
            else:
                output = self.unmasked_output(g, t, states)
            found = self.written_to(g, found)
            return t + 1, g.TensorListSetItem(found, 0 if self.only_last else self.place(g, t), output), *states

        initial = [self.start(g, zeros) for _ in range(self.states)]
        count, found, *states = g.graph.while_loop(
            lambda t, *_: self.goes_on(g, t, limit), body, (self.first_count, found, *initial)
        )
        stacked = g.TensorListStack(found, [-1, self.units], element_dtype="float32")
        return self.fetches(g, count, found, stacked, states)


def with_options(cell, **options):
    return lambda g, *operands: cell(g, *operands, **options)


def sequences(*shapes, width=6):
    random = np.random.default_rng(2)
    return [random.normal(size=(*shape, width)) for shape in shapes]


def carried(g, mask, new, states, zeros):
    return states[0]


KERNEL, UNROLLED = "BlockLSTMV2", "Unpack"
LAYERS = {
    "an LSTM": (Layer(lstm, 2), KERNEL),
    "with no bias": (Layer(with_options(lstm, bias=None), 2), KERNEL),
    "with a sum for each gate": (Layer(lstm_by_gates, 2), KERNEL),
    "masked to zeros": (Layer(lstm, 2, masked=True), KERNEL),
    "masked to the last output": (Layer(lstm, 2, masked=True, output=carried), KERNEL),
    "masked, and only the last": (Layer(lstm, 2, masked=True, output=carried, only_last=True), KERNEL),
    "a GRU": (Layer(gru), UNROLLED),
    "a masked GRU": (Layer(gru, masked=True), UNROLLED),
    "only the last": (Layer(only_last=True), UNROLLED),
    "more room than steps": (Layer(room=lambda g, x: size(g, x, 0) + 2), UNROLLED),
    "two limits": (Layer(goes_on=lambda g, t, limit: g.LogicalAnd(t < limit, t < 5)), UNROLLED),
    # These are the guards of the LSTM's kernel.
    "another order of gates": (Layer(with_options(lstm, order=(0, 2, 1, 3)), 2), UNROLLED),
    "another activation": (Layer(with_options(lstm, squash="Relu"), 2), UNROLLED),
    "transposed weights": (Layer(with_options(lstm, transposed=True), 2), UNROLLED),
    "a scalar bias": (Layer(with_options(lstm, bias=0.5), 2), UNROLLED),
    "an odd number of units": (Layer(lstm, 2, units=3), UNROLLED),
    "another result": (Layer(lstm, 2, unmasked_output=lambda g, t, states: -states[0]), UNROLLED),
}


def ops_in_loops(found):
    return lambda draft: found.update(
        node.op for name, function in draft.functions.items() if "aiotf" in name for node in function.node_def
    )


@pytest.mark.parametrize("name", LAYERS)
def test_the_loop_is_replaced(name):
    (layer, op), ops = LAYERS[name], set()
    # Square weights would still fit if their transposing were overlooked.
    width = 4 * UNITS if name == "transposed weights" else 6
    shapes, inputs = [(None, None, width)], sequences((1, 1), (4, 3), (9, 5), width=width)
    options = {"gone": "TensorListStack", "inputs": inputs, "inspect": ops_in_loops(ops)}
    assert not any(assert_rewrites(shorten_recurrences, layer, *shapes, **options).fell_back)
    assert ops & {KERNEL, UNROLLED} == {op}


def test_an_odd_input_is_padded_and_a_wide_one_gets_one_product(monkeypatch):
    assert_rewrites(shorten_recurrences, Layer(lstm, 2), (None, None, 1), left="Pad ConcatV2")
    monkeypatch.setattr(stepping, "_MOST_INPUT_WEIGHTS", 10)
    assert_rewrites(shorten_recurrences, Layer(lstm, 2), SEQUENCE, left="BatchMatMulV2")


def test_an_lstm_carries_its_states_from_turn_to_turn(monkeypatch):
    monkeypatch.setattr(stepping, "_TURN_COST", 6 * stepping._LEAST_STEP_COST)
    inputs = sequences((20, 1), (7, 2), (3, 9))
    assert not any(assert_rewrites(shorten_recurrences, Layer(lstm, 2), SEQUENCE, inputs=inputs).fell_back)


@pytest.mark.parametrize("layer", [Layer(lstm, 2, masked=True), Layer(gru, masked=True, output=carried)])
def test_any_mask_is_exact_and_hides_what_it_masks(layer):
    x = np.abs(sequences((6, 5))[0])
    x[:, 0, 0] = x[:2, 1, 0] = x[4:, 2, 0] = x[::2, 3, 0] = -1  # all, leading, trailing, and holes
    hidden = np.where(x[..., :1] < 0, [-1] + [np.nan] * 5, x)
    assert not any(assert_rewrites(shorten_recurrences, layer, SEQUENCE, inputs=[x, hidden, -np.abs(x)]).fell_back)


@pytest.mark.parametrize("layer", [Layer(lstm, 2), Layer(lstm, 2, masked=True), Layer(gru), Layer(gru, masked=True)])
def test_empty_and_extreme_inputs(layer):
    (x,) = sequences((3, 2))
    extreme = [np.where(x > 1, value, x) for value in (np.nan, np.inf, 3e38, 1e9)]
    assert_rewrites(shorten_recurrences, layer, SEQUENCE, inputs=[*sequences((0, 2), (3, 0), (0, 0)), *extreme])


@pytest.mark.parametrize(
    "layer",
    [
        Layer(item_shape=(2, UNITS)),
        Layer(listed=lambda g, x: g.TensorListFromTensor(x, [2, 6])),
        Layer(limit=lambda g, x: g.const(3, "int32")),
        Layer(limit=lambda g, x: size(g, x, 0) - 2, room=lambda g, x: size(g, x, 0), masked=True),
        Layer(room=lambda g, x: g.const(3, "int32")),
    ],
)
def test_what_the_lists_refuse_is_still_refused(layer):
    inputs = sequences((3, 2), (3, 1), (1, 2), (2, 2), (5, 2))
    outcome = assert_rewrites(shorten_recurrences, layer, SEQUENCE, inputs=inputs)
    assert any(outcome.fell_back) and not outcome.fell_back[0]


def test_one_masked_row_is_broadcast_over_states_of_several():
    layer = Layer(masked=True, output=carried, start=lambda g, zeros: g.w(3, UNITS))
    outcome = assert_rewrites(shorten_recurrences, layer, SEQUENCE, inputs=sequences((5, 3), (5, 1)))
    assert outcome.fell_back == [False, True]


@pytest.mark.anyio
@pytest.mark.parametrize("layer", [Layer(lstm, 2, only_last=True), Layer(gru, only_last=True)])
async def test_a_long_sequence_stops(layer, outcomes):
    g = Builder()
    x = g.graph.placeholder("float32", (None, None, 1))
    ends = {"inputs": {"x": x}, "outputs": {"y": layer(g, x)[0]}}
    async with await aiotf.Model.from_graph(g.graph, **ends, optimize=True) as model:
        assert "TensorListPushBack" in ops_run_by(model)
        await cancel_in_tensorflow(model.predict, np.zeros((2_000_000, 1, 1), np.float32))
    assert failed_a_check(outcomes[-1])


@pytest.mark.anyio
async def test_layers_that_need_no_loop_stop_between_them(outcomes, monkeypatch):
    monkeypatch.setattr(stepping, "_TURN_COST", 10**6 * stepping._LEAST_STEP_COST)
    g = Builder()
    x = y = g.graph.placeholder("float32", (None, None, UNITS))
    for _ in range(12):
        y = Layer(lstm, 2)(g, y)[0]
    async with await aiotf.Model.from_graph(g.graph, inputs={"x": x}, outputs={"y": y}, optimize=True) as model:
        await cancel_in_tensorflow(model.predict, np.zeros((100_000, 1, UNITS), np.float32))
    assert failed_a_check(outcomes[-1])


def changed_by(change):
    return lambda g, x, h: [change(g, simple(g, x, h)[0])]


def as_float(g, count):
    return g.Reshape(g.Cast(count, DstT="float32"), [1])


def asserts(g, x, h):
    g.assertion(x)
    return simple(g, x, h)


GUARDS = {
    "may have an effect": Layer(asserts),
    "its condition is not on a count of the steps": Layer(goes_on=lambda g, t, limit: t <= limit),
    "not on a count": Layer(first_count=1),
    "its limit changes": Layer(goes_on=lambda g, t, limit: t < limit - t),
    "a list that is not made from one tensor": Layer(listed=lambda g, x: g.TensorListScatterV2(x, [1, 0], -1, -1)),
    "a state does not have two axes": Layer(lambda g, x, h: [h + g.dense(x, UNITS)], start=lambda g, zeros: g.w(UNITS)),
    "neither a state nor a list of results": Layer(fetches=lambda g, count, found, stacked, states: [stacked, count]),
    "nor a list of results": Layer(reserve=lambda g, shape, room: g.TensorListFromTensor(g.w(9, 1, UNITS), shape)),
    "is neither a state nor a list": Layer(written_to=lambda g, found: g.TensorListSetItem(found, 0, g.w(1, UNITS))),
    "a list of results is not only stacked": Layer(fetches=lambda g, count, found, *_: g.TensorListLength(found)),
    "it writes its results out of order": Layer(place=lambda g, t: t // 2),
    "a result is the same at every step": Layer(unmasked_output=lambda g, t, states: g.w(1, UNITS)),
    "its Mean may mix rows": Layer(changed_by(lambda g, h: h - g.Mean(h, 0, keep_dims=True)), masked=True),
    "its MatMul may mix rows": Layer(changed_by(lambda g, h: g.MatMul(g.MatMul(h, h, transpose_b=True), h))),
    "its ConcatV2 may mix rows": Layer(changed_by(lambda g, h: g.Split(0, g.ConcatV2([h, h], 0), num_split=2)[1])),
    "its StridedSlice may mix rows": Layer(changed_by(lambda g, h: columns(g, h, 0, UNITS, (-1, 1))), masked=True),
    "an operand may add an axis": Layer(changed_by(lambda g, h: h + g.unknown(g.w(UNITS)))),
    "its arithmetic uses a counter": Layer(unmasked_output=lambda g, t, states: states[0] * as_float(g, t)),
    "it has no sequence of float32": Layer(lambda g, x, h: [g.Tanh(h)], masked=True),
    "a result ignores the mask": Layer(masked=True, output=lambda g, mask, new, *_: new),
    "chosen by something else": Layer(masked=True, state=lambda g, mask, *both: g.SelectV2(g.LogicalNot(mask), *both)),
    "a masked step changes a state": Layer(masked=True, state=lambda g, mask, new, old: g.SelectV2(mask, new, 0.0)),
    "neither a constant nor what the last one gave": Layer(
        masked=True, output=lambda g, mask, new, *_: g.SelectV2(mask, new, -new)
    ),
    "one element for a row": Layer(masked=True, mask=lambda g, x: g.Slice(x, [0, 0, 0], [-1, -1, UNITS]) > 0.0),
    "the shape of a list's items": Layer(listed=lambda g, x: g.TensorListFromTensor(x, g.Shape(g.Sum(x, 0)))),
}


def assert_left_alone(passes, layer, reason, shape=SEQUENCE):
    outcome = assert_declines(passes, layer, shape, reason=reason, left="Shape", runs=False)
    assert "TensorListConcatV2" not in outcome.after


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_left_alone(shorten_recurrences, GUARDS[reason], reason)


def loop_of(draft):
    return next(node for node in draft.nodes() if node.op.endswith("While"))


def wait_for_a_node(draft):
    loop = loop_of(draft)
    draft.connect(loop, loop.inputs, [draft.add_node("NoOp")])


def use_an_unchanged_value(draft):
    draft.connect(draft.caller, [*draft.fetches, loop_of(draft).outputs[-1]], ())


def have_a_gpu(draft):
    draft.only_cpus = False


def make_a_template(draft):
    draft.functions[loop_of(draft).attr("body")].signature.attr.add(name="T", type="type")


EDITS = {
    "it waits for another node": wait_for_a_node,
    "a value that it only passes on is used": use_an_unchanged_value,
    "a GPU": have_a_gpu,
    "template": make_a_template,
}


@pytest.mark.parametrize("reason", EDITS)
def test_guards_on_the_loop(reason):
    assert_left_alone([EDITS[reason], shorten_recurrences], Layer(), reason)


def test_a_sequence_of_vectors_is_left_alone():
    layer = Layer(lambda g, x, h: [h + x], listed=lambda g, x: g.TensorListFromTensor(x, -1))
    assert_left_alone(shorten_recurrences, layer, "three axes", (None, UNITS))
