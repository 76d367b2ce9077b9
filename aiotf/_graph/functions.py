"""Turns part of a graph into a function, and a function back into operations."""

import ctypes
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from aiotf._graph.body import destination
from aiotf._graph.builder import as_list, copy_node, spans
from aiotf._graph.lookup import element
from aiotf._graph.operation import Operation, Output, ports
from aiotf._graph.store import Store, function_in, take_definition
from aiotf._ops.function import Function
from aiotf._ops.registry import op_def, registered_ops
from aiotf._program.calls import names_called
from aiotf._util.messages import listing
from aiotf._util.toposort import needs_first
from aiotf.errors import InvalidArgumentError
from aiotf.native import call, without_gil

_VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")


def to_function(store: Store, name: str, inputs: Any, outputs: Any) -> Function:
    if not isinstance(name, str) or not _VALID_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"A function's name must be a letter, then letters, digits or '_'; got {reprlib.repr(name)}."
        )
    if name in registered_ops():
        raise InvalidArgumentError(f"A function cannot be named {name!r}, as an op has that name.")
    arguments: list[Output] = []
    for reference in as_list(inputs):
        argument = element(store, reference, "The function's input")
        if not isinstance(argument, Output):
            raise InvalidArgumentError(f"A function's input must be a tensor, not the operation {argument.name!r}.")
        arguments.append(argument)
    elements = [element(store, reference, "The function's output") for reference in as_list(outputs)]
    results = [found for found in elements if isinstance(found, Output)]
    effects = list(dict.fromkeys(found for found in elements if isinstance(found, Operation)))
    return define(store, name, arguments, results, effects)


def define(
    store: Store,
    name: str,
    inputs: Sequence[Output],
    outputs: Sequence[Output],
    effects: Sequence[Operation],
    unique: bool = False,
) -> Function:
    """With `unique`, the name gets a hash of the definition at its end."""
    given = set(inputs)

    def needs(operation: Operation) -> list[Operation]:
        controls = [c for c in operation.control_inputs if not (c.outputs and given.issuperset(c.outputs))]
        return [source.op for source in operation.inputs if source not in given] + controls

    body = needs_first([*(output.op for output in outputs if output not in given), *effects], needs)
    unfed = [operation.name for operation in body if operation.type in _PLACEHOLDERS]
    if unfed:
        raise InvalidArgumentError(f"The function {name!r} needs placeholders that are not inputs: {listing(unfed)}.")
    with store.lock:
        pointer = call(
            without_gil.TF_GraphToFunctionWithControlOutputs,
            *(store.pointer, name.encode(), unique),
            *(len(body), _addresses(body), len(inputs), ports(inputs), len(outputs), ports(outputs), None),
            *(len(effects), _addresses(effects), None, None, None),
            context=f"Cannot make the function {name!r}",
        )
    definition = take_definition(pointer)
    # These hold the placeholders' shapes. TensorFlow would trust them unchecked, and answer `Shape` from them.
    definition.ClearField("arg_attr")
    name = definition.signature.name
    function = function_in({**store.definitions(), name: definition.SerializeToString(deterministic=True)}, name)
    if any(name in names_called(node) for node in function._nodes()):
        raise InvalidArgumentError(f"The function {name!r} calls another of the same name. Rename one.")
    return function


def inline(store: Store, function: Function, arguments: Sequence[Output]) -> list[Output]:
    """Add copies of the operations that compute a function's results."""
    destination(store).add_function(function)
    definition = function._parsed()
    nodes = {node.name: node for node in definition.node_def}
    tensors = {arg.name: argument for arg, argument in zip(definition.signature.input_arg, arguments, strict=True)}
    copies: dict[str, Operation] = {}

    def producers(references: Any) -> list[str]:
        return [name for reference in references if (name := reference.lstrip("^").partition(":")[0]) in nodes]

    results = [definition.ret[arg.name] for arg in definition.signature.output_arg]
    for name in needs_first(producers(results), lambda name: producers(nodes[name].input)):
        node = nodes[name]
        inputs = [tensors[reference] for reference in node.input if not reference.startswith("^")]
        controls = [copies[name] for name in producers(r for r in node.input if r.startswith("^"))]
        copies[name] = copy_node(store, node, inputs, controls)
        op, outputs = op_def(node.op), copies[name].outputs
        for arg, span in spans(op, op.outputs, node):
            tensors.update({f"{name}:{arg.name}:{index}": output for index, output in enumerate(outputs[span])})
    return [tensors[reference] for reference in results]


def _addresses(operations: Sequence[Operation]) -> Any:
    return (ctypes.c_void_p * len(operations))(*[operation._pointer for operation in operations])
