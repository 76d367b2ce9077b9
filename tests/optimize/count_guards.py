"""`python -m tests.optimize.count_guards` disables each guard in turn, and lists those that no test misses.

A guard is a call of `require` or `given`. Each trial is a fork, so it needs POSIX.
"""

import ast
import importlib
import os
import signal
import sys
from pathlib import Path

import pytest

from aiotf._ops.registry import registered_ops
from aiotf._optimize import rules
from tests.support import passes
from tests.support.paths import ROOT

TESTS = Path(__file__).parent / "passes"


def guards():
    """The file, the lines and the reason of each."""
    for file in sorted((ROOT / "aiotf/_optimize").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("require", "given"):
                yield file, range(node.lineno, node.end_lineno + 1), node.func.id, ast.unparse(node.args[1])


def module_of(file):
    return importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))


def tests_of(file):
    """A module that several passes share is tested through those passes."""
    for folder in TESTS, TESTS.parent:
        if (folder / f"test_{file.name}").exists():
            return [folder / f"test_{file.name}"]
    users = [user for user in (ROOT / "aiotf/_optimize").rglob("*.py") if f".{file.stem} import" in user.read_text()]
    return [test for user in sorted(users) if (test := TESTS / f"test_{user.name}").exists()]


def fails_without(file, lines, name, reason):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    signal.alarm(20)  # Without its guard, a pass may make a loop that never ends.
    guard = getattr(rules, name)
    setattr(module_of(file), name, lambda x, why: x if sys._getframe(1).f_lineno in lines else guard(x, why))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)

    class LikeliestFirst:
        def pytest_collection_modifyitems(self, items):
            items.sort(key=lambda item: item.name.partition("[")[2][:-1] not in reason or "[" not in item.name)

    arguments = ["-xq", "--tb=no", "--assert=plain", "-p", "no:cacheprovider", *map(str, tests_of(file))]
    os._exit(pytest.main(arguments, [LikeliestFirst()]) == pytest.ExitCode.TESTS_FAILED)


if __name__ == "__main__":
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ["PYTEST_ADDOPTS"] = "-W ignore -p anyio.pytest_plugin"
    passes.checks_reasons = False
    registered_ops()
    importlib.import_module("tests.conftest")
    chosen = [guard for guard in guards() if guard[0].stem in sys.argv[1:] or not sys.argv[1:]]
    # With every guard in place the tests must pass, or their failing without one would show nothing.
    for file in {guard[0] for guard in chosen}:
        assert tests_of(file) and not fails_without(file, (), "require", ""), f"The tests of {file.name} fail anyway."
    missed = [guard for guard in chosen if not fails_without(*guard)]
    for file, lines, _, reason in missed:
        print(f"No test fails without {file.name}:{lines[0]}, {reason}.")
    print(f"A test fails without {len(chosen) - len(missed)} of {len(chosen)} guards.")
    sys.exit(bool(missed))
