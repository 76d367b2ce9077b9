"""A TensorFlow graph. Its API is synchronous."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aiotf._graph import builder, control_flow, functions, lookup, variable
from aiotf._graph.body import refuse_in_body
from aiotf._graph.gradients import backprop
from aiotf._graph.importing import import_graph_def
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._ops.function import Function
from aiotf._ops.hidden import HIDDEN_MARK, HIDDEN_PREFIX, is_hidden
from aiotf._values import protos
from aiotf._values.dtypes import DTypeSpec
from aiotf.native import call_for_bytes, without_gil


class Graph:
    """Operations and the tensors between them. It is freed when nothing refers to it any more."""

    def __init__(self) -> None:
        self._store = Store(weakref.ref(self))

    @classmethod
    def from_graph_def(cls, graph_def: "bytes | str | os.PathLike[str] | Any") -> "Graph":
        """A graph from a binary GraphDef: its bytes, a message, or the path of a file."""
        graph = cls()
        graph.import_graph_def(graph_def)
        return graph

    def import_graph_def(
        self,
        graph_def: "bytes | str | os.PathLike[str] | Any",
        *,
        prefix: str = "",
        input_map: Mapping[str, Output | Operation] | None = None,
    ) -> None:
        """Add all of a GraphDef's operations as "prefix/name", or none of them.

        `input_map` replaces its tensors ("x:0") and control inputs ("^init") by those of this graph.
        """
        refuse_in_body(self._store, "import a GraphDef")
        import_graph_def(self._store, graph_def, prefix, {} if input_map is None else input_map)

    def op(
        self,
        op_type: str | Function,
        /,
        *inputs: Any,
        name: str | None = None,
        device: str | None = None,
        control_inputs: Any = (),
        **attrs: Any,
    ) -> Any:
        """Add any registered op, or a call of a function, as in `graph.op("MatMul", x, w, transpose_b=True)`.

        op_type: the op's name, as in `tf.raw_ops`, or a `Function`.
        inputs: in OpDef order. Arrays and Python values become constants, and a list input takes a list.
        name: the operation's name, within the current `name_scope`. By default it is made from `op_type`.
        device: where it should run, such as "CPU:0".
        control_inputs: operations that must finish first.
        attrs: the op's attributes. Those that follow from the inputs, such as `T`, may be left out.

        One output comes back bare and several as a tuple. With none, the result is the `Operation`.
        Raises `NotFoundError` for an unknown op, and `InvalidArgumentError` for inputs or attributes that do not fit.
        """
        return builder.results_of(
            *builder.add_operation(self._store, op_type, inputs, attrs, name, device, control_inputs)
        )

    def placeholder(
        self, dtype: DTypeSpec, shape: Sequence[int | None] | None = None, *, name: str | None = None
    ) -> Output:
        """A tensor to feed. None in `shape` allows any size there, and None for `shape` any rank."""
        refuse_in_body(self._store, "add a placeholder")
        output: Output = self.op("Placeholder", dtype=dtype, shape=shape, name=name)
        return output

    def constant(self, value: Any, dtype: "DTypeSpec | None" = None, *, name: str | None = None) -> Output:
        """A copy of `value`. Without `dtype`, an array keeps its own, an int is int32 and a float float32."""
        return builder.add_constant(self._store, value, dtype, name)

    def variable(
        self,
        initial_value: Any,
        dtype: "DTypeSpec | None" = None,
        *,
        name: str | None = None,
        device: str | None = None,
    ) -> variable.Variable:
        """A tensor whose value each session keeps between runs. Run its `initializer` first."""
        refuse_in_body(self._store, "add a variable")
        return variable.add_variable(self._store, initial_value, dtype, name, device)

    def initializer(self, *, name: str | None = None) -> Operation:
        """A new operation that initializes every variable that `variable` has added so far."""
        return variable.add_initializer(self._store, name)

    def name_scope(self, name: str) -> contextlib.AbstractContextManager[str]:
        """Put "name/" before the names that this task or thread adds in the block, numbered if it was used before.

        The block is given the full scope, which ends in "/". Pass that to enter the same scope again.
        """
        return builder.name_scope(self._store, name)

    def gradients(self, ys: Any, xs: Any, grad_ys: Any = None) -> list[Any]:
        """For each of `xs`, the gradient of the sum of `ys`, or None if they do not depend on it.

        `grad_ys` weights the elements of each of `ys`.
        """
        return backprop.add_gradients(self._store, ys, xs, grad_ys)

    def while_loop(
        self, cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any, *, name: str | None = None
    ) -> Any:
        """The last `loop_vars` of `while cond(*loop_vars): loop_vars = body(*loop_vars)`, run in TensorFlow.

        Both are called now, to build their operations, and again if `body` changes a static shape.
        """
        return control_flow.add_while(self._store, cond, body, loop_vars, name)

    def cond(
        self, pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any], *, name: str | None = None
    ) -> Any:
        """The results of `true_fn` if `pred`, else of `false_fn`. Both are built now, and a run executes one."""
        return control_flow.add_cond(self._store, pred, true_fn, false_fn, name)

    def to_function(self, name: str, inputs: Any, outputs: Any) -> Function:
        """The operations that compute `outputs` from `inputs`. An `Operation` among `outputs` is run for its effect."""
        return functions.to_function(self._store, name, inputs, outputs)

    def to_graph_def(self) -> bytes:
        """The serialized GraphDef."""
        with self._store.lock:
            data = call_for_bytes(without_gil.TF_GraphToGraphDef, self._store.pointer)
        if HIDDEN_PREFIX.encode() not in data and HIDDEN_MARK.encode() not in data:
            return data
        graph_def = protos.GraphDef.FromString(data)
        graph_def.node[:] = [node for node in graph_def.node if not is_hidden(protos.NodeDef.FromString(node).name)]
        if library := graph_def.library.function:
            library[:] = [f for f in library if not is_hidden(protos.FunctionDef.FromString(f).signature.name)]
        return bytes(graph_def.SerializeToString())

    def __iter__(self) -> Iterator[Operation]:
        """The operations, in the order that they were added."""
        yield from lookup.operations(self._store)  # a generator, so that it keeps `self` alive

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and "\0" not in name and lookup.find(self._store, name) is not None

    def __getitem__(self, name: str) -> Any:
        """`graph["add"]` is an `Operation`, and `graph["add:0"]` an `Output`."""
        return lookup.named(self._store, name)

    def __reduce__(self) -> Any:
        raise TypeError("A Graph cannot be copied or pickled. Use to_graph_def() and Graph.from_graph_def().")

    def __repr__(self) -> str:
        return f"<aiotf.Graph of {sum(1 for _ in self)} operations>"

    def _element(self, reference: Any, role: str) -> Operation | Output:
        return lookup.element(self._store, reference, role)
