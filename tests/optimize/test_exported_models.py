"""`optimize=True` on what TensorFlow and Keras export, against their own answers."""

import pickle

import numpy as np
import pytest

import aiotf
from aiotf._optimize.onednn import cpu_has_bfloat16, onednn_is_on, onednn_kernels_pay
from aiotf.errors import InvalidArgumentError
from tests.support import run_python, run_tensorflow
from tests.support.optimizing import assert_close, is_optimized, ops_run_by

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# For each model, the ops that must be gone, and those that must be left. With oneDNN, so must those of FUSED be gone.
EXPECTED = {
    "one_dimension": ("Mul", "Squeeze"),
    "nested_calls": ("Mul StatefulPartitionedCall", "Split"),
    "swish": ("AddV2", ""),
    "hard_swish": ("", ""),
    "residual": ("Mul", "AddV2"),
    "projections": ("Einsum BatchMatMulV2 Mul AddV2", ""),
    "gelus": ("BatchMatMulV2", ""),
    "layer_norms": ("SquaredDifference Maximum", "BiasAdd"),
    "loop_and_branch": ("Rsqrt", "While If"),
    "tf1_loop_called_twice": ("ReadVariableOp", "NextIteration"),
    "assertion": ("Mul", "Assert"),
    "tf1": ("VariableV2 FusedBatchNormV3", "NextIteration Switch"),
    "text": ("Mul", "LookupTableFindV2 ResourceGather"),
    "keras": ("StatefulPartitionedCall", ""),
    "seeded": ("StatefulPartitionedCall", ""),
}
FUSED = {"one_dimension": "Relu", "swish": "Sigmoid Mul", "hard_swish": "Relu6 Mul", "gelus": "Tanh Erf Erfc Mul"}


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """The folder of the models that tests/oracles/small_networks.py makes."""
    return run_tensorflow("small_networks", tmp_path_factory.mktemp("small_networks"))


async def check(folder, name, share=1e-4, **settings):
    async with await aiotf.Model.load(folder / name, optimize=True, **settings) as model:
        assert is_optimized(model)
        for x, expected in pickle.loads((folder / "answers.pickle").read_bytes())[name]:
            assert_close(await model.predict(x), expected, share)
        return ops_run_by(model)


@pytest.mark.parametrize("name", EXPECTED)
async def test_the_answers_stay(networks, name):
    gone, left = (set(ops.split()) for ops in EXPECTED[name])
    if onednn_kernels_pay():
        gone |= set(FUSED.get(name, "").split())
    ops = await check(networks, name)
    assert not gone & ops
    assert left <= ops


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_with_the_other_kernels(networks, onednn):
    if onednn_is_on() == onednn_kernels_pay() == (onednn == "1"):
        pytest.skip("those are this process's kernels")
    source = """
        import asyncio, pathlib, sys
        from aiotf._optimize import measuring, trials
        from tests.optimize.test_exported_models import EXPECTED, check, onednn_kernels_pay

        measuring.SHARE_OF_LOAD = trials._LEAST_WORK_UNTRIED = 0
        assert onednn_kernels_pay() == (sys.argv[2] == "1")
        for name in EXPECTED:
            print(name)
            asyncio.run(check(pathlib.Path(sys.argv[1]), name))
    """
    run_python(source, networks, onednn, TF_ENABLE_ONEDNN_OPTS=onednn)


@pytest.mark.parametrize("name", ["residual", "gelus", "tf1", "keras"])
async def test_bfloat16_keeps_types_and_nearly_the_answers(networks, name):
    if not (onednn_is_on() and cpu_has_bfloat16()):
        pytest.skip("this machine has no bfloat16")
    assert "Cast" in await check(networks, name, 0.05, precision="bfloat16")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        await check(networks, name, 1e-5, precision="bfloat16")


async def test_training_still_changes_what_is_predicted(networks, log):
    async with await aiotf.Model.load(networks / "trainable", optimize=True) as model:
        assert is_optimized(model)
        assert (await model.predict([[1, 2]]))["y"].tolist() == [[2, 4]]  # so the load has not trained
        await model.predict([[1, 2]], signature="train")
        assert (await model.predict([[1, 2]]))["y"].tolist() == [[113, 115]]
    level, line = log()
    assert level == "INFO"
    assert "Optimized 'serving_default' in float32" in line
    assert "Left 'train' as saved, since its op AssignAddVariableOp" in line


async def test_a_table_of_embeddings_is_not_frozen(networks, log):
    await (await aiotf.Model.load(networks / "text", optimize=True)).aclose()
    assert "froze 0.2 MB" in log()[1]  # of 0.6


async def test_the_two_signatures_of_a_keras_export_share_one_plan(networks, log):
    await check(networks, "keras")
    assert "Optimized 'serve', 'serving_default' in" in log()[1]


async def test_signatures_share_their_weights(networks, log):
    path = networks / "signatures"
    async with await aiotf.Model.load(path) as plain, await aiotf.Model.load(path, optimize=True) as model:
        for name in plain.signatures:
            x = np.array([1, 8] if name == "serving_default" else [1, 2**32 + 8])
            assert_close(await model.predict(x, signature=name), await plain.predict(x, signature=name))
            with pytest.raises(InvalidArgumentError, match="9"):
                await model.predict([9], signature=name)
    assert "Optimized 'int64_serving', 'serving_default' in" in log()[1]
    assert "(1.0 MB shared with another)" in log()[1]


async def test_rows_of_padding_and_short_texts(networks):
    path = networks / "padded_text"
    async with await aiotf.Model.load(path) as plain, await aiotf.Model.load(path, optimize=True) as model:
        assert is_optimized(model)
        for x in [[1, 2, 3, 0]], [[1, 2, 3], [0, 0, 0]], *([] if onednn_is_on() else [[[1, 2]]]):
            np.testing.assert_allclose((await model.predict(x))["output_0"], (await plain.predict(x))["output_0"], 1e-4)


async def test_keras_applications(tmp_path):
    answers = sorted(run_tensorflow("applications", tmp_path).glob("*.npz"))
    assert len(answers) == 3
    for file in answers:
        with np.load(file) as arrays:
            x, y = arrays["x"], arrays["y"]
        assert np.abs(y[0] - y[1]).max() > 0.01 * np.ptp(y), "the answer must depend on the image"
        async with await aiotf.Model.load(file.with_suffix(""), optimize=True, warmup=x[:1]) as model:
            assert is_optimized(model), file.stem
            assert_close(await model.predict(x), {"output_0": y})
