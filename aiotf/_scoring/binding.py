"""Decides which fields of a record feed which inputs, and which are kept."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aiotf import DType, Error, TensorSpec
from aiotf._formats.columns import Values
from aiotf._formats.json_tensors import bare_input, brief
from aiotf._program.examples import Feature
from aiotf._scoring import examples
from aiotf._scoring.records import Columns, RowBatch, stack_neighbours
from aiotf._util.messages import listing
from aiotf._values.dtypes import Shape
from aiotf.errors import InvalidArgumentError


def takes_rows(spec: TensorSpec) -> bool:
    """Whether the input's first axis runs over records. If not, one record is its whole value."""
    return spec.shape is None or spec.shape[:1] in ((None,), (1,))


def record_shape(spec: TensorSpec) -> Shape:
    return spec.shape[1:] if spec.shape is not None and takes_rows(spec) else spec.shape


class Slot(NamedTuple):
    """An input, or a feature of the examples that the signature takes, with the fields that fill it."""

    name: str
    dtype: DType
    shape: Shape  # of one record's value
    may_be_empty: bool  # a feature that an example may lack
    fields: tuple[int, ...]


class FieldBinding(NamedTuple):
    slots: list[Slot]
    as_example: bool
    absent: list[str]  # The optional inputs or features that no field fills.


@dataclass(frozen=True)
class FieldBinder:
    inputs: Mapping[str, TensorSpec]
    features: Mapping[str, Feature]
    chosen: Mapping[str, Sequence[str]]  # --input
    keep: Sequence[str]
    batch_size: int

    def __post_init__(self) -> None:
        known = [*self.inputs, *self.features]
        chosen = {}
        for name, fields in self.chosen.items():
            index = find(name, known)
            if index is None:
                raise InvalidArgumentError(f"--input names {brief(name)}, but the signature takes {listing(known)}.")
            chosen[known[index]] = fields
        object.__setattr__(self, "chosen", chosen)
        # Records with fields of their own, as in JSON Lines, nearly always repeat the names of the last.
        object.__setattr__(self, "bind", functools.lru_cache(64)(self.bind))

    def feeding(self, field: str, what: str) -> "FieldBinder":
        """For a format whose records are one string each: unless --input says otherwise, it feeds the only input."""
        if self.chosen:
            return self
        needed = [name for name, feature in self.features.items() if feature.required] or list(self.features)
        if len(needed) == 1 and self.features[needed[0]].dtype is DType.string:
            return dataclasses.replace(self, chosen={needed[0]: [field]})
        try:
            name = bare_input(self.inputs)
        except InvalidArgumentError:
            raise InvalidArgumentError(
                f"{what} can feed only one input, but the signature takes {listing(list(self.inputs))}. "
                f"Pass --input NAME={field}, or another --format."
            ) from None
        if self.inputs[name].dtype is not DType.string:
            raise InvalidArgumentError(
                f"{what} can feed only a string, but {name!r} is {self.inputs[name].dtype}. Pass another --format."
            )
        return dataclasses.replace(self, chosen={name: [field]}, features={})

    def wants(self, field: str) -> bool:
        """Whether a field of that name would be used."""
        names = *self.inputs, *self.features, *self.keep, *itertools.chain(*self.chosen.values())
        return folded(field) in map(folded, names)

    def bind(self, fields: tuple[str, ...]) -> FieldBinding:
        """A field that is named after the input itself holds examples that are already serialized."""
        as_example = bool(self.features) and not any(
            name not in self.features and (name in self.chosen or find(name, fields) is not None)
            for name in self.inputs
        )
        wanted = self.features
        if not as_example:
            wanted = {
                name: Feature(spec.dtype, record_shape(spec), spec.default is None)
                for name, spec in self.inputs.items()
            }
        slots = []
        for name, (dtype, shape, required) in wanted.items():
            if name in self.chosen:
                found = tuple(require(field, fields, "--input") for field in self.chosen[name])
            elif (index := find(name, fields, taken=wanted)) is not None:
                found = (index,)
            elif required:
                raise _nothing_for([name], fields)
            else:
                continue
            slots.append(Slot(name, dtype, shape, as_example and not required, found))
        if wanted and fields and not slots:
            raise _nothing_for(list(wanted), fields)
        filled = {slot.name for slot in slots}
        return FieldBinding(slots, as_example, [name for name in wanted if name not in filled])

    def inputs_of(self, binding: FieldBinding, values: Columns) -> Columns:
        """One record's inputs, from the values of its slots."""
        if not binding.as_example:
            return values
        return {bare_input(self.inputs): np.array(examples.encode(values, self.features), object)}

    def batches(
        self, binding: FieldBinding, columns: Mapping[str, Values], count: int, errors: dict[int, str]
    ) -> list[RowBatch]:
        """From a column for each slot. It leaves out the records in `errors`, and may add to those."""
        rows = [row for row in range(count) if row not in errors] if errors else range(count)
        arrays = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
        if len(arrays) == len(columns) and not binding.as_example:
            good = RowBatch(rows, {name: array[rows] for name, array in arrays.items()} if errors else arrays)
            return good.cut(self.batch_size)
        records = []
        for row in rows:
            values = {name: arrays[name][row, ...] if name in arrays else columns[name][row] for name in columns}
            try:
                records.append((row, self.inputs_of(binding, {k: v for k, v in values.items() if v is not None})))
            except Error as error:
                errors[row] = str(error)
        return stack_neighbours(records, self.batch_size)


def folded(name: str) -> str:
    return name.strip().casefold()


def find(name: str, fields: Sequence[str], taken: Collection[str] = ()) -> int | None:
    """The field of that name, or else the one that differs only in letter case and outer spaces and is not taken."""
    matches = [index for index, field in enumerate(fields) if field == name]
    if not matches:
        loose = folded(name)
        matches = [i for i, field in enumerate(fields) if folded(field) == loose and field not in taken]
    if len(matches) > 1:
        raise InvalidArgumentError(f"{brief(name)} could be any of {listing([fields[i] for i in matches])}.")
    return matches[0] if matches else None


def require(name: str, fields: Sequence[str], flag: str) -> int:
    index = find(name, fields)
    if index is None:
        raise InvalidArgumentError(f"{flag} names {brief(name)}, which is not among {listing(fields)}.")
    return index


def _nothing_for(names: Sequence[str], fields: Sequence[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The model needs {listing(names)}, which is not among {listing(fields)}. "
        f"Say what feeds it, as in --input {names[0]}=a,b."
    )
