"""`aiotf serve` as a process: workers, logs and signals."""

import collections
import contextlib
import http.client
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import aiotf
from tests.support import block_until, run_python
from tests.support.s3 import Relay
from tests.support.serving import (
    GRPC_PREDICT,
    aiotf_command,
    aiotf_serve,
    free_ports,
    grpc_request,
    log_until,
    metric,
    predict_request,
    starting_server,
)
from tests.support.signals import ask_to_end, press_ctrl_c

one_or_two_workers = pytest.mark.parametrize(
    "workers", [pytest.param(1, marks=pytest.mark.everywhere), pytest.param(2, marks=pytest.mark.posix)]
)


def workers_of(process):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"PPid:\t{process.pid}\n" in (folder / "status").read_text():
                found += [int(folder.name)] if b"spawn_main" in (folder / "cmdline").read_bytes() else []
    return sorted(found)


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def post(url):
    return httpx.post(f"{url}:predict", json={"instances": [[1, 2]]}, trust_env=False, timeout=60).json()


def metrics_of(url):
    return httpx.get(httpx.URL(url).join("/metrics"), trust_env=False, timeout=60).text


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) == 0


def call_grpc(address, name):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel, contextlib.suppress(grpc.RpcError):
        return channel.unary_unary(GRPC_PREDICT)(grpc_request(name), 60)
    return None


@pytest.mark.linux
@pytest.mark.slow
def test_workers_share_ports_and_metrics_and_a_dead_one_is_replaced(models, tmp_path):
    shutil.copytree(models / "times_two", tmp_path / "m/1")
    (config := tmp_path / "models.config").write_text("model_config_list { config { name: 'm' base_path: 'm' } }")
    with aiotf_serve("--model-config-file", config, "--workers=2", "--grpc-port=0") as (process, url):
        address = next(process.stderr).split()[-1]

        def count(method):
            text = metrics_of(url)
            assert metric(text, "aiotf_model_version") == 1
            return metric(text, "aiotf_request_seconds_count", method=method)

        for _ in range(16):  # each on a new connection, which may go to either worker
            assert post(url) == {"predictions": [[2, 4]]}
            assert call_grpc(address, "m")
        block_until(lambda: (count("predict"), count("grpc_predict")) == (16, 16))
        for ports in ("--port=0", f"--grpc-port={address.split(':')[1]}"), (f"--port={httpx.URL(url).port}",):
            assert "already in use" in aiotf_command("serve", "m", "--workers=2", *ports, exit_code=1)[1]

        config.write_text("spoilt")
        for pid in workers_of(process):
            os.kill(pid, signal.SIGKILL)
            assert any(f"Worker {pid} ended with status -9" in line for line in process.stderr)
        block_until(lambda: is_listening(url))
        assert post(url) == {"predictions": [[2, 4]]}, "a replacement serves the last good config"
        block_until(lambda: count("predict") == 17)

        workers = workers_of(process)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), [has_ended(pid) for pid in workers]) == (0, [True, True])
        assert "Traceback" not in process.stderr.read()


@pytest.mark.linux
@pytest.mark.slow
def test_workers_end_when_their_supervisor_is_killed(models):
    with aiotf_serve(models / "times_two", "--workers=2") as (process, _):
        workers = workers_of(process)
    assert len(workers) == 2
    block_until(lambda: all(map(has_ended, workers)))


@pytest.mark.posix
@pytest.mark.slow
def test_workers_that_cannot_start_give_one_line(tmp_path):
    errors = aiotf_command("serve", tmp_path, "--port=0", "--workers=2", exit_code=1)[1]
    assert (errors.count("\n"), "no model at" in errors) == (1, True)


@pytest.mark.slow
def test_the_access_log_has_one_line_for_each_request_and_ctrl_c_drains(models):
    flags = "--name=m", "--grpc-port=0", "--access-log", "--log-level=error"
    with aiotf_serve(models / "times_two", *flags) as (process, url):
        address = next(process.stderr).split()[-1]
        post(url)
        post(f"{url}%0D%0Aforged%1B%E2%80%A8")
        call_grpc(address, "m")
        call_grpc(address, "m\r\nforged\x1b\u2028")
        press_ctrl_c(process)
        assert process.wait(60) == 0
        lines = process.stderr.read().replace("%3A", ":").splitlines()  # which only some versions of uvicorn quote
        assert [re.sub(r".*? - ", "", line) for line in lines] == [
            '"POST /v1/models/m:predict HTTP/1.1" 200',
            '"POST /v1/models/m%0D%0Aforged%1B%E2%80%A8:predict HTTP/1.1" 404',
            "\"Predict 'm' gRPC\" OK",
            r""""Predict 'm\r\nforged\x1b\u2028' gRPC" NOT_FOUND""",
        ]


@pytest.mark.slow
@one_or_two_workers
@pytest.mark.parametrize("is_forced", [False, True], ids=["drained", "forced"])
def test_ctrl_c_lets_a_grpc_call_have_its_time_unless_it_is_repeated(models, workers, is_forced):
    steps = {"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": 1}]}, "int64_val": [2**62]}
    spec = {"name": "assorted", "signature_name": "spin"}
    request = predict_request(spec, steps=steps)
    flags = "--grpc-port=0", "--no-warmup", f"--workers={workers}", f"--timeout={999 if is_forced else 3}"
    with (
        aiotf_serve(models / "assorted", *flags) as (process, url),
        grpc.insecure_channel(next(process.stderr).split()[-1], [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        call = channel.unary_unary(GRPC_PREDICT).future(request)
        block_until(lambda: call.done() or metric(metrics_of(url), "aiotf_running_calls") == 1)
        press_ctrl_c(process)
        block_until(lambda: not is_listening(url))
        if is_forced:
            press_ctrl_c(process)
        assert (process.wait(60), call.code().name) == ((130, "UNAVAILABLE") if is_forced else (0, "DEADLINE_EXCEEDED"))


@pytest.mark.slow
def test_a_frozen_graph_is_named_after_its_file(tmp_path):
    graph = aiotf.Graph()
    graph.op("Neg", graph.placeholder("float32", (None, 2), name="x"), name="y")
    (tmp_path / "negate.pb").write_bytes(graph.to_graph_def())
    with aiotf_serve(tmp_path / "negate.pb", "--inputs=x=x:0", "--outputs=y=y:0") as (_, url):
        assert (url.rpartition("/")[2], post(url)) == ("negate", {"predictions": [[-1, -2]]})


@pytest.mark.slow
def test_mistakes_in_the_flags_get_one_line(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ((), "Give a MODEL"),
            (("m", "--model-config-file=c"), "neither MODEL nor --name"),
            (("--model-config-file=absent",), "Cannot read"),
            (("m", "--max-buffered-bytes=9"), "at least max_body_bytes"),
            (("m", "--grpc-port", taken.getsockname()[1]), "Change --host or --grpc-port"),
        ]:
            errors = aiotf_command("serve", "--port=0", *arguments, exit_code=1)[1]
            assert (errors.count("\n"), cause in errors) == (1, True), errors


@pytest.mark.slow
def test_only_grpc_needs_its_extra_and_neither_imports_tensorflow():
    modules = "aiotf.serving._grpc.server, aiotf.serving._process.workers"
    run_python(f"import sys, {modules}; assert 'tensorflow' not in sys.modules")
    source = "import sys; sys.modules['grpc'] = None; import aiotf.serving._process.workers, aiotf.__main__"
    assert "`grpc` extra" in run_python(source, "serve", "m", "--grpc-port=0", exit_code=1).stderr


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


@pytest.mark.slow
def test_a_burst_of_grpc_calls_gets_answers_or_counted_refusals(models):
    with (
        aiotf_serve(models / "times_two", "--name=m", "--grpc-port=0") as (process, url),
        channel_to(next(process.stderr).split()[-1]) as channel,
    ):
        predict = channel.unary_unary(GRPC_PREDICT)
        predict(request := grpc_request("m"))
        calls = [predict.future(request) for _ in range(5000)]
        codes = collections.Counter(call.code().name for call in calls)
        assert codes.keys() <= {"OK", "UNAVAILABLE"}
        text = metrics_of(url)
        counted = [metric(text, "aiotf_request_seconds_count", status=status) for status in ("200", "503")]
        assert counted == [codes["OK"] + 1, codes["UNAVAILABLE"]]


@pytest.mark.slow
@one_or_two_workers
def test_sigterm_loses_no_call_of_busy_clients(models, workers):
    """Each call is answered, or refused in a way that tells its client to try another server."""
    outcomes, has_exited = [], threading.Event()

    def call_by_grpc():
        while not has_exited.is_set():
            outcomes.append(channel.unary_unary(GRPC_PREDICT).future(grpc_request("m")).code().name)

    def call_by_rest():
        with httpx.Client(trust_env=False, timeout=60) as client, contextlib.suppress(httpx.ConnectError):
            while True:
                outcomes.append(client.post(f"{url}:predict", json={"instances": [[1, 2]]}).status_code)

    with (
        aiotf_serve(models / "times_two", "--name=m", "--grpc-port=0", f"--workers={workers}") as (process, url),
        channel_to(next(process.stderr).split()[-1]) as channel,
        ThreadPoolExecutor(17) as threads,
    ):
        try:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            clients = [threads.submit(call) for call in [call_by_rest] + [call_by_grpc] * 16]
            block_until(lambda: outcomes.count("OK") > 100 and 200 in outcomes)
            ask_to_end(process)
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert process.wait(60) == 0
        finally:
            process.kill()
            has_exited.set()
        for client in clients:
            client.result()
        assert (set(outcomes), process.stderr.read()) == ({"OK", "UNAVAILABLE", 200}, "")


@pytest.mark.everywhere
@pytest.mark.slow
def test_the_ports_open_only_when_a_model_serves(models, tmp_path):
    ports = free_ports(2)
    flags = f"--port={ports[0]}", f"--rest_api_port={ports[1]}", f"--model_base_path={tmp_path / 'm'}"
    with starting_server(*flags) as process:
        log_until(process, "'default' will be served when it comes")
        assert [is_listening(f"http://127.0.0.1:{port}") for port in ports] == [False, False]
        shutil.copytree(models / "times_two", tmp_path / "m/1")
        assert post(log_until(process, "Serving http").split()[-1]) == {"predictions": [[2, 4]]}
        assert call_grpc(f"127.0.0.1:{ports[0]}", "default")


@pytest.mark.linux
@pytest.mark.slow
def test_a_replaced_worker_serves_the_version_that_the_others_do(deployments, tmp_path):
    shutil.copytree(deployments / "second_runs", tmp_path / "1")
    with aiotf_serve(tmp_path, "--name=m", "--workers=2") as (process, url):
        shutil.copytree(deployments / "second_cannot_run", tmp_path / "2")
        block_until(lambda: count_refusals(url) == 2)
        os.kill(workers_of(process)[0], signal.SIGKILL)
        log_until(process, "Another starts now")
        block_until(lambda: metric(metrics_of(url), "aiotf_model_version") == 2 or count_refusals(url) == 3)
        assert metric(metrics_of(url), "aiotf_model_version") == 1


def count_refusals(url):
    return metric(metrics_of(url), "aiotf_failed_reloads_total")


@pytest.mark.posix
@pytest.mark.slow
def test_sigterm_answers_the_connections_that_wait_to_be_accepted(models):
    with aiotf_serve(models / "times_two", "--name=m") as (process, url), contextlib.ExitStack() as stack:
        post(url)
        process.send_signal(signal.SIGSTOP)  # It stands for a loop that is busy.
        waiting = [http.client.HTTPConnection("127.0.0.1", httpx.URL(url).port, timeout=60) for _ in range(64)]
        for connection in waiting:
            stack.callback(connection.close)
            connection.request("POST", "/v1/models/m:predict", '{"instances": [[1, 2]]}')
        process.terminate()
        time.sleep(0.1)  # uvicorn looks for a signal this often, so it now does that first.
        process.send_signal(signal.SIGCONT)
        assert {connection.getresponse().status for connection in waiting} == {200}
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.posix
@pytest.mark.slow
def test_sigterm_lets_a_large_grpc_answer_cross_a_slow_link_and_runs_the_exit_handlers(models, tmp_path, monkeypatch):
    """Those handlers flush logs, and remove the downloads of a load that has not ended."""
    hook = f"import atexit, os; atexit.register(os.mkdir, {str(tmp_path / 'exited')!r}); import aiotf.__main__"
    monkeypatch.setattr("tests.support.serving.COMMAND", [sys.executable, "-c", hook])
    count = {"dtype": "DT_INT32", "tensor_shape": {"dim": [{"size": 1}]}, "int_val": [1_000_000]}
    with (
        aiotf_serve(models / "large_outputs", "--name=m", "--grpc-port=0", "--no-warmup") as (process, _),
        contextlib.closing(Relay(int(next(process.stderr).split(":")[-1]))) as relay,
        channel_to(f"127.0.0.1:{relay.port}") as channel,
    ):
        relay.on_large_reply, relay.reply_bytes_per_second = process.terminate, 1.5e6
        request = predict_request({"name": "m", "signature_name": "numbers"}, count=count)
        call = channel.unary_unary(GRPC_PREDICT).future(request)
        assert (call.code().name, process.wait(60), (tmp_path / "exited").exists()) == ("OK", 0, True)
