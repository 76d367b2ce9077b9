"""Which versions serve, whatever happens in a model's folder. Polls are made by hand, so nothing waits."""

import logging
import os
import shutil

import anyio
import pytest

import aiotf
from aiotf import errors
from aiotf.serving import ModelConfig, create_app
from tests.support import until
from tests.support.serving import FOREVER, direct_client, factor_of, metric, serving_versions, settle

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def add(models, tmp_path):
    """Copies in a version that multiplies by 2 or 3."""

    def add(number, factor):
        return shutil.copytree(models / {2: "times_two", 3: "times_three"}[factor], tmp_path / str(number))

    return add


def replace(path, make):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    make(path)


DAMAGES = {
    "a file for variables": lambda folder: replace(folder / "variables", lambda path: path.write_text("no")),
    "a loop of links": lambda folder: replace(folder / "variables", lambda path: path.symlink_to(path)),
    "a pipe for the graph": lambda folder: replace(folder / "saved_model.pb", lambda path: os.mkfifo(path)),
    "a pipe for the index": lambda folder: replace(folder / "variables/variables.index", lambda path: os.mkfifo(path)),
    "a cut graph": lambda folder: os.truncate(folder / "saved_model.pb", 100),
    "nothing in it": lambda folder: replace(folder, os.mkdir),
    "no permission": lambda folder: (folder / "variables").chmod(0),
}


@pytest.mark.posix
@pytest.mark.parametrize("damage", DAMAGES)
async def test_a_broken_version_is_passed_over_while_serving_and_at_the_start(add, tmp_path, damage, caplog):
    (tmp_path / "probe").touch(0)
    if damage == "no permission" and os.access(tmp_path / "probe", os.R_OK):
        pytest.skip("this user may read anything")
    add(1, 2)
    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        DAMAGES[damage](add(3, 3))
        await settle(app)
        await settle(app)
        assert (await factor_of(client, "m"), (await client.get("/health")).status_code) == (2, 200)
        assert metric((await client.get("/metrics")).text, "aiotf_failed_reloads_total") == 1
        assert f"{tmp_path / '3'} did not load" in caplog.text
        add(2, 3)
        await settle(app)
        assert (await serving_versions(client, "m"), await factor_of(client, "m")) == ([2], 3)
    async with direct_client(create_app({"m": tmp_path})) as client:
        assert await serving_versions(client, "m") == [2]


@pytest.mark.posix
async def test_strays_in_the_folder_are_ignored(add, tmp_path):
    folder = add(1, 2)
    for name in "a", "b":
        (folder / "variables" / name).symlink_to(folder / "variables")
    (tmp_path / "7").write_text("a file")
    (tmp_path / "8").symlink_to("gone")
    add(2**63, 3)
    async with direct_client(create_app({"m": tmp_path})) as client:
        assert await serving_versions(client, "m") == [1]


async def test_a_version_without_a_signature_replaces_none_that_has_one(add, deployments, tmp_path):
    add(1, 2)
    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        shutil.copytree(deployments / "no_signature", tmp_path / "2")
        await settle(app)
        await settle(app)
        assert (await serving_versions(client, "m"), await factor_of(client, "m")) == ([1], 2)
    async with direct_client(create_app({"m": tmp_path})) as client:
        assert await serving_versions(client, "m") == [1]


async def test_a_version_that_breaks_a_signature_replaces_none_in_which_it_runs(deployments, tmp_path, caplog):
    shutil.copytree(deployments / "second_runs", tmp_path / "1")
    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        shutil.copytree(deployments / "second_cannot_run", tmp_path / "2")
        await settle(app)
        assert (await serving_versions(client, "m"), "cannot run 'second'" in caplog.text) == ([1], True)


async def test_a_frozen_graph_is_served_and_read_again_when_it_changes(tmp_path):
    def freeze(factor):
        graph = aiotf.Graph()
        graph.op("Mul", graph.placeholder("float32", (None, 2), name="x"), graph.constant(factor), name="y")
        (tmp_path / "m.pb").write_bytes(graph.to_graph_def())

    freeze(2.0)
    app = create_app({"m": tmp_path / "m.pb"}, inputs={"x": "x:0"}, outputs={"y": "y:0"}, poll_interval=None)
    async with direct_client(app) as client:
        assert await factor_of(client, "m/versions/1") == 2
        freeze(3.0)
        await settle(app)
        assert await factor_of(client, "m") == 3


async def test_each_version_is_warmed_up_unless_that_is_turned_off(add, tmp_path, caplog):
    records = add(1, 2).parent / "2/assets.extra/tf_serving_warmup_requests"
    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        add(2, 3)
        records.parent.mkdir()
        records.write_text("These are no records.")
        await settle(app)
        assert (await serving_versions(client, "m"), records.name in caplog.text) == ([1], True)
    async with direct_client(create_app({"m": tmp_path}, warmup=None)) as client:
        assert await serving_versions(client, "m") == [2]


async def test_a_version_with_a_damaged_warm_up_file_serves_only_if_no_other_can(add, tmp_path, caplog):
    for number in 2, 3:
        (add(number, 3) / "assets.extra").mkdir()
        (tmp_path / f"{number}/assets.extra/tf_serving_warmup_requests").write_text("These are no records.")
    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        await settle(app)
        assert (await serving_versions(client, "m"), "serves version 3 cold" in caplog.text) == ([3], True)
    add(1, 2)
    async with direct_client(create_app({"m": tmp_path})) as client:
        assert await serving_versions(client, "m") == [1]


async def test_a_process_that_inherits_versions_serves_those_or_none(add, tmp_path):
    add(1, 2)
    async with create_app({"m": tmp_path}) as first:
        serving = first._catalog.serving()
    add(2, 3)
    (second := create_app({"m": tmp_path}, poll_interval=None))._catalog.inherit(serving)
    async with direct_client(second) as client:
        assert await serving_versions(client, "m") == [1]
        await settle(second)
        assert await serving_versions(client, "m") == [2]
    (tmp_path / "1/variables/more").touch()
    (third := create_app({"m": tmp_path}))._catalog.inherit(serving)
    with pytest.raises(errors.FailedPreconditionError, match="has changed since the other workers"):
        await third.__aenter__()


async def test_an_emptied_folder_changes_nothing(add, tmp_path):
    add(1, 2)
    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        shutil.rmtree(tmp_path)
        await settle(app)
        assert await factor_of(client, "m") == 2


@pytest.mark.parametrize("given", ["", "1"], ids=["a folder of versions", "one version"])
async def test_a_vocabulary_that_was_half_copied_is_read_again(deployments, tmp_path, given, caplog):
    caplog.set_level(logging.INFO, "aiotf.serving")
    words = shutil.copytree(deployments / "vocabulary", tmp_path / "1") / "assets/words.txt"
    words.write_text("zero\none\n")
    async with direct_client(app := create_app({"m": tmp_path / given}, poll_interval=None)) as client:

        async def ids():
            return (await client.post("/v1/models/m:predict", json={"instances": ["one", "three"]})).json()

        assert await ids() == {"predictions": [1, -1]}
        words.write_text("zero\none\ntwo\nthree\n")
        await settle(app)
        assert await ids() == {"predictions": [1, 3]}
        (tmp_path / "1/notes.log").write_text("no part of the model")
        await settle(app)
        assert caplog.text.count("now serves") == 1
        assert metric((await client.get("/metrics")).text, "aiotf_request_seconds_count") == 2


async def test_a_request_keeps_its_version_through_a_switch(add, tmp_path):
    add(1, 2)
    body = b'{"instances": [%b[1, 1]]}' % (b"[1, 1], " * 20_000)  # so large that it is parsed on a thread
    answers = []

    async def ask():
        answers.append(await client.post("/v1/models/m/versions/1:predict", content=body))

    async with direct_client(app := create_app({"m": tmp_path}, poll_interval=None)) as client:
        await ask()
        lane = aiotf.serving._requests.limits._lanes.get()[0]
        async with anyio.create_task_group() as group, lane:
            group.start_soon(ask)
            await until(lambda: lane.statistics().tasks_waiting)
            add(2, 3)
            await settle(app)
            assert (await serving_versions(client, "m"), aiotf.live_handles()["session"]) == ([2], 2)
        assert answers[1].json()["predictions"][0] == [2, 2]
        await settle(app)
        assert aiotf.live_handles()["session"] == 1


async def test_a_given_model_that_is_reloaded_does_not_answer_for_its_old_version(add, tmp_path):
    add(1, 2)
    body = b'{"instances": [%b[1, 1]]}' % (b"[1, 1], " * 20_000)
    answers = []

    async def ask():
        answers.append(await client.post("/v1/models/m/versions/1:predict", content=body))

    async with await aiotf.Model.load(tmp_path) as model, direct_client(create_app({"m": model})) as client:
        await ask()
        lane = aiotf.serving._requests.limits._lanes.get()[0]
        async with anyio.create_task_group() as group, lane:
            group.start_soon(ask)
            await until(lambda: lane.statistics().tasks_waiting)
            await model.reload(add(2, 3))
        assert [answer.status_code for answer in answers] == [200, 404]
        assert await factor_of(client, "m/versions/2") == 3
        await model.aclose()
        for path in "/health", "/v1/models/m":
            assert (await client.get(path)).status_code == 503
        assert (await client.post("/v1/models/m:predict", json={"inputs": [[1, 1]]})).status_code == 503


@pytest.mark.parametrize(
    ("policy", "before", "after"),
    [
        ({}, [3], [4]),
        ({"latest": 2}, [3, 2], [4, 3]),
        ({"versions": "all"}, [3, 2, 1], [4, 3, 2]),
        ({"versions": [1, 2, 4]}, [2, 1], [4, 2]),
    ],
)
async def test_policies(add, tmp_path, policy, before, after):
    for number in 1, 2, 3:
        add(number, 2)
    async with direct_client(app := create_app({"m": ModelConfig(tmp_path, **policy)}, poll_interval=None)) as client:
        assert await serving_versions(client, "m") == before
        add(4, 3)
        shutil.rmtree(tmp_path / "1")
        await settle(app)
        assert (await serving_versions(client, "m"), await factor_of(client, "m")) == (after, 3)
        assert aiotf.live_handles()["session"] == len(after)


async def test_labels(add, tmp_path):
    add(1, 2), add(2, 3)
    config = ModelConfig(tmp_path, versions="all", labels={"stable": 1, "canary": 2, "next": 3})
    async with direct_client(create_app({"m": config})) as client:
        paths = "m", "m/versions/1", "m/labels/stable", "m/labels/canary"
        assert [await factor_of(client, path) for path in paths] == [3, 2, 2, 3]
        assert await serving_versions(client, "m/labels/stable") == [1]
        assert (await client.get("/v1/models/m/labels/stable/metadata")).json()["model_spec"]["version"] == "1"
        for label, cause in ("next", "serves version 2 and 1, not 3"), ("Stable", "no label 'Stable'"):
            response = await client.get(f"/v1/models/m/labels/{label}")
            assert (response.status_code, cause in response.json()["error"]) == (404, True)


async def test_a_label_whose_version_is_superseded_gets_a_warning(add, tmp_path, caplog):
    add(1, 2)
    app = create_app({"m": ModelConfig(tmp_path, labels={"stable": 1})}, poll_interval=None)
    async with direct_client(app) as client:
        add(2, 3)
        await settle(app)
        assert (await client.get("/v1/models/m/labels/stable")).status_code == 404
    assert "['stable'] of 'm' now get 404" in caplog.text


async def test_each_model_may_have_its_own_settings(models):
    own = ModelConfig(models / "assorted", timeout=0.05, batching=None)
    app = create_app({"own": own, "usual": models / "times_two"}, timeout=None, batching=aiotf.Batching(2))
    async with direct_client(app) as client:
        assert (await client.post("/v1/models/own:predict", json=FOREVER)).status_code == 504
        assert await factor_of(client, "usual") == 2
        metrics = (await client.get("/metrics")).text
    assert [metric(metrics, "aiotf_batch_rows_count", model=name) for name in ("own", "usual")] == [0, 1]


async def test_calls_feed_the_histograms_across_versions_and_the_callers_own_hook(add, tmp_path):
    add(1, 2)
    calls = []
    async with direct_client(app := create_app({"m": tmp_path}, on_call=calls.append, poll_interval=None)) as client:
        await factor_of(client, "m")
        add(2, 3)
        await settle(app)
        await factor_of(client, "m")
        metrics = (await client.get("/metrics")).text
    assert metric(metrics, "aiotf_run_seconds_count") == len(calls) == 2
    for kind in "wait", "run":
        seconds = [getattr(call, f"{kind}_time") for call in calls]
        assert metric(metrics, f"aiotf_call_{kind}_seconds_sum", model="m") == pytest.approx(sum(seconds))
        for bound in "0.001", "0.01", "+Inf":
            expected = sum(each <= float(bound) for each in seconds)
            assert metric(metrics, f"aiotf_call_{kind}_seconds_bucket", le=bound) == expected


async def test_a_start_without_any_of_the_named_versions_fails(add, tmp_path):
    add(1, 2)
    with pytest.raises(errors.NotFoundError, match=r"holds the versions \[1\], and none of \[5\]"):
        await create_app({"m": ModelConfig(tmp_path, versions=[5])}).__aenter__()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"latest": 0}, "from 1 up"),
        ({"latest": 2, "versions": [1]}, "not both"),
        ({"versions": 2}, "must list"),
        ({"versions": []}, "must list"),
        ({"versions": "12"}, "must list"),
        ({"versions": [-1]}, "from 0 up"),
        ({"versions": [1], "labels": {"stable": 2}}, "is for version 2"),
        ({"labels": {"a/b": 1}}, "cannot name a version"),
        ({"labels": {"a": "1"}}, "whole number"),
        ({"max_pending": 0}, "above 0"),
        ({"max_body_bytes": 1}, "'max_body_bytes'"),
    ],
)
def test_a_bad_model_config_is_refused_at_once(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ModelConfig("path", **options)
