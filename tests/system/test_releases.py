"""What worked in a release still does: its names and arguments, flags, routes and pickles."""

import functools
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import griffe
import httpx
import pytest

import aiotf
from aiotf._cli.arguments import parse_arguments
from aiotf._cli.tf_serving_flags import translate
from tests.support import ROOT, run_python
from tests.support.serving import aiotf_command, aiotf_serve, exported_models

FIRST_RELEASE = "0624330"
RELEASES = (FIRST_RELEASE, "5dd4a7e")
# In the first release, public calls returned these, but no module exported them.
UNEXPORTED = {
    "_callable.SessionCallable": "SessionCallable",
    "_graph_variable.Variable": "Variable",
    "_stats.Timing": "Timing",
}
# Users get these from calls. Their constructors took private objects, such as native pointers.
CONSTRUCTORS = tuple(
    f".{name}.__init__" for name in ("App", "Operation", "SessionCallable", "Stream", "Tensor", "Variable")
)


def unpack(commit, folder):
    if not shutil.which("git") and not os.environ.get("CI"):
        pytest.skip("it needs git")
    archive = subprocess.run(["git", "archive", "--format=zip", commit, "aiotf"], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"this copy's history lacks {commit}")
    assert archive.returncode == 0, archive.stderr
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return folder


@functools.cache
def load_api(tree):
    return griffe.load("aiotf", search_paths=[tree], try_relative_path=False, allow_inspection=False)


def breakages(old_tree):
    old, new = load_api(old_tree), load_api(ROOT)
    found = list(griffe.find_breaking_changes(old, new))
    for old_path, new_path in UNEXPORTED.items():
        if old_path.partition(".")[0] in old.members:
            found += griffe.find_breaking_changes(old[old_path], new[new_path])
    return [f"{item.obj.path}: {item.kind.value}: {item.old_value}" for item in found if affects_users(item)]


def affects_users(breakage):
    path = breakage.obj.path
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:  # What a private base gave is compared by name.
        return any("._" not in base.canonical_path for base in breakage.old_value)
    if breakage.kind is griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE:  # To griffe, the expression that sets it.
        return False
    if path.endswith("Model.map") and getattr(breakage.old_value, "name", "") == "inputs":
        return False  # It takes the iterable both in first place and as `inputs=`, which test_map.py checks.
    if path.startswith("aiotf.native."):  # Its `__all__` is empty, which griffe takes for none.
        return path == "aiotf.native.live_handles"
    return not path.endswith(CONSTRUCTORS)


@pytest.mark.parametrize("commit", RELEASES)
def test_every_public_name_and_argument_is_kept(commit, tmp_path):
    found = breakages(unpack(commit, tmp_path))
    assert not found, "\n".join(found)


@pytest.mark.slow
def test_that_check_sees_a_break_in_what_has_moved(tmp_path):
    """The old release is given things that today's lacks."""
    unpack(FIRST_RELEASE, tmp_path)
    edits = {
        "Model.load: Parameter was removed": ("_model.py", "warmup: Any = None,", "warmup: Any = None, gone: int = 0,"),
        "Batching.__init__: Parameter default": ("_batching.py", "max_size: int = 64", "max_size: int = 63"),
        "gone: Public object was removed": ("_lifetime.py", "async def aclose(", "async def gone("),
        "Variable.lost: Public object was removed": ("_graph_variable.py", "def assign_add(", "def lost("),
        "Tensor.missing: Public object was removed": ("_eager_tensor.py", "def numpy(", "def missing("),
    }
    for file, old, new in edits.values():
        path = tmp_path / "aiotf" / file
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    found = "\n".join(breakages(tmp_path))
    assert [expected for expected in edits if expected not in found] == [], found


# What the command's parser takes, as JSON: each subcommand's flags, with its choices.
LIST_FLAGS = """
    import argparse, json, sys
    sys.path.insert(0, sys.argv[1])
    from aiotf._cli import main

    def describe(parser, *args, **keywords):
        commands = next(action.choices for action in parser._actions if isinstance(action.choices, dict))
        flags = {
            f"{name} {flag}": sorted(action.choices or ())
            for name, command in commands.items()
            for action in command._actions
            for flag in action.option_strings
        }
        print(json.dumps(flags))
        sys.exit()

    argparse.ArgumentParser.parse_known_args = describe
    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES)
def test_every_flag_and_choice_is_kept(commit, tmp_path):
    old, new = (json.loads(run_python(LIST_FLAGS, tree).stdout) for tree in (unpack(commit, tmp_path), ROOT))
    assert "serve --port" in old and "show --help" in old
    assert [flag for flag in old if flag not in new or (new[flag] and not set(old[flag]) <= set(new[flag]))] == []


def test_the_first_releases_pickles_load():
    function, *values = pickle.loads((Path(__file__).parent / "samples" / "first_release.pickle").read_bytes())
    assert repr(function) == "<aiotf.Function square(x: float32) -> (float32)>"
    timing = aiotf.Timing(2, 0.5, 0.2, 0.3)
    assert values == [
        aiotf.Batching(8, 0.5, shared=["a"], pad_values={"b": 0}),
        aiotf.Config(intra_op_threads=2),
        aiotf.Device("/device:CPU:0", "CPU", 1),
        aiotf.DType.int64,
        aiotf.TensorSpec("x:0", aiotf.DType.float32, (None, 2)),
        aiotf.Stats(1, 2, 3, 4, 5, 6, 7, timing, timing, {1: 2}),
    ]


@pytest.mark.slow
def test_the_flags_of_show_and_predict(tmp_path_factory, tmp_path):
    model = exported_models(tmp_path_factory) / "assorted"
    assert "serving_default" in aiotf_command("show", model, "--tags", "serve")[0]
    flags = ["--tags", "serve", "--signature", "lookup", "--max-batch-size", 2]
    for flag in "-o", "--output":
        output = tmp_path / f"out{flag}.jsonl"
        aiotf_command("predict", model, "-", flag, output, *flags, stdin=b'{"index": 1}\n')
        assert output.read_text().replace(" ", "") == '{"y":20}\n'


def test_the_defaults_of_serve(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["aiotf", "serve", "model"])
    translate(flags := parse_arguments())  # The default port depends on TF Serving's flags.
    assert (flags.host, flags.port, flags.timeout, flags.max_batch_size) == ("127.0.0.1", 8501, 30, None)


@pytest.mark.slow
def test_the_flags_and_routes_of_serve(tmp_path_factory, tmp_path):
    shutil.copytree(exported_models(tmp_path_factory) / "assorted", tmp_path / "3")
    flags = ["--tags", "serve", "--name", "m", "--host", "127.0.0.1", "--max-batch-size", 2, "--timeout", 60]
    runs = {
        "predict": ({"instances": [[1, 2]]}, {"predictions": [[2, 4]]}),
        "regress": ({"signature_name": "regress", "examples": [{"x": 1.0}]}, {"results": [2]}),
        "classify": (
            {"signature_name": "classify", "examples": [{"x": 1.0}]},
            {"results": [[["none", 1], ["not none", 0]]]},
        ),
    }
    with (
        aiotf_serve(tmp_path, *flags) as (_, url),
        httpx.Client(base_url=url.removesuffix("/v1/models/m"), trust_env=False, timeout=60) as client,
    ):
        models = ["/v1/models/m", "/v1/models/m/versions/3"]
        pages = [
            "/health",
            "/metrics",
            "/monitoring/prometheus/metrics",
            *models,
            *(f"{model}/metadata" for model in models),
        ]
        assert [
            (method, page)
            for method in ("GET", "HEAD")
            for page in pages
            if client.request(method, page).status_code != 200
        ] == []
        for model in models:
            for method, (request, answer) in runs.items():
                assert client.post(f"{model}:{method}", json=request).json() == answer
