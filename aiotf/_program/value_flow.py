"""Follows the values of a run's feeds through its graph, to find the ops that batching has to doubt.

A shape holds none of their values, so `Reshape(x, Shape(x))` raises no doubt, while `x[:, :max(lengths)]` does.
"""

import operator
import re
from collections.abc import Sequence
from typing import Any

from aiotf._program import kinds
from aiotf._program.calls import function_attrs
from aiotf._program.flow import Flow
from aiotf._program.program import Program, describe
from aiotf._program.references import Reference
from aiotf._values.dtypes import DType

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
_HALF_PRECISION = (DType.float16, DType.bfloat16)


class ValueFlow(Flow[bool]):
    """Whether each tensor holds values of the feeds."""

    def __init__(self, program: Program, feeds: Sequence[str]) -> None:
        super().__init__(program, False)
        self.shaper = ""  # an op whose output has a shape that the feeds' values decide
        self.uses_half_precision = self._has_open_ended_loop = False
        self._grower = ""
        self.run(program.nodes, {Reference.parse(feed): True for feed in feeds})
        self.shaper = self.shaper or (self._grower if self._has_open_ended_loop else "")

    def apply(self, node: Any, inputs: list[bool]) -> Sequence[bool]:
        op = node.op
        if op in kinds.BRANCHES:
            results = [self.call(function.name, inputs[1:]) for function in function_attrs(node)]
            return [any(found) or inputs[0] for found in zip(*results, strict=True)]
        if op in kinds.WHILES:
            body = node.attr["body"].func.name
            while (after := list(map(operator.or_, inputs, self.call(body, inputs)))) != inputs:
                inputs = after
            is_open_ended = any(self.call(node.attr["cond"].func.name, inputs))
            self._has_open_ended_loop |= is_open_ended
            return [found or is_open_ended for found in inputs]
        self.uses_half_precision |= op == "Cast" and node.attr["DstT"].type in _HALF_PRECISION
        self._has_open_ended_loop |= op == "LoopCond" and inputs[0]
        if op in _GROWING or any(kinds.is_set(node, key) for key in ("resize_if_index_out_of_bounds", "dynamic_size")):
            self._grower = describe(node)
        if not self.shaper and any(_deciding_the_shape(node, inputs)):
            self.shaper = describe(node)
        if op == "IdentityN":
            return inputs
        return [inputs[0] if op in ("Switch", "RefSwitch") else any(inputs) and not _SHAPE_READERS.fullmatch(op)]


def _deciding_the_shape(node: Any, inputs: list[bool]) -> Sequence[bool]:
    """Those inputs whose values decide the shape of an output."""
    op = node.op
    if op in kinds.EXAMPLE_PARSERS:
        attrs = node.attr
        has_lists = attrs["sparse_types"].list.type or attrs["ragged_value_types"].list.type
        is_open = any(dim.size < 0 for shape in attrs["dense_shapes"].list.shape for dim in shape.dim)
        return inputs if has_lists or is_open else ()
    return inputs if _SHAPED_BY_ANY_INPUT.fullmatch(op) else [inputs[index] for index in _SHAPE_INPUTS.get(op, ())]
