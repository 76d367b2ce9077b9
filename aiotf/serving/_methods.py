"""The requests and responses of `:predict`, `:classify` and `:regress`."""

import functools
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiotf import DType, Model, Signature, encode_example
from aiotf._json_tensors import brief, decode_inputs, decode_string, encode_output, find_signature, flatten, is_named
from aiotf.errors import DeadlineExceededError, InvalidArgumentError
from aiotf.serving._json import parse_request

Tensors = Mapping[str, NDArray[Any]]


class Run(NamedTuple):
    """What a request asks of the model, and how the outputs become its response."""

    signature: str
    inputs: Tensors
    respond: Callable[[Tensors], dict[str, Any]]


def read_request(model: Model, method: str, body: bytes, max_bytes: float, deadline: float) -> Run:
    request = parse_request(body)
    name, signature = find_signature(model, request.get("signature_name"))
    if method == "predict":
        if ("instances" in request) == ("inputs" in request):
            raise InvalidArgumentError('The request must have either "instances" or "inputs", and not both.')
        if "inputs" in request:
            return Run(name, decode_inputs(request["inputs"], signature.inputs), _outputs)
        return Run(name, decode_inputs(_columns(request["instances"]), signature.inputs), _predictions)
    _check_takes_examples(method, name, signature)
    examples = _examples(request, max_bytes, deadline)
    respond = functools.partial(_classifications if method == "classify" else _regressions, len(examples))
    return Run(name, {"inputs": examples}, respond)


def _columns(instances: Any) -> Any:
    if type(instances) is not list or not instances:
        raise InvalidArgumentError(f'"instances" must be a list of one or more rows, not {brief(instances)}.')
    first = instances[0]
    if not is_named(first):
        return instances
    for index, instance in enumerate(instances):
        if type(instance) is not dict or instance.keys() != first.keys():
            raise InvalidArgumentError(f"Instance {index} must name the same inputs as the first: {brief([*first])}.")
    return {name: [instance[name] for instance in instances] for name in first}


def _outputs(outputs: Tensors) -> dict[str, Any]:
    encoded = {name: encode_output(name, array) for name, array in outputs.items()}
    return {"outputs": encoded.popitem()[1] if len(encoded) == 1 else encoded}


def _predictions(outputs: Tensors) -> dict[str, Any]:
    encoded = [encode_output(name, array) for name, array in outputs.items()]
    if len(encoded) == 1:
        return {"predictions": encoded[0]}
    if len({array.shape[:1] for array in encoded}) != 1 or not encoded[0].ndim:
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        raise InvalidArgumentError(f'The outputs {shapes} cannot be split into rows. Send "inputs", not "instances".')
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in zip(*encoded, strict=True)]}


def _check_takes_examples(method: str, name: str, signature: Signature) -> None:
    """By inputs and outputs, since TensorFlow 2 gives every signature the method name of `:predict`."""
    wanted = ("classes", "scores") if method == "classify" else ("outputs",)
    examples = signature.inputs.get("inputs")
    if examples is None or examples.dtype is not DType.string or signature.outputs.keys().isdisjoint(wanted):
        raise InvalidArgumentError(
            f"The signature {name!r} does not suit :{method}, which needs the string input 'inputs' and the output "
            f'{" or ".join(map(repr, wanted))}. Use :predict, or another "signature_name".'
        )


def _examples(request: dict[str, Any], max_bytes: float, deadline: float) -> NDArray[Any]:
    examples, context = request.get("examples"), request.get("context", {})
    if type(examples) is not list or not examples:
        raise InvalidArgumentError(f'"examples" must be a list of one or more objects, not {brief(examples)}.')
    shared = _example(context, "The context")
    if len(shared) * len(examples) > max_bytes:
        raise InvalidArgumentError(f"The context, repeated for each example, is over the limit of {max_bytes:,} bytes.")
    serialized = []
    for index, features in enumerate(examples):
        if monotonic() > deadline:  # millions of examples fit in one body
            raise DeadlineExceededError("The examples could not be read within the timeout. Send fewer in a request.")
        # Protocol buffers merge when they are concatenated.
        serialized.append(shared + _example(features, f"Example {index}"))
        if both := features.keys() & context.keys():
            raise InvalidArgumentError(f"The feature {brief(min(both))} is in both the context and example {index}.")
    return np.array(serialized, object)


def _example(features: Any, label: str) -> bytes:
    if type(features) is not dict:
        raise InvalidArgumentError(f"{label} must be an object of features, not {brief(features)}.")
    return encode_example({name: _feature(value, f"{label}: {brief(name)}") for name, value in features.items()})


def _feature(value: Any, label: str) -> list[Any]:
    elements = flatten(value, label)[1]
    kinds = set(map(type, elements))
    if kinds <= {int, float, bool}:
        return elements
    if kinds <= {str, dict}:
        return [decode_string(element, label) for element in elements]
    raise InvalidArgumentError(f"{label} must hold only numbers or only strings, not {brief(value)}.")


def _classifications(count: int, outputs: Tensors) -> dict[str, Any]:
    present = {name: encode_output(name, outputs[name]) for name in ("classes", "scores") if name in outputs}
    shapes = [array.shape for array in present.values()]
    if shapes[0] != shapes[-1] or len(shapes[0]) != 2 or shapes[0][0] != count:
        raise InvalidArgumentError(f"Classes and scores must have the shape ({count}, classes), but have {shapes}.")
    classes = present.get("classes", np.full(shapes[0], "", object))
    scores = present.get("scores", np.zeros(shapes[0]))
    return {"results": [list(zip(*row, strict=True)) for row in zip(classes, scores, strict=True)]}


def _regressions(count: int, outputs: Tensors) -> dict[str, Any]:
    values = outputs["outputs"]
    if values.shape not in ((count,), (count, 1)):
        raise InvalidArgumentError(f"A regression gives one value an example, but {count} gave shape {values.shape}.")
    return {"results": encode_output("outputs", values.reshape(count))}
