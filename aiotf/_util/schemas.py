"""Makes protocol buffer classes from a short table, so that no generated code is kept."""

from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Message -> field -> (number, type). A type may start with "repeated", "oneof" or "map" (keyed by string).
Schema = Mapping[str, Mapping[str, tuple[int, str]]]

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(schema: Schema, enums: Mapping[str, Mapping[str, int]] | None = None) -> Callable[[str], Any]:
    """A function from a message's name to its class. Each schema gets a descriptor pool of its own."""
    file = descriptor_pb2.FileDescriptorProto(name="aiotf.proto", syntax="proto3")
    for enum_name, values in (enums or {}).items():
        # Each in a message of its own, since enums that stand side by side cannot both have a value of one name.
        enum = file.message_type.add(name=enum_name).enum_type.add(name=enum_name)
        for name, number in values.items():
            enum.value.add(name=name, number=number)
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            _add_field(schema, message, name, number, declared)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    # All at once, nested ones included: pure-Python protobuf shows other threads a class before it is complete.
    classes = {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema}
    return classes.__getitem__


def _add_field(schema: Schema, message: descriptor_pb2.DescriptorProto, name: str, number: int, declared: str) -> None:
    modifier, _, type_name = declared.rpartition(" ")
    field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
    if modifier in ("map", "repeated"):
        field.label = _Field.LABEL_REPEATED
    elif modifier == "oneof":
        if not message.oneof_decl:
            message.oneof_decl.add(name="value")
        field.oneof_index = 0
    if modifier == "map":
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(schema, entry, "key", 1, "string")
        _add_field(schema, entry, "value", 2, type_name)
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif type_name[0].isupper():
        field.type = _Field.TYPE_MESSAGE if type_name in schema else _Field.TYPE_ENUM
        field.type_name = f".{type_name}" if type_name in schema else f".{type_name}.{type_name}"
    else:
        field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
