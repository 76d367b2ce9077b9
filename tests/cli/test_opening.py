"""The flags that say how to open a model."""

import json

import pytest

import aiotf
from tests.support import run_tensorflow


@pytest.fixture
def frozen(tmp_path):
    graph = aiotf.Graph()
    x, z = (graph.placeholder("float32", [None], name=name) for name in "xz")
    graph.op("Mul", x + z, graph.variable(2.0), name="y")
    graph.initializer(name="init")
    (tmp_path / "frozen.pb").write_bytes(graph.to_graph_def())
    return tmp_path / "frozen.pb"


@pytest.mark.parametrize("inputs", [["--inputs", "a=x:0, z"], ["--inputs=a=x", "--inputs", "z:0"]])
def test_a_frozen_graph_is_shown_and_run(command, frozen, inputs):
    flags = [*inputs, "--outputs", "out=y:0", "--init", "init"]
    assert "input  a: float32 [any]" in command("show", frozen, *flags)[0]
    assert json.loads(command("predict", *flags, frozen, "-", stdin=b'{"a": 1, "z": 2}\n')[0]) == {"out": 6}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--inputs and --outputs on the command line. Its placeholders: 'x:0', 'z:0'"),
        (["--inputs", "x"], "needs --outputs"),
        (["--outputs", "y", "--tags", "serve"], "--tags is for a SavedModel"),
        (["--outputs", "y=y:0,y=x:0"], "to both"),
        (["--outputs", "y", "--op-library", "no_such_ops"], "'no_such_ops' is neither"),
    ],
)
def test_mistakes_are_explained(command, frozen, flags, cause):
    assert cause in command("show", frozen, *flags, exit_code=1)[1]


def test_empty_tags_select_the_meta_graph_that_has_none(command, tmp_path):
    awkward = run_tensorflow("opening", tmp_path)
    assert "\ntags: \n" in command("show", awkward / "hub", "--tags", "")[0]
    assert "no meta graph tagged exactly []" in command("show", awkward / "plain", "--tags", "", exit_code=1)[1]


def test_a_signature_named_default_needs_no_flag(command, awkward):
    assert list(json.loads(command("predict", awkward / "hub", "-", stdin=b'"a"')[0])) == ["y"]
