"""TF Serving's REST API, against `aiotf serve`."""

import base64
import json
import math
import socket

import httpx
import numpy as np
import pytest

from tests.support import SHARED_MODELS, needs_shared_models
from tests.support.serving import aiotf_serve, exported_models, metric


def client_of(*arguments):
    with (
        aiotf_serve(*arguments, "--name", "m") as (_, url),
        httpx.Client(base_url=url.removesuffix("/v1/models/m"), timeout=60, trust_env=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    yield from client_of(exported_models(tmp_path_factory) / "assorted")


@pytest.fixture(scope="module")
def half_plus_two():
    yield from client_of(SHARED_MODELS / "half_plus_two_cpu")


def post(client, body, method="predict", status=200):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = client.post(f"/v1/models/m:{method}", content=content)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    return response.json()


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def echo(**changes):
    return {"signature_name": "echo", "inputs": {"text": ["a"], "count": [1], "flag": [True], **changes}}


def types(**changes):
    inputs = {"byte": [255], "big": [2**64 - 1], "half": [0.5], "brain": [1.5], "double": [0.1 + 0.2], **changes}
    return {"signature_name": "types", "inputs": inputs}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"instances": [[1, 2], [3, 4.5]]}, {"predictions": [[2, 4], [6, 9]]}),
        ({"instances": [{"x": [1, 2]}, {"x": [3, 4]}]}, {"predictions": [[2, 4], [6, 8]]}),
        ({"inputs": [[1, 2]], "signature_name": ""}, {"outputs": [[2, 4]]}),
        ({"inputs": {"x": [[0.1, 16777217]]}}, {"outputs": [[0.2, 33554432]]}),
        ({"inputs": [[]]}, {"outputs": [[]]}),
        (b'\xef\xbb\xbf{"inputs":\r\n[[1, 2]]}\r\n', {"outputs": [[2, 4]]}),
        ({"signature_name": "scale", "inputs": {"x": [[1, 2]], "factor": 3}}, {"outputs": [[3, 6]]}),
        ({"signature_name": "summary", "inputs": [[1, 2]]}, {"outputs": {"mean": [1, 2], "sum": 3, "y": [[2, 4]]}}),
        ({"signature_name": "lookup", "instances": [2.0, 0]}, {"predictions": [30, 10]}),
        (types(), {"outputs": types()["inputs"]}),
    ],
)
def test_predict(client, body, expected):
    assert post(client, body) == expected


def test_rows_of_strings_binary_values_and_exact_integers(client):
    instances = [
        {"text": "naïve null\0", "count": 2**63 - 2, "flag": True},
        {"flag": False, "text": b64(b"\xff\xfe\xfd"), "count": -(2**53) - 2},
        {"text": {"b64": "__79\n_w"}, "count": 0, "flag": False},
    ]
    assert post(client, {"signature_name": "echo", "instances": instances})["predictions"] == [
        {"text": "naïve null\0!", "text_bytes": b64("naïve null\0".encode()), "count": 2**63 - 1, "flag": False},
        {"text": b64(b"\xff\xfe\xfd!"), "text_bytes": b64(b"\xff\xfe\xfd"), "count": -(2**53) - 1, "flag": True},
        {"text": b64(b"\xff\xfe\xfd\xff!"), "text_bytes": b64(b"\xff\xfe\xfd\xff"), "count": 1, "flag": True},
    ]


@pytest.mark.parametrize("first", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity(client, first):
    answer = post(client, {"instances": [[first, 0.1], [math.nan, -math.inf]]})
    np.testing.assert_array_equal(answer["predictions"], [[first, 0.2], [math.nan, -math.inf]])


def test_a_large_request_keeps_every_bit(client):
    rows = np.random.default_rng(0).standard_normal((20_000, 2)).astype(np.float32)
    np.testing.assert_array_equal(np.float32(post(client, {"instances": rows.tolist()})["predictions"]), 2 * rows)


def test_classify_and_regress(client):
    examples = [{"x": 0.25, "label": "cat"}, {"x": [1.0], "label": b64(b"dog")}]
    assert post(client, {"signature_name": "classify", "examples": examples}, "classify") == {
        "results": [[["cat", 0.25], ["not cat", 0.75]], [["dog", 1], ["not dog", 0]]]
    }
    request = {"signature_name": "regress", "context": {"shift": 10}, "examples": examples}
    assert post(client, request, "regress") == {"results": [20.5, 22]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"instances": [1,', "not valid JSON"),
        (b'{"instances": ["\xff"]}', "not valid JSON"),
        (b'{"instances": [NaN, oops]}', "not valid JSON"),
        (b'{"instances": [[NaN, 1e999]]}', "1e999 is too large"),
        ([1], "must be a JSON object"),
        ({}, 'either "instances" or "inputs"'),
        ({"instances": [1], "inputs": [1]}, "not both"),
        ({"instances": []}, "one or more rows"),
        ({"instances": [[1, 2], [3]]}, "not rectangular"),
        ({"instances": [[1, [2]]]}, "cannot hold [2]"),
        ({"instances": [[1, None]]}, "cannot hold None"),
        ({"instances": [[1, "2"]]}, "cannot hold '2'"),
        ({"instances": [[1, 1e300]]}, "cannot hold 1e+300"),
        ({"instances": [{"x": [1, 2]}, {"z": [1, 2]}]}, "Instance 1"),
        ({"inputs": {"z": 1}}, "Missing input 'x'"),
        ({"signature_name": "nope", "inputs": 1}, "no signature 'nope'"),
        ({"signature_name": ["echo"], "inputs": 1}, "no signature ['echo']"),
        ({"inputs": math.nan, "signature_name": "\ud800"}, r"no signature '\ud800'"),
        ({"signature_name": "echo", "inputs": ["a"]}, "by name"),
        ({"signature_name": "echo", "inputs": {"text": ["a"]}}, "Missing input"),
        ({"signature_name": "lookup", "instances": [7]}, "7 is not in [0, 3)"),
        ({"signature_name": "summary", "instances": [[1, 2]]}, "cannot be split into rows"),
        (echo(text=[1]), "takes strings"),
        (echo(text=[{"b64": "a*b="}]), "not valid base64"),
        (echo(count=[1.5]), "cannot hold 1.5"),
        (echo(count=[2**63]), "cannot hold 9223372036854775808"),
        (echo(count=[-(2**63) - 1]), "is int64, which cannot hold"),
        (echo(flag=["yes"]), "cannot hold 'yes'"),
        (echo(flag=[2]), "cannot hold 2"),
        (types(byte=[256]), "cannot hold 256"),
        (types(big=[-1]), "cannot hold -1"),
        (types(half=[1e6]), "cannot hold 1000000.0"),
        (b'{"inputs": ' + b"[" * 33 + b"]" * 33 + b"}", "the limit is 32"),
        (b'{"inputs": ' + b"[" * 10**6, "the limit is 32"),
        (b'{"inputs": [NaN, ' + b"[" * 10**6, "the limit is 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prediction_is_400_with_the_cause(client, body, cause):
    assert cause in post(client, body, status=400)["error"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"signature_name": "classify"}, "does not suit :regress"),
        ({"signature_name": None}, "does not suit :regress"),
        ({"examples": []}, "one or more objects"),
        ({"examples": [3]}, "Example 0 must be an object"),
        ({"examples": [{"x": [1, "a"]}]}, "only numbers or only strings"),
        ({"examples": [{"label": "a"}]}, "x (data type: float) is required"),
        ({"context": {"x": 1.0}}, "both the context and example 0"),
        ({"context": {"label": "a" * 100_000}, "examples": [{}] * 100_000}, "repeated for each example"),
    ],
)
def test_a_bad_regression_is_400_with_the_cause(client, changes, cause):
    request = {"signature_name": "regress", "examples": [{"x": 1.0}], **changes}
    assert cause in post(client, request, "regress", status=400)["error"]


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("POST", "/v1/models/other:predict", 404, "no model 'other'"),
        ("GET", "/v1/models/a%0d%0ab/metadata", 404, r"no model 'a\r\nb'"),
        ("POST", "/v1/models/m/versions/2:predict", 404, "serves version 1, not 2"),
        ("GET", "/v1/models/m/versions/0", 404, "serves version 1, not 0"),
        ("POST", "/v1/models/m:explain", 404, "nothing at"),
        ("GET", "/v1/models/m:predict", 405, "takes POST"),
        ("POST", "/health", 405, "takes GET"),
    ],
)
def test_a_wrong_route(client, method, path, status, cause):
    response = client.request(method, path, json={"instances": [[1, 2]]})
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_a_declared_size_past_the_limit_is_refused_before_the_body_is_sent(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/models/m:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 67108865\r\n\r\n")
        assert connection.recv(1024).startswith(b"HTTP/1.1 413")


def test_what_is_written_reaches_a_client_that_waits_for_consent_or_for_the_close(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/models/m:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 20\r\n"
            b"Expect: 100-continue\r\nConnection: close\r\n\r\n"
        )
        assert connection.recv(1024).startswith(b"HTTP/1.1 100")
        connection.sendall(b'{"inputs": [[1, 2]]}')
        with connection.makefile("rb") as response:
            assert response.read().endswith(b'\r\n\r\n{"outputs":[[2.0,4.0]]}')


def test_status_metadata_and_health(client):
    for path in "/v1/models/m", "/v1/models/m/versions/1":
        ok = {"error_code": "OK", "error_message": ""}
        assert client.get(path).json() == {
            "model_version_status": [{"version": "1", "state": "AVAILABLE", "status": ok}]
        }
        metadata = client.get(f"{path}/metadata").json()
        assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    inputs = metadata["metadata"]["signature_def"]["signature_def"]["types"]["inputs"]
    dtypes = ["DT_UINT64", "DT_BFLOAT16", "DT_UINT8", "DT_DOUBLE", "DT_HALF"]
    assert [info["dtype"] for info in inputs.values()] == dtypes
    assert client.get("/health").json() == {"status": "ok"}


def test_metrics_count_requests_and_take_no_label_from_one(client):
    before = client.get("/metrics").text
    post(client, {"instances": [[1, 2]]})
    post(client, {}, status=400)
    client.post("/v1/models/stranger:predict")
    after = client.get("/monitoring/prometheus/metrics").text
    for name, labels in [
        ("aiotf_request_seconds_count", {"method": "predict", "status": "200"}),
        ("aiotf_request_seconds_count", {"method": "predict", "status": "400"}),
        ("aiotf_run_seconds_count", {}),
    ]:
        assert metric(after, name, model="m", **labels) == metric(before, name, model="m", **labels) + 1
    assert "stranger" not in after


@needs_shared_models
def test_the_requests_of_tf_servings_own_tests(half_plus_two):
    assert post(half_plus_two, {"instances": [2.0, 3.0, 4.0]}) == {"predictions": [3.0, 3.5, 4.0]}
    assert post(half_plus_two, {"inputs": [2.0, 3.0, 4.0]}) == {"outputs": [3.0, 3.5, 4.0]}
    request = {"signature_name": "regress_x_to_y", "examples": [{"x": 2.0}]}
    assert post(half_plus_two, request, "regress") == {"results": [3.0]}
    request["signature_name"] = "classify_x_to_y"
    assert post(half_plus_two, request, "classify") == {"results": [[["", 3.0]]]}
    signatures = half_plus_two.get("/v1/models/m/metadata").json()["metadata"]["signature_def"]["signature_def"]
    column = {"dim": [{"size": "-1", "name": ""}, {"size": "1", "name": ""}], "unknown_rank": False}
    assert signatures["regress_x_to_y"] == {
        "inputs": {
            "inputs": {"dtype": "DT_STRING", "tensor_shape": {"dim": [], "unknown_rank": True}, "name": "tf_example:0"}
        },
        "outputs": {"outputs": {"dtype": "DT_FLOAT", "tensor_shape": column, "name": "y:0"}},
        "method_name": "tensorflow/serving/regress",
        "defaults": {},
    }
