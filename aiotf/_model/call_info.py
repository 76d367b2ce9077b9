"""What `on_call=` is told as each call of a model ends."""

import inspect
import logging
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, TypeAlias

from aiotf._calls.call import Call
from aiotf._model.reloading import Versions
from aiotf.errors import InvalidArgumentError

_logger = logging.getLogger("aiotf")


@dataclass(frozen=True)
class CallInfo:
    """One call of `predict` or `map` that has ended.

    signature, path: what it was given to. If it was refused before that, the signature that it asked for, which
        may be None, and the version that serves.
    wait_time: seconds from the call to its run, or to its end if it never ran.
    run_time: seconds of its run, up to the moment when its caller left. 0 if it never ran.
    batch_size: the rows of the batch that answered it, or 0 if none.
    error: what it raised, be that a cancellation, or None.
    """

    signature: str | None
    path: Path
    wait_time: float
    run_time: float
    batch_size: int
    error: BaseException | None


OnCall: TypeAlias = Callable[[CallInfo], object]
# What a model calls as each call ends, with its error or None. It runs in the caller's task.
Report: TypeAlias = Callable[[Call, BaseException | None], None]


def require_on_call(on_call: Any) -> None:
    if on_call is not None and (not callable(on_call) or inspect.iscoroutinefunction(on_call)):
        raise InvalidArgumentError(
            f"on_call must be a plain function, since a cancelled call cannot await. It is {reprlib.repr(on_call)}."
        )


def reporter(on_call: OnCall, versions: Versions) -> Report:
    def report(call: Call, error: BaseException | None) -> None:
        # A worker may still be writing these, so each is read once. The clock comes last, so no time is negative.
        started, ended, now = call.started, call.ended, perf_counter()
        endpoint = getattr(call, "endpoint", None)
        signature, path = (call.name, versions.current.folder) if endpoint is None else (endpoint.name, endpoint.folder)
        if started is None:
            info = CallInfo(signature, path, now - call.created, 0.0, 0, error)
        else:
            info = CallInfo(signature, path, started - call.created, (ended or now) - started, call.batch_size, error)
        try:
            on_call(info)
        except Exception:
            _logger.exception("The on_call function failed. The call is not affected.")

    return report
