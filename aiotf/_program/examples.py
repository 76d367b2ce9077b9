"""Which features of a `tf.Example` a program parses. Only its graph says that, and of what types they are."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from aiotf._program.kinds import EXAMPLE_PARSERS
from aiotf._program.program import Program
from aiotf._program.references import data_inputs, node_of
from aiotf._values.dtypes import DType, Shape
from aiotf._values.tensors import array_from_proto


class Feature(NamedTuple):
    dtype: DType
    shape: Shape  # None if its length varies
    required: bool


def features_parsed_by(program: Program) -> dict[str, Feature]:
    """`program` must have its weights, since the names of many features are one large constant."""
    features: dict[str, Feature] = {}
    for body in program.nodes.values(), *(function.node_def for function in program.functions.values()):
        nodes = {node.name: node for node in body}
        for node in body:
            if node.op in EXAMPLE_PARSERS:
                features.update(_features_of(node, nodes))
    return features


def _features_of(parser: Any, nodes: Mapping[str, Any]) -> Iterator[tuple[str, Feature]]:
    def constant(reference: str) -> Any:
        """The TensorProto, or None if the value is computed or comes from outside the function."""
        node = nodes.get(node_of(reference))
        if node is not None and node.op in ("Identity", "Reshape"):
            return constant(node.input[0])
        return node.attr["value"].tensor if node is not None and node.op == "Const" else None

    attrs, inputs = parser.attr, data_inputs(parser)
    sparse_types, dense_types = attrs["sparse_types"].list.type, attrs["Tdense"].list.type
    # All three ops end with a default for each dense feature, and name their features in the order of `types`.
    types = [*sparse_types, *dense_types, *attrs["ragged_value_types"].list.type]
    first_default = len(inputs) - len(dense_types)
    if parser.op == "ParseSingleExample":
        keys = [*attrs["sparse_keys"].list.s, *attrs["dense_keys"].list.s]
    else:
        tensors = [constant(name) for name in inputs[2:first_default]]
        if None in tensors:
            return
        keys = [key for tensor in tensors for key in array_from_proto(tensor, "The name of a feature").flat]
    for index, (key, dtype) in enumerate(zip(keys, types, strict=True)):
        feature, dense = Feature(DType(dtype), None, False), index - len(sparse_types)
        if 0 <= dense < len(dense_types):
            shape = tuple(dim.size for dim in attrs["dense_shapes"].list.shape[dense].dim)
            default = constant(inputs[first_default + dense])
            no_default = default is not None and any(dim.size == 0 for dim in default.tensor_shape.dim)
            if -1 not in shape:
                feature = Feature(DType(dtype), shape, no_default)
        yield key.decode(errors="replace"), feature
