"""The kinds of op, by the names of their types."""

import functools
import re
from typing import Any

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
# The first input picks a function, which gets the other inputs.
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
LOOPS = WHILES | {"LoopCond", "For"}
# A TF1 loop is a cycle of nodes in the graph itself.
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
BACK_EDGES = frozenset({"NextIteration", "RefNextIteration"})

IDENTITIES = frozenset({"Identity", "Snapshot", "StopGradient"})
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})
TABLES = frozenset({"HashTable", "HashTableV2"})
MUTABLE_TABLES = frozenset(
    f"Mutable{kind}{version}"
    for kind in ("HashTable", "HashTableOfTensors", "DenseHashTable")
    for version in ("", "V2")
)
PYTHON_CALLS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
RANKINGS = frozenset({"TopK", "TopKV2", "ApproxTopK", "ArgMax", "ArgMin"})
EXAMPLE_PARSERS = frozenset({"ParseExample", "ParseExampleV2", "ParseSingleExample"})


def _kind(pattern: str) -> "functools._lru_cache_wrapper[bool]":
    return functools.cache(lambda op: re.fullmatch(pattern, op) is not None)


_STAGING = r"(Ordered)?(Map)?([Ss]tage|Unstage|Peek).*"
# These wait on their thread, where other blocking ops give it back.
holds_thread = _kind(_STAGING)
# The ops that wait for another run, and those that hand them what they wait for.
blocks = _kind(
    r"Queue(En|De)queue.*|Barrier(Take|Insert)Many|ReaderRead.*|.*Accumulator(Take|Apply)Gradient|MutexLock|Recv"
    rf"|Collective.*|.*IteratorGetNext.*|ReduceDataset|DatasetToSingleElement|Batch|BatchFunction|Unbatch|{_STAGING}"
)
# The ops of a tf.random.Generator are left out: they write only the seed of their own next draw.
writes = _kind(
    r"Assign.*|.*Apply.*|(Resource)?Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|.*CountUpTo|.*StridedSliceAssign"
    r"|DestroyResourceOp|LookupTable(Insert|Import|Remove).*|InitializeTable.*|Write.*|Save.*|Barrier.*"
    r"|Queue(?!Size|IsClosed).*|.*IteratorGetNext.*|MakeIterator|ReaderRe.*|(Ordered)?(Map)?(Stage|Unstage|Clear).*"
    r"|.*Accumulator(Take|Set).*"
)
# Of those, the ones that write a variable or a table, which is what a checkpoint holds.
writes_saved_state = _kind(
    r"Assign.*|(Resource)?(Sparse)?Apply.*|.*Scatter.*|.*CountUpTo|.*SliceAssign|Destroy.*|.*Table.*"
)
# These give a value to their first input. Any other write, such as an increment, needs it to have one.
initializes = _kind(r"Assign|AssignVariableOp|InitializeTable.*|LookupTableImport.*")
is_random = _kind(r".*(Random|TruncatedNormal|Multinomial|CandidateSampler|StatefulUniform|StandardNormal).*")


def is_set(message: Any, attr: str) -> bool:
    """Whether a NodeDef or a FunctionDef has this boolean attribute, and it is true."""
    return attr in message.attr and bool(message.attr[attr].b)


def is_compiled(message: Any) -> bool:
    """Whether XLA compiles this call or function as a whole."""
    return is_set(message, "_XlaMustCompile") or is_set(message, "_XlaCompile")
