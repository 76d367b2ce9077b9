"""Copies a plan into a session of its own, in which each op runs on one thread.

TensorFlow sizes its pool for ops once a process, so only a session with a pool of its own can have another size.
"""

import threading

from aiotf._core.job import Job
from aiotf._graph.analysis import read_program
from aiotf._graph.graph import Graph
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.operation import Operation, Output
from aiotf._platform.library import global_pool_switch
from aiotf._program.program import copy_of, new_node
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._values import protos
from aiotf.native import LiveObject, live, load

# The kind of the copy's session among the live objects. It is no leak, since it is freed with the original.
SERIAL_COPY = "serial copy"
_NEVER_MS = 10**10
_one_at_a_time = threading.Lock()


class CopyingJob(Job):
    """Makes a serial copy in the background. Nobody awaits it, so a check for leaks waits until it has ended."""


def can_copy() -> bool:
    return global_pool_switch(load()) is not None


def serial_copy(job: Job, plan: RunPlan) -> RunPlan:
    """The plan must call no function, and its only state must be variables that nothing ever writes.

    Those share their memory with the original's. The copy's session is freed with the original's, so a job of that
    one may run the copy.
    """
    original, run, graph = plan.runtime, plan.elements(), Graph()
    nodes = read_program(run.roots, run.feeds, weights=True).nodes
    for feed in run.feeds:
        nodes[feed.op.name] = protos.NodeDef.FromString(feed.op.to_node_def())
    reads = [node for node in nodes.values() if node.op == "ReadVariableOp"]
    for read in reads:
        fed = new_node(f"{read.name}/value", "Placeholder", dtype=read.attr["dtype"])
        assign = new_node(f"{read.name}/assign", "AssignVariableOp", [read.input[0], fed.name], **fed.attr)
        nodes.update({fed.name: fed, assign.name: assign})
    add_nodes(graph._store, nodes, {})

    def copied(name: str) -> Operation:
        return operation_named(graph._store, name)

    runtime = _open(graph, original)
    feeds, fetches = ([Output(copied(x.op.name), x.index) for x in tensors] for tensors in (run.feeds, run.fetches))
    copy = RunPlan(runtime, feeds, fetches, [copied(target.name) for target in run.targets])
    copy._prepare()  # which adds its checks to the graph. The session takes no node after its first run.
    sources = [operation_named(original.graph._store, read.name).outputs[0] for read in reads]
    values = RunPlan(original, [], sources, []).run(job, [], keep=frozenset(range(len(reads))))
    placeholders = [copied(f"{read.name}/value").outputs[0] for read in reads]
    assignments = [copied(f"{read.name}/assign") for read in reads]
    RunPlan(runtime, placeholders, [], assignments).run(job, values, keep=frozenset())
    return copy


def _open(graph: Graph, original: NativeSession) -> NativeSession:
    config, threads = copy_of(original._config), original.pool.workers
    config.intra_op_parallelism_threads = 1
    # Each thread keeps oneDNN's kernels by their shapes alone, and a kernel keeps the number of threads that it was
    # made for. So the copies run on threads of their own, and never on a worker.
    del config.session_inter_op_thread_pool[:]
    config.session_inter_op_thread_pool.add(num_threads=threads, global_name=f"aiotf_serial_{threads}")
    # The usual executor would hand a run's ops from thread to thread. This one keeps them on one thread, which is one
    # of the pool's only if the run has a timeout.
    config.experimental.executor_type, config.operation_timeout_in_ms = "SINGLE_THREADED_EXECUTOR", _NEVER_MS
    runtime = NativeSession(graph, original.pool, config, "", "copy of a model")
    runtime.takes_new_nodes = True  # until its first run
    original.when_freed.callback(runtime._free)
    switch = global_pool_switch(load())
    assert switch is not None
    # Another session that opens meanwhile gets a pool of its own too, which costs it a few threads and nothing else.
    with _one_at_a_time:
        before, switch.value = switch.value, False
        try:
            runtime.open()
        finally:
            switch.value = before
    live[runtime.pointer] = LiveObject(SERIAL_COPY, original.lifetime.label)
    return runtime
