"""Reads the requests that a model carries for TensorFlow Serving to warm it up with."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._formats.tfrecord import read_records
from aiotf._util.checks import read_file
from aiotf._util.schemas import message_classes
from aiotf._values import protos
from aiotf._values.tensors import array_from_proto
from aiotf.errors import DataLossError

REQUESTS_FILE = Path("assets.extra", "tf_serving_warmup_requests")

_MOST_RECORDS = 1000  # TensorFlow Serving's own limit

# A classification and a regression request have the same fields.
_PredictionLog = message_classes(
    {
        "ModelSpec": {"signature_name": (3, "string")},
        "Examples": {"examples": (1, "repeated bytes"), "context": (2, "bytes")},
        "Input": {"example_list": (1, "Examples"), "example_list_with_context": (2, "Examples")},
        "PredictRequest": {"model_spec": (1, "ModelSpec"), "inputs": (2, "map bytes")},
        "ExamplesRequest": {"model_spec": (1, "ModelSpec"), "input": (2, "Input")},
        "InferenceTask": {"model_spec": (1, "ModelSpec")},
        "MultiInferenceRequest": {"tasks": (1, "repeated InferenceTask"), "input": (2, "Input")},
        "PredictLog": {"request": (1, "PredictRequest")},
        "ExamplesLog": {"request": (1, "ExamplesRequest")},
        "MultiInferenceLog": {"request": (1, "MultiInferenceRequest")},
        "PredictionLog": {
            "classify_log": (2, "oneof ExamplesLog"),
            "regress_log": (3, "oneof ExamplesLog"),
            "multi_inference_log": (4, "oneof MultiInferenceLog"),
            "predict_log": (6, "oneof PredictLog"),
        },
    }
)("PredictionLog")


def recorded_requests(file: Path) -> Iterator[tuple[str | None, Any]]:
    """Each request's signature, with None for the default one, and its inputs."""
    data = read_file(file)
    try:
        for record in islice(read_records(io.BytesIO(data)), _MOST_RECORDS):
            log = _PredictionLog.FromString(record)
            kind = log.WhichOneof("value")
            if kind is not None:  # the other kinds of log name no signature
                request = getattr(log, kind).request
                inputs = _tensors(request.inputs) if kind == "predict_log" else _examples(request.input)
                for task in request.tasks if kind == "multi_inference_log" else [request]:
                    yield task.model_spec.signature_name or None, inputs
    except (DecodeError, UnicodeDecodeError, DataLossError):
        raise DataLossError(f"{file} is damaged, or not an uncompressed TFRecord file of PredictionLogs.") from None


def _tensors(inputs: Any) -> dict[str, Any]:
    return {
        name: array_from_proto(protos.TensorProto.FromString(data), f"The input {name!r}")
        for name, data in inputs.items()
    }


def _examples(given: Any) -> list[bytes]:
    listed = given.example_list if given.HasField("example_list") else given.example_list_with_context
    # Two serialized messages, one after the other, parse as their merger.
    return [listed.context + example for example in listed.examples]
