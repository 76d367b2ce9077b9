"""One signature's nodes while the optimizing passes work on them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aiotf._ops.attrs import encode_attr, kind_of
from aiotf._ops.registry import registered_ops
from aiotf._optimize.nodes import Node, Value, tensor_types
from aiotf._optimize.shapes import Shapes, merged
from aiotf._program.kinds import ENTERS, EXITS
from aiotf._program.program import FreshNames
from aiotf._util.toposort import needs_first
from aiotf._values import protos
from aiotf._values.dtypes import Array, DType, Shape


class Draft:
    """A copy of what some fetches need. The model's own nodes stay as they are.

    A pass builds new values with `add` or `like`, and then calls `replace`. The constants that passes make are arrays
    and not messages, since every copy of a large message would hold the GIL.
    """

    def __init__(self, functions: Mapping[str, Any], taken_names: Iterable[str] = ()) -> None:
        self.only_cpus = True  # whether the session has no other device
        self.functions = dict(functions)  # FunctionDefs by name. A pass may add its own.
        self.feeds: list[Value] = []
        self.edits = 0
        self._fresh_name = FreshNames(taken_names)
        self._shapes = Shapes()
        self.evaluate = self._shapes.evaluate
        self._perhaps_unused: list[Node] = []
        self._nodes: dict[Node, None] = {}
        # A node that stands for the caller makes a fetch count as a use.
        self.caller = self.new_node("caller", "NoOp", {})
        # New nodes take its name and its device, so that a profile still shows the user's layer.
        self.focus = self.caller

    @property
    def fetches(self) -> list[Value]:
        return self.caller.inputs

    def nodes(self, also: Iterable[Node] = ()) -> list[Node]:
        """The caller and all that it needs. Inputs come first, except on the way back into a TF1 loop."""
        return needs_first([self.caller, *also], Node.needs)

    def own_nodes(self) -> list[Node]:
        """Those that must be added to the model's graph."""
        return [node for node in self.nodes()[:-1] if not node.is_shared]

    def in_tf1_loops(self) -> set[Node]:
        """The nodes between an Enter and its Exit. No node outside such a loop may feed them, or wait for them."""
        depths = {node: 0 for node in self._nodes if node.op in ENTERS}  # how many loops are around its inputs
        pending, deepest = list(depths), len(depths)  # The bound ends the search in a graph whose loop has no Exit.
        while pending:
            node = pending.pop()
            if depth := depths[node] + (node.op in ENTERS) - (node.op in EXITS):
                for user in *node.waiters, *(user for value in node.outputs for user in value.users):
                    if depths.get(user, 0) < depth <= deepest:
                        depths[user] = depth
                        pending.append(user)
        return {node for node, depth in depths.items() if depth}

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def add(self, op: str, *operands: Any, **attrs: Any) -> Value:
        """The first output of `add_node`."""
        return self.add_node(op, *operands, **attrs).output

    def add_node(self, op: str, *operands: Any, waits: Iterable[Node] = (), **attrs: Any) -> Node:
        """An operand that is not a Value becomes a constant, and an attribute may be a Python value or an AttrValue.

        The types of the inputs, and the length of an op's first list of inputs, are inferred.
        """
        inputs = [operand if isinstance(operand, Value) else self.constant(operand) for operand in operands]
        definition = self.definition(op)
        kinds = {attr.name: attr.type for attr in definition.attr}
        for key, value in (attrs := {**_inferred_attrs(definition, inputs), **attrs}).items():
            if kinds.get(key) == "tensor" and not isinstance(value, protos.AttrValue):
                attrs[key] = protos.AttrValue.FromString(encode_attr("tensor", value, key).SerializeToString())
            elif not isinstance(value, protos.AttrValue):
                attrs[key] = encode_attr(kinds.get(key) or kind_of(key, value, key), value, f"{key!r} of {op}")
        node = self.new_node(self._fresh_name(f"{self.focus.layer}/{op}"), op, attrs)
        node.layer, node.device = self.focus.layer, self.focus.device
        self.connect(node, inputs, waits)
        return node

    def like(self, node: Node, *operands: Any, **changed_attrs: Any) -> Value:
        """The output of a copy of `node` with other operands."""
        focus, self.focus = self.focus, node
        copy = self.add(node.op, *operands, **{"waits": node.waits, **node.attrs, **changed_attrs})
        self.focus = focus
        return copy

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        """Python's numbers become int32 or float32. A bfloat16 constant is given as the bits of uint16."""
        array: Array = np.asarray(value)
        if not isinstance(value, (np.ndarray, np.generic)) and array.dtype.kind != "b":
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int32)
        constant = self.add("Const", dtype=dtype or DType[array.dtype.name])
        constant.array = array
        return constant

    def check_in_run(self, condition: Value, failure: str) -> Node:
        """Unless every element of `condition` is true in a run, that run fails and the plain signature answers.

        The check runs beside the other nodes. One that must not start before it has to wait for the node returned.
        """
        if condition.rank != 0:
            condition = self.add("All", self.add("Reshape", condition, [-1]) if condition.rank != 1 else condition, 0)
        message = self.add("Const", dtype=DType.string, value=f"At {self.focus.layer}, {failure}.")
        check = self.add_node("Assert", condition, message)
        self.connect(self.caller, self.fetches, [*self.caller.waits, check])
        return check

    def replace(self, old: Value, new: Value, users: Iterable[Node] | None = None) -> None:
        """Give `new`, which is the same tensor as `old`, to all of its users or to those named."""
        self._shapes.note_equal(old, new)
        new.claim = merged(new.claim, old.claim)
        for user in dict.fromkeys(old.users if users is None else users):
            self.connect(user, [new if value is old else value for value in user.inputs], user.waits)

    def connect(self, node: Node, inputs: Iterable[Value], waits: Iterable[Node]) -> None:
        """Set all that a node takes and waits for. It must go on computing the same tensors."""
        inputs, waits = list(inputs), list(dict.fromkeys(waits))
        self.edits += node is self.caller or node.is_used  # building what nothing uses yet changes nothing
        self._perhaps_unused += node.needs()
        for value in node.inputs:
            value.users.remove(node)
        for earlier in node.waits:
            earlier.waiters.remove(node)
        node.inputs, node.waits = inputs, waits
        for value in inputs:
            value.users.append(node)
        for earlier in waits:
            earlier.waiters.append(node)

    def sweep(self) -> None:
        """Drop the nodes that edits have left unused, and with them their arrays. The runner of passes calls it."""
        while self._perhaps_unused:
            node = self._perhaps_unused.pop()
            if node in self._nodes and not node.is_used and node is not self.caller:
                self.connect(node, (), ())
                del self._nodes[node]
                for value in node.outputs:
                    value.array = None

    def clear(self) -> None:
        """Let go of everything now. Nodes refer to each other, so they would wait for the garbage collector."""
        for node in self._nodes:
            for value in node.outputs:
                value.array = None
            vars(node).clear()
        self._nodes.clear()
        self.functions.clear()
        self._shapes.clear()

    def new_node(self, name: str, op: str, attrs: Mapping[str, Any]) -> Node:
        """A node with no inputs yet, and exactly that name."""
        definition = self.definition(op)
        defaults = {attr.name: attr.default_value for attr in definition.attr if attr.HasField("default_value")}
        node = Node(name, op, {**defaults, **attrs}, self._shapes.prove)
        dtypes = [dtype for _, types in tensor_types(definition.output_arg, node.attrs) for dtype in types]
        node.outputs = [Value(node, port, dtype) for port, dtype in enumerate(dtypes)]
        self._nodes[node] = None
        self._perhaps_unused.append(node)
        return node

    def fresh_name(self, wanted: str) -> str:
        return self._fresh_name(wanted)

    def add_feed(self, value: Value, shape: Shape) -> None:
        """The plan of an optimized signature leaves a feed of any other shape to the plain one."""
        self.feeds.append(value)
        self._shapes.declare(value, shape)

    def definition(self, op: str) -> Any:
        """The OpDef of an op, or of a function that is called by its name."""
        return self.functions[op].signature if op in self.functions else registered_ops()[op]

    def check(self) -> None:
        """Raise AssertionError if the nodes do not form a sound graph."""
        nodes = self.nodes()
        places = {node: place for place, node in enumerate(nodes)}
        has_loop = any(node.op.endswith("NextIteration") for node in nodes)
        assert len({node.name for node in nodes}) == len(nodes), "Two nodes have one name."
        uses = Counter((value, node) for node in self._nodes for value in node.inputs)
        users = Counter((value, user) for node in self._nodes for value in node.outputs for user in value.users)
        assert uses == users, "A value's users are not the nodes that take it."
        for node in nodes:
            assert node in self._nodes, f"{node} is used after it was dropped."
            assert has_loop or all(places[earlier] < places[node] for earlier in node.needs()), f"{node} needs itself."
            if not node.is_shared and node is not self.caller:
                arguments = tensor_types(self.definition(node.op).input_arg, node.attrs)
                expected = [dtype for _, types in arguments for dtype in types]
                assert [value.dtype for value in node.inputs] == expected, f"{node} has inputs of the wrong types."


def _inferred_attrs(definition: Any, inputs: Sequence[Value]) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    dtypes = [value.dtype for value in inputs]
    singles = [argument for argument in definition.input_arg if not (argument.number_attr or argument.type_list_attr)]
    list_lengths = [len(inputs) - len(singles)]
    for argument in definition.input_arg:
        count = 1 if argument in singles else list_lengths.pop() if list_lengths else 0
        own, dtypes = dtypes[:count], dtypes[count:]
        if argument.number_attr:
            attrs[argument.number_attr] = count
        if argument.type_list_attr:
            attrs[argument.type_list_attr] = protos.AttrValue(list={"type": own})
        elif argument.type_attr and own:
            attrs.setdefault(argument.type_attr, protos.AttrValue(type=own[0]))
    return attrs
