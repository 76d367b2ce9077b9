"""Optimizes one signature of a model that was loaded plain, for a caller that has samples only by then."""

from typing import Any

from aiotf._core.wakeup import wait
from aiotf._model.model import Model
from aiotf._model.reloading import EndpointJob
from aiotf._optimize.optimizer import Precision


async def optimize_loaded(model: Model, signature: str | None, samples: list[Any], precision: Precision) -> None:
    """Call it once, before any call of the model. Samples that the signature refuses are skipped."""
    version = model._lifetime.current

    def optimize(endpoint: Any, job: Any) -> None:
        version.optimize(job, precision, {endpoint.name: samples})

    await wait(EndpointJob(model._lifetime, signature, optimize), None)
