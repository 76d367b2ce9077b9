import pytest

from aiotf._optimize import rules


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def checked_drafts(monkeypatch):
    monkeypatch.setattr(rules, "checks_drafts", True)
