"""`Model.map`: a window of calls that slides over the inputs."""

import contextlib
import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

import anyio
import anyio.lowlevel
import numpy as np

from aiotf._calls.call import Call, Endpoints
from aiotf._calls.stats import Recorder
from aiotf._core.job import NEW
from aiotf._core.reaper import defer
from aiotf._core.wakeup import raise_if_cancelled, wait
from aiotf._formats.columns import as_table, is_table
from aiotf._model.call_info import Report
from aiotf._model.tables import table_rows
from aiotf._values.dtypes import Array
from aiotf.errors import CancelledError, ClosedError, Error, ForkError, InvalidArgumentError

# A consumer that finds every result ready still lets other tasks run this often.
_RESULTS_BETWEEN_CHECKPOINTS = 32
# About a millisecond of the loop. After a larger array, the source is not read until its call is answered.
_MOST_BYTES_COPIED = 1 << 22
# A window has two limits on its calls. The larger holds only until it has read so much.
_SMALL_WINDOW_BYTES = 1 << 26


class _MappedCall(Call):
    """It belongs to the window and not to whoever waits for it, so a cancelled wait loses nothing."""

    bytes_copied = 0
    borrows = False  # memory that the source may write to when it is next read

    def abandon(self) -> None:
        pass

    def drop(self) -> None:
        super().abandon()

    def is_wanted(self) -> bool:
        return self.deadline is None or monotonic() < self.deadline


class _Window:
    def __init__(
        self,
        endpoints: Endpoints,
        recorder: Recorder,
        report: Report | None,
        signature: str | None,
        timeout: float | None,
        size: tuple[int, int],
        return_exceptions: bool,
    ) -> None:
        self._endpoints = endpoints
        self._recorder = recorder
        self._report = report
        self._signature = signature
        self._timeout = timeout
        self._size, self._size_if_small = size
        self._bytes_copied = 0
        self._return_exceptions = return_exceptions
        self._calls: deque[_MappedCall] = deque()
        self.source: Iterator[Any] | None = None
        self.copies = True
        self._exhausted = self._closed = self._awaited = False
        self._source_error: Exception | None = None
        self._changed: anyio.Event | None = None
        self._delivered = 0

    def __aiter__(self) -> "_Window":
        return self

    async def __anext__(self) -> Any:
        self._require_open()
        if self._awaited:
            raise RuntimeError("Another task is already waiting for the next result of this map().")
        self._awaited = True
        try:
            self._delivered += 1
            if self._delivered % _RESULTS_BETWEEN_CHECKPOINTS == 0:
                await anyio.lowlevel.checkpoint()
            else:
                await raise_if_cancelled()
            self._require_open()
            self._refill()
            while not self._calls:
                self._require_open()
                if self._exhausted:
                    error, self._source_error = self._source_error, None
                    raise error or StopAsyncIteration
                await self._change()
            return await self._next_result()
        finally:
            self._awaited = False

    async def feed(self, source: AsyncIterator[Any]) -> None:
        """A task of its own, so that a result is never held back by a wait for the next input."""
        try:
            async for inputs in source:
                self._add(inputs)
                self._announce_change()
                while not self._has_room():
                    await self._change()
        except Exception as error:
            self._source_error = error
        finally:
            self._exhausted = True
            self._announce_change()

    def close(self) -> None:
        self._closed = True
        left = list(self._calls)
        while self._calls:  # last first, so that none starts because another has stopped
            call = self._calls.pop()
            call.drop()
            call.notify()  # another task may be waiting for it
            self._recorder.count_failure(None)
        self._announce_change()
        if self._report is not None:
            for call in left:
                self._report(call, CancelledError("The block of map() was left before this result was taken."))

    async def _next_result(self) -> Any:
        call = self._calls[0]
        try:
            result = call.value if call.done and call.error is None else await wait(call)
        except Exception as error:
            self._require_open()
            call.drop()
            self._advance()
            self._recorder.count_failure(error)
            if self._report is not None:
                self._report(call, error)
            if not self._return_exceptions or isinstance(error, (ClosedError, ForkError)):
                raise
            return error
        self._require_open()
        self._advance()
        self._recorder.count_success()
        if self._report is not None:
            self._report(call, None)
        return result

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError("The results of map() can be read only inside its `async with` block.") from None

    def _advance(self) -> None:
        self._bytes_copied -= self._calls.popleft().bytes_copied
        self._announce_change()

    def _refill(self) -> None:
        if self._calls and self._calls[-1].state is NEW:
            self._try_to_start(self._calls[-1])
            self._announce_change()
        while self.source is not None and not self._exhausted and self._has_room():
            try:
                inputs = next(self.source)
            except Exception as error:
                self._exhausted = True
                self._source_error = None if isinstance(error, StopIteration) else error
            else:
                self._add(inputs)

    def _has_room(self) -> bool:
        calls = self._calls
        size = self._size_if_small if self._bytes_copied < _SMALL_WINDOW_BYTES else self._size
        return not calls or (len(calls) < size and calls[-1].state is not NEW and not calls[-1].borrows)

    def _add(self, inputs: Any) -> None:
        arrays: list[Array] = []
        call = _MappedCall(self._endpoints, self._signature, _snapshot(inputs, arrays) if self.copies else inputs)
        for array in arrays:
            call.borrows |= array.nbytes > _MOST_BYTES_COPIED
            call.bytes_copied += array.nbytes
        self._bytes_copied += call.bytes_copied
        if self._timeout is not None:
            call.set_timeout(self._timeout)
        self._calls.append(call)
        self._try_to_start(call)

    @staticmethod
    def _try_to_start(call: _MappedCall) -> None:
        # A refusal counts only at the call's turn. Before that, it may be this window that fills the queue.
        try:  # `suppress` is slow
            call.start()
        except Error:
            pass
        except BaseException:  # Ctrl-C, which may have left it half started
            call.drop()
            raise

    async def _change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _announce_change(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


def _snapshot(value: Any, arrays: list[Array]) -> Any:
    """A source may refill one buffer or dict for each item, before a worker has read the last."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        if value.nbytes <= _MOST_BYTES_COPIED:
            return value.copy()
    elif isinstance(value, Mapping):
        return {name: _snapshot(item, arrays) for name, item in value.items()}
    elif isinstance(value, (list, tuple)):
        flat = not value or isinstance(value[0], (int, float, str, bytes))
        return list(value) if flat else [_snapshot(item, arrays) for item in value]
    elif isinstance(value, bytearray):
        return bytearray(value)
    elif is_table(value):
        return as_table(value).snapshot()
    return value


@contextlib.asynccontextmanager
async def open_map(
    owner: object,
    endpoints: Endpoints,
    recorder: Recorder,
    report: Report | None,
    inputs: Iterable[Any] | AsyncIterable[Any],
    signature: str | None,
    timeout: float | None,
    size: tuple[int, int],
    return_exceptions: bool,
) -> AsyncIterator[AsyncIterator[Any]]:
    """`owner` is only kept alive."""
    if is_table(inputs):
        inputs = table_rows(inputs)
    if isinstance(inputs, (Mapping, str, bytes)) or not isinstance(inputs, (Iterable, AsyncIterable)):
        raise InvalidArgumentError(
            f"map() takes an iterable of inputs, one for each call, not a {type(inputs).__name__}."
        )
    endpoints.endpoint(signature)
    window = _Window(endpoints, recorder, report, signature, timeout, size, return_exceptions)
    if not isinstance(inputs, AsyncIterable):
        window.source = iter(inputs)
        window.copies = not isinstance(inputs, (list, tuple, np.ndarray))
        try:
            yield window
        except GeneratorExit:
            defer(window.close)
            raise
        except BaseException:
            window.close()
            raise
        else:
            window.close()
        finally:
            if inspect.isgenerator(window.source):
                window.source.close()
        return
    source = aiter(inputs)
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(window.feed, source)
            try:
                yield window
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failure = error  # the task group would wrap it
            group.cancel_scope.cancel()
    finally:
        window.close()
        if inspect.isasyncgen(source):
            with anyio.CancelScope(shield=True):
                await source.aclose()
    if failure is not None:
        raise failure
