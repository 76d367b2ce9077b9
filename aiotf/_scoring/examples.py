"""`tf.Example`: which features a signature parses, and records to and from that form."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from aiotf import DType, Model, Signature
from aiotf._formats.json_tensors import brief
from aiotf._graph.analysis import read_program
from aiotf._program.examples import Feature, features_parsed_by
from aiotf._scoring.records import Columns
from aiotf._values import protos
from aiotf.errors import InvalidArgumentError

_LISTS = {DType.string: "bytes_list", DType.float32: "float_list", DType.int64: "int64_list"}


def parsed_features(model: Model, signature: Signature) -> dict[str, Feature]:
    """Empty unless the signature takes serialized examples."""
    if [spec.dtype for spec in signature.inputs.values() if spec.default is None] != [DType.string]:
        return {}
    graph = model.session.graph
    fed = [graph[spec.name] for spec in signature.inputs.values()]
    return features_parsed_by(read_program([graph[o.name].op for o in signature.outputs.values()], fed, weights=True))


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


def names_in(record: bytes) -> set[str]:
    """The names of its features, or none if it is no example. The model will then say what is wrong with it."""
    try:
        return set(protos.Example.FromString(record).features.feature)
    except DecodeError:
        return set()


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
