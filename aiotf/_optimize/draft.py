"""One signature's nodes while the optimizing passes work on them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aiotf._ops.registry import op_def
from aiotf._program.program import FreshNames, Program, copy_of, new_node
from aiotf._program.references import Reference, control_inputs, node_of
from aiotf._values.dtypes import NUMPY_DTYPES, Array, DType, Shape
from aiotf._values.tensors import array_from_proto

FLOAT = {"type": int(DType.float32)}
INT = {"type": int(DType.int32)}

_DTYPES = {NUMPY_DTYPES[dtype]: dtype for dtype in (DType.float32, DType.int32, DType.int64)}


class Draft(Program):
    """A copy of what some fetches need. Passes change it in place, and the model's own nodes stay as they are.

    A tensor has one spelling here, so inputs can be compared as text. The constants that passes make are in
    `values` and not in their NodeDefs, since every copy of a large message would hold the GIL.
    """

    def __init__(
        self, model: Program, shapes: Mapping[str, Shape], feeds: Sequence[str], fetches: Sequence[str]
    ) -> None:
        super().__init__(functions=model.functions)
        self.fresh_name = FreshNames(model.nodes)
        self.shapes = dict(shapes)
        self.values: dict[str, Array] = {}
        self.feeds = [str(Reference.parse(feed)) for feed in feeds]
        # Nodes that the optimized signature uses as they are in the model: its inputs, resources and constants.
        self.shared = set(map(node_of, feeds))
        self.nodes.update({name: new_node(name, "Placeholder") for name in self.shared})
        for node in model.needed_by(map(node_of, fetches), set(map(Reference.parse, feeds))):
            if node.name in self.shared:
                continue
            if node.op == "Const" and not node.input:
                self.shared.add(node.name)
                self.nodes[node.name] = node
            elif node.op == "Placeholder" or self._holds_state(node):
                self.shared.add(node.name)
                self.nodes[node.name] = copy_of(node)
                del self.nodes[node.name].input[:]
            else:
                self.adopt(node, node.name, [str(Reference.parse(text)) for text in node.input])
        # A node that stands for the caller makes a fetch count as a use, and follows it when a pass renames it.
        self._caller = self.nodes[self.add("caller", "NoOp", [str(Reference.parse(fetch)) for fetch in fetches])]
        self.prune()

    def _holds_state(self, node: Any) -> bool:
        """A copy of a table or a variable would be a new one, and empty. A TensorArray lasts for only one run."""
        if node.op in self.functions or node.op.startswith(("TensorArray", "Stack")):
            return False
        spec = op_def(node.op)
        return spec.is_stateful and any(output.is_ref or output.dtype is DType.resource for output in spec.outputs)

    @property
    def fetches(self) -> list[str]:
        return list(self._caller.input)

    def own_nodes(self) -> list[Any]:
        """Those that must be added to the model's graph, inputs first."""
        return [node for name, node in self.nodes.items() if name not in self.shared and node is not self._caller]

    def adopt(self, original: Any, name: str, inputs: Iterable[str]) -> Any:
        """Add a copy of a node, with every attribute spelled out."""
        node = self.nodes[name] = copy_of(original)
        node.name, node.input[:] = name, list(inputs)
        if "_output_shapes" in node.attr:
            for port, shape in enumerate(node.attr["_output_shapes"].list.shape):
                if not shape.unknown_rank:
                    sizes = tuple(None if dim.size < 0 else dim.size for dim in shape.dim)
                    self.shapes[str(Reference(name, port))] = sizes
        for key in "_output_shapes", "_class":  # a pass would make them untrue
            node.attr.pop(key, None)
        if node.op not in self.functions:
            for key, attr in op_def(node.op).attrs.items():
                if key not in node.attr and attr.HasField("default_value"):
                    node.attr[key].CopyFrom(attr.default_value)
        if node.op == "Add" and node.attr["T"].type == DType.float32:
            node.op = "AddV2"
        return node

    def add(self, name: str, op: str, inputs: Iterable[str] = (), device: str = "", **attrs: dict[str, Any]) -> str:
        """Add a node under a free name like `name`, and return that name."""
        name = self.fresh_name(name)
        self.adopt(new_node(name, op, (), device, **attrs), name, inputs)
        return name

    def add_beside(self, node: Any, op: str, inputs: Iterable[str], **attrs: dict[str, Any]) -> str:
        """Add a node that does part of `node`'s work, so that an error in it still names the user's layer."""
        return self.add(f"{node.name}/{op}", op, inputs, node.device, **attrs)

    def constant(self, beside: Any, value: Array) -> str:
        name = self.add_beside(beside, "NoOp", ())
        self.make_constant(self.nodes[name], value)
        return name

    def integers(self, beside: Any, value: Any) -> str:
        return self.constant(beside, np.array(value, np.int32))

    def replace(self, node: Any, op: str, inputs: Iterable[str], **attrs: dict[str, Any]) -> None:
        """Compute the same tensor another way. Its consumers need no change."""
        inputs = list(inputs)
        node.CopyFrom(self.adopt(new_node(node.name, op, (), node.device, **attrs), node.name, inputs))
        self.nodes[node.name] = node

    def make_constant(self, node: Any, value: Array) -> None:
        self.replace(node, "Const", (), dtype={"type": int(_DTYPES[value.dtype])})
        self.values[node.name] = value
        self.shapes[node.name] = value.shape

    def producer(self, tensor: str) -> Any:
        return self.nodes[node_of(tensor)]

    def is_constant(self, tensor: str) -> bool:
        """A constant with a control input is not one: it may be in a loop, or in a branch that is not taken."""
        node = self.producer(tensor)
        return bool(node.op == "Const" and not node.input)

    def value(self, tensor: str) -> Array | None:
        """The value of a constant of float32, int32 or int64. Do not write to it."""
        if tensor not in self.values and self.is_constant(tensor):
            node = self.producer(tensor)
            if node.attr["dtype"].type in _DTYPES.values():
                self.values[tensor] = array_from_proto(node.attr["value"].tensor, f"The constant {tensor!r}")
        return self.values.get(tensor)

    def find(self, *ops: str) -> list[Any]:
        """The float32 nodes of these types that wait for nothing but their operands, inputs first."""
        return [node for node in self.nodes.values() if node.op in ops and is_plain_float(node)]

    def uses(self) -> dict[str, list[Any]]:
        """For each node, the nodes that take an output of it or wait for it, once for each such input."""
        uses = defaultdict(list)
        for node in self.nodes.values():
            for text in node.input:
                uses[node_of(text)].append(node)
        return uses

    def prune(self) -> None:
        """Drop what no fetch needs, and put inputs before their consumers. Every pass ends with this."""
        self.nodes = {node.name: node for node in self.needed_by([self._caller.name])}
        self.values = {name: value for name, value in self.values.items() if name in self.nodes}


def is_plain_float(node: Any) -> bool:
    return "T" in node.attr and node.attr["T"].type == DType.float32 and not control_inputs(node)


def is_channels_last(node: Any) -> bool:
    return "data_format" not in node.attr or bool(node.attr["data_format"].s.endswith(b"C"))
