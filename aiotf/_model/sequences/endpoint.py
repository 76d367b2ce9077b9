"""A signature as sequences call it: the state goes in beside the caller's inputs, and is taken out of the outputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aiotf._calls.call import Endpoint
from aiotf._core.job import Job
from aiotf._model.sequences.cohort import Arrays
from aiotf._model.sequences.turns import Outcome, Request
from aiotf._model.signature import SignatureEndpoint, TensorSpec
from aiotf._model.tables import is_tabular, table_inputs
from aiotf._session.plan import Feed
from aiotf._values.dtypes import Array, DType, numpy_dtype
from aiotf._values.resident import resident_copy
from aiotf.errors import InvalidArgumentError

# The Inplace ops write to their input, and a TF1 variable is assigned in the buffer that a fetch of it shares.
_WRITE_TO_SHARED_BUFFERS = frozenset({"InplaceUpdate", "InplaceAdd", "InplaceSub", "Variable", "VariableV2"})


class StepEndpoint(Endpoint):
    """`state` maps inputs to the outputs that feed them, and `state_feeds` has what each such input accepts."""

    def __init__(self, plain: SignatureEndpoint, state: Mapping[str, str], state_feeds: Mapping[str, Feed]) -> None:
        super().__init__(plain.plan, plain.feeds, plain.recorder)
        self.plain, self.saved_plan = plain, plain.saved_plan
        self.name, self.folder, self.rounding = plain.name, plain.folder, plain.rounding
        self.label = f"{plain.label}, in sequences,"
        inputs, outputs = plain.signature.inputs, list(plain.signature.outputs)
        # Positions among the signature's inputs or outputs. `taken` and `produced` go by the state's input names.
        self.taken = {name: index for index, name in enumerate(inputs) if name in state}
        self.produced = {name: outputs.index(output) for name, output in state.items() if output in outputs}
        self.returned = {name: position for position, name in enumerate(outputs) if name not in state.values()}
        feeds = {**state_feeds, **{name: plain.feeds[index] for name, index in self.taken.items()}}
        self.carried = {name: feed for name, feed in feeds.items() if name not in self.produced}
        self._elsewhere = state.keys() - inputs.keys()
        self._others = {name: spec for name, spec in inputs.items() if name not in state}
        bare = [name for name, spec in self._others.items() if spec.default is None] or list(self._others)
        self._bare_name = bare[0] if len(bare) == 1 else None

    @functools.cached_property
    def _keep(self) -> frozenset[int] | None:
        """The outputs to leave in their tensors. None has the state copied in and out, so no op can change it."""
        is_safe = self.plan.traits().op_types.isdisjoint(_WRITE_TO_SHARED_BUFFERS)
        return frozenset(self.produced.values()) if is_safe else None

    def convert(self, request: Request) -> list[Array]:
        inputs = request.inputs
        if type(inputs) is not dict:
            inputs = self._by_name(inputs)
        if self.carried:
            inputs = self._keep_what_is_given(request, inputs)
        values = {**request.kept, **inputs}
        for name in self._elsewhere:
            values.pop(name, None)
        for name in self.taken:
            if name not in values:
                values[name] = _first_value(name, self.plain.signature.inputs[name])
        return self.plain.convert(values)

    def run(self, job: Job, arrays: Sequence[Array]) -> list[Array]:
        return self.plan.run(job, arrays, keep=self._keep)

    def answer(self, job: Job, request: Request) -> Outcome:
        return self.outcome(request, self.run(job, self.convert(request)))

    def outcome(self, request: Request, results: Sequence[Array]) -> Outcome:
        """Of a step that has run by itself."""
        produced = {name: results[position] for name, position in self.produced.items()}
        outputs = {name: results[position] for name, position in self.returned.items()}
        return outputs, self.next_state(request, produced), None

    def next_state(self, request: Request, new: Arrays) -> Arrays:
        """`new`, and the rest of the old state. None of that stays in the old cohort, which the sequence leaves."""
        kept = {**request.kept, **new}
        return kept if request.cohort is None else request.cohort.without_shares(request.sequence, kept)

    def _by_name(self, inputs: Any) -> Mapping[Any, Any]:
        """As `Model.predict` reads its inputs, but as if the signature had none for the state."""
        if inputs is None:
            return {}
        if type(inputs) is not np.ndarray:
            if is_tabular(inputs):
                return table_inputs(inputs, self._others, self._bare_name)
            if isinstance(inputs, Mapping):
                return inputs
        if self._bare_name is None:
            raise InvalidArgumentError(f"Give the inputs by name, in a dict. {self.plain.expected()}")
        return {self._bare_name: inputs}

    def _keep_what_is_given(self, request: Request, inputs: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """State that the caller gives, and that no output of this step replaces, is kept as a copy."""
        given = {
            name: resident_copy(feed.convert(inputs[name]).astype(numpy_dtype(feed.dtype), copy=False))
            for name, feed in self.carried.items()
            if name in inputs
        }
        request.kept = {**request.kept, **given}
        return {**inputs, **given}


def _first_value(name: str, spec: TensorSpec) -> Array:
    """The signature's default, or else zeros: one row, and length 0 on every other unknown axis."""
    if spec.default is not None:
        return spec.default
    if spec.shape is None:
        raise InvalidArgumentError(f"The input {name!r} has any shape, so it has no zeros. Give it at the first step.")
    shape = [int(axis == 0) if size is None else size for axis, size in enumerate(spec.shape)]
    return np.full(shape, b"", object) if spec.dtype is DType.string else np.zeros(shape, numpy_dtype(spec.dtype))
