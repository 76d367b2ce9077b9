"""Inputs made up from a signature's dtypes and shapes, for a run whose answer nobody needs."""

import math
from collections.abc import Iterator

import numpy as np

from aiotf._model.signature import Signature, TensorSpec
from aiotf._values.dtypes import OPAQUE, Array, DType

# (The size of an unknown axis other than the first, a string). These suit, in turn: sequences and text, the deepest
# image networks and tf.Example records, and a graph that wants single values.
_GUESSES = ((32, b"a b"), (224, b""), (1, b"1"))
# Lengths of audio, for a signature that takes floats: a second at 16 kHz, and more than one at 48 kHz.
_WAVEFORMS = (16_000, 65_536)
_MOST_ELEMENTS = 1 << 24
# The limit for audio, and for a large guess that comes first. An image of 224 pixels and 3 channels is within it.
_FEWER_ELEMENTS = 1 << 18


def made_inputs(signature: Signature, *, large_first: bool = False) -> Iterator[dict[str, Array]]:
    """Different guesses at one row of inputs, the likeliest first. The graph may refuse any of them.

    With `large_first`, floats start as a second of audio or as a whole image, where their shapes allow that.
    """
    specs = {name: spec for name, spec in signature.inputs.items() if spec.default is None}
    if any(spec.dtype in OPAQUE for spec in specs.values()):
        return
    has_text = any(spec.dtype is DType.string for spec in specs.values())
    guesses = [(size, text, _MOST_ELEMENTS) for size, text in _GUESSES]
    if any(spec.dtype is DType.float32 and None in (spec.shape or ()) for spec in specs.values()):
        first = [(size, b"a b", _FEWER_ELEMENTS) for size in (_WAVEFORMS[0], 224)] if large_first else []
        guesses = [*first, *guesses, *((size, b"a b", _FEWER_ELEMENTS) for size in _WAVEFORMS)]
    tried = set()
    for size, text, most_elements in guesses:
        shapes = {name: _shape(name, spec, size) for name, spec in specs.items()}
        guess = (*shapes.values(), has_text and text)
        if guess not in tried and sum(map(math.prod, shapes.values())) <= most_elements:
            tried.add(guess)
            yield {name: _value(name, spec.dtype, shapes[name], text) for name, spec in specs.items()}


def _shape(name: str, spec: TensorSpec, size: int) -> tuple[int, ...]:
    if spec.shape is None:
        return (1,)
    # A waveform may come alone, with no axis for rows.
    is_waveform = size in _WAVEFORMS and spec.shape == (None,) and spec.dtype is DType.float32
    first = size if is_waveform else 2 if ".row_splits" in name else 1
    return tuple((size if axis else first) if known is None else known for axis, known in enumerate(spec.shape))


def _value(name: str, dtype: DType, shape: tuple[int, ...], text: bytes) -> Array:
    """Ones, which can be an id, a mask, a length or a divisor. A ragged or sparse input gets one value."""
    if dtype is DType.string:
        return np.full(shape, text, object)
    if ".row_splits" in name:
        return np.arange(math.prod(shape), dtype=dtype.numpy).reshape(shape)
    return np.full(shape, not name.endswith(".indices"), dtype.numpy)
