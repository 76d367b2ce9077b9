"""What a sequence keeps, feeds and refuses."""

import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._session import step
from tests.support.gpt2 import greedy_tokens
from tests.support.sequences import PLACE_BYTES, STATE, ByHand, assert_same, resident_tensors, together

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.everywhere
async def test_state_passes_between_signatures_and_on_to_another_sequence(load):
    steps = [
        ({"x": [3]}, "add"),
        ({"chunk": [[1, 2, 3] * 4]}, "begin"),
        ({"x": [4]}, "masked"),
        ({"chunk": [[5, 6]]}, "encode"),
        ({"x": [7]}, "decode"),
        ({"x": [8]}, "add"),
    ]
    async with await load() as model, model.sequence(state=STATE) as first, model.sequence(STATE) as second:
        by_hand = ByHand(model)
        assert await first.state() == {}
        for inputs, name in steps:
            assert_same(await first.predict(inputs, signature=name), await by_hand.predict(inputs, name))
        state = await first.state()
        assert_same(state, by_hand.kept)
        # "add" takes only a part of the state. The rest is kept for later, as a copy.
        assert_same(
            await second.predict({**state, "x": [1]}, signature="add"), await by_hand.predict({"x": [1]}, "add")
        )
        before = await first.state()
        for value in state.values():
            value[...] = -1
        assert_same(await second.predict([2], signature="decode"), await by_hand.predict({"x": [2]}, "decode"))
        assert_same(await first.state(), before)
        assert (await first.predict({"x": [0], "total": [[8, 8]]}, signature="add"))["y"] == 4


async def test_large_state_is_not_copied_and_only_the_latest_is_kept(load, monkeypatch):
    async with await load() as model, model.sequence(STATE) as sequence:
        await sequence.predict([[1] * 20], signature="begin")
        copied, new_tensor, read_tensor = [], step.new_tensor, step.read_tensor
        monkeypatch.setattr(step, "new_tensor", lambda a, *rest: copied.append(a.nbytes) or new_tensor(a, *rest))
        monkeypatch.setattr(step, "read_tensor", lambda *args: copied.append((a := read_tensor(*args)).nbytes) or a)
        for _ in range(10):
            await sequence.predict([1], signature="masked")
        assert 0 < max(copied) < PLACE_BYTES
        assert list(resident_tensors().values()) == [30 * PLACE_BYTES]
        await sequence.aclose()
        assert not resident_tensors()


async def test_text_can_be_state(load):
    async with await load("odd", batching=aiotf.Batching()) as model:
        state = {"said": "next_said"}
        async with model.sequence(state) as one, model.sequence(state) as other:
            for _ in range(2):
                await together(model, [(one, ["a\0"], "say"), (other, ["é" * 20_000], "say")])
            assert (await one.state())["said"].tolist() == [b"a\0a\0"]
            assert (await other.predict([""], signature="say"))["length"] == 80_000


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"histroy": "next_history"}, "input 'histroy', which no signature has. Did you mean 'history'"),
        ({"history": "next_hist"}, "output 'next_hist', which no signature has. Did you mean 'next_history'"),
        ({"next_total": "total"}, "maps inputs to outputs"),
        ({"total": "next_history"}, r"'next_history' of '\w+' \(float32, \[any, any, 1024\]\) cannot feed the input"),
        ({"turns": "y"}, r"\(float32, \[any\]\) cannot feed the input 'turns' of 'looping' \(int64"),
        (["total"], "state must map"),
        ({"total": 0}, "state must map"),
    ],
)
def test_names_that_cannot_work_are_refused_at_once(plain, state, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        plain.sequence(state)
    assert plain.stats().sequences == 0


async def test_bad_inputs_are_refused_as_by_predict(plain):
    async with plain.sequence(STATE) as sequence:
        for inputs, name, cause in [
            ({"z": [1]}, "add", "Unknown input 'z'"),
            (None, "add", "Missing input 'x'"),
            ([1], "looping", "Give the inputs by name"),
            ([1], "ad", "Did you mean 'add'"),
            ({"x": [1], "total": [1]}, "add", "'total' has shape"),
            ({"x": [1], "total": [[1, 2]], "memory": [1]}, "add", "'memory' has shape"),
        ]:
            with pytest.raises(errors.InvalidArgumentError, match=cause):
                await sequence.predict(inputs, signature=name)
        assert await sequence.state() == {}
    with pytest.raises(TypeError, match=r"model\.sequence"):
        aiotf.Sequence()


async def test_first_state_has_one_row_and_no_length():
    graph = aiotf.Graph()
    shapes = {"a": [None, 3, None], "b": [1, None], "c": [], "d": None}
    inputs = {name: graph.placeholder("int32", shape) for name, shape in shapes.items()}
    # Each output is the very tensor that is fed, which TensorFlow does not fetch.
    model = await aiotf.Model.from_graph(graph, inputs=inputs, outputs=inputs)
    async with model, model.sequence({name: name for name in shapes}) as sequence:
        with pytest.raises(errors.InvalidArgumentError, match="'d' has any shape"):
            await sequence.predict()
        assert await sequence.predict({"d": [1, 2]}) == {}
        found = {name: value.shape for name, value in (await sequence.state()).items()}
    assert found == {"a": (1, 3, 0), "b": (1, 0), "c": (), "d": (2,)}


async def test_no_op_can_write_to_the_state_of_a_step_that_fails():
    graph = aiotf.Graph()
    h, x = graph.placeholder("float32", [1, 10_000]), graph.placeholder("float32", [])
    written = graph.op("InplaceAdd", h, [0], np.ones((1, 10_000), np.float32))
    outputs = {"next": graph.op("CheckNumerics", written * x, message="x")}
    model = await aiotf.Model.from_graph(graph, inputs={"h": h, "x": x}, outputs=outputs)
    async with model, model.sequence({"h": "next"}) as sequence:
        await sequence.predict(1)
        with pytest.raises(errors.InvalidArgumentError):
            await sequence.predict(np.nan)
        assert (await sequence.state())["h"].max() == 1


@pytest.mark.parametrize("old_style", [False, True])
async def test_state_that_was_read_from_a_variable_does_not_follow_it(old_style):
    graph, ones = aiotf.Graph(), np.ones((1, 10_000), np.float32)
    if old_style:
        variable = graph.op("VariableV2", shape=ones.shape, dtype="float32")
        first, add, read = graph.op("Assign", variable, ones), graph.op("AssignAdd", variable, ones), variable
    else:
        variable = graph.variable(ones)
        first, add, read = variable.initializer, variable.assign_add(ones), variable.read()
    names = {"inputs": {"h": graph.placeholder("float32", ones.shape)}, "outputs": {"next": graph.op("Identity", read)}}
    model = await aiotf.Model.from_graph(graph, **names, init=[first])
    async with model, model.sequence({"h": "next"}) as sequence:
        await sequence.predict()
        await model.session.run(add)
        assert (await sequence.state())["h"].max() == 1


@pytest.mark.parametrize("optimize", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_the_examples_decoder_gives_the_greedy_tokens_of_another_implementation(folder, optimize):
    cache = ["mask", "keys_0", "values_0", "keys_1", "values_1"]
    batching = aiotf.Batching(pad_values=dict.fromkeys(cache, 0))
    prompts = [[5], list(b"Once upon a time"), list(range(50))]
    async with await aiotf.Model.load(folder / "decoder", batching=batching, optimize=optimize) as model:
        sequences = [model.sequence({name: f"next_{name}" for name in cache}) for _ in prompts]
        steps, found = [(sequence, [prompt], "prompt") for sequence, prompt in zip(sequences, prompts, strict=True)], []
        for _ in range(16):
            found.append([int(outputs["logits"].argmax()) for outputs in await together(model, steps)])
            steps = [(sequence, [[token]], "extend") for sequence, token in zip(sequences, found[-1], strict=True)]
        assert model.stats().batch_sizes[3] == 15
    with np.load(folder / "decoder_weights.npz") as stored:
        expected = [greedy_tokens(dict(stored), 2, prompt, 16) for prompt in prompts]
    assert np.transpose(found).tolist() == expected and len(np.unique(expected)) > 5
