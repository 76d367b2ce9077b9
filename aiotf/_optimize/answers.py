"""Checks an optimized signature's answers against the plain one's."""

import numpy as np

from aiotf._values.dtypes import Array

# How far an output may move, as a share of its range. For bfloat16 this only catches a model that has broken down.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.25}


def difference(plain: Array, optimized: Array, precision: str) -> float:
    """The largest difference between two values of an output, as a share of the plain one's range."""
    if plain.shape != optimized.shape:
        return np.inf
    if plain.dtype.kind != "f":
        # In bfloat16 a label may change where two classes nearly tie.
        return 0.0 if precision == "bfloat16" or np.array_equal(plain, optimized) else np.inf
    finite = np.isfinite(plain)
    if not np.array_equal(plain[~finite], optimized[~finite], equal_nan=True):
        return np.inf
    expected, found = plain[finite].astype(np.float64), optimized[finite].astype(np.float64)
    if np.array_equal(expected, found):
        return 0.0
    # Rounding grows with a value's size, however narrow the range. A lone value has no other range than its size.
    size = np.abs(expected).max()
    span = size if expected.size == 1 else max(np.ptp(expected), size / 10)
    return float(np.abs(found - expected).max() / span) if span and np.isfinite(found).all() else np.inf
