"""TF Serving's own gRPC client against `aiotf serve`. It imports tensorflow, so test_grpc.py runs this in a process."""

import os

import grpc
import httpx
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.descriptor import FieldDescriptor as Field
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from aiotf._formats import serving_messages
from tests.oracles.deployments import TYPES
from tests.support import block_until
from tests.support.serving import metric

Code = grpc.StatusCode
REST = httpx.Client(base_url=os.environ["REST_URL"], trust_env=False, timeout=60)
CHANNEL = grpc.insecure_channel(os.environ["GRPC_ADDRESS"], [("grpc.enable_http_proxy", 0)])
PREDICTIONS = prediction_service_pb2_grpc.PredictionServiceStub(CHANNEL)
MODELS = model_service_pb2_grpc.ModelServiceStub(CHANNEL)
PREDICT_PATH = "/tensorflow.serving.PredictionService/Predict"
LIMIT = 6_000_000  # the server's --max-body-bytes and --max-buffered-bytes, which is over grpcio's own default
ROW = np.float32([[1, 2]])


def request(name, signature="", *, spec=(), output_filter=(), **inputs):
    message = predict_pb2.PredictRequest(
        model_spec={"name": name, "signature_name": signature, **dict(spec)}, output_filter=output_filter
    )
    for key, value in inputs.items():
        message.inputs[key].CopyFrom(tf.make_tensor_proto(value))
    return message


def predict(*args, **kwargs):
    outputs = PREDICTIONS.Predict(request(*args, **kwargs), 60).outputs
    return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}


def tensor(dtype, shape, **fields):
    proto = tf.make_tensor_proto(0)
    return type(proto)(dtype=dtype.as_datatype_enum, tensor_shape={"dim": [{"size": n} for n in shape]}, **fields)


def refusal(call, *args, **kwargs):
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **kwargs)
    return caught.value.code(), caught.value.details()


def measure(name, **labels):
    return metric(REST.get("/metrics").text, name, **labels)


def example(**features):
    floats = {name: {"float_list": {"value": [value]}} for name, value in features.items() if type(value) is float}
    ints = {name: {"int64_list": {"value": [value]}} for name, value in features.items() if type(value) is int}
    feature = {name: tf.train.Feature(**fields) for name, fields in (floats | ints).items()}
    return tf.train.Example(features={"feature": feature})


def test_the_schema_matches_tf_servings():
    compared = set()

    def compare(ours, theirs):
        compared.add(ours.name)
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert field.number == other.number, field.full_name
            assert field.type == other.type or (field.type, other.type) == (Field.TYPE_BYTES, Field.TYPE_MESSAGE)
            if field.message_type:
                compare(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number

    modules = classification_pb2, get_model_metadata_pb2, get_model_status_pb2, predict_pb2, regression_pb2
    for module in *modules, prediction_log_pb2:
        for name, theirs in module.DESCRIPTOR.message_types_by_name.items():
            if name in serving_messages.SCHEMA:
                compare(serving_messages.message_class(name).DESCRIPTOR, theirs)
    assert compared >= serving_messages.SCHEMA.keys()


def test_predict_by_version_and_label():
    for spec, version, factor in ({}, 2, 3), ({"version": {"value": 1}}, 1, 2), ({"version_label": "stable"}, 1, 2):
        response = PREDICTIONS.Predict(request("scaler", spec=spec, x=ROW), 60)
        assert list(response.outputs["y"].float_val) == [factor, 2 * factor]
        answered = response.model_spec
        assert (answered.name, answered.version.value) == ("scaler", version)
        assert answered.signature_name == "serving_default"


@pytest.mark.parametrize("name", TYPES.split())
def test_every_type_in_both_encodings(name):
    dtype = tf.as_dtype(name)
    if dtype == tf.string:
        values = np.array([[b"", b"a\0", b"\xff" * 200]], object)
    elif dtype.is_integer:
        values = np.array([[dtype.min, 1, dtype.max]], dtype.as_numpy_dtype)
    else:
        values = np.array([[-1.5 + (2j if dtype.is_complex else 0), 0, np.inf]]).astype(dtype.as_numpy_dtype)
    content = b"\0\2\xc8\1" + b"".join(values.flat) if dtype == tf.string else values.tobytes()
    packed = tensor(dtype, values.shape, tensor_content=content)
    np.testing.assert_array_equal(tf.io.parse_tensor(packed.SerializeToString(), dtype), values)
    listed = PREDICTIONS.Predict(request("odd", name, x=packed), 60).outputs["y"]
    assert not listed.tensor_content
    assert PREDICTIONS.Predict(request("odd", name, x=listed), 60).outputs["y"] == listed
    np.testing.assert_array_equal(tf.make_ndarray(listed), values, strict=True)
    for other in values[0, 2:].reshape(()), values[:0]:
        np.testing.assert_array_equal(predict("odd", name, x=other)["y"], other, strict=True)


def test_values_that_are_left_out_repeat_the_last():
    assert predict("odd", "int32", x=tf.make_tensor_proto([7, 8], shape=[4]))["y"].tolist() == [7, 8, 8, 8]
    assert predict("odd", "string", x=tensor(tf.string, [2], string_val=[b"a\0"]))["y"].tolist() == [b"a\0"] * 2
    assert predict("odd", "float32", x=tensor(tf.float32, [2]))["y"].tolist() == [0, 0]


def test_defaults_and_output_filter():
    assert predict("odd", x=ROW)["y"].tolist() == [[11, 12]]
    assert predict("assorted", "summary", x=ROW).keys() == {"mean", "sum", "y"}
    assert predict("assorted", "summary", output_filter=["sum"], x=ROW) == {"sum": 3}


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (request("", x=ROW), Code.INVALID_ARGUMENT, "model_spec"),
        (request("no\nmodel", x=ROW), Code.NOT_FOUND, r"no model 'no\nmodel'"),
        (request("scaler", spec={"version": {"value": 0}}, x=ROW), Code.NOT_FOUND, "not 0"),
        (request("scaler", spec={"version_label": "old"}, x=ROW), Code.NOT_FOUND, "no label 'old'"),
        (request("scaler", "other", x=ROW), Code.INVALID_ARGUMENT, "no signature 'other'"),
        (request("scaler"), Code.INVALID_ARGUMENT, "Missing input 'x'"),
        (request("scaler", x=ROW, z=ROW), Code.INVALID_ARGUMENT, "Unknown input 'z'"),
        (request("scaler", x=np.float64(ROW)), Code.INVALID_ARGUMENT, "must be DT_FLOAT, not DT_DOUBLE"),
        (request("scaler", output_filter=["z"], x=ROW), Code.INVALID_ARGUMENT, "names 'z'"),
        (request("scaler", output_filter=["y", "y"], x=ROW), Code.INVALID_ARGUMENT, "twice"),
        (request("scaler", x=tensor(tf.float32, [1, 2], tensor_content=b"abc")), Code.INVALID_ARGUMENT, "needs 8"),
        (request("scaler", x=tensor(tf.float32, [1], float_val=[1, 2])), Code.INVALID_ARGUMENT, "2 values"),
        (request("scaler", x=tensor(tf.float32, [1, 2], int_val=[1, 2])), Code.INVALID_ARGUMENT, "belong in float_val"),
        (request("scaler", x=tensor(tf.float32, [-1, 2])), Code.INVALID_ARGUMENT, "known shape"),
        (request("scaler", x=tensor(tf.float32, [0, 2**62, 2**62])), Code.INVALID_ARGUMENT, "impossible shape"),
        (request("scaler", x=tensor(tf.float32, [2**40, 2])), Code.RESOURCE_EXHAUSTED, "filled up"),
        (request("odd", "string", x=tensor(tf.string, [999], string_val=[bytes(9999)])), Code.RESOURCE_EXHAUSTED, "up"),
        (request("odd", "string", x=tensor(tf.string, [1], tensor_content=b"\3a")), Code.INVALID_ARGUMENT, "1 strings"),
        (request("odd", "uint8", x=tensor(tf.uint8, [1], int_val=[256])), Code.INVALID_ARGUMENT, "cannot hold 256"),
        (request("odd", "complex64", x=tensor(tf.complex64, [1], scomplex_val=[1])), Code.INVALID_ARGUMENT, "half a"),
        (request("odd", "unset", x=ROW), Code.FAILED_PRECONDITION, "Could not find variable"),
        (request("odd", "read", path="absent/" + "é" * 100 + "/é" * 500), Code.NOT_FOUND, "absent/é"),
        (request("odd", "broadcast", x=np.ones((2, 1) * 4, np.float32)), Code.UNIMPLEMENTED, "Broadcast"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_has_its_code_and_cause(message, code, cause):
    got, details = refusal(PREDICTIONS.Predict, message, 60)
    assert (got, cause in details) == (code, True), details


def test_calls_that_are_no_requests():
    assert refusal(CHANNEL.unary_unary(PREDICT_PATH), b"\xff\xff", 60)[0] == Code.INVALID_ARGUMENT
    assert refusal(CHANNEL.stream_unary(PREDICT_PATH), iter([]), 60)[0] == Code.INVALID_ARGUMENT
    assert refusal(PREDICTIONS.MultiInference, inference_pb2.MultiInferenceRequest(), 60)[0] == Code.UNIMPLEMENTED


def test_the_size_limit_holds_also_for_a_compressed_message():
    for compression in None, grpc.Compression.Gzip:
        fits, too_large = (request("odd", "total", x=np.ones((LIMIT // 8 + n, 2), np.float32)) for n in (-100, 1))
        assert PREDICTIONS.Predict(fits, 60, compression=compression).outputs["y"].float_val == [LIMIT / 4 - 200]
        assert refusal(PREDICTIONS.Predict, too_large, 60, compression=compression)[0] == Code.RESOURCE_EXHAUSTED


def test_rest_and_grpc_share_the_budget_and_a_cancel_stops_the_run():
    steps = np.full(LIMIT // 10, 2**62)
    call = PREDICTIONS.Predict.future(request("assorted", "spin", steps=steps))
    block_until(lambda: measure("aiotf_running_calls") >= 1)
    assert REST.post("/v1/models/scaler:predict", content=b" " * (LIMIT // 2)).status_code == 503
    assert refusal(predict, "assorted", "spin", steps=steps)[0] == Code.UNAVAILABLE
    assert predict("scaler", x=ROW)["y"].tolist() == [[3, 6]]
    call.cancel()
    block_until(lambda: measure("aiotf_running_calls") == 0)
    assert measure("aiotf_request_seconds_count", method="grpc_predict", status="499") == 1
    assert REST.post("/v1/models/scaler:predict", content=b" " * (LIMIT // 2)).status_code == 400


def test_a_deadline_stops_the_run():
    assert refusal(PREDICTIONS.Predict, request("assorted", "spin", steps=[2**62]), 0.5)[0] == Code.DEADLINE_EXCEEDED
    block_until(lambda: measure("aiotf_running_calls") == 0)


def test_classify_and_regress():
    examples = [example(x=0.25), example(x=1.0)]
    spec = {"name": "assorted", "signature_name": "classify"}
    message = classification_pb2.ClassificationRequest(model_spec=spec, input={"example_list": {"examples": examples}})
    rows = PREDICTIONS.Classify(message, 60).result.classifications
    assert [[(each.label, each.score) for each in row.classes] for row in rows] == [
        [("none", 0.25), ("not none", 0.75)],
        [("none", 1), ("not none", 0)],
    ]
    with_context = {"example_list_with_context": {"examples": examples, "context": example(shift=10)}}
    message = regression_pb2.RegressionRequest(model_spec=spec, input=with_context)
    assert "does not suit" in refusal(PREDICTIONS.Regress, message, 60)[1]
    message.model_spec.signature_name = "regress"
    assert [each.value for each in PREDICTIONS.Regress(message, 60).result.regressions] == [20.5, 22]
    message.ClearField("input")
    assert refusal(PREDICTIONS.Regress, message, 60)[0] == Code.INVALID_ARGUMENT


def test_metadata():
    message = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "odd"})
    assert refusal(PREDICTIONS.GetModelMetadata, message, 60)[0] == Code.INVALID_ARGUMENT
    message.metadata_field.append("signature_def")
    response = PREDICTIONS.GetModelMetadata(message, 60)
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert response.metadata["signature_def"].Unpack(signatures)
    default = signatures.signature_def["serving_default"]
    x = default.inputs["x"]
    assert (tf.as_dtype(x.dtype), tf.TensorShape(x.tensor_shape).as_list()) == (tf.float32, [None, 2])
    assert (tf.make_ndarray(default.defaults["by"]), response.model_spec.version.value) == (10, 1)


def test_status():
    def states(**spec):
        response = MODELS.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec=spec), 60)
        return [(each.version, each.State.Name(each.state)) for each in response.model_version_status]

    assert states(name="scaler") == [(2, "AVAILABLE"), (1, "AVAILABLE")]
    assert states(name="scaler", version={"value": 1}) == [(1, "AVAILABLE")]
    assert refusal(states, name="other")[0] == Code.NOT_FOUND
