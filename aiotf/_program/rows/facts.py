"""What is known of one tensor of a batch, compared with the same tensor when each row runs alone.

Unless it is tainted, a tensor with a `Rows` axis is the lone runs' tensors laid along that axis, and a tensor without
one is the same in the batch as in each lone run.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias


@dataclass(frozen=True)
class Rows:
    """An axis along which the batch's rows lie in order. In a shape's value, it stands for that axis's length."""

    each: int | None = 1  # the elements of one row, if that is known
    repeats: int | None = 1  # how often all the rows go by, as twice after `concat([a, b], 0)`
    ragged: str = ""  # if rows have different numbers of elements, a name that only axes of the same numbers share
    may_be_empty: bool = False  # a row may have no element
    pooled: bool = False  # rows share elements, as after `Unique`
    origin: str = field(default="", compare=False)  # the op that made it ragged


ROWS = Rows()


@dataclass(frozen=True)
class Padded:
    """An axis that is as long as the batch's longest row needs."""

    culprit: str
    feature: int = 0  # A parser pads each of its features to a width of its own.

    def as_taints(self) -> "Taints":
        """For a value that the padding counts in."""
        return Taints(mixed=f"{self.culprit} gives a width that depends on the other rows")


@dataclass(frozen=True)
class FromCount:
    """One element of a small tensor that was computed from the number of rows, as the first of `shape + 1` is."""

    culprit: str


class Cursor(enum.Enum):
    """The values that steer a loop which takes one row at a time, as `map_fn` does."""

    THIS_ROW = enum.auto()
    NEXT_ROW = enum.auto()
    OTHER_ROW = enum.auto()
    ROWS_ARE_LEFT = enum.auto()


# None is a size that is not known, but is the same in the batch and alone.
Size: TypeAlias = int | Rows | Padded | None
Sizes: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True)
class Positions:
    """Integers that say where each element's own row lies on the axis `target`.

    They are indices into it, or the bounds of each row's part of it, which a ragged tensor calls its splits.
    Shifted indices have had a number added, and so point at other rows.
    """

    kind: Literal["indices", "shifted", "starts", "ends", "splits"]
    target: Rows
    origin: str
    column: int | None = None  # an axis, counted from the end, along which only the first element is a position
    owner: Rows = ROWS  # the axis that splits have one more element than


class Taints(NamedTuple):
    """Each text names the op at which the taint began. Taints pass from an op's inputs to its outputs."""

    mixed: str = ""  # it depends on other rows. This one is a whole clause, with its verb.
    uneven: str = ""  # the rows' values decided a shape, and where they lie since is not known
    placed: str = ""  # it depends on the number of rows, or on where a row lies in the batch
    doubt: str = ""  # the rest of the fact is a guess
    is_one_row: bool = False  # it comes from the row that a loop over the rows is at
    is_gated: bool = False  # a condition on each row chose it, so a loop may have left finished rows as they were

    def __or__(self, other: "Taints") -> "Taints":
        if other is CLEAN or other == self:
            return self
        merged: list[Any] = [mine or theirs for mine, theirs in zip(self, other, strict=True)]
        return Taints(*merged)


CLEAN = Taints()


class Note(enum.Enum):
    """What only the next op can make use of."""

    UNREACHED = enum.auto()  # the way back into a TF1 loop, on the first pass
    NOT_TAKEN = enum.auto()  # it is in the branch of a TF1 `cond` that the condition is known not to choose
    UNIFORM = enum.auto()  # all of its elements are equal
    AT_LEAST = enum.auto()  # it is no less than `detail`
    COUNTS = enum.auto()  # it has each row's number of elements on the axis `detail`
    PAIRS = enum.auto()  # its last two axes are both the rows. `detail` is the fact about its diagonal.
    EMPTY_LIST = enum.auto()  # a list of tensors, whose shape is just its length until one is written
    GROWING_LIST = enum.auto()
    LOOP_CONDITION = enum.auto()  # of a TF1 loop. `detail` has its taints.


@dataclass(frozen=True)
class Fact:
    """A list of tensors has the fact of their stack, and a variable's handle that of its value."""

    shape: Sizes | None = None
    value: tuple[Any, ...] | None = None  # the elements of a small tensor: numbers, `Size`s and the like
    positions: Positions | None = None
    fill: float | None = None  # what its `Padded` axis is padded with
    taints: Taints = CLEAN
    note: Note | None = None
    detail: Any = None

    @property
    def row_axis(self) -> int | None:
        return next((axis for axis, size in enumerate(self.shape or ()) if isinstance(size, Rows)), None)

    @property
    def follows_the_batch(self) -> bool:
        """Whether its shape does."""
        return any(isinstance(size, Rows | Padded) for size in self.shape or ())

    def tainted(self, taints: Taints) -> "Fact":
        return self if taints is CLEAN else replace(self, taints=self.taints | taints)

    def taints_as_data(self, user: str) -> Taints:
        """Its taints for an op that takes its positions and sizes for plain numbers."""
        taints = self.taints
        if self.positions is not None:
            taints |= Taints(placed=self.positions.origin)
        for element in self.value or ():
            if isinstance(element, Padded):
                taints |= element.as_taints()
            elif isinstance(element, FromCount):
                taints |= Taints(placed=element.culprit)
            elif isinstance(element, Cursor):
                taints |= Taints(placed=user, doubt=user)
            elif isinstance(element, Rows):
                taints |= Taints(placed=user, uneven=element.origin)
        return taints


def either(first: Fact, second: Fact, label: str) -> Fact:
    """What holds of a tensor that is one or the other, as after a branch."""
    if first == second or second.note is Note.UNREACHED:
        return first
    if first.note is Note.UNREACHED:
        return second
    if (first.note is Note.EMPTY_LIST) != (second.note is Note.EMPTY_LIST):
        return (second if first.note is Note.EMPTY_LIST else first).tainted(first.taints | second.taints)
    same = first.value == second.value and first.positions == second.positions
    taints = first.taints | second.taints if same else first.taints_as_data(label) | second.taints_as_data(label)
    pairs = list(zip(first.shape or (), second.shape or (), strict=False))
    shape: Sizes | None = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(
            a if a == b or isinstance(a, Rows | Padded) else b if isinstance(b, Rows | Padded) else None
            for a, b in pairs
        )
    if first.follows_the_batch or second.follows_the_batch:
        if shape is None or sum(isinstance(size, Rows) for size in shape) > 1:
            shape, taints = None, taints | Taints(doubt=label)
        elif not all(lie_alike(a, b) for a, b in pairs if isinstance(a, Rows) or isinstance(b, Rows)):
            taints |= Taints(doubt=label)
    grows = Note.GROWING_LIST if Note.GROWING_LIST in (first.note, second.note) else None
    return Fact(shape, first.value if same else None, first.positions if same else None, None, taints, grows)


def lie_alike(first: Size, second: Size) -> bool:
    """Whether two axes that are equally long have each row in the same place."""
    if not (isinstance(first, Rows) and isinstance(second, Rows)):
        return False
    return (
        first.ragged == second.ragged
        and first.repeats == second.repeats
        and (first.repeats is not None or first == second)
    )
