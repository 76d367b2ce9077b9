"""What a run will execute, found by walking back from its fetches and into the functions they call."""

import ctypes
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from aiotf import _protos
from aiotf._function_library import take_definition
from aiotf._graph import Graph
from aiotf._operation import Operation, Output
from aiotf.native import blocking, call, call_for_bytes

_LOOPS = frozenset({"LoopCond", "While", "StatelessWhile", "For"})
_LOWERABLE = frozenset({"While", "StatelessWhile", "For", "If", "StatelessIf", "Case", "StatelessCase"})
_BLOCKING = re.compile(
    r"Queue(En|De)queue.*|BarrierTakeMany|ReaderRead.*|.*AccumulatorTakeGradient|MutexLock|Recv|Collective.*"
    r"|.*IteratorGetNext.*|ReduceDataset|DatasetToSingleElement|(Ordered)?(Map)?([Ss]tage|Unstage|Peek).*"
    r"|Batch|BatchFunction|Unbatch"
)
_WRITING = re.compile(
    r"Assign.*|.*Apply.*|(Resource)?Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|.*CountUpTo|.*StridedSliceAssign"
    r"|Destroy(Resource)Op|LookupTable(Insert|Import|Remove).*|InitializeTable.*|Rng.*Skip|Stateful(?!Part).*"
    r"|Write.*|Save.*|Barrier.*|Queue(?!Size|IsClosed).*|.*IteratorGetNext.*|MakeIterator|ReaderRe.*"
    r"|(Ordered)?(Map)?(Stage|Unstage|Clear).*|.*Accumulator(Take|Set).*"
)


@dataclass
class Traits:
    op_types: set[str] = field(default_factory=set)
    # Some function or branch runs as one kernel, rather than as nodes of the graph around it.
    nested: bool = False
    calls: set[str] = field(default_factory=set)

    @property
    def loops(self) -> bool:
        return not self.op_types.isdisjoint(_LOOPS)

    @property
    def blocks(self) -> bool:
        return any(map(_BLOCKING.fullmatch, self.op_types))

    @property
    def writes_state(self) -> bool:
        return any(map(_WRITING.fullmatch, self.op_types))

    def add_node(self, node: Any) -> None:
        self.op_types.add(node.op)
        if node.op in _LOWERABLE and not _is_set(node, "_lower_using_switch_merge"):
            self.nested = True
        for value in node.attr.values():
            kind = value.WhichOneof("value")
            if kind == "func":
                self.calls.add(value.func.name)
            elif kind == "list":
                self.calls.update(function.name for function in value.list.func)


class _Library:
    """What is known of one graph's functions and op types."""

    def __init__(self) -> None:
        self.functions: dict[str, Traits] = {}
        self.function_count = 0
        self.takes_functions: dict[str, bool] = {}


def ancestors(roots: Iterable[Operation], fed: Collection[Output] = ()) -> Iterator[Operation]:
    """The roots and every operation that they need, given that `fed` is not computed."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        operation = pending.pop()
        yield operation
        for needed in (
            *(source.op for source in operation.inputs if source not in fed),
            *operation.control_inputs,
        ):
            if needed not in seen:
                seen.add(needed)
                pending.append(needed)


def traits_of(graph: Graph, roots: Iterable[Operation], fed: Collection[Output] = ()) -> Traits:
    traits = Traits()
    for operation in ancestors(roots, fed):
        if calls_functions(operation):
            traits.add_node(_protos.NodeDef.FromString(operation.to_node_def()))
        else:
            traits.op_types.add(operation.type)
    functions = _library_of(graph).functions
    visited: set[str] = set()
    # A function is called through an attribute, or as an op of its own name.
    while pending := ((traits.calls | traits.op_types) & functions.keys()) - visited:
        visited |= pending
        for name in pending:
            traits.op_types |= functions[name].op_types
            traits.calls |= functions[name].calls
            traits.nested |= functions[name].nested
    return traits


def calls_functions(operation: Operation) -> bool:
    graph, op_type = operation.graph, operation.type
    known = graph._extension(_Library).takes_functions
    if op_type not in known:
        op_def = _protos.OpDef.FromString(call_for_bytes(blocking.TF_GraphGetOpDef, graph._pointer, op_type.encode()))
        known[op_type] = any("func" in attr.type for attr in op_def.attr) or op_type in _library_of(graph).functions
    return known[op_type]


def _library_of(graph: Graph) -> _Library:
    library = graph._extension(_Library)
    count = blocking.TF_GraphNumFunctions(graph._pointer)
    if count != library.function_count:
        pointers = (ctypes.c_void_p * count)()
        count = call(blocking.TF_GraphGetFunctions, graph._pointer, pointers, count)
        functions = {}
        for definition in map(take_definition, pointers[:count]):
            traits = functions[definition.signature.name] = Traits(nested=_is_set(definition, "_noinline"))
            for node in definition.node_def:
                traits.add_node(node)
        library.functions, library.function_count = functions, count
    return library


def _is_set(message: Any, attr: str) -> bool:
    return attr in message.attr and bool(message.attr[attr].b)
