"""Adds a While loop or an If to a draft, with the functions that it calls."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from aiotf._ops.attrs import encode_attr
from aiotf._ops.hidden import HIDDEN_MARK
from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value, tensor_types
from aiotf._program.program import FreshNames
from aiotf._util.toposort import needs_first
from aiotf._values import protos

# A constant of up to so many elements, such as an axis, is copied into a function. A larger one is passed to it.
_MOST_ELEMENTS_COPIED = 16

_Build = Callable[[list[Value]], Sequence[Value]]  # from stand-ins for a function's arguments, to its results


def add_loop(draft: Draft, initial: Sequence[Value], limit: Value, body: _Build) -> list[Value]:
    """The last values of a loop's variables. It runs while the first of them is less than `limit`.

    `body` builds the next values from stand-ins for the variables. It may use any other value of the draft, and
    whatever does not depend on a variable is computed once, before the loop.
    """
    variables = [draft.add("Placeholder", dtype=value.dtype) for value in initial]
    results, goes_on = body(variables), draft.add("Less", variables[0], limit)
    passed = _needed_from_outside(variables, [*results, goes_on])
    arguments = [*variables, *passed]
    loop = draft.add_node(
        "StatelessWhile",
        *initial,
        *passed,
        cond=_add_function(draft, arguments, [goes_on]),
        body=_add_function(draft, arguments, [*results, *passed]),
        parallel_iterations=1,
        _lower_using_switch_merge=True,
    )
    return loop.outputs[: len(initial)]


def add_branch(
    draft: Draft, condition: Value, operands: Sequence[Value], then: _Build, otherwise: _Build
) -> list[Value]:
    """The results of `then` if `condition` holds, and else those of `otherwise`.

    Each builds its results from stand-ins for the operands. As in `add_loop`, it may use any other value. The branch
    stays one op: as Switch and Merge, every node of the way not taken would still be visited.
    """
    stand_ins = [draft.add("Placeholder", dtype=value.dtype) for value in operands]
    if_true, if_false = then(stand_ins), otherwise(stand_ins)
    passed = _needed_from_outside(stand_ins, [*if_true, *if_false])
    return draft.add_node(
        "StatelessIf",
        condition,
        *operands,
        *passed,
        Tout=[result.dtype for result in if_true],
        then_branch=_add_function(draft, [*stand_ins, *passed], if_true),
        else_branch=_add_function(draft, [*stand_ins, *passed], if_false),
    ).outputs


def _needed_from_outside(sources: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """What a function from `sources` to `results` must be passed besides those."""
    inside = dependents(sources, results)
    operands = dict.fromkeys([*(operand for node in inside for operand in node.inputs), *results])
    made = {*sources, *(output for node in inside for output in node.outputs)}
    return [operand for operand in operands if operand not in made and not _is_copied(operand)]


def dependents(sources: Sequence[Value], results: Sequence[Value]) -> list[Node]:
    """The nodes on a way from one of `sources` to one of `results`, inputs first."""
    first = [user for source in sources for user in source.users]
    later = set(needs_first(first, lambda node: [user for output in node.outputs for user in output.users]))

    def earlier(values: Sequence[Value]) -> list[Node]:
        return [value.producer for value in values if value.producer in later and value not in sources]

    return needs_first(earlier(results), lambda node: earlier(node.inputs))


def _is_copied(value: Value) -> bool:
    return value.constant is not None and value.constant.size <= _MOST_ELEMENTS_COPIED


def _add_function(draft: Draft, arguments: Sequence[Value], results: Sequence[Value]) -> Any:
    """Returns the attribute that names the function. Its name is its digest, so equal loops share their functions."""
    function, texts = protos.FunctionDef(), dict[Value, str]()
    fresh_name = FreshNames(())
    for argument in arguments:
        texts[argument] = function.signature.input_arg.add(name=fresh_name("argument"), type=argument.dtype).name

    def needs(node: Node) -> list[Node]:
        return [value.producer for value in node.inputs if value not in arguments]

    for node in needs_first([result.producer for result in results if result not in arguments], needs):
        message = function.node_def.add(name=fresh_name(node.op), op=node.op, input=[texts[x] for x in node.inputs])
        for key, value in node.attrs.items():
            message.attr[key].CopyFrom(value)
        if node.op == "Const":
            message.attr["value"].ParseFromString(encode_attr("tensor", node.output.constant, "").SerializeToString())
        outputs = iter(node.outputs)
        for output, types in tensor_types(draft.definition(node.op).output_arg, node.attrs):
            texts.update({next(outputs): f"{message.name}:{output.name}:{index}" for index in range(len(types))})
    for result in results:
        output = function.signature.output_arg.add(name=fresh_name("result"), type=result.dtype)
        function.ret[output.name] = texts[result]
    name = f"loop{HIDDEN_MARK}{hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:16]}"
    function.signature.name = name
    draft.functions[name] = function
    return protos.AttrValue(func={"name": name})
