"""The native side of a session: the TF_Session and its lifetime. Used on workers only."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from aiotf._core.fork import forbid_fork
from aiotf._core.job import Job
from aiotf._core.lifetime import Lifetime
from aiotf._core.reaper import defer
from aiotf._graph.graph import Graph
from aiotf._platform.cpus import usable_cpus
from aiotf._platform.memory import release_free_memory
from aiotf._program import kinds
from aiotf._session.remote import Link, move_buffer, with_deadline
from aiotf._session.step import ON_THIS_THREAD, USUAL_POOL, Step
from aiotf._session.write_gate import WriteGate
from aiotf._stopping import copies
from aiotf._stopping.flag import OnStop
from aiotf._stopping.queue_nodes import StopNodes, stop_nodes
from aiotf._stopping.queues import StopQueues
from aiotf._util.checks import c_string
from aiotf._values import protos
from aiotf._values.config import local_config, parse_message
from aiotf._values.devices import Device, take_device_list
from aiotf._values.dtypes import Array
from aiotf.errors import Error
from aiotf.executor import Pool
from aiotf.native import BorrowedBuffer, Handle, call, new_buffer, with_gil, without_gil

_T = TypeVar("_T")

_WIDE_POOL_STEP = 48  # sizes are rounded up to this, so that most sessions share one pool
_WIDEST_POOL = 240
_MOST_LOOPS_AT_ONCE = 4
_REMOTE_EXTRA_SLOTS = 16  # for calls that outlive their jobs


class NativeSession:
    """Every method runs inside a job of `lifetime` or a call of its link, or before anyone else can see the object."""

    def __init__(self, graph: Graph | None, pool: Pool, config: Any, target: str, label: str) -> None:
        self.pool = pool
        self.pointer = 0
        self.plans: dict[Any, Any] = {}
        self.lock = threading.RLock()
        self.write_gate = WriteGate()
        # Held while a checkpoint is read, and from when one is written until its files are in place. It is taken only
        # by the job that is alone in the gate, so whoever holds it waits for nothing but the disk.
        self.checkpoint_lock = threading.Lock()
        self.was_restored = False  # by `Session.restore`, after which copies of its weights are out of date
        self.is_remote = bool(target)
        self.when_freed = contextlib.ExitStack()  # for what must last as long as a run may
        self._graph = graph
        self._target = c_string("target", target)
        self._handle: Handle | None = None
        self._config = config = parse_message("config", config, "ConfigProto") if target else local_config(config)
        experimental = config.experimental
        # With either setting, a session fails every run once a node has been added to its graph.
        self.takes_new_nodes = not experimental.optimize_for_static_graph and not experimental.executor_type
        self.timeout_ms: int = config.operation_timeout_in_ms
        # TensorFlow's own timeout is not watched while the ops run on the calling thread.
        self.can_run_inline = not self.timeout_ms and not target
        self.wide_pool = self.loop_pool = USUAL_POOL
        self._slot_count = pool.workers + pool.spare + (_REMOTE_EXTRA_SLOTS if target else 0)
        self._stop_queues: StopQueues | None = None
        self._link = link = Link(target, label, self._interrupt, self._free) if target else None
        if link is None:
            self.lifetime = Lifetime(label, self._free, self._interrupt)
        else:
            self.lifetime = Lifetime(label, link.close, link.interrupt)

    @property
    def graph(self) -> Graph:
        graph = self._graph
        if graph is None:
            raise self.lifetime.refusal()
        return graph

    def open(self) -> None:
        with self.lock:
            if not self.pointer:
                self._prepare_pools(*_ops_and_largest_function(self.graph))
                with self._options() as options:
                    context = f"Cannot open the {self.lifetime.label}"
                    self._own(call(without_gil.TF_NewSession, self.graph._store.pointer, options, context=context))
                if not self.takes_new_nodes:
                    self.graph._store.static_sessions.add(self.pointer)

    def load(self, job: Job, folder: Path, tags: Sequence[str], op_types: set[str], graph_bytes: int) -> None:
        """Open on a SavedModel's graph, which has ops of those types, with its variables restored."""
        self._prepare_pools(op_types, graph_bytes)
        graph = Graph()
        names = (ctypes.c_char_p * len(tags))(*(c_string("A tag", tag) for tag in tags))
        context = f"Cannot load {folder}"
        if self._link is not None:
            # Without this, two models on one worker, or two versions of one, would restore into the same variables.
            self._config.isolate_session_state = True
            context += " on the worker, which reads the variables from that same path"

        def restore() -> None:
            with self._options() as options:
                arguments = (options, None, os.fsencode(folder), names, len(names), graph._store.pointer, None)
                self._own(call(without_gil.TF_LoadSessionFromSavedModel, *arguments, context=context))

        self._call(job, restore)
        self._graph = graph

    def list_devices(self, job: Job) -> list[Device]:
        self.open()
        return self._call(job, lambda: take_device_list(call(without_gil.TF_SessionListDevices, self.pointer)))

    def is_on_local_cpus(self) -> bool:
        return self._link is None and _has_only_cpus(self.pointer)

    def stop_nodes(self) -> StopNodes:
        link = self._link
        nodes = stop_nodes(self.graph._store, self._slot_count, remote=link is not None)
        with self.lock:
            if self._stop_queues is None:
                owner = self.lifetime if link is None else link.calls
                step = Step([nodes.slot, nodes.stops, nodes.clear], [], nodes.control)
                control = partial(_run_control, step, self.pointer, link is not None)
                self._stop_queues = StopQueues(control, self._slot_count, owner, remote=link is not None)
        return nodes

    def run(
        self,
        job: Job,
        step: Step,
        arrays: Sequence[Array],
        options: BorrowedBuffer | None,
        metadata: int | None,
        uses_queue: bool,
    ) -> list[Array]:
        """A step that uses a queue has `stop_nodes().slot` as its last feed."""

        def run(options: BorrowedBuffer | None, metadata: int | None) -> list[Array]:
            def run_in_slot(slot: Array, on_stop: OnStop) -> list[Array]:
                return step.run(self.pointer, [*arrays, slot], options, metadata, on_stop)

            if not uses_queue:
                return step.run(self.pointer, arrays, options, metadata, job.on_stop)
            assert self._stop_queues is not None
            return self._stop_queues.run(job, run_in_slot)

        return run(options, metadata) if self._link is None else self._run_remotely(job, options, metadata, run)

    def _call(self, job: Job, function: Callable[[], _T]) -> _T:
        return function() if self._link is None else self._link.call(job, function)

    def _run_remotely(
        self,
        job: Job,
        options: BorrowedBuffer | None,
        metadata: int | None,
        run: Callable[[BorrowedBuffer | None, int | None], list[Array]],
    ) -> list[Array]:
        # The call may outlive the job, which frees `metadata`. So it writes to a buffer that lives as long as either.
        own = None if metadata is None else new_buffer()

        def run_in_time() -> list[Array]:
            bounded = with_deadline(options, job.deadline, self.timeout_ms)
            return run(bounded, None if own is None else own.pointer)

        results = self._call(job, run_in_time)
        if own is not None and metadata is not None:
            with own as pointer:
                move_buffer(pointer, metadata)
        return results

    def _prepare_pools(self, op_types: set[str], largest_function_bytes: int) -> None:
        """Ask for the wide pool if a run may need a queue to stop it, or for the loops' pool, before opening."""
        if self._target or self.wide_pool or self.loop_pool:
            return
        loops, is_too_large = bool(op_types & kinds.LOOPS), largest_function_bytes > copies.LARGEST_COPY_BYTES
        if any(map(kinds.blocks, op_types)) or (loops and (is_too_large or not self._will_have_only_cpus())):
            # Some blocked ops keep their threads, as does a loop. On the usual pool, a few would starve other runs.
            threads = min(_WIDE_POOL_STEP * (self._slot_count // _WIDE_POOL_STEP + 1), _WIDEST_POOL)
            self.wide_pool = _add_pool(self._config, "wide", threads)
        elif loops and (threads := self._config.inter_op_parallelism_threads or usable_cpus()) > 1:
            self.loop_pool = _add_pool(self._config, "loops", min(threads, _MOST_LOOPS_AT_ONCE))

    def _will_have_only_cpus(self) -> bool:
        """Only an open session can list its devices, so this opens an empty one."""
        empty, context = Graph(), f"Cannot open the {self.lifetime.label}"
        with self._options() as options:
            pointer = call(without_gil.TF_NewSession, empty._store.pointer, options, context=context)
        with Handle("session", pointer, _close_and_delete_session):
            return _has_only_cpus(pointer)

    @contextlib.contextmanager
    def _options(self) -> Iterator[int]:
        with Handle("session options", with_gil.TF_NewSessionOptions(), with_gil.TF_DeleteSessionOptions) as options:
            config = self._config.SerializeToString()
            call(with_gil.TF_SetConfig, options, config, len(config), context="config")
            with_gil.TF_SetTarget(options, self._target)
            forbid_fork()
            yield options

    def _own(self, pointer: int) -> None:
        # Closing waits for ever on a worker that is gone, so a link closes its session itself, after a probe.
        delete = _close_and_delete_session if self._link is None else _delete_session
        self._handle = Handle("session", pointer, delete, self.lifetime.label)
        self.pointer = pointer

    def _interrupt(self) -> None:
        if self.pointer:
            _close_session(self.pointer)

    def _free(self) -> None:
        if self._graph is not None:
            self._graph._store.static_sessions.discard(self.pointer)
        self.pointer = 0
        self._stop_queues = None
        if self._handle is not None:
            self._handle.free()
        self.plans.clear()
        self._graph = None
        self.when_freed.close()
        defer(release_free_memory)  # after the graph, whose finalizer has just deferred freeing it


def _run_control(step: Step, session: int, remote: bool, feeds: Sequence[Array], deadline: float | None) -> None:
    # On this thread, since other runs may hold every thread of TensorFlow's pool.
    step.run(session, feeds, with_deadline(None, deadline, 0) if remote else ON_THIS_THREAD)


def _ops_and_largest_function(graph: Graph) -> tuple[set[str], int]:
    with graph._store.lock:
        functions = list(graph._store.definitions().values())
    inner = {node.op for function in functions for node in protos.FunctionDef.FromString(function).node_def}
    return {operation.type for operation in graph} | inner, max(map(len, functions), default=0)


def _has_only_cpus(session: int) -> bool:
    devices = take_device_list(call(without_gil.TF_SessionListDevices, session))
    return all(device.type.endswith("CPU") for device in devices)


def _add_pool(config: Any, purpose: str, threads: int) -> int:
    """Add an inter-op pool that the process's sessions share, and return its index. Its threads start at once."""
    pools, usual = config.session_inter_op_thread_pool, config.inter_op_parallelism_threads
    if not pools:
        if usual < 0:  # the caller wants no pool
            return USUAL_POOL
        pools.add(num_threads=usual, global_name="" if config.use_per_session_threads else f"aiotf_{usual}")
    pools.add(num_threads=threads, global_name=f"aiotf_{purpose}_{threads}")
    return len(pools) - 1


def _close_session(pointer: int) -> None:
    with contextlib.suppress(Error):  # a remote worker may be gone, and nothing else can be done for it
        call(without_gil.TF_CloseSession, pointer)


def _delete_session(pointer: int) -> None:
    call(without_gil.TF_DeleteSession, pointer)


def _close_and_delete_session(pointer: int) -> None:
    _close_session(pointer)
    _delete_session(pointer)
