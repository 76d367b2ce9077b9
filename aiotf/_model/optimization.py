"""Gives a version's signatures optimized plans, where those can be made and answer as the plain ones do."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from aiotf._core.job import Job
from aiotf._graph.operation import Operation, Output
from aiotf._loading.initialization import INIT_SIGNATURE
from aiotf._loading.saved_model import Opened
from aiotf._model.optimized_answers import TOLERANCES, Example, difference, made_example
from aiotf._model.signature import SignatureEndpoint, components
from aiotf._optimize.draft import Draft
from aiotf._optimize.installing import add_draft, add_read, read_with_shapes
from aiotf._optimize.onednn import OneDnnPlan, cpu_has_bfloat16, onednn_is_on, onednn_kernels_pay
from aiotf._optimize.passes.freeze import freezable_variables
from aiotf._optimize.passes.store_weights import store_weights
from aiotf._optimize.pipeline import fingerprint, flatten, optimize
from aiotf._program.references import Reference, node_of
from aiotf._program.writes import written_variables
from aiotf._session.plan import RunPlan
from aiotf._util.memory import release_free_memory
from aiotf._util.messages import listing
from aiotf._values.dtypes import Array
from aiotf.errors import ClosedError, Error, InvalidArgumentError

Precision: TypeAlias = Literal["float32", "bfloat16"]

_logger = logging.getLogger("aiotf")
_scope_numbers = itertools.count()
_BFLOAT16_ROUNDING = 2e-2  # or batching would take it for rows that mix

_NOTHING_TO_DO = "it has nothing to freeze or fold"


def require_optimization(optimize: Any, precision: Any) -> Precision | None:
    """The precision to optimize for, or None for a model that runs as it is."""
    if not isinstance(optimize, bool):
        raise InvalidArgumentError(f"optimize must be True or False, not {optimize!r}.")
    if not isinstance(precision, str) or precision not in TOLERANCES:
        raise InvalidArgumentError(f"precision must be 'float32' or 'bfloat16', not {precision!r}.")
    return "bfloat16" if precision == "bfloat16" else "float32" if optimize else None


class _StaysPlain(Exception):
    """Its message is the cause, as a clause that follows "since"."""


class Optimizer:
    """For one version, on the worker that loads it. `samples` has the warm-up's inputs by signature."""

    def __init__(
        self, job: Job, opened: Opened, precision: Precision, check_shapes: bool, samples: Mapping[str, list[Any]]
    ) -> None:
        self._job, self._opened, self._runtime = job, opened, opened.runtime
        self._precision, self._check_shapes, self._samples = precision, check_shapes, samples
        self._onednn = False
        self._no_bfloat16 = ""
        self._done: list[str] = []
        self._plain: dict[str, list[str]] = {}  # the names of signatures, by cause
        self._faultless = {_NOTHING_TO_DO}  # causes that are no fault, provided that some other signature is optimized

    def run(self, endpoints: list[SignatureEndpoint], is_remote: bool) -> None:
        if is_remote:
            self._leave(endpoints, "it is on a remote target")
        else:
            self._choose_kernels()
            for endpoint in endpoints:
                if side_effect := endpoint.plan.traits().side_effect:
                    self._leave([endpoint], side_effect)
                    self._faultless.add(side_effect)
            self._optimize_all([endpoint for endpoint in endpoints if not endpoint.plan.traits().side_effect])
            release_free_memory()
        self._log()

    def _choose_kernels(self) -> None:
        only_cpus = all(device.type == "CPU" for device in self._runtime.list_devices(self._job))
        self._onednn = only_cpus and onednn_kernels_pay()
        if self._precision == "bfloat16" and not (only_cpus and onednn_is_on() and cpu_has_bfloat16()):
            self._no_bfloat16 = "it needs oneDNN and no GPU" if cpu_has_bfloat16() else "the CPU lacks its instructions"
            self._precision = "float32"

    def _optimize_all(self, endpoints: list[SignatureEndpoint]) -> None:
        # Signatures that compute the same, as the two of a Keras export do, share one plan and one set of weights.
        groups: dict[object, tuple[Draft, list[SignatureEndpoint]]] = {}
        written: set[str] = set()
        try:
            model, shapes = read_with_shapes(self._roots())
            written = written_variables(model, list(model.nodes.values()))
            for endpoint in endpoints:
                parts = endpoint.signature.inputs, endpoint.signature.outputs
                feeds, fetches = ([spec.name for spec in specs.values()] for specs in parts)
                draft = Draft(model, shapes, feeds, fetches)
                flatten(draft, trust_shapes=self._check_shapes)
                key = fingerprint(draft), *(feed.dtype for feed in endpoint.feeds)
                groups.setdefault(key, (draft, []))[1].append(endpoint)
        except Exception as error:
            self._leave(endpoints, self._cause(error))
            return
        for draft, twins in groups.values():
            try:
                self._optimize(draft, twins, written)
            except Exception as error:
                self._leave(twins, self._cause(error))

    def _roots(self) -> list[Operation]:
        """What any signature runs, even one that is not served."""
        definitions, graph = self._opened.meta_graph.signature_def, self._runtime.graph
        infos = [info for name in definitions if name != INIT_SIGNATURE for info in definitions[name].outputs.values()]
        names = (node_of(name) for info in infos for _, name in components("", info))
        return [graph[name] for name in names if name in graph]

    def _optimize(self, draft: Draft, twins: list[SignatureEndpoint], written: set[str]) -> None:
        job, runtime, graph = self._job, self._runtime, self._runtime.graph
        before = fingerprint(draft)
        frozen = self._read([node.name for node in freezable_variables(draft, written)])
        megabytes = sum(value.nbytes for value in frozen.values()) / 1e6
        optimize(draft, frozen, onednn=self._onednn, bfloat16=self._precision == "bfloat16")
        if fingerprint(draft) == before:
            raise _StaysPlain(_NOTHING_TO_DO)
        examples = self._examples(twins)

        scope = f"optimized_{next(_scope_numbers)}"
        weights = store_weights(draft, f"aiotf_{scope}")
        added = add_draft(graph, draft, scope)
        feeds = [graph[spec.name] for spec in twins[0].signature.inputs.values()]
        fetches = [Output(added(fetch.node), fetch.port) for fetch in map(Reference.parse, draft.fetches)]
        plan = OneDnnPlan(twins[0].plan, feeds, fetches) if self._onednn else RunPlan(runtime, feeds, fetches, [])
        try:
            values = [added(weight.feed).outputs[0] for weight in weights]
            assignments = [added(weight.assign) for weight in weights]
            RunPlan(runtime, values, [], assignments).run(job, [weight.value for weight in weights])
            worst = self._compare(plan, examples, twins[0])
        except (Error, _StaysPlain):
            RunPlan(runtime, [], [], [added(weight.destroy) for weight in weights]).run(job, [])
            raise
        for endpoint in twins:
            endpoint.plan = plan
            if self._precision == "bfloat16":
                endpoint.rounding = _BFLOAT16_ROUNDING
        kernels = "with" if self._onednn else "without"
        self._done.append(
            f"Optimized {listing(endpoint.name for endpoint in twins)} in {self._precision} {kernels} oneDNN: "
            f"froze {megabytes:,.1f} MB, and outputs moved by {worst:.1g} of their range."
        )

    def _read(self, variables: list[str]) -> dict[str, Array]:
        reads = [add_read(self._runtime.graph[name]) for name in variables]
        return dict(zip(variables, RunPlan(self._runtime, [], reads, []).run(self._job, []), strict=True))

    def _examples(self, twins: list[SignatureEndpoint]) -> list[Example]:
        plain = twins[0]
        try:
            given = [twin.convert(inputs) for twin in twins for inputs in self._samples.get(twin.name, ())]
            return [(feeds, plain.plan.run(self._job, feeds)) for feeds in given] or [made_example(self._job, plain)]
        except Error as error:
            raise _StaysPlain(f"it needs a sample in warmup= to be checked on ({_first_line(error)})") from None

    def _compare(self, plan: RunPlan, examples: list[Example], endpoint: SignatureEndpoint) -> float:
        worst = 0.0
        for feeds, results in examples:
            answers = zip(endpoint.signature.outputs, results, plan.run(self._job, feeds), strict=True)
            for name, plain, optimized in answers:
                worst = max(worst, difference(plain, optimized, self._precision))
                if worst > TOLERANCES[self._precision]:
                    raise _StaysPlain(f"its output {name!r} differed when optimized, by {worst:.1g} of its range")
        return worst

    def _cause(self, error: Exception) -> str:
        """No graph is refused for being one that the passes cannot handle."""
        if self._job.stopped:
            raise ClosedError(f"Loading {self._opened.folder} was stopped.") from None
        return str(error) if isinstance(error, _StaysPlain) else f"optimizing it failed ({_first_line(error)})"

    def _leave(self, endpoints: Iterable[SignatureEndpoint], cause: str) -> None:
        for endpoint in endpoints:
            self._plain.setdefault(cause, []).append(endpoint.name)

    def _log(self) -> None:
        sentences = [f"Not in bfloat16, since {self._no_bfloat16}."] if self._no_bfloat16 else []
        sentences += self._done
        sentences += [f"Left {listing(names)} as saved, since {cause}." for cause, names in self._plain.items()]
        as_asked = self._done and not self._no_bfloat16 and self._plain.keys() <= self._faultless
        level = logging.INFO if as_asked else logging.WARNING
        _logger.log(level, "%s: %s", self._opened.folder, " ".join(sentences) or "It has no signature to optimize.")


def _first_line(error: Exception) -> str:
    """Quoted, since TensorFlow's messages hold the names of nodes and the values of inputs."""
    line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]!r}"
