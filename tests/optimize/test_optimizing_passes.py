"""Each pass, on the models of tests/oracles/small_networks.py, against TensorFlow's Python."""

import numpy as np
import pytest

import aiotf
from aiotf._optimize import optimizer as optimization
from aiotf._optimize.onednn import cpu_has_bfloat16, onednn_is_on, onednn_kernels_pay
from aiotf._optimize.passes.bfloat16 import _rounded_bits
from tests.support import run_python
from tests.support.optimizing import assert_close, is_optimized, ops_run_by
from tests.support.optimizing import small_answers as small_answers
from tests.support.optimizing import small_networks as small_networks

pytestmark = pytest.mark.anyio

# For each model, the ops that must be gone, and those that must be left. With oneDNN, so must those of FUSED.
EXPECTED = {
    "batch_norm": ("Mul AddV2 Rsqrt StatefulPartitionedCall", ""),
    "fused_batch_norm": ("FusedBatchNormV3", ""),
    "arithmetic": ("Mul Sub RealDiv", ""),
    "depthwise": ("Mul", ""),
    "one_dimension": ("Mul", "Squeeze"),
    "three_dimensions": ("Mul", "Conv3D"),
    "dense": ("Mul", ""),
    "nested_calls": ("Mul StatefulPartitionedCall", "Split"),
    "swish": ("AddV2", ""),
    "hard_swish": ("", ""),
    "two_consumers": ("", "Mul Relu"),
    "fetched_intermediate": ("", "Mul"),
    "fetched_before_activation": ("AddV2", "Relu"),
    "shared_weights": ("", "Conv2D Mul"),
    "grouped": ("BiasAdd", "Conv2D Mul"),
    "transposed": ("BiasAdd", "Conv2DBackpropInput Mul"),
    "scale_by_column": ("", "Mul"),
    "scale_that_adds_an_axis": ("", "Mul"),
    "scale_that_widens": ("", "Mul"),
    "divided_by_product": ("", "RealDiv"),
    "training_batch_norm": ("", "FusedBatchNormV3"),
    "padded": ("Pad", ""),
    "padded_unlike_same": ("Mul", "Pad"),
    "padded_past_the_window": ("", "Pad"),
    "residual": ("Mul", "AddV2"),
    "sum_of_convolutions": ("Mul", ""),
    "residuals_of_every_kind": ("", "AddV2"),
    "residual_that_broadcasts": ("", "AddV2"),
    "strides": ("", "AvgPool"),
    "strides_on_any_size": ("", "AvgPool"),
    "strides_with_another_reader": ("AvgPool", ""),
    "projections": ("Einsum BatchMatMulV2 Mul AddV2", ""),
    "other_einsums": ("MatMul", "Einsum"),
    "offset_by_position": ("BatchMatMulV2", "AddV2"),
    "gelus": ("BatchMatMulV2", ""),
    "layer_norms": ("SquaredDifference Maximum", "BiasAdd"),
    "layer_norm_that_loses_digits": ("BiasAdd", "Square"),
    "norm_over_another_axis": ("BiasAdd", "Mean"),
    "loop_and_branch": ("Rsqrt", "While If"),
    "tf1_loop_called_twice": ("ReadVariableOp", "NextIteration"),
    "assertion": ("Mul", "Assert"),
    "tf1": ("VariableV2 FusedBatchNormV3", "NextIteration Switch"),
    "text": ("Mul", "LookupTableFindV2 ResourceGather"),
    "keras": ("Maximum", "While"),
}
FUSED = {
    "batch_norm": "Conv2D BiasAdd Relu6",
    "fused_batch_norm": "LeakyRelu",
    "arithmetic": "Elu",
    "depthwise": "DepthwiseConv2dNative",
    "one_dimension": "Relu",
    "dense": "MatMul Relu",
    "swish": "Sigmoid Mul",
    "hard_swish": "Relu6 Mul",
    "sum_of_convolutions": "Conv2D",
    "gelus": "Tanh Erf Erfc Mul",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def check(folder, answers, name, share=1e-4, **settings):
    async with await aiotf.Model.load(folder / name, optimize=True, **settings) as model:
        assert is_optimized(model)
        for x, expected in answers[name]:
            assert_close(await model.predict(x), expected, share)
        return ops_run_by(model)


@pytest.mark.parametrize("name", EXPECTED)
async def test_a_pass_keeps_the_answers(small_networks, small_answers, name):
    gone, left = (set(ops.split()) for ops in EXPECTED[name])
    if onednn_kernels_pay():
        gone |= set(FUSED.get(name, "").split())
    ops = await check(small_networks, small_answers, name)
    assert not gone & ops
    assert left <= ops


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_the_passes_with_the_other_kernels(small_networks, onednn):
    if onednn_is_on() == onednn_kernels_pay() == (onednn == "1"):
        pytest.skip("those are this process's kernels")
    source = """
        import asyncio, pathlib, pickle, sys
        from tests.optimize.test_optimizing_passes import EXPECTED, check, onednn_kernels_pay

        assert onednn_kernels_pay() == (sys.argv[2] == "1")
        folder = pathlib.Path(sys.argv[1])
        answers = pickle.loads((folder / "answers.pickle").read_bytes())
        for name in EXPECTED:
            print(name)
            asyncio.run(check(folder, answers, name))
    """
    run_python(source, small_networks, onednn, TF_ENABLE_ONEDNN_OPTS=onednn)


@pytest.mark.parametrize("optimize", ["", "yes"])
def test_runs_at_once_share_no_kernel_that_adds_a_residual(small_networks, optimize):
    """oneDNN's convolution corrupts the heap then, though not on every try. So the sums are also counted."""
    source = """
        import asyncio, sys, numpy as np, aiotf

        async def main():
            images = [np.random.default_rng(rows).random((rows, 8, 8, 4), "f") for rows in (1, 2, 3, 4)]
            async with aiotf.Executor(workers=4) as executor:
                async with await aiotf.Model.load(sys.argv[1], optimize=bool(sys.argv[2]), executor=executor) as model:
                    ops = [op.type for op in (await model.profile(images[0])).ops]
                    assert ops.count("AddV2") >= 4, ops

                    async def repeat(x, expected):
                        for _ in range(200):
                            np.testing.assert_allclose((await model.predict(x))["y"], expected, atol=1e-3)

                    pairs = [(x, (await model.predict(x))["y"]) for x in images]
                    await asyncio.gather(*(repeat(*pair) for pair in 2 * pairs))

        asyncio.run(main())
    """
    run_python(source, small_networks / "residuals_of_every_kind", optimize, TF_ENABLE_ONEDNN_OPTS="1")


async def test_channels_first_is_left_alone(small_networks):
    if not onednn_is_on():
        pytest.skip("on a CPU, only oneDNN runs it")
    x, path = np.random.default_rng(0).random((3, 4, 4, 4)), small_networks / "channels_first"
    async with await aiotf.Model.load(path) as plain, await aiotf.Model.load(path, optimize=True) as model:
        assert is_optimized(model)
        assert {"Conv2D", "Mul"} <= ops_run_by(model)
        assert_close(await model.predict(x), await plain.predict(x))


@pytest.mark.parametrize("name", ["residual", "projections", "keras"])
async def test_no_rows_and_bad_shapes_act_as_in_the_plain_model(small_networks, small_answers, name):
    x, path = small_answers[name][1][0], small_networks / name
    async with (
        await aiotf.Model.load(path, check_shapes=False) as plain,
        await aiotf.Model.load(path, check_shapes=False, optimize=True) as model,
    ):
        assert is_optimized(model)
        assert_close(await model.predict(x[:0]), await plain.predict(x[:0]))
        for either in plain, model:
            with pytest.raises(aiotf.Error):
                await either.predict(x[..., :3])


@pytest.mark.parametrize("op", ["Conv2D", "DepthwiseConv2dNative"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
async def test_tiny_images_and_nan_get_the_plain_answers(op, padding):
    graph, random = aiotf.Graph(), np.random.default_rng(0)
    x = graph.placeholder("float32", [None, None, None, 4])
    weights = graph.constant(random.random((3, 3, 4, 8 if op == "Conv2D" else 2), "f"))
    y = graph.op("Relu", graph.op(op, x, weights, strides=[1, 1, 1, 1], padding=padding) * 2.0)
    ends = {"inputs": {"x": x}, "outputs": {"y": y}}
    images = [np.full((1, 3, 3, 4), np.nan), random.random((1, 5, 5, 4))]
    if not onednn_is_on():  # or the plain model's own answers to these are garbage
        images += [random.random(shape) for shape in [(0, 5, 5, 4), (1, 2, 2, 4), (1, 2, 5, 4)]]
    async with (
        await aiotf.Model.from_graph(graph, **ends) as plain,
        await aiotf.Model.from_graph(graph, **ends, optimize=True, warmup=images[1]) as model,
    ):
        assert is_optimized(model)
        assert any("Mkl" in op for op in ops_run_by(model)) == onednn_kernels_pay()
        for image in images:
            np.testing.assert_allclose((await model.predict(image))["y"], (await plain.predict(image))["y"], 1e-5)


async def test_a_nan_in_a_batch_is_not_taken_for_rows_that_mix(small_networks, small_answers):
    """Its batch runs on the plain plan, whose answers may be far from those in bfloat16. Here they are made to be."""
    x = np.array(small_answers["dense"][1][0])
    async with await aiotf.Model.load(small_networks / "dense", optimize=True) as model:
        graph = model.session.graph
        for variable in [op for op in graph if op.type == "VarHandleOp"]:
            value = graph.op("ReadVariableOp", variable.outputs[0], dtype="float32")
            await model.session.run(graph.op("AssignAddVariableOp", variable.outputs[0], value))
        x[1] = np.nan
        assert len(x) > 2 and await model.can_batch(x)


@pytest.mark.parametrize(("name", "check_shapes"), [("padded", False), ("padded_for_a_claimed_size", True)])
async def test_unchecked_shapes_are_not_relied_on(small_networks, name, check_shapes):
    """Padding that is SAME for the saved size is not for one that is a pixel larger."""
    x, path = np.random.default_rng(0).random((2, 9, 9, 4)), small_networks / name
    async with (
        await aiotf.Model.load(path, check_shapes=check_shapes) as plain,
        await aiotf.Model.load(path, check_shapes=check_shapes, optimize=True) as model,
    ):
        assert is_optimized(model)
        assert_close(await model.predict(x), await plain.predict(x))


@pytest.mark.parametrize("name", ["batch_norm", "depthwise", "strides", "gelus", "tf1", "keras"])
async def test_bfloat16_keeps_types_and_nearly_the_answers(small_networks, small_answers, name, monkeypatch):
    if not (onednn_is_on() and cpu_has_bfloat16()):
        pytest.skip("this machine has no bfloat16")
    assert "Cast" in await check(small_networks, small_answers, name, 0.05, precision="bfloat16")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        await check(small_networks, small_answers, name, 1e-5, precision="bfloat16")
    monkeypatch.setattr(optimization, "cpu_has_bfloat16", lambda: False)
    await check(small_networks, small_answers, name, precision="bfloat16")


def test_weights_are_rounded_as_ml_dtypes_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32)
    bits[:1000] = bits[:1000] & 0xFFFF0000 | 0x8000  # ties
    values = np.concatenate([bits.view(np.float32), np.float32([np.inf, -np.inf, 3.4e38, 0, -0.0])])
    with np.errstate(all="ignore"):
        expected = values.astype(aiotf.DType.bfloat16.numpy).astype(np.float32)
    np.testing.assert_array_equal((_rounded_bits(values).astype(np.uint32) << 16).view(np.float32), expected)
