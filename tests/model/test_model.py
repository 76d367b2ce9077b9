import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import aiotf
from aiotf import DType, errors
from tests.support import SHARED_MODELS, needs_shared_models, run_python

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def copy_of(exports, tmp_path):
    return lambda name: shutil.copytree(exports / name, tmp_path / name)


@needs_shared_models
async def test_other_projects_models_answer_as_in_tensorflow(answers):
    assert len({name for name, *_ in answers["shared"]}) >= 9
    for name, signature, inputs, expected in answers["shared"]:
        async with await aiotf.Model.load(SHARED_MODELS / name) as model:
            outputs = await model.predict(inputs, signature=signature)
        assert outputs.keys() == expected.keys()
        for key, output in outputs.items():
            if output.dtype == object:
                assert output.tolist() == expected[key].tolist()
            else:
                assert output.dtype == expected[key].dtype
                np.testing.assert_allclose(output, expected[key], rtol=1e-5, atol=1e-6)


@needs_shared_models
async def test_versions_defaults_state_and_lying_signatures():
    async with await aiotf.Model.load(SHARED_MODELS / "two_versions") as model:
        assert model.path.name == "00000124"
    async with await aiotf.Model.load(SHARED_MODELS / "half_plus_two_tf2") as model:
        assert "__saved_model_init_op" not in model.signatures
        assert model.signatures["serving_default"].inputs["x"].default.tolist() == [0]
        assert (await model.predict({}))["y"].tolist() == [2]
    async with await aiotf.Model.load(SHARED_MODELS / "half_plus_three") as model:
        assert model.signatures["tensorflow/serving/regress"].inputs["inputs"].dtype is DType.string
        assert (await model.predict([[1], [2]]))["y"].tolist() == [[3.5], [4]]
    async with await aiotf.Model.load(SHARED_MODELS / "regression_two_tags") as model:
        assert model.tags == {"train", "serve"}
        assert (await model.predict({"x": [1], "y": [1]})).keys() == {"out"}
    async with await aiotf.Model.load(SHARED_MODELS / "counter") as model:
        await model.predict(2, signature="incr_counter_by")
        assert (await model.predict(signature="incr_counter"))["output"] == 3
        with pytest.raises(errors.InvalidArgumentError, match=r"no default signature.*'get_counter'"):
            await model.predict()


@pytest.mark.parametrize("name", ["dense", "conv", "lstm", "text"])
async def test_keras_exports_answer_as_in_keras(exports, answers, name):
    inputs, expected = answers["keras"][name]
    async with await aiotf.Model.load(exports / name) as model:
        (output,) = (await model.predict(inputs)).values()
    np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-5)


async def test_signatures_describe_the_model(exports):
    async with await aiotf.Model.load(exports / "adds_1" / "saved_model.pb") as model:
        signature = model.signatures["serving_default"]
        x, y = signature.inputs["x"], signature.outputs["y"]
        assert (x.dtype, x.shape, x.default, y.shape) == (DType.float32, (None,), None, (None,))
        assert (await model.session.run(y.name, {x.name: [1]})).tolist() == [2]


async def test_bad_inputs_are_named(exports):
    async with await aiotf.Model.load(exports / "toolbox") as model:
        for inputs, signature, cause in [
            ({"a": [1]}, "pair", r"Missing input 'b'.*'b' \(float32, \[any\]\)"),
            ({"idz": [1]}, "look_up", "Unknown input 'idz'. Did you mean 'ids'"),
            ([1], "pair", "by name"),
            (None, "look_up", "Missing input 'ids'"),
            ([[1]], "look_up", r"'ids' has shape \[1, 1\], but \[any\]"),
            ([1.5], "look_up", "'ids' must be int32, which cannot hold 1.5"),
            ([1], "lookup", "Did you mean 'look_up'"),
            ([1], ["look_up"], "no signature"),
        ]:
            with pytest.raises(errors.InvalidArgumentError, match=cause):
                await model.predict(inputs, signature=signature)


async def test_ragged_and_sparse_outputs_come_as_components(exports):
    async with await aiotf.Model.load(exports / "toolbox") as model:
        ragged = await model.predict(["a b", "c"], signature="split")
        sparse = await model.predict([[0, 5]], signature="sparse")
    assert {key: value.tolist() for key, value in (ragged | sparse).items()} == {
        "words.values": [b"a", b"b", b"c"],
        "words.row_splits": [0, 2, 3],
        "nonzero.indices": [[0, 1]],
        "nonzero.values": [5],
        "nonzero.dense_shape": [1, 2],
    }


async def test_the_meta_graph_that_serves_is_chosen(exports):
    for name, tags, expected in [
        ("train_and_serve", None, 1),
        ("train_and_serve", "train", 0),
        ("two_servers", ["b", "serve"], 1),
        ("two_servers", "serve, a", 0),
    ]:
        async with await aiotf.Model.load(exports / name, tags=tags) as model:
            assert (await model.predict(0))["y"] == expected
    with pytest.raises(errors.InvalidArgumentError, match=r"tags=\['a', 'serve'\] or"):
        await aiotf.Model.load(exports / "two_servers")
    with pytest.raises(errors.NotFoundError, match=r"tags=\['train'\]"):
        await aiotf.Model.load(exports / "train_and_serve", tags=["gpu"])


async def test_versions_are_compared_as_numbers(exports, tmp_path):
    folder = tmp_path / "modèle x"
    shutil.copytree(exports / "adds_1", folder / "9")
    shutil.copytree(exports / "adds_2", folder / "10")
    (folder / "11").mkdir()
    async with await aiotf.Model.load(str(folder)) as model:
        assert (await model.predict([0]))["y"] == 2


async def test_wrong_paths_are_explained(copy_of, tmp_path):
    copy_of("adds_1")
    (tmp_path / "model.zip").touch()
    for path, error, cause in [
        (tmp_path / "absent", errors.NotFoundError, "absent: that path does not exist"),
        (tmp_path, errors.NotFoundError, "are models: 'adds_1'"),
        (tmp_path / "model.zip", errors.InvalidArgumentError, "an archive. Unpack it"),
        (None, errors.InvalidArgumentError, "path"),
    ]:
        with pytest.raises(error, match=cause):
            await aiotf.Model.load(path)


DATA = "variables/variables.data-00000-of-00001"


@pytest.mark.parametrize(
    ("file", "damage", "error", "cause"),
    [
        ("saved_model.pb", lambda data: data[: len(data) // 2], errors.DataLossError, r"saved_model\.pb is damaged"),
        ("saved_model.pb", lambda data: b"", errors.DataLossError, r"\(0 bytes\)"),
        ("saved_model.pb", lambda data: b"version https://git-lfs", errors.DataLossError, "git lfs pull"),
        ("variables/variables.index", None, errors.NotFoundError, r"variables\.index is missing"),
        ("variables/variables.index", lambda data: data[:20], errors.DataLossError, "damaged"),
        (DATA, None, errors.NotFoundError, r"variables\.data"),
        (DATA, lambda data: data[:2], errors.DataLossError, "cut short"),
        (DATA, lambda data: b"\1" * len(data), errors.DataLossError, "damaged"),
        (
            "saved_model.pb",
            lambda data: data.replace(b"AddV2", b"AddZ9").replace(b"ShardedFilename", b"ShardedFilenamZ"),
            errors.NotFoundError,
            "AddZ9, ShardedFilenamZ.*op_libraries",
        ),
    ],
)
@pytest.mark.parametrize("load", [aiotf.Model.load, aiotf.Session.from_saved_model], ids=["model", "session"])
async def test_damage_is_diagnosed(copy_of, load, file, damage, error, cause):
    folder = copy_of("adds_1")
    if damage is None:
        (folder / file).unlink()
    else:
        (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(error, match=cause):
        await load(folder)


@pytest.mark.parametrize(("name", "remedy"), [("keras_not_exported", r"model\.export\(\)"), ("py_function", "Rewrite")])
async def test_a_model_that_would_load_and_not_run_is_diagnosed(exports, name, remedy):
    with pytest.raises(errors.FailedPreconditionError, match=remedy):
        await aiotf.Model.load(exports / name)
    async with await aiotf.Model.load(exports / name, diagnose=False) as model:
        with pytest.raises(errors.Error):
            await model.predict([[1, 2]])


async def test_warm_up_runs_before_the_model_is_handed_over(exports):
    warmup = [[[1.0]], ("count_and_look_up", [1, 2, 3])]
    async with await aiotf.Model.load(exports / "toolbox", warmup=warmup) as model:
        assert model.stats().succeeded == 0
        assert (await model.predict(signature="seen"))["seen"] == 3
    with pytest.raises(errors.InvalidArgumentError, match=r"warm-up.*'z'"):
        await aiotf.Model.load(exports / "toolbox", warmup={"z": 1})


async def test_a_missing_op_library_is_named(exports, tmp_path):
    (tmp_path / "broken.so").write_text("not a library")
    for library in "no_such_package", "json", tmp_path / "broken.so":
        with pytest.raises(errors.NotFoundError, match=re.escape(str(library))):
            await aiotf.Model.load(exports / "adds_1", op_libraries=library)


CUSTOM_OP = """
void *TF_NewStatus(void), *TF_NewOpDefinitionBuilder(const char *);
void *TF_NewKernelBuilder(const char *, const char *, void *, void (*)(void *, void *), void *);
void TF_OpDefinitionBuilderAddInput(void *, const char *), TF_OpDefinitionBuilderAddOutput(void *, const char *);
void TF_OpDefinitionBuilderAddAttr(void *, const char *), TF_RegisterOpDefinition(void *, void *);
void TF_RegisterKernelBuilder(const char *, void *, void *), TF_DeleteTensor(void *), TF_DeleteStatus(void *);
void TF_GetInput(void *, int, void **, void *), TF_SetOutput(void *, int, void *, void *);
void TF_OpDefinitionBuilderSetShapeInferenceFunction(void *, void (*)(void *, void *));
void TF_ShapeInferenceContextSetUnknownShape(void *, void *);

static void leave_shape_unknown(void *context, void *status) {
  TF_ShapeInferenceContextSetUnknownShape(context, status);
}

static void give_second_input(void *kernel, void *context) {
  void *status = TF_NewStatus(), *tensor;
  TF_GetInput(context, 1, &tensor, status);
  TF_SetOutput(context, 0, tensor, status);
  TF_DeleteTensor(tensor);
  TF_DeleteStatus(status);
}

__attribute__((constructor)) static void add_op(void) {
  void *status = TF_NewStatus(), *op = TF_NewOpDefinitionBuilder("Right");
  TF_OpDefinitionBuilderAddInput(op, "x: T");
  TF_OpDefinitionBuilderAddInput(op, "y: T");
  TF_OpDefinitionBuilderAddOutput(op, "z: T");
  TF_OpDefinitionBuilderAddAttr(op, "T: type");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, leave_shape_unknown);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder("Right", TF_NewKernelBuilder("Right", "CPU", 0, give_second_input, 0), status);
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to build a custom op")
@pytest.mark.slow
def test_custom_ops_load_from_a_package_that_is_not_imported(copy_of, tmp_path):
    file = copy_of("adds_2") / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"AddV2", b"Right"))
    ops = tmp_path / "my_ops" / "compiled"
    ops.mkdir(parents=True)
    (tmp_path / "my_ops" / "__init__.py").write_text("raise SystemExit('imported')")
    (ops / "module.so").write_bytes(b"libtensorflow_framework PyInit_module")
    command = ["cc", "-shared", "-fPIC", "-Wl,--no-as-needed", "-o", ops / "_right.so", "-x", "c", "-", "-x", "none"]
    subprocess.run(
        [*command, *Path(aiotf.native.load()._name).parent.glob("libtensorflow*.so.2")],
        input=CUSTOM_OP,
        text=True,
        check=True,
    )
    source = """
        import asyncio, sys, aiotf
        sys.path.append(sys.argv[1])
        aiotf._ops.libraries._python_shares_framework = aiotf.native.load  # true, whatever the version
        async def main():
            for library in "my_ops", sys.argv[3]:
                async with await aiotf.Model.load(sys.argv[2], op_libraries=[library]) as model:
                    print(float((await model.predict([5.0]))["y"]))
        asyncio.run(main())
        import ctypes, hashlib, ssl  # the last two use OpenSSL, whose names TensorFlow's symbols include
        assert ctypes.CDLL(None).TF_NewStatus and hashlib.sha256().digest() and ssl.create_default_context()
    """
    assert run_python(source, tmp_path, file.parent, ops / "_right.so").stdout.split() == ["2.0", "2.0"]
