import tempfile

import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder in which aiotf makes its temporary files."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder
