"""`target="grpc://..."`. TensorFlow's server listens on every interface with no authentication, so the
tests that start one, in tests/cluster, run in a pytest of their own where loopback is the only network."""

import subprocess
import sys

import pytest

import aiotf
from tests.support import ROOT

CHECKS = sorted(path.name for path in (ROOT / "tests" / "cluster").glob("check_*.py"))


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("checks", CHECKS)
def test_across_processes(checks):
    from tests.support import loopback

    inner = [sys.executable, "-m", "pytest", "-q", "--timeout=120", "-p", "no:cacheprovider", f"tests/cluster/{checks}"]
    command = [sys.executable, "-m", "tests.support.loopback", *inner]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    if finished.returncode == loopback.UNAVAILABLE:
        pytest.skip(finished.stderr.strip())
    assert finished.returncode == 0, finished.stdout[-8000:] + finished.stderr[-2000:]


@pytest.mark.parametrize(
    "target", ["127.0.0.1:2222", "grpc://127.0.0.1", "grpc://:2222", "grpc://127.0.0.1:99999", "http://127.0.0.1:1"]
)
def test_a_malformed_target_is_refused_with_the_right_form(target):
    with pytest.raises(aiotf.errors.InvalidArgumentError, match="like 'grpc://host:port'"):
        aiotf.Session(aiotf.Graph(), target=target)
