"""Refuses a signature whose functions use an op that no device of this machine can run.

TensorFlow checks a graph's own nodes when it opens a session, but those inside a function only when that is called.
"""

from collections.abc import Collection

from aiotf._core.job import Job
from aiotf._loading.diagnosis import no_kernel, op_without_kernel
from aiotf._model.signature import SignatureEndpoint
from aiotf._model.warmup import is_harmless, try_made_inputs
from aiotf._ops.placement import ops_without_kernels
from aiotf._program.traits import is_set
from aiotf._values import protos
from aiotf.errors import Error

_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})


def check_kernels(job: Job, endpoint: SignatureEndpoint, device_types: Collection[str]) -> None:
    traits, definitions = endpoint.plan.traits(), endpoint.plan.runtime.graph._store.definitions()
    called = (traits.calls | traits.op_types) & definitions.keys()
    functions = [protos.FunctionDef.FromString(definitions[name]) for name in called]
    lacking = ops_without_kernels((node for function in functions for node in function.node_def), device_types) - called
    if not lacking:
        return
    # The op may be compiled by XLA, or sit in a branch for GPUs that TensorFlow drops. Only a run can tell.
    if is_harmless(endpoint):
        try:
            try_made_inputs(job, endpoint)
        except Error as error:
            if op_type := op_without_kernel(error):
                raise no_kernel(op_type) from None
    elif traits.op_types.isdisjoint(_BRANCHES) and not any(is_set(found, "_XlaMustCompile") for found in functions):
        raise no_kernel(min(lacking))
