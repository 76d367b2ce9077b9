"""Models at s3:// URLs, on a real S3 server, and at gs:// URLs, on a stand-in for that store's API."""

import http.server
import json
import os
import pickle
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._loading import object_stores
from aiotf._loading.remote_models import list_model_files, list_versions
from aiotf._loading.urls import require_location
from tests.support import calls, until
from tests.support.s3 import bucket as bucket
from tests.support.s3 import minio as minio

pytestmark = pytest.mark.anyio


def test_a_url_keeps_its_spelling():
    for given in "s3://bucket/models/3", "S3://bucket/models/3/", Path("s3://bucket/models/3"):
        url = require_location("path", given)
        assert (str(url), url.name, str(url.parent)) == ("s3://bucket/models/3", "3", "s3://bucket/models")
        assert require_location("path", url) == pickle.loads(pickle.dumps(url)) == url


async def test_the_highest_version_loads_and_a_reload_looks_again(bucket, awkward, temporary):
    bucket.upload(awkward / "cudnn_second", "m/9")
    bucket.upload(awkward / "plain", "m/10")
    bucket.put("m/11/variables/variables.index", b"an upload that has only begun")
    bucket.put("m/10/variables/", b"")
    async with await aiotf.Model.load(f"{bucket.url}/m") as model:
        assert (str(model.path), (await model.predict([0]))["y"]) == (f"{bucket.url}/m/10", 1)
        assert not os.listdir(temporary)
        bucket.upload(awkward / "cudnn_second", "m/12")
        with pytest.raises(errors.FailedPreconditionError, match=f"{bucket.url}/m/12 cannot run 'second'"):
            await model.reload()
        bucket.upload(awkward / "xla", "m/13")
        await model.reload()
        assert model.path.name == "13"
        await model.reload(f"{bucket.url}/m/10/saved_model.pb")
        assert model.path.name == "10"
    assert not os.listdir(temporary)


@pytest.mark.slow
async def test_assets_stay_until_the_model_closes(bucket, trained, temporary, monkeypatch):
    monkeypatch.setattr(object_stores, "_CHUNK_BYTES", 50_001)
    bucket.upload(trained / "learner", "a [1]*")
    async with (
        await aiotf.Model.load(f"{bucket.url}/a [1]*") as model,
        await aiotf.Model.load(trained / "learner") as local,
    ):
        assert (await model.predict(["b"]))["file"] == b"a\nb\n"
        assert [path.name for path in temporary.rglob("*") if path.is_file()] == ["words.txt"]
        answers = [await each.predict(np.ones((1, 300)), signature="project") for each in (model, local)]
        np.testing.assert_equal(*answers)
    assert not os.listdir(temporary)


@pytest.mark.slow
async def test_a_graph_and_a_checkpoint_open_too(bucket, trained, temporary):
    x, answers = pickle.loads((trained / "answers.pickle").read_bytes())
    bucket.upload(trained / "resource", "paper")
    names = {"inputs": {"x": "x:0"}, "outputs": {"y": "y:0"}, "defaults": {"keep_prob": 1}}
    for name in "model.ckpt-3.meta", "model.ckpt-3":
        async with await aiotf.Model.from_graph(f"{bucket.url}/paper/{name}", **names) as model:
            np.testing.assert_allclose((await model.predict(x))["y"], answers["resource"], rtol=1e-5)
    async with await aiotf.Model.from_graph(f"{bucket.url}/paper/graph.pb", **names, init="w/Assign", diagnose=False):
        assert not os.listdir(temporary)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "cancelled", "timeout", "replaced", "outage"])
async def test_a_download_that_fails_leaves_nothing_and_replaces_nothing(bucket, awkward, trained, temporary, fault):
    bucket.upload(awkward / "plain", "m/1")
    halfway, release = threading.Event(), threading.Event()

    def on_large_reply():
        halfway.set()
        if fault == "replaced":
            bucket.put("m/2/assets/words.txt", b"c\nd\n")
        elif fault != "cut":
            release.wait(60)
        return fault != "replaced"

    async with await aiotf.Model.load(f"{bucket.url}/m") as model, calls() as start:
        bucket.upload(trained / "learner", "m/2")
        bucket.relay.on_large_reply, bucket.relay.down = on_large_reply, fault == "outage"
        reload = await start(model.reload, timeout=1 if fault == "timeout" else None)
        if fault == "cancelled":
            await until(halfway.is_set)
            assert os.listdir(temporary)
            reload.cancel()
        expected = {"cancelled": str, "timeout": errors.DeadlineExceededError}.get(fault, errors.UnavailableError)
        assert isinstance(await reload.outcome(), expected)
        await until(lambda: not os.listdir(temporary))  # while the reply still hangs
        release.set()
        assert model.path.name == "1"
        assert (await model.predict([0]))["y"] == 1


@pytest.mark.slow
async def test_errors_name_the_url(bucket, awkward, temporary, monkeypatch):
    bucket.put("notes/readme.txt", b"x")
    bucket.put("bad/1/saved_model.pb", b"not a model")
    for path, error, cause in [
        (f"{bucket.url}/absent", errors.NotFoundError, "absent: nothing is stored"),
        ("s3://no-such-bucket/m", errors.NotFoundError, "s3://no-such-bucket/m"),
        (f"{bucket.url}/notes", errors.NotFoundError, "but 'readme.txt'"),
        (f"{bucket.url}/notes/readme.txt", errors.InvalidArgumentError, f"^{bucket.url}/notes/readme.txt is not a"),
        (f"{bucket.url}/bad", errors.DataLossError, f"^{bucket.url}/bad/1/saved_model.pb is damaged"),
    ]:
        with pytest.raises(error, match=cause):
            await aiotf.Model.load(path)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(errors.PermissionDeniedError, match="credentials"):
        await aiotf.Model.load(f"{bucket.url}/bad")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ModuleNotFoundError, match="`cloud` extra"):
        await aiotf.Model.load(f"{bucket.url}/bad")
    assert not os.listdir(temporary)


@pytest.mark.slow
def test_a_listing_tells_an_outage_from_an_empty_folder(bucket, awkward):
    base = require_location("path", bucket.url)
    assert list_versions(base) == []
    for prefix in "2", "10", "latest":
        bucket.upload(awkward / "plain", prefix)
    assert list_versions(base) == [base / "10", base / "2"]
    assert list_versions(base / "2") == [base / "2"]
    before = list_model_files(base / "2")
    bucket.put("2/train.log", b"no part of the model")
    assert list_model_files(base / "2") == before
    bucket.put("2/saved_model.pb", bytes(before[0].size))
    assert list_model_files(base / "2") != before
    bucket.relay.down = True
    with pytest.raises(errors.UnavailableError):
        list_versions(base)


@pytest.fixture
def gcs(monkeypatch):
    """The objects of the bucket "b", by name. Unlike MinIO, Google's store and Amazon's take any name."""
    objects = {}

    def describe(name):
        return {"kind": "storage#object", "name": name, "size": str(len(objects[name])), "etag": "1"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query = {key: value for key, (value,) in parse_qs(url.query).items()}
            name, prefix = unquote(url.path.partition("/b/b/o/")[2]), query.get("prefix", "")
            if not name:
                rests = [key.removeprefix(prefix) for key in sorted(objects) if key.startswith(prefix)]
                nested = [rest for rest in rests if "/" in rest and "delimiter" in query]
                items = [describe(prefix + rest) for rest in rests if rest not in nested]
                folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in nested})
                self.answer(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
            elif name not in objects:
                self.answer(404, {"error": {"message": "No such object"}})
            elif query.get("alt") == "media":
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.answer(206, objects[name][first : last + 1])
            else:
                self.answer(200, describe(name))

        def answer(self, status, body):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield objects
        server.shutdown()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using a.* Python version:FutureWarning")  # from gcsfs, on Python 3.10
async def test_gs_urls_load_and_no_name_leads_out_of_the_download(gcs, awkward, temporary, tmp_path):
    for file in (awkward / "plain").rglob("*"):
        if file.is_file():
            gcs[f"m/1/{file.relative_to(awkward / 'plain').as_posix()}"] = file.read_bytes()
    async with await aiotf.Model.load("gs://b/m") as model:
        assert (str(model.path), (await model.predict([0]))["y"]) == ("gs://b/m/1", 1)
        gcs["m/1/assets/../../../../../escaped"] = b"x"
        with pytest.raises(errors.InvalidArgumentError, match="escaped' has a name that leads out"):
            await model.reload()
    assert list(tmp_path.rglob("*")) == [temporary]
