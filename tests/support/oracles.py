"""Runs the scripts of tests/oracles, and keeps what they write in build/oracles for later runs.

The tests' own process never imports tensorflow. ORACLE_PYTHON may name the interpreter that does, for a Python
that TensorFlow has no wheel for.
"""

import ast
import functools
import hashlib
import os
import shutil
import subprocess
import sys

import filelock

from tests.support.paths import ROOT, SHARED_MODELS

CACHE = ROOT / "build" / "oracles"
PYTHON = os.environ.get("ORACLE_PYTHON", sys.executable)


def run_tensorflow(oracle, folder, *, cached=True):
    """Fill `folder` as `python -m tests.oracles.ORACLE FOLDER` does, and return it.

    The script is run again when its source changes, or the source that it imports from this repository, the files
    already in `folder`, or TensorFlow. One that reads anything else needs `cached=False`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not cached:
        _python("-m", f"tests.oracles.{oracle}", folder)
        return folder
    entry = CACHE / f"{oracle}-{_fingerprint(oracle, folder)}"
    output, complete = entry / "output", entry / "complete"
    entry.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(entry / "lock"):
        if not complete.exists():
            shutil.rmtree(output, ignore_errors=True)
            shutil.copytree(folder, output)
            _python("-m", f"tests.oracles.{oracle}", output)
            complete.touch()
    # A copy, so that no test can spoil the next run's.
    return shutil.copytree(output, folder, dirs_exist_ok=True)


def _python(*arguments):
    finished = subprocess.run([PYTHON, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert finished.returncode == 0, finished.stderr[-4000:]
    return finished.stdout


def _fingerprint(oracle, folder):
    sources = sorted(imported_sources(f"tests.oracles.{oracle}"))
    inputs = sorted(path for path in folder.rglob("*") if path.is_file())
    facts = [
        _library_versions(),
        os.environ.get("TF_ENABLE_ONEDNN_OPTS"),
        sorted(path.relative_to(SHARED_MODELS) for path in SHARED_MODELS.rglob("saved_model.pb")),
        [path.read_bytes() for path in sources],
        [(path.relative_to(folder), hashlib.sha256(path.read_bytes()).digest()) for path in inputs],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@functools.cache
def _library_versions():
    source = """if True:
        import importlib.metadata, importlib.util, pathlib
        site = pathlib.Path(importlib.util.find_spec("tensorflow").origin).parents[1]
        print(sorted(path.name for path in site.glob("tensorflow*-info")))
        print([importlib.metadata.version(name) for name in ("keras", "numpy")])
    """
    return _python("-c", source)


def imported_sources(module):
    """The file of `module`, and those of this repository that it imports, directly or not."""
    found, names = set(), [module]
    while names:
        path = _source_of(names.pop())
        if path is None or path in found:
            continue
        found.add(path)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                names += [member if _source_of(member) else node.module for member in members]
    return found


def _source_of(module):
    path = ROOT.joinpath(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)
