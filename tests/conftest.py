import os
import pickle
import sys

import pytest

import aiotf
from aiotf._optimize import measuring, trials
from aiotf.testing import assert_no_leaks
from tests.support import run_tensorflow

# No s3:// or gs:// URL in a test may reach a real store, or a cloud's metadata address. These endpoints have no host,
# so a client fails before it connects, unless a fixture gives it a server on loopback.
os.environ.update(
    AWS_ENDPOINT_URL="none",
    AWS_EC2_METADATA_DISABLED="true",
    STORAGE_EMULATOR_HOST="http://",
    FSSPEC_GS_TOKEN="anon",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("needs a POSIX system")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("windows") and sys.platform != "win32":
        pytest.skip("needs Windows")


@pytest.fixture(
    params=[
        pytest.param(("asyncio", {}), id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop", marks=[pytest.mark.slow, pytest.mark.posix]),
        pytest.param(("trio", {}), id="trio"),
    ]
)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_leaks():
    with assert_no_leaks(timeout=10):
        yield


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """What the optimizer chooses must not depend on the machine's load. So every layer gets oneDNN's kernel."""
    monkeypatch.setattr(measuring, "SHARE_OF_LOAD", 0)
    monkeypatch.setattr(trials, "_LEAST_WORK_UNTRIED", 0)


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """The folder of graphs, models and expected answers that tests/oracles/exports.py makes."""
    return run_tensorflow("exports", tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="session")
def answers(exports):
    return pickle.loads((exports / "answers.pickle").read_bytes())


@pytest.fixture(scope="session")
def exported_graph(exports):
    return aiotf.Graph.from_graph_def(exports / "graph.pb")


@pytest.fixture
async def one_worker():
    async with aiotf.Executor(workers=1) as executor:
        yield executor


@pytest.fixture
async def session(exported_graph):
    async with aiotf.Session(exported_graph) as session:
        await session.run("initialize")
        yield session


@pytest.fixture
async def lone_session(exported_graph, one_worker):
    """With a single worker, any answer proves that the run before it has ended."""
    async with aiotf.Session(exported_graph, executor=one_worker) as session:
        await session.run("initialize")
        yield session


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """The folder of models that tests/oracles/opening.py makes."""
    return run_tensorflow("opening", tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of TF1 checkpoints and self-training models that tests/oracles/keeping.py makes."""
    return run_tensorflow("keeping", tmp_path_factory.mktemp("trained"))
