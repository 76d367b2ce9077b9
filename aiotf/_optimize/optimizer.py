"""Gives a version's signatures optimized plans, where those can be made and answer as the plain ones do."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from aiotf._calls.call import Endpoint
from aiotf._core.job import Job
from aiotf._optimize.answers import TOLERANCES, difference
from aiotf._optimize.draft import Draft
from aiotf._optimize.installing import Installed, read_variables, read_with_shapes
from aiotf._optimize.measuring import Budget, is_faster, measure
from aiotf._optimize.onednn import KERNELS, cpu_has_bfloat16, onednn_is_on, onednn_kernels_pay
from aiotf._optimize.passes.bfloat16 import use_bfloat16
from aiotf._optimize.passes.check_magnitudes import check_magnitudes
from aiotf._optimize.passes.check_sizes import check_sizes
from aiotf._optimize.passes.freeze import freezing
from aiotf._optimize.passes.onednn_kernels import use_onednn_kernels
from aiotf._optimize.pipeline import BEFORE_FREEZING, FLATTENING, FOLDING
from aiotf._optimize.plan import OptimizedPlan
from aiotf._optimize.reading import read_draft
from aiotf._optimize.rules import PassFailed, run_passes
from aiotf._optimize.seeds import Seeds
from aiotf._optimize.threads import ThreadChooser, has_small_layers, may_copy
from aiotf._optimize.trials import Offer, faster_offers, offers_for_one_thread, trials_for
from aiotf._optimize.twins import fingerprint
from aiotf._platform.memory import release_free_memory
from aiotf._program.kinds import VARIABLES, is_random
from aiotf._program.writes import storage_of, written_variables
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._util.messages import listing
from aiotf._values.dtypes import Array
from aiotf.errors import ClosedError, Error, InvalidArgumentError

Precision: TypeAlias = Literal["float32", "bfloat16"]
Example: TypeAlias = tuple[list[Array], list[Array]]  # a run's feeds, and the plain signature's results

_logger = logging.getLogger("aiotf")
_BFLOAT16_ROUNDING = 2e-2  # or batching would take it for rows that mix

_NOTHING_TO_DO = "it has nothing to freeze or fold"


def require_optimization(optimize: Any, precision: Any) -> Precision | None:
    """The precision to optimize for, or None for a model that runs as it is."""
    if not isinstance(optimize, bool):
        raise InvalidArgumentError(f"optimize must be True or False, not {optimize!r}.")
    if not isinstance(precision, str) or precision not in TOLERANCES:
        raise InvalidArgumentError(f"precision must be 'float32' or 'bfloat16', not {precision!r}.")
    return "bfloat16" if precision == "bfloat16" else "float32" if optimize else None


class Subject(NamedTuple):
    """A signature to optimize."""

    name: str
    endpoint: Endpoint
    outputs: dict[str, str]  # the name of each output's tensor
    has_samples: bool
    # Each step runs the plain signature. The second raises an `Error`, which says why, when it has no more.
    given_examples: Iterator[Example]
    made_examples: Iterator[Example]


class _StaysPlain(Exception):
    """Its message is the cause, as a clause that follows "since"."""


class Optimizer:
    """For one version, on a worker. `roots` names the nodes that any signature fetches, even one that is not served."""

    def __init__(self, runtime: NativeSession, folder: Path, roots: list[str], job: Job, precision: Precision) -> None:
        self._job, self._runtime, self._folder, self._roots, self._precision = job, runtime, folder, roots, precision
        self._only_cpus = self._onednn = self._chose_plain = False
        self._no_bfloat16 = ""
        self._budget = Budget(job)
        self._stored: set[str] = set()
        self._seeds = Seeds(job, runtime, [])  # of the signature that is being optimized
        self._done: list[str] = []
        self._plain: dict[str, list[str]] = {}  # the names of signatures, by cause
        self._faultless = {_NOTHING_TO_DO}  # causes that are no fault, provided that some other signature is optimized

    def run(self, subjects: list[Subject], is_remote: bool) -> None:
        if is_remote:
            self._leave(subjects, "it is on a remote target")
        else:
            self._choose_kernels()
            for subject in subjects:
                if side_effect := subject.endpoint.plan.traits().side_effect:
                    self._leave([subject], side_effect)
                    self._faultless.add(side_effect)
            self._optimize_all([subject for subject in subjects if not subject.endpoint.plan.traits().side_effect])
            release_free_memory()
        self._log()

    def _choose_kernels(self) -> None:
        self._only_cpus = all(device.type == "CPU" for device in self._runtime.list_devices(self._job))
        self._onednn = self._only_cpus and onednn_kernels_pay()
        if self._precision == "bfloat16" and not (self._only_cpus and onednn_is_on() and cpu_has_bfloat16()):
            self._no_bfloat16 = "it needs oneDNN and no GPU" if cpu_has_bfloat16() else "the CPU lacks its instructions"
            self._precision = "float32"

    def _optimize_all(self, subjects: list[Subject]) -> None:
        # Signatures that compute the same, as the two of a Keras export do, share one plan.
        groups: dict[bytes, tuple[Draft, list[Subject]]] = {}
        graph = self._runtime.graph
        try:
            fed = [feed.op for subject in subjects for feed in subject.endpoint.plan.elements().feeds]
            model, shapes = read_with_shapes([*fed, *(graph[name] for name in self._roots if name in graph)])
            storages = written_variables(model, list(model.nodes.values()))
            written = {x.name for x in model.nodes.values() if x.op in VARIABLES and storage_of(x) in storages}
            for subject in subjects:
                draft = read_draft(model, shapes, subject.endpoint.plan.feed_names, list(subject.outputs.values()))
                draft.only_cpus = self._only_cpus
                run_passes(draft, FLATTENING)
                first, twins = groups.setdefault(fingerprint(draft), (draft, []))
                twins.append(subject)
                if first is not draft:
                    draft.clear()
        except Exception as error:
            self._leave(subjects, self._cause(error))
            return
        for draft, twins in groups.values():
            try:
                self._optimize(draft, twins, written)
            except Exception as error:
                self._leave(twins, self._cause(error))
            finally:
                draft.clear()

    def _optimize(self, draft: Draft, twins: list[Subject], written: set[str]) -> None:
        job, runtime, frozen_bytes = self._job, self._runtime, list[int]()

        def read(names: Sequence[str]) -> list[Array]:
            arrays = read_variables(job, runtime, names)
            frozen_bytes.extend(array.nbytes for array in arrays)
            return arrays

        changed_by = run_passes(draft, [*BEFORE_FREEZING, freezing(written, read), *FOLDING])
        if set(changed_by) <= {"check_claims"} and not any(node.op in KERNELS for node in draft.nodes()):
            raise _StaysPlain(_NOTHING_TO_DO)
        # The twins also share the plain plan to fall back on. It is the one that the examples have made warm.
        first = next((twin for twin in twins if twin.has_samples), twins[0])
        plain, examples = first.endpoint.plan, self._examples(first, twins)
        self._hold_draws(draft, plain, examples[0][0], written)
        is_copyable = may_copy(runtime, draft)
        kernels, tries_one_thread = self._name_kernels(draft, examples[0][0], is_copyable)
        installed = Installed(job, runtime, draft, self._stored)
        threads = ThreadChooser(installed.plan)
        plan = OptimizedPlan(plain, installed.plan, threads if is_copyable else None)
        try:
            worst, sample = self._compare(installed.plan, examples, first)
            if tries_one_thread and self._prefers_one_thread(threads, examples, first, sample):
                kernels += ", with each op on one thread"
            gains = measure(job, self._budget, plain, plan, sample)
            self._seeds.rewind()  # or the callers' draws would depend on how many runs were timed
            if gains.is_slower:
                self._faultless.add(cause := f"it was no faster when optimized {kernels}: {gains}")
                self._chose_plain = True
                raise _StaysPlain(cause)
        except (Error, _StaysPlain):
            installed.discard(job)
            raise
        for twin in twins:
            twin.endpoint.plan = plan
            if self._precision == "bfloat16":
                twin.endpoint.rounding = _BFLOAT16_ROUNDING
        shared = f" ({installed.shared_bytes / 1e6:,.1f} MB shared with another)" if installed.shared_bytes else ""
        self._done.append(
            f"Optimized {listing(twin.name for twin in twins)} {kernels}: froze {sum(frozen_bytes) / 1e6:,.1f} MB"
            f"{shared}, outputs moved by {worst:.1g} of their range, and {gains}."
        )

    def _prefers_one_thread(
        self, threads: ThreadChooser, examples: list[Example], subject: Subject, sample: list[Array]
    ) -> bool:
        with self._budget.spending():
            threads.make_copy(self._job, sample)
            if threads.copy is None or not is_faster(self._job, threads.plan, threads.copy, sample):
                return False
        self._compare(threads.copy, examples, subject)
        threads.most_elements = sum(array.size for array in sample)
        return True

    def _name_kernels(self, draft: Draft, sample: list[Array], is_copyable: bool) -> tuple[str, bool]:
        """Run the passes that follow the folding. Returns what they chose, and whether that was for one thread."""
        chosen, is_narrow = f"in {self._precision} without oneDNN", self._precision == "bfloat16"
        for_one_thread = False

        def choose(offers: list[Offer]) -> list[Offer]:
            nonlocal chosen, for_one_thread
            trials = trials_for(draft, sample, offers)
            for_one_thread = (
                is_copyable and self._budget.left() > 0 and has_small_layers([trial.work for trial in trials])
            )
            if is_narrow:
                taken = offers
            elif for_one_thread:
                taken = offers_for_one_thread(trials)
            else:
                taken = faster_offers(self._job, self._runtime, self._budget, trials)
            chosen = f"in {self._precision} with oneDNN for {len(taken)} of {len(offers)} layers"
            return taken

        def choose_kernels(draft: Draft) -> None:
            use_onednn_kernels(draft, choose)

        passes = [choose_kernels] * self._onednn + [check_magnitudes] + [use_bfloat16] * is_narrow + [check_sizes]
        run_passes(draft, passes)
        return chosen, for_one_thread

    def _examples(self, first: Subject, twins: list[Subject]) -> list[Example]:
        try:
            return [example for twin in twins for example in twin.given_examples] or [next(first.made_examples)]
        except Error as error:
            raise _StaysPlain(f"it needs a sample in warmup= to be checked on ({_first_line(error)})") from None

    def _hold_draws(self, draft: Draft, plain: RunPlan, feeds: list[Array], written: set[str]) -> None:
        """Have every run of the check draw the same random numbers. The signature writes no variable but its seeds."""
        random_ops = sorted(filter(is_random, plain.traits().op_types))
        handles = [node for node in draft.nodes() if random_ops and node.op == "VarHandleOp" and node.name in written]
        names = [node.name for node in handles if node.attr("dtype").numpy.kind in "iu"]
        self._seeds = Seeds(self._job, self._runtime, names)
        if random_ops:
            # An op that holds its own state cannot be rewound. If it is seeded, its copy would repeat the draws that
            # the original has made, and so pass for exact.
            first, second = (self._seeds.run(plain, feeds) for _ in range(2))
            if any(difference(*pair, "float32") for pair in zip(first, second, strict=True)):
                raise _StaysPlain(f"its op {random_ops[0]} makes its answers random, so they cannot be checked")

    def _compare(self, fast: RunPlan, examples: list[Example], subject: Subject) -> tuple[float, list[Array]]:
        """The largest difference, and the first feeds that `fast` answered.

        An example may fail a check in the run, as a row of padding or a waveform that is too short can. If all of
        them do, made inputs take their place.
        """
        worst, answered, failure, tolerance = 0.0, list[list[Array]](), "", TOLERANCES[self._precision]
        while not answered:
            for feeds, results in examples:
                try:
                    answers = self._seeds.run(fast, feeds)
                except Error as error:
                    failure = failure or self._cause(error)
                    continue
                answered.append(feeds)
                results = self._seeds.run(subject.endpoint.plan, feeds) if self._seeds else results
                for name, plain, optimized in zip(subject.outputs, results, answers, strict=True):
                    if (worst := max(worst, difference(plain, optimized, self._precision))) > tolerance:
                        raise _StaysPlain(f"its output {name!r} differed when optimized, by {worst:.1g} of its range")
            try:
                examples = [] if answered else [next(subject.made_examples)]
            except (Error, StopIteration):
                raise _StaysPlain(failure) from None
        return worst, answered[0]

    def _cause(self, error: Exception) -> str:
        """No graph is refused for being one that the passes cannot handle."""
        if self._job.stopped:
            raise ClosedError(f"Loading {self._folder} was stopped.") from None
        if isinstance(error, _StaysPlain):
            return str(error)
        _logger.debug("Optimizing %s failed.", self._folder, exc_info=error)
        what, cause = (error, error.__cause__) if isinstance(error, PassFailed) else ("optimizing it failed", error)
        return f"{what} ({_first_line(cause)})"

    def _leave(self, subjects: Iterable[Subject], cause: str) -> None:
        for subject in subjects:
            self._plain.setdefault(cause, []).append(subject.name)

    def _log(self) -> None:
        sentences = [f"Not in bfloat16, since {self._no_bfloat16}."] if self._no_bfloat16 else []
        sentences += self._done
        sentences += [f"Left {listing(names)} as saved, since {cause}." for cause, names in self._plain.items()]
        as_asked = (self._done or self._chose_plain) and not self._no_bfloat16 and self._plain.keys() <= self._faultless
        level = logging.INFO if as_asked else logging.WARNING
        _logger.log(level, "%s: %s", self._folder, " ".join(sentences) or "It has no signature to optimize.")


def _first_line(error: object) -> str:
    """Quoted, since TensorFlow's messages hold the names of nodes and the values of inputs."""
    line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]!r}"
