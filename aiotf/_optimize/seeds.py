"""Makes two runs draw the same random numbers, so that a signature with a random layer can be checked too.

Keras keeps the seed of such a layer in a variable, and moves it on at each draw. An optimized signature shares that
variable with the plain one, so both give the same answer if they start from the same value of it.
"""

from collections.abc import Sequence

from aiotf._core.job import Job
from aiotf._graph.nodes import add_node
from aiotf._graph.operation import Operation, Output
from aiotf._ops.hidden import HIDDEN_PREFIX
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._values import protos
from aiotf._values.dtypes import Array


class Seeds:
    """`names` are those of the seeds' VarHandleOps. No caller may be using the session meanwhile."""

    def __init__(self, job: Job, runtime: NativeSession, names: Sequence[str]) -> None:
        self._job, self._values = job, list[Array]()
        if names:
            reads, feeds, assignments = zip(*(_add_access(runtime.graph[name]) for name in names), strict=True)
            self._values = RunPlan(runtime, [], reads, []).run(job, [])
            self._assignments = RunPlan(runtime, feeds, [], assignments)

    def __bool__(self) -> bool:
        return bool(self._values)

    def rewind(self) -> None:
        """Give the seeds the values that they had when this object was made."""
        if self._values:
            self._assignments.run(self._job, self._values)

    def run(self, plan: RunPlan, feeds: Sequence[Array]) -> list[Array]:
        self.rewind()
        return plan.run(self._job, feeds)


def _add_access(variable: Operation) -> tuple[Output, Output, Operation]:
    """A read of the variable, a placeholder, and the assignment of that to the variable."""
    store, (handle,) = variable._store, variable.outputs
    attrs = {"dtype": protos.AttrValue(type=variable.attrs["dtype"]).SerializeToString()}

    def add(op: str, *inputs: Output) -> Operation:
        with store.lock:
            return add_node(store, op, store.names.unique(f"{HIDDEN_PREFIX}seed/{op}"), inputs, attrs)

    (value,) = add("Placeholder").outputs
    return add("ReadVariableOp", handle).outputs[0], value, add("AssignVariableOp", handle, value)
