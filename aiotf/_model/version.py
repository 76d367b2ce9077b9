"""One loaded version of a model: its session, and an endpoint for each signature."""

import copy
import functools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from aiotf._calls.batching import Batching
from aiotf._calls.stats import Recorder
from aiotf._core.job import Job
from aiotf._loading.diagnosis import SignatureCheck
from aiotf._loading.initialization import INIT_SIGNATURE
from aiotf._loading.saved_model import ModelSource, Opened, aborted_on_failure
from aiotf._model.examples import subject_for
from aiotf._model.kernels import check_kernels
from aiotf._model.signature import Signature, SignatureEndpoint, components, read_signature
from aiotf._model.warmup import Warmup, samples_by_signature, warm_up
from aiotf._optimize.optimizer import Optimizer, Precision
from aiotf._program.references import node_of
from aiotf._util.messages import listing, suggestion
from aiotf.errors import Error, FailedPreconditionError, InvalidArgumentError
from aiotf.executor import Executor
from aiotf.session import Session

_logger = logging.getLogger("aiotf")
_DEFAULT_SIGNATURES = ("serving_default", "default")  # the second is a TF1 Hub module's
_EXPORT_ONE = "Export it with tf.saved_model.save(..., signatures=...), or with model.export(folder) in Keras."
_INTERNAL_SIGNATURES = (INIT_SIGNATURE, "__saved_model_train_op")


@dataclass(frozen=True)
class Settings:
    """What every version of one model is loaded with."""

    executor: Executor
    batching: Batching | None
    warmup: Warmup
    check_shapes: bool
    diagnose: bool
    recorder: Recorder
    optimization: Precision | None


def load_version(
    job: Job, source: ModelSource, settings: Settings, replacing: "LoadedVersion | None" = None
) -> "LoadedVersion":
    """On a worker. The caller must close the version's lifetime."""
    start = monotonic()
    opened = source.open(job, settings.executor._pool, "model")
    with aborted_on_failure(opened.runtime):
        version = LoadedVersion(job, opened, source, settings)
        if replacing is not None:
            version.require_fit_to_replace(replacing)
        _logger.info("Loaded %s in %.2f s.", version.folder, monotonic() - start)
        if settings.optimization is not None:
            samples = samples_by_signature(settings.warmup, opened.files, version.endpoint)
            version.optimize(job, settings.optimization, {name: samples.get(name, []) for name in version.runnable})
        warm_up(job, settings.warmup, version.folder, opened.files, version.endpoint, version.runnable)
    opened.runtime.write_gate.mark_saved()  # a reload repeats the writes of initializers and warm-up
    return version


def _default_among(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return next((name for name in _DEFAULT_SIGNATURES if name in names), _DEFAULT_SIGNATURES[0])


class LoadedVersion:
    """A model as one load opened it. It is made on a worker, and never changes once it serves."""

    def __init__(self, job: Job, opened: Opened, source: ModelSource, settings: Settings) -> None:
        runtime, meta_graph = opened.runtime, opened.meta_graph
        self.source = source
        self.opened = opened
        self.folder = opened.folder
        self.tags = frozenset(meta_graph.meta_info_def.tags)
        self.lifetime = runtime.lifetime
        self.signatures: dict[str, Signature] = {}
        self._endpoints: dict[str | None, SignatureEndpoint] = {}
        # A signature that cannot run does not keep the others from serving.
        self._problems: dict[str, Error] = {}
        self._names = sorted(name for name in meta_graph.signature_def if name not in _INTERNAL_SIGNATURES)
        self._default = _default_among(self._names)
        definitions = [found for name, found in meta_graph.signature_def.items() if name != INIT_SIGNATURE]
        infos = [info for definition in definitions for info in definition.outputs.values()]
        roots = sorted({node_of(name) for info in infos for _, name in components("", info)})
        self._new_optimizer = functools.partial(Optimizer, runtime, self.folder, roots)
        graph = runtime.graph
        checker = SignatureCheck(graph, meta_graph, opened.initializers)
        # The kernels of a remote target cannot be looked up, so with no device type they go unchecked.
        device_types = set() if source.target else {device.type for device in runtime.list_devices(job)}
        for name in self._names:
            try:
                signature = self.signatures[name] = read_signature(graph, meta_graph.signature_def[name])
                endpoint = SignatureEndpoint(name, signature, runtime, settings.check_shapes, settings.recorder)
                if settings.diagnose:
                    feeds = {graph[spec.name] for spec in signature.inputs.values()}
                    checker.check(endpoint.plan.traits(), feeds, [graph[o.name] for o in signature.outputs.values()])
                    if device_types:
                        check_kernels(job, endpoint, device_types)
            except Error as error:
                self._problems[name] = type(error)(f"The model at {self.folder} cannot run {name!r}. {error}")
                continue
            if settings.batching is not None:
                endpoint.enable_batching(settings.batching)
            endpoint.folder, endpoint.writes_state = self.folder, bool(endpoint.plan.traits().writer)
            self._endpoints[name] = endpoint
        if self._default in self._endpoints:
            self._endpoints[None] = self._endpoints[self._default]
        elif settings.diagnose and self._problems and (self._default in self._problems or not self._endpoints):
            raise copy.copy(self._problems.get(self._default) or next(iter(self._problems.values())))
        if settings.batching is not None:
            self._check_batching_names(settings.batching)
        self._new_session = functools.partial(Session._adopt, runtime, settings.executor, settings.check_shapes)
        self._session: Callable[[], Session | None] = lambda: None

    def optimize(self, job: Job, precision: Precision, samples: dict[str, list[Any]]) -> None:
        """Optimize the signatures that `samples` names. One whose list is empty is checked on a made input."""
        subjects = [subject_for(job, self.endpoint(name), inputs) for name, inputs in samples.items()]
        self._new_optimizer(job, precision).run(subjects, is_remote=bool(self.source.target))

    def session_for(self, model: object) -> Session:
        """`Model.session`, which keeps `model` alive. This holds it weakly, or the two would form a cycle."""
        session = self._session()
        if session is None:
            session = self._new_session()
            session._owner = model
            self._session = weakref.ref(session)
        return session

    def endpoint(self, name: Any) -> SignatureEndpoint:
        try:
            return self._endpoints[name]
        except (KeyError, TypeError):
            pass
        problem = self._problems.get(self._default if name is None else str(name))
        if problem is not None:
            raise copy.copy(problem)
        if not self._names:
            raise InvalidArgumentError(f"The model has no signature, so nothing in it can be called. {_EXPORT_ONE}")
        if name is None:
            cause = "no default signature, so name one in signature=, --signature or a request's signature_name."
        else:
            cause = f"no signature {listing([name])}.{suggestion(name, self._names)}"
        raise InvalidArgumentError(f"The model has {cause} Its signatures are {listing(self._names)}.")

    @property
    def runnable(self) -> list[str]:
        return [name for name in self._names if name in self._endpoints]

    def require_fit_to_replace(self, old: "LoadedVersion") -> None:
        """Refuse a reload that breaks a signature which runs now, or leaves none. Removing one is allowed."""
        for name in old.runnable:
            if name in self._problems:
                raise copy.copy(self._problems[name])
        if old.runnable and not self.runnable:
            raise FailedPreconditionError(f"The model at {self.folder} has no signature that can run. {_EXPORT_ONE}")

    def _check_batching_names(self, batching: Batching) -> None:
        inputs = sorted({name for signature in self.signatures.values() for name in signature.inputs})
        for name in (*batching.shared, *batching.pad_values):
            if name not in inputs:
                raise InvalidArgumentError(
                    f"Batching names {name!r}, but the inputs are {listing(inputs)}.{suggestion(name, inputs)}"
                )
