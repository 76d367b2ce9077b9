"""The native side of a session: the TF_Session, its lifetime, and its gate. Used on workers only."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aiotf import _gate, _protos
from aiotf._checks import c_string
from aiotf._config import parse_message
from aiotf._devices import Device, take_device_list
from aiotf._dtypes import Array
from aiotf._graph import Graph
from aiotf._lifetime import Lifetime
from aiotf._pool import Job, Pool, chore, forbid_fork
from aiotf._step import Step
from aiotf.errors import CancelledError, Error
from aiotf.native import BorrowedBuffer, Handle, blocking, call, quick

ON_THIS_THREAD = BorrowedBuffer(_protos.RunOptions(inter_op_thread_pool=-1).SerializeToString())
_OFF = 2  # RewriterConfig.Toggle


class Runtime:
    """Every method runs inside a job of `lifetime`, or before anyone else can see the object."""

    def __init__(self, graph: Graph | None, pool: Pool, config: Any, target: str, label: str) -> None:
        self.pool = pool
        self.pointer = 0
        self.plans: dict[Any, Any] = {}
        self.lock = threading.RLock()
        self._graph = graph
        self._target = c_string("target", target)
        self._handle: Handle | None = None
        self._config = config = parse_message("config", config, "ConfigProto")
        rewriting = config.graph_options.rewrite_options
        # Such a session refuses new nodes, and then every run.
        self.can_gate = not config.experimental.optimize_for_static_graph and not config.experimental.executor_type
        # TensorFlow's own timeout is not watched while the ops run on the calling thread.
        self.can_run_inline = not config.operation_timeout_in_ms and not target
        self.inlines_functions = not rewriting.disable_meta_optimizer and rewriting.function_optimization != _OFF
        self._control: Step | None = None
        self._slot_count = pool.workers + pool.spare
        # A slot is held only by a running job, so there is always one.
        self._free_slots = [np.array(slot, np.int32) for slot in range(self._slot_count)]
        self._stale_slots: set[int] = set()
        self.lifetime = Lifetime(label, self._free, self._interrupt)

    @property
    def graph(self) -> Graph:
        graph = self._graph
        if graph is None:
            raise self.lifetime.refusal()
        return graph

    def open(self) -> None:
        with self.lock:
            if not self.pointer:
                with self._options() as options:
                    context = f"Cannot open the {self.lifetime.label}"
                    self._own(call(blocking.TF_NewSession, self.graph._pointer, options, context=context))

    def load(self, folder: Path, tags: Sequence[str]) -> None:
        """Open on a SavedModel's graph, with its variables restored."""
        graph = Graph()
        names = (ctypes.c_char_p * len(tags))(*(c_string("A tag", tag) for tag in tags))
        with self._options() as options:
            arguments = (options, None, os.fsencode(folder), names, len(names), graph._pointer, None)
            self._own(call(blocking.TF_LoadSessionFromSavedModel, *arguments, context=f"Cannot load {folder}"))
        self._graph = graph

    def list_devices(self, job: Job) -> list[Device]:
        self.open()
        return take_device_list(call(blocking.TF_SessionListDevices, self.pointer))

    def switchboard(self) -> _gate.Switchboard:
        return _gate.switchboard(self.graph, self._slot_count)

    def run_gated(
        self,
        job: Job,
        step: Step,
        arrays: Sequence[Array],
        options: BorrowedBuffer | None,
        metadata: int | None,
    ) -> list[Array]:
        """Run a step whose last feed is the slot, so that stopping the job stops it."""
        slot = self._free_slots.pop()
        sent = threading.Lock()
        stop_requested = succeeded = False

        def send_stop() -> None:
            try:
                self._run_control(slot, stops=1, clear=0)
            finally:
                sent.release()

        def request_stop() -> None:
            nonlocal stop_requested
            sent.acquire()
            chore(send_stop, owner=self.lifetime)
            stop_requested = True

        try:
            if self._control is None or int(slot) in self._stale_slots:
                self._run_control(slot, stops=0, clear=1)
                self._stale_slots.discard(int(slot))
            if not job.on_stop(request_stop):
                raise CancelledError("The run was stopped.")
            results = step.run(self.pointer, [*arrays, slot], options, metadata)
            succeeded = True
            return results
        finally:
            job.on_stop(None)
            if stop_requested:
                sent.acquire()  # or a late stop would hit the slot's next run
            if stop_requested or not succeeded:
                self._stale_slots.add(int(slot))  # a token may be left
            self._free_slots.append(slot)

    def _run_control(self, slot: Array, stops: int, clear: int) -> None:
        control = self._control
        if control is None:
            board = self.switchboard()
            control = Step([board.slot, board.stops, board.clear], [], board.control)
        # On this thread, since loops may hold every thread of TensorFlow's pool.
        control.run(self.pointer, [slot, np.array(stops, np.int32), np.array(clear, np.int32)], ON_THIS_THREAD)
        self._control = control

    @contextlib.contextmanager
    def _options(self) -> Iterator[int]:
        with Handle("session options", quick.TF_NewSessionOptions(), quick.TF_DeleteSessionOptions) as options:
            config = self._config.SerializeToString()
            call(quick.TF_SetConfig, options, config, len(config), context="config")
            quick.TF_SetTarget(options, self._target)
            forbid_fork()
            yield options

    def _own(self, pointer: int) -> None:
        self._handle = Handle("session", pointer, _delete_session, self.lifetime.label)
        self.pointer = pointer

    def _interrupt(self) -> None:
        if self.pointer:
            _close_session(self.pointer)

    def _free(self) -> None:
        self.pointer = 0
        if self._handle is not None:
            self._handle.free()
        self.plans.clear()
        self._graph = None


def _close_session(pointer: int) -> None:
    with contextlib.suppress(Error):  # a remote worker may be gone, and nothing else can be done for it
        call(blocking.TF_CloseSession, pointer)


def _delete_session(pointer: int) -> None:
    _close_session(pointer)
    call(blocking.TF_DeleteSession, pointer)
