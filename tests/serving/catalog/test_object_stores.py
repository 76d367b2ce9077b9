"""Models in an object store, which is a MinIO server on loopback."""

import contextlib
import threading

import httpx
import pytest

from aiotf import errors
from aiotf.serving import create_app
from tests.support import block_until
from tests.support.s3 import bucket, minio  # noqa: F401
from tests.support.serving import (
    aiotf_serve,
    direct_client,
    factor_of,
    metric,
    serving_versions,
    settle,
    starting_server,
)

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(bucket, models):  # noqa: F811
    bucket.upload(models / "times_two", "m/1")
    return bucket


@contextlib.contextmanager
def outage(store):
    store.relay.down = True
    yield
    store.relay.down = False


async def test_versions_are_followed_and_an_outage_unloads_nothing(store, models, caplog):
    async with direct_client(app := create_app({"m": f"{store.url}/m/"}, poll_interval=None)) as client:
        store.upload(models / "times_three", "m/2")
        with outage(store):
            await settle(app)
        assert (await factor_of(client, "m"), (await client.get("/health")).status_code) == (2, 200)
        assert ["will keep trying" in message for message in caplog.messages] == [True]
        await settle(app)
        assert (await serving_versions(client, "m"), await factor_of(client, "m")) == ([2], 3)
        store.put("m/3/saved_model.pb", b"damaged")
        store.put(f"m/{2**63}/saved_model.pb", b"no version")
        await settle(app)
        assert (await serving_versions(client, "m"), f"{store.url}/m/3 did not load" in caplog.text) == ([2], True)
        store.delete("m/2")
        await settle(app)
        assert await serving_versions(client, "m") == [1]
        store.delete("m")
        await settle(app)
        assert await factor_of(client, "m") == 2


async def test_a_download_that_is_cut_does_not_count_against_its_version(store, models):
    async with direct_client(app := create_app({"m": f"{store.url}/m"}, poll_interval=None)) as client:
        store.upload(models / "times_three", "m/2")
        store.put("m/2/assets/large", bytes(2 * store.relay.LARGE))
        store.relay.on_large_reply = lambda: True
        await settle(app)
        assert await serving_versions(client, "m") == [1]
        store.relay.on_large_reply = lambda: False
        await settle(app)
        assert await serving_versions(client, "m") == [2]
        assert metric((await client.get("/metrics")).text, "aiotf_failed_reloads_total") == 0


async def test_a_config_starts_and_changes_through_outages(store, models, tmp_path):
    def write(**paths):
        entries = "".join(f"config {{ name: '{name}' base_path: '{path}' }}" for name, path in paths.items())
        file.write_text(f"model_config_list {{ {entries} }}")

    file = tmp_path / "models.config"
    write(local=models / "times_three", m=f"{store.url}/m")
    store.relay.down = True
    async with direct_client(app := create_app(model_config_file=file, poll_interval=None)) as client:
        assert (await factor_of(client, "local"), (await client.get("/v1/models/m")).status_code) == (3, 503)
        write(m=f"{store.url}/m", pinned=f"{store.url}/m/1")
        with outage(store):
            await settle(app)
        assert await factor_of(client, "local") == 3
        await settle(app)
        assert [await factor_of(client, name) for name in ("m", "pinned")] == [2, 2]
    with pytest.raises(errors.InvalidArgumentError, match="must be a local path"):
        create_app(model_config_file=f"{store.url}/models.config")


@pytest.mark.posix
def test_workers_follow_a_url(store, models):
    with aiotf_serve(f"{store.url}/m", "--workers=2") as (process, url):
        assert url.endswith("/v1/models/m")
        store.upload(models / "times_three", "m/2")
        block_until(lambda: httpx.get(f"{url}/versions/2", trust_env=False, timeout=60).is_success)
        process.terminate()
        assert (process.wait(60), "Traceback" in process.stderr.read()) == (0, False)


@pytest.mark.posix
def test_workers_that_are_ended_during_a_download_leave_no_files(store, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    store.put("m/1/assets/large", bytes(2 * store.relay.LARGE))
    is_downloading, has_exited = threading.Event(), threading.Event()
    store.relay.on_large_reply = lambda: is_downloading.set() or has_exited.wait(120)
    with starting_server(f"{store.url}/m", "--port=0", "--workers=2") as process:
        assert is_downloading.wait(120)
        process.terminate()
        assert (process.wait(60), process.stderr.read(), list(temporary.iterdir())) == (0, "", [])
    has_exited.set()
