"""Runs of a plain signature, for the optimizer to check its own answers against and to time itself on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from aiotf._core.job import Job
from aiotf._model.made_inputs import made_inputs
from aiotf._model.signature import SignatureEndpoint
from aiotf._model.warmup import try_made_inputs
from aiotf._optimize.optimizer import Example, Subject
from aiotf.errors import Error, InvalidArgumentError

_ATTENDING = frozenset({"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"})


def subject_for(job: Job, endpoint: SignatureEndpoint, samples: list[Any]) -> Subject:
    outputs = {name: spec.name for name, spec in endpoint.signature.outputs.items()}
    given = _given_examples(job, endpoint, samples)
    return Subject(endpoint.name, endpoint, outputs, bool(samples), given, _made_examples(job, endpoint))


def _given_examples(job: Job, endpoint: SignatureEndpoint, samples: list[Any]) -> Iterator[Example]:
    for inputs in samples:
        try:
            feeds = endpoint.convert(inputs)
            yield feeds, endpoint.plan.run(job, feeds)
        except Error:
            if job.stopped:  # Any other error is for the warm-up to report.
                raise


def _made_examples(job: Job, endpoint: SignatureEndpoint) -> Iterator[Example]:
    """One for each made input that the signature accepts. After the last, it raises the first refusal."""
    plan, random, refusals = endpoint.plan, np.random.default_rng(0), list[Error]()
    traits = plan.traits()
    if traits.loops:  # which are only known to end on an input that has been tried with a time limit
        feeds = endpoint.convert(try_made_inputs(job, endpoint))
        yield feeds, plan.run(job, feeds)
        return
    # A convolution is timed best on a real size. Attention over as many steps would take gigabytes.
    is_convolutional = "Conv2D" in traits.op_types and traits.op_types.isdisjoint(_ATTENDING)
    for inputs in made_inputs(endpoint.signature, large_first=is_convolutional):
        ones = endpoint.convert(inputs)
        # Ones would not show a pixel or a channel in the wrong place. So floats get noise, if the graph accepts that.
        for feeds in [np.asarray(random.random(x.shape), x.dtype) if x.dtype.kind == "f" else x for x in ones], ones:
            try:
                yield feeds, plan.run(job, feeds)
                break
            except Error as error:
                if job.stopped:
                    raise
                refusals.append(error.with_traceback(None))
    raise refusals.pop(0) if refusals else InvalidArgumentError("No input can be made that it answers.")
