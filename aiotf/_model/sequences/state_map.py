"""What `state=` means for one version of a model: checks its names, and finds the endpoint for each signature."""

import reprlib
from collections.abc import Mapping
from typing import Any

from aiotf._calls.batching import Batching
from aiotf._model.sequences.batcher import StepBatcher
from aiotf._model.sequences.endpoint import StepEndpoint
from aiotf._model.signature import SignatureEndpoint, TensorSpec
from aiotf._model.version import LoadedVersion
from aiotf._util.messages import listing, shape_text, suggestion
from aiotf.errors import InvalidArgumentError


def require_state(state: Any) -> dict[str, str]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise InvalidArgumentError(
            f"state must map the name of each input to that of the output which feeds it, not be {reprlib.repr(state)}."
        )
    return dict(state)


class StateMap:
    """The sequences of a version that have equal `state=` share one, and so their steps can share batches."""

    def __init__(self, version: LoadedVersion, state: dict[str, str], batching: Batching | None) -> None:
        signatures = [version.endpoint(name) for name in version.runnable]
        for input_name, output_name in state.items():
            _require_names(signatures, input_name, output_name)
            _require_fit(signatures, input_name, output_name)
        self._version = version
        self._state = state
        self._batching = batching
        # A caller may give a part of the state at a step whose own signature does not take it.
        self._feeds = {
            name: feed
            for endpoint in signatures
            for name, feed in zip(endpoint.signature.inputs, endpoint.feeds, strict=True)
            if name in state
        }
        self._endpoints: dict[SignatureEndpoint, StepEndpoint] = {}

    def endpoint(self, name: Any) -> StepEndpoint:
        """Under LOCK."""
        plain = self._version.endpoint(name)
        endpoint = self._endpoints.get(plain)
        if endpoint is None:
            endpoint = StepEndpoint(plain, self._state, self._feeds)
            if self._batching is not None:
                endpoint.batcher = StepBatcher(endpoint, self._batching)
            self._endpoints[plain] = endpoint
        return endpoint


def _require_names(signatures: list[SignatureEndpoint], input_name: str, output_name: str) -> None:
    inputs = sorted({name for endpoint in signatures for name in endpoint.signature.inputs})
    outputs = sorted({name for endpoint in signatures for name in endpoint.signature.outputs})
    for kind, name, known in ("input", input_name, inputs), ("output", output_name, outputs):
        if name not in known:
            is_swapped = input_name in outputs and output_name in inputs
            hint = " It maps inputs to outputs, and not the other way." if is_swapped else suggestion(name, known)
            raise InvalidArgumentError(
                f"state names the {kind} {listing([name])}, which no signature has.{hint} "
                f"The {kind}s are {listing(known)}."
            )


def _require_fit(signatures: list[SignatureEndpoint], input_name: str, output_name: str) -> None:
    """Each signature's output must fit its own input of that name or, if it has none, that of some other."""
    takers = [endpoint for endpoint in signatures if input_name in endpoint.signature.inputs]
    for giver in signatures:
        if (output := giver.signature.outputs.get(output_name)) is not None:
            candidates = [giver] if giver in takers else takers
            if not any(_fits(output, taker.signature.inputs[input_name]) for taker in candidates):
                taker = candidates[0]
                raise InvalidArgumentError(
                    f"The output {output_name!r} of {giver.name!r} ({_describe(output)}) cannot feed "
                    f"the input {input_name!r} of {taker.name!r} ({_describe(taker.signature.inputs[input_name])})."
                )


def _fits(output: TensorSpec, fed: TensorSpec) -> bool:
    if output.dtype != fed.dtype or output.shape is None or fed.shape is None:
        return output.dtype == fed.dtype
    same_rank = len(output.shape) == len(fed.shape)
    return same_rank and all(
        None in sizes or sizes[0] == sizes[1] for sizes in zip(output.shape, fed.shape, strict=True)
    )


def _describe(spec: TensorSpec) -> str:
    return f"{spec.dtype}, {'any shape' if spec.shape is None else shape_text(spec.shape)}"
