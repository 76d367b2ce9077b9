"""Turns a claimed rank or number of channels into a proven one, by checking it in the run.

TensorFlow's inference loses both after a loop, a branch or a decoder, and the other passes need them. A claimed height
or width stays a claim: Keras 2 makes those for a model that was built for one size, and then runs it on any.
"""

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import require, rule
from aiotf._optimize.shapes import merged
from aiotf._values.dtypes import DType

_TF1_CONTROL_FLOW = frozenset({"Enter", "Merge", "Switch", "NextIteration"})


@rule(any_type=True)
def check_claims(draft: Draft, node: Node) -> None:
    for value in node.outputs:
        if value.dtype == DType.float32 and value.claim and (users := list(value.users)):
            wanted = (*[None] * (len(value.claim) - 1), value.claim[-1])
            if merged(value.shape, wanted) != value.shape:
                require(node.op not in _TF1_CONTROL_FLOW, "TensorFlow knows a TF1 loop or branch by its nodes' order")
                if users != [draft.caller]:
                    draft.replace(value, draft.add("EnsureShape", value, shape=wanted), users)
