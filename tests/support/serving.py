"""What the tests of the server and the command line share."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import httpx
from prometheus_client.parser import text_string_to_metric_families

from aiotf._formats.serving_messages import message_class
from tests.support import child_environment, run_tensorflow
from tests.support.signals import OWN_CONSOLE
from tests.support.web import served

FOREVER = {"signature_name": "spin", "instances": [2**62]}
GRPC_PREDICT = "/tensorflow.serving.PredictionService/Predict"
COMMAND = [sys.executable, "-m", "aiotf"]


def exported_models(tmp_path_factory):
    """The folder that tests/oracles/serving.py fills, once for all test files."""
    folder = tmp_path_factory.getbasetemp() / "serving"
    return folder if folder.exists() else run_tensorflow("serving", folder)


@contextlib.asynccontextmanager
async def hypercorn_client(app):
    """A client of `app`, which Hypercorn serves on loopback in this loop, be it asyncio's or trio's."""
    async with (
        served(app) as port,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        yield client


@contextlib.contextmanager
def starting_server(*arguments):
    """Yields the process of `aiotf serve` at once."""
    command = [*COMMAND, "serve", *map(str, arguments)]
    with subprocess.Popen(
        command, env=child_environment(), stderr=subprocess.PIPE, text=True, **OWN_CONSOLE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def log_until(process, text):
    """What the process logs, up to the first line that has `text`."""
    log = ""
    for line in process.stderr:
        log += line
        if text in line:
            return log
    raise AssertionError(f"The process ended without {text!r}:\n{log}")


@contextlib.contextmanager
def aiotf_serve(*arguments):
    """Yields the process of `aiotf serve` on a free port, and the URL that it prints."""
    with starting_server(*arguments, "--port", "0") as process:
        url = log_until(process, "Serving http").split()[-1]  # a load and a warm-up may log first
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/v1/models/\S+", url), url
        yield process, url


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def aiotf_command(*arguments, stdin=b"", exit_code=0):
    """The standard output and standard error of a finished command."""
    command = [*COMMAND, *map(str, arguments)]
    finished = subprocess.run(command, env=child_environment(), input=stdin, capture_output=True, timeout=120)
    assert finished.returncode == exit_code, finished.stderr.decode()
    return tuple(text.decode().replace(os.linesep, "\n") for text in (finished.stdout, finished.stderr))


def metric(text, name, **labels):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextlib.asynccontextmanager
async def direct_client(app):
    """Enters `app`, and calls it with no server in between."""
    async with app, httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        yield client


async def settle(app):
    """The two polls after which a change takes effect."""
    await app._catalog.poll()
    await app._catalog.poll()


async def factor_of(client, model):
    """What a model that multiplies, such as "m" or "m/labels/stable", multiplies by."""
    response = await client.post(f"/v1/models/{model}:predict", json={"instances": [[1, 1]]})
    assert response.status_code == 200, response.text
    return response.json()["predictions"][0][0]


async def serving_versions(client, model):
    statuses = (await client.get(f"/v1/models/{model}")).json()["model_version_status"]
    return [int(status["version"]) for status in statuses if status["state"] == "AVAILABLE"]


def predict_request(spec, **inputs):
    """A serialized PredictRequest, from the fields of its ModelSpec and of each input's TensorProto."""
    tensors = {name: message_class("TensorProto")(**fields) for name, fields in inputs.items()}
    return message_class("PredictRequest")(model_spec=spec, inputs=tensors).SerializeToString()


def grpc_request(name):
    """A serialized PredictRequest for a model that multiplies."""
    row = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}, {"size": 2}]}, "float_val": [1, 2]}
    return predict_request({"name": name}, x=row)
