import pytest

from aiotf._optimize import measuring, rules, trials


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def checked_drafts(monkeypatch):
    monkeypatch.setattr(rules, "checks_drafts", True)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """What the optimizer chooses must not depend on the machine's load. So every layer gets oneDNN's kernel."""
    monkeypatch.setattr(measuring, "SHARE_OF_LOAD", 0)
    monkeypatch.setattr(trials, "_LEAST_WORK_UNTRIED", 0)
