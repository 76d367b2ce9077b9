"""Reads the requests that a model carries for TensorFlow Serving to warm it up with."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._formats.serving_messages import message_class
from aiotf._formats.tensor_protos import read_tensor
from aiotf._formats.tfrecord import read_records
from aiotf._util.checks import read_file
from aiotf._values.dtypes import from_native
from aiotf.errors import DataLossError, InvalidArgumentError

REQUESTS_FILE = Path("assets.extra", "tf_serving_warmup_requests")

_MOST_RECORDS = 1000  # TensorFlow Serving's own limit
_MOST_TENSOR_BYTES = 2**31  # the size of the largest message that could spell it out


def recorded_requests(file: Path) -> Iterator[tuple[str | None, Any]]:
    """Each request's signature, with None for the default one, and its inputs."""
    data = read_file(file)
    try:
        for record in islice(read_records(io.BytesIO(data)), _MOST_RECORDS):
            log = message_class("PredictionLog").FromString(record)
            kind = log.WhichOneof("value")
            if kind is not None:  # the other kinds of log name no signature
                request = getattr(log, kind).request
                if kind == "predict_log":
                    inputs: Any = {name: _tensor(each, f"The input {name!r}") for name, each in request.inputs.items()}
                else:
                    with_context = request.input.example_list_with_context
                    examples = request.input.example_list.examples or with_context.examples
                    inputs = [with_context.context + example for example in examples]  # joined messages parse as merged
                for task in request.tasks if kind == "multi_inference_log" else [request]:
                    yield task.model_spec.signature_name or None, inputs
    except (DecodeError, UnicodeDecodeError, DataLossError):
        raise DataLossError(f"{file} is damaged, or not an uncompressed TFRecord file of PredictionLogs.") from None


def _tensor(proto: Any, label: str) -> Any:
    def refuse_if_huge(size: int) -> None:
        if size > _MOST_TENSOR_BYTES:
            raise InvalidArgumentError(f"{label} would take {size:,} bytes.")

    return read_tensor(proto, from_native(proto.dtype, label), label, refuse_if_huge)
