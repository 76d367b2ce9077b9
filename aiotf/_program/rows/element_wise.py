"""The rules for ops that work element by element, and broadcast their inputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from aiotf._program.rows.facts import CLEAN, Fact, Note, Padded, Rows, Size, Sizes, Taints, lie_alike
from aiotf._program.rows.op import Op, rule, sizes_of
from aiotf._program.rows.sizes import INTEGERS, calculate, evaluate_other_sizes, shape_taints
from aiotf._values.dtypes import DType


@rule("Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics DeepCopy GuaranteeConst")
@rule("ReadVariableOp RefIdentity Exit RefExit NextIteration RefNextIteration Print")
def _identity(op: Op) -> Fact:
    for index in range(len(op.inputs)):
        op.take(index, CLEAN)
    return op.inputs[0]


@rule("PlaceholderWithDefault")
def _default(op: Op) -> Fact:
    return op.take(0)


@rule("VarHandleOp VariableV2 Variable")
def _variable(op: Op) -> Fact:
    return Fact(sizes_of(op.node.attr["shape"].shape))


@rule("ZerosLike OnesLike")
def _filled_alike(op: Op) -> Fact:
    shape = op.take(0, shape_taints(op.inputs[0])).shape
    return Fact(shape, fill=float(op.type == "OnesLike"), note=Note.UNIFORM)


def broadcast(op: Op, shapes: Sequence[Sizes]) -> Sizes:
    return tuple(aligned(op, sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]


def aligned(op: Op, sizes: Sequence[Size]) -> Size:
    """The size of an axis on which these meet."""
    longer = [size for size in sizes if size != 1]
    rows = [size for size in longer if isinstance(size, Rows)]
    if rows:
        if any(isinstance(size, int) for size in longer) or (len(set(rows)) > 1 and any(size.pooled for size in rows)):
            op.mix()  # each row meets whichever element lies in its place
        elif not all(lie_alike(rows[0], size) for size in longer if not isinstance(size, Padded)):
            op.doubt()
    padded = [size for size in longer if isinstance(size, Padded)]
    if padded and len(set(longer)) > 1:
        op.combine(padded)
    if rows:
        return next((size for size in rows if size.each), rows[0])
    return next((size for size in (*padded, *longer) if size is not None), None if longer else 1)


@rule("""
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e
    Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh
    DecodeBase64 Digamma Div DivNoNan Elu EncodeBase64 Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor
    FloorDiv FloorMod FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Greater GreaterEqual Igamma Igammac Imag
    Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual Polygamma PopulationCount Pow Real RealDiv Reciprocal
    RegexFullMatch RegexReplace Relu Relu6 RightShift Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin StringLength
    StringLower StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Sub Substr Tan Tanh TruncateDiv TruncateMod UnicodeScript UnicodeTranscode Xdivy Xlog1py Xlogy Zeta
    BiasAdd BiasAddV1
""")
def _element_wise(op: Op) -> Fact:
    if (special := _of_bookkeeping(op) or evaluate_other_sizes(op)) is not None:
        return special
    if op.type.startswith("Select") and op.inputs[0].value in ((True,), (False,)):
        unchosen = 2 if op.inputs[0].value == (True,) else 1
        op.take(unchosen, shape_taints(op.inputs[unchosen]))
    shapes = [fact.shape for fact in op.inputs if fact.shape is not None]
    if len(shapes) < len(op.inputs):
        if not any(fact.follows_the_batch for fact in op.inputs):
            return Fact()
        if any(fact.shape is None and (fact.taints.mixed or fact.taints.uneven) for fact in op.inputs):
            return Fact()
        op.doubt()
    elif op.type == "Select":  # its condition goes by the first axis
        shapes[0] += (1,) * (len(shapes[1]) - len(shapes[0]))
    elif op.attr("data_format", "s") == b"NCHW":
        shapes[1] += (1,) * (len(shapes[0]) - 2)
    shape = broadcast(op, shapes)
    if op.type == "Mul" and any(fact.value == (0,) for fact in op.inputs):  # only an infinity or a NaN gets through
        for index, fact in enumerate(op.inputs):
            op.take(index, shape_taints(fact) | Taints(doubt=op.label if fact.taints.mixed else ""))
    is_condition = op.type.startswith(("Select", "Logical")) or op.attr("SrcT", "type") == DType.bool
    if is_condition and op.inputs[0].row_axis is not None:
        op.added |= Taints(is_gated=True)
    if op.type == "Maximum" and shape == ():
        bounds = [fact.value for fact in op.inputs if fact.value and fact.value != (None,) and not fact.taints.mixed]
        return Fact((), note=Note.AT_LEAST, detail=bounds[0]) if bounds else Fact(())
    return Fact(shape, fill=_fill(op) if sum(isinstance(size, Padded) for size in shape) == 1 else None)


def _of_bookkeeping(op: Op) -> Fact | None:
    """The element-wise ops on integers whose results depend on less than their inputs do.

    Ragged tensors and `tf.math.bincount` work out their sizes with these.
    """
    first, last = op.inputs[0], op.inputs[-1]
    if op.type == "Cast" and op.attr("DstT", "type") in INTEGERS and op.attr("SrcT", "type") in INTEGERS:
        return op.take(0)
    if (shifted := _shifted(op)) is not None:
        return shifted
    if op.type == "Minimum":  # min(n, max(n, anything)) is n
        for bound, other in (0, 1), (1, 0):
            if op.inputs[other].note is Note.AT_LEAST and op.inputs[other].detail == op.inputs[bound].value:
                op.take(other, CLEAN)
                return op.take(bound)
    if (
        op.type == "Sub"
        and first.positions
        and last.positions
        and first.positions.target == last.positions.target
        and (first.positions.kind, last.positions.kind) == ("ends", "starts")
    ):
        return Fact(op.take(0).shape, note=Note.COUNTS, detail=first.positions.target).tainted(op.take(1).taints)
    return None


def _shifted(op: Op) -> Fact | None:
    """Indices of rows and a scalar, as in `range(n) - 1` and then `maximum(that, 0)`."""
    found = [(index, fact.positions) for index, fact in enumerate(op.inputs) if fact.positions]
    if len(op.inputs) != 2 or len(found) != 1:
        return None
    ((index, positions),) = found
    own, other = op.inputs[index], op.inputs[1 - index]
    is_sum = op.type in ("Add", "AddV2", "Sub")
    if other.shape != () or positions.column is not None:
        return None
    if (op.type, other.value) in (("Mul", (1,)), ("Add", (0,)), ("AddV2", (0,))):
        return op.take(index)
    starts_shift = (
        is_sum and positions.kind == "indices" and (other.value not in (None, (None,), (0,)) or other.taints.placed)
    )
    if starts_shift or (positions.kind == "shifted" and op.type in ("FloorMod", "Maximum", "Minimum")):
        return Fact(own.shape, positions=replace(positions, kind="shifted"))
    return None


def _fill(op: Op) -> float | None:
    """What the op makes of the padding."""
    fills = list(map(_where_padded, op.inputs))
    if op.type == "Mul" and 0 in fills:
        return 0
    fill = calculate(op, *fills) if all(isinstance(fill, int | float | None) for fill in fills) else None
    return fill if isinstance(fill, int | float) else None


def _where_padded(fact: Fact) -> Any:
    if any(isinstance(size, Padded) for size in fact.shape or ()):
        return fact.fill
    return fact.value[0] if fact.value and len(fact.value) == 1 else None


@rule("LookupTableFind LookupTableFindV2")
def _look_up(op: Op) -> Fact:
    op.combine(op.inputs[2].shape or ())
    return Fact(op.shape(1) + (op.inputs[2].shape or ()))
