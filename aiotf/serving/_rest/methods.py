"""The JSON requests and responses of `:predict`, `:classify` and `:regress`."""

import codecs
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotf import Model, Signature, TensorSpec, encode_example
from aiotf._formats.json_tensors import (
    MOST_AXES,
    bare_input,
    brief,
    decode_inputs,
    decode_string,
    encode_output,
    flatten,
    is_named,
)
from aiotf._model.lookup import find_signature
from aiotf.errors import InvalidArgumentError
from aiotf.serving._requests.limits import Claim
from aiotf.serving._requests.methods import (
    ParsedRequest,
    Tensors,
    claim_context,
    classes_and_scores,
    regressions,
    require_takes_examples,
)
from aiotf.serving._rest.json_text import serialize, too_deep
from aiotf.serving._rest.long_json import (
    LongList,
    LongObject,
    parse_long,
    pieces_of,
    require_time_left,
    whole,
    with_keys,
)

_ELEMENTS_A_PIECE = 16 * 1024
_REQUEST_KEYS = ("signature_name", "instances", "inputs", "examples", "context")
_BYTES_A_NAME = 100  # about what a short string takes in a set


def read_request(model: Model, method: str, body: bytes, claim: Claim, deadline: float) -> ParsedRequest:
    request = with_keys(parse_long(body.removeprefix(codecs.BOM_UTF8), deadline), _REQUEST_KEYS)
    if type(request) is not dict:
        raise InvalidArgumentError('The body must be a JSON object, such as {"instances": [...]}.')
    name, signature = find_signature(model, request.get("signature_name"))
    if method == "predict":
        if ("instances" in request) == ("inputs" in request):
            raise InvalidArgumentError('The request must have either "instances" or "inputs", and not both.')
        if "inputs" in request:
            return ParsedRequest(name, _read_inputs(request["inputs"], signature.inputs), _outputs)
        count, inputs = _read_instances(request["instances"], signature.inputs)
        return ParsedRequest(name, inputs, functools.partial(_predictions, count, signature))
    require_takes_examples(method, name, signature)
    examples = _read_examples(request, claim, deadline)
    respond = functools.partial(_classifications if method == "classify" else _regressions, len(examples))
    return ParsedRequest(name, {"inputs": examples}, respond)


def _read_inputs(value: Any, specs: Mapping[str, TensorSpec]) -> Tensors:
    """As in TF Serving, a key that the signature lacks is ignored here, though not in "instances"."""
    value = with_keys(value, specs)
    named = value if is_named(value) else {bare_input(specs): value}
    return {name: _tensor(name, tensor, specs) for name, tensor in named.items() if name in specs}


def _read_instances(instances: Any, specs: Mapping[str, TensorSpec]) -> tuple[int, Tensors]:
    if type(instances) not in (list, LongList) or not instances:
        raise InvalidArgumentError(f'"instances" must be a list of one or more rows, not {brief(instances)}.')
    if type(instances) is list and not is_named(instances[0]):  # the usual case: a short list of bare rows
        return len(instances), decode_inputs(instances, specs)
    count, names = 0, None
    columns: dict[str, list[NDArray[Any]]] = {}
    for piece in pieces_of(instances):
        piece[0] = with_keys(piece[0], specs)
        if not count and is_named(piece[0]):
            names = piece[0].keys()
        if names is None:
            name = bare_input(specs)
            columns.setdefault(name, []).append(_rows(name, piece, specs))
        else:
            for index, instance in enumerate(piece, count):
                if type(instance) is not dict or instance.keys() != names:
                    raise InvalidArgumentError(
                        f"Instance {index} must name the same inputs as the first: {brief([*names])}."
                    )
            for name in names:
                columns.setdefault(name, []).append(_rows(name, [instance[name] for instance in piece], specs))
        count += len(piece)
    return count, {name: _join(name, parts) for name, parts in columns.items()}


def _tensor(name: str, value: Any, specs: Mapping[str, TensorSpec]) -> NDArray[Any]:
    if type(value) is LongList:
        return _join(name, [_rows(name, piece, specs) for piece in value.pieces()])
    return decode_inputs({name: with_keys(value)}, specs)[name]


def _rows(name: str, piece: list[Any], specs: Mapping[str, TensorSpec]) -> NDArray[Any]:
    if type(piece[0]) not in (LongList, LongObject):
        return decode_inputs({name: piece}, specs)[name]
    row = _tensor(name, piece[0], specs)
    if row.ndim == MOST_AXES:
        raise too_deep()
    return row[None]


def _join(name: str, parts: list[NDArray[Any]]) -> NDArray[Any]:
    if len(parts) == 1:
        return parts[0]
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        raise InvalidArgumentError(f"The input {name!r} is not rectangular: its rows differ in length.")
    return np.concatenate(parts)


def _outputs(outputs: Tensors) -> bytes:
    encoded = {name: encode_output(name, array) for name, array in outputs.items()}
    return serialize({"outputs": encoded.popitem()[1] if len(encoded) == 1 else encoded})


def _predictions(count: int, signature: Signature, outputs: Tensors) -> bytes:
    elements = 1
    for name, array in outputs.items():
        if array.shape[:1] != (count,) or (count > 1 and _only_seems_to_have_rows(name, signature)):
            raise InvalidArgumentError(
                f"The output {name!r}, of shape {list(array.shape)}, cannot be split into rows, one for each of "
                f'{count} instances. Send "inputs", not "instances".'
            )
        elements += array.size
    if elements <= _ELEMENTS_A_PIECE:
        return b'{"predictions":%b}' % _serialize_rows(outputs)
    # In pieces, since each holds the GIL, and rows as objects take many times the memory of their text.
    step = max(1, count * _ELEMENTS_A_PIECE // elements)
    pieces = ({name: array[at : at + step] for name, array in outputs.items()} for at in range(0, count, step))
    return b'{"predictions":[%b]}' % b",".join([_serialize_rows(piece)[1:-1] for piece in pieces])


def _only_seems_to_have_rows(name: str, signature: Signature) -> bool:
    """Whether the graph fixes the output's length, though it takes any number of rows.

    So it does for a mean over the rows, and for the `dense_shape` that comes with every sparse output.
    """
    shape = signature.outputs[name].shape
    if not shape or shape[0] is None:
        return False
    return all(not spec.shape or spec.shape[0] != shape[0] for spec in signature.inputs.values())


def _serialize_rows(outputs: Tensors) -> bytes:
    encoded = [encode_output(name, array) for name, array in outputs.items()]
    if len(encoded) == 1:
        return serialize(encoded[0])
    return serialize([dict(zip(outputs, row, strict=True)) for row in zip(*encoded, strict=True)])


def _read_examples(request: dict[str, Any], claim: Claim, deadline: float) -> NDArray[Any]:
    examples, context = request.get("examples"), request.get("context", {})
    if type(examples) not in (list, LongList) or not examples:
        raise InvalidArgumentError(f'"examples" must be a list of one or more objects, not {brief(examples)}.')
    shared_names: set[str] = set()

    def note_shared(names: Iterable[str]) -> None:
        shared_names.update(names)
        claim.grow_to(len(shared_names) * _BYTES_A_NAME, "The context, with all its features,")

    def refuse_shared(names: Iterable[str]) -> None:
        if both := shared_names.intersection(names):
            raise InvalidArgumentError(
                f"The feature {brief(min(both))} is in both the context and example {len(serialized)}."
            )

    shared = _example(context, "The context", note_shared)
    serialized: list[bytes] = []
    for piece in pieces_of(examples):
        claim_context(shared, len(serialized) + len(piece), claim)
        for features in piece:
            require_time_left(deadline)  # One piece may hold tens of thousands of examples.
            serialized.append(shared + _example(features, f"Example {len(serialized)}", refuse_shared))
    return np.array(serialized, object)


def _example(features: Any, label: str, check_names: Callable[[Iterable[str]], None]) -> bytes:
    """A long object is encoded a piece at a time, since joined messages parse as merged."""
    if type(features) not in (dict, LongObject):
        raise InvalidArgumentError(f"{label} must be an object of features, not {brief(features)}.")
    encoded = []
    for piece in pieces_of(features):
        check_names(piece)
        values = {name: _feature(value, f"{label}: {brief(name)}") for name, value in piece.items()}
        encoded.append(encode_example(values))
    return b"".join(encoded)


def _feature(value: Any, label: str) -> list[Any]:
    elements = flatten(whole(value), label)[1]
    kinds = set(map(type, elements))
    if kinds <= {int, float, bool}:
        return elements
    if kinds <= {str, dict}:
        return [decode_string(element, label) for element in elements]
    raise InvalidArgumentError(f"{label} must hold only numbers or only strings, not {brief(value)}.")


def _classifications(count: int, outputs: Tensors) -> bytes:
    classes, scores = classes_and_scores(count, outputs)
    rows = zip(encode_output("classes", classes), encode_output("scores", scores), strict=True)
    return serialize({"results": [list(zip(*row, strict=True)) for row in rows]})


def _regressions(count: int, outputs: Tensors) -> bytes:
    return serialize({"results": encode_output("outputs", regressions(count, outputs))})
