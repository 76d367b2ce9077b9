"""A SavedModel's signatures: what they take and give, and calling them by name."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np

from aiotf._calls.batch_layout import Layout
from aiotf._calls.batch_runner import BatchRunner
from aiotf._calls.batcher import Batcher
from aiotf._calls.batching import Batching
from aiotf._calls.call import Endpoint
from aiotf._calls.stats import Recorder
from aiotf._core.job import Job
from aiotf._graph.graph import Graph
from aiotf._graph.lookup import fed_output
from aiotf._graph.operation import Output
from aiotf._model.tables import is_tabular, table_inputs
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import Feed, RunPlan
from aiotf._util.messages import listing, shape_text, suggestion
from aiotf._util.terminal import one_line
from aiotf._values.dtypes import Array, DType, Shape
from aiotf._values.tensors import array_from_proto
from aiotf.errors import InvalidArgumentError

_SPARSE, _RAGGED = 1, 3  # values of TypeSpecProto.TypeSpecClass


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a signature, as the graph has it.

    name: its tensor's name in the graph, such as "x:0", for use with `model.session`.
    dtype: its `DType`.
    shape: a tuple with None for a size that may be any, or None if the rank may be any too.
    default: the value of an input that a call leaves out, or None if it must be given.
    """

    name: str
    dtype: DType
    shape: Shape
    default: Array | None = field(default=None, compare=False)

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else shape_text(self.shape)
        return f"{self.dtype} {shape}{'' if self.default is None else f', default {one_line(str(self.default))}'}"


@dataclass(frozen=True)
class Signature:
    """One way to call a model.

    inputs, outputs: a `TensorSpec` for each name that `predict` takes, and for each that it returns.
    method_name: TF Serving's kind of call, such as "tensorflow/serving/predict". It may be empty.
    """

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    method_name: str

    def __str__(self) -> str:
        roles = ("input ", self.inputs), ("output", self.outputs)
        return "\n".join(f"{role} {one_line(name)}: {spec}" for role, specs in roles for name, spec in specs.items())

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k!r}: {v}" for k, v in specs.items()) for specs in (self.inputs, self.outputs))
        return f"<aiotf.Signature {{{inputs}}} -> {{{outputs}}}>"


class Signatures(dict[str, Signature]):
    """`Model.signatures`, which is read-only and prints as a list."""

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("model.signatures is read-only. Its copy() is a plain dict.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:  # `copy.copy` would otherwise set the items one by one
        return Signatures, (dict(self),)

    def __repr__(self) -> str:
        parts = [f"{one_line(name)}\n{textwrap.indent(str(signature), '  ')}" for name, signature in self.items()]
        return "\n".join(parts) or "no signatures"


def read_signature(graph: Graph, signature_def: Any) -> Signature:
    """Types and shapes come from the graph, because signatures can be wrong about them."""

    def specs(infos: Any, defaults: Any) -> Mapping[str, TensorSpec]:
        found = {}
        for outer in sorted(infos):
            for name, tensor_name in components(outer, infos[outer]):
                tensor = fed_output(graph._store, tensor_name)
                default = array_from_proto(defaults[name], f"The default of {name!r}") if name in defaults else None
                if default is not None:
                    default.flags.writeable = False
                found[name] = TensorSpec(tensor.name, tensor.dtype, tensor.shape, default)
        return MappingProxyType(found)

    inputs = specs(signature_def.inputs, signature_def.defaults)
    return Signature(inputs, specs(signature_def.outputs, {}), signature_def.method_name)


def components(name: str, info: Any) -> Iterator[tuple[str, str]]:
    """The dense tensors behind an input or output, each with a name of its own."""
    encoding = info.WhichOneof("value")
    if encoding == "coo_sparse":
        for part in "indices", "values", "dense_shape":
            yield f"{name}.{part}", getattr(info.coo_sparse, f"{part}_tensor_name")
    elif encoding == "composite_tensor":
        inner = info.composite_tensor.components
        parts = [str(index) for index in range(len(inner))]
        kind = info.composite_tensor.type_spec.type_spec_class
        if kind == _SPARSE:
            parts = ["indices", "values", "dense_shape"]
        elif kind == _RAGGED:
            splits = ["row_splits"] if len(parts) == 2 else [f"row_splits_{depth}" for depth in parts[:-1]]
            parts = ["values", *splits]
        for part, component in zip(parts, inner, strict=False):
            yield from components(f"{name}.{part}", component)
    else:
        yield name, info.name


class SignatureEndpoint(Endpoint):
    """Turns inputs by name into the feeds of one signature's plan, and its fetches into outputs by name."""

    # The `LoadedVersion` that makes the endpoint sets these two.
    folder: Path
    writes_state: bool
    _runner: BatchRunner | None = None

    def __init__(
        self, name: str, signature: Signature, runtime: NativeSession, check_shapes: bool, recorder: Recorder
    ) -> None:
        graph = runtime.graph
        inputs: list[Output] = [graph[spec.name] for spec in signature.inputs.values()]
        outputs: list[Output] = [graph[spec.name] for spec in signature.outputs.values()]
        feeds = [
            Feed(tensor, check_shapes, f"The input {key!r}")
            for key, tensor in zip(signature.inputs, inputs, strict=True)
        ]
        super().__init__(RunPlan(runtime, inputs, outputs, []), feeds, recorder)
        self.label = f"The signature {name!r} of the {runtime.lifetime.label}"
        self.name = name
        self.signature = signature
        self._by_name = dict(zip(signature.inputs, feeds, strict=True))
        self._output_names = tuple(signature.outputs)
        required = [key for key, spec in signature.inputs.items() if spec.default is None]
        bare = required or list(signature.inputs)
        self._bare_name = bare[0] if len(bare) == 1 else None
        self._sole_feed = feeds[0] if len(feeds) == 1 else None

    def enable_batching(self, batching: Batching) -> None:
        self.batcher = batcher = Batcher(self, Layout(*self.layout_arguments(batching)), batching)
        self._runner = batcher.runner

    def can_batch(self, job: Job, inputs: Any) -> bool:
        self._runner = self._runner or BatchRunner(self, Layout(*self.layout_arguments(Batching())), Batching())
        return self._runner.can_join(job, self.convert(inputs))

    def layout_arguments(self, batching: Batching) -> tuple[Any, ...]:
        """The arguments of its batches' `Layout`. A name in `batching` that it lacks is for another signature."""
        specs = self.signature.inputs
        positions = {name: index for index, name in enumerate(specs)}
        return (
            self.feeds,
            [(f"The output {name!r}", spec.shape) for name, spec in self.signature.outputs.items()],
            {positions[name] for name in batching.shared if name in positions},
            {positions[name]: value for name, value in batching.pad_values.items() if name in positions},
            {positions[name]: spec.default for name, spec in specs.items() if spec.default is not None},
        )

    def warm_up(self, job: Job, inputs: Any) -> None:
        if isinstance(self.batcher, Batcher):
            self.batcher.runner.warm_up(job, self.convert(inputs))
        else:
            self.plan.run(job, self.convert(inputs))

    def convert(self, inputs: Any) -> list[Array]:
        if type(inputs) is np.ndarray and self._sole_feed is not None:
            return [self._sole_feed.convert(inputs)]
        if type(inputs) is not dict:
            if inputs is None:
                inputs = {}
            elif is_tabular(inputs):
                inputs = table_inputs(inputs, self.signature.inputs, self._bare_name)
            elif not isinstance(inputs, Mapping):
                if self._bare_name is None:
                    raise InvalidArgumentError(f"Give the inputs by name, in a dict. {self.expected()}")
                inputs = {self._bare_name: inputs}
        if inputs.keys() == self._by_name.keys():
            return [feed.convert(inputs[name]) for name, feed in self._by_name.items()]
        return self._convert_with_defaults(inputs)

    def present(self, results: list[Array]) -> dict[str, Array]:
        names = self._output_names
        return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results, strict=True))

    def _convert_with_defaults(self, inputs: Mapping[Any, Any]) -> list[Array]:
        specs = self.signature.inputs
        if unknown := [name for name in inputs if name not in specs]:
            raise InvalidArgumentError(
                f"Unknown input {listing(unknown)}.{suggestion(unknown[0], specs)} {self.expected()}"
            )
        if missing := [name for name, spec in specs.items() if name not in inputs and spec.default is None]:
            raise InvalidArgumentError(f"Missing input {listing(missing)}. {self.expected()}")
        defaults = {name: spec.default for name, spec in specs.items() if spec.default is not None}
        return [
            feed.convert(inputs[name]) if name in inputs else defaults[name] for name, feed in self._by_name.items()
        ]

    def expected(self) -> str:
        described = [
            f"{name!r} ({spec.dtype}, {'any shape' if spec.shape is None else shape_text(spec.shape)})"
            for name, spec in self.signature.inputs.items()
        ]
        return f"The signature {self.name!r} takes {', '.join(described) or 'no input'}."
