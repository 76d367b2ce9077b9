"""What a set of ops may do: loop, block, or write state."""

import re
from dataclasses import dataclass, field
from typing import Any

LOOPS = frozenset({"LoopCond", "While", "StatelessWhile", "For"})
# These wait on their thread, where other blocking ops give it back.
_STAGING = re.compile(r"(Ordered)?(Map)?([Ss]tage|Unstage|Peek).*")
# The ops that wait for another run, and those that hand them what they wait for.
_BLOCKING = re.compile(
    r"Queue(En|De)queue.*|Barrier(Take|Insert)Many|ReaderRead.*|.*Accumulator(Take|Apply)Gradient|MutexLock|Recv"
    r"|Collective.*|.*IteratorGetNext.*|ReduceDataset|DatasetToSingleElement|Batch|BatchFunction|Unbatch"
    rf"|{_STAGING.pattern}"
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
    calls: set[str] = field(default_factory=set)

    @property
    def loops(self) -> bool:
        return not self.op_types.isdisjoint(LOOPS)

    @property
    def blocks(self) -> bool:
        return any(map(_BLOCKING.fullmatch, self.op_types))

    @property
    def holds_thread(self) -> bool:
        return any(map(_STAGING.fullmatch, self.op_types))

    @property
    def writes_state(self) -> bool:
        return any(map(_WRITING.fullmatch, self.op_types))

    def add_node(self, node: Any) -> None:
        self.op_types.add(node.op)
        for value in node.attr.values():
            kind = value.WhichOneof("value")
            if kind == "func":
                self.calls.add(value.func.name)
            elif kind == "list":
                self.calls.update(function.name for function in value.list.func)


def is_set(message: Any, attr: str) -> bool:
    return attr in message.attr and bool(message.attr[attr].b)
