"""One node as a rule sees it, and what becomes of a node that no rule can follow."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from aiotf._program.program import describe
from aiotf._program.rows.facts import CLEAN, ROWS, Fact, FromCount, Note, Padded, Positions, Rows, Size, Sizes, Taints

# The values of these ops' inputs decide the shapes of their outputs.
_UNEVEN = re.compile(
    r"Where|Unique.*|ListDiff|DynamicPartition|(Sparse)?Segment.*|NonMaxSuppression(V[23])?|CTC.*Decoder|Ragged.*"
    r"|StringSplit.*|StringNGrams|UnicodeDecode.*|.*Tokenize.*|.*Split.*WithOffsets|SentenceFragments.*"
    r"|Dense.*SetOperation|Deserialize(Many)?Sparse|Parse(Single)?SequenceExample.*|.*CountSparseOutput"
)
# These give a scalar that stands for whole tensors, or that tells of their shapes.
_HOLDS_TENSORS = re.compile("List|Array|Optional|Dataset|Iterator|Variant|Stack|Map|Serialize")


class Unclear(Exception):
    """The rule cannot follow this use of its op. With `lost`, the rows are not taken to stay on the first axis."""

    def __init__(self, lost: bool = False) -> None:
        self.lost = lost


class Op:
    """A rule returns its outputs' facts. They then get the taints of all inputs, and those that the rule has added."""

    def __init__(self, node: Any, inputs: Sequence[Fact]) -> None:
        self.node = node
        self.type: str = node.op
        self.label = describe(node)
        self.inputs = inputs
        self.added = CLEAN
        # The taints that count of an input, by its index, where a rule has taken it for more than plain numbers.
        self._taken: dict[int, Taints] = {}
        self._combines = False

    def attr(self, name: str, field: str, default: Any = 0) -> Any:
        return getattr(self.node.attr[name], field) if name in self.node.attr else default

    def static_shapes(self) -> list[Sizes | None]:
        """Those that TensorFlow inferred for the outputs. It is empty if the graph does not record them."""
        has_them = "_output_shapes" in self.node.attr
        return list(map(sizes_of, self.node.attr["_output_shapes"].list.shape)) if has_them else []

    def shape(self, index: int) -> Sizes:
        shape = self.inputs[index].shape
        if shape is None:
            raise Unclear
        return shape

    def take(self, index: int, taints: Taints | None = None) -> Fact:
        """An input whose sizes or positions the rule accounts for. Only `taints` pass on, if they are given."""
        fact = self.inputs[index]
        self._taken[index % len(self.inputs)] = fact.taints if taints is None else taints
        return fact

    def taken(self, index: int) -> Taints:
        """The taints that an input passes on."""
        return self._taken[index] if index in self._taken else self.inputs[index].taints_as_data(self.label)

    def sizes(self, index: int) -> list[Any]:
        """The elements of an input that decides a shape."""
        fact = self.take(index)
        if fact.taints.mixed or fact.taints.placed or fact.taints.uneven or fact.positions:
            raise Unclear
        if fact.value is not None:
            if any(isinstance(element, FromCount) for element in fact.value):
                raise Unclear(lost=True)
            return list(fact.value)
        count = product(self.shape(index))
        if not isinstance(count, int):
            raise Unclear
        return [None] * count

    def ints(self, index: int) -> list[int]:
        """The elements of an input that must be known, such as axes."""
        elements = self.sizes(index)
        if not all(isinstance(element, int) for element in elements):
            raise Unclear
        return elements

    def axes(self, index: int, rank: int) -> list[int]:
        return [axis % max(rank, 1) for axis in self.ints(index)]

    def positions(self, index: int, kind: str = "indices", column: int | None = None) -> Positions | None:
        """An input's positions, if they are of this kind. Those in a tensor one column wide count as in that column."""
        fact = self.inputs[index]
        found = fact.positions
        if found is None or found.kind != kind:
            return None
        if found.column != column and not (found.column is None and column and self.shape(index)[column] == 1):
            return None
        self.take(index)
        return found

    def ragged_axis(self, part: int = 0, pooled: bool = False, by: Sequence[int] = ()) -> Rows:
        """A new ragged axis, which the inputs `by` decide, or all. Two such ops on the same tensors give the same."""
        deciding = [(self.node.input[index], self.inputs[index].shape) for index in by or range(len(self.inputs))]
        return Rows(None, 1, str(hash((self.type, part, *deciding))), True, pooled, self.label)

    def settle(self, *indices: int) -> Rows:
        """For ragged inputs that could not be followed. A fixed width for each row leaves only doubt of them."""
        has_rows = any(fact.follows_the_batch or fact.taints.doubt for fact in self.inputs)
        if not has_rows or any(fact.taints.is_one_row for fact in self.inputs):
            raise Unclear
        for index in indices:
            self.take(index, self.inputs[index].taints._replace(uneven="", placed=""))
        self.doubt()
        return ROWS

    def combine(self, sizes: Iterable[Size]) -> None:
        """Note that each element of the output draws on all of these axes."""
        self._combines = True
        for size in sizes:
            if isinstance(size, Rows):
                self.mix()
            elif isinstance(size, Padded):
                self.added |= size.as_taints()

    def mix(self) -> None:
        self.added |= Taints(mixed=f"{self.label} joins different rows")

    def doubt(self) -> None:
        self.added |= Taints(doubt=self.label)

    def require_same(self, first: Size, second: Size) -> None:
        """Doubt positions on one axis that are used on another."""
        if first != second or (isinstance(first, Rows) and first.each is None and not first.ragged):
            self.doubt()

    def finish(self, outputs: Sequence[Fact]) -> list[Fact]:
        """The outputs that a rule has returned, with their taints."""
        with_rows = [fact for fact in self.inputs if fact.row_axis is not None]
        are_equal = with_rows and all(fact.note is Note.UNIFORM for fact in with_rows)
        if self.added.mixed and are_equal and self.type not in ("Sum", "Cumsum", "MatMul"):
            raise Unclear  # Equal rows may be moved or picked at will. Only a sum counts them.
        taints = self._input_taints() | self.added
        if self._combines and taints.is_gated:
            taints = taints._replace(is_gated=False)
        if any(sum(isinstance(size, Rows) for size in fact.shape or ()) > 1 for fact in outputs):
            self.mix()
            shape = outputs[0].shape or ()
            diagonal = Fact(shape[:-1], taints=taints) if shape[-2:] == (ROWS, ROWS) else None
            return [Fact(taints=taints | self.added, note=Note.PAIRS if diagonal else None, detail=diagonal)]
        outputs = [_refined(fact, static).tainted(taints) for fact, static in self._with_static_shapes(outputs)]
        if self.added.mixed and any(isinstance(size, Padded) for fact in self.inputs for size in fact.shape or ()):
            # A size that was computed from a padded one is not the same alone, as None would claim.
            return [_refined(fact, (Padded(self.label),) * len(fact.shape or ())) for fact in outputs]
        return outputs

    def guess(self, lost: bool = False) -> list[Fact]:
        """The outputs of an op that no rule can follow."""
        self._taken.clear()
        taints, statics = self._input_taints(), self._with_static_shapes([Fact()])
        sizes = [size for fact in self.inputs for size in fact.shape or ()]
        rows = [size for size in sizes if isinstance(size, Rows)]
        for size in sizes:
            if isinstance(size, Padded):
                taints |= size.as_taints()
        if not (rows or taints.mixed or taints.uneven or taints.placed or taints.doubt):
            return [Fact(static, taints=taints) for _, static in statics]
        is_uneven = any(size.ragged for size in rows) or _UNEVEN.fullmatch(self.type)
        if is_uneven and (rows or taints.doubt) and not taints.is_one_row:
            taints |= Taints(uneven=self.label)
        # Nearly every op keeps the rows first. To assume so lets a later op that joins them still be found.
        are_first = rows and all(fact.row_axis in (0, None) for fact in self.inputs)
        keeps_rows = are_first and not (lost or taints.mixed or taints.uneven or taints.placed)
        taints = taints._replace(placed="") | Taints(doubt=self.label)
        leaves_no_axis = all(static is not None and None not in static for _, static in statics)
        if leaves_no_axis:
            if rows and self.type not in RULES and not _HOLDS_TENSORS.search(self.type):
                self.mix()
                taints |= self.added
            return [Fact(static, taints=taints) for _, static in statics]
        return [
            Fact((rows[0], *static[1:]) if keeps_rows and static and static[0] is None else None, taints=taints)
            for _, static in statics
        ]

    def _input_taints(self) -> Taints:
        taints = CLEAN
        for index in range(len(self.inputs)):
            taints |= self.taken(index)
        return taints

    def _with_static_shapes(self, outputs: Sequence[Fact]) -> list[tuple[Fact, Sizes | None]]:
        """Each output with the shape that TensorFlow inferred. The last fact given stands for the rest."""
        shapes = self.static_shapes()
        if len(shapes) < len(outputs) or re.match("TensorList|TensorArray|VarHandleOp", self.type):
            return [(fact, None) for fact in outputs]
        return [(outputs[min(index, len(outputs) - 1)], shape) for index, shape in enumerate(shapes)]


Rule: TypeAlias = Callable[[Op], Fact | Sequence[Fact]]
RULES: dict[str, Rule] = {}


def rule(op_types: str) -> Callable[[Rule], Rule]:
    """Register the rule for these types of op, which spaces separate."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def sizes_of(shape: Any) -> Sizes | None:
    """Of a TensorShapeProto."""
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def product(sizes: Iterable[Size]) -> Any:
    """The `Size` of these axes taken as one."""
    result: Size = 1
    for size in sizes:
        if isinstance(size, FromCount):
            raise Unclear
        if isinstance(size, Padded | Rows) and not isinstance(result, Padded):
            result, size = size, result
        if isinstance(result, Padded):
            if isinstance(size, Rows):
                return Padded(f"{result.culprit}, flattened,")  # no axis equals it, so a reshape to it is refused
        elif isinstance(size, Rows):
            raise Unclear
        elif isinstance(result, Rows):
            if size != 1:
                each = result.each * size if result.each is not None and isinstance(size, int) else None
                result = replace(result, each=each, ragged=result.ragged and f"{result.ragged}*{size}")
        else:
            result = result * size if isinstance(result, int) and isinstance(size, int) else None
    return result


def _refined(fact: Fact, static: Sizes | None) -> Fact:
    """With `static`'s sizes in place of those that the rule does not know."""
    if fact.shape is None or static is None or len(static) != len(fact.shape) or None not in fact.shape:
        return fact
    return replace(
        fact, shape=tuple(known if size is None else size for size, known in zip(fact.shape, static, strict=True))
    )
