"""Runs a graph."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiotf._batching import Batching
from aiotf._callable import SessionCallable
from aiotf._config import Config, parse_message
from aiotf._devices import Device
from aiotf._fetches import feed_pairs, flatten
from aiotf._graph import Graph
from aiotf._lifetime import Closeable
from aiotf._op_libraries import OpLibraries
from aiotf._operation import Operation, Output
from aiotf._plan import RunOptions
from aiotf._pool import NO_OWNER, Job, fork_error, in_unsafe_fork
from aiotf._request import Request
from aiotf._runtime import Runtime
from aiotf._saved_model import Source, Tags, open_saved_model
from aiotf._wakeup import wait
from aiotf.errors import InvalidArgumentError
from aiotf.executor import Executor, executor_or_default

__all__ = ["Session"]

_FULL_TRACE = 3


class Session(Closeable):
    """Runs a graph on worker threads, for any number of tasks, loops and threads at once.

    `config` is a `Config` or a ConfigProto. `target` is "" for this process, or "grpc://host:port".
    With `check_shapes=False`, a feed's shape is left to the ops that use it.
    """

    _model: object = None  # that this session belongs to, kept from being collected, and so closed

    def __init__(
        self,
        graph: Graph,
        *,
        config: Any = None,
        target: str = "",
        executor: Executor | None = None,
        check_shapes: bool = True,
    ) -> None:
        if in_unsafe_fork():
            raise fork_error()
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(
                f"graph must be an aiotf.Graph, not a {type(graph).__qualname__}. See Graph.from_graph_def."
            )
        executor = executor_or_default(executor)
        config = Config() if config is None else config
        self._attach(Runtime(graph, executor._pool, config, target, "session"), executor, check_shapes)

    @classmethod
    async def from_saved_model(
        cls,
        path: str | os.PathLike[str],
        *,
        tags: Tags = None,
        config: Any = None,
        target: str = "",
        executor: Executor | None = None,
        op_libraries: OpLibraries = (),
        check_shapes: bool = True,
        timeout: float | None = None,
    ) -> "Session":
        """A session on a SavedModel's graph, with its variables restored. See `Model.load` for the arguments."""
        workers = executor_or_default(executor)
        source = Source(path, tags, config, target, op_libraries)

        def load(job: Job) -> Session:
            return cls._adopt(open_saved_model(job, source, workers._pool, "session").runtime, workers, check_shapes)

        job = Job(workers._pool, NO_OWNER, load)
        job.discard = lambda session: session._lifetime.abort()
        session: Session = await wait(job, timeout)
        return session

    @classmethod
    def _adopt(cls, runtime: Runtime, executor: Executor, check_shapes: bool) -> "Session":
        session = cls.__new__(cls)
        session._attach(runtime, executor, check_shapes)
        return session

    def _attach(self, runtime: Runtime, executor: Executor, check_shapes: bool) -> None:
        self._runtime = runtime
        self._executor = executor  # kept from being collected, and so closed
        self._check_shapes = check_shapes
        self._lifetime = runtime.lifetime

    @property
    def graph(self) -> Graph:
        """The session's graph. A closed session has let go of it."""
        return self._runtime.graph

    async def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        timeout: float | None = None,
        options: Any = None,
    ) -> Any:
        """Compute `fetches`: outputs, operations or their names, in any nest of lists, tuples and dicts.

        The result has the same structure, with an array for each output and None for each operation.
        `targets` are run too, for their effects. `options` is a RunOptions.
        """
        run_options = None if options is None else RunOptions(parse_message("options", options, "RunOptions"), False)
        job = Job(self._runtime.pool, self._lifetime, self._run, fetches, feed_dict, targets, run_options)
        return await wait(job, timeout)

    async def run_with_metadata(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        timeout: float | None = None,
        options: Any = None,
    ) -> tuple[Any, bytes]:
        """As `run`, but return the serialized RunMetadata too. Without `options`, every op is traced."""
        message = parse_message("options", options, "RunOptions")
        if options is None:
            message.trace_level = _FULL_TRACE
        run_options = RunOptions(message, True)
        job = Job(self._runtime.pool, self._lifetime, self._run, fetches, feed_dict, targets, run_options)
        return await wait(job, timeout), run_options.metadata

    def make_callable(
        self, fetches: Any, feed_list: Iterable[Any] = (), *, targets: Any = (), batching: Batching | None = None
    ) -> SessionCallable:
        """Resolve a run once. Await the result with one value for each of `feed_list`."""
        if in_unsafe_fork():
            raise fork_error()
        if self._lifetime.closing:
            raise self._lifetime.refusal()
        fetched: list[Any] = []
        rebuild = flatten(fetches, fetched)
        feeds = [feed_list] if isinstance(feed_list, (str, Output, Operation)) else list(feed_list or ())
        return SessionCallable(self, self._request(feeds, fetched, _flat(targets)), rebuild, batching)

    async def list_devices(self, *, timeout: float | None = None) -> list[Device]:
        runtime = self._runtime
        devices: list[Device] = await wait(Job(runtime.pool, self._lifetime, runtime.list_devices), timeout)
        return devices

    async def __aenter__(self) -> "Session":
        await self._open_or_close(self._runtime.open)
        return self

    def __repr__(self) -> str:
        return f"<aiotf.Session {'closed' if self._lifetime.closing else 'open'}>"

    def _run(self, job: Job, fetches: Any, feed_dict: Any, targets: Any, options: RunOptions | None) -> Any:
        fetched: list[Any] = []
        rebuild = flatten(fetches, fetched)
        if feed_dict is None:
            feed_dict = {}
        elif not isinstance(feed_dict, (dict, Mapping)):
            raise InvalidArgumentError(f"feed_dict must map tensors to values; got a {type(feed_dict).__qualname__}.")
        pairs = [pair for key, value in list(feed_dict.items()) for pair in feed_pairs(key, value)]
        request = self._request([key for key, _ in pairs], fetched, _flat(targets))
        results = request.plan.run(job, request.convert([value for _, value in pairs]), options)
        return request.shape_results(rebuild, results)

    def _request(self, feeds: Sequence[Any], fetches: Sequence[Any], targets: Sequence[Any]) -> Request:
        runtime = self._runtime
        graph = runtime.graph
        key = (
            _names(graph, feeds, "The feed"),
            _names(graph, fetches, "The fetch"),
            _names(graph, targets, "The target"),
        )
        request: Request | None = runtime.plans.get(key)
        if request is None:
            request = runtime.plans.setdefault(key, Request(runtime, feeds, fetches, targets, self._check_shapes))
        return request


def _flat(targets: Any) -> list[Any]:
    leaves: list[Any] = []
    if targets is not None:
        flatten(targets, leaves)
    return leaves


def _names(graph: Graph, references: Iterable[Any], role: str) -> tuple[str, ...]:
    return tuple([name if type(name) is str else graph._element(name, role).name for name in references])
