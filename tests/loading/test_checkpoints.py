"""`Model.from_graph` on a TF1 checkpoint, and its `defaults=`."""

import pickle
import shutil

import numpy as np
import pytest

import aiotf
from aiotf import errors
from tests.support import calls

pytestmark = pytest.mark.anyio

NAMES = {"inputs": {"x": "x:0", "keep_prob": "keep_prob:0"}, "outputs": {"y": "y:0"}, "defaults": {"keep_prob": 1.0}}


async def assert_answers(path, trained, kind, **settings):
    x, answers = pickle.loads((trained / "answers.pickle").read_bytes())
    async with await aiotf.Model.from_graph(path, **{**NAMES, **settings}) as model:
        np.testing.assert_allclose((await model.predict(x))["y"], answers[kind], rtol=1e-5)


@pytest.mark.parametrize("kind", ["reference", "resource", "cluster", "no_saver"])
async def test_it_answers_as_when_it_was_saved(trained, kind):
    await assert_answers(trained / kind / "model.ckpt-3.meta", trained, kind)


@pytest.mark.parametrize("ending", ["", ".index", ".data-00000-of-00001"])
async def test_its_prefix_and_any_of_its_files_name_it(trained, ending):
    await assert_answers(trained / "resource" / f"model.ckpt-3{ending}", trained, "resource", warmup="auto")


async def test_its_tables_and_local_variables_are_initialized(trained):
    names = {"inputs": {"word": "word:0", "x": "x:0"}, "outputs": {"id": "id:0", "mean": "mean_so_far:0"}}
    async with await aiotf.Model.from_graph(trained / "reference" / "model.ckpt-3", **names) as model:
        outputs = await model.predict({"word": ["b", "z"], "x": [[1, 2, 3]]})
    assert (outputs["id"].tolist(), outputs["mean"]) == ([2, -1], 2)


async def test_a_graph_that_was_written_once_finds_the_only_checkpoint(trained, tmp_path):
    folder = shutil.copytree(trained / "resource", tmp_path / "run")
    meta = (folder / "model.ckpt-3.meta").rename(folder / "model.meta")
    await assert_answers(meta, trained, "resource")
    shutil.copy(folder / "model.ckpt-3.index", folder / "model.ckpt-4.index")
    with pytest.raises(errors.NotFoundError, match=r"model\.index is not beside it.*'model\.ckpt-3', 'model\.ckpt-4'"):
        await aiotf.Model.from_graph(meta, **NAMES)


async def test_what_is_wrong_with_the_files_is_named(trained, tmp_path):
    folder = shutil.copytree(trained / "resource", tmp_path / "run")
    for path in folder, folder / "model.ckpt-3", folder / "model.ckpt-3.meta":
        (folder / "graph.pb").unlink(missing_ok=True)
        with pytest.raises(aiotf.Error, match=r"TF1 checkpoint.*from_graph.*'x:0', 'keep_prob:0'.*outputs:.*'id', 'y'"):
            await aiotf.Model.load(path)
    with pytest.raises(errors.InvalidArgumentError, match=r"one of its checkpoints: 'model\.ckpt-3\.meta'"):
        await aiotf.Model.from_graph(folder, **NAMES)
    with pytest.raises(errors.InvalidArgumentError, match=r"meta graph.*from_graph"):
        aiotf.Graph.from_graph_def(folder / "model.ckpt-3.meta")
    for ending in ".data-00000-of-00001", ".meta":
        file = folder / f"model.ckpt-3{ending}"
        file.write_bytes(file.read_bytes()[:30])
        with pytest.raises(errors.DataLossError, match="cut short"):
            await aiotf.Model.from_graph(folder / "model.ckpt-3", **NAMES)
    file.unlink()
    for opening in aiotf.Model.load(folder / "model.ckpt-3"), aiotf.Model.from_graph(folder / "model.ckpt-3", **NAMES):
        with pytest.raises(errors.InvalidArgumentError, match=r"checkpoint with no \.meta file"):
            await opening


async def test_defaults_make_inputs_optional():
    graph = aiotf.Graph()
    x, scale = graph.placeholder("float32", [None]), graph.placeholder("float32", [], name="scale")
    names = {"inputs": {"x": x}, "outputs": {"y": x * scale}}
    batching = aiotf.Batching()
    async with await aiotf.Model.from_graph(graph, **names, defaults={"scale": 2}, batching=batching) as model:
        assert model.signatures["serving_default"].inputs["scale"].default == 2
        async with calls() as start:
            started = [await start(model.predict, inputs) for inputs in ([1], {"x": [1], "scale": 5}, {"x": [3]})]
            assert [(await call.outcome())["y"].tolist() for call in started] == [[2], [5], [6]]
    for defaults, cause in [
        ({"scael": 2}, "'scael', which is neither an input nor in the graph"),
        ({"scale": [1, 2]}, "default of 'scale'.*shape"),
        ({"scale": "two"}, "default of 'scale'"),
        ([2], "defaults must map"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            await aiotf.Model.from_graph(graph, **names, defaults=defaults)
