"""Runs of a plain signature, for the optimizer to check its own answers against."""

import functools
from typing import Any

import numpy as np

from aiotf._core.job import Job
from aiotf._model.signature import SignatureEndpoint
from aiotf._model.warmup import try_made_inputs
from aiotf._optimize.optimizer import Example, Subject
from aiotf.errors import Error


def subject_for(job: Job, endpoint: SignatureEndpoint, samples: list[Any]) -> Subject:
    outputs = {name: spec.name for name, spec in endpoint.signature.outputs.items()}
    runs = [functools.partial(_example, job, endpoint, inputs) for inputs in samples]
    return Subject(endpoint.name, endpoint, outputs, runs, functools.partial(_made_example, job, endpoint))


def _example(job: Job, endpoint: SignatureEndpoint, inputs: Any) -> Example:
    feeds = endpoint.convert(inputs)
    return feeds, endpoint.plan.run(job, feeds)


def _made_example(job: Job, endpoint: SignatureEndpoint) -> Example:
    """Made inputs are all ones, which would not show a pixel or a channel in the wrong place. So floats get noise."""
    feeds = endpoint.convert(try_made_inputs(job, endpoint))
    if not endpoint.plan.traits().loops:  # which are only known to end on the made input
        random = np.random.default_rng(0)
        noisy = [np.asarray(random.random(x.shape), x.dtype) if x.dtype.kind == "f" else x for x in feeds]
        try:
            return noisy, endpoint.plan.run(job, noisy)
        except Error:
            if job.stopped:
                raise
    return feeds, endpoint.plan.run(job, feeds)
