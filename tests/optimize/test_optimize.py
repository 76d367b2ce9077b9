"""`optimize=` and `precision=` on whole models. tests/optimize/passes tries the passes one by one."""

import contextlib

import anyio
import numpy as np
import pytest

import aiotf
from aiotf._model.made_inputs import made_inputs
from aiotf._model.optimize_loaded import optimize_loaded
from aiotf._optimize import measuring
from aiotf._optimize import optimizer as optimization
from aiotf._optimize.answers import difference
from aiotf._optimize.onednn import onednn_kernels_pay
from aiotf.errors import DeadlineExceededError, InvalidArgumentError
from tests.stopping.test_models import cancel_in_tensorflow, failed_a_check
from tests.stopping.test_models import outcomes as outcomes
from tests.support import needs_shared_models, run_python
from tests.support.optimizing import assert_close, is_optimized, ops_run_by
from tests.support.passes import ANY_IMAGE, IMAGE, ROW, Builder
from tests.support.paths import ROOT, SHARED_MODELS

pytestmark = pytest.mark.anyio


DIGITS = ROOT / "examples/digits_model"


@contextlib.asynccontextmanager
async def both(build, shape=ROW, **settings):
    """The plain model and the optimized one."""
    g = Builder()
    x = g.graph.placeholder("float32", shape)
    ends = {"inputs": {"x": x}, "outputs": {"y": build(g, x)}, "init": g.initializers}
    async with (
        await aiotf.Model.from_graph(g.graph, **ends, check_shapes=settings.get("check_shapes", True)) as plain,
        await aiotf.Model.from_graph(g.graph, **ends, **{"optimize": True, **settings}) as model,
    ):
        yield plain, model


def dense(g, x):
    weights = g.ReadVariableOp(g.variable(g.random.normal(size=(6, 5)), "weights"), dtype="float32")
    return g.Relu(g.norm(g.MatMul(x, weights)))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


async def assert_alike(plain, model, x):
    assert_close(await model.predict(x), await plain.predict(x))


@pytest.mark.everywhere
async def test_a_saved_model_keeps_its_answers_and_shows_its_graph_as_saved(log):
    async with await aiotf.Model.load(DIGITS) as plain, await aiotf.Model.load(DIGITS, optimize=True) as model:
        assert is_optimized(model)
        await assert_alike(plain, model, np.load(ROOT / "examples/digits.npz")["pixels"][:9])
        assert model.signatures == plain.signatures
        assert [op.name for op in model.session.graph] == [op.name for op in plain.session.graph]
        assert b"optimized" not in model.session.graph.to_graph_def()
    assert log()[0] == "INFO"


async def test_an_error_is_the_plain_models():
    async with both(lambda g, x: g.Identity(dense(g, x), control_inputs=[g.assertion(x)])) as (_, model):
        assert is_optimized(model)
        with pytest.raises(InvalidArgumentError, match="too large") as failure:
            await model.predict([[200] * 6])
    assert "aiotf_internal" not in str(failure.value)


@pytest.mark.parametrize("warmup", [None, normal(1, 8, 8, 4)])
async def test_a_wrong_pass_is_caught(log, monkeypatch, warmup):
    def flip_a_filter(draft):
        (weights,) = (node.inputs[1] for node in draft.nodes() if node.op == "Conv2D")
        draft.replace(weights, draft.constant(weights.constant[:, :, ::-1]))  # which an image of ones would not show

    monkeypatch.setattr(optimization, "FOLDING", [*optimization.FOLDING, flip_a_filter])
    async with both(lambda g, x: g.norm(g.conv(x)), IMAGE, warmup=warmup) as models:
        await assert_alike(*models, normal(2, 8, 8, 4))
    assert log()[0] == "WARNING"
    assert "its output 'y' differed" in log()[1]


async def test_a_pass_that_fails_is_named_and_leaves_the_model_as_saved(log, monkeypatch):
    def stumble(draft):
        raise KeyError("unforeseen")

    monkeypatch.setattr(optimization, "FOLDING", [stumble])
    async with both(dense) as models:
        await assert_alike(*models, normal(2, 6))
    assert "the pass stumble failed" in log()[1]
    assert "(KeyError" in log()[1]


async def test_random_answers_cannot_be_checked_even_with_a_seed(log):
    def build(g, x):
        return dense(g, x) + g.RandomUniform([5], dtype="float32", seed=1, seed2=2)

    async with both(build, warmup=normal(1, 6)) as (_, model):
        assert not is_optimized(model)
    assert "its op RandomUniform makes its answers random" in log()[1]


def noisy_dense(g, x):
    handle = g.variable([1, 2], "seed", "int64")
    seed = g.ReadVariableOp(handle, dtype="int64")
    moved = g.AssignVariableOp(handle, seed + 1)
    return dense(g, x + g.StatelessRandomUniform([6], seed, dtype="float32", control_inputs=[moved]))


async def test_a_random_layer_whose_seed_is_a_variable_is_optimized_and_goes_on_drawing(log):
    async with both(noisy_dense) as (_, model):
        assert is_optimized(model), log()
        first, second = [(await model.predict(normal(4, 6)))["y"] for _ in range(2)]
    assert log()[0] == "INFO"
    assert not np.array_equal(first, second)


async def test_the_draws_do_not_depend_on_how_long_the_load_measured(monkeypatch):
    answers = []
    for share in 0, 5:
        monkeypatch.setattr(measuring, "SHARE_OF_LOAD", share)
        async with both(noisy_dense) as (_, model):
            answers.append(await model.predict(normal(4, 6)))
    assert_close(*answers)


def fussy(g, x):
    return g.Identity(dense(g, x), control_inputs=[g.assertion(x + 100.0)])


async def test_a_model_that_refuses_made_input_needs_a_sample(log):
    async with both(fussy) as (plain, model):
        assert not is_optimized(model)
        assert "needs a sample in warmup=" in log()[1]
        await optimize_loaded(plain, None, [np.ones((2, 6)), {"absent": 1}, -np.ones((2, 6))], "float32")
        assert is_optimized(plain)
    async with both(fussy, warmup=-np.ones((2, 6))) as (_, model):
        assert is_optimized(model)
    for bad in np.ones((2, 6)), [("absent", {})]:
        with pytest.raises(InvalidArgumentError, match="The warm-up"):
            async with both(fussy, warmup=bad):
                pass


async def test_a_sample_that_the_plain_signature_must_answer_is_no_obstacle():
    async with both(dense, warmup=np.full((1, 6), np.nan)) as (_, model):
        assert is_optimized(model)


@pytest.mark.parametrize(("shape", "window"), [((None, None, 1), 400), ((None,), 20_000)])
async def test_made_inputs_are_long_enough_for_audio(shape, window):
    def build(g, x):
        waveform = g.Reshape(x, [1, 1, -1, 1])
        return g.norm(g.conv(waveform, strides=[1, window], padding="VALID", weights=g.w(1, window, 1, 2)))

    async with both(build, shape, warmup="auto") as (_, model):
        assert is_optimized(model)


async def test_unchecked_shapes_lose_no_rewrite_and_act_as_in_the_plain_model():
    def build(g, x):
        return g.norm(g.conv(g.depthwise(g.pad(x, 0, 1), strides=2, padding="VALID")))

    async with both(build, (None, 8, 8, 1), check_shapes=False) as (plain, model):
        assert not {"Pad", "Mul"} & ops_run_by(model)
        for size in 8, 9:  # Padding that is SAME for the one is not for the other.
            await assert_alike(plain, model, normal(2, size, size, 1))
        for either in plain, model:
            with pytest.raises(InvalidArgumentError):
                await either.predict(normal(1, 8, 8, 4))


@pytest.mark.parametrize("spelling", ["keras", "fused", "centred"])
async def test_a_batch_norm_over_raw_features(spelling):
    random = np.random.default_rng(0)
    x, weights = np.float32(random.normal(1e5, 30, (64, 1, 1, 24))), np.float32(random.normal(size=(24, 16)))
    mean, variance = (np.float32(statistic(x[:, 0, 0] @ weights, 0)) for statistic in (np.mean, np.var))

    def build(g, x):
        w, m, v = (
            g.ReadVariableOp(g.variable(value, name), dtype="float32")
            for name, value in {"w": weights[None, None], "m": mean, "v": variance}.items()
        )
        y, scale = g.conv(x, weights=w), g.Rsqrt(v + 1e-3)
        if spelling == "fused":
            return g.FusedBatchNormV3(y, g.w(16), g.w(16), m, v, is_training=False)[0]
        return y * scale + (g.w(16) - m * scale) if spelling == "keras" else (y - m) * scale

    async with both(build, (None, 1, 1, 24)) as (plain, model):
        assert is_optimized(model)
        assert_close(await model.predict(x), await plain.predict(x), 1e-5)


async def test_without_bfloat16_the_log_says_why(log, monkeypatch):
    monkeypatch.setattr(optimization, "cpu_has_bfloat16", lambda: False)
    async with both(dense, optimize=False, precision="bfloat16") as (_, model):
        assert is_optimized(model)
    assert log()[0] == "WARNING"
    assert "Not in bfloat16, since the CPU lacks" in log()[1]
    assert "in float32" in log()[1]


@pytest.mark.parametrize("settings", [{"optimize": "no"}, {"precision": "float16"}, {"precision": ["bfloat16"]}])
async def test_bad_settings(settings):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(settings))} must be"):
        await aiotf.Model.load(DIGITS, **settings)


async def test_batching_and_reload():
    x = normal(9, 8, 8, 4)
    settings = {"batching": aiotf.Batching(4), "warmup": "auto"}
    async with both(lambda g, x: g.Relu(x + g.norm(g.conv(x))), ANY_IMAGE, **settings) as (plain, model):
        for _ in range(2):
            async with model.map(row[None] for row in x) as results:
                assert_close({"y": np.concatenate([result["y"] async for result in results])}, await plain.predict(x))
            assert is_optimized(model)
            await model.reload()


async def test_a_nan_in_a_batch_is_not_taken_for_rows_that_mix():
    """Its batch runs on the plain plan, whose answers may be far from those in bfloat16. Here they are made to be."""
    x = normal(3, 6)
    async with both(dense) as (_, model):
        graph = model.session.graph
        await model.session.run(graph.op("AssignAddVariableOp", graph["weights:0"], np.ones((6, 5), np.float32)))
        x[1] = np.nan
        assert await model.can_batch(x)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["", "yes"])
def test_runs_at_once_share_no_kernel_that_adds_a_residual(optimize):
    """oneDNN's convolution corrupts the heap then, though not on every try. So the sums are also counted."""
    if not onednn_kernels_pay():
        pytest.skip("this machine does not run oneDNN's kernels")
    source = """
        import asyncio, sys, numpy as np, aiotf
        from aiotf._optimize import measuring, trials
        from tests.support.passes import IMAGE, Builder

        measuring.SHARE_OF_LOAD = trials._LEAST_WORK_UNTRIED = 0
        g = Builder()
        image = g.graph.placeholder("float32", IMAGE)
        # Each residual is still needed after its sum, so a fused kernel would have to copy it.
        x, shared, skips = g.conv(image), g.w(3, 3, 4, 4) / 9.0, []
        for weights in g.w(3, 3, 4, 4) / 9.0, shared, shared:
            skips.append(x)
            x = g.BiasAdd(g.conv(x, weights=weights), g.w(4)) + x
        volume = g.Conv3D(g.ExpandDims(x, 1), g.w(1, 1, 1, 4, 4), strides=[1] * 5, padding="SAME")
        x = g.Conv3D(volume, g.w(1, 1, 1, 4, 4), strides=[1] * 5, padding="SAME") + g.w(4) + volume
        ends = {"inputs": {"x": image}, "outputs": {"y": g.ConcatV2([g.Sum(x, 1), g.Sum(volume, 1), *skips], 3)}}

        async def main():
            images = [np.random.default_rng(rows).random((rows, 8, 8, 4), "f") for rows in (1, 2, 3, 4)]
            async with aiotf.Executor(workers=4) as executor:
                settings = {"optimize": bool(sys.argv[1]), "executor": executor}
                async with await aiotf.Model.from_graph(g.graph, **ends, **settings) as model:
                    ops = [op.type for op in (await model.profile(images[0])).ops]
                    assert ops.count("AddV2") >= 4, ops

                    async def repeat(x, expected):
                        for _ in range(100):
                            np.testing.assert_allclose((await model.predict(x))["y"], expected, atol=1e-3)

                    pairs = [(x, (await model.predict(x))["y"]) for x in images]
                    await asyncio.gather(*(repeat(*pair) for pair in 2 * pairs))

        asyncio.run(main())
    """
    run_python(source, optimize, TF_ENABLE_ONEDNN_OPTS="1")


def scaled_product(graph, x):
    return graph.op("MatMul", x, graph.constant(np.full((64, 64), 0.5, np.float32))) * 3.0


async def test_a_graph_of_constants_can_be_optimized_twice(log):
    graph = aiotf.Graph()
    x = graph.placeholder("float32", (None, 64))
    names = {"inputs": {"x": x}, "outputs": {"y": scaled_product(graph, x), "x": x}}
    async with await aiotf.Model.from_graph(graph, **names, optimize=True) as model:
        assert "Optimized" in log()[1]
        await model.reload()
        assert is_optimized(model)
        assert_close(
            await model.predict(np.ones((1, 64))), {"x": np.ones((1, 64), "f"), "y": np.full((1, 64), 96, "f")}
        )


async def test_a_table_whose_node_has_inputs_is_shared_too():
    """The made input is not in the table, so the check at load would not notice an empty one."""
    graph = aiotf.Graph()
    x, row = graph.placeholder("int64", (None,)), graph.constant(np.zeros(64, np.float32))
    unused_keys = [graph.constant(key, "int64") for key in (-1, -2)]
    table = graph.op("MutableDenseHashTableV2", *unused_keys, value_dtype="float32", value_shape=(64,))
    fill = graph.op("LookupTableInsertV2", table, graph.constant([7], "int64"), graph.constant(np.ones((1, 64), "f")))
    y = scaled_product(graph, graph.op("LookupTableFindV2", table, x, row))
    async with await aiotf.Model.from_graph(
        graph, inputs={"x": x}, outputs={"y": y}, init=fill, optimize=True
    ) as model:
        assert is_optimized(model)
        assert (await model.predict([7, 8]))["y"][:, 0].tolist() == [96, 0]


async def test_a_graph_with_nothing_to_improve(log):
    graph = aiotf.Graph()
    x = graph.placeholder("float32")
    async with await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": -x}, optimize=True) as model:
        assert not is_optimized(model)
    assert "nothing to freeze or fold" in log()[1]


@pytest.mark.slow
async def test_an_optimized_chain_stops(outcomes):
    graph = aiotf.Graph()
    y = x = graph.placeholder("float32", (None, 64))
    for _ in range(100):
        y = graph.op("Relu", scaled_product(graph, y) / 96.0)
    async with await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": y}, optimize=True) as model:
        assert is_optimized(model)
        await cancel_in_tensorflow(model.predict, np.zeros((400_000, 64), np.float32))
    assert failed_a_check(outcomes[-1])


async def test_an_optimized_loop_stops(one_worker):
    graph = aiotf.Graph()
    x, count = graph.placeholder("float32", (1, 64)), graph.placeholder("int64", ())
    start = [graph.constant(0, "int64"), scaled_product(graph, x)]
    _, y = graph.while_loop(lambda i, y: i < count, lambda i, y: [i + 1, -y], start)
    names = {"inputs": {"x": x, "count": count}, "outputs": {"y": y}}
    async with await aiotf.Model.from_graph(graph, **names, optimize=True, executor=one_worker) as model:
        assert is_optimized(model)
        with pytest.raises(DeadlineExceededError):
            await model.predict({"x": np.ones((1, 64)), "count": 10**15}, timeout=0.3)
        with anyio.fail_after(60):
            assert (await model.predict({"x": np.ones((1, 64)), "count": 1}))["y"][0, 0] == -96


@pytest.mark.parametrize(
    ("plain", "optimized", "expected"),
    [
        ([0.0, 10.0], [0.1, 10.0], 0.01),
        ([100.0, 100.0], [100.0, 101.0], 0.1),
        ([4.0], [5.0], 0.25),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([], [], 0),
        ([np.nan, 1.0], [0.0, 1.0], np.inf),
        ([0.0, 1.0], [np.nan, 1.0], np.inf),
        ([0.0, 0.0], [0.0, 1e-9], np.inf),
        ([1.0, 1.0], [1.0], np.inf),
        ([1, 2], [1, 3], np.inf),
    ],
)
def test_how_answers_are_compared(plain, optimized, expected):
    assert difference(np.array(plain), np.array(optimized), "float32") == pytest.approx(expected)


@pytest.mark.slow
@needs_shared_models
@pytest.mark.parametrize("file", sorted(SHARED_MODELS.rglob("saved_model.pb")), ids=lambda file: file.parts[-3])
async def test_other_projects_models(file, log):
    example = aiotf.encode_example({"x": [3.0], "x2": [5.0]})
    texts = [example, b"def f(x):\n    return x + 1\n"]
    answered = 0
    async with await aiotf.Model.load(file) as plain, await aiotf.Model.load(file, optimize=True) as model:
        for name, signature in plain.signatures.items():
            made = next(made_inputs(signature))
            for text in texts:
                inputs = {key: np.full_like(x, text) if x.dtype == object else x * 3 for key, x in made.items()}
                try:
                    expected = await plain.predict(inputs, signature=name)
                except aiotf.Error as error:
                    with pytest.raises(type(error)):
                        await model.predict(inputs, signature=name)
                else:
                    assert_close(await model.predict(inputs, signature=name), expected)
                    answered += 1
    assert answered
    assert "failed" not in log()[1]
    assert "differed" not in log()[1]


@needs_shared_models
async def test_another_projects_graph_def():
    names = {"inputs": {"x": "x:0"}, "outputs": {"y": "add:0"}, "init": "init"}
    (file,) = (SHARED_MODELS / "regression_graphdef").glob("*.pb")
    async with await aiotf.Model.from_graph(file, **names, optimize=True) as model:
        assert is_optimized(model)
        expected = await model.session.run("add:0", {"x:0": [1, 2, 3]})
        assert_close(await model.predict([1, 2, 3]), {"y": expected})
