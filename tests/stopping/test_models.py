"""Chains and loops stop, and give the answers that they give without their checks."""

import pickle
from collections import Counter

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._core.job import unfinished_jobs
from aiotf._program.program import Program
from aiotf._session import native_session
from aiotf._session.step import Step
from aiotf._stopping import copies
from aiotf._values import protos
from tests.support import FOR_EVER, calls, run_python, run_tensorflow, until, until_in_tensorflow

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

# Such a session takes no new nodes, so it runs a model as it is.
AS_IT_IS = protos.ConfigProto(experimental={"optimize_for_static_graph": True})
SMALL = np.random.default_rng(0).normal(size=(2, 16, 16, 16)).astype(np.float32)
# Each takes seconds.
LARGE = {
    "cnn": (16, 256, 256, 16),
    "transformer": (16, 32, 32, 16),
    "nested": (16, 256, 256, 16),
    "weights_first": (16, 256, 256, 16),
    "fixed": (1200, 1200),
}


@pytest.fixture(scope="session")
def chains(tmp_path_factory):
    return run_tensorflow("chains", tmp_path_factory.mktemp("chains")) / "chains"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    return run_tensorflow("programs", tmp_path_factory.mktemp("programs"))


@pytest.fixture
def outcomes(monkeypatch):
    """How each TF_SessionRun has ended: "finished", or with its error."""
    seen, run = [], Step.run

    def watched(*args, **kwargs):
        try:
            results = run(*args, **kwargs)
        except errors.Error as error:
            seen.append(str(error))
            raise
        seen.append("finished")
        return results

    monkeypatch.setattr(Step, "run", watched)
    return seen


async def until_idle():
    await until(lambda: not unfinished_jobs())


async def cancel_in_tensorflow(function, *args, **kwargs):
    async with calls() as start:
        call = await start(function, *args, **kwargs)
        await until_in_tensorflow()
        await anyio.sleep(0.01)  # with luck, the run is past its first checks
        call.cancel()
        assert await call.outcome() == "cancelled"
    await until_idle()


def failed_a_check(outcome):
    return "-aiotf_check" in outcome


@on_asyncio
async def test_chains_of_every_kind_stop(chains, outcomes):
    async with await aiotf.Model.load(chains) as model:
        for name, shape in LARGE.items():
            for _ in range(2):  # the first is stopped while TensorFlow optimizes it
                await cancel_in_tensorflow(model.predict, np.zeros(shape, np.float32), signature=name)
                assert failed_a_check(outcomes[-1]), name


@on_asyncio
async def test_checks_change_no_bit_and_no_other_op(chains):
    async with (
        await aiotf.Model.load(chains) as checked,
        await aiotf.Model.load(chains, config=AS_IT_IS) as plain,
    ):
        for name in "cnn", "transformer", "nested", "padded_in_a_call", "weights_first", "constant_weights", "one_head":
            answers, ops = [], []
            for model in checked, plain:
                answers.append((await model.predict(SMALL, signature=name))["y"].tobytes())
                profile = await model.profile(SMALL, signature=name)
                ops.append(Counter(op.type for op in profile.ops if op.type not in ("Identity", "NoOp")))
                assert "aiotf" not in str([op.name for op in profile.ops])
            assert answers[0] == answers[1], name
            assert ops[0] == ops[1], name


@on_asyncio
async def test_every_heavy_op_but_the_first_two_follows_a_check(chains):
    async with await aiotf.Model.load(chains) as model:
        for name in "cnn", "nested", "padded_in_a_call", "weights_first", "constant_weights":
            signature = model.signatures[name]
            keep_graphs = b"\x28\x01"  # RunOptions.output_partition_graphs
            feed = {signature.inputs["x"].name: SMALL}
            _, metadata = await model.session.run_with_metadata(signature.outputs["y"].name, feed, options=keep_graphs)
            assert metadata.count(b"\x12\x0eMatrixBandPart") == 38, name  # as a NodeDef's op


@on_asyncio
@pytest.mark.parametrize("how", ["timeout", "close", "batch"])
async def test_a_chain_stops_however_it_is_given_up(chains, outcomes, how):
    large = np.zeros(LARGE["cnn"], np.float32)
    batching = aiotf.Batching(max_size=32, max_delay=60, assume_independent=True) if how == "batch" else None
    async with await aiotf.Model.load(chains, batching=batching) as model, calls() as start:
        if how == "timeout":
            timeout = 0.05
            while not any(map(failed_a_check, outcomes)):
                with pytest.raises(errors.DeadlineExceededError):
                    await model.predict(large, signature="cnn", timeout=timeout)
                await until_idle()
                timeout *= 1.5
            return
        await model.session.run(model.signatures["cnn"].outputs["y"].name, {"cnn_x:0": SMALL})
        waiting = [await start(model.predict, large, signature="cnn") for _ in range(2 if batching else 1)]
        await until_in_tensorflow()
        if how == "close":
            with anyio.move_on_after(0):
                await model.aclose()
            assert isinstance(await waiting[0].outcome(), errors.ClosedError)
        for call in waiting:
            call.cancel()
        await until_idle()
        assert outcomes[-1] != "finished"


def test_an_exit_stops_a_chain(chains):
    source = """
        import atexit
        ends = []
        atexit.register(lambda: print(ends))  # it runs after aiotf's own
        import asyncio, sys, threading, time
        import numpy as np, aiotf
        from aiotf._core import shutdown
        from aiotf._session.plan import RunPlan
        from tests.support import until, until_in_tensorflow

        shutdown._EXIT_GRACE_SECONDS = 60
        RunPlan._as_users_error = lambda plan, job, error: ends.append("-aiotf_check" in str(error)) or error

        async def main():
            model = await aiotf.Model.load(sys.argv[1])
            await model.predict(np.zeros((1, 1, 1, 16)), signature="cnn")
            call = model.predict(np.zeros((16, 256, 256, 16), np.float32), signature="cnn")
            threading.Thread(target=asyncio.run, args=[asyncio.wait_for(call, None)], daemon=True).start()
            await until_in_tensorflow()
            entered = time.process_time()
            await until(lambda: time.process_time() > entered + 0.1)  # or the close may refuse it before any check

        asyncio.run(main())
    """
    assert run_python(source, chains).stdout == "[True]\n"


@on_asyncio
async def test_a_stop_touches_no_other_run_of_the_same_chain(chains, outcomes):
    medium = np.tile(SMALL, (2, 8, 8, 1))
    async with await aiotf.Model.load(chains) as model, calls() as start:
        expected = await model.predict(medium, signature="cnn")
        stopped = await start(model.predict, np.zeros(LARGE["cnn"], np.float32), signature="cnn")
        await until_in_tensorflow()
        kept = await start(model.predict, medium, signature="cnn")
        await until(lambda: kept.done() or sum(job._on_stop is not None for job in unfinished_jobs()) == 2)
        stopped.cancel()
        np.testing.assert_equal(await kept.outcome(), expected)
        await until_idle()
        assert sum(map(failed_a_check, outcomes)) == 1


@on_asyncio
async def test_errors_and_views_of_the_graph_are_as_without_checks(chains):
    def views(graph):
        program = Program.parse(graph.to_graph_def())
        return program.nodes, program.versions, program.functions.keys(), [op.name for op in graph]

    seen = []
    for config in None, AS_IT_IS:
        async with await aiotf.Model.load(chains, config=config) as model:
            graph = model.session.graph
            before = views(graph)
            with pytest.raises(errors.InvalidArgumentError, match="wrong") as caught:
                await model.predict(SMALL, signature="fails")
            seen.append(str(caught.value))
            assert views(graph) == before
    assert seen[0] == seen[1]


@on_asyncio
async def test_a_loop_that_decodes_images_stops(chains, outcomes):
    jpeg = (chains.parent / "noise.jpg").read_bytes()
    async with await aiotf.Model.load(chains) as model:
        assert (await model.predict({"jpeg": jpeg, "count": 2}, signature="decode"))["y"].shape == (2, 1, 1, 16)
        await cancel_in_tensorflow(model.predict, {"jpeg": jpeg, "count": 10**6}, signature="decode")
        assert outcomes[-1] != "finished"


@on_asyncio
@pytest.mark.parametrize("cause", ["a GPU", "a large function"])
async def test_loops_that_no_flag_reaches_stop_although_they_outnumber_the_usual_threads(programs, monkeypatch, cause):
    if cause == "a GPU":
        monkeypatch.setattr(native_session, "_has_only_cpus", lambda session: False)
    else:
        monkeypatch.setattr(copies, "LARGEST_COPY_BYTES", 0)
    answers = pickle.loads((programs / "answers.pickle").read_bytes())
    config = protos.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    async with await aiotf.Model.load(programs / "programs", config=config) as model:
        for name in list(answers["programs"])[:4]:
            await model.predict({"x": answers["x"], "n": 1}, signature=name)
            async with calls() as start:
                for _ in range(3):
                    await start(model.predict, {"x": answers["x"], "n": FOR_EVER}, signature=name)
                await until(lambda: sum(job._on_stop is not None for job in unfinished_jobs()) == 3)
                await until_in_tensorflow()
            await until_idle()
        assert model.session.graph._store.names.is_taken("aiotf_internal/stop_queue/Const")


@on_asyncio
@pytest.mark.parametrize("kind", ["programs", "programs_v1"])
@pytest.mark.parametrize("means", ["flag", "queue"])
async def test_generated_programs_agree_with_tensorflow_and_stop(programs, monkeypatch, kind, means):
    if means == "queue":  # as on a GPU or another machine
        monkeypatch.setattr(native_session, "_has_only_cpus", lambda session: False)
    answers = pickle.loads((programs / "answers.pickle").read_bytes())
    async with await aiotf.Model.load(programs / kind) as model:

        async def count():
            return int((await model.predict({}, signature="calls"))["y"])

        for name, (expected, writes) in answers[kind].items():
            before = await count()
            found = (await model.predict({"x": answers["x"], "n": 3}, signature=name))["y"]
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name)
            assert await count() - before == writes, name
            await cancel_in_tensorflow(model.predict, {"x": answers["x"], "n": FOR_EVER}, signature=name)
        # A rewrite that had given up would have left the loops to a queue.
        assert model.session.graph._store.names.is_taken("aiotf_internal/stop_queue/Const") == (means == "queue")
