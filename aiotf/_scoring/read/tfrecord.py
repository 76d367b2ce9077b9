"""Reads TFRecord files of `tf.Example` records."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import google_crc32c

from aiotf._formats.json_tensors import bare_input, brief, decode_tensor
from aiotf._formats.tfrecord import read_records
from aiotf._scoring import examples
from aiotf._scoring.binding import FieldBinder, folded
from aiotf._scoring.read.fields import FieldReader, Stored, folder_value
from aiotf._scoring.read.source import PARTITIONS_UNSEEN, InputFile
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

_WHOLE = "record"


def read_tfrecord(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    # Examples that the model parses itself are fed as they are, but for the columns in the names of folders.
    features = {} if binder.chosen else binder.features
    unseen = {name for name, feature in features.items() if not feature.required}
    from_folders = {
        name: decode_tensor(folder_value(value, feature.dtype), feature.dtype, f"The folder's {brief(key)}")
        for name, feature in features.items()
        for key, value in source.part.partition.items()
        if folded(key) == folded(name) and value is not None
    }
    if features:
        binder = dataclasses.replace(binder, chosen={bare_input(binder.inputs): [_WHOLE]}, features={})
    named = {*binder.keep, *itertools.chain(*binder.chosen.values())}
    needs_features = named != {_WHOLE} or any(
        spec.default is None and name not in binder.chosen for name, spec in binder.inputs.items()
    )

    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        if (data := stored.content) is None:
            raise InvalidArgumentError("It is damaged: its checksum is wrong.")
        if unseen or from_folders:
            present = examples.names_in(data)
            unseen.difference_update(present, from_folders)
            if added := {name: value for name, value in from_folders.items() if name not in present}:
                source.notices.correction = PARTITIONS_UNSEEN
                data += examples.encode(added, features)  # Two messages in a row parse as their merger.
        if needs_features:
            fields.update(examples.decode(stored.content))
        if _WHOLE in named:
            fields.setdefault(_WHOLE, data)

    records = enumerate(read_records(source.content, google_crc32c.value))
    stored = (Stored(number, len(data or b""), data) for number, data in records)
    reader = FieldReader(source, binder, "record", parse, has_flat_lists=True)
    yield from reader.chunks(stored, source.done)
    if reader.has_decoded:
        source.notices.absent(source.part.label, sorted(unseen))
