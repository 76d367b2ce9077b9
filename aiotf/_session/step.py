"""One TF_SessionRun, prepared: feeds in, fetches out, every tensor freed."""

import copy
import ctypes
from collections.abc import Sequence
from typing import Any

from aiotf._graph.operation import Operation, Output
from aiotf._platform.subnormals import SavedState, flush_and_restore
from aiotf._stopping.flag import GO, Flag, OnStop, stopped, unused_flags
from aiotf._stopping.names import with_original_names
from aiotf._values import protos
from aiotf._values.dtypes import Array, DType
from aiotf._values.resident import may_reside, resident_array, tensor_behind
from aiotf._values.tensors import adopt_tensor, delete_tensor, new_tensor, read_tensor
from aiotf.native import BorrowedBuffer, Port, check, load, thread_status, with_gil, without_gil

# Values of RunOptions.inter_op_thread_pool.
INLINE, USUAL_POOL = -1, 0
ON_THIS_THREAD = BorrowedBuffer(protos.RunOptions(inter_op_thread_pool=INLINE).SerializeToString())


class Step:
    """It holds addresses, not the graph: only a session, which does hold that, may run it.

    `flag` is the placeholder that the run's checks read, if it has any.
    """

    def __init__(
        self,
        feeds: Sequence[Output],
        fetches: Sequence[Output],
        targets: Sequence[Operation],
        flag: Output | None = None,
    ) -> None:
        self._feeds: list[tuple[DType, str]] = [
            (feed.dtype, f"The feed {with_original_names(feed.name)!r}") for feed in feeds
        ]
        self._fetch_labels = [f"The fetch {with_original_names(fetch.name)!r}" for fetch in fetches]
        self._has_flag = flag is not None
        fed = feeds if flag is None else [*feeds, flag]
        self._feed_ports = (Port * len(fed))(*(feed._port for feed in fed))
        self._fetch_ports = (Port * len(fetches))(*(fetch._port for fetch in fetches))
        self._targets = (ctypes.c_void_p * len(targets))(*(target._pointer for target in targets))
        self._input_count, self._output_count, self._target_count = len(fed), len(fetches), len(targets)
        self._flush_subnormals, self._restore_subnormals = flush_and_restore(load())
        self._new_inputs = ctypes.c_void_p * len(fed)
        self._new_outputs = ctypes.c_void_p * len(fetches)
        self._keep: frozenset[int] | None = None

    def keeping(self, fetches: frozenset[int]) -> "Step":
        """The same step, but it copies neither resident feeds nor the large fetches at those positions."""
        step = copy.copy(self)
        step._keep = fetches
        return step

    def run(
        self,
        session: int,
        arrays: Sequence[Array],
        options: BorrowedBuffer | None,
        metadata: int | None = None,
        on_stop: OnStop = lambda callback: True,
    ) -> list[Array]:
        tensors: list[int] = []  # those that this run must delete
        flag, keep = None, self._keep
        try:
            fed = []
            for array, (dtype, label) in zip(arrays, self._feeds):  # noqa: B905  # strict= is slow
                if keep is None or not (tensor := tensor_behind(array, dtype)):
                    tensors.append(tensor := new_tensor(array, dtype, label))
                fed.append(tensor)
            if self._has_flag:
                try:
                    flag = unused_flags.pop()
                except IndexError:
                    flag = Flag()
                flag.cell.value = GO
                if not on_stop(flag.stop):
                    raise stopped()
                inputs = self._new_inputs(*fed, flag.tensor)
            else:
                inputs = self._new_inputs(*fed)
            outputs = self._new_outputs()
            status = thread_status()
            # Only for the run itself: converting feeds, and users' functions on this worker, keep their subnormals.
            self._flush_subnormals(saved := SavedState())
            try:
                without_gil.TF_SessionRun(
                    session,
                    options,
                    self._feed_ports,
                    inputs,
                    self._input_count,
                    self._fetch_ports,
                    outputs,
                    self._output_count,
                    self._targets,
                    self._target_count,
                    metadata,
                    status,
                )
            finally:
                self._restore_subnormals(saved)
            fetched: list[Any] = outputs[:]
            for tensor in fetched:
                if tensor:
                    tensors.append(adopt_tensor(tensor))
            if with_gil.TF_GetCode(status):
                check(status)
            if not keep:
                return list(map(read_tensor, fetched, self._fetch_labels))
            results = []
            for position, tensor in enumerate(fetched):
                if position in keep and may_reside(tensor):
                    tensors.remove(tensor)
                    results.append(resident_array(tensor))
                else:
                    results.append(read_tensor(tensor, self._fetch_labels[position]))
            return results
        finally:
            if flag is not None:
                on_stop(None)  # or a late stop would hit the flag's next run
                unused_flags.append(flag)
            for tensor in tensors:
                delete_tensor(tensor)
