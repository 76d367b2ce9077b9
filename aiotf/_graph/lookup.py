"""Finds the operation or output that a name or an object stands for."""

import ctypes
import reprlib
from collections.abc import Iterator
from typing import Any, TypeVar

from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._ops.hidden import is_hidden
from aiotf._util.checks import c_string
from aiotf._util.messages import suggestion
from aiotf.errors import InvalidArgumentError, UnknownNameError
from aiotf.native import with_gil, without_gil

_Element = TypeVar("_Element", bound=Operation | Output)


def operations(store: Store) -> Iterator[Operation]:
    """All but the hidden ones, in the order that they were added."""
    position = ctypes.c_size_t(0)
    while pointer := without_gil.TF_GraphNextOperation(store.pointer, ctypes.byref(position)):
        operation = Operation(store, pointer)
        if not is_hidden(operation.name):
            yield operation


def find(store: Store, name: str) -> Operation | Output | None:
    op_name, colon, index = name.partition(":")
    pointer = store.addresses.get(op_name)
    if pointer is None:
        pointer = without_gil.TF_GraphOperationByName(store.pointer, op_name.encode(errors="replace"))
        if not pointer or is_hidden(op_name):
            return None
        store.addresses[op_name] = pointer
    operation = Operation(store, pointer)
    if not colon:
        return operation
    if index.isdecimal() and len(index) < 10 and int(index) < with_gil.TF_OperationNumOutputs(pointer):
        return Output(operation, int(index))
    return None


def named(store: Store, name: str) -> Operation | Output:
    c_string("A name in a graph", name)
    found = find(store, name)
    if found is not None:
        return found
    op_name = name.partition(":")[0]
    operation = find(store, op_name)
    if isinstance(operation, Operation):
        raise UnknownNameError(f"The graph has no tensor {name!r}: {op_name!r} has {len(operation.outputs)} outputs.")
    hint = suggestion(op_name, (operation.name for operation in operations(store)))
    raise UnknownNameError(f"The graph has no operation {op_name!r}.{hint}")


def element(store: Store, reference: Any, role: str) -> Operation | Output:
    if isinstance(reference, str):
        return named(store, reference)
    if not isinstance(reference, (Operation, Output)):
        raise InvalidArgumentError(
            f"{role} must be an Output, an Operation or the name of one, not {reprlib.repr(reference)}."
        )
    return require_own(store, reference, role)


def require_own(store: Store, found: _Element, role: str) -> _Element:
    """Given another graph's operation, TensorFlow would silently use one of the same name in this graph."""
    if found._store is store:
        return found
    if found.graph is store.owner():
        raise InvalidArgumentError(
            f"{role}, {found.name!r}, was made inside a while_loop or cond, and exists only there. "
            "Return it from the function that made it."
        )
    raise InvalidArgumentError(f"{role}, {found.name!r}, belongs to another graph.")


def fed_output(store: Store, reference: Any) -> Output:
    """The tensor to feed. An operation stands for its only output."""
    found = element(store, reference, "The feed")
    if isinstance(found, Output):
        return found
    if len(found.outputs) != 1:
        raise InvalidArgumentError(
            f"The feed {found.name!r} is an operation with {len(found.outputs)} outputs. "
            f"Name one, as in '{found.name}:0'."
        )
    return found.outputs[0]
