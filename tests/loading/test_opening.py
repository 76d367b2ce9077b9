"""A model either opens ready to serve, or is refused at load."""

import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest

import aiotf
from aiotf import errors

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(("name", "tags"), [("table", None), ("transform_fn", None), ("hub", None), ("hub", "")])
async def test_tf1_models_answer_as_after_tensorflows_own_load(awkward, name, tags):
    words, expected = pickle.loads((awkward / "answers.pickle").read_bytes())[name]
    async with await aiotf.Model.load(awkward / name, tags=tags) as model:
        np.testing.assert_allclose((await model.predict(words))["y"], expected, rtol=1e-6)
        assert "train" not in model.tags
        x, y = (next(iter(model.signatures.values())).inputs["x"], next(iter(model.signatures.values())).outputs["y"])
    async with await aiotf.Session.from_saved_model(awkward / name, tags=tags) as session:
        np.testing.assert_allclose(await session.run(y.name, {x.name: words}), expected, rtol=1e-6)


async def test_an_initializer_that_fails_stops_only_the_signatures_that_need_it(awkward, caplog):
    async with await aiotf.Model.load(awkward / "lost_table") as model:
        assert (await model.predict(["a"]))["y"].tolist() == [107]
        with pytest.raises(errors.FailedPreconditionError, match="nothing has given a value: 'hash_table"):
            await model.predict(["a"], signature="lost")
    assert "no_such_file.txt" in caplog.text


@pytest.mark.parametrize("part", ["variables", "assets"])
async def test_a_hub_module_that_lacks_files_is_refused(awkward, tmp_path, part):
    folder = shutil.copytree(awkward / "hub", tmp_path / "hub", ignore=shutil.ignore_patterns(part))
    with pytest.raises(errors.FailedPreconditionError, match="copy its whole folder"):
        await aiotf.Model.load(folder)


async def test_a_damaged_collection_is_an_error_of_ours(awkward, tmp_path):
    file = shutil.copytree(awkward / "hub", tmp_path / "hub") / "saved_model.pb"
    # The name in a VariableDef claims more bytes than the message has.
    file.write_bytes(file.read_bytes().replace(b"\n\x0emodule/scale:0", b"\n\x7fmodule/scale:0"))
    with pytest.raises(errors.DataLossError, match=r"copy them again.*collection"):
        await aiotf.Model.load(file)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cudnn", "uses CudnnRNNV3, which has no kernel.*GPU"),
        ("cudnn_writes", "uses CudnnRNNV3, which has no kernel"),
        ("unfed", "'keep_prob:0'.*placeholder_with_default"),
    ],
)
async def test_what_can_never_run_is_refused(awkward, name, cause):
    with pytest.raises(errors.FailedPreconditionError, match=cause):
        await aiotf.Model.load(awkward / name)


async def test_an_op_that_only_xla_runs_is_not_refused(awkward):
    async with await aiotf.Model.load(awkward / "xla") as model:
        assert (await model.predict([2, 1]))["y"].tolist() == [1, 2]


async def test_a_model_with_no_signature_says_how_to_export_one(awkward):
    async with await aiotf.Model.load(awkward / "no_signature", warmup="auto") as model:
        with pytest.raises(errors.InvalidArgumentError, match="signatures=") as refusal:
            await model.predict([1])
    assert "session" not in str(refusal.value)


@pytest.mark.parametrize("name", ["cudnn", "cudnn_second", "unfed", "no_signature"])
@pytest.mark.parametrize("diagnose", [True, False])
async def test_a_reload_keeps_a_working_version_rather_than_one_that_cannot_serve(awkward, name, diagnose):
    async with await aiotf.Model.load(awkward / "plain", diagnose=diagnose) as model:
        if diagnose or name == "no_signature":
            with pytest.raises(errors.FailedPreconditionError, match=name):
                await model.reload(awkward / name)
            assert (await model.predict([0], signature="second"))["y"] == 2
        else:
            await model.reload(awkward / name)
            assert model.path.name == name


async def test_what_is_not_a_saved_model_gets_a_true_message(awkward, tmp_path):
    for name, source in [
        ("frozen/graph.pb", "cudnn.pb"),
        ("misnamed/saved_model.pb", "cudnn.pb"),
        ("renamed/model.pb", "plain/saved_model.pb"),
        ("versions/1/saved_model.pb", "plain/saved_model.pb"),
        ("versions/2/saved_model.pbtxt", "cudnn.pb"),
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(awkward / source, tmp_path / name)
    for path, cause in [
        ("hdfs://cluster/models/1", "^hdfs://cluster/models/1 is a URL, and only s3:// and gs://"),
        ("s3://", "names no bucket"),
        (tmp_path / "frozen/graph.pb", "Model.from_graph.*placeholders: 'x:0'.*last operations: 'y'"),
        (tmp_path / "frozen", "graph.pb in it is a GraphDef"),
        (tmp_path / "misnamed", "Despite its name.*Model.from_graph"),
        (tmp_path / "renamed/model.pb", "Rename it"),
        (tmp_path / "versions", "2 holds only saved_model.pbtxt"),
        (tmp_path / ("long" * 100), "Cannot read|does not exist"),
    ]:
        with pytest.raises(aiotf.Error, match=cause):
            await aiotf.Model.load(path)


@pytest.mark.posix
async def test_a_working_folder_that_is_gone_is_an_error_of_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rmdir(tmp_path)
    with pytest.raises(errors.NotFoundError, match="model"):
        await aiotf.Model.load("model")


@pytest.mark.posix
@pytest.mark.parametrize("closed", [".", "2", "2/variables"])
async def test_an_unreadable_folder_is_an_error_of_ours(awkward, closed):
    await (await aiotf.Model.load(awkward / "recorded")).aclose()  # imports all that a load needs
    user = os.geteuid()
    # Not in tmp_path, which no other user may enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for version in "1", "2":
            os.chmod(shutil.copytree(awkward / "recorded", f"{folder}/{version}"), 0o755)
        os.chmod(f"{folder}/{closed}", 0)
        os.seteuid(user or 65534)  # root may read anything
        try:
            with pytest.raises(errors.PermissionDeniedError, match=folder):
                await aiotf.Model.load(folder)
        finally:
            os.seteuid(user)
