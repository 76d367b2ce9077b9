"""`tf.Example`: which features a signature parses, and records to and from that form."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from aiotf import DType, Model, Signature
from aiotf._formats.json_tensors import brief
from aiotf._program.program import Program
from aiotf._program.references import Reference, node_of
from aiotf._scoring.records import Columns
from aiotf._values import protos
from aiotf._values.dtypes import Shape
from aiotf._values.tensors import array_from_proto
from aiotf.errors import InvalidArgumentError

_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_LISTS = {DType.string: "bytes_list", DType.float32: "float_list", DType.int64: "int64_list"}


class Feature(NamedTuple):
    dtype: DType
    shape: Shape
    required: bool


def parsed_features(model: Model, signature: Signature) -> dict[str, Feature]:
    """Empty unless the signature takes serialized examples. Only its graph says that, and of what types they are."""
    if [spec.dtype for spec in signature.inputs.values() if spec.default is None] != [DType.string]:
        return {}
    program = Program.parse(model.session.graph.to_graph_def())
    fed = {Reference.parse(spec.name) for spec in signature.inputs.values()}
    needed = program.needed_by([node_of(spec.name) for spec in signature.outputs.values()], fed)
    features: dict[str, Feature] = {}
    for body in needed, *(program.functions[name].node_def for name in program.functions_called_by(needed)):
        nodes = {node.name: node for node in body}
        for node in body:
            if node.op in _PARSERS:
                features.update(_features_of(node, nodes))
    return features


def _features_of(parser: Any, nodes: Mapping[str, Any]) -> Iterator[tuple[str, Feature]]:
    def constant(reference: str) -> Any:
        """The TensorProto, or None if the value is computed or comes from outside the function."""
        node = nodes.get(node_of(reference))
        if node is not None and node.op in ("Identity", "Reshape"):
            return constant(node.input[0])
        return node.attr["value"].tensor if node is not None and node.op == "Const" else None

    attrs, inputs = parser.attr, [name for name in parser.input if not name.startswith("^")]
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


def encode(values: Columns, features: Mapping[str, Feature]) -> bytes:
    """One record. It is several times as fast as `encode_example`, which must first work out each type."""
    example = protos.Example()
    for name, value in values.items():
        dtype = features[name].dtype
        elements = value.ravel().tolist()
        if value.dtype.kind == "U":
            elements = [text.encode() for text in elements]
        try:
            getattr(example.features.feature[name], _LISTS[dtype]).value.extend(elements)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"The feature {name!r} is {dtype}, and cannot hold {brief(elements)}.") from None
    return bytes(example.SerializeToString())


def decode(record: bytes) -> dict[str, Any]:
    """Each feature's values: a list, or the value itself if there is just one."""
    try:
        example = protos.Example.FromString(record)
    except DecodeError:
        raise InvalidArgumentError("It is not a tf.Example. To feed it as it is, pass --input NAME=record.") from None
    fields = {}
    for name in sorted(example.features.feature):
        feature = example.features.feature[name]
        kind = feature.WhichOneof("value")
        values = list(getattr(feature, kind).value) if kind else []
        fields[name] = values[0] if len(values) == 1 else values
    return fields
