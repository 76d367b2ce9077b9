"""A SavedModel, called by its signatures."""

import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, overload

from aiotf._calls.batcher import LOOK_AHEAD_BATCHES
from aiotf._calls.batching import Batching, require_batching
from aiotf._calls.call import Call
from aiotf._calls.stats import Recorder, Stats
from aiotf._core.job import NO_OWNER, RUNNING, WAITING, Job
from aiotf._core.lifetime import Closeable, Lifetime
from aiotf._core.lock import LOCK
from aiotf._core.wakeup import wait
from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation, Output
from aiotf._loading.graph_source import GraphSource
from aiotf._loading.saved_model import ModelSource, Tags
from aiotf._loading.urls import require_local, require_location
from aiotf._model.call_info import OnCall, Report, reporter, require_on_call
from aiotf._model.map import Mapped, MapSettings, open_map
from aiotf._model.profile import Profile, profile_run
from aiotf._model.reloading import EndpointJob, Reload, Save, Versions
from aiotf._model.sequences.sequence import Sequence
from aiotf._model.signature import Signature, SignatureEndpoint, Signatures
from aiotf._model.version import Settings, load_version
from aiotf._model.warmup import require_warmup
from aiotf._ops.libraries import OpLibraries
from aiotf._optimize.optimizer import Precision, require_optimization
from aiotf._platform import monotonic
from aiotf._util.checks import require_count
from aiotf._util.missing_await import explains_missing_await
from aiotf._values.dtypes import Array
from aiotf.errors import DeadlineExceededError
from aiotf.executor import Executor, executor_or_default
from aiotf.session import Session

_Item = TypeVar("_Item")
_Items: TypeAlias = Iterable[_Item] | AsyncIterable[_Item]
_Outputs: TypeAlias = dict[str, Array]


class Model(Closeable):
    """A loaded model, for any number of tasks, loops and threads at once. Get one from `load` or `from_graph`."""

    _lifetime: Versions
    _recorder: Recorder
    _report: Report | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Use `await aiotf.Model.load(path)`.")

    @classmethod
    @explains_missing_await
    async def load(
        cls,
        path: str | os.PathLike[str],
        *,
        tags: Tags = None,
        config: Any = None,
        target: str = "",
        executor: Executor | None = None,
        batching: Batching | None = None,
        op_libraries: OpLibraries = (),
        warmup: Any = None,
        check_shapes: bool = True,
        diagnose: bool = True,
        optimize: bool = False,
        precision: Precision = "float32",
        on_call: OnCall | None = None,
        timeout: float | None = None,
    ) -> "Model":
        """Open a model, ready to serve. Close it with `async with` or `aclose`.

        path: a SavedModel, a folder of numbered versions of which the highest is taken, or a .keras or .h5 file.
            It may be an s3:// or gs:// URL.
        tags: which meta graph, as a list or with commas. By default the only one, or the one that serves.
        config: a `Config`, or a ConfigProto.
        target: "grpc://host:port" runs it on a TensorFlow cluster, which must see the same path.
        executor: the workers that it loads and runs on. By default, those that the process shares.
        batching: a `Batching`, to join concurrent calls into one run.
        op_libraries: paths of custom op libraries, or names of packages that hold some.
        warmup: inputs to run before the model is handed over: a dict or array, or a list of samples,
            each of which may be a (signature, inputs) tuple. "auto" replays the model's own warm-up requests,
            or else makes an input for each signature that writes no state.
        check_shapes: False leaves the shapes of inputs to the ops that use them.
        diagnose: refuse a model whose signatures are bound to fail.
        optimize: freeze the weights that no signature writes, and fold and fuse the ops around them. It costs memory
            and load time, and frozen weights no longer follow writes through `session`.
        precision: "bfloat16" also runs convolutions and matrix products in that type, and implies `optimize`.
        on_call: called with a `CallInfo` as each call of `predict` or `map` ends, in the caller's task.
        timeout: seconds from the call, after which it is cancelled and raises `DeadlineExceededError`.

        Raises `NotFoundError` for a missing path or op, `InvalidArgumentError` for a wrong setting or kind of file,
        `DataLossError` for damaged files, `FailedPreconditionError` for a model that cannot run here, and
        `UnavailableError` if a download fails. A cancelled caller resumes at once, and nothing is left open.

            async with await aiotf.Model.load("models/digits") as model:
                outputs = await model.predict({"pixels": rows})
        """
        source = ModelSource(path, tags, config, target, op_libraries)
        optimization = require_optimization(optimize, precision)
        return await cls._open(
            source, executor, batching, warmup, check_shapes, diagnose, optimization, on_call, timeout
        )

    @classmethod
    @explains_missing_await
    async def from_graph(
        cls,
        graph: "Graph | bytes | str | os.PathLike[str] | Any",
        *,
        inputs: Mapping[str, str | Output],
        outputs: Mapping[str, str | Output],
        defaults: Mapping[str, Any] | None = None,
        init: str | Operation | Iterable[str | Operation | Output] = (),
        config: Any = None,
        target: str = "",
        executor: Executor | None = None,
        batching: Batching | None = None,
        op_libraries: OpLibraries = (),
        warmup: Any = None,
        check_shapes: bool = True,
        diagnose: bool = True,
        optimize: bool = False,
        precision: Precision = "float32",
        on_call: OnCall | None = None,
        timeout: float | None = None,
    ) -> "Model":
        """Open a graph as a model with one signature.

        graph: a `Graph`, a GraphDef as bytes or a message, or the path or URL of a frozen graph or a TF1 checkpoint.
            For a checkpoint, give its .meta file or its prefix, and its variables are restored.
        inputs, outputs: names of your choice, each mapped to a tensor or a tensor's name.
        defaults: values for inputs that a call may leave out. A key is a name in `inputs`, or else a placeholder's.
        init: operations to run first, in order.

        The other arguments, the errors and cancelling are as for `load`.

            model = await aiotf.Model.from_graph(
                "model.ckpt.meta", inputs={"x": "x:0"}, outputs={"y": "y:0"}, defaults={"keep_prob": 1.0}
            )
        """
        source = GraphSource(graph, inputs, outputs, defaults, init, config, target, op_libraries)
        optimization = require_optimization(optimize, precision)
        return await cls._open(
            source, executor, batching, warmup, check_shapes, diagnose, optimization, on_call, timeout
        )

    @classmethod
    async def _open(
        cls,
        source: ModelSource,
        executor: Executor | None,
        batching: Batching | None,
        warmup: Any,
        check_shapes: bool,
        diagnose: bool,
        optimization: Precision | None,
        on_call: OnCall | None,
        timeout: float | None,
    ) -> "Model":
        workers = executor_or_default(executor)
        samples = require_warmup(warmup)
        require_on_call(on_call)
        batching = require_batching(batching)
        settings = Settings(workers, batching, samples, check_shapes, diagnose, Recorder(), optimization)

        def load(job: Job) -> Model:
            model = cls.__new__(cls)
            model._lifetime = Versions(load_version(job, source, settings), settings)
            model._recorder = settings.recorder
            model._report = None if on_call is None else reporter(on_call, model._lifetime)
            return model

        job = Job(workers._pool, NO_OWNER, load)
        job.discard = lambda model: model._lifetime.abort()
        model: Model = await wait(job, timeout)
        return model

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """What can be called, by name, in the version that serves now. Print it for each input and output."""
        return Signatures(self._lifetime.current.signatures)

    @property
    def session(self) -> Session:
        """The session of the version that serves now. A reload closes it."""
        return self._lifetime.current.session_for(self)

    @property
    def path(self) -> Path:
        """The folder, file or URL of the version that serves now, or "<graph>" for a graph in memory.

        For a URL, `str`, `name` and `parent` work, but nothing that reads files.
        """
        return self._lifetime.current.folder

    @property
    def tags(self) -> frozenset[str]:
        """The tags of the meta graph that was loaded, such as {"serve"}."""
        return self._lifetime.current.tags

    async def predict(
        self, inputs: Any = None, *, signature: str | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """Run a signature, and return its outputs by name, as arrays that are yours to keep.

        inputs: a dict by name, a table whose columns have those names, or a bare value if only one input is needed.
            Each is an array or nested lists. It is read on a worker, so leave it unchanged until the call returns.
        signature: its name. By default the only one, or else "serving_default", or else "default".
        timeout: seconds from the call, time in the queue included, after which it is cancelled and raises
            `DeadlineExceededError`.

        Raises `InvalidArgumentError` for an input that is missing, unknown, misshapen or lossy, `OverloadedError` if
        the executor's queue is full, `ClosedError` after `aclose`, and the `aiotf.Error` of an op that fails.
        A cancelled caller resumes at once. A queued call then never runs, and a running one is stopped, perhaps after
        some of its writes.

            outputs = await model.predict({"pixels": rows}, timeout=1.0)
            digits = outputs["probabilities"].argmax(axis=1)
        """
        call = Call(self._lifetime, signature, inputs)
        try:
            outputs: dict[str, Array] = await wait(call, timeout)
        except BaseException as error:
            self._recorder.count_failure(error)
            if self._report is not None:
                self._report(call, error)
            raise
        self._recorder.count_success()
        if self._report is not None:
            self._report(call, None)
        return outputs

    # fmt: off
    @overload
    def map(self, items: _Items[_Item], *, inputs: Callable[[_Item], Any], signature: str | None = ...,
            timeout: float | None = ..., read_ahead: int | None = ..., return_exceptions: Literal[False] = ...,
            ) -> Mapped[_Item, tuple[_Item, _Outputs]]: ...
    @overload
    def map(self, items: _Items[_Item], *, inputs: Callable[[_Item], Any], signature: str | None = ...,
            timeout: float | None = ..., read_ahead: int | None = ..., return_exceptions: bool,
            ) -> Mapped[_Item, tuple[_Item, _Outputs | Exception]]: ...
    @overload
    def map(self, items: _Items[Any] = ..., *, inputs: _Items[Any] | None = ..., signature: str | None = ...,
            timeout: float | None = ..., read_ahead: int | None = ..., return_exceptions: Literal[False] = ...,
            ) -> Mapped[Any, _Outputs]: ...
    @overload
    def map(self, items: _Items[Any] = ..., *, inputs: _Items[Any] | None = ..., signature: str | None = ...,
            timeout: float | None = ..., read_ahead: int | None = ..., return_exceptions: bool,
            ) -> Mapped[Any, _Outputs | Exception]: ...
    # fmt: on

    def map(
        self,
        items: _Items[Any] | None = None,
        *,
        inputs: Any = None,
        signature: str | None = None,
        timeout: float | None = None,
        read_ahead: int | None = None,
        return_exceptions: bool = False,
    ) -> Mapped[Any, Any]:
        """`predict` on each item, concurrently, with the results in order. Use it with `async with`.

        items: a sync or async iterable of any length, or a table, whose items are its rows.
        inputs: a plain function that makes a call's inputs of an item. The results are then `(item, outputs)` pairs.
            Without it, each item is the inputs of a call, and each result its outputs.
        signature: as for `predict`. If it writes state, the calls run one at a time, each when its result is asked for.
        timeout: seconds for each call.
        read_ahead: the most items that are read and not yet answered. By default four batches, or two for each worker.
        return_exceptions: give a call's error in place of its outputs. Otherwise it is raised at that call's turn.

        Cancelling the wait for a result loses nothing. Leaving the block stops the calls that remain, and
        `results.unanswered` then lists the items that were read and never given back.

            async with model.map(messages, inputs=lambda message: message.pixels) as results:
                async for message, outputs in results:
                    await message.reply(outputs["digit"])
        """
        if items is None:  # programs may still call it as `map(inputs=iterable)`, the argument's first name
            items, inputs = inputs, None
        versions = self._lifetime
        if read_ahead is None:
            batching = versions.settings.batching
            most_calls = max(2 * versions.pool.workers, 4 * batching.max_size if batching else 0)
            # Padded calls are grouped by size, and it takes many to fill a batch of each.
            to_fill_groups = LOOK_AHEAD_BATCHES * batching.max_size if batching and batching.pad_values else 0
        else:
            most_calls, to_fill_groups = require_count("read_ahead", read_ahead, 1), 0
        most_small_calls = max(most_calls, to_fill_groups)
        settings = MapSettings(inputs, signature, timeout, most_calls, most_small_calls, return_exceptions)
        return open_map(self, versions, self._report, items, settings)

    def sequence(self, state: Mapping[str, str]) -> Sequence:
        """Begin a sequence of calls that pass state on, such as a decoder's cache. Use it with `async with`.

        state: input name -> the name of the output that feeds it at the next step, in any of the signatures.
            Those outputs are kept and not returned. Until one is, its input is the signature's default or else zeros,
            of one row, with length 0 on any other unknown axis.

        The sequence stays on the version that serves now, and is closed with the model. With `batching=`, steps of
        different sequences share batches. It raises `InvalidArgumentError` for a name that no signature has or an
        output that cannot feed its input, and `ClosedError` if the model is closed.
        """
        return Sequence._open(self, self._lifetime, self._report, state)

    async def profile(
        self, inputs: Any = None, *, signature: str | None = None, timeout: float | None = None
    ) -> Profile:
        """Run a signature twice, outside any batch, and return the time that each op took in the second run.

        The arguments, the errors and cancelling are as for `predict`. A signature that writes state writes it twice.
        """
        profile: Profile = await wait(EndpointJob(self._lifetime, signature, profile_run, inputs), timeout)
        return profile

    async def can_batch(self, inputs: Any, *, signature: str | None = None, timeout: float | None = None) -> bool:
        """Whether the rows of `inputs`, given to `predict` together, get the answers that they would get singly.

        It makes the checks that `batching=` makes, for a program that forms batches of its own.
        The arguments, the errors and cancelling are as for `predict`.
        """
        answer: bool = await wait(EndpointJob(self._lifetime, signature, SignatureEndpoint.can_batch, inputs), timeout)
        return answer

    async def reload(self, path: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> None:
        """Load and warm up a new version with this model's settings, switch to it, and let the old one drain.

        path: as for `load`. By default the last one given, where a higher version may have appeared.
        timeout: seconds from the call. Before the switch it raises `DeadlineExceededError`, and after that it returns.

        No call fails for it. It raises what `load` raises, and `FailedPreconditionError` if a signature that runs now
        could not. If it fails or is cancelled before the switch, the old version goes on serving. Writes to the old
        version's variables and tables are discarded, with a warning in the log unless they were saved.
        Open sequences keep the old version until the last of them is closed, and this does not wait for that.
        """
        job = Reload(self._lifetime, None if path is None else require_location("path", path))
        retired: Lifetime = await wait(job, timeout)
        if not retired.closing:  # open sequences keep it, and they may last for hours
            return
        with contextlib.suppress(DeadlineExceededError):  # the switch is made, and the old version drains anyway
            await retired.wait_freed(None if job.deadline is None else job.deadline - monotonic())

    async def save(self, folder: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Write a SavedModel with the variables and tables as they are now, and with the model's assets.

        folder: a local path that does not exist yet. The folders above it are made.
        timeout: seconds from the call, after which it is cancelled and raises `DeadlineExceededError`.

        It waits for the calls that are writing state, and holds new ones back while it writes, so it is never half a
        step. Other calls go on. The folder appears whole or not at all, also after a cancel or a crash. Raises
        `AlreadyExistsError` if the folder exists, and `ResourceExhaustedError` if the disk is full.

            await model.predict(batch, signature="train")
            await model.save("models/2")
        """
        await wait(Save(self._lifetime, require_local("folder", folder)), timeout)

    def stats(self) -> Stats:
        """Counts and times of `predict`, `map` and the steps of sequences, across reloads."""
        with LOCK:
            jobs = [job for lifetime in self._lifetime.children for job in lifetime.jobs]
            states = Counter(job.state for job in jobs if isinstance(job, Call))
            sequences = sum(len(version.children) for version in self._lifetime.children)
        return self._recorder.stats(states[WAITING], states[RUNNING], sequences)

    def __repr__(self) -> str:
        state = "closed" if self._lifetime.closing else "open"
        return f"<aiotf.Model {str(self.path)!r} signatures={list(self.signatures)} {state}>"
