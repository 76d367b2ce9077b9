"""Reads TFRecord files of `tf.Example` records."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import google_crc32c

from aiotf._formats.json_tensors import bare_input
from aiotf._formats.tfrecord import read_records
from aiotf._scoring import examples
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.fields import FieldReader, Stored
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

_WHOLE = "record"


def read_tfrecord(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    if binder.features and not binder.chosen:
        binder = dataclasses.replace(binder, chosen={bare_input(binder.inputs): [_WHOLE]}, features={})
    named = {*binder.keep, *itertools.chain(*binder.chosen.values())}
    needs_features = named != {_WHOLE} or any(
        spec.default is None and name not in binder.chosen for name, spec in binder.inputs.items()
    )

    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        if (data := stored.content) is None:
            raise InvalidArgumentError("It is damaged: its checksum is wrong.")
        if needs_features:
            fields.update(examples.decode(data))
        if _WHOLE in named:
            fields.setdefault(_WHOLE, data)

    records = enumerate(read_records(source.open(), google_crc32c.value))
    stored = (Stored(number, len(data or b""), data) for number, data in records)
    return FieldReader(binder, "record", parse, has_flat_lists=True).chunks(stored, source.done)
