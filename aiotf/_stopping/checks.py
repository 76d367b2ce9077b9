"""Puts checks of a flag before the heavy ops and into the loops of a graph and its functions.

A check is an op that takes a tensor and the flag. While the flag is GO, it passes the tensor on without copying it.
With STOP, which is out of range, it fails, and nothing that follows runs. There are two kinds:

    MatrixBandPart(x, flag, flag)       keeps the whole band. It needs two dimensions.
    Squeeze(ExpandDims(x, flag), -1)    takes any tensor, but hides its static shape.

Other forms do not survive TensorFlow's optimizer, or change what it does. It removes an identity and any op whose
result is unused. It inlines no function that has gained a stateful op. And it fuses no op that has a control input
or an input of unknown shape, so the second kind is only for a loop's condition and for strings.

A function gets the flag as one more argument.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from aiotf._program import kinds
from aiotf._program.calls import function_attrs, functions_called_by, redirect
from aiotf._program.program import Program, copy_of, new_node
from aiotf._program.references import Reference, data_inputs, node_of
from aiotf._stopping import sites
from aiotf._stopping.copies import CannotCopy, can_copy
from aiotf._stopping.flag import FLAG_TYPE
from aiotf._stopping.names import FLAG, STOP_PREFIX, check_name, copy_name, digest
from aiotf._util.toposort import needs_first
from aiotf._values.dtypes import DType

# A tensor is checked only if two heavy ops come before it. So a small model has no check, and nor have weights.
_DEEP = 2
_FLAG_ARGUMENT, _FLAG_RESULT = "aiotf_stop_flag", "aiotf_stop_flag_out"

# What a function is to its caller. A loop's two have the names of their attributes.
_Use: TypeAlias = Literal["call", "cond", "body"]


class _Tensor(NamedTuple):
    depth: int  # the most heavy ops on one path to it, up to _DEEP
    is_leading: bool = False  # its maker is merged into a heavy op that takes it, so no check may come between


class _Frame(NamedTuple):
    """A TF1 while loop."""

    name: str
    parallel_iterations: int


@dataclass(frozen=True)
class _Callee:
    """A function, as called with certain arguments."""

    results: Sequence[_Tensor] = ()
    has_checks: bool = False
    misses_loops: bool = True
    # The function with its checks and the flag's argument. None if it must run as it is.
    copy: Any = None


def with_checks(program: Program, roots: Sequence[str]) -> tuple[Program, bool]:
    """The program with its checks, and whether some loop has none, as in a dataset's function.

    `program` is left as it is. The result has the node FLAG if it has any check.
    """
    library = _Library(program)
    graph = _CheckedNodes(library, program.nodes, FLAG, in_function=False)
    graph.add_checks(roots)
    if not graph.changed:
        return program, graph.misses_loops
    # A node inside a TF1 loop can be fetched only if feeds cut it off from the loop, and so from the flag.
    if any(graph.frames[root] for root in roots):
        raise CannotCopy("it fetches from inside a loop")
    flag = {FLAG: new_node(FLAG, "Placeholder", dtype={"type": FLAG_TYPE}, shape={"shape": {}})}
    nodes = program.nodes | graph.changed | graph.added | flag
    return Program(nodes, program.functions | library.copies()), graph.misses_loops


class _Library:
    """A program's functions. Each gets its checks once for each way in which it is called."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._callees: dict[tuple[str, _Use, tuple[_Tensor, ...]], _Callee] = {}

    def copies(self) -> dict[str, Any]:
        return {callee.copy.signature.name: callee.copy for callee in self._callees.values() if callee.copy is not None}

    def callee(self, name: str, use: _Use, arguments: Iterable[_Tensor]) -> _Callee:
        key = (name, use, tuple(arguments))
        if key not in self._callees:
            self._callees[key] = _Callee()  # what a recursive call finds
            self._callees[key] = self._add_checks(self.program.functions[name], use, key[2])
        return self._callees[key]

    def has_loops(self, node: Any) -> bool:
        called = Program({node.name: node}, functions_called_by([node], self.program.functions))
        return any(inner.op in kinds.LOOPS for inner in called.all_nodes())

    def _add_checks(self, function: Any, use: _Use, arguments: tuple[_Tensor, ...]) -> _Callee:
        signature = function.signature
        results = [function.ret[arg.name] for arg in signature.output_arg]
        body = _CheckedNodes(self, {node.name: node for node in function.node_def}, _FLAG_ARGUMENT, in_function=True)
        for position, (arg, tensor) in enumerate(zip(signature.input_arg, arguments, strict=True)):
            # A loop's variable may come from an earlier iteration, unless the body returns it as it is.
            varies = use == "body" and body.origin(results[position]).node != arg.name
            body.tensors[arg.name] = _Tensor(_DEEP) if varies else tensor
        body.add_checks(map(node_of, [*results, *function.control_ret.values()]))
        copy = None
        if can_copy(function):
            copy = _copy_with_flag(function, copy_name(signature.name, digest((use, arguments))), body, use)
        return _Callee([body.tensor(result) for result in results], bool(body.changed), body.misses_loops, copy)


class _CheckedNodes:
    """The nodes of a graph or of one function. They are not written to: `changed` and `added` hold the result."""

    def __init__(self, library: _Library, nodes: Mapping[str, Any], flag: str, in_function: bool) -> None:
        self.changed: dict[str, Any] = {}
        self.added: dict[str, Any] = {}
        self.order: list[str] = []
        self.misses_loops = False
        # What is known of each argument, and of each node's outputs.
        self.tensors: dict[str, _Tensor] = {}
        # The TF1 loops that a node's outputs are in, the outermost first.
        self.frames: dict[str, tuple[_Frame, ...]] = {}
        self._call_results: dict[Reference, _Tensor] = {}
        self._library = library
        self._nodes = nodes
        self._flag = flag
        self._output = "output" if in_function else ""

    def add_checks(self, roots: Iterable[str]) -> None:
        """What becomes of a node depends only on the nodes before it, whatever the roots are."""
        nodes = self._nodes

        def sources(name: str) -> list[str]:
            return [source for source in map(node_of, nodes[name].input) if source in nodes]

        def earlier(name: str) -> list[str]:
            return [source for source in sources(name) if nodes[source].op not in kinds.BACK_EDGES]

        self.order = needs_first(needs_first([name for name in roots if name in nodes], sources), earlier)
        for name in self.order:
            self.frames[name] = max((self.frames[source] for source in earlier(name)), key=len, default=())
            self.tensors[name] = self._visit(nodes[name])

    def origin(self, text: str, through: frozenset[str] = kinds.IDENTITIES) -> Reference:
        source = Reference.parse(text)
        while (node := self._nodes.get(source.node)) is not None and node.op in through:
            source = Reference.parse(node.input[0])
        return source

    def tensor(self, text: str) -> _Tensor:
        source = self.origin(text)
        # Only the way back into a TF1 loop can be unknown yet.
        return self._call_results.get(source) or self.tensors.get(source.node, _Tensor(_DEEP))

    def checked_anyhow(self, text: str, dtype: int, consumer: str) -> str:
        """The same tensor, behind the check that takes any rank: `ExpandDims` and `Squeeze`."""
        inputs = [text, self._flag_for(consumer)]
        wider = self._add(consumer, 0, "ExpandDims", inputs, T={"type": dtype}, Tdim={"type": FLAG_TYPE})
        return self._add(consumer, 1, "Squeeze", [wider], T={"type": dtype}, squeeze_dims={"list": {"i": [-1]}})

    def _visit(self, node: Any) -> _Tensor:
        name, op = node.name, node.op
        inputs = [self.tensor(text) for text in data_inputs(node)]
        depth = max((tensor.depth for tensor in inputs), default=0)
        if op in sites.LEADING or sites.is_heavy(op):
            self._check_inputs(node, inputs)
            return _Tensor(depth, True) if op in sites.LEADING else _Tensor(min(depth + 1, _DEEP))
        if op in kinds.CALLS or op in kinds.BRANCHES or op in self._library.program.functions:
            return self._visit_call(node, inputs)
        if op in kinds.WHILES:
            self._visit_while(node, inputs)
            return _Tensor(_DEEP)
        if op in kinds.BACK_EDGES:
            return _Tensor(_DEEP)
        if op == "ReadVariableOp":  # it may wait for a write, which shows only among its control inputs
            return _Tensor(max(self.tensor(text).depth for text in node.input))
        if op in kinds.ENTERS:
            iterations = node.attr["parallel_iterations"].i if "parallel_iterations" in node.attr else 10
            # TensorFlow knows a loop by this name, and may find the original loop beside its copy.
            frame = _Frame(copy_name(node.attr["frame_name"].s.decode()), iterations)
            self._edit(node).attr["frame_name"].s = frame.name.encode()
            self.frames[name] += (frame,)
        elif op in kinds.EXITS:
            self.frames[name] = self.frames[name][:-1]
        elif op == "LoopCond":
            self._edit(node).input[0] = self.checked_anyhow(node.input[0], DType.bool, name)
        else:
            self.misses_loops |= self._library.has_loops(node)
        return _Tensor(depth)

    def _check_inputs(self, node: Any, inputs: Sequence[_Tensor]) -> None:
        def maker(text: str, through: frozenset[str]) -> Any:
            return self._nodes.get(self.origin(text, through).node)

        for position, dtype in sites.checkable_inputs(node, maker):
            if inputs[position].depth == _DEEP and not inputs[position].is_leading:
                self._check(node, position, dtype)

    def _check(self, node: Any, position: int, dtype: int) -> None:
        text, flag = node.input[position], self._flag_for(node.name)
        if dtype == DType.string:
            checked = self.checked_anyhow(text, dtype, node.name)
        else:
            types = {"T": {"type": dtype}, "Tindex": {"type": FLAG_TYPE}}
            checked = self._add(node.name, position, "MatrixBandPart", [text, flag, flag], **types)
        self._edit(node).input[position] = checked

    def _visit_call(self, node: Any, inputs: Sequence[_Tensor]) -> _Tensor:
        functions = self._library.program.functions
        direct = node.op in functions
        # The first input of a branching op picks the branch, which can start only then.
        if node.op in kinds.BRANCHES:
            inputs = [_Tensor(tensor.depth) for tensor in inputs[1:]]
        names = [node.op] if direct else [function.name for function in function_attrs(node)]
        callees = {name: self._library.callee(name, "call", inputs) for name in names}
        if any(callee.has_checks for callee in callees.values()) and _can_redirect(node, callees.values()):
            call = self._pass_flag(node, callees.values(), None if direct else "Tin")
            redirect(call, {name: callee.copy.signature.name for name, callee in callees.items()})
        else:
            self.misses_loops |= self._library.has_loops(node)
        if node.op in kinds.CALLS:
            for port, result in enumerate(callees[names[0]].results):
                self._call_results[Reference(node.name, port, self._output)] = result
        return _Tensor(max((result.depth for callee in callees.values() for result in callee.results), default=0))

    def _visit_while(self, node: Any, inputs: Sequence[_Tensor]) -> None:
        arguments = [_Tensor(tensor.depth) for tensor in inputs]
        uses: tuple[_Use, ...] = ("cond", "body")
        callees = {use: self._library.callee(node.attr[use].func.name, use, arguments) for use in uses}
        if not _can_redirect(node, callees.values()):
            self.misses_loops = True
            return
        loop = self._pass_flag(node, callees.values(), "T")
        for use, callee in callees.items():
            loop.attr[use].func.name = callee.copy.signature.name
        # These list the outputs, of which there is now one more.
        _append_scalar_shape(loop, "output_shapes", len(inputs))
        _append_scalar_shape(loop, "_output_shapes", len(inputs))
        loop.ClearField("experimental_type")

    def _pass_flag(self, node: Any, callees: Iterable[_Callee], types: str | None) -> Any:
        self.misses_loops |= any(callee.misses_loops for callee in callees)
        edited = self._edit(node)
        edited.input.insert(len(data_inputs(node)), self._flag_for(node.name))
        if types is not None:
            edited.attr[types].list.type.append(FLAG_TYPE)
        return edited

    def _flag_for(self, consumer: str) -> str:
        """The flag, taken into each TF1 loop that the consumer is in."""
        flag = self._flag
        for frame in self.frames.get(consumer, ()):
            name = f"{STOP_PREFIX}enter/{digest(frame.name)}"  # a frame's name may hold any character
            self.added[name] = new_node(
                name,
                "Enter",
                [flag],
                T={"type": FLAG_TYPE},
                frame_name={"s": frame.name.encode()},
                is_constant={"b": True},
                parallel_iterations={"i": frame.parallel_iterations},
            )
            flag = str(Reference(name, 0, self._output))
        return flag

    def _edit(self, node: Any) -> Any:
        if node.name not in self.changed:
            self.changed[node.name] = copy_of(node)
        return self.changed[node.name]

    def _add(self, consumer: str, number: int, op: str, inputs: Sequence[str], **attrs: dict[str, Any]) -> str:
        name = check_name(consumer, number)
        device = self._nodes[consumer].device if consumer in self._nodes else ""
        self.added[name] = new_node(name, op, inputs, device, **attrs)
        return str(Reference(name, 0, self._output and ("band" if op == "MatrixBandPart" else "output")))


def _can_redirect(call: Any, callees: Iterable[_Callee]) -> bool:
    """XLA would read the flag only once, so what it compiles gets no checks."""
    return not kinds.is_compiled(call) and all(callee.copy is not None for callee in callees)


def _copy_with_flag(function: Any, name: str, body: _CheckedNodes, use: _Use) -> Any:
    copy = copy_of(function)
    signature = copy.signature
    signature.name = name
    signature.input_arg.add(name=_FLAG_ARGUMENT, type=FLAG_TYPE)
    _append_scalar_shape(copy, "_input_shapes", len(function.signature.input_arg))
    if "api_implements" in copy.attr:
        # Functions that share this attribute, as those of Keras 2's LSTM do, must take the same arguments.
        del copy.attr["api_implements"]
        copy.attr["_noinline"].b = True  # which it also implied
    if use == "body":
        signature.output_arg.add(name=_FLAG_RESULT, type=FLAG_TYPE)
        copy.ret[_FLAG_RESULT] = _FLAG_ARGUMENT
    elif use == "cond":
        result = signature.output_arg[0]
        copy.ret[result.name] = body.checked_anyhow(copy.ret[result.name], result.type, _FLAG_RESULT)
    for node in copy.node_def:
        if node.name in body.changed:
            node.CopyFrom(body.changed[node.name])
    copy.node_def.extend(body.added.values())
    return copy


def _append_scalar_shape(message: Any, key: str, position: int) -> None:
    if key in message.attr and len(message.attr[key].list.shape) == position:
        message.attr[key].list.shape.add()
