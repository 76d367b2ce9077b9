"""The variables of a graph."""

from typing import Any

from aiotf._graph.body import current_body
from aiotf._graph.builder import add_operation, as_tensor, name_scope
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._ops.attrs import encode_type
from aiotf._ops.placement import full_device
from aiotf._values.convert import natural_dtype, to_array


class Variable(Output):
    """A resource variable. As a tensor, it is read once in a run, and at each use inside a loop or a branch."""

    __slots__ = ("_initializer", "_resource")

    def __init__(self, value: Output, handle: Output, initializer: Operation) -> None:
        super().__init__(value.op, 0, value.dtype)
        self._resource = handle
        self._initializer = initializer

    @property
    def handle(self) -> Output:
        """The resource tensor, for an op that works on the variable's storage."""
        return self._resource

    @property
    def initializer(self) -> Operation:
        """The operation that gives the variable its initial value. Run it once in each session."""
        return self._initializer

    def read(self, *, control_inputs: Any = (), name: str | None = None) -> Output:
        """Another read, which comes after `control_inputs`."""
        value: Output = self.graph.op(
            "ReadVariableOp", self._resource, dtype=self.dtype, control_inputs=control_inputs, name=name
        )
        return value

    def assign(self, value: Any, *, name: str | None = None) -> Operation:
        """An operation that replaces the value with `value`, which must have the variable's shape."""
        # Unlike the other updates, it does not wait for the variable's read, which fails until there is a value.
        return self._update("AssignVariableOp", value, name=name, validate_shape=True)

    def assign_add(self, value: Any, *, name: str | None = None) -> Operation:
        """An operation that adds `value` to the variable, after the run has read the old value."""
        return self._update("AssignAddVariableOp", value, name=name, control_inputs=self._first_read())

    def assign_sub(self, value: Any, *, name: str | None = None) -> Operation:
        """An operation that subtracts `value` from the variable, after the run has read the old value."""
        return self._update("AssignSubVariableOp", value, name=name, control_inputs=self._first_read())

    def _first_read(self) -> list[Operation]:
        """The read that an update waits for, so that all gradients of a training step see the old value."""
        return [self.op] if current_body(self._store) is None else []

    def _update(self, op_type: str, value: Any, **keywords: Any) -> Operation:
        operation: Operation = self.graph.op(op_type, self._resource, value, dtype=self.dtype, **keywords)
        return operation

    def _as_resource(self) -> Output:
        return self._resource

    def _in_body(self) -> Output:
        return self.read()


def add_variable(store: Store, initial: Any, dtype: Any, name: str | None, device: str | None) -> Variable:
    role = "The initial value"
    dtype = None if dtype is None else encode_type(dtype, "dtype")
    device = full_device(device)
    if isinstance(initial, Output):
        initial = as_tensor(store, initial, dtype, role)
        dtype = initial.dtype
    else:
        dtype = dtype or natural_dtype(initial, role)
        initial = to_array(initial, dtype, role)
    with store.lock:
        full = store.names.choose(name, "Variable")
        with name_scope(store, f"{full}/"):

            def add(part: str, op_type: str, *inputs: Any, **attrs: Any) -> Operation:
                return add_operation(store, op_type, inputs, {"dtype": dtype, **attrs}, None, device, (), part)[0]

            handle = Output(add("handle", "VarHandleOp", shape=initial.shape, shared_name=full), 0)
            initializer = add("initializer", "AssignVariableOp", handle, initial)
        # The read takes the variable's own name, so that fetching "name:0" gives its value.
        own_name = name or full.rpartition("/")[2]
        read = add_operation(store, "ReadVariableOp", [handle], {"dtype": dtype}, own_name, device)[0]
        store.initializers.append(initializer._pointer)
    return Variable(Output(read, 0, dtype), handle, initializer)


def add_initializer(store: Store, name: str | None) -> Operation:
    initializers = [Operation(store, pointer) for pointer in store.initializers]
    return add_operation(store, "NoOp", (), {}, name, None, initializers, "init")[0]
