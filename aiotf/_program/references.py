"""How a NodeDef names its inputs.

In a graph, a tensor is "node:1", or "node" for output 0. In a function it is "node:output_name:1", where the index
counts within that one output of the OpDef, or the bare name of an argument. In both, "^node" is a control input,
and those come last.
"""

from typing import Any, NamedTuple

CONTROL = -1


class Reference(NamedTuple):
    """One input. Two spellings of one tensor parse as equal."""

    node: str
    port: int = 0  # or CONTROL
    output: str = ""  # the output's name in the OpDef, inside a function only

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if is_control(text):
            return cls(text[1:], CONTROL)
        node, *rest = text.split(":")
        port = int(rest.pop()) if rest and rest[-1].isdecimal() else 0
        return cls(node, port, *rest)

    def __str__(self) -> str:
        if self.port == CONTROL:
            return f"^{self.node}"
        if self.output:
            return f"{self.node}:{self.output}:{self.port}"
        return f"{self.node}:{self.port}" if self.port else self.node


def is_control(text: str) -> bool:
    return text.startswith("^")


def node_of(text: str) -> str:
    """The node, or the function's argument, that an input comes from."""
    return text.removeprefix("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    return [text for text in node.input if not is_control(text)]


def control_inputs(node: Any) -> list[str]:
    """Each with its "^"."""
    return [text for text in node.input if is_control(text)]
