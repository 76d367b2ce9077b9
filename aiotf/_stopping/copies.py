"""The nodes and functions to add to a graph so that an edited program can run in it.

A session's nodes cannot be changed. So each node that was edited, and each that follows one, gets a copy, and the
copies run in their place. What comes before every edit, which includes weights, variables and tables, is shared.

A node's copy is the same whichever run asks for it, and every run of a session uses it. So a random op, whose state is
its node's, still has only one.
"""

import logging
from collections import defaultdict
from typing import Any

from aiotf._program.calls import functions_called_by
from aiotf._program.kinds import is_compiled
from aiotf._program.program import Program, copy_of, describe
from aiotf._program.references import Reference, node_of
from aiotf._stopping.names import STOP_PREFIX, copy_name
from aiotf._util.toposort import needs_first

_logger = logging.getLogger("aiotf")
# A function is not copied if it is larger, which it can only be through weights that it holds as constants.
LARGEST_COPY_BYTES = 32 << 20


class CannotCopy(Exception):
    """The graph is sound, but its copy would not do the same. The message is a clause that follows "since"."""


def copies_of(original: Program, edited: Program, variant: str) -> Program:
    """`edited` shares with `original` each NodeDef that it has not changed. The copies take inputs from those."""
    consumers = defaultdict(list)
    for name, node in edited.nodes.items():
        for text in node.input:
            consumers[node_of(text)].append(name)
    changed = [name for name, node in edited.nodes.items() if node is not original.nodes.get(name)]
    copied = needs_first(changed, consumers.__getitem__)
    names = {name: name if name.startswith(STOP_PREFIX) else copy_name(name, variant) for name in copied}
    nodes = [copy_of(node) for name, node in edited.nodes.items() if name in names]
    for node in nodes:
        # A variable, table or queue with no name but its node's would become another one, and empty.
        if any(key in node.attr and not node.attr[key].s for key in ("shared_name", "var_name")):
            raise CannotCopy(f"its {describe(node)} holds state that a copy would not share")
        node.name = names[node.name]
        for position, source in enumerate(map(Reference.parse, node.input[:])):
            node.input[position] = str(source._replace(node=names.get(source.node, source.node)))
    return Program({node.name: node for node in nodes}, functions_called_by(nodes, edited.functions))


def can_copy(function: Any) -> bool:
    if function.ByteSize() > LARGEST_COPY_BYTES:
        _logger.info("The function %r is too large to copy, so it gets no checks or guards.", function.signature.name)
        return False
    # The optimizer swaps a function that is meant for another device for one that is not, which takes no flag.
    device = function.attr["api_preferred_device"].s if "api_preferred_device" in function.attr else b"CPU"
    is_generic = bool(function.signature.attr)  # the types of its tensors may be left to its caller
    return device == b"CPU" and not (is_generic or is_compiled(function))
