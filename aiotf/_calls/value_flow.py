"""Follows the values of a run's feeds through its graph, to find the ops that batching has to doubt.

Each tensor gets the set of sources that its values come from, as the bits of an int: one for the feeds, and one for
each variable. A shape is no source, so `Reshape(x, Shape(x))` raises no doubt, while `x[:, :max(lengths)]` does.
"""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiotf._graph.analysis import ancestors
from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation, Output
from aiotf._ops.function import names_called
from aiotf._program.references import Reference, data_inputs, node_of
from aiotf._program.traits import Traits, is_set
from aiotf._util.toposort import needs_first
from aiotf._values import protos
from aiotf._values.dtypes import DType

_FEEDS = 1
_MOST_ARGUMENTS = 256

_SHAPE_READERS = re.compile(
    r"Shape|ShapeN|Size|Rank|ZerosLike|OnesLike|VariableShape|TensorList(Length|ElementShape)|TensorArraySizeV\d"
)
# The values of any input may decide the shape of an output.
_SHAPED_BY_ANY_INPUT = re.compile(
    r"Where|Unique.*|ListDiff|DynamicPartition|(Sparse)?Segment(Sum|Mean|SqrtN|Max|Min|Prod)|.*Bincount"
    r"|NonMaxSuppression(V[23])?|CTC.*Decoder|StringSplit.*|StringNGrams|UnicodeDecode.*|DecodeRaw|Ragged.*"
    r"|.*Tokenize.*|.*Split.*WithOffsets|SentenceFragments.*|Dense.*SetOperation|DeserializeManySparse"
    r"|DeserializeSparse|Parse(Single)?SequenceExample.*|.*CountSparseOutput|Range|LinSpace"
)
_PARSERS = frozenset({"ParseExample", "ParseExampleV2", "ParseSingleExample"})
# Op -> the inputs that give the shape of its output.
_SHAPE_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Fill", "Empty", "RandomUniform", "RandomStandardNormal", "TruncatedNormal"), (0,)),
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile", "OneHot", "TopKV2", "SparseToDense", "SplitV"), (1,)),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad", "TensorListReserve", "DecodePaddedRaw"), (1,)),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"), (1,)),
    **dict.fromkeys(("Slice", "ScatterNd", "UnsortedSegmentSum", "UnsortedSegmentMax", "UnsortedSegmentMin"), (2,)),
    "StridedSlice": (1, 2, 3),
    "TensorArrayV3": (0,),
}
# In a loop that runs for as long as the values say, these give a result of that length.
_GROWING = frozenset({"TensorListPushBack", "TensorListResize"})
_RANDOM = re.compile(r".*(Random|TruncatedNormal|Multinomial|CandidateSampler|StatefulUniform|StandardNormal).*")
_GENERATOR_OPS = re.compile(r"Rng.*Skip|Stateful.*")
_VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_HALF_PRECISION = (DType.float16, DType.bfloat16)


@dataclass
class Findings:
    writer: str = ""  # an op that writes state, other than the seed of random ops
    shaper: str = ""  # an op whose output has a shape that the feeds' values decide
    is_random: bool = False
    uses_half_precision: bool = False


def follow_values(
    graph: Graph, feeds: Sequence[Output], fetches: Sequence[Output], targets: Sequence[Operation]
) -> Findings:
    operations = ancestors([*(fetch.op for fetch in fetches), *targets], set(feeds))
    # A constant has no source, and may be too large to copy out.
    nodes = [protos.NodeDef.FromString(op.to_node_def()) for op in operations if op.type != "Const"]
    flow = _Flow(graph._store.definitions())
    flow.run(nodes, {Reference.parse(feed.name): _FEEDS for feed in feeds})
    return flow.findings()


class _Flow:
    def __init__(self, definitions: Mapping[str, bytes]) -> None:
        self._definitions = definitions
        self._found = Findings()
        self._calls: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self._variable_bits: dict[str, int] = {}
        self._writes: dict[tuple[str, int], None] = {}  # each op, with the sources of its inputs
        self._seeds = 0
        self._has_open_ended_loop = False
        self._grower = ""

    def findings(self) -> Findings:
        found = self._found
        # Keras 3 keeps the seed of a random layer in a variable, and moves it on at each draw.
        seeds = self._seeds & ~_FEEDS
        found.writer = next((op for op, sources in self._writes if not sources or sources & ~seeds), "")
        found.shaper = found.shaper or (self._grower if self._has_open_ended_loop else "")
        return found

    def run(self, nodes: Sequence[Any], given: Mapping[Reference, int]) -> "_Sources":
        """`nodes` come after those that they need, except around a TF1 loop, which takes several passes."""
        sources = _Sources(given)
        has_cycles = any(node.op == "NextIteration" for node in nodes)
        while True:
            before = dict(sources.of_nodes)
            for node in nodes:
                sources.of_nodes[node.name] = self._outputs(node, list(map(sources.of, data_inputs(node))))
            if not has_cycles or sources.of_nodes == before:
                return sources

    def _call(self, name: str, arguments: Sequence[int]) -> list[int]:
        key = name, tuple(arguments)
        if key not in self._calls:
            function = protos.FunctionDef.FromString(self._definitions[name])
            signature = function.signature
            self._calls[key] = [_union(arguments)] * len(signature.output_arg)  # the answer to a recursive call
            nodes = {node.name: node for node in function.node_def if node.op != "Const"}
            order = needs_first(nodes, lambda name: [n for n in map(node_of, nodes[name].input) if n in nodes])
            given = {Reference(arg.name): found for arg, found in zip(signature.input_arg, arguments, strict=False)}
            sources = self.run([nodes[name] for name in order], given)
            self._calls[key] = [sources.of(function.ret[arg.name]) for arg in signature.output_arg]
        return self._calls[key]

    def _outputs(self, node: Any, inputs: list[int]) -> int | list[int]:
        """The sources of each output, or one set for them all."""
        op = node.op
        if op in _VARIABLES:
            return self._variable_bits.setdefault(node.name, 2 << len(self._variable_bits))
        if op in _CALLS:
            return self._call(node.attr["f"].func.name, inputs)
        if op in self._definitions:
            return self._call(op, inputs)
        called = [name for name in names_called(node) if name in self._definitions]
        if op in _BRANCHES:
            results = [self._call(name, inputs[1:]) for name in called]
            return [_union(found) | inputs[0] for found in zip(*results, strict=True)]
        if op in ("While", "StatelessWhile"):
            return self._loop(node.attr["cond"].func.name, node.attr["body"].func.name, inputs)
        for name in called:  # as by a dataset, with arguments that only the op knows
            self._call(name, [_union(inputs)] * _MOST_ARGUMENTS)
        self._look_at(node, inputs)
        if op == "IdentityN":
            return inputs
        if op in ("Switch", "RefSwitch"):
            return inputs[0]
        return 0 if _SHAPE_READERS.fullmatch(op) else _union(inputs)

    def _loop(self, cond: str, body: str, state: list[int]) -> list[int]:
        while (after := list(map(operator.or_, state, self._call(body, state)))) != state:
            state = after
        decided_by = _union(self._call(cond, state))
        self._has_open_ended_loop |= bool(decided_by & _FEEDS)
        return [found | decided_by for found in state]

    def _look_at(self, node: Any, inputs: list[int]) -> None:
        op, found = node.op, self._found
        label = f"The op {op} {node.name!r}"
        if _writes_state(op) and not _GENERATOR_OPS.fullmatch(op):
            self._writes[label, _union(inputs)] = None
        if _RANDOM.fullmatch(op):
            found.is_random = True
            if op.startswith("Stateless"):
                self._seeds |= _union(inputs[:1] if "GetKeyCounter" in op else inputs[1:2])
        if op == "Cast" and node.attr["DstT"].type in _HALF_PRECISION:
            found.uses_half_precision = True
        if op == "LoopCond" and inputs[0] & _FEEDS:
            self._has_open_ended_loop = True
        if op in _GROWING or is_set(node, "resize_if_index_out_of_bounds") or is_set(node, "dynamic_size"):
            self._grower = label
        if not found.shaper and _union(_deciding_the_shape(node, inputs)) & _FEEDS:
            found.shaper = label


class _Sources:
    """Of the tensors in one graph or function."""

    def __init__(self, given: Mapping[Reference, int]) -> None:
        self._given = given
        self.of_nodes: dict[str, int | list[int]] = {}

    def of(self, text: str) -> int:
        reference = Reference.parse(text)
        found = self._given.get(reference, self.of_nodes.get(reference.node, 0))
        return found if isinstance(found, int) else found[reference.port]


def _deciding_the_shape(node: Any, inputs: list[int]) -> Sequence[int]:
    """The sources of those inputs whose values decide the shape of an output."""
    op = node.op
    if op in _PARSERS:
        attrs = node.attr
        has_lists = attrs["sparse_types"].list.type or attrs["ragged_value_types"].list.type
        is_open = any(dim.size < 0 for shape in attrs["dense_shapes"].list.shape for dim in shape.dim)
        return inputs if has_lists or is_open else ()
    return inputs if _SHAPED_BY_ANY_INPUT.fullmatch(op) else [inputs[index] for index in _SHAPE_INPUTS.get(op, ())]


@functools.cache
def _writes_state(op: str) -> bool:
    return Traits({op}).writes_state


def _union(sources: Sequence[int]) -> int:
    return functools.reduce(operator.or_, sources, 0)
