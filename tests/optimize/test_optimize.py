"""`optimize=` and `precision=` on whole models. tests/rewrite tries the passes one by one."""

import logging
import shutil

import anyio
import numpy as np
import pytest

import aiotf
from aiotf._model.made_inputs import made_inputs
from aiotf._model.optimize_loaded import optimize_loaded
from aiotf._optimize import optimizer as optimization
from aiotf._optimize.answers import difference
from aiotf.errors import DeadlineExceededError, InvalidArgumentError
from tests.stopping.test_models import cancel_in_tensorflow, failed_a_check
from tests.stopping.test_models import outcomes as outcomes
from tests.support import needs_shared_models, run_python, run_tensorflow
from tests.support.optimizing import assert_close, is_optimized
from tests.support.optimizing import small_answers as small_answers
from tests.support.optimizing import small_networks as small_networks
from tests.support.paths import SHARED_MODELS

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def log(caplog):
    """Returns the level and text of the one line that was logged."""
    caplog.set_level(logging.INFO, "aiotf")

    def line():
        (record,) = (record for record in caplog.records if record.module == "optimizer")
        assert "\n" not in record.message
        return record.levelname, record.message

    return line


async def test_training_still_changes_what_is_predicted(small_networks, log):
    async with await aiotf.Model.load(small_networks / "trainable", optimize=True) as model:
        assert is_optimized(model)
        assert (await model.predict([[1, 2]]))["y"].tolist() == [[2, 4]]  # so the load has not trained
        await model.predict([[1, 2]], signature="train")
        assert (await model.predict([[1, 2]]))["y"].tolist() == [[113, 115]]
    level, line = log()
    assert level == "INFO"
    assert "Optimized 'serving_default' in float32" in line
    assert "Left 'train' as saved, since its op Assign" in line


async def test_a_table_of_embeddings_is_not_frozen(small_networks, log):
    await (await aiotf.Model.load(small_networks / "text", optimize=True)).aclose()
    assert "froze 0.2 MB" in log()[1]  # of 0.6


async def test_the_two_signatures_of_a_keras_export_share_their_weights(small_networks, small_answers, log):
    x, expected = small_answers["keras"][1]
    async with await aiotf.Model.load(small_networks / "keras", optimize=True) as model:
        assert_close(await model.predict(x, signature="serve"), expected)
    assert "Optimized 'serve', 'serving_default' in" in log()[1]


async def test_the_session_shows_the_graph_as_saved(small_networks):
    path = small_networks / "batch_norm"
    async with await aiotf.Model.load(path) as plain, await aiotf.Model.load(path, optimize=True) as model:
        assert model.signatures == plain.signatures
        assert [op.name for op in model.session.graph] == [op.name for op in plain.session.graph]
        assert b"optimized" not in model.session.graph.to_graph_def()


async def test_an_assertion_still_fails(small_networks):
    async with await aiotf.Model.load(small_networks / "assertion", optimize=True) as model:
        with pytest.raises(InvalidArgumentError, match="too large") as failure:
            await model.predict([[200] * 6])
    assert "aiotf_internal" not in str(failure.value)


@pytest.mark.parametrize("has_sample", [False, True])
async def test_a_wrong_pass_is_caught(small_networks, small_answers, log, monkeypatch, has_sample):
    def flip_a_filter(draft):
        (weights,) = (node.inputs[1] for node in draft.nodes() if node.op == "Conv2D")
        draft.replace(weights, draft.constant(weights.constant[:, :, ::-1]))  # which an image of ones would not show

    monkeypatch.setattr(optimization, "FOLDING", [*optimization.FOLDING, flip_a_filter])
    x, expected = small_answers["batch_norm"][1]
    warmup = x if has_sample else None
    async with await aiotf.Model.load(small_networks / "batch_norm", optimize=True, warmup=warmup) as model:
        assert_close(await model.predict(x), expected)
    assert log()[0] == "WARNING"
    assert "its output 'y' differed" in log()[1]


async def test_a_pass_that_fails_leaves_the_model_as_saved(small_networks, small_answers, log, monkeypatch):
    def stumble(draft):
        raise KeyError("unforeseen")

    monkeypatch.setattr(optimization, "FOLDING", [stumble])
    x, expected = small_answers["dense"][1]
    async with await aiotf.Model.load(small_networks / "dense", optimize=True) as model:
        assert_close(await model.predict(x), expected)
    assert "the pass stumble failed" in log()[1]
    assert "(KeyError" in log()[1]


async def test_random_answers_cannot_be_checked(small_networks):
    async with await aiotf.Model.load(small_networks / "noise", optimize=True) as model:
        assert not is_optimized(model)


async def test_a_model_that_refuses_made_input_needs_a_sample(small_networks, log):
    path = small_networks / "fussy"
    async with await aiotf.Model.load(path, optimize=True) as model:
        assert not is_optimized(model)
    assert "needs a sample in warmup=" in log()[1]
    async with await aiotf.Model.load(path, optimize=True, warmup=-np.ones((2, 6))) as model:
        assert is_optimized(model)
    for bad in np.ones((2, 6)), [("absent", {})]:
        with pytest.raises(InvalidArgumentError, match="The warm-up"):
            await aiotf.Model.load(path, optimize=True, warmup=bad)


async def test_without_bfloat16_the_log_says_why(small_networks, log, monkeypatch):
    monkeypatch.setattr(optimization, "cpu_has_bfloat16", lambda: False)
    async with await aiotf.Model.load(small_networks / "dense", precision="bfloat16") as model:
        assert is_optimized(model)
    assert log()[0] == "WARNING"
    assert "Not in bfloat16, since the CPU lacks" in log()[1]
    assert "in float32" in log()[1]


@pytest.mark.parametrize("settings", [{"optimize": "no"}, {"precision": "float16"}, {"precision": ["bfloat16"]}])
async def test_bad_settings(small_networks, settings):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(settings))} must be"):
        await aiotf.Model.load(small_networks / "dense", **settings)


async def test_batching_and_reload(small_networks, small_answers, tmp_path):
    shutil.copytree(small_networks / "residual", tmp_path / "1")
    async with await aiotf.Model.load(tmp_path, optimize=True, batching=aiotf.Batching(4), warmup="auto") as model:
        for name in "residual", "strides":
            x, expected = small_answers[name][2]
            async with model.map(row[None] for row in x) as results:
                assert_close({"y": np.concatenate([result["y"] async for result in results])}, expected)
            assert is_optimized(model)
            shutil.copytree(small_networks / "strides", tmp_path / "2", dirs_exist_ok=True)
            await model.reload()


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


def test_the_command_line(small_networks, small_answers, tmp_path):
    x, expected = small_answers["dense"][2]
    np.save(tmp_path / "x.npy", x)
    source = "import logging, aiotf._cli; logging.basicConfig(level='INFO'); raise SystemExit(aiotf._cli.main())"
    arguments = ["predict", small_networks / "dense", tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--optimize"]
    assert "Optimized 'serving_default'" in run_python(source, *arguments).stderr
    assert_close({"y": np.load(tmp_path / "y.npy")}, expected)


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


@pytest.mark.slow
async def test_keras_applications(tmp_path):
    answers = sorted(run_tensorflow("applications", tmp_path).glob("*.npz"))
    assert len(answers) == 6
    for file in answers:
        with np.load(file) as arrays:
            x, y = arrays["x"], arrays["y"]
        assert np.abs(y[0] - y[1]).max() > 0.01 * np.ptp(y), "the answer must depend on the image"
        async with await aiotf.Model.load(file.with_suffix(""), optimize=True, warmup=x[:1]) as model:
            assert is_optimized(model), file.stem
            assert_close(await model.predict(x), {"output_0": y})


async def test_a_loaded_model_is_optimized_on_the_samples_that_it_accepts(small_networks):
    async with await aiotf.Model.load(small_networks / "fussy") as model:
        await optimize_loaded(model, None, [np.ones((2, 6)), {"absent": 1}, -np.ones((2, 6))], "float32")
        assert is_optimized(model)
