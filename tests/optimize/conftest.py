import logging

import pytest

from aiotf._optimize import rules


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def checked_drafts(monkeypatch):
    monkeypatch.setattr(rules, "checks_drafts", True)


@pytest.fixture
def log(caplog):
    """Returns the level and text of the one line that was logged."""
    caplog.set_level(logging.INFO, "aiotf")

    def line():
        (record,) = (record for record in caplog.records if record.module == "optimizer")
        assert "\n" not in record.message
        return record.levelname, record.message

    return line
