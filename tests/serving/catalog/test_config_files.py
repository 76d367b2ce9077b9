"""TF Serving's model config and batching parameters, read at the start and followed afterwards."""

import shutil

import anyio
import pytest

import aiotf
from aiotf import errors
from aiotf.serving import create_app
from aiotf.serving._catalog.config_files import read_batching
from tests.support import until
from tests.support.serving import direct_client, factor_of, metric, serving_versions, settle

pytestmark = pytest.mark.anyio


def entry(name="m", path="m", more=""):
    return f"config {{ name: '{name}' base_path: '{path}' model_platform: 'tensorflow' {more} }}"


def listing(*entries):
    return "model_config_list {\n" + "\n".join(entries) + "\n}\n"


def pinned(stable, *versions):
    specific = " ".join(f"versions: {number}" for number in versions)
    label = f"version_labels {{ key: 'stable' value: {stable} }}"
    return entry(more=f"model_version_policy {{ specific {{ {specific} }} }} {label}")


@pytest.fixture
def file(models, tmp_path):
    """Beside it, the model m has a version 1 that doubles and a version 2 that triples."""
    shutil.copytree(models / "times_two", tmp_path / "m/1")
    shutil.copytree(models / "times_three", tmp_path / "m/2")
    return tmp_path / "models.config"


async def test_a_file_as_people_write_it(file, caplog):
    text = f"""\ufeff# Saved on Windows.
        model_config_list: {{
          config: {{ name: "all", base_path: "{file.parent.as_posix()}/m/", model_type: TENSORFLOW,
                     model_version_policy: {{ all: {{}} }} }},
          config {{ name: "two" base_path: "m" model_version_policy {{ latest {{ num_versions: 2 }} }}
                    version_labels {{ key: "old" value: 1 }} }}
          config {{ name: "one" base_path: "m" model_version_policy {{ latest {{}} }}
                    logging_config {{
                      sampling_config {{ per_task_sampling_configs: [{{ dc: "a}}" task_index: 1 }}] }}  # }}
                      custom_logging_config: < [type.googleapis.com/own.Logging] {{ topic: '\\'{{' }} >
                    }} }}
          config {{ name: "first" base_path: "m" model_version_policy {{ specific {{ versions: [1] }} }} }}
        }}"""
    file.write_bytes(text.replace("\n", "\r\n").encode())
    async with direct_client(create_app(model_config_file=file)) as client:
        versions = [await serving_versions(client, name) for name in ("all", "two", "one", "first", "two/labels/old")]
    assert versions == [[2, 1], [2, 1], [2], [1], [1]]
    assert "logging_config of 'one' has no effect" in caplog.text


async def test_a_canary_rollout_drops_no_request(file):
    file.write_text(listing(pinned(1, 1), entry("retired")))
    factors = []

    async def keep_asking():
        while not finished:
            factors.append(await factor_of(client, "m/labels/stable"))

    app = create_app(model_config_file=file, poll_interval=None)
    async with direct_client(app) as client, anyio.create_task_group() as group:
        finished = False
        for _ in range(3):
            group.start_soon(keep_asking)
        first = app._catalog.find("m").versions()[1]
        file.write_text(listing(pinned(1, 1, 2), entry("added")))
        await settle(app)
        assert app._catalog.find("m").versions()[1] is first, "a version that stays is not loaded again"
        assert (set(factors), await factor_of(client, "m"), await factor_of(client, "added")) == ({2}, 3, 3)
        assert (await client.get("/v1/models/retired")).status_code == 404
        file.write_text(listing(pinned(2, 2)))
        await settle(app)
        await until(lambda: factors[-3:] == [3, 3, 3])
        await settle(app)
        assert (await serving_versions(client, "m"), aiotf.live_handles()["session"]) == ([2], 1)
        finished = True


BAD_TEXTS = [
    ("", "has no model_config_list"),
    (listing(entry())[:-3], "not a ModelServerConfig"),
    (listing(entry(more="base_pth: 'x'")), 'no field named "base_pth"'),
    (listing(entry(more="logging_config {\n a: 1\n } base_pth: 'x'")), "text form: 4:"),
    (listing(entry(more="logging_config { a {")), "Expected"),
    (listing(entry(), entry()), "listed twice"),
    (listing(entry("a/b")), "cannot name a model"),
    (listing(entry(path="")), "no base_path"),
    (listing(entry(path=r"C:\new")), "Write a backslash twice"),
    (listing(entry().replace("tensorflow", "onnx")), "only model_platform"),
    (listing(pinned(3, 1, 2)), "is for version 3"),
    (listing(pinned(1)), "one or more numbers"),
    (listing(entry(more="model_version_policy { all {} latest {} }")), "oneof"),
    ("\udcff", "not UTF-8"),
]


@pytest.mark.parametrize(("text", "cause"), BAD_TEXTS, ids=[cause for _, cause in BAD_TEXTS])
def test_a_bad_file_is_refused_at_the_start(tmp_path, text, cause):
    (tmp_path / "config").write_text(text, errors="surrogateescape")
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        create_app(model_config_file=tmp_path / "config")


async def test_a_bad_change_is_logged_once_and_changes_nothing(file, caplog):
    file.write_text(listing(pinned(1, 1)))
    unservable = [
        (listing(pinned(2, 2), entry("other", "absent")), "no model at"),
        (listing(pinned(2, 2, 9)), "Version 9 of 'm' is not in"),
        (listing(entry(more="version_labels { key: 'stable' value: 7 }")), "label 'stable' of 'm' is for version 7"),
        (None, "Cannot read"),
    ]
    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        for text, cause in BAD_TEXTS + unservable:
            caplog.clear()
            file.unlink() if text is None else file.write_text(text, errors="surrogateescape")
            await settle(app)
            await settle(app)
            assert [cause in message for message in caplog.messages] == [True], caplog.text
            assert (await serving_versions(client, "m"), await factor_of(client, "m/labels/stable")) == ([1], 2)
            assert aiotf.live_handles()["session"] == 1


async def test_a_change_waits_for_the_version_that_it_names(file):
    file.write_text(listing(pinned(1, 1)))
    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        file.write_text(listing(pinned(3, 3)))
        await settle(app)
        assert await factor_of(client, "m/labels/stable") == 2
        shutil.copytree(file.parent / "m/2", file.parent / "m/3")
        await settle(app)
        assert await factor_of(client, "m/labels/stable") == 3
        assert metric((await client.get("/metrics")).text, "aiotf_model_version") == 3


async def test_a_version_that_was_refused_stays_refused_through_changes(deployments, tmp_path, caplog):
    shutil.copytree(deployments / "second_runs", tmp_path / "m/1")
    (file := tmp_path / "models.config").write_text(listing(entry()))
    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        shutil.copytree(deployments / "second_cannot_run", tmp_path / "m/2")
        await settle(app)
        for changed, is_applied in [
            (entry(more="model_version_policy { all {} }"), True),
            (entry(more="version_labels { key: 'stable' value: 1 }"), True),
            (pinned(2, 2), False),
            (entry(path="m/2"), False),
        ]:
            caplog.clear()
            file.write_text(listing(changed))
            await settle(app)
            await settle(app)
            assert (await serving_versions(client, "m"), aiotf.live_handles()["session"]) == ([1], 1)
            assert ("cannot run 'second'" in caplog.text, "not applied" not in caplog.text) == (True, is_applied)


@pytest.mark.parametrize("is_removed", [False, True], ids=["spoilt", "removed"])
async def test_a_change_keeps_a_version_that_could_not_be_loaded_again(file, is_removed):
    file.write_text(listing(entry()))
    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        shutil.rmtree(file.parent / ("m" if is_removed else "m/2/variables"))
        await settle(app)
        file.write_text(listing(entry(more="version_labels { key: 'stable' value: 2 }")))
        await settle(app)
        await settle(app)
        assert (await serving_versions(client, "m"), await factor_of(client, "m/labels/stable")) == ([2], 3)


async def test_a_slow_change_takes_back_no_version(file, monkeypatch):
    """A version comes when the new config of m has loaded, and that of another model has not."""
    file.write_text(listing(entry()))
    seen = []

    async def load_slowly(*arguments):
        monkeypatch.undo()
        shutil.copytree(file.parent / "m/1", file.parent / "m/3")
        await settle(app)
        seen.extend(await serving_versions(client, "m"))
        return await loader.load(*arguments)

    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        monkeypatch.setattr(loader := app._catalog._loader, "load", load_slowly)
        file.write_text(listing(entry(more="version_labels { key: 'stable' value: 2 }"), entry("other", "m/1")))
        for _ in range(2):
            await settle(app)
            seen.extend(await serving_versions(client, "m"))
    assert seen == [2, 2, 3]


@pytest.mark.parametrize("made", ["", "late", "late/1"], ids=["no folder", "an empty one", "an empty version"])
async def test_a_listed_model_that_is_not_there_is_served_when_it_comes(file, made, caplog):
    (file.parent / made).mkdir(parents=True, exist_ok=True)
    file.write_text(listing(entry("late", "late"), entry()))
    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        assert "'late' will be served when it comes" in caplog.text
        file.write_text(listing(entry("late", "late", "model_version_policy { all {} }"), entry(), entry("added")))
        await settle(app)
        statuses = [(await client.get(path)).status_code for path in ("/health", "/v1/models/added", "/v1/models/late")]
        assert statuses == [200, 200, 503]
        shutil.copytree(file.parent / "m/1", file.parent / "late/1", dirs_exist_ok=True)
        assert (await client.get("/v1/models/late")).status_code == 503, "the copy may still be under way"
        await settle(app)
        assert await factor_of(client, "late") == 2


async def test_a_start_fails_if_no_listed_model_is_there_or_one_is_damaged(file):
    file.write_text(listing(entry("late", "late")))
    with pytest.raises(errors.NotFoundError):
        await create_app(model_config_file=file).__aenter__()
    (file.parent / "m/2/saved_model.pb").write_text("damaged")
    file.write_text(listing(entry("good", "m/1"), entry("bad", "m/2")))
    with pytest.raises(errors.Error, match=r"saved_model\.pb"):
        await create_app(model_config_file=file).__aenter__()


async def test_max_pending_holds_through_a_change(file):
    file.write_text(listing(entry()))
    app = create_app(model_config_file=file, max_pending=1, batching=aiotf.Batching(2, 60), poll_interval=None)
    async with direct_client(app) as client, anyio.create_task_group() as group:
        group.start_soon(factor_of, client, "m")
        await until(lambda: app._catalog.find("m")._pending["m"])
        file.write_text(listing(pinned(2, 2)))
        await settle(app)
        response = await client.post("/v1/models/m/labels/stable:predict", json={"instances": [[1, 1]]})
        assert (response.status_code, "1 requests pending" in response.text) == (503, True)
        group.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", aiotf.Batching(1000)),
        ("max_batch_size { value: 8 } batch_timeout_micros { value: 5000 }", aiotf.Batching(8, 0.005)),
        (
            "max_batch_size { value: 8 } allowed_batch_sizes: 2 allowed_batch_sizes: 8",
            aiotf.Batching(8, allowed_sizes=[2, 8]),
        ),
        (
            "max_batch_size { value: 99 } enable_large_batch_splitting { value: true } "
            "max_execution_batch_size { value: 4 }",
            aiotf.Batching(4),
        ),
    ],
)
def test_batching_parameters(tmp_path, text, expected):
    (tmp_path / "batching").write_text(text)
    assert read_batching(tmp_path / "batching") == expected


async def test_a_batching_file_takes_effect_and_says_what_it_ignores(models, tmp_path, caplog):
    file = tmp_path / "batching"
    file.write_text("max_batch_size { value: 2 } num_batch_threads { value: 8 } pad_variable_length_inputs: true")
    async with direct_client(create_app({"m": models / "times_two"}, batching_parameters_file=file)) as client:
        await client.post("/v1/models/m:predict", json={"instances": [[1, 2]] * 6})
        assert metric((await client.get("/metrics")).text, "aiotf_batch_rows_count") == 3
    assert "no effect in aiotf: num_batch_threads, pad_variable_length_inputs" in caplog.text
    for text, cause in ("max_batch_size: 8", "not a BatchingParameters"), ("max_batch_size {}", "wrong batch size"):
        file.write_text(text)
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            create_app({"m": "path"}, batching_parameters_file=file)
