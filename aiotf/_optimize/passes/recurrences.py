"""Rewrites the loop of a recurrent layer, whose own ops cost several times as much as its arithmetic.

The weights are read before the loop, where they can be frozen. A mask is taken out of the loop: each row's unmasked
steps are moved to its start, so that a cell with no mask can take them, and its results are moved back afterwards.
That is exact for any mask, and the steps that are masked in every row are not taken at all.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.recurrent.loops import dependents
from aiotf._optimize.recurrent.scans import LoopState, Result, Scan, read_scan, step_nodes
from aiotf._optimize.recurrent.stepping import Recurrence, last_step, size_of, take_steps
from aiotf._optimize.rules import require, rule
from aiotf._program.kinds import WHILES
from aiotf._util.toposort import needs_first
from aiotf._values.dtypes import DType


class _Choice(NamedTuple):
    """A step gives `taken` in the rows that its mask lets through, and `otherwise` in the others."""

    taken: Value
    otherwise: Value | None  # None if there is no mask


@rule(*WHILES, any_type=True)
def shorten_recurrences(draft: Draft, loop: Node) -> None:
    require(draft.only_cpus, "a GPU would run it otherwise")
    require(not loop.waits, "it waits for another node")
    scan = read_scan(draft, loop)
    masks = [item for item in scan.items if item.dtype == DType.bool]
    choose = functools.partial(_choice, masks[0] if masks else None)
    wanted = list(dict.fromkeys(choose(result.value).taken for result in scan.results))
    states = _states_behind(scan, wanted, choose)
    nodes = step_nodes(scan, [*wanted, *(state.next for state in states.values())])

    count = functools.reduce(functools.partial(draft.add, "Minimum"), scan.limits)
    read = {*wanted, *(state.next for state in states.values()), *(x for node in nodes for x in node.inputs)}
    sequences = {item: _first_steps(draft, scan.items[item], count) for item in scan.items if item in read}
    require(sequences and all(item.dtype == DType.float32 for item in sequences), "it has no sequence of float32")
    if masks:
        mask = _Mask(draft, _first_steps(draft, scan.items[masks[0]], count))
        sequences = {item: mask.gathered(sequence) for item, sequence in sequences.items()}
    stacks = take_steps(draft, Recurrence(sequences, states, nodes, wanted, mask.longest if masks else count))

    replacements = []
    for result in scan.results:
        taken, otherwise = choose(result.value)
        steps = stacks[wanted.index(taken)]
        if otherwise in scan.states and choose(scan.states[otherwise].next) == (taken, otherwise):
            steps = mask.spread(steps, scan.states[otherwise].initial, carries=True)
        elif otherwise is not None:
            require(scan.is_fixed(otherwise), "a masked step gives neither a constant nor what the last one gave")
            steps = mask.spread(steps, otherwise, carries=False)
        replacements.append(_as_result(draft, steps, result, scan, count))
    draft.check_in_run(draft.add("Greater", count, 0), "it takes no step")
    for result, replacement in zip(scan.results, replacements, strict=True):
        draft.replace(result.tensor, replacement)
    for waiter in list(loop.waiters):
        draft.connect(waiter, waiter.inputs, [earlier for earlier in waiter.waits if earlier is not loop])


def _choice(mask: Value | None, value: Value) -> _Choice:
    if mask is None:
        return _Choice(value, None)
    require(value.producer.op == "SelectV2", "a result ignores the mask")
    condition, taken, otherwise = value.producer.inputs
    if condition.producer.op == "Tile" and (times := condition.producer.inputs[1].constant) is not None:
        condition = condition.producer.inputs[0] if times.tolist() == [1, 1] else condition
    require(condition is mask, "a result is chosen by something else than the mask")
    return _Choice(taken, otherwise)


def _states_behind(scan: Scan, wanted: list[Value], choose: Callable[[Value], _Choice]) -> dict[Value, LoopState]:
    """The states that `wanted` depend on, in this step or an earlier one, as they would be with no mask."""

    def read_by(value: Value) -> list[Value]:
        return [state for state in scan.states if state is value or dependents([state], [value])]

    def unmasked(state: Value) -> Value:
        taken, otherwise = choose(scan.states[state].next)
        require(otherwise in (None, state), "a masked step changes a state")
        return taken

    needed = needs_first([state for value in wanted for state in read_by(value)], lambda x: read_by(unmasked(x)))
    return {state: LoopState(scan.states[state].initial, unmasked(state)) for state in needed}


class _Mask:
    """Moves steps about in tensors of [steps, rows, width], by a mask of [steps, rows, 1]."""

    def __init__(self, draft: Draft, mask: Value) -> None:
        require(mask.size(2) == 1, "its mask is not proven to have one element for a row")
        self._draft, self._mask = draft, draft.add("Squeeze", mask, squeeze_dims=[2])
        self._rows = size_of(draft, mask, 1)
        self._row_numbers = draft.add("Range", 0, self._rows, 1)
        # For each step and row, how many steps the row has taken by the end of it.
        taken = draft.add("Cumsum", draft.add("Cast", self._mask, DstT=DType.int32), 0)
        self._places = draft.add("AddV2", draft.add("Mul", taken, self._rows), self._row_numbers)
        self.longest = draft.add("Maximum", draft.add("Max", taken, [0, 1]), 1)

    def gathered(self, sequence: Value) -> Value:
        """Each row's unmasked steps, and then zeros up to `longest`."""
        add = self._draft.add
        # The sum has one term for each place, and drops a term whose place is negative.
        places = add("SelectV2", self._mask, add("Sub", self._places, self._rows), -1)
        flat = add("UnsortedSegmentSum", sequence, places, add("Mul", self.longest, self._rows))
        return add("Reshape", flat, add("Pack", self.longest, self._rows, sequence.size(2) or -1))

    def spread(self, steps: Value, filler: Value, *, carries: bool) -> Value:
        """The inverse of `gathered`. A masked step gets `filler`, or with `carries` the last unmasked one if any."""
        add = self._draft.add
        table = add("ConcatV2", add("ExpandDims", filler, 0), steps, 0)
        # This fails if the states have more rows than the mask, which the loop would have broadcast.
        height = add("Mul", add("AddV2", self.longest, 1), self._rows)
        flat = add("Reshape", table, add("Pack", height, size_of(self._draft, table, 2)))
        return add(
            "GatherV2",
            flat,
            self._places if carries else add("SelectV2", self._mask, self._places, self._row_numbers),
            0,
        )


def _first_steps(draft: Draft, made: Node, count: Value) -> Value:
    """Of the tensor that a list was made from. Like the loop, it fails if there are fewer."""
    tensor = _checked(draft, made.inputs[0], made.inputs[1])
    steps = draft.add("Slice", tensor, [0, 0, 0], draft.add("Pack", count, -1, -1))
    return draft.add("EnsureShape", steps, shape=(None, None, tensor.size(2)))


def _as_result(draft: Draft, steps: Value, result: Result, scan: Scan, count: Value) -> Value:
    if result.room is None:
        return draft.add("EnsureShape", last_step(draft, steps), shape=(None, (result.tensor.claim or (None,))[-1]))
    if result.steps == "one":
        steps = draft.add("StridedSlice", steps, [-1], [0], [1], end_mask=1)
    elif scan.limits != [result.room.inputs[1]]:
        # A list gives zeros for the items that were never written.
        paddings = draft.add("Pack", 0, draft.add("Sub", result.room.inputs[1], count), 0, 0, 0, 0)
        steps = draft.add("Pad", steps, draft.add("Reshape", paddings, [3, 2]))
    return _checked(draft, _checked(draft, steps, result.room.inputs[0]), result.tensor.producer.inputs[1])


def _checked(draft: Draft, steps: Value, item_shape: Value) -> Value:
    """A list refuses an item of another shape than it was given, so its replacement does too."""
    sizes = item_shape.constant
    require(sizes is not None and sizes.shape in ((), (2,)), "the shape of a list's items is not that of a matrix")
    assert sizes is not None
    shape = (None, *(None if size < 0 else size for size in sizes.tolist())) if sizes.ndim else (None,) * 3
    is_proven = steps.rank == 3 and all(size in (None, steps.size(axis)) for axis, size in enumerate(shape))
    return steps if is_proven else draft.add("EnsureShape", steps, shape=shape)
