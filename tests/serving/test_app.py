"""The app under load and over time, alone and mounted, on asyncio and trio."""

import contextlib
import inspect
import json
import shutil

import anyio
import numpy as np
import pytest
from fastapi import FastAPI

import aiotf
from aiotf.serving import create_app
from aiotf.serving._catalog.config import LoadOptions
from aiotf.serving._rest import json_text
from tests.support import SHARED_MODELS, needs_shared_models, occupied, run_python, until
from tests.support.serving import FOREVER, hypercorn_client, metric

pytestmark = pytest.mark.anyio

PREDICT = "/v1/models/m:predict"
ROW = {"instances": [[1, 2]]}


@contextlib.asynccontextmanager
async def mounted_client(app):
    """The app gets no lifespan events."""
    host = FastAPI()
    host.mount("/tf", app)
    async with contextlib.aclosing(app), hypercorn_client(host) as client:
        client.base_url = client.base_url.join("/tf")
        yield client


async def poll(client, path, condition):
    with anyio.fail_after(60):
        while not condition(await client.get(path)):
            await anyio.sleep(0.01)


async def test_a_missed_deadline_is_504_and_stops_the_run(models):
    async with await aiotf.Model.load(models / "assorted") as model:
        async with hypercorn_client(create_app({"m": model}, timeout=0.2)) as client:
            response = await client.post(PREDICT, json=FOREVER)
            assert (response.status_code, "timeout" in response.json()["error"]) == (504, True)
            await until(lambda: model.stats().running == 0)
            many = {"signature_name": "regress", "examples": [{}] * 500_000}
            response = await client.post("/v1/models/m:regress", json=many)
            assert (response.status_code, "Send fewer" in response.json()["error"]) == (504, True)
        assert (await model.predict([[1, 2]]))["y"].tolist() == [[2, 4]], "the caller's model stays open"


async def test_a_full_queue_is_503_until_a_client_leaves_which_cancels_its_run(models):
    async with (
        await aiotf.Model.load(models / "assorted") as model,
        hypercorn_client(create_app({"m": model}, max_pending=1, timeout=None)) as client,
    ):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: client.post(PREDICT, json=FOREVER))
            await until(lambda: model.stats().running == 1)
            response = await client.post(PREDICT, json=ROW)
            assert (response.status_code, "pending" in response.json()["error"]) == (503, True)
            group.cancel_scope.cancel()
        await until(lambda: (model.stats().cancelled, model.stats().running) == (1, 0))
        assert (await client.post(PREDICT, json=ROW)).json() == {"predictions": [[2, 4]]}
        assert metric((await client.get("/metrics")).text, "aiotf_request_seconds_count", status="499") == 1


async def test_a_full_executor_is_503(models):
    async with (
        aiotf.Executor(workers=1, max_queue=0) as executor,
        create_app({"m": models / "times_two"}, executor=executor) as app,
        hypercorn_client(app) as client,
        occupied(executor),
    ):
        assert (await client.post(PREDICT, json=ROW)).status_code == 503


async def test_a_body_past_the_limit_is_413_whether_or_not_its_size_is_declared(models):
    async def chunks():
        yield b" " * 60
        yield b" " * 60

    async with hypercorn_client(create_app({"m": models / "times_two"}, max_body_bytes=100)) as client:
        assert (await client.post(PREDICT, content=b'{"inputs": [[1, 2]]}'.ljust(100))).status_code == 200
        for content in b" " * 101, chunks():
            response = await client.post(PREDICT, content=content, headers={"connection": "close"})
            assert (response.status_code, "100 bytes" in response.json()["error"]) == (413, True)


async def test_a_mounted_app_loads_once_for_its_first_requests_and_batches_them(models):
    answers = {}

    async def ask(number):
        answers[number] = (await client.post(PREDICT, json={"instances": [[number, 0]]})).json()

    app = create_app({"m": models / "times_two"}, batching=aiotf.Batching(8, max_delay=30))
    async with mounted_client(app) as client:
        async with anyio.create_task_group() as group:
            for number in range(8):
                group.start_soon(ask, number)
        metrics = (await client.get("/metrics")).text
        await app.aclose()
        assert (await client.get("/health")).status_code == 503
    assert answers == {number: {"predictions": [[2 * number, 0]]} for number in range(8)}
    assert (metric(metrics, "aiotf_batch_rows_count"), metric(metrics, "aiotf_batch_rows_sum")) == (1, 8)


async def test_a_mounted_app_is_503_until_its_model_is_there(models, tmp_path):
    async with mounted_client(create_app({"m": tmp_path})) as client:
        for response in await client.get("/health"), await client.post(PREDICT, json=ROW):
            assert (response.status_code, "no model at" in response.json()["error"]) == (503, True)
        shutil.copytree(models / "times_two", tmp_path / "7")
        assert (await client.get("/health")).status_code == 200


@pytest.mark.parametrize("serve", [hypercorn_client, mounted_client])
async def test_versions_come_and_go_without_a_dropped_request(models, tmp_path, serve):
    shutil.copytree(models / "times_two", tmp_path / "9")
    factors = []

    async def keep_asking():
        while not finished:
            response = await client.post(PREDICT, json=ROW)
            assert response.status_code == 200
            factors.append(response.json()["predictions"][0][0])

    async with serve(create_app({"m": tmp_path}, poll_interval=0.02)) as client, anyio.create_task_group() as group:
        finished = False
        group.start_soon(keep_asking)
        await until(lambda: factors)
        shutil.copytree(models / "times_three", tmp_path / "10", ignore=shutil.ignore_patterns("variables"))
        await poll(client, "/metrics", lambda response: metric(response.text, "aiotf_failed_reloads_total"))
        assert (await client.post("/v1/models/m/versions/9:predict", json=ROW)).json() == {"predictions": [[2, 4]]}
        shutil.copytree(models / "times_three/variables", tmp_path / "10/variables")
        await until(lambda: factors[-1] == 3)
        assert (await client.get("/v1/models/m")).json()["model_version_status"][0]["version"] == "10"
        assert (await client.post("/v1/models/m/versions/9:predict", json=ROW)).status_code == 404
        (tmp_path / "10").rename(tmp_path / "withdrawn")
        await until(lambda: factors[-1] == 2)
        finished = True


@pytest.mark.posix
async def test_a_version_with_a_link_to_nothing_in_it_is_picked_up(models, tmp_path):
    shutil.copytree(models / "times_two", tmp_path / "1")
    async with create_app({"m": tmp_path}, poll_interval=0.01) as app, hypercorn_client(app) as client:
        shutil.copytree(models / "times_three", tmp_path / "next")
        (tmp_path / "next/notes").symlink_to("gone")
        (tmp_path / "next").rename(tmp_path / "2")
        await poll(client, "/v1/models/m/versions/2", lambda response: response.is_success)


async def test_a_deadline_that_passes_before_the_run_is_504(models):
    async with create_app({"m": models / "times_two"}, timeout=1e-9) as app, hypercorn_client(app) as client:
        assert (await client.post(PREDICT, json=ROW)).status_code == 504


@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 2), (3, 1, -1)])
def test_a_large_output_with_nan_holds_the_gil_only_for_small_pieces(monkeypatch, shape):
    array = np.arange(90_000, dtype=np.float32)
    array[[0, 50_000, -1]] = np.nan, np.inf, -np.inf
    array, text = array.reshape(shape), np.array("null" * 20_000, object)
    sizes, to_lists = [], json_text.to_lists
    monkeypatch.setattr(json_text, "to_lists", lambda piece: sizes.append(piece.size) or to_lists(piece))
    written = json.loads(json_text.serialize({"y": array, "rows": [{"y": array}], "text": text}))
    np.testing.assert_equal(written, {"y": array, "rows": [{"y": array}], "text": text.item()})
    assert max(sizes) < 15_000


async def test_a_path_to_one_version_stays_at_it(models, tmp_path):
    for name in "pinned", "following":
        shutil.copytree(models / "times_two", tmp_path / name / "1")
    app = create_app({"m": tmp_path / "pinned/1", "following": tmp_path / "following"}, poll_interval=0.01)
    async with app, hypercorn_client(app) as client:
        for name in "pinned", "following":
            shutil.copytree(models / "times_three", tmp_path / name / "2")
        await poll(client, "/v1/models/following/versions/2", lambda response: response.is_success)
        assert (await client.post(PREDICT, json=ROW)).json() == {"predictions": [[2, 4]]}


async def test_a_name_stays_text_in_urls_and_metrics(models):
    name = 'é "q"} \\n'
    async with hypercorn_client(create_app({name: models / "times_two"})) as client:
        assert (await client.get("/v1/models/%C3%A9%20%22q%22%7D%20%5Cn")).status_code == 200
        assert metric((await client.get("/metrics")).text, "aiotf_request_seconds_count", model=name) == 1


async def test_one_model_that_does_not_load_closes_the_others(models, tmp_path):
    before = aiotf.live_handles().get("session", 0)
    app = create_app({"good": models / "times_two", "bad": tmp_path})
    with pytest.raises(aiotf.errors.NotFoundError):
        await app.__aenter__()
    assert aiotf.live_handles().get("session", 0) == before


@needs_shared_models
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_other_projects_models():
    names = "two_versions", "half_plus_two_tf2", "half_plus_three", "counter", "guesslang"
    async with hypercorn_client(create_app({name: SHARED_MODELS / name for name in names})) as client:

        async def post(path, **request):
            return (await client.post(f"/v1/models/{path}", json=request)).json()

        assert await post("two_versions/versions/124:predict", instances=[2.0]) == {"predictions": [3.0]}
        assert await post("half_plus_two_tf2:predict", inputs={}) == {"outputs": [2.0]}
        examples = [{"x": 1.0}, {"x": 2.0}]
        regress = await post("half_plus_three:regress", signature_name="tensorflow/serving/regress", examples=examples)
        assert regress == {"results": [3.5, 4.0]}
        assert await post("counter:predict", signature_name="incr_counter_by", inputs=3) == {"outputs": 3.0}
        source = (
            "import os\n\ndef main():\n    for name in os.listdir():\n        print(name)\n\nif __name__ == '__main__':"
        )
        guess = await post("guesslang:predict", signature_name="predict", instances=[source])
        assert guess["predictions"][0]["classes"] == ["py"]


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        ({}, {}, "one or more names"),
        ("path", {}, "one or more names"),
        ({"a/b": "path"}, {}, "cannot name a model"),
        ({"a\nb": "path"}, {}, "cannot name a model"),
        ({"m": 3}, {}, "Model or a path"),
        ({"m": "path"}, {"timeout": 0}, "timeout must be"),
        ({"m": "path"}, {"max_pending": "9"}, "max_pending must be"),
        ({"m": "path"}, {"batchng": None}, "'batchng'"),
    ],
)
def test_bad_settings_are_refused_at_once(models, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        create_app(models, **options)


def test_type_checkers_know_every_keyword_of_loading():
    keywords = {
        name for load in (aiotf.Model.load, aiotf.Model.from_graph) for name in inspect.signature(load).parameters
    }
    assert LoadOptions.__annotations__.keys() == keywords - {"path", "graph", "timeout"}


def test_a_missing_extra_is_named():
    finished = run_python("import sys; sys.modules['orjson'] = None; import aiotf.serving", exit_code=1)
    assert finished.stderr.endswith(
        "Serving needs the package orjson, which aiotf's `serve` extra brings. "
        "In a clone of aiotf, run `pip install '.[serve]'`.\n"
    )
