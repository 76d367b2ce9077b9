"""`Model.profile`."""

import itertools
import json

import numpy as np
import pytest

import aiotf
from aiotf._model.profile import _Span
from aiotf._optimize.onednn import onednn_kernels_pay
from aiotf.errors import ClosedError, DeadlineExceededError, InvalidArgumentError
from tests.support import FOR_EVER, ROOT, SHARED_MODELS, calls, needs_shared_models, occupied, until

pytestmark = pytest.mark.anyio

DIGITS = ROOT / "examples" / "digits_model"


@pytest.fixture
async def toolbox(exports, one_worker):
    async with await aiotf.Model.load(exports / "toolbox", executor=one_worker) as model:
        yield model


def saved_spans(profile, folder):
    profile.save(folder / "trace.json")
    return [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]


def assert_only_the_models_own(profile):
    assert profile.ops
    assert [op for op in profile.ops if "aiotf" in op.name or op.name.startswith("_") or not op.type] == []


async def test_a_profile_lists_the_ops_slowest_first_and_is_no_call():
    async with await aiotf.Model.load(DIGITS, batching=aiotf.Batching()) as model:
        profile = await model.profile(np.zeros((1000, 64), np.float32))
        assert (model.stats().succeeded, model.stats().run_time.count) == (0, 0)
    assert_only_the_models_own(profile)
    seconds = [op.seconds for op in profile.ops]
    assert seconds == sorted(seconds, reverse=True) and 1e-6 < seconds[0] < 60
    assert any("Softmax" in op.type for op in profile.ops)
    summary, by_type, by_op = (part.splitlines() for part in str(profile).split("\n\n"))
    assert summary == [f"{len(seconds)} ops, {sum(seconds) * 1e3:,.3f} ms"]
    assert profile.ops[0].type in by_op[1] and by_op[1].endswith(profile.ops[0].name[-60:])
    for table in by_type, by_op:
        assert len(table) <= 12
        assert sum(float(row.split()[1].rstrip("%")) for row in table[1:]) == pytest.approx(100, abs=1)


async def test_a_loop_is_summed_in_the_ops_and_spelt_out_in_the_trace(toolbox, tmp_path):
    profile = await toolbox.profile([50], signature="loop")
    assert_only_the_models_own(profile)
    assert not [op for op in profile.ops if "Queue" in op.type]
    spans = saved_spans(profile, tmp_path)
    op = next(op for op in profile.ops if op.type == "AddV2" and "while" in op.name)
    lengths = [span["dur"] for span in spans if span["args"]["name"] == op.name]
    assert len(lengths) >= 50 and sum(lengths) / 1e6 == pytest.approx(op.seconds)
    assert {span["args"]["name"] for span in spans} == {op.name for op in profile.ops}


async def test_ops_that_overlap_get_lanes_of_their_own(tmp_path):
    """Perfetto drops a span that overlaps another in its lane."""
    times = [(0, 5000), (1000, 6000), (5000, 1000), (5500, 100), (9000, 1000)]
    profile = aiotf.Profile([_Span(*time, f"op{time}", "Add", device) for time in times for device in "ab"])
    spans = sorted(saved_spans(profile, tmp_path), key=lambda span: (span["tid"], span["ts"]))
    assert (len(spans), len({span["tid"] for span in spans})) == (10, 6)
    for first, second in itertools.pairwise(spans):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]


async def test_a_profile_fails_and_stops_as_a_call_does(toolbox):
    with pytest.raises(InvalidArgumentError, match="no signature 'lop'"):
        await toolbox.profile([1], signature="lop")
    with pytest.raises(InvalidArgumentError, match="The input 'n' must be int64"):
        await toolbox.profile(["many"], signature="loop")
    with pytest.raises(DeadlineExceededError):
        await toolbox.profile([FOR_EVER], signature="loop", timeout=0.1)
    await toolbox.profile([1, 2], signature="count_and_look_up")  # on the only worker
    assert (await toolbox.predict(signature="seen"))["seen"] == 4, "it runs twice"
    await toolbox.aclose()
    with pytest.raises(ClosedError):
        await toolbox.profile([[1.0]])


async def test_a_reload_waits_for_a_profile(exports, one_worker):
    async with await aiotf.Model.load(exports / "adds_1", executor=one_worker) as model, calls() as start:
        async with occupied(one_worker):
            profiling = await start(model.profile, [1.0])
            reloading = await start(model.reload, exports / "adds_2")
            await until(lambda: model.path.name == "adds_2")
        assert "AddV2" in str(await profiling.outcome())
        assert await reloading.outcome() is None


@needs_shared_models
async def test_an_old_text_model_with_a_loop():
    async with await aiotf.Model.load(SHARED_MODELS / "guesslang") as model:
        profile = await model.profile(["def main(): pass", "SELECT 1;"])
    assert_only_the_models_own(profile)
    assert "StringNGrams" in {op.type for op in profile.ops}


async def test_an_optimized_model_shows_its_own_ops_under_the_users_names():
    profiles = []
    for optimize in False, True:
        async with await aiotf.Model.load(DIGITS, optimize=optimize) as model:
            profiles.append(await model.profile(np.ones((2, 64), np.float32)))
    optimized = profiles[1]
    assert_only_the_models_own(optimized)
    # Before oneDNN's kernels, an optimized run checks that the input is finite.
    assert ["L2Loss" in {op.type for op in profile.ops} for profile in profiles] == [False, onednn_kernels_pay()]
    assert any("MatMul" in op.type and "dense" in op.name for op in optimized.ops)
