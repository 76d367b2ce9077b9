"""gRPC: TF Serving's own client in a process of its own, and what needs a view of the server's inside."""

import asyncio
import contextlib
import importlib.util
import logging
import shutil
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import aiotf
from aiotf._formats.serving_messages import message_class
from aiotf.serving import create_app
from aiotf.serving._grpc import server as grpc_server
from aiotf.serving._grpc.server import GrpcServer
from aiotf.serving._grpc.settings import GrpcSettings
from aiotf.serving._requests import limits as request_limits
from tests.support import ROOT, child_environment, until
from tests.support.serving import (
    GRPC_PREDICT,
    aiotf_serve,
    direct_client,
    factor_of,
    grpc_request,
    metric,
    predict_request,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_serving"), reason="needs `pip install --no-deps tensorflow-serving-api`"
)
def test_tf_servings_own_client(models, deployments, tmp_path):
    shutil.copytree(models / "times_two", tmp_path / "scaler/1")
    shutil.copytree(models / "times_three", tmp_path / "scaler/2")
    (tmp_path / "models.config").write_text(f"""model_config_list {{
        config {{ name: "scaler" base_path: "scaler" model_version_policy {{ all {{}} }}
                  version_labels {{ key: "stable" value: 1 }} }}
        config {{ name: "assorted" base_path: "{models.as_posix()}/assorted" }}
        config {{ name: "odd" base_path: "{deployments.as_posix()}/oddities" }}
    }}""")
    flags = ["--grpc-port=0", "--no-warmup", "--timeout=999"]
    flags += ["--max-body-bytes=6000000", "--max-buffered-bytes=6000000"]
    with aiotf_serve("--model-config-file", tmp_path / "models.config", *flags) as (process, url):
        address = next(line for line in process.stderr if "gRPC" in line).split()[-1]
        assert address.startswith("127.0.0.1:")
        command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-Wdefault", "-pno:cacheprovider"]
        finished = subprocess.run(
            [*command, "tests/serving/grpc/check_grpc_client.py"],
            cwd=ROOT,
            env=child_environment(REST_URL=url.partition("/v1/")[0], GRPC_ADDRESS=address, MALLOC_PERTURB_=None),
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr


@contextlib.asynccontextmanager
async def clients(app, **settings):
    async with direct_client(app) as rest:
        server = GrpcServer(app._catalog, app._limits, GrpcSettings(("127.0.0.1:0",), **settings))
        (address,) = await server.start()
        try:
            async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                yield rest, channel
        finally:
            await server.stop()


async def code_of(call):
    with contextlib.suppress(grpc.RpcError):
        await call
    return (await call.code()).name


async def test_rest_and_grpc_share_a_batch_and_max_pending(models):
    app = create_app({"m": models / "times_two"}, batching=aiotf.Batching(2, max_delay=60), max_pending=2, warmup=None)
    async with clients(app) as (rest, channel):
        call = channel.unary_unary(GRPC_PREDICT)(grpc_request("m"))
        assert await asyncio.gather(code_of(call), factor_of(rest, "m")) == ["OK", 2]
        metrics = (await rest.get("/metrics")).text
        assert (metric(metrics, "aiotf_batch_rows_count"), metric(metrics, "aiotf_batch_rows_sum")) == (1, 2)

    app = create_app({"m": models / "times_two"}, batching=aiotf.Batching(2, max_delay=60), max_pending=1)
    async with clients(app) as (rest, channel):
        waiting = asyncio.create_task(factor_of(rest, "m"))
        await until(lambda: app._catalog.find("m")._pending["m"])
        assert await code_of(channel.unary_unary(GRPC_PREDICT)(grpc_request("m"))) == "UNAVAILABLE"
        waiting.cancel()
        await asyncio.wait([waiting])


@pytest.mark.parametrize("limit", [{"max_pending": 1}, {"max_body_bytes": 1000}], ids=str)
async def test_outputs_count_until_they_are_encoded(models, limit):
    count = {"dtype": "DT_INT32", "tensor_shape": {"dim": [{"size": 1}]}, "int_val": [100_000]}
    spec = {"name": "m", "signature_name": "numbers"}
    request = predict_request(spec, count=count)
    async with clients(create_app({"m": models / "large_outputs"}, **limit)) as (_, channel):
        predict = channel.unary_unary(GRPC_PREDICT)
        assert await code_of(predict(request)) == "OK"
        async with (lane := request_limits._lanes.get()[0]):
            waiting = predict(request)
            await until(lambda: lane.statistics().tasks_waiting)
            assert await code_of(predict(request, timeout=60)) == "UNAVAILABLE"
        assert [await code_of(waiting), await code_of(predict(request))] == ["OK", "OK"]


async def test_the_servers_own_timeouts_hold_for_a_client_without_a_deadline(models):
    app = create_app({"m": models / "times_two"}, timeout=1e-9, upload_timeout=0.05)
    async with clients(app) as (_, channel):
        assert await code_of(channel.unary_unary(GRPC_PREDICT)(grpc_request("m"))) == "DEADLINE_EXCEEDED"
        silent = channel.stream_unary(GRPC_PREDICT)()
        assert (await code_of(silent), "did not arrive" in await silent.details()) == ("DEADLINE_EXCEEDED", True)


async def test_the_default_signature_is_the_one_that_predict_takes(awkward):
    """A TF1 Hub module has the signatures `default` and `other`."""
    async with await aiotf.Model.load(awkward / "hub") as model, clients(create_app({"m": model})) as (rest, channel):
        expected = pytest.approx((await model.predict(["b"]))["y"][0].tolist())
        assert (await rest.post("/v1/models/m:predict", json={"inputs": ["b"]})).json() == {"outputs": [expected]}
        text = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": 1}]}, "string_val": [b"b"]}
        answer = await channel.unary_unary(GRPC_PREDICT)(predict_request({"name": "m"}, x=text))
        assert message_class("PredictResponse").FromString(answer).model_spec.signature_name == "default"


SPIN = predict_request(
    {"name": "m", "signature_name": "spin"},
    steps={"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": 1}]}, "int64_val": [2**62]},
)


@pytest.mark.everywhere
async def test_health_covers_the_server_and_each_service(models):
    async with clients(create_app({"m": models / "times_two"})) as (_, channel):
        check = health_pb2_grpc.HealthStub(channel).Check
        for service in "", "tensorflow.serving.PredictionService", "tensorflow.serving.ModelService", "ModelService":
            answer = await check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        assert await code_of(check(health_pb2.HealthCheckRequest(service="other"))) == "NOT_FOUND"


async def test_the_access_log_has_the_code_that_the_client_saw(models, caplog):
    caplog.set_level(logging.INFO, "aiotf.serving.access")
    app = create_app({"m": models / "assorted"}, max_body_bytes=1000, warmup=None)
    async with clients(app) as (_, channel):
        predict = channel.unary_unary(GRPC_PREDICT)

        async def logged_code(call, expected):
            assert await code_of(call) == expected
            await until(lambda: caplog.messages)
            (line,) = caplog.messages
            caplog.clear()
            return line.split()[-1]

        assert await logged_code(predict(SPIN, timeout=1), "DEADLINE_EXCEEDED") == "DEADLINE_EXCEEDED"
        cancelled = predict(SPIN, timeout=60)
        await until(lambda: app._catalog.find("m")._pending["m"])
        cancelled.cancel()
        await until(lambda: caplog.messages)
        assert caplog.messages.pop().endswith("CANCELLED")
        caplog.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(grpc_server, "_AT_ONCE_SECONDS", 60)  # however busy the machine is
            assert await logged_code(predict(bytes(1001)), "RESOURCE_EXHAUSTED") == "RESOURCE_EXHAUSTED"
        assert await logged_code(channel.stream_unary(GRPC_PREDICT)(iter([])), "INVALID_ARGUMENT") == "INVALID_ARGUMENT"
        several = channel.unary_unary("/tensorflow.serving.PredictionService/MultiInference")
        assert await logged_code(several(b""), "UNIMPLEMENTED") == "UNIMPLEMENTED"


async def test_only_so_many_messages_may_be_arriving(models, monkeypatch):
    monkeypatch.setattr(grpc_server, "_MOST_ARRIVING", 1)
    async with clients(create_app({"m": models / "times_two"})) as (rest, channel):
        calls = [channel.stream_unary(GRPC_PREDICT)() for _ in range(2)]
        await until(lambda: any(call.done() for call in calls))  # Either may reach its handler first.
        slow, refused = sorted(calls, key=lambda call: call.done())
        assert await code_of(refused) == "UNAVAILABLE"
        assert metric((await rest.get("/metrics")).text, "aiotf_request_seconds_count", status="503") == 1
        await slow.write(grpc_request("m"))
        assert await code_of(slow) == "OK"
        assert await code_of(channel.unary_unary(GRPC_PREDICT)(grpc_request("m"))) == "OK"


async def test_a_large_message_of_unused_inputs_is_refused_before_it_is_parsed(models):
    unused = b"".join(b"\x12\x0a\x0a\x08%08d" % number for number in range(100_000))  # entries of `inputs`
    rows = {
        "dtype": "DT_FLOAT",
        "tensor_shape": {"dim": [{"size": 2**18}, {"size": 2}]},
        "tensor_content": bytes(2**21),
    }
    async with clients(create_app({"m": models / "times_two"})) as (_, channel):
        predict = channel.unary_unary(GRPC_PREDICT)
        refused = predict(grpc_request("m") + unused)
        assert (await code_of(refused), "100,001 inputs" in await refused.details()) == ("INVALID_ARGUMENT", True)
        assert await code_of(predict(predict_request({"name": "m"}, x=rows))) == "OK"
