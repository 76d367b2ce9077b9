"""Runs ops one at a time, with no graph."""

import reprlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from aiotf._core.job import Job
from aiotf._core.lifetime import Closeable
from aiotf._core.threads import background
from aiotf._core.wakeup import wait
from aiotf._eager.context import NativeContext
from aiotf._eager.dispatch import make_tensor, make_variable, ops_to_await, run_op, tensors_among
from aiotf._eager.pending import ParkedJob
from aiotf._eager.queue import OpQueue
from aiotf._eager.tensor import Tensor
from aiotf._eager.variable import Variable
from aiotf._ops.function import Function
from aiotf._util.checks import require_count
from aiotf._util.public import publish
from aiotf._values.devices import Device
from aiotf._values.dtypes import DTypeSpec
from aiotf.errors import InvalidArgumentError
from aiotf.executor import Executor, executor_or_default

__all__ = ["EagerContext", "Stream", "Tensor", "Variable"]


class _Route:
    """Where ops go: to a queue, or straight to a worker. A variable keeps the route of what made it."""

    def __init__(self, runtime: NativeContext, queue: OpQueue | None, fallback: "_Route | None" = None) -> None:
        self.runtime = runtime
        self.queue = queue
        self.lifetime = runtime.lifetime if queue is None else queue.lifetime
        self._fallback = fallback

    def run(
        self, target: Any, inputs: Sequence[Any], attrs: Mapping[str, Any], device: Any, timeout: float | None
    ) -> Awaitable[Any]:
        if self.queue is not None:
            return self.queue.run(target, inputs, attrs, device, timeout)
        runtime = self.runtime
        if not runtime.lifetime.children:  # `job`, spelled out for the commonest call
            return wait(Job(runtime.pool, self.lifetime, run_op, runtime, target, inputs, attrs, device), timeout)
        return wait(self.job(inputs, run_op, target, inputs, attrs, device), timeout)

    def run_for_variable(self, *arguments: Any) -> Awaitable[Any]:
        """A variable outlives the stream that made it."""
        return (self._fallback if self._fallback is not None and self.lifetime.closing else self).run(*arguments)

    def job(self, inputs: Sequence[Any], function: Callable[..., Any], *args: Any) -> Job:
        """A call of `function(job, runtime, *args)` once the inputs are computed."""
        runtime = self.runtime
        if not runtime.lifetime.children:
            return Job(runtime.pool, self.lifetime, function, runtime, *args)
        awaited = ops_to_await(tensors_among(inputs), None)
        return ParkedJob(runtime.pool, self.lifetime, awaited, function, runtime, *args)


class _Operations(Closeable):
    """What a context and a stream share."""

    _route: _Route

    async def execute(
        self,
        op_type: str,
        /,
        *inputs: Any,
        device: str | Device | None = None,
        timeout: float | None = None,
        **attrs: Any,
    ) -> Any:
        """Run a registered op, as in `await context.execute("MatMul", x, w, transpose_b=True)`.

        op_type: the op's name, as in `tf.raw_ops`.
        inputs: in OpDef order: tensors, variables, arrays or Python values. A list input takes a list.
        device: where to run it, such as "CPU:0". By default TensorFlow chooses.
        timeout: seconds from the call, after which it is cancelled and raises `DeadlineExceededError`.
        attrs: the op's attributes. Those that follow from the inputs, such as `T`, may be left out.

        One output comes back bare, several as a tuple, and none as None. In async mode this returns once the op is
        queued, and a failure of the op is raised by a later call.

        Raises `NotFoundError` for an unknown op, `InvalidArgumentError` for inputs or attributes that do not fit,
        and `ClosedError` once the context is closing.

        A cancelled caller resumes at once. An op that has neither started nor been queued never runs. A loop or a
        blocked op is stopped, and any other op runs to its end unheard.
        """
        if not isinstance(op_type, str):
            hint = " Run a function with call()." if isinstance(op_type, Function) else ""
            raise InvalidArgumentError(f"An op's type must be a name such as 'MatMul', not {op_type!r:.200}.{hint}")
        return await self._route.run(op_type, inputs, attrs, device, timeout)

    async def call(
        self, function: Function, /, *inputs: Any, device: str | Device | None = None, timeout: float | None = None
    ) -> Any:
        """Run a function from `Graph.to_function` as one op."""
        if type(function) is not Function:
            raise InvalidArgumentError(f"call() takes a function from Graph.to_function, not {reprlib.repr(function)}.")
        return await self._route.run(function, inputs, {}, device, timeout)

    async def tensor(
        self,
        value: Any,
        dtype: "DTypeSpec | None" = None,
        *,
        device: str | Device | None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """A tensor with a copy of `value`. It is never pending."""
        tensor: Tensor = await wait(self._route.job([value], make_tensor, value, dtype, device), timeout)
        return tensor

    async def variable(
        self,
        value: Any,
        dtype: "DTypeSpec | None" = None,
        *,
        device: str | Device | None = None,
        timeout: float | None = None,
    ) -> Variable:
        """A variable that starts with `value`, and keeps its dtype and shape."""
        job = self._route.job([value], make_variable, value, dtype, device, self._route.run_for_variable)
        variable: Variable = await wait(job, timeout)
        return variable

    async def wait(self, *, timeout: float | None = None) -> None:
        """Wait until every op queued here so far is done, or raise the error of the one that failed.

        Cancelling the wait leaves the ops running. A context does not wait for its streams.
        """
        queue = self._route.queue
        if queue is None:
            await wait(Job(background, self._lifetime, lambda job: None), timeout)
        else:
            await queue.wait(timeout)

    async def aclose(self) -> None:
        """Refuse new ops, let those accepted finish, free, and raise a failure that nobody has heard of.

        If cancelled, stop the ops instead.
        """
        await super().aclose()
        if self._route.queue is not None:
            self._route.queue.raise_unreported()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is not None and issubclass(kind, Exception):
            await super().aclose()  # an op's failure must not replace the block's own, so it is logged
        else:
            await super().__aexit__(kind, error, traceback)


class EagerContext(_Operations):
    """Owns tensors and variables, and runs ops on them, for any number of tasks, loops and threads at once.

    With `async_mode`, ops are queued and run in order, and a caller waits when `max_pending` are unfinished.
    `config` is a `Config` or a ConfigProto.
    """

    def __init__(
        self,
        *,
        async_mode: bool = False,
        config: Any = None,
        executor: Executor | None = None,
        max_pending: int = 128,
    ) -> None:
        self._max_pending = require_count("max_pending", max_pending, 1)
        self._executor = executor_or_default(executor)  # collecting it would close it
        self._runtime = runtime = NativeContext(self._executor._pool, config)
        self._route = _Route(runtime, OpQueue(runtime, "eager context", self._max_pending) if async_mode else None)
        self._lifetime = runtime.lifetime

    @property
    def async_mode(self) -> bool:
        """Whether ops are queued, so that `execute` returns before its op has run."""
        return self._route.queue is not None

    def stream(self) -> "Stream":
        """A queue of its own, in either mode. Use it with `async with`."""
        return Stream(self)

    async def list_devices(self, *, timeout: float | None = None) -> list[Device]:
        """The devices that `device=` can name."""
        runtime = self._runtime
        await wait(Job(runtime.pool, self._lifetime, lambda job: runtime.open()), timeout)
        return list(runtime.devices)

    async def __aenter__(self) -> "EagerContext":
        await self._open_or_close(self._runtime.open)
        return self

    def __repr__(self) -> str:
        return f"<aiotf.EagerContext async_mode={self.async_mode} {'closed' if self._lifetime.closing else 'open'}>"


class Stream(_Operations):
    """Queues ops as a context in async mode does, on an executor of its own. Get one from `EagerContext.stream`.

    Its failure or cancellation reaches no op outside it. Its tensors belong to the context, and outlive it.
    """

    def __init__(self, context: EagerContext) -> None:
        self._context = context  # collecting it would close it
        queue = OpQueue(context._runtime, "stream", context._max_pending)
        self._route = _Route(context._runtime, queue, fallback=context._route)
        self._lifetime = queue.lifetime

    def __repr__(self) -> str:
        return f"<aiotf.eager.Stream {'closed' if self._lifetime.closing else 'open'}>"


publish(globals())
