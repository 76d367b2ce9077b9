"""What the tests of optimized models share."""

import pickle

import numpy as np
import pytest

from aiotf._optimize.plan import OptimizedPlan
from tests.support import run_tensorflow


@pytest.fixture(scope="session")
def small_networks(tmp_path_factory):
    """The folder of the models that tests/oracles/small_networks.py makes."""
    return run_tensorflow("small_networks", tmp_path_factory.mktemp("small_networks"))


@pytest.fixture(scope="session")
def small_answers(small_networks):
    return pickle.loads((small_networks / "answers.pickle").read_bytes())


def assert_close(found, expected, share=1e-4):
    """Each output has the expected type and shape, and is within a share of the expected one's range."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
        if value.dtype.kind == "f" and value.size > 1:
            np.testing.assert_allclose(found[name], value, rtol=0, atol=share * np.ptp(value))
        elif value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=share)
        else:
            np.testing.assert_array_equal(found[name], value)


def ops_run_by(model, signature=None):
    return model._lifetime.current.endpoint(signature).plan.fast.traits().op_types


def is_optimized(model, signature=None):
    return isinstance(model._lifetime.current.endpoint(signature).plan, OptimizedPlan)
