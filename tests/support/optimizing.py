"""What the tests of optimized models share."""

import numpy as np

from aiotf._optimize.plan import OptimizedPlan


def assert_close(found, expected, share=1e-4):
    """Each output has the expected type and shape, and is within a share of the expected one's range."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
        if value.dtype.kind == "f" and value.size > 1:
            # As in the check at load, the range is at least a tenth of the largest value, whose rounding it shares.
            span = max(np.ptp(value), np.abs(value).max() / 10)
            np.testing.assert_allclose(found[name], value, rtol=0, atol=share * span)
        elif value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=share)
        else:
            np.testing.assert_array_equal(found[name], value)


def ops_run_by(model, signature=None):
    return model._lifetime.current.endpoint(signature).plan.fast.traits().op_types


def is_optimized(model, signature=None):
    return isinstance(model._lifetime.current.endpoint(signature).plan, OptimizedPlan)
