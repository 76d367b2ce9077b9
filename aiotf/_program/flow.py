"""Works out one fact about each tensor of a program, from its inputs to its results and through its calls."""

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from aiotf._ops.registry import op_def
from aiotf._program import kinds
from aiotf._program.program import Program
from aiotf._program.references import Reference, data_inputs, node_of
from aiotf._util.toposort import needs_first

_MOST_PASSES = 64

_Fact = TypeVar("_Fact", bound=Hashable)


class Flow(abc.ABC, Generic[_Fact]):
    """A subclass says what an op does to facts. Around a TF1 loop, they must settle after a few passes."""

    def __init__(self, program: Program, unreached: _Fact) -> None:
        """`unreached` is the fact about a tensor that the program lacks, or that a loop has yet to compute."""
        self.program = program
        self.function = ""  # the name of the one that is being gone through, if any
        self._unreached = unreached
        self._calls: dict[tuple[str, tuple[_Fact, ...]], list[_Fact] | None] = {}

    @abc.abstractmethod
    def apply(self, node: Any, inputs: list[_Fact]) -> Sequence[_Fact]:
        """The facts about the outputs of any node but a plain call. The last one also stands for those after it."""

    def run(self, nodes: Mapping[str, Any], given: Mapping[Reference, _Fact]) -> Callable[[str], _Fact]:
        """Go through the nodes of a graph or a function. Returns what finds the fact about a tensor, by its name."""
        known: dict[str, Sequence[_Fact]] = {}

        def fact(text: str) -> _Fact:
            source = Reference.parse(text)
            if source in given or not known.get(source.node):
                return given.get(source, self._unreached)
            facts = known[source.node]
            return facts[min(self._position(nodes[source.node], source), len(facts) - 1)]

        def earlier(name: str) -> list[str]:
            needed = map(node_of, nodes[name].input)
            return [source for source in needed if source in nodes and nodes[source].op not in kinds.BACK_EDGES]

        def sources(node: Any) -> list[str]:
            """A constant in a TF1 branch counts as taking the condition, to which only a control input ties it."""
            pivots = (nodes.get(node_of(text)) for text in node.input if node.op == "Const")
            switches = (nodes.get(node_of(pivot.input[0])) for pivot in pivots if pivot and pivot.op == "Identity")
            return data_inputs(node) or [
                x.name for x in switches if x and x.op == "Switch" and x.input[0] == x.input[1]
            ]

        order = [nodes[name] for name in needs_first(nodes, earlier)]
        has_cycles = any(node.op in kinds.BACK_EDGES for node in order)
        for _ in range(_MOST_PASSES):
            before = dict(known)
            for node in order:
                inputs = list(map(fact, sources(node)))
                callee = node.attr["f"].func.name if node.op in kinds.CALLS else node.op
                is_call = callee in self.program.functions
                known[node.name] = self.call(callee, inputs) if is_call else self.apply(node, inputs)
            if not has_cycles or known == before:
                return fact
        raise RecursionError("The facts about a loop do not settle.")

    def call(self, name: str, arguments: Sequence[_Fact]) -> list[_Fact]:
        """The facts about a function's results. Raises RecursionError for one that calls itself."""
        key = name, tuple(arguments)
        if key not in self._calls:
            self._calls[key] = None
            function = self.program.functions[name]
            given = dict(zip((Reference(arg.name) for arg in function.signature.input_arg), arguments, strict=False))
            caller, self.function = self.function, name
            fact = self.run({node.name: node for node in function.node_def}, given)
            self.function = caller
            self._calls[key] = [fact(function.ret[arg.name]) for arg in function.signature.output_arg]
        results = self._calls[key]
        if results is None:
            raise RecursionError(f"The function {name!r} calls itself.")
        return results

    def _position(self, node: Any, source: Reference) -> int:
        """Among all of the node's outputs. In a function, a reference counts within one output of the OpDef."""
        if not source.output:
            return source.port
        function = self.program.functions.get(node.op)
        position = source.port
        for arg in op_def(node.op).outputs if function is None else function.signature.output_arg:
            if arg.name == source.output:
                break
            if arg.number_attr:
                position += node.attr[arg.number_attr].i
            else:
                position += len(node.attr[arg.type_list_attr].list.type) if arg.type_list_attr else 1
        return position
