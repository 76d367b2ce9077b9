"""`aiotf show`, `aiotf serve`, and how mistakes are reported."""

import ctypes
import importlib.metadata
import shutil
import socket
import time

import httpx
import pytest

from aiotf._cli import main
from aiotf._platform import IS_WINDOWS
from tests.support import ROOT, SHARED_MODELS, needs_shared_models, run_python
from tests.support.serving import FOREVER, aiotf_command, aiotf_serve, exported_models, metric
from tests.support.signals import ask_to_end

BAD_NAME, NO_FILE, IN_USE = "that path does not exist", "No such file", "already in use"
if IS_WINDOWS:  # It has words of its own for these, and refuses a name with control characters.
    BAD_NAME, NO_FILE, IN_USE = ctypes.FormatError(123).rstrip("."), ctypes.FormatError(2).rstrip("."), "WinError 100"


@pytest.fixture
def models(tmp_path_factory):
    return exported_models(tmp_path_factory)


def test_the_installed_command_is_the_same_program():
    target = (ROOT / "pyproject.toml").read_text().partition('\naiotf = "')[2].partition('"')[0]
    assert importlib.metadata.EntryPoint("aiotf", target, "console_scripts").load() is main


def test_show_lists_tags_and_signatures(models):
    shown, errors = aiotf_command("show", models / "assorted")
    assert shown.startswith(f"model: {models / 'assorted'}\ntags: serve\n")
    scale = "signature scale (tensorflow/serving/predict)\n  input  factor: float32 []\n  input  x: float32 [any, 2]\n"
    assert scale + "  output y: float32 [any, 2]\n" in shown
    assert ("diagnosis" in shown, errors) == (False, "")


@pytest.mark.parametrize(("name", "broken"), [("python_by_default", "serving_default"), ("python_aside", "python")])
def test_show_lists_a_signature_that_cannot_run_and_says_why(models, name, broken):
    listing, diagnosis = aiotf_command("show", models / name, exit_code=1)[0].split("diagnosis: ")
    assert f"signature {broken} " in listing
    assert f"{broken!r}. It calls tf.py_function" in diagnosis


@needs_shared_models
def test_show_takes_tags():
    assert "tags: serve, train" in aiotf_command("show", SHARED_MODELS / "regression_two_tags", "--tags=train,serve")[0]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "cause"),
    [
        ((), 2, "required"),
        (("serve", "model", "--port", "70000"), 2, "'70000' is not a port"),
        (("predict", "model", "-", "--max-batch-size", "0"), 2, "from 1 up"),
        (("show", "no\nmodel\x1b[2J"), 1, rf"no model\x1b[2J: {BAD_NAME}"),
        (("show", ROOT / "README.md"), 1, "is not a SavedModel"),
        (("serve", "nowhere", "--port", "0"), 1, "does not exist"),
        (("serve", "model", "--name", "a/b"), 1, "cannot name a model"),
        (("predict", "model", "absent.npy"), 1, f"absent.npy: {NO_FILE}"),
        (("predict", "model", "-", "-o", "absent/out.jsonl"), 1, "absent/out.jsonl: No such file"),
        (("predict", "model", "-", "-o", "absent/"), 1, "names no file"),
        (("predict", "model", "-", "-o", ""), 1, "names no file"),
        (("predict", "model", "-", "-o", "out.xlsx"), 1, "Cannot write a .xlsx file"),
    ],
)
def test_a_mistake_gets_one_line(arguments, exit_code, cause):
    printed, errors = aiotf_command(*arguments, exit_code=exit_code)
    assert (printed, errors.count("\n")) == ("", 1)
    assert cause in errors


def test_a_port_in_use_gets_one_line(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        errors = aiotf_command("serve", models / "times_two", "--port", taken.getsockname()[1], exit_code=1)[1]
    assert (errors.count("\n"), IN_USE in errors, "Change --host or --port" in errors) == (1, True, True)


def test_only_serve_needs_the_extra(models):
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["orjson", "prometheus_client", "uvicorn", "uvloop"]))
        import aiotf.__main__
    """
    assert "tags: serve" in run_python(source, "show", models / "times_two").stdout
    errors = run_python(source, "serve", models / "times_two", exit_code=1).stderr
    assert errors.startswith("aiotf: Serving needs the package uvicorn,") and errors.count("\n") == 1


@pytest.mark.everywhere
def test_serve_batches_cancels_for_a_client_that_leaves_and_drains_on_sigterm(models, tmp_path):
    shutil.copytree(models / "assorted", tmp_path / "my model" / "3")
    with (
        aiotf_serve(tmp_path / "my model" / "3", "--max-batch-size", 2, "--timeout", 2) as (process, url),
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        root, name = url.split("/v1/models/")
        assert name == "my%20model"

        def wait_for(name, value, **labels):
            deadline = time.monotonic() + 30
            while metric(client.get(f"{root}/metrics").text, name, **labels) != value:
                assert time.monotonic() < deadline
                time.sleep(0.005)

        def start_endless_request():
            request = client.build_request("POST", f"{url}:predict", json=FOREVER)
            head = b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
            connection = socket.create_connection((request.url.host, request.url.port), timeout=30)
            connection.sendall(head % (request.url.raw_path, len(request.content)) + request.content)
            wait_for("aiotf_running_calls", 1)
            return connection

        assert client.post(f"{url}:predict", json={"instances": [[1, 2]] * 6}).json() == {"predictions": [[2, 4]] * 6}
        wait_for("aiotf_batch_rows_count", 3)

        start_endless_request().close()
        wait_for("aiotf_request_seconds_count", 1, status="499")
        wait_for("aiotf_running_calls", 0)

        with start_endless_request() as connection:
            ask_to_end(process)
            assert connection.recv(1024).startswith(b"HTTP/1.1 504"), "it is given all of its time, and an answer"
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()
