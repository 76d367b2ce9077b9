"""Builds the nodes that take a recurrent layer through its sequences, several steps in each turn of a loop.

A cancelled run stops between two turns. One op for a long sequence would be a little faster, but could not stop.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.passes.check_magnitudes import check_magnitude
from aiotf._optimize.patterns import matches
from aiotf._optimize.recurrent.loops import add_branch, add_loop
from aiotf._optimize.recurrent.scans import LoopState
from aiotf._optimize.rules import attempt, given, require
from aiotf._values.dtypes import DType

# A turn of a loop costs as much as a dozen small ops, so any other cell than an LSTM takes so many steps in each.
_UNROLLED_STEPS = 4
# A turn of an LSTM makes about so many multiplications, which take 10 ms. However small its weights, a step of one row
# takes as long as _LEAST_STEP_COST of them.
_TURN_COST, _LEAST_STEP_COST = 1 << 27, 1 << 16
# BlockLSTMV2 multiplies its input by the weights step by step. With more weights than this, one product for all of the
# steps saves more than that op does.
_MOST_INPUT_WEIGHTS = 1 << 18

# At inference, Keras 2 multiplies by ones in place of a dropout mask.
_X, _H = ([name, ("Mul", name, ("OnesLike", name))] for name in "xh")
_INPUT, _RECURRENT = ("MatMul", _X, "w"), ("MatMul", _H, "u")
_SUM = ("AddV2", [("BiasAdd", _INPUT, "b"), ("AddV2", _INPUT, "b"), _INPUT], _RECURRENT)
_GATES = [(op, ("AddV2", _INPUT, _RECURRENT), "b") for op in ("BiasAdd", "AddV2")] + [_SUM]
_NEXT_C = ("AddV2", ("Mul", ("Sigmoid", "forget"), "c"), ("Mul", ("Sigmoid", "input"), ("Tanh", "candidate")))
_NEXT_H = ("Mul", ("Sigmoid", "output"), ("Tanh", "next c"))

_Named = dict[str, Value]  # by their names in the patterns
# From a few steps of each sequence and the states before them, to the wanted values and the states after.
_Advance = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]


class Recurrence(NamedTuple):
    """`sequences` and `states` are by the values that stand for them in `nodes`, which are one step."""

    sequences: Mapping[Value, Value]
    states: Mapping[Value, LoopState]
    nodes: Sequence[Node]
    wanted: Sequence[Value]
    length: Value  # how many steps to take. It is positive, and no sequence has more.


def take_steps(draft: Draft, recurrence: Recurrence) -> list[Value]:
    """Each wanted value at every step, as a [steps, rows, width] tensor."""
    with attempt("The search for an LSTM", draft.focus):
        return _with_lstm_kernel(draft, recurrence)
    return _unrolled(draft, recurrence)


def size_of(draft: Draft, tensor: Value, axis: int) -> Value:
    return draft.add("StridedSlice", draft.add("Shape", tensor), [axis], [axis + 1], [1], shrink_axis_mask=1)


def last_step(draft: Draft, steps: Value) -> Value:
    return draft.add("StridedSlice", steps, [-1], [0], [1], shrink_axis_mask=1)


def _with_lstm_kernel(draft: Draft, recurrence: Recurrence) -> list[Value]:
    sequences, states, nodes, wanted, _ = recurrence
    cell, sums = given(_lstm_cell(recurrence), "it is another kind of cell")
    require(not any(node.attr("transpose_b") for node in nodes), "its weights are transposed")
    require({states[cell["h"]].next, cell["next c"]}.issuperset(wanted), "a gate is among its results")
    x, inputs, units = sequences[sums[0]["x"]], sums[0]["w"].size(0) or 0, sums[0]["u"].size(0) or 0
    width = 4 * units // len(sums)
    parts = [(part["w"], part["u"], part.get("b") or draft.constant(np.zeros(width, np.float32))) for part in sums]
    are_proven = all([x.shape for x in part] == [(inputs, width), (units, width), (width,)] for part in parts)
    require(are_proven, "its weights are not proven to have an LSTM's shapes")
    w, u, bias = parts[0] if len(parts) == 1 else (draft.add("ConcatV2", *x, -1) for x in zip(*parts, strict=True))
    require(inputs * 4 * units <= _MOST_INPUT_WEIGHTS, "its input is too wide")
    # For an odd width, the kernel logs a warning at every call. An input can be padded, but a state cannot.
    require(units % 2 == 0, "it has an odd number of units")
    check_magnitude(draft, x)
    check_magnitude(draft, states[cell["h"]].initial)
    if inputs % 2:
        x, w = draft.add("Pad", x, [[0, 0], [0, 0], [0, 1]]), draft.add("Pad", w, [[0, 1], [0, 0]])
    weights, no_peephole = draft.add("ConcatV2", w, u, 0), np.zeros(units, np.float32)
    steps_of_one_row = _TURN_COST // max((inputs + units) * 4 * units, _LEAST_STEP_COST)
    size = draft.add("Maximum", draft.add("FloorDiv", steps_of_one_row, size_of(draft, x, 1)), 1)

    def advance(chunks: list[Value], before: list[Value]) -> tuple[list[Value], list[Value]]:
        steps = draft.add("Cast", size_of(draft, chunks[0], 0), DstT=DType.int64)
        outputs = draft.add_node("BlockLSTMV2", steps, chunks[0], *before, weights, *[no_peephole] * 3, bias).outputs
        c, h = outputs[1], outputs[6]
        return [c if value is cell["next c"] else h for value in wanted], [last_step(draft, c), last_step(draft, h)]

    def at_once(operands: list[Value]) -> list[Value]:
        return advance(operands[:1], operands[1:])[0]

    def in_turns(operands: list[Value]) -> list[Value]:
        return _in_turns(draft, operands[:1], operands[1:], recurrence, size, advance)

    # A loop's own ops add a quarter to a small layer's time, so a sequence that needs only one turn gets none.
    is_short = draft.add("LessEqual", size_of(draft, x, 0), size)
    return add_branch(draft, is_short, [x, *(states[cell[name]].initial for name in "ch")], at_once, in_turns)


def _lstm_cell(recurrence: Recurrence) -> tuple[_Named, list[_Named]] | None:
    """The values of the cell that Keras makes, and those of its sums: one that is split into the gates, or four."""
    states = recurrence.states
    for h, state in states.items():
        for outer in matches(state.next, _NEXT_H, {"h": h}):
            for cell in matches(outer["next c"], _NEXT_C, outer):
                gates = [cell[name] for name in ("input", "forget", "candidate", "output")]
                split = gates[0].producer
                totals = [split.inputs[1]] if split.op == "Split" and split.outputs == gates else gates
                if cell["c"] in states and states[cell["c"]].next is cell["next c"]:
                    for x in recurrence.sequences:
                        sums = [next(matches(total, _GATES, {"x": x, "h": h}), {}) for total in totals]
                        if all(sums):
                            return cell, sums
    return None


def _unrolled(draft: Draft, recurrence: Recurrence) -> list[Value]:
    sequences, nodes = dict(recurrence.sequences), list[Node]()
    # A product with the input needs no state, so one op makes it for all of the steps.
    for node in recurrence.nodes:
        x, fixed = node.inputs[0], node.inputs[-1]
        if x in sequences and node.op == "MatMul":
            sequences[node.output] = draft.add("BatchMatMulV2", sequences[x], fixed, adj_y=node.attr("transpose_b"))
        elif x in sequences and node.op == "BiasAdd":
            sequences[node.output] = draft.add("BiasAdd", sequences[x], fixed)
        else:
            nodes.append(node)
    carried = [state.next for state in recurrence.states.values()]
    read = {*(operand for node in nodes for operand in node.inputs), *recurrence.wanted, *carried}
    items = [item for item in sequences if item in read]

    def advance(chunks: list[Value], before: list[Value]) -> tuple[list[Value], list[Value]]:
        unpacked = [draft.add_node("Unpack", chunk, num=_UNROLLED_STEPS).outputs for chunk in chunks]
        found = []
        for step in range(_UNROLLED_STEPS):
            copies = dict(zip([*items, *recurrence.states], [*(x[step] for x in unpacked), *before], strict=True))
            for node in nodes:
                copy = draft.like(node, *(copies.get(operand, operand) for operand in node.inputs)).producer
                copies.update(zip(node.outputs, copy.outputs, strict=True))
            found.append([copies[value] for value in recurrence.wanted])
            before = [copies[value] for value in carried]
        return [draft.add("Pack", *values) for values in zip(*found, strict=True)], before

    # The last turn may take a few steps too many, on zeros. Their results are cut off.
    padded = [draft.add("Pad", sequences[item], [[0, _UNROLLED_STEPS - 1], [0, 0], [0, 0]]) for item in items]
    initial = [state.initial for state in recurrence.states.values()]
    stacks = _in_turns(draft, padded, initial, recurrence, draft.constant(_UNROLLED_STEPS), advance)
    end = draft.add("Pack", recurrence.length)
    return [draft.add("StridedSlice", stack, [0], end, [1]) for stack in stacks]


def _in_turns(
    draft: Draft, sequences: list[Value], initial: list[Value], recurrence: Recurrence, size: Value, advance: _Advance
) -> list[Value]:
    """Each turn takes `size` steps, or as many as the sequences have left."""
    first_list = 1 + len(initial)

    def turn(variables: list[Value]) -> list[Value]:
        end = draft.add("AddV2", variables[0], size)
        bounds = draft.add("Pack", variables[0]), draft.add("Pack", end), draft.constant([1])
        stacks, states = advance([draft.add("StridedSlice", x, *bounds) for x in sequences], variables[1:first_list])
        pushed = zip(variables[first_list:], stacks, strict=True)
        return [end, *states, *(draft.add("TensorListPushBack", *pair) for pair in pushed)]

    empty = [draft.add("EmptyTensorList", -1, -1, element_dtype=DType.float32) for _ in recurrence.wanted]
    lists = add_loop(draft, [draft.constant(0), *initial, *empty], recurrence.length, turn)[first_list:]
    no_sizes = np.zeros(0, np.int64)
    return [draft.add("TensorListConcatV2", found, -1, no_sizes, element_dtype=DType.float32) for found in lists]
