"""`Model.save`, and the warning of a reload that discards writes."""

import os
import pickle
import shutil
import threading

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._saving import saved_model
from tests.saving.conftest import open_counter
from tests.support import SHARED_MODELS, calls, needs_shared_models, run_python, run_tensorflow, until

pytestmark = pytest.mark.anyio

STEP = {"x": np.float32([1, 1]), "word": ["a", "b"]}
X = np.ones((1, 3), np.float32)
PAPER = {"inputs": {"x": "x", "word": "word"}, "outputs": {"y": "y", "id": "id", "mean": "mean_so_far"}}


async def open_and_train(kind, trained, awkward):
    """The model after some writes, and inputs whose answer shows them."""
    if kind == "built":
        model, inputs = await open_counter(), STEP
    elif kind == "tf2":
        model, inputs = await aiotf.Model.load(trained / "learner", optimize=True, warmup="auto"), {"word": ["b", "z"]}
        await model.predict(3, signature="step")
        await model.predict(["z"], signature="see")
    elif kind == "tf1":
        model, inputs = await aiotf.Model.load(trained / "tf1_learner"), {"x": np.float32(2)}
    elif kind in ("hub", "table"):
        model, inputs = await aiotf.Model.load(awkward / kind), {"x": ["b", "unknown"]}
    else:
        model = await aiotf.Model.from_graph(trained / kind / "model.ckpt-3", **PAPER, defaults={"keep_prob": 1})
        inputs = {"x": X, "word": ["b"], "keep_prob": np.float32(1)}
        await model.session.run("fit", {"x:0": X, "keep_prob:0": 1})
        await model.predict({**inputs, "x": 5 * X})
    await model.predict(inputs)
    return model, inputs


KINDS = ["built", "tf2", "tf1", "hub", "table", "reference", "resource", "no_saver"]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_saved_model_goes_on_where_it_was(trained, awkward, tmp_path, kind):
    model, inputs = await open_and_train(kind, trained, awkward)
    sizes = []
    for generation in "123":
        async with model:
            await model.save(tmp_path / generation)
            expected, signatures = await model.predict(inputs), model.signatures
        if generation != "1":
            shutil.rmtree(tmp_path / str(int(generation) - 1))
        model = await aiotf.Model.load(tmp_path)
        np.testing.assert_equal(await model.predict(inputs), expected)
        assert model.signatures == signatures or (kind, generation) == ("tf1", "1")  # which returns a reference
        graph = (tmp_path / generation / "saved_model.pb").read_bytes()
        assert b"aiotf_" not in graph
        sizes.append(len(list(model.session.graph)))
    await model.aclose()
    assert sizes[2] - sizes[1] <= 1
    assert os.listdir(tmp_path) == ["3"]


@pytest.mark.slow
async def test_tensorflow_opens_them(trained, awkward, tmp_path):
    requests, expected = {}, {}
    for kind in KINDS:
        model, requests[kind] = await open_and_train(kind, trained, awkward)
        async with model:
            await model.save(tmp_path / kind)
            expected[kind] = await model.predict(requests[kind])
    async with await open_counter() as model:
        await model.predict({**STEP, "word": ["a"]})
        await model.session.save(tmp_path / "checkpoint")
    requests["checkpoint"], expected["checkpoint"] = None, {"total": [2, 3], "seen-keys": [b"a"], "seen-values": [1]}
    (tmp_path / "requests.pickle").write_bytes(pickle.dumps(requests))
    answers = pickle.loads((run_tensorflow("read_back", tmp_path, cached=False) / "answers.pickle").read_bytes())
    for kind, outputs in expected.items():
        assert answers[kind].keys() == outputs.keys()
        for name, value in outputs.items():
            is_float = np.asarray(value).dtype.kind == "f"
            assert (
                np.allclose(answers[kind][name], value, 1e-5) if is_float else np.all(answers[kind][name] == value)
            ), kind


@needs_shared_models
async def test_other_projects_models_are_kept_whole(tmp_path):
    async with await aiotf.Model.load(SHARED_MODELS / "counter") as model:
        await model.predict(5, signature="incr_counter_by")
        await model.save(tmp_path / "counter")
        await model.reload(tmp_path / "counter")
        assert (await model.predict(signature="get_counter"))["output"] == 5
    for name in "half_plus_two_cpu", "half_plus_two_tf2":
        async with await aiotf.Model.load(SHARED_MODELS / name) as model:
            await model.save(tmp_path / name)
            assert os.listdir(tmp_path / name / "assets") == os.listdir(model.path / "assets")
            await model.reload(tmp_path / name)
            assert (await model.predict([2] if name.endswith("tf2") else [[2]]))["y"] == 3


async def test_a_model_with_no_state_keeps_its_defaults(tmp_path):
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None])
    async with await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": x + 1}, defaults={"x": [4]}) as model:
        await model.save(tmp_path / "new" / "folders")
    async with await aiotf.Model.load(tmp_path / "new" / "folders") as model:
        assert (model.tags, (await model.predict())["y"]) == ({"serve"}, 5)


async def test_it_is_never_half_a_step(trained, tmp_path):
    async def train():
        while True:
            await model.predict(np.random.default_rng().random(), signature="step")
            await anyio.sleep(0)

    async with await aiotf.Model.load(trained / "learner") as model, calls() as start:
        await start(train)
        for number in range(5):
            count = model.stats().succeeded
            await until(lambda count=count: model.stats().succeeded > count)
            await model.session.save(tmp_path / str(number))
        await model.save(tmp_path / "model")
    async with await aiotf.Model.load(tmp_path / "model") as model:
        for number in range(5):
            state = await model.predict([])
            assert state["first"] == state["second"] != 0
            await model.session.restore(tmp_path / str(number))


async def test_it_needs_nothing_of_the_original_folder_but_its_assets(trained, tmp_path):
    source = shutil.copytree(trained / "learner", tmp_path / "source")
    async with await aiotf.Model.load(source) as model:
        shutil.rmtree(source / "variables")
        (source / "saved_model.pb").unlink()
        await model.save(tmp_path / "whole")
        shutil.rmtree(source)
        with pytest.raises(errors.NotFoundError, match=r"asset .*words\.txt is gone.*session\.save"):
            await model.save(tmp_path / "no_assets")
    assert os.listdir(tmp_path) == ["whole"]


@pytest.mark.everywhere
async def test_nothing_is_saved_over(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    async with await open_counter() as model, calls() as start:
        for name in "empty", "file":
            with pytest.raises(errors.AlreadyExistsError, match=name):
                await model.save(tmp_path / name)
        with pytest.raises(errors.InvalidArgumentError, match="local path"):
            await model.save("s3://bucket/model")
        racing = [await start(model.save, tmp_path / "new") for _ in range(3)]
        outcomes = [type(await save.outcome()).__name__ for save in racing]
    assert sorted(outcomes) == ["AlreadyExistsError", "AlreadyExistsError", "NoneType"]
    assert sorted(os.listdir(tmp_path)) == ["empty", "file", "new"]
    with pytest.raises(errors.ClosedError):
        await model.save(tmp_path / "late")


async def test_a_cancelled_save_leaves_nothing(tmp_path, monkeypatch):
    written, release, finish = threading.Event(), threading.Event(), saved_model.prepare_to_move
    monkeypatch.setattr(saved_model, "prepare_to_move", lambda *args: (written.set(), release.wait(60), finish(*args)))
    async with await open_counter() as model, calls() as start:
        save = await start(model.save, tmp_path / "model")
        await until(written.is_set)
        save.cancel()
        assert await save.outcome() == "cancelled"
        release.set()
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.posix
def test_a_full_disk_or_a_kill_leaves_no_model(trained, tmp_path):
    source = """
        import asyncio, os, resource, signal, sys
        import aiotf
        from aiotf._saving import saved_model

        async def main(source, folder):
            model = await aiotf.Model.load(source)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            for save in model.save, model.session.save:
                try:
                    await save(folder + "/1")
                except aiotf.errors.ResourceExhaustedError:
                    print(os.listdir(folder), flush=True)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            saved_model.prepare_to_move = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
            await model.save(folder + "/1")

        asyncio.run(main(*sys.argv[1:]))
    """
    assert run_python(source, trained / "learner", tmp_path, exit_code=-9).stdout == "[]\n[]\n"
    (left,) = os.listdir(tmp_path)
    assert left.startswith(".aiotf-partial-")


async def test_a_reload_warns_only_if_it_discards_writes(tmp_path, caplog):
    async def warns():
        caplog.clear()
        await model.reload()
        return "discarded writes" in caplog.text

    async with await open_counter(warmup=STEP) as model:
        assert not await warns()
        await model.session.run("total:0")
        assert not await warns()
        await model.predict(STEP)
        assert await warns()
        await model.predict(STEP)
        await model.save(tmp_path / "1")
        assert not await warns()
        await model.save(tmp_path / "2")
        await model.session.run("start")
        with pytest.raises(errors.AlreadyExistsError):
            await model.save(tmp_path / "2")
        assert await warns()
