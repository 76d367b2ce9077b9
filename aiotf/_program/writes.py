"""Finds the variables that some nodes may write, by following each handle into the functions that take it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from aiotf._ops.registry import op_def
from aiotf._program.calls import function_attrs, functions_called_by
from aiotf._program.kinds import BRANCHES, CALLS, VARIABLES, WHILES
from aiotf._program.program import Program
from aiotf._program.references import data_inputs, node_of

_READERS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"})
_FORWARDING = frozenset({"Identity", "Enter", "Switch"})


def storage_of(variable: Any) -> str:
    """The name under which a session keeps a variable or a table. Several nodes may give the same one."""
    shared = variable.attr["shared_name"].s if "shared_name" in variable.attr else b""
    return str(shared.decode(errors="replace") or variable.name)


def written_variables(model: Program, nodes: list[Any]) -> set[str]:
    """The storage of each variable that `nodes` may write. Any use that is not known to be a read counts."""
    search = _Search(model.functions)
    bodies = [_Uses(nodes), *map(search.body_of, functions_called_by(nodes, model.functions))]
    return {
        storage_of(node)
        for body in bodies
        for node in body.nodes
        if node.op in VARIABLES and search.writes_variable(body, node)
    }


class _Uses:
    """The nodes of a graph or a function, and for each the nodes that take it, with the position of that input."""

    def __init__(self, nodes: Iterable[Any], results: Iterable[str] = ()) -> None:
        self.nodes = list(nodes)
        self.results = list(results)
        self.users: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for node in self.nodes:
            for position, text in enumerate(data_inputs(node)):
                self.users[node_of(text)].append((node, position))


class _Search:
    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions = functions
        self._bodies: dict[str, _Uses] = {}
        self._known: dict[tuple[str, int, bool], bool] = {}

    def body_of(self, name: str) -> _Uses:
        if name not in self._bodies:
            function = self._functions[name]
            results = (function.ret[output.name] for output in function.signature.output_arg)
            self._bodies[name] = _Uses(function.node_def, results)
        return self._bodies[name]

    def writes_variable(self, body: _Uses, variable: Any) -> bool:
        if variable.op == "VarHandleOp":
            return self._writes(body, variable.name)
        # A TF1 variable is read by any op that does not ask for a reference.
        users = [node.op for node, _ in body.users[variable.name]]
        return any(op not in self._functions and op_def(op).uses_refs for op in users)

    def _writes(self, body: _Uses, handle: str, loop_position: int | None = None) -> bool:
        """A function that returns the handle counts as writing it, but for a loop's body that hands it on in place."""
        if any(node_of(text) == handle and position != loop_position for position, text in enumerate(body.results)):
            return True
        for node, position in body.users[handle]:
            if node.op in _FORWARDING:
                if self._writes(body, node.name, loop_position):
                    return True
            elif node.op in WHILES and _output_is_used(body, node, position):
                return True
            elif node.op not in _READERS:
                callees = list(self._callees(node, position))
                if not callees or any(self._writes_argument(*callee, node.op in WHILES) for callee in callees):
                    return True
        return False

    def _writes_argument(self, name: str, position: int, in_loop: bool) -> bool:
        key = (name, position, in_loop)
        if key not in self._known:
            self._known[key] = True  # the answer for a function that calls itself
            argument = self._functions[name].signature.input_arg[position].name
            self._known[key] = self._writes(self.body_of(name), argument, position if in_loop else None)
        return self._known[key]

    def _callees(self, node: Any, position: int) -> Iterator[tuple[str, int]]:
        """The functions that get a node's input, each with the position of that argument."""
        if node.op in self._functions:
            yield node.op, position
        elif node.op in CALLS | WHILES | BRANCHES:
            for function in function_attrs(node):
                yield function.name, position - (node.op in BRANCHES)


def _output_is_used(body: _Uses, loop: Any, position: int) -> bool:
    spellings = {f"{loop.name}:{position}", f"{loop.name}:output:{position}", loop.name if position == 0 else ""}
    return not spellings.isdisjoint([*body.results, *(node.input[index] for node, index in body.users[loop.name])])
