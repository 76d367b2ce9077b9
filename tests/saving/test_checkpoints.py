"""`Session.save` and `Session.restore`."""

import contextlib
import os
import pickle
import shutil
import time

import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._session import write_gate
from tests.saving.conftest import counting_graph
from tests.support import calls, until, until_stoppable

pytestmark = pytest.mark.anyio

STEP = {"x:0": [1, 1], "word:0": ["a"]}


def variables(**values):
    graph = aiotf.Graph()
    for name, value in values.items():
        graph.variable(value, name=name)
    graph.initializer(name="start")
    return aiotf.Session(graph)


@pytest.mark.everywhere
async def test_training_resumes_in_a_built_and_in_an_imported_graph(tmp_path):
    graph, prefix = counting_graph(), tmp_path / "runs" / "model.ckpt-2"
    async with aiotf.Session(graph) as session:
        await session.run("start")
        for _ in range(2):
            await session.run("y:0", STEP)
            await session.save(prefix)
    assert sorted(os.listdir(prefix.parent)) == ["model.ckpt-2.data-00000-of-00001", "model.ckpt-2.index"]
    assert b"aiotf_" not in graph.to_graph_def()
    for other, name in (graph, prefix), (aiotf.Graph.from_graph_def(graph.to_graph_def()), f"{prefix}.index"):
        async with aiotf.Session(other) as session:
            await session.restore(name)
            np.testing.assert_equal(await session.run(["y:0", "counts:0"], STEP), [[4, 5], [3]])


@pytest.mark.parametrize("kind", ["reference", "resource"])
async def test_a_tf1_graph_takes_its_own_checkpoint_and_ours(trained, tmp_path, kind):
    x, answers = pickle.loads((trained / "answers.pickle").read_bytes())
    graph = aiotf.Graph.from_graph_def(trained / kind / "graph.pb")
    for read, write in (trained / kind / "model.ckpt-3", tmp_path / "a"), (tmp_path / "a", tmp_path / "b"):
        async with aiotf.Session(graph) as session:
            await session.restore(read)
            np.testing.assert_allclose(await session.run("y:0", {"x:0": x, "keep_prob:0": 1}), answers[kind], 1e-5)
            await session.save(write)


async def test_every_type_and_an_empty_variable_come_back(tmp_path):
    values = {
        "text": np.array([b"a\0", b""], object),
        "flag": True,
        "none": np.zeros((0, 3)),
        "z": 1j,
        "half": np.float16(3),
    }
    async with variables(**values) as session, variables(**values) as other:
        await session.run("start")
        await session.save(tmp_path / "all")
        await other.restore(tmp_path / "all")
        np.testing.assert_equal(await other.run({name: f"{name}:0" for name in values}), values)


async def test_a_variable_that_only_a_function_names_is_saved(tmp_path):
    inner, graph = aiotf.Graph(), aiotf.Graph()
    handle, x = inner.op("VarHandleOp", dtype="int32", shape=[], shared_name="kept"), inner.placeholder("int32", [])
    write = graph.op(inner.to_function("write", [x], [inner.op("AssignVariableOp", handle, x)]), graph.constant(5))
    read = graph.op(inner.to_function("read", [], [inner.op("ReadVariableOp", handle, dtype="int32")]))
    async with aiotf.Session(graph) as session, aiotf.Session(graph) as other:
        await session.run(write)
        await session.save(tmp_path / "inner")
        await other.restore(tmp_path / "inner")
        assert await other.run(read) == 5


@pytest.mark.parametrize(
    ("stored", "error", "cause"),
    [
        ({"a": 5.0, "bais": [5.0]}, errors.NotFoundError, "lacks the variable 'bias'. Did you mean 'bais'"),
        ({"a": 5.0, "bias": [5.0, 5.0]}, errors.InvalidArgumentError, r"'bias' is float32 \[1\].* has float32 \[2\]"),
        ({"a": 5.0, "bias": [5]}, errors.InvalidArgumentError, r"'bias' is float32 \[1\].* has int32 \[1\]"),
        ({"a": 5.0, "bias": [5.0]}, errors.DataLossError, "damaged"),
    ],
)
async def test_a_restore_that_does_not_fit_changes_nothing(tmp_path, stored, error, cause):
    async with variables(**stored) as other, variables(a=1.0, bias=[2.0]) as session:
        await other.run("start")
        await other.save(tmp_path / "other")
        if error is errors.DataLossError:
            data = tmp_path / "other.data-00000-of-00001"
            data.write_bytes(data.read_bytes()[:-1] + b"?")
        await session.run("start")
        with pytest.raises(error, match=f"Nothing was restored.*{cause}"):
            await session.restore(tmp_path / "other")
        assert await session.run(["a:0", "bias:0"]) == [1, 2]


async def test_mistakes_are_named(tmp_path):
    async with variables(weights=1.0) as session, variables() as empty:
        with pytest.raises(errors.FailedPreconditionError, match="variable 'weights' has no value"):
            await session.save(tmp_path / "early")
        with pytest.raises(errors.FailedPreconditionError, match="no variable"):
            await empty.save(tmp_path / "empty")
        assert not os.listdir(tmp_path)
        await session.run("start")
        with pytest.raises(errors.InvalidArgumentError, match="is a folder"):
            await session.save(tmp_path)
        await session.save(tmp_path / "step-1")
        for path in tmp_path, tmp_path / "step-2":
            with pytest.raises(errors.NotFoundError, match=r"no checkpoint at.*are 'step-1'"):
                await session.restore(path)
        for junk in b"", b"junk" * 100:
            (tmp_path / "step-1.index").write_bytes(junk)
            with pytest.raises(errors.DataLossError):
                await session.restore(tmp_path / "step-1")


@pytest.mark.posix
async def test_a_name_that_looks_like_a_pattern_is_explained(tmp_path):
    async with variables(a=1.0) as session, variables(a=2.0) as other:
        await session.run("start")
        await session.save(tmp_path / "run[1]" / "lr=*")
        with pytest.raises(errors.NotFoundError, match=r"for a pattern\. Rename it"):
            await other.restore(tmp_path / "run[1]" / "lr=*")
        await other.restore((tmp_path / "run[1]").rename(tmp_path / "run") / "lr=*")
        assert await other.run("a:0") == 1


async def test_a_save_waits_for_a_step_but_lets_through_what_that_step_waits_for(tmp_path):
    graph = aiotf.Graph()
    taken, given = graph.variable(0, name="taken"), graph.variable(0, name="given")
    queue = graph.op("FIFOQueueV2", component_types=["int32"])
    take = taken.assign_add(graph.op("QueueDequeueV2", queue, component_types=["int32"]))
    give = graph.op("QueueEnqueueV2", queue, [graph.constant(3)], control_inputs=[given.assign_add(3)])
    async with aiotf.Session(graph) as session, aiotf.Session(graph) as other, calls() as start:
        await session.run(graph.initializer())
        await start(session.run, take)
        await until_stoppable()
        with pytest.raises(errors.DeadlineExceededError):
            await session.save(tmp_path / "never", timeout=0.05)
        await until(lambda: not os.listdir(tmp_path))
        save = await start(session.save, tmp_path / "later")
        await until(lambda: session._runtime.write_gate._saves)
        assert await session.run(taken, timeout=60) == 0
        await session.run(give, timeout=60)
        assert await save.outcome() is None
        await other.restore(tmp_path / "later")
        assert await other.run([taken, given]) == [3, 3]


async def test_a_checkpoint_does_not_carry_the_paths_of_assets_to_another_copy(trained, tmp_path):
    first = shutil.copytree(trained / "learner", tmp_path / "first")
    async with await aiotf.Model.load(first) as model:
        await model.predict(3, signature="step")
        await model.session.save(tmp_path / "state")
    shutil.rmtree(first)
    async with await aiotf.Model.load(trained / "learner") as model:
        await model.session.restore(tmp_path / "state")
        outputs = await model.predict(["a"])
    assert (outputs["first"], outputs["file"]) == (3, "a\nb\n".replace("\n", os.linesep).encode())


async def test_a_save_lets_through_the_write_that_a_loop_waits_for(tmp_path):
    graph = aiotf.Graph()
    steps, goes_on = graph.variable(0, name="steps"), graph.variable(True, name="goes_on")
    loop = graph.while_loop(lambda count: goes_on.read(), lambda count: count + 1, [graph.constant(0, "int64")])
    train = steps.assign_add(graph.op("Size", loop[0]))
    async with aiotf.Session(graph) as session, calls() as start:
        await session.run(graph.initializer())
        await start(session.run, train)
        await until_stoppable()
        save = await start(session.save, tmp_path / "last")
        await until(lambda: session._runtime.write_gate._saves)
        await session.run(goes_on.assign(False), timeout=60)
        assert await save.outcome() is None


async def test_a_save_that_has_waited_long_does_not_hold_a_step_as_long(tmp_path, monkeypatch):
    graph = aiotf.Graph()
    count, queue = graph.variable(0), graph.op("FIFOQueueV2", component_types=["int32"])
    take = count.assign_add(graph.op("QueueDequeueV2", queue, component_types=["int32"]))
    give = graph.op("QueueEnqueueV2", queue, [graph.constant(3)], control_inputs=[count.assign_add(1)])
    async with aiotf.Session(graph) as session, calls() as start:
        await session.run(graph.initializer())
        await start(session.run, take)
        await until_stoppable()
        save = await start(session.save, tmp_path / "last")
        await until(lambda: session._runtime.write_gate._saves)
        monkeypatch.setattr(write_gate, "monotonic", lambda: time.monotonic() + 3600)
        await session.run(give, timeout=60)
        assert await save.outcome() is None


async def test_no_run_sees_half_a_restore(tmp_path):
    graph = aiotf.Graph()
    first, second = graph.variable(1, name="first"), graph.variable(1, name="second")
    rounds = graph.placeholder("int32", [])
    before = first.read()
    loop = graph.while_loop(lambda count: count < rounds, lambda count: count + 1, [0 * before])
    both = [before, second.read(control_inputs=[loop[0].op])]
    never = graph.op("QueueDequeueV2", graph.op("FIFOQueueV2", component_types=["int32"]), component_types=["int32"])
    seen = set()

    async def read():
        while True:
            seen.add(tuple(map(int, await session.run(both, {rounds: 2000}))))

    async with aiotf.Session(graph) as session, calls() as start:
        for value in 1, 2:
            await session.run([first.assign(value), second.assign(value)])
            await session.save(tmp_path / str(value))
        await start(session.run, never)  # a blocked run must not hold a restore up
        await start(read)
        await start(read)
        for value in 1, 2, 1, 2, 1, 2:
            await session.restore(tmp_path / str(value), timeout=60)
            seen.discard((value, value))
            await until(lambda: (value, value) in seen)  # noqa: B023
    assert seen <= {(1, 1), (2, 2)}


@pytest.mark.parametrize("renames", range(4))
async def test_a_crash_in_replacing_a_checkpoint_leaves_the_old_one_or_the_new(tmp_path, monkeypatch, renames):
    replace, allowed = os.replace, iter(range(renames))

    def crash(source, target):
        if next(allowed, None) is None:
            raise OSError("The power is gone.")
        replace(source, target)

    async with variables(a=1.0) as old, variables(a=2.0) as new:
        await old.run("start"), await new.run("start")
        await old.save(tmp_path / "last")
        with monkeypatch.context() as patch, contextlib.suppress(errors.FailedPreconditionError):
            patch.setattr(os, "replace", crash)
            await new.save(tmp_path / "last")
        await old.restore(tmp_path / "last")
        assert await old.run("a:0") == (1 if renames < 2 else 2)
        await new.save(tmp_path / "last")
    assert sorted(os.listdir(tmp_path)) == ["last.data-00000-of-00001", "last.index"]


@pytest.mark.parametrize("stored", [([2], [3]), ([3], [2]), ([], [])], ids=["values", "keys", "scalars"])
async def test_a_dense_table_that_does_not_fit_changes_nothing(tmp_path, stored):
    def open_with_table(value, key_shape, value_shape):
        graph = aiotf.Graph()
        graph.variable(value, name="a"), graph.initializer(name="start")
        markers = [graph.constant(np.full(key_shape, marker, np.int64)) for marker in (-1, -2)]
        settings = {"value_dtype": "float32", "value_shape": value_shape, "initial_num_buckets": 8}
        graph.op("MutableDenseHashTableV2", *markers, **settings, name="rows")
        return aiotf.Session(graph)

    async with open_with_table(5.0, *stored) as other, open_with_table(1.0, [2], [2]) as session:
        await other.run("start"), await session.run("start")
        await other.save(tmp_path / "other")
        await other.restore(tmp_path / "other")
        with pytest.raises(errors.InvalidArgumentError, match=r"Nothing was restored\. The table 'rows'"):
            await session.restore(tmp_path / "other")
        assert await session.run("a:0") == 1


async def test_an_optimized_model_answers_with_the_weights_that_were_restored(tmp_path, caplog):
    graph, rows = aiotf.Graph(), np.ones((2, 64), np.float32)
    x = y = graph.placeholder("float32", [None, 64])
    weights = graph.variable(np.eye(64, dtype=np.float32), name="weights")
    for _ in range(4):
        y = graph.op("Relu", graph.op("MatMul", y, weights.read()) * 2.0 + 0.5)
    names = {"inputs": {"x": x}, "outputs": {"y": y}, "init": graph.initializer()}
    async with variables(weights=np.zeros((64, 64), np.float32)) as other:
        await other.run("start")
        await other.save(tmp_path / "zeros")
    async with await aiotf.Model.from_graph(graph, **names, optimize=True, warmup=rows) as model:
        await model.session.restore(tmp_path / "zeros")
        np.testing.assert_equal((await model.predict(rows))["y"], 0.5)
    assert "runs unoptimized" in caplog.text
