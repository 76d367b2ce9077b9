"""Refuses a signature whose functions use an op that no device of this machine can run.

TensorFlow checks a graph's own nodes when it opens a session, but those inside a function only when that is called.
"""

from collections.abc import Collection

from aiotf._core.job import Job
from aiotf._loading.diagnosis import no_kernel, op_without_kernel
from aiotf._model.signature import SignatureEndpoint
from aiotf._model.warmup import try_made_inputs
from aiotf._ops.placement import ops_without_kernels
from aiotf._program.kinds import BRANCHES, is_compiled
from aiotf.errors import Error


def check_kernels(job: Job, endpoint: SignatureEndpoint, device_types: Collection[str]) -> None:
    traits, functions = endpoint.plan.traits(), endpoint.plan.program().functions
    nodes = (node for function in functions.values() for node in function.node_def)
    lacking = ops_without_kernels(nodes, device_types) - functions.keys()
    if not lacking:
        return
    # The op may be compiled by XLA, or sit in a branch for GPUs that TensorFlow drops. Only a run can tell.
    if not traits.side_effect:
        try:
            try_made_inputs(job, endpoint)
        except Error as error:
            if op_type := op_without_kernel(error):
                raise no_kernel(op_type) from None
    elif traits.op_types.isdisjoint(BRANCHES) and not any(map(is_compiled, functions.values())):
        raise no_kernel(min(lacking))
