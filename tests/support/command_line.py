"""Fixtures that run the `aiotf` command in the process of the tests."""

import gzip
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotf
from aiotf._cli import main
from aiotf._platform import ENDING_SIGNALS
from tests.support import run_tensorflow


class Finished(NamedTuple):
    rows: list
    errors: str

    @classmethod
    def of(cls, printed, errors):
        return cls([json.loads(line) for line in printed.split("\n")[:-1]], errors)

    def column(self, name="y"):
        return [row[name] for row in self.rows]


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs `aiotf` in this process, where TensorFlow is loaded already. Returns standard output and standard error."""
    handlers = {number: signal.getsignal(number) for number in ENDING_SIGNALS}

    def run(*arguments, stdin=b"", exit_code=0):
        with tempfile.TemporaryFile() as file:
            file.write(stdin)
            file.seek(0)
            monkeypatch.setattr(sys, "stdin", file)
            monkeypatch.setattr(sys, "argv", ["aiotf", *map(str, arguments)])
            returned = main()
        printed, errors = capfd.readouterr()
        assert returned == exit_code, errors
        return printed, errors

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """The folder that tests/oracles/predict.py fills."""
    return run_tensorflow("predict", tmp_path_factory.mktemp("predict"))


@pytest.fixture
def predict(command, samples, tmp_path, monkeypatch):
    """Runs `aiotf predict` in a folder of its own, by default on the sample that is named after the signature."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, model=None):
        flags = [str(argument).partition("=") for argument in arguments]
        model = model or samples / next((name for flag, _, name in flags if flag == "--signature"), "serving_default")
        return Finished.of(*command("predict", model, *arguments, exit_code=status))

    return run


@pytest.fixture
def echo(command, tmp_path, monkeypatch):
    """Runs `aiotf predict` on a frozen graph whose output `y` is its input `x`. It needs no export."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, dtype="float32", shape=(None,), status=0):
        graph, path = aiotf.Graph(), Path(f"{dtype} {list(shape)}.pb")
        graph.op("Identity", graph.placeholder(dtype, shape, name="x"), name="y")
        if not path.exists():  # A job resumes only if its model is untouched.
            path.write_bytes(graph.to_graph_def())
        return Finished.of(*command("predict", path, *arguments, "--inputs=x", "--outputs=y", exit_code=status))

    return run


def saved(name, content):
    """Writes a file, gzipped if its name says so, and returns the name."""
    data = content.encode() if isinstance(content, str) else content
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
    return name


def parquet(name="in.parquet", **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)
    return name
