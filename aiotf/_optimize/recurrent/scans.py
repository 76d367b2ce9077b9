"""Recognizes a While loop that steps through sequences with a state for each row, as a recurrent layer does."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.patterns import ELEMENTWISE
from aiotf._optimize.reading import read_function
from aiotf._optimize.recurrent.loops import dependents
from aiotf._optimize.rules import given, require
from aiotf._util.toposort import needs_first
from aiotf._values.dtypes import DType

# Each row of the result depends on the same row of each operand, and no value can make one of these fail.
_ROWWISE = ELEMENTWISE | {"Maximum", "Minimum", "Selu", "Softplus", "Softsign", "OnesLike", "ZerosLike"}
_ALL_ROWS = 1  # the bit of the first axis in a StridedSlice's masks


class LoopState(NamedTuple):
    initial: Value
    next: Value


class Result(NamedTuple):
    """A tensor that the rest of the draft takes from the loop: `value` at each step, or only at the last."""

    tensor: Value
    value: Value
    steps: str  # "all", "last" with no axis for the steps, or "one" for the last with an axis of size 1
    room: Node | None = None  # what made the list that the loop wrote its values to, unless `steps` is "last"


@dataclass
class Scan:
    """One step of the loop is in the draft, as nodes that nothing uses. It starts from `items` and `states`."""

    # What stands for each variable that the loop changes, before a step.
    variables: list[Value]
    # The loop takes as many steps as the least of these.
    limits: list[Value] = field(default_factory=list)
    # By the value that stands for its current item, each [steps, rows, width] tensor, as the list that was made of it.
    items: dict[Value, Node] = field(default_factory=dict)
    # By the value that stands for it before a step, each [rows, width] state.
    states: dict[Value, LoopState] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def is_fixed(self, value: Value) -> bool:
        """Whether it is the same at every step."""
        return value not in self.variables and not dependents(self.variables, [value])


def read_scan(draft: Draft, loop: Node) -> Scan:
    """Declines any other kind of loop."""
    # The first reading shows which variables the body returns as they are. The second has their real values.
    stand_ins = [draft.add("Placeholder", dtype=operand.dtype) for operand in loop.inputs]
    changes = [new is not old for new, old in zip(_read(draft, loop, "body", stand_ins), stand_ins, strict=True)]
    before = [
        draft.add("Placeholder", dtype=operand.dtype) if change else operand
        for operand, change in zip(loop.inputs, changes, strict=True)
    ]
    after = _read(draft, loop, "body", before)
    variables = list(itertools.compress(zip(before, loop.inputs, after, loop.outputs, strict=True), changes))
    counters = [old for old, initial, new, _ in variables if _is_integer(initial, 0) and _adds_one(new, old)]
    scan = Scan([old for old, *_ in variables])
    scan.limits = _limits(_read(draft, loop, "cond", before)[0], counters)
    require(all(map(scan.is_fixed, scan.limits)), "its limit changes")

    for user in (user for counter in counters for user in counter.users if user.op == "TensorListGetItem"):
        source = user.inputs[0].producer
        require(source.op == "TensorListFromTensor", "it reads a list that is not made from one tensor")
        require(_likely_rank(source.inputs[0]) == 3, "a sequence does not have three axes")
        scan.items[user.output] = source
    for old, initial, new, output in variables:
        if old.dtype == DType.float32:
            require(_likely_rank(initial) == 2, "a state does not have two axes")
            scan.states[old] = LoopState(draft.add("EnsureShape", initial, shape=(None, None)), new)
            scan.results += [Result(output, new, "last")] if output.users else []
        elif output.users:
            scan.results += _stacks(old, initial, new, output, counters)
    unchanged = (output for output, change in zip(loop.outputs, changes, strict=True) if not change)
    require(not any(output.users for output in unchanged), "a value that it only passes on is used")
    return scan


def step_nodes(scan: Scan, wanted: list[Value]) -> list[Node]:
    """The nodes of one step that lead to `wanted`, inputs first. Declines a step in which rows may mix."""
    sources = [*scan.items, *scan.states]
    nodes = dependents(sources, wanted)
    varying = {*sources, *(output for node in nodes for output in node.outputs)}
    require(varying.issuperset(wanted), "a result is the same at every step")
    for node in nodes:
        require(node.is_plain_float and _keeps_rows(node, varying), f"its {node.op} may mix rows")
        fixed = [operand for operand in node.inputs if operand not in varying]
        require(all(operand.rank in (0, 1, 2) for operand in fixed), "an operand may add an axis")
        require(all(map(scan.is_fixed, fixed)), "its arithmetic uses a counter or a list")
    return nodes


def _keeps_rows(node: Node, varying: set[Value]) -> bool:
    if node.op == "MatMul":
        return not node.attr("transpose_a") and node.inputs[1] not in varying
    if node.op in ("Split", "SplitV", "ConcatV2"):
        return any(_is_integer(node.inputs[0 if node.op == "Split" else -1], axis) for axis in (1, -1))
    if node.op == "StridedSlice":
        strides = node.inputs[3].constant
        has_all_rows = node.attr("begin_mask") & node.attr("end_mask") & _ALL_ROWS
        moves_axes = any(node.attr(f"{mask}_mask") for mask in ("ellipsis", "new_axis", "shrink_axis"))
        return bool(has_all_rows) and not moves_axes and strides is not None and strides[0] == 1
    return node.op in _ROWWISE


def _read(draft: Draft, loop: Node, part: str, operands: list[Value]) -> list[Value]:
    """The results of the loop's "body" or "cond", with no Identity on the way to them."""
    function = draft.functions[loop.attr(part)]
    require(not function.signature.attr, "its function is a template")
    results, effects = read_function(draft, function, operands)
    holder, outside = draft.add_node("IdentityN", *results), {operand.producer for operand in operands}
    for node in needs_first([holder, *effects], lambda node: () if node in outside else node.needs()):
        if node not in outside:
            has_effect = draft.definition(node.op).is_stateful and node.op != "ReadVariableOp"
            require(not has_effect, f"its {node.op} may have an effect")
            draft.connect(node, [x if x in operands else _behind_identity(x) for x in node.inputs], ())
    return holder.inputs


def _behind_identity(value: Value) -> Value:
    return value.producer.inputs[0] if value.producer.op == "Identity" else value


def _limits(condition: Value, counters: list[Value]) -> list[Value]:
    node = condition.producer
    if node.op == "LogicalAnd":
        return list(dict.fromkeys(limit for part in node.inputs for limit in _limits(part, counters)))
    require(node.op == "Less" and node.inputs[0] in counters, "its condition is not on a count of the steps")
    return [node.inputs[1]]


def _stacks(old: Value, initial: Value, new: Value, output: Value, counters: list[Value]) -> list[Result]:
    """The tensors that are stacked from a list which each step writes one item of."""
    write, made = new.producer, initial.producer
    is_written = write.op == "TensorListSetItem" and write.inputs[0] is old and made.op == "TensorListReserve"
    require(is_written, "a variable that is used afterwards is neither a state nor a list of results")
    require(all(user.op == "TensorListStack" for user in output.users), "a list of results is not only stacked")
    _, index, value = write.inputs
    is_one = _is_integer(index, 0) and _is_integer(made.inputs[1], 1)
    steps = given("all" if index in counters else "one" if is_one else None, "it writes its results out of order")
    return [Result(user.output, value, steps, made) for user in output.users]


def _likely_rank(value: Value) -> int:
    """If it is only claimed, the new nodes must check it."""
    return value.rank or len(value.claim or ())


def _is_integer(value: Value, number: int) -> bool:
    return value.dtype == DType.int32 and value.constant is not None and value.constant.tolist() == number


def _adds_one(new: Value, old: Value) -> bool:
    node = new.producer
    return node.op in ("AddV2", "Add") and node.inputs[0] is old and _is_integer(node.inputs[1], 1)
