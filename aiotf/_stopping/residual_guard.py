"""Keeps TensorFlow from fusing a convolution, its bias and a residual sum.

The fused kernel, which is oneDNN's, keeps the sum's buffers in fields of its own, so that two runs at once corrupt the
heap. A `DebugGradientIdentity` before the sum prevents the fusion: it is the one identity that TensorFlow's optimizer
does not remove. It has a kernel only for CPUs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from aiotf._program import kinds
from aiotf._program.calls import function_attrs, names_called, redirect
from aiotf._program.flow import Flow
from aiotf._program.program import Program, copy_of, new_node
from aiotf._stopping.copies import can_copy
from aiotf._stopping.names import check_name, copy_name, digest
from aiotf._stopping.sites import CONVOLUTIONS, LEADING

_SUMS = frozenset({"Add", "AddV2", "AddN"})
# TensorFlow may take these for a convolution's bias, fold them into its weights, or remove them.
_BEFORE_SUMS = frozenset({"BiasAdd", "Sub", "Mul", "RealDiv"})

# Whether TensorFlow may make a tensor the output of a convolution's kernel, without or with a bias.
_Convolved: TypeAlias = Literal["", "bare", "biased"]


def with_guards(program: Program) -> Program:
    """The program with its residual sums guarded. `program` is left as it is."""
    if not any(node.op in CONVOLUTIONS for node in program.all_nodes()):
        return program
    sums, functions, renamed = _Sums(program).found, dict(program.functions), dict[str, str]()
    for name, function in program.functions.items():  # each follows those that it calls
        edited = _edited({node.name: node for node in function.node_def}, sums[name], renamed, ":output:0")
        if edited and can_copy(function):
            copy = copy_of(function)
            del copy.node_def[:]
            copy.node_def.extend(({node.name: node for node in function.node_def} | edited).values())
            variant = digest(sorted((node.name, *names_called(node)) for node in edited.values()))
            renamed[name] = copy.signature.name = copy_name(name, variant)
            functions[renamed[name]] = copy
    return Program(program.nodes | _edited(program.nodes, sums[""], renamed, ""), functions)


def _edited(
    nodes: Mapping[str, Any], sums: set[tuple[str, int]], renamed: Mapping[str, str], output: str
) -> dict[str, Any]:
    """The guards for `sums`, and new versions of the nodes that take a guard or call a renamed function."""
    edited: dict[str, Any] = {}
    for name, node in nodes.items():
        if not renamed.keys().isdisjoint(names_called(node)):
            redirect(edited.setdefault(name, copy_of(node)), renamed)
    for name, position in sorted(sums):
        node, guard = edited.setdefault(name, copy_of(nodes[name])), check_name(name, position)
        edited[guard] = new_node(guard, "DebugGradientIdentity", [node.input[position]], node.device, T=node.attr["T"])
        node.input[position] = guard + output
    return edited


class _Sums(Flow[_Convolved]):
    """`found` has each sum and the position of its input to guard, by the name of its function, or "" for the graph."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, "")
        self.found: dict[str, set[tuple[str, int]]] = defaultdict(set)
        self.run(program.nodes, {})

    def apply(self, node: Any, inputs: list[_Convolved]) -> Sequence[_Convolved]:
        op = node.op
        for function in function_attrs(node):  # nothing is fused across the edge of a loop or a branch
            if function.name in self.program.functions:
                self.call(function.name, [])
        if op in kinds.IDENTITIES or op in LEADING:
            return inputs[:1]
        if op in _SUMS:
            self.found[self.function].update((node.name, at) for at, fact in enumerate(inputs) if fact == "biased")
            return ["biased" if "bare" in inputs else ""]
        if op not in _BEFORE_SUMS:
            return ["bare" if op in CONVOLUTIONS else ""]
        if "biased" in inputs or ("bare" in inputs and op in ("BiasAdd", "Sub")):
            return ["biased"]
        return ["bare" if "bare" in inputs else ""]
