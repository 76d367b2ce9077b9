"""What the tests of sequences share. The models are those of tests/oracles/sequences.py."""

import numpy as np

import aiotf
from aiotf._core.reaper import wait_for_deferred
from aiotf.native import live, with_gil
from aiotf.testing import hold
from tests.support import calls

STATE = {
    "history": "next_history",
    "mask": "next_mask",
    "total": "next_total",
    "memory": "new_memory",
    "memory_mask": "new_memory_mask",
}
PADDED = aiotf.Batching(pad_values=dict.fromkeys(["history", "mask", "memory", "memory_mask", "chunk"], 0))
PLACE_BYTES = 4096  # of one place in a history


class ByHand:
    """A sequence made of `predict` and NumPy, for a model that does not batch."""

    def __init__(self, model):
        self.model, self.kept = model, {}

    async def predict(self, inputs, signature):
        specs = self.model.signatures[signature].inputs
        zeros = {name: np.zeros([1, *(size or 0 for size in specs[name].shape[1:])]) for name in specs if name in STATE}
        kept = {name: value for name, value in self.kept.items() if name in specs}
        outputs = await self.model.predict({**zeros, **kept, **inputs}, signature=signature)
        self.kept |= {name: outputs.pop(output) for name, output in STATE.items() if output in outputs}
        return outputs


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert type(found[name]) is np.ndarray and found[name].shape == value.shape, name
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)


async def together(model, steps):
    """The outcomes of `(sequence, inputs, signature)` steps, which all reach the batcher at once."""
    async with calls() as start:
        async with hold(model) as held:
            started = [await start(sequence.predict, inputs, signature=name) for sequence, inputs, name in steps]
            await held.wait_for(len(steps))
        return [await call.outcome() for call in started]


def resident_tensors():
    """The address and the size of each tensor that holds state. No step may be running."""
    wait_for_deferred()
    tensors = [pointer for pointer, entry in live.copy().items() if entry.label == "the state of a sequence"]
    return {tensor: with_gil.TF_TensorByteSize(tensor) for tensor in tensors}
