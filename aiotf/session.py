"""Runs a graph: `Session`, and the callables that it makes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar, overload

from aiotf._calls.batch_layout import Layout
from aiotf._calls.batcher import Batcher
from aiotf._calls.batching import Batching, require_batching
from aiotf._calls.call import Call, Endpoint
from aiotf._calls.stats import Recorder
from aiotf._core.job import NO_OWNER, Job
from aiotf._core.lifetime import Closeable
from aiotf._core.threads import background
from aiotf._core.wakeup import wait
from aiotf._graph.graph import Graph
from aiotf._graph.lookup import fed_output
from aiotf._graph.operation import Operation, Output
from aiotf._loading.saved_model import ModelSource, Tags
from aiotf._loading.urls import require_local
from aiotf._ops.libraries import OpLibraries
from aiotf._saving.checkpoints import restore_checkpoint, save_checkpoint
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import Feed, RunOptions, RunPlan
from aiotf._util.messages import listing
from aiotf._util.missing_await import explains_missing_await
from aiotf._util.nest import feed_pairs, flatten
from aiotf._values.config import Config, parse_message
from aiotf._values.devices import Device
from aiotf._values.dtypes import Array
from aiotf.errors import InvalidArgumentError
from aiotf.executor import Executor, executor_or_default

__all__ = ["Session", "SessionCallable"]

_FULL_TRACE = 3

_Key = TypeVar("_Key")
_Result = TypeVar("_Result", covariant=True)
_Feeds: TypeAlias = Mapping[Any, Any] | None
_Fetch = TypeVar("_Fetch", bound=Output | str)
# Fetching by name gives an array, or None for an operation. With `Any` for that None, type checkers ask for no check.
_Fetched: TypeAlias = "Array | Any"


class Session(Closeable):
    """Runs a graph on worker threads, for any number of tasks, loops and threads at once.

    graph: the `Graph`. Operations may still be added to it.
    config: a `Config`, or a ConfigProto.
    target: "" for this process, or "grpc://host:port" for a TensorFlow cluster.
    executor: the workers that it runs on. By default, those that the process shares.
    check_shapes: False leaves a feed's shape to the ops that use it.

    Close it with `async with` or `aclose`.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        config: Any = None,
        target: str = "",
        executor: Executor | None = None,
        check_shapes: bool = True,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(
                f"graph must be an aiotf.Graph, not a {type(graph).__qualname__}. See Graph.from_graph_def."
            )
        executor = executor_or_default(executor)
        config = Config() if config is None else config
        self._attach(NativeSession(graph, executor._pool, config, target, "session"), executor, check_shapes)

    @classmethod
    @explains_missing_await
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
        """A session on a SavedModel's graph, with its variables restored.

        The arguments, the errors and cancelling are as for `Model.load`.
        """
        workers = executor_or_default(executor)
        source = ModelSource(path, tags, config, target, op_libraries)

        def load(job: Job) -> Session:
            return cls._adopt(source.open(job, workers._pool, "session").runtime, workers, check_shapes)

        job = Job(workers._pool, NO_OWNER, load)
        job.discard = lambda session: session._lifetime.abort()
        session: Session = await wait(job, timeout)
        return session

    @classmethod
    def _adopt(cls, runtime: NativeSession, executor: Executor, check_shapes: bool) -> "Session":
        session = cls.__new__(cls)
        session._attach(runtime, executor, check_shapes)
        return session

    def _attach(self, runtime: NativeSession, executor: Executor, check_shapes: bool) -> None:
        self._runtime = runtime
        self._executor = executor  # kept alive, since an executor closes when it is collected
        self._check_shapes = check_shapes
        self._lifetime = runtime.lifetime

    @property
    def graph(self) -> Graph:
        """The session's graph. A closed session has let go of it."""
        return self._runtime.graph

    # fmt: off
    @overload
    async def run(self, fetches: Output, feed_dict: _Feeds = ..., *,
                  targets: Any = ..., timeout: float | None = ..., options: Any = ...) -> Array: ...
    @overload
    async def run(self, fetches: Operation, feed_dict: _Feeds = ..., *,
                  targets: Any = ..., timeout: float | None = ..., options: Any = ...) -> None: ...
    @overload
    async def run(self, fetches: str, feed_dict: _Feeds = ..., *,
                  targets: Any = ..., timeout: float | None = ..., options: Any = ...) -> _Fetched: ...
    @overload
    async def run(self, fetches: list[_Fetch], feed_dict: _Feeds = ..., *,
                  targets: Any = ..., timeout: float | None = ..., options: Any = ...) -> list[_Fetched]: ...
    @overload
    async def run(self, fetches: Mapping[_Key, Output | str], feed_dict: _Feeds = ..., *,
                  targets: Any = ..., timeout: float | None = ..., options: Any = ...) -> dict[_Key, _Fetched]: ...
    @overload
    async def run(self, fetches: object, feed_dict: _Feeds = ..., *,
                  targets: Any = ..., timeout: float | None = ..., options: Any = ...) -> Any: ...
    # fmt: on

    async def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        timeout: float | None = None,
        options: Any = None,
    ) -> Any:
        """Compute `fetches`. The result has their structure, with an array for an output and None for an operation.

        fetches: outputs, operations or their names, in any nest of lists, tuples and dicts.
        feed_dict: values by tensor or name. They are read on a worker, so leave them unchanged until the call returns.
        targets: operations that are run too, for their effects.
        timeout: seconds from the call, time in the queue included, after which it is cancelled and raises
            `DeadlineExceededError`.
        options: a RunOptions, as a message or as bytes.

        Raises `NotFoundError` for an unknown name, `InvalidArgumentError` for a feed that is missing, misshapen or
        lossy, `OverloadedError` if the executor's queue is full, `ClosedError` after `aclose`, and the `aiotf.Error`
        of an op that fails. A cancelled caller resumes at once. A queued run then never starts, and a running one is
        stopped, perhaps after some of its writes.

            loss, _ = await session.run([loss_tensor, train_step], {x: rows, y: labels})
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

    # fmt: off
    @overload
    def make_callable(self, fetches: Output, feed_list: Iterable[Any] = ..., *,
                      targets: Any = ..., batching: Batching | None = ...) -> "SessionCallable[Array]": ...
    @overload
    def make_callable(self, fetches: Operation, feed_list: Iterable[Any] = ..., *,
                      targets: Any = ..., batching: Batching | None = ...) -> "SessionCallable[None]": ...
    @overload
    def make_callable(self, fetches: str, feed_list: Iterable[Any] = ..., *,
                      targets: Any = ..., batching: Batching | None = ...) -> "SessionCallable[_Fetched]": ...
    @overload
    def make_callable(self, fetches: list[_Fetch], feed_list: Iterable[Any] = ..., *,
                      targets: Any = ..., batching: Batching | None = ...) -> "SessionCallable[list[_Fetched]]": ...
    @overload
    def make_callable(self, fetches: Mapping[_Key, Output | str], feed_list: Iterable[Any] = ..., *, targets: Any = ...,
                      batching: Batching | None = ...) -> "SessionCallable[dict[_Key, _Fetched]]": ...
    @overload
    def make_callable(self, fetches: object, feed_list: Iterable[Any] = ..., *,
                      targets: Any = ..., batching: Batching | None = ...) -> "SessionCallable[Any]": ...
    # fmt: on

    def make_callable(
        self, fetches: Any, feed_list: Iterable[Any] = (), *, targets: Any = (), batching: Batching | None = None
    ) -> "SessionCallable[Any]":
        """Look up a run's names once, for calls that are faster than `run` and can be batched.

        fetches, targets: as for `run`.
        feed_list: the tensors that a call gives values for, in order.
        batching: a `Batching`, to join concurrent calls into one run. Its names are those of tensors.

        Raises `NotFoundError` for an unknown name, and `ClosedError` after `aclose`.

            add = session.make_callable(total, [x, y])
            result = await add(1, 2)
        """
        self._lifetime.require_open()
        fetched: list[Any] = []
        rebuild = flatten(fetches, fetched)
        feeds = [feed_list] if isinstance(feed_list, (str, Output, Operation)) else list(feed_list or ())
        return SessionCallable(self, self._request(feeds, fetched, _flat(targets)), rebuild, batching)

    async def save(self, prefix: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Write the variables and mutable tables as a TensorFlow checkpoint: PREFIX.index and PREFIX.data-*.

        prefix: such as "runs/step-100". Its folder is made, and an earlier checkpoint with that prefix is replaced.
        timeout: seconds from the call, after which it is cancelled and raises `DeadlineExceededError`.

        It waits for the runs that are writing state, and holds new ones back while it writes, so it is never half a
        step. A failure, a cancel or a crash leaves the earlier checkpoint or the new one. Raises
        `FailedPreconditionError` for a variable with no value yet, and `ResourceExhaustedError` if the disk is full.

            await session.save("runs/step-100")
            tf.train.load_checkpoint("runs/step-100").get_tensor("weights")
        """
        job = Job(background, self._lifetime, save_checkpoint, self._runtime, require_local("prefix", prefix))
        await wait(job, timeout)

    async def restore(self, prefix: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Give the variables and mutable tables their values from a checkpoint. They need no initializer then.

        prefix: as given to `save`, or to TensorFlow's `tf.compat.v1.train.Saver`.
        timeout: seconds from the call, after which it is cancelled and raises `DeadlineExceededError`.

        Raises `NotFoundError` if the checkpoint is missing or lacks a variable, `InvalidArgumentError` if it has one
        of another type or shape, and `DataLossError` if it is damaged. Nothing has changed then. A cancelled restore
        is made whole or not at all. It falls between runs, but for one that only reads and may block, as on a queue.
        """
        job = Job(background, self._lifetime, restore_checkpoint, self._runtime, require_local("prefix", prefix))
        await wait(job, timeout)

    async def list_devices(self, *, timeout: float | None = None) -> list[Device]:
        """The devices that the session can place operations on. On a cluster, those of every worker."""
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

    def _request(self, feeds: Sequence[Any], fetches: Sequence[Any], targets: Sequence[Any]) -> "ResolvedRun":
        runtime = self._runtime
        graph = runtime.graph
        key = (
            _names(graph, feeds, "The feed"),
            _names(graph, fetches, "The fetch"),
            _names(graph, targets, "The target"),
        )
        request: ResolvedRun | None = runtime.plans.get(key)
        if request is None:
            request = runtime.plans.setdefault(key, ResolvedRun(runtime, feeds, fetches, targets, self._check_shapes))
        return request


def _flat(targets: Any) -> list[Any]:
    leaves: list[Any] = []
    if targets is not None:
        flatten(targets, leaves)
    return leaves


def _names(graph: Graph, references: Iterable[Any], role: str) -> tuple[str, ...]:
    return tuple([name if type(name) is str else graph._element(name, role).name for name in references])


class ResolvedRun:
    """The `RunPlan` for one combination of feeds, fetches and targets. A fetched operation is run, and gives None."""

    def __init__(
        self,
        runtime: NativeSession,
        feeds: Sequence[Any],
        fetches: Sequence[Any],
        targets: Sequence[Any],
        check_shapes: bool,
    ) -> None:
        graph = runtime.graph
        fed = [fed_output(graph._store, feed) for feed in feeds]
        fetched = [graph._element(fetch, "The fetch") for fetch in fetches]
        run = [graph._element(target, "The target") for target in targets]
        run += [element for element in fetched if isinstance(element, Operation)]
        outputs = [element for element in fetched if isinstance(element, Output)]
        operations = dict.fromkeys(element.op if isinstance(element, Output) else element for element in run)
        self.plan = RunPlan(runtime, fed, outputs, list(operations))
        self.feeds = [Feed(output, check_shapes) for output in fed]
        self.output_names = [output.name for output in outputs]
        self._gaps = [position for position, element in enumerate(fetched) if isinstance(element, Operation)]

    def convert(self, values: Sequence[Any]) -> list[Array]:
        return list(map(Feed.convert, self.feeds, values))

    def shape_results(self, rebuild: Callable[[Iterator[Any]], Any], results: list[Any]) -> Any:
        for position in self._gaps:
            results.insert(position, None)
        return rebuild(iter(results))


class _PositionalEndpoint(Endpoint):
    holds: Sequence[Any] = ()

    def __init__(self, request: ResolvedRun, rebuild: Callable[[Iterator[Any]], Any]) -> None:
        super().__init__(request.plan, request.feeds, Recorder())
        self.pool = request.plan.runtime.pool
        self._request = request
        self._rebuild = rebuild

    def endpoint(self, name: None) -> Endpoint:
        return self

    def convert(self, inputs: tuple[Any, ...]) -> list[Array]:
        if len(inputs) != len(self.feeds):
            raise InvalidArgumentError(
                f"Expected {len(self.feeds)} values, for the feeds {listing(self.plan.feed_names)}; got {len(inputs)}."
            )
        return self._request.convert(inputs)

    def present(self, results: list[Array]) -> Any:
        return self._request.shape_results(self._rebuild, results)

    def enable_batching(self, batching: Batching) -> None:
        graph, names = self.plan.runtime.graph, self.plan.feed_names

        def position(reference: Any) -> int:
            name = fed_output(graph._store, reference).name
            if name not in names:
                raise InvalidArgumentError(f"Batching names {name!r}, but the feeds are {listing(names)}.")
            return names.index(name)

        outputs = [(f"The fetch {name!r}", graph[name].shape) for name in self._request.output_names]
        shared = {position(reference) for reference in batching.shared}
        pad_values = {position(reference): value for reference, value in batching.pad_values.items()}
        self.batcher = Batcher(self, Layout(self.feeds, outputs, shared, pad_values, {}), batching)


class SessionCallable(Generic[_Result]):
    """What `Session.make_callable` returns. It works for as long as its session is open."""

    def __init__(
        self, session: object, request: ResolvedRun, rebuild: Callable[[Iterator[Any]], Any], batching: Batching | None
    ) -> None:
        self._session = session  # kept alive, since a session closes when it is collected
        self._endpoint = _PositionalEndpoint(request, rebuild)
        if (settings := require_batching(batching)) is not None:
            self._endpoint.enable_batching(settings)

    async def __call__(self, *values: Any, timeout: float | None = None) -> _Result:
        """Run with one value for each of `feed_list`. `timeout`, the errors and cancelling are as for `Session.run`."""
        result: _Result = await wait(Call(self._endpoint, None, values), timeout)
        return result
