import pytest

from aiotf.testing import assert_no_leaks
from tests.support import run_tensorflow


@pytest.fixture(
    params=[
        pytest.param(("asyncio", {}), id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"),
        pytest.param(("trio", {}), id="trio"),
    ]
)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_leaks():
    with assert_no_leaks(timeout=10):
        yield


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """The folder of graphs, models and expected answers that tests/oracles/exports.py makes."""
    return run_tensorflow("exports", tmp_path_factory.mktemp("exports"))
