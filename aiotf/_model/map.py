"""`Model.map`: a window of calls that slides over the items."""

import contextlib
import inspect
import reprlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
import numpy as np

from aiotf._calls.call import Call
from aiotf._core.job import DONE, NEW, RUNNING
from aiotf._core.reaper import defer
from aiotf._core.wakeup import deadline_error, raise_if_cancelled, wait
from aiotf._formats.columns import is_table
from aiotf._model.call_info import Report
from aiotf._model.reloading import Versions
from aiotf._model.snapshots import MOST_BYTES_COPIED, is_unchanged, snapshot
from aiotf._model.tables import as_users_item, table_rows
from aiotf._platform import monotonic
from aiotf._values.dtypes import Array
from aiotf.errors import CancelledError, ClosedError, Error, ForkError, InvalidArgumentError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result", covariant=True)

# A consumer that finds every result ready still lets other tasks run after so many.
_RESULTS_BETWEEN_CHECKPOINTS = 32
# While a window's copies of its inputs take less, it may hold `most_small_calls` and not just `most_calls`.
_SMALL_WINDOW_BYTES = 1 << 26
_POLL_SECONDS = 0.005  # for the end of a step that has timed out, of which nothing tells the loop


class MapSettings(NamedTuple):
    """The arguments of `Model.map`, with `read_ahead` worked out as two limits."""

    make_inputs: Callable[[Any], Any] | None
    signature: str | None
    timeout: float | None
    most_calls: int
    most_small_calls: int
    return_exceptions: bool


class _MappedCall(Call):
    """It belongs to the window and not to whoever waits for it, so a cancelled wait loses nothing."""

    item: Any
    inputs: Any = None  # the window's copy, or the item itself if the source cannot change it
    bytes_copied = 0
    borrows = False  # an array too large to copy, which the source may write to when it is next read
    waits_its_turn = False  # its signature writes state, so it starts only when its result is asked for

    def abandon(self) -> None:
        pass

    def drop(self) -> None:
        super().abandon()

    def fail_unstarted(self, error: Exception) -> None:
        # A StopIteration cannot pass through a coroutine, and a StopAsyncIteration would end the results early.
        if isinstance(error, (StopIteration, StopAsyncIteration)):
            error = RuntimeError(f"The function of inputs= raised {error!r}.")
        self.state, self.error, self.done = DONE, error, True

    def is_wanted(self) -> bool:
        return self.deadline is None or monotonic() < self.deadline


class MapResults(Generic[_Item, _Result]):
    """What the block of `Model.map` is given: the results, as an async iterator, and `unanswered`.

    Inside, it is a window of the calls whose items have been read, and whose results have not been taken.
    """

    def __init__(self, versions: Versions, report: Report | None, settings: MapSettings) -> None:
        self._versions = versions
        self._recorder = versions.settings.recorder
        self._report = report
        self._make_inputs, self._signature, self._timeout, self._size, self._size_if_small = settings[:5]
        self._return_exceptions = settings.return_exceptions
        self._bytes_copied = 0
        self._calls: deque[_MappedCall] = deque()
        self._unanswered: list[_Item] = []
        self._source: Iterator[Any] | None = None  # if it is a sync one
        self._copies = True
        self._exhausted = self._closed = self._awaited = False
        self._source_error: Exception | None = None
        self._changed: anyio.Event | None = None
        self._delivered = 0
        self._last_step: _MappedCall | None = None  # the latest call of a signature that writes to have been started

    @property
    def unanswered(self) -> list[_Item]:
        """The items that were read and never given back, in order. It is complete once the block has been left.

        An item whose error was raised is among them. One whose error was returned is not.
        """
        return list(self._unanswered)

    def __aiter__(self) -> "MapResults[_Item, _Result]":
        return self

    async def __anext__(self) -> _Result:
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
            result: _Result = await self._next_result()
            return result
        finally:
            self._awaited = False

    async def _feed(self, source: AsyncIterator[Any]) -> None:
        """A task of its own, so that a result is never held back by a wait for the next input."""
        try:
            async for item in source:
                self._add(item)
                self._announce_change()
                while not self._has_room():
                    await self._change()
        except Exception as error:
            self._source_error = error
        finally:
            self._exhausted = True
            self._announce_change()

    def _close(self) -> None:
        self._closed = True
        left = list(self._calls)
        while self._calls:  # last first, so that none starts because another has stopped
            call = self._calls.pop()
            call.drop()
            call.notify()  # another task may be waiting for it
            self._recorder.count_failure(None)
        self._unanswered += map(self._item_as_read, left)
        self._announce_change()
        if self._report is not None:
            for call in left:
                self._report(call, CancelledError("The block of map() was left before this result was taken."))

    async def _next_result(self) -> Any:
        call = self._calls[0]
        try:
            if call.done and call.error is None:
                result = call.value
            else:
                if call.waits_its_turn and call.state is NEW:
                    await self._begin_turn(call)
                result = await wait(call)
        except Exception as error:
            self._require_open()
            call.drop()
            self._advance()
            self._recorder.count_failure(error)
            if self._report is not None:
                self._report(call, error)
            if not self._return_exceptions or isinstance(error, (ClosedError, ForkError)):
                self._unanswered.append(self._item_as_read(call))
                raise
            return error if self._make_inputs is None else (call.item, error)
        self._require_open()
        self._advance()
        self._recorder.count_success()
        if self._report is not None:
            self._report(call, None)
        return result if self._make_inputs is None else (call.item, result)

    async def _begin_turn(self, call: _MappedCall) -> None:
        """Start a step's timeout, and wait for the step before it, which may have timed out and still be writing."""
        if self._timeout is not None:
            call.set_timeout(self._timeout)
        while self._last_step is not None and self._last_step.state is RUNNING:
            if not call.is_wanted():
                raise deadline_error()
            await anyio.sleep(_POLL_SECONDS)
            self._require_open()
        self._last_step = call

    def _item_as_read(self, call: _MappedCall) -> Any:
        """The item itself, unless the source has refilled it since."""
        is_own = self._make_inputs is not None or call.inputs is None or is_unchanged(call.item, call.inputs)
        return as_users_item(call.item) if is_own else call.inputs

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
        while self._source is not None and not self._exhausted and self._has_room():
            try:
                item = next(self._source)
            except Exception as error:
                self._exhausted = True
                self._source_error = None if isinstance(error, StopIteration) else error
            else:
                self._add(item)

    def _has_room(self) -> bool:
        calls = self._calls
        size = self._size_if_small if self._bytes_copied < _SMALL_WINDOW_BYTES else self._size
        return not calls or (len(calls) < size and calls[-1].state is not NEW and not calls[-1].borrows)

    def _add(self, item: Any) -> None:
        call = _MappedCall(self._versions, self._signature, None)
        call.item = inputs = item
        self._calls.append(call)  # first, so that the item is not lost whatever fails below
        arrays: list[Array] = []
        try:
            if self._make_inputs is not None:
                call.item = as_users_item(item)
                inputs = self._make_inputs(call.item)
            call.inputs = snapshot(inputs, arrays) if self._copies else inputs
        except Exception as error:
            call.fail_unstarted(error)
            return
        call.args = (call.inputs,)
        for array in arrays:
            call.borrows |= array.nbytes > MOST_BYTES_COPIED
            call.bytes_copied += array.nbytes
        self._bytes_copied += call.bytes_copied
        if self._timeout is not None:
            call.set_timeout(self._timeout)
        self._try_to_start(call)

    def _try_to_start(self, call: _MappedCall) -> None:
        # A refusal counts only at the call's turn. Before that, it may be this window that fills the queue.
        try:  # `suppress` is slow
            call.waits_its_turn = self._versions.endpoint(self._signature).writes_state
            if not call.waits_its_turn:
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


Mapped: TypeAlias = AbstractAsyncContextManager[MapResults[_Item, _Result]]


class _MapBlock(contextlib.AbstractAsyncContextManager[MapResults[Any, Any]]):
    """What `Model.map` returns. It holds the model, which would close if it were collected during the block."""

    def __init__(self, model: object, manager: Mapped[Any, Any]) -> None:
        self._model, self._manager = model, manager

    async def __aenter__(self) -> MapResults[Any, Any]:
        return await self._manager.__aenter__()

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._manager.__aexit__(*exception)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "map() needs a block, whose end stops the calls that remain. Write "
            "`async with model.map(...) as results:`, and inside that `async for result in results:`."
        )


def open_map(
    model: object, versions: Versions, report: Report | None, items: Any, settings: MapSettings
) -> Mapped[Any, Any]:
    return _MapBlock(model, _open_window(versions, report, items, settings))


@contextlib.asynccontextmanager
async def _open_window(
    versions: Versions, report: Report | None, items: Any, settings: MapSettings
) -> AsyncIterator[MapResults[Any, Any]]:
    if is_table(items):
        items = table_rows(items)
    if isinstance(items, (Mapping, str, bytes)) or not isinstance(items, (Iterable, AsyncIterable)):
        raise InvalidArgumentError(
            f"map() takes an iterable of inputs, one for each call, not a {type(items).__name__}."
        )
    function = settings.make_inputs
    if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
        raise InvalidArgumentError(
            f"inputs must be a plain function that makes a call's inputs of an item, not {reprlib.repr(function)}. "
            "Do what has to be awaited in an async generator of the items."
        )
    versions.endpoint(settings.signature)  # so that a wrong name is refused even if there is no item
    window: MapResults[Any, Any] = MapResults(versions, report, settings)
    if not isinstance(items, AsyncIterable):
        window._source = iter(items)
        window._copies = function is not None or not isinstance(items, (list, tuple, np.ndarray))
        try:
            yield window
        except GeneratorExit:  # the garbage collector is closing the coroutine
            defer(window._close)
            raise
        except BaseException:
            window._close()
            raise
        else:
            window._close()
        finally:
            if inspect.isgenerator(window._source):
                window._source.close()
        return
    source = aiter(items)
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(window._feed, source)
            try:
                yield window
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failure = error  # the task group would wrap it
            group.cancel_scope.cancel()
    finally:
        window._close()
        if inspect.isasyncgen(source):
            with anyio.CancelScope(shield=True):
                await source.aclose()
    if failure is not None:
        raise failure
