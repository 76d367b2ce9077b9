"""A set of feeds, fetches and targets: resolved once, run many times."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

from aiotf._core.job import Job
from aiotf._graph.analysis import RunElements, read_program
from aiotf._graph.operation import Operation, Output
from aiotf._program import kinds
from aiotf._program.program import Program
from aiotf._program.traits import Traits, traits_of
from aiotf._session.loop_pool import LoopPoolUser
from aiotf._session.native_session import NativeSession
from aiotf._session.step import INLINE, ON_THIS_THREAD, USUAL_POOL, Step
from aiotf._session.trace import with_users_names
from aiotf._session.tuner import Tuner, size_class
from aiotf._stopping import queue_nodes
from aiotf._stopping.flag import stopped
from aiotf._stopping.means import Means, StoppableRun, make_stoppable
from aiotf._stopping.names import with_original_names
from aiotf._stopping.timer import run_within
from aiotf._util.messages import listing
from aiotf._values import protos
from aiotf._values.convert import check_shape, to_array
from aiotf._values.dtypes import NUMPY_DTYPES, Array, DType, Shape, numpy_dtype
from aiotf._values.tensors import require_readable
from aiotf.errors import Error, InvalidArgumentError
from aiotf.native import BorrowedBuffer, buffer_bytes, new_buffer


class Feed:
    """What one fed tensor accepts."""

    __slots__ = ("_accepted_shape", "_checks_shape", "dtype", "label", "shape")

    def __init__(self, output: Output, check_shapes: bool, label: str = "") -> None:
        self.label = label or f"The feed {output.name!r}"
        self.dtype: DType = output.dtype
        self.shape: Shape = output.shape
        self._checks_shape = check_shapes
        self._accepted_shape: tuple[int, ...] | None = None

    def convert(self, value: Any) -> Array:
        array = to_array(value, self.dtype, self.label)
        shape = array.shape
        if shape != self._accepted_shape and self._checks_shape:
            check_shape(shape, self.shape, self.label)
            self._accepted_shape = shape
        return array


class RunOptions:
    """The caller's options for one run, and the metadata that came back."""

    def __init__(self, message: Any, wants_metadata: bool) -> None:
        self.message = message
        self.wants_metadata = wants_metadata
        self.metadata = b""


class RunPlan:
    """Stopping a run's job stops the run, by the `Means` that the first run chooses.

    A plan holds addresses and not the graph, so that a closed session's callables keep nothing native alive.
    """

    def __init__(
        self,
        runtime: NativeSession,
        feeds: Sequence[Output],
        fetches: Sequence[Output],
        targets: Sequence[Operation],
    ) -> None:
        self.feed_names = [feed.name for feed in feeds]
        self.fetch_names = [fetch.name for fetch in fetches]
        self._feed_dtypes = [feed.dtype for feed in feeds]
        if len(set(feeds)) < len(feeds):
            twice = next(name for name in self.feed_names if self.feed_names.count(name) > 1)
            raise InvalidArgumentError(f"{twice!r} is fed more than once.")
        for fetch in fetches:
            require_readable(fetch.dtype, f"The fetch {fetch.name!r}")
        self.runtime = runtime
        self._restores = runtime.write_gate.restores  # at hand, since every run looks at it
        # TensorFlow refuses to fetch what is fed, so those fetches are answered here: (position, feed).
        self._echoes = [(position, feeds.index(fetch)) for position, fetch in enumerate(fetches) if fetch in feeds]
        self._feeds = [feed._port for feed in feeds]
        self._fetches = [fetch._port for fetch in fetches if fetch not in feeds]
        self._targets = [target._pointer for target in targets]
        self._traits: Traits | None = None
        # The first run sets these, and `_step` last.
        self._step: Step | None = None
        self._means = Means.NONE
        self._writes_saved_state = False
        self._pool: int | None = None  # None leaves it to the tuners
        self._options: BorrowedBuffer | None = None
        self._tuners: dict[int, Tuner] = {}
        self._loop_pool: LoopPoolUser | None = None
        self._keeping_steps: dict[frozenset[int], Step] = {}

    def program(self) -> Program:
        """What a run executes, without its weights. It is read anew each time."""
        run = self.elements()
        return read_program(run.roots, run.feeds)

    def traits(self) -> Traits:
        if self._traits is None:
            self._traits = traits_of(self.program(), self.fetch_names)
        return self._traits

    def for_feeds(self, arrays: Sequence[Array]) -> "RunPlan":
        """The plan that really runs these feeds. A subclass may leave some to another."""
        return self

    def run(
        self, job: Job, arrays: Sequence[Array], options: RunOptions | None = None, keep: frozenset[int] | None = None
    ) -> list[Array]:
        """The fetches for feeds that `Feed.convert` has passed.

        With `keep`, resident feeds are not copied, and the fetches at those positions may be resident (`resident.py`).
        """
        try:
            step = self._step or self._prepare()
            if self._writes_saved_state or self._restores:
                gate, traits, writes = self.runtime.write_gate, self.traits(), self._writes_saved_state
                if gate.must_enter(job, traits, writes):
                    with gate.running(job, traits, writes):
                        return RunPlan.run(self, job, arrays, options, keep)
            if keep is not None:
                step = self._keeping_steps.get(keep) or self._prepare_keeping(step, keep)
            if job.stopped:
                raise stopped()
            if self._pool is not None or options is not None:
                results = self._run_untuned(job, step, arrays, options)
            else:
                size = size_class(arrays)
                tuner = self._tuners.get(size) or self._tuners.setdefault(size, Tuner())
                session = self.runtime.pointer
                if tuner.runs_until_trial > 0:
                    tuner.runs_until_trial -= 1
                    results = step.run(session, arrays, ON_THIS_THREAD if tuner.inline else None, None, job.on_stop)
                else:
                    inline, start = tuner.next_trial_is_inline(), perf_counter()
                    results = step.run(session, arrays, ON_THIS_THREAD if inline else None, None, job.on_stop)
                    tuner.record(inline, perf_counter() - start)
        except Error as error:
            raise self._as_users_error(job, error) from None
        for position, feed in self._echoes:
            results.insert(position, arrays[feed].astype(NUMPY_DTYPES[self._feed_dtypes[feed]], order="C"))
        return results

    def _as_users_error(self, job: Job, error: Error) -> Error:
        if job.stopped:
            # A caller that cancelled has left. One that still waits has lost its run to a close.
            return job.refusal()
        message = str(error)
        if queue_nodes.PREFIX in message and "frames" in message:
            _, fetches, targets = self.elements()
            names = [*(fetch.name for fetch in fetches), *(target.name for target in targets)]
            return InvalidArgumentError(
                f"One of {listing(names)} is inside a while loop. Only the results of a loop can be fetched."
            )
        original = with_original_names(message)
        return error if original == message else type(error)(original)

    def _run_untuned(self, job: Job, step: Step, arrays: Sequence[Array], options: RunOptions | None) -> list[Array]:
        if not self._fetches and not self._targets:
            return []
        if options is None:
            # Other jobs have a better use for the other CPUs.
            if self._loop_pool is not None and len(self.runtime.pool.running) == 1:
                return self._loop_pool.run(arrays, lambda chosen: self._run_step(job, step, arrays, chosen, None, 0))
            return self._run_step(job, step, arrays, self._options, None, 0)
        message = options.message
        if not message.inter_op_thread_pool and self._pool is not None:
            # TensorFlow does not watch its timeout for a run on the calling thread.
            unwatched = self._pool == INLINE and message.timeout_in_ms and self._means is not Means.FLAG_IN_LOOPS
            message.inter_op_thread_pool = self.runtime.wide_pool if unwatched else self._pool
        buffer = BorrowedBuffer(message.SerializeToString())
        if not options.wants_metadata:
            return self._run_step(job, step, arrays, buffer, None, message.timeout_in_ms)
        with new_buffer() as metadata:
            results = self._run_step(job, step, arrays, buffer, metadata, message.timeout_in_ms)
            options.metadata = with_users_names(buffer_bytes(metadata))
        return results

    def _run_step(
        self,
        job: Job,
        step: Step,
        arrays: Sequence[Array],
        options: BorrowedBuffer | None,
        metadata: int | None,
        timeout_ms: int,
    ) -> list[Array]:
        runtime = self.runtime
        if self.traits().blocks:
            job.expect_blocking()
        if self._means is Means.FLAG_IN_LOOPS and (timeout_ms := timeout_ms or runtime.timeout_ms) > 0:
            return run_within(timeout_ms, partial(step.run, runtime.pointer, arrays, options, metadata), job.on_stop)
        return runtime.run(job, step, arrays, options, metadata, self._means is Means.QUEUE)

    def elements(self) -> RunElements:
        """The feeds, fetches and targets as they were given, and not their stoppable copies."""
        store = self.runtime.graph._store
        return RunElements(
            [Output(Operation(store, port.operation), port.index) for port in self._feeds],
            [Output(Operation(store, port.operation), port.index) for port in self._fetches],
            [Operation(store, pointer) for pointer in self._targets],
        )

    def _prepare(self) -> Step:
        runtime = self.runtime
        runtime.open()
        for dtype in self._feed_dtypes:
            numpy_dtype(dtype)
        traits, run = self.traits(), StoppableRun(self.elements())
        if runtime.takes_new_nodes:
            run = make_stoppable(
                runtime.graph._store, run.elements, traits, runtime.is_on_local_cpus(), runtime.stop_nodes
            )
        self._means = run.means
        writers = filter(kinds.writes, traits.op_types) if traits.writer else ()
        self._writes_saved_state = any(map(kinds.writes_saved_state, writers))
        self._pool = self._choose_pool(traits)
        if self._pool:
            self._options = BorrowedBuffer(protos.RunOptions(inter_op_thread_pool=self._pool).SerializeToString())
        if self._means is Means.FLAG_IN_LOOPS and runtime.loop_pool:
            self._loop_pool = LoopPoolUser(runtime.loop_pool)
        self._step = Step(*run.elements, run.flag)
        return self._step

    def _prepare_keeping(self, step: Step, keep: frozenset[int]) -> Step:
        """The step does not fetch what is fed, so its positions are not the plan's."""
        echoed = {position for position, _ in self._echoes}
        fetched = [position for position in range(len(self._fetches) + len(echoed)) if position not in echoed]
        places = frozenset(place for place, position in enumerate(fetched) if position in keep)
        return self._keeping_steps.setdefault(keep, step.keeping(places))

    def _choose_pool(self, traits: Traits) -> int | None:
        """A loop or a blocked op may keep its thread for good, so it should not take one that other runs need."""
        runtime = self.runtime
        if traits.blocks:
            # Not inline, or the rest of a blocked run would execute on the thread of the run that unblocks it.
            holds_thread = any(map(kinds.holds_thread, traits.op_types))
            return runtime.wide_pool or (INLINE if holds_thread and runtime.can_run_inline else USUAL_POOL)
        if traits.loops:
            # A function may run as one kernel. A loop in it would keep an inline run from ever waiting on its queue.
            starts_waiting = runtime.can_run_inline and not traits.calls_functions
            return INLINE if starts_waiting or self._means is Means.FLAG_IN_LOOPS else runtime.wide_pool
        return None if runtime.can_run_inline and (self._fetches or self._targets) else USUAL_POOL
