"""Follows the rows through a program's ops, branches and loops, and judges its outputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from aiotf._program import kinds
from aiotf._program.calls import function_attrs
from aiotf._program.flow import Flow
from aiotf._program.program import Program
from aiotf._program.references import Reference
from aiotf._program.rows import arithmetic, indexing, layout, ragged, slicing  # noqa: F401  # they register rules
from aiotf._program.rows.facts import ROWS, Cursor, Fact, Note, Padded, Rows, Taints, either
from aiotf._program.rows.op import RULES, Op, Unclear
from aiotf._program.rows.sizes import evaluate
from aiotf._values.dtypes import DType, Shape

_MOST_PASSES = 32  # over a loop's body. Its facts settle in two or three.
_NOT_TAKEN = Fact(note=Note.NOT_TAKEN)


class Verdict(NamedTuple):
    """The rows are proven independent if both are empty."""

    refusal: str = ""  # why they are not, as a sentence
    doubt: str = ""  # the op through which they could not be followed


class Input(NamedTuple):
    shape: Shape
    has_rows: bool  # on its first axis
    flag: bool | None = None  # the value of a boolean scalar, such as `training`, which may rule a branch out

    def fact(self) -> Fact:
        shape = (ROWS, *self.shape[1:]) if self.shape and self.has_rows else self.shape
        return Fact(shape, None if self.flag is None else (self.flag,))


def judge_rows(program: Program, feeds: Mapping[str, Input], outputs: Mapping[str, str]) -> Verdict:
    """`feeds` goes by the names of tensors. `outputs` has such names by label."""
    given = {Reference.parse(name): feed.fact() for name, feed in feeds.items()}
    try:
        fact_about = _RowFlow(program).run(program.nodes, given)
    except Exception as error:  # as from a recursive or malformed function. No call may fail for it.
        return Verdict(doubt=f"graph ({error!r})")
    verdicts = [_judge(fact_about(name), label[:1].lower() + label[1:]) for label, name in outputs.items()]
    return next((verdict for verdict in verdicts if verdict.refusal), max(verdicts, default=Verdict()))


def _judge(fact: Fact, output: str) -> Verdict:
    taints, shape = fact.taints_as_data("op that reads the batch's shape"), fact.shape or ()
    for size in shape:
        if isinstance(size, Padded):
            taints |= size.as_taints()
    if taints.mixed:
        return Verdict(f"The {taints.mixed}, and that reaches {output}.")
    if taints.placed:
        return Verdict(f"The {taints.placed} depends on the size or the order of the batch, and that reaches {output}.")
    if taints.uneven:
        return Verdict(f"The {taints.uneven} makes a shape depend on the inputs' values, and that reaches {output}.")
    first = shape[0] if shape else None
    if isinstance(first, Rows) and first.ragged:
        return Verdict(f"The {first.origin} leaves {output} without a row for each row of input.")
    if fact.row_axis != 0 and fact.shape is not None and not taints.doubt:
        return Verdict(f"The first axis of {output} is not that of the rows.")
    is_plain = isinstance(first, Rows) and first.repeats == 1
    return Verdict(doubt=taints.doubt or ("" if is_plain else f"shape of {output}"))


class _RowFlow(Flow[Fact]):
    def __init__(self, program: Program) -> None:
        super().__init__(program, Fact(note=Note.UNREACHED))

    def apply(self, node: Any, inputs: list[Fact]) -> Sequence[Fact]:
        op = Op(node, inputs)
        if op.type == "IdentityN":
            return inputs
        if _NOT_TAKEN in inputs and not op.type.endswith("Merge"):
            return [_NOT_TAKEN]
        if op.type in kinds.BRANCHES:
            return self._branch(op)
        if op.type in kinds.WHILES:
            return self._loop(op)
        if op.type in _TF1_CONTROL_FLOW:
            return _step_in_tf1_control_flow(op)
        try:
            outputs = evaluate(op) or RULES[op.type](op)
            return op.finish([outputs] if isinstance(outputs, Fact) else outputs)
        except Unclear as unclear:
            return op.guess(unclear.lost)
        except (LookupError, ValueError, TypeError, ZeroDivisionError):  # no rule, or inputs of ranks that it rejects
            return op.guess()

    def _branch(self, op: Op) -> list[Fact]:
        condition, *arguments = op.inputs
        names = [function.name for function in function_attrs(op.node)]
        if "then_branch" in op.node.attr and condition.value in ((True,), (False,)) and not any(condition.taints):
            names = [op.node.attr["then_branch" if condition.value == (True,) else "else_branch"].func.name]
        taints, results = _as_condition(condition.taints_as_data(op.label), op.label), []
        for position, (first, *others) in enumerate(zip(*(self.call(name, arguments) for name in names), strict=True)):
            fact = first
            for other in others:
                fact = either(fact, other, op.label)
            sources = {self._returned_argument(name, position) for name in names}
            if len(sources) > 1 or None in sources:  # or else the condition only chooses between an assert and none
                if taints.mixed and (None in (fact.shape or ()) or any(other.shape != first.shape for other in others)):
                    fact = replace(fact, shape=None)
                fact = fact.tainted(taints)
            results.append(fact)
        return results

    def _loop(self, op: Op) -> list[Fact]:
        cond, body = (op.node.attr[key].func.name for key in ("cond", "body"))
        changing = [at for at in range(len(op.inputs)) if self._returned_argument(body, at) != at]
        state = [_entering(fact, op.label) if at in changing else _ungated(fact) for at, fact in enumerate(op.inputs)]
        counters = self._start_loop_over_rows(op, state, changing)
        for _ in range(_MOST_PASSES):
            condition = self.call(cond, state)[0]
            taints = condition.taints if counters else condition.taints_as_data(op.label)
            before = [_in_loop(fact, taints) if at in changing else fact for at, fact in enumerate(state)]
            after, settled = self.call(body, before), list(before)
            for at in changing:
                if at not in counters:
                    result = after[at]
                    if counters and result.taints.is_one_row:
                        result = Fact(taints=result.taints._replace(is_one_row=False) | Taints(doubt=op.label))
                    settled[at] = either(before[at], result, op.label)
            if settled == state:
                break
            state = settled
        else:
            raise RecursionError
        for at in changing:
            state[at] = Fact((), (ROWS,)) if at in counters else _leaving(state[at], taints, op.label)
        return [fact if at in changing else op.inputs[at] for at, fact in enumerate(state)]

    def _start_loop_over_rows(self, op: Op, state: list[Fact], changing: list[int]) -> list[int]:
        """If the loop takes one row at a time, set its state for that, and return where its counters are in it."""
        cond, body = (op.node.attr[key].func.name for key in ("cond", "body"))
        types = op.node.attr["T"].list.type
        counters = [at for at in changing if op.inputs[at].value == (0,) and types[at] in (DType.int32, DType.int64)]
        if any(fact.taints.is_one_row or Cursor.THIS_ROW in (fact.value or ()) for fact in state):
            return []
        for _ in range(2):  # the second time, without what starts at 0 but does not count
            trial = [
                Fact(op.inputs[at].shape, (Cursor.THIS_ROW,)) if at in counters else fact
                for at, fact in enumerate(state)
            ]
            if self.call(cond, trial)[0].value != (Cursor.ROWS_ARE_LEFT,):
                return []
            after = self.call(body, trial)
            counters = [at for at in counters if after[at].value == (Cursor.NEXT_ROW,)]
        for at in changing:
            result = after[at]
            if at in counters:
                state[at] = trial[at]
            elif types[at] != DType.variant:  # it is handed from one row to the next
                is_running_total = (
                    result.taints.is_one_row and not result.taints.doubt and result.shape == state[at].shape
                )
                is_running_total &= result.shape is not None and None not in result.shape
                state[at] = state[at].tainted(
                    Taints(mixed=f"{op.label} joins different rows") if is_running_total else Taints(doubt=op.label)
                )
        return counters

    def _returned_argument(self, name: str, position: int) -> int | None:
        """The position of the argument that a function returns unchanged as this result, if any."""
        function = self.program.functions[name]
        nodes = {node.name: node for node in function.node_def if node.op in kinds.IDENTITIES}
        source = Reference.parse(function.ret[function.signature.output_arg[position].name]).node
        while source in nodes:
            source = Reference.parse(nodes.pop(source).input[0]).node
        return next((at for at, arg in enumerate(function.signature.input_arg) if arg.name == source), None)


def _as_condition(taints: Taints, label: str) -> Taints:
    """What a branch's results get from its condition. One on the batch's size often picks between equal methods."""
    return taints._replace(placed="", is_gated=False) | Taints(doubt=label if taints.placed else "")


def _ungated(fact: Fact) -> Fact:
    return replace(fact, taints=fact.taints._replace(is_gated=False))


def _entering(fact: Fact, label: str) -> Fact:
    """A loop's variable, whose first value says nothing of the later ones."""
    is_list = fact.note in (Note.EMPTY_LIST, Note.GROWING_LIST)
    return _ungated(fact if is_list else Fact(fact.shape, taints=fact.taints_as_data(label)))


def _in_loop(fact: Fact, condition: Taints) -> Fact:
    """The counters of a loop that goes by the batch's size, such as in chunks, may be positions in the batch."""
    return (
        fact.tainted(Taints(placed=condition.placed, doubt=condition.placed))
        if condition.placed and fact.shape == ()
        else fact
    )


def _leaving(fact: Fact, condition: Taints, label: str) -> Fact:
    """A loop's result. One that runs until its slowest row is done is sound if it leaves the others as they are."""
    taints = _as_condition(condition, label)
    if taints.mixed and fact.taints.is_gated and fact.note is not Note.GROWING_LIST:
        return fact.tainted(taints._replace(mixed="") | Taints(doubt=label))
    if taints.mixed and None in (fact.shape or ()):
        fact = replace(fact, shape=None)
    return fact.tainted(taints)


_TF1_CONTROL_FLOW = kinds.ENTERS | {"Switch", "RefSwitch", "Merge", "RefMerge", "LoopCond"}


def _step_in_tf1_control_flow(op: Op) -> list[Fact]:
    first, last = op.inputs[0], op.inputs[-1]
    if op.type in kinds.ENTERS:
        return [_ungated(first) if kinds.is_set(op.node, "is_constant") else _entering(first, op.label)]
    if op.type == "LoopCond":
        return [Fact((), note=Note.LOOP_CONDITION, detail=first.taints_as_data(op.label))]
    if op.type.endswith("Merge"):
        taken = [fact for fact in op.inputs if fact.note not in (Note.NOT_TAKEN, Note.UNREACHED)] or [first]
        fact = functools.reduce(lambda fact, other: either(fact, other, op.label), taken)
        if fact.taints.mixed and len({other.shape for other in taken}) > 1:  # other rows may have chosen its shape
            fact = replace(fact, shape=None)
        return [fact, Fact((), taints=fact.taints)]
    if last.note is Note.LOOP_CONDITION:
        return [_leaving(first, last.detail, op.label), _in_loop(first, last.detail)]
    taints = _as_condition(last.taints_as_data(op.label), op.label)
    if op.node.input[0] == op.node.input[1]:  # the branches' constants depend on this one, by a control input
        return [Fact((), taints=taints)]
    if last.value in ((True,), (False,)) and not any(last.taints):
        return [_NOT_TAKEN, first] if last.value == (True,) else [first, _NOT_TAKEN]
    return [first.tainted(taints)]
