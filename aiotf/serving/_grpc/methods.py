"""The gRPC requests and responses of Predict, Classify and Regress."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiotf import Model, TensorSpec
from aiotf._formats.json_tensors import brief, require_input
from aiotf._formats.tensor_protos import read_tensor, write_tensor
from aiotf._model.lookup import find_signature
from aiotf.errors import InvalidArgumentError
from aiotf.serving._grpc.settings import GrpcSettings
from aiotf.serving._requests.limits import Claim
from aiotf.serving._requests.methods import (
    ParsedRequest,
    Tensors,
    claim_context,
    classes_and_scores,
    regressions,
    require_takes_examples,
)


def read_request(
    model: Model, method: str, request: Any, response: Any, size: int, claim: Claim, settings: GrpcSettings
) -> ParsedRequest:
    """`size` is the request's in bytes, and `response` is the message that the outputs will be written to."""
    name, signature = find_signature(model, request.model_spec.signature_name)
    response.model_spec.signature_name = name
    if method == "predict":
        wanted = _wanted_outputs(request.output_filter, signature.outputs)
        respond = functools.partial(_outputs, wanted, settings.writes_tensor_content, response)
        return ParsedRequest(name, _inputs(request.inputs, signature.inputs, size, claim), respond)
    require_takes_examples(method, name, signature)
    with_context = request.input.example_list_with_context
    examples = request.input.example_list.examples or with_context.examples
    if not examples:
        raise InvalidArgumentError("The input must have one or more examples.")
    claim_context(context := with_context.context, len(examples), claim)
    respond = functools.partial(_classifications if method == "classify" else _regressions, len(examples), response)
    return ParsedRequest(name, {"inputs": np.array([context + example for example in examples], object)}, respond)


def _wanted_outputs(output_filter: Any, outputs: Mapping[str, TensorSpec]) -> Mapping[str, TensorSpec]:
    wanted = {}
    for name in output_filter:
        if name not in outputs:
            raise InvalidArgumentError(f"output_filter names {brief(name)}, but the outputs are {list(outputs)}.")
        if name in wanted:
            raise InvalidArgumentError(f"output_filter names {name!r} twice.")
        wanted[name] = outputs[name]
    return wanted or outputs


def _inputs(tensors: Mapping[str, Any], specs: Mapping[str, TensorSpec], size: int, claim: Claim) -> Tensors:
    def reserve(more: int) -> None:
        nonlocal size
        size += more
        claim.grow_to(size, "The request, with its tensors filled up to their shapes,")

    return {
        name: read_tensor(tensors[name], require_input(name, specs).dtype, f"The input {name!r}", reserve)
        for name in tensors
    }


def _outputs(wanted: Mapping[str, TensorSpec], as_content: bool, response: Any, outputs: Tensors) -> Any:
    for name, spec in wanted.items():
        write_tensor(response.outputs[name], outputs[name], spec.dtype, as_content)
    return response.SerializeToString()


def _classifications(count: int, response: Any, outputs: Tensors) -> Any:
    classes, scores = classes_and_scores(count, outputs)
    if classes.dtype != object:
        raise InvalidArgumentError(f"The classes must be strings, but are {classes.dtype}. Use Predict.")
    for labels, row in zip(classes.tolist(), _floats(scores, "scores"), strict=True):
        add = response.result.classifications.add().classes.add
        for label, score in zip(labels, row, strict=True):
            add(label=label.decode(errors="backslashreplace"), score=score)
    return response.SerializeToString()


def _regressions(count: int, response: Any, outputs: Tensors) -> Any:
    for value in _floats(regressions(count, outputs), "outputs"):
        response.result.regressions.add(value=value)
    return response.SerializeToString()


def _floats(array: Any, name: str) -> Any:
    if array.dtype.kind in "Oc":
        raise InvalidArgumentError(f"The output {name!r} must hold real numbers. Use Predict.")
    return array.astype(np.float64).tolist()
