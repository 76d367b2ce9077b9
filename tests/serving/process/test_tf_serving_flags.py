"""`aiotf serve` with the flags of `tensorflow_model_server`."""

import contextlib
import math
import shutil
import subprocess
import sys

import grpc
import httpx
import numpy as np
import pytest

import aiotf
from aiotf._cli import serve, tf_serving_flags
from aiotf._cli.arguments import parse_arguments
from aiotf._formats.serving_messages import message_class
from aiotf.serving._process import ports
from tests.support import run_python
from tests.support.serving import GRPC_PREDICT, free_ports, grpc_request, log_until, starting_server

# What the Docker image's entry point puts before a container's own arguments.
DOCKER = "--port=8500 --rest_api_port=8501 --model_name=model --model_base_path=/models/model"


@pytest.fixture
def settings_of(monkeypatch):
    """From a command line to its flags, the app's options and gRPC's settings. No port is bound."""

    def settings_of(line):
        monkeypatch.setattr(sys, "argv", ["aiotf", "serve", *line.split()])
        tf_serving_flags.translate(flags := parse_arguments())
        return vars(flags) | serve._app_options(flags) | {"channel": tf_serving_flags.channel_arguments(flags)}

    return settings_of


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m", {"port": 8501, "grpc_port": None, "host": "127.0.0.1", "config": None, "waits_for_models": False}),
        ("m --port=9", {"port": 9, "grpc_port": None}),
        ("--model-config-file=c", {"config_poll_interval": 1}),
        (DOCKER, {"port": 8501, "grpc_port": 8500, "models": {"model": "/models/model"}, "host": "127.0.0.1"}),
        (f"{DOCKER} --port=9 --model_name=other", {"grpc_port": 9, "models": {"other": "/models/model"}}),
        (f"{DOCKER} --rest_api_port=0", {"port": None, "grpc_port": 8500}),
        (f"{DOCKER} --port=0", {"port": 8501, "grpc_port": None}),
        ("--model_base_path=p --rest_api_port=9", {"port": 9, "grpc_port": 8500, "models": {"default": "p"}}),
        (f"{DOCKER} --model_config_file=c", {"model_config_file": "c", "config_poll_interval": math.inf}),
        (f"{DOCKER} --model_config_file= --ssl_config_file= --use_alts_credentials=false", {"name": "model"}),
        ("--model_config_file c --model_config_file_poll_wait_seconds 60", {"config_poll_interval": 30}),
        ("m --file_system_poll_wait_seconds=0", {"poll_interval": math.inf}),
        ("m --rest_api_timeout_in_ms=1500", {"timeout": 1.5, "grpc_timeout": 30}),
        ("m --enable_batching --enable_model_warmup=False", {"batching": aiotf.Batching(1000), "warmup": None}),
        ("m --enable_batching=false --saved_model_tags=serve,gpu", {"tags": "serve,gpu", "batching": None}),
        ("m --tensorflow_session_parallelism=3", {"config": aiotf.Config(intra_op_threads=3, inter_op_threads=3)}),
        ("m --tensorflow_intra_op_parallelism=7 --workers=2", {"config": aiotf.Config(intra_op_threads=7)}),
        ("m --tensorflow_inter_op_parallelism=2", {"config": aiotf.Config(inter_op_threads=2)}),
        # A ConfigProto: gpu_options with the double 0.5 as its field 1, and allow_soft_placement.
        ("m --per_process_gpu_memory_fraction=0.5", {"config": bytes.fromhex("3209 09 000000000000e03f 3801")}),
        ("m --grpc_channel_arguments=a.b=20,c=d", {"channel": {"a.b": 20, "c": "d"}}),
    ],
)
def test_what_the_flags_mean(settings_of, line, expected):
    settings = settings_of(line)
    assert {name: settings.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{DOCKER} --use_alts_credentials", "Use --ssl_config_file"),
        ("--model_base_path=p --port=8500 --ssl_config_file=s", "gRPC, which is off"),
        (f"{DOCKER} --port=0 --rest_api_port=0", "nothing would be served"),
        (f"{DOCKER} --grpc-port=9", "either that or --grpc-port"),
        (f"m {DOCKER}", "--model_base_path or MODEL"),
        ("m --enable_batching=0 --batching_parameters_file=b", "--enable_batching is false"),
        ("m --grpc_channel_arguments=a", "NAME=VALUE"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(settings_of, line, cause):
    with pytest.raises(aiotf.errors.InvalidArgumentError, match=cause):
        settings_of(line)


def test_a_flag_without_effect_gets_a_warning(settings_of, caplog):
    settings_of(f"{DOCKER} --host=127.0.0.1 --enable_profiler --rest_api_num_threads=8 --enable_model_warmup")
    assert [message.split(" in aiotf")[0] for message in caplog.messages] == [
        "--rest_api_num_threads has no effect",
        "--enable_profiler has no effect",
    ]
    settings_of(DOCKER)
    assert "add --host=0.0.0.0" in caplog.messages[-1]


def test_a_session_config_file_yields_to_flags_and_names_what_it_cannot_use(settings_of, tmp_path, caplog):
    (file := tmp_path / "session").write_text("""
        intra_op_parallelism_threads: 5  inter_op_parallelism_threads: 6
        rpc_options { compression_level: 1 }
        gpu_options { allow_growth: true }""")
    line = f"m --workers=2 --tensorflow_session_config_file={file} --tensorflow_inter_op_parallelism=2"
    expected = aiotf.Config(intra_op_threads=5, inter_op_threads=2, gpu_memory_growth=True)
    assert settings_of(line)["config"] == expected.SerializeToString()
    assert 'no field named "rpc_options"' in caplog.text
    file.write_text("intra_op_parallelism_threads: many")
    with pytest.raises(aiotf.errors.InvalidArgumentError, match="not a ConfigProto"):
        settings_of(line)


@pytest.mark.slow
def test_the_fields_of_a_session_config_have_tensorflows_numbers():
    run_python("""
        from tensorflow.core.protobuf.config_pb2 import ConfigProto as Theirs
        from aiotf.serving._catalog.session_config import ConfigProto as Ours

        def compare(ours, theirs):
            for field in ours.fields:
                other = theirs.fields_by_name[field.name]
                assert (field.number, field.type) == (other.number, other.type), field.name
                if field.message_type:
                    compare(field.message_type, other.message_type)
                for value in field.enum_type.values if field.enum_type else ():
                    assert value.number == other.enum_type.values_by_name[value.name].number, value.name

        compare(Ours.DESCRIPTOR, Theirs.DESCRIPTOR)
    """)


@pytest.mark.posix
@pytest.mark.slow
def test_the_monitoring_path_and_the_warm_up_iterations_reach_the_workers(awkward, tmp_path):
    (tmp_path / "monitoring").write_text('prometheus_config: { enable: true, path: "/scrape" }')
    (tmp_path / "session").write_text("graph_options { rewrite_options { remapping: OFF } }")
    flags = f"--monitoring_config_file={tmp_path}/monitoring", f"--tensorflow_session_config_file={tmp_path}/session"
    flags += "--num_request_iterations_for_warmup=2", "--workers=2", "--port=0"
    with starting_server(awkward / "recorded", *flags) as process:
        url = httpx.URL(log_until(process, "Serving http").split()[-1])
        assert "aiotf_model_version" in httpx.get(url.join("/scrape"), trust_env=False, timeout=60).text
        answer = httpx.post(f"{url}:predict", json={"inputs": [0]}, trust_env=False, timeout=60)
        assert answer.json() == {"outputs": 2 * 21_111}  # The model adds up all that it is sent.


def test_workers_are_refused_on_windows(monkeypatch):
    monkeypatch.setattr(ports, "IS_WINDOWS", True)
    with pytest.raises(aiotf.errors.InvalidArgumentError, match="--workers must be 1 on Windows"):
        ports.require_workers_can_share()


@pytest.mark.posix
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate with openssl")
def test_a_container_with_mutual_tls(models, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=m -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    key, cert = (tmp_path / "key").read_bytes(), (tmp_path / "cert").read_bytes()
    pems = f"server_key: {key.decode()!r}\nserver_cert: {cert.decode()!r}\ncustom_ca: {cert.decode()!r}\n"
    (tmp_path / "ssl").write_text(pems + "client_verify: true")
    (tmp_path / "models").write_text(f"model_config_list {{ config {{ name: 'm' base_path: '{models}/times_two' }} }}")
    grpc_port, rest_port = free_ports(2)
    flags = [*DOCKER.split(), f"--port={grpc_port}", f"--rest_api_port={rest_port}", "--enable_batching"]
    flags += [f"--ssl_config_file={tmp_path}/ssl", f"--model_config_file={tmp_path}/models"]
    flags += ["--enable_serialization_as_tensor_content", "--per_process_gpu_memory_fraction=0.5"]

    def answer(credentials):
        address, options = f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]
        secure = credentials and grpc.secure_channel(address, grpc.ssl_channel_credentials(*credentials), options)
        with secure or grpc.insecure_channel(address, options) as channel, contextlib.suppress(grpc.RpcError):
            response = message_class("PredictResponse").FromString(channel.unary_unary(GRPC_PREDICT)(grpc_request("m")))
            return np.frombuffer(response.outputs["y"].tensor_content, np.float32).tolist()
        return None

    with starting_server(*flags) as process:
        assert "REST is not encrypted" in log_until(process, "Serving gRPC")
        assert [answer(credentials) for credentials in ((cert, key, cert), (cert,), None)] == [[2, 4], None, None]
        assert httpx.get(f"http://127.0.0.1:{rest_port}/v1/models/m", trust_env=False).is_success

    (tmp_path / "ssl").write_text(pems.replace("server_key:", "server_kee:"))
    with starting_server(*flags) as process:
        log = process.stderr.read()
        assert (process.wait(), "see line 1" in log, "PRIVATE" in log) == (1, True, False)
