"""A real S3 server on loopback: MinIO. Import the fixtures `minio` and `bucket` to use it."""

import contextlib
import itertools
import math
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request

import pytest

from tests.support.paths import ROOT

KEY, SECRET = "test-key", "test-secret"
_numbers = itertools.count()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The port of the server."""
    program = shutil.which("minio", path=f"{ROOT / 'build/minio/bin'}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        missing = pytest.fail if os.environ.get("REQUIRE_MINIO") else pytest.skip
        missing("needs minio: run `make build/minio/bin/minio`, which uses micromamba")
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # No console, and no call to its makers for updates or with diagnostics.
    off = dict.fromkeys(("MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"), "off")
    environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder), **off}
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _is_ready(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5).close()
    except OSError:
        return False
    return True


@pytest.fixture
def bucket(minio, monkeypatch, tmp_path):
    """A new `Bucket`. The environment leads aiotf to it, in child processes too, and nowhere else."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with contextlib.closing(Bucket(minio)) as made:
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{made.relay.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        made.create()
        yield made


class Bucket:
    """`url` is like "s3://bucket-0". aiotf reaches it through `relay`, and these methods go around that."""

    def __init__(self, port):
        self.name = f"bucket-{next(_numbers)}"
        self.url = f"s3://{self.name}"
        self.relay = Relay(port)
        self._endpoint = f"http://127.0.0.1:{port}"
        self._client = None

    def create(self):
        import botocore.session

        self._client = botocore.session.Session().create_client("s3", endpoint_url=self._endpoint)
        self._client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, prefix):
        """With saved_model.pb last, as a careful deployment does."""
        files = [path for path in folder.rglob("*") if path.is_file()]
        for file in sorted(files, key=lambda path: path.name == "saved_model.pb"):
            self.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())

    def delete(self, prefix):
        for item in self._client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", ()):
            self._client.delete_object(Bucket=self.name, Key=item["Key"])

    def close(self):
        self.relay.close()
        if self._client is not None:
            self._client.close()


class Relay:
    """Passes connections on to a port of loopback, with the faults of a network.

    down: drop every connection, as in an outage.
    on_large_reply: called when one reply has passed `LARGE` bytes. If it returns True, the reply is cut there.
    reply_bytes_per_second: the speed of a slow link.
    """

    LARGE = 200_000

    def __init__(self, port):
        self.down = False
        self.reply_bytes_per_second = math.inf
        self.on_large_reply = lambda: False
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.05)
        self.port = self._listener.getsockname()[1]
        self._sockets, self._closed = [], False
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def close(self):
        self._closed = True
        self._accepting.join()
        _hang_up(*self._sockets)
        for each in self._listener, *self._sockets:
            each.close()

    def _accept(self):
        while not self._closed:
            with contextlib.suppress(TimeoutError):
                client = self._listener.accept()[0]
                server, replied = socket.create_connection(self._target), [0]
                self._sockets += [client, server]
                for ends in (client, server, False), (server, client, True):
                    threading.Thread(target=self._copy, args=(*ends, replied), daemon=True).start()

    def _copy(self, source, sink, is_reply, replied):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.down:
                before, replied[0] = replied[0], replied[0] + len(data) if is_reply else 0
                if before < self.LARGE <= replied[0] and self.on_large_reply():
                    break
                if is_reply:
                    time.sleep(len(data) / self.reply_bytes_per_second)
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
