"""`aiotf serve` against FastAPI and mosec, under wrk on loopback: 64 connections, one row of the MLP a request."""

import asyncio
import contextlib
import functools
import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import aiotf
from benchmarks import harness, models

PATH = "/v1/models/mlp:predict"
CONNECTIONS = 64
SECONDS = max(1, round(2 * harness.SECONDS))  # wrk takes whole seconds
START_SECONDS = 120
BODY = json.dumps({"instances": models.rows_for("mlp").tolist()})

# Each peer is measured with whichever of its settings is the fastest in a trial.
FASTAPI, MOSEC, OURS = "FastAPI, to_thread", "mosec", "aiotf serve"
SETTINGS = {
    FASTAPI: {f"threads={threads}": ["benchmarks.serve_fastapi", "{port}", threads] for threads in (1, 2, 6)},
    MOSEC: {
        f"workers={workers}, wait={wait} ms": ["benchmarks.serve_mosec", "{port}", workers, wait]
        for workers, wait in ((1, 1), (1, 10), (2, 1))
    },
    OURS: {"--max-batch-size 64": ["aiotf", "serve", "{model}", "--port", "{port}", "--max-batch-size", 64]},
}
GOALS = {FASTAPI: 5, MOSEC: 1}

WRK_SCRIPT = f"""
wrk.method = "POST"
wrk.body = [==[{BODY}]==]
wrk.headers["Content-Type"] = "application/json"

function done(summary, latency)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(failures, summary.requests, summary.duration, latency:percentile(50), latency:percentile(99))
end
"""


@contextlib.contextmanager
def server(arguments: list[object], expected: np.ndarray) -> Iterator[int]:
    """Yields the port, once the server has given the right answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(argument).format(port=port, model=models.path_of("mlp")) for argument in arguments]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while (answer := ask(port)) is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.1)
            np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-6)
            yield port
        finally:
            process.terminate()


def ask(port: int) -> list | None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            connection.request("POST", PATH, BODY)
            response = connection.getresponse()
        except OSError:
            return None
        return json.load(response)["predictions"] if response.status == 200 else None


def run_wrk(script: Path, port: int) -> harness.Sample:
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "-s", script, f"http://127.0.0.1:{port}{PATH}"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    failures, requests, *microseconds = map(float, report.splitlines()[-1].split())
    if failures:
        sys.exit(f"Some requests failed:\n{report}")
    duration, p50, p99 = (value / 1e6 for value in microseconds)
    return harness.Sample(requests / duration, p50, p99)


async def expected_answer() -> np.ndarray:
    async with await aiotf.Model.load(models.path_of("mlp")) as model:
        (answer,) = (await model.predict(models.rows_for("mlp"))).values()
    return answer


def main() -> None:
    expected = asyncio.run(expected_answer())
    with contextlib.ExitStack() as stack:
        script = Path(stack.enter_context(tempfile.TemporaryDirectory()), "post.lua")
        script.write_text(WRK_SCRIPT)
        best: dict[str, str] = {}
        contenders: dict[str, Callable[[], harness.Sample]] = {}
        for name, settings in SETTINGS.items():
            trials = {
                label: functools.partial(run_wrk, script, stack.enter_context(server(arguments, expected)))
                for label, arguments in settings.items()
            }
            rates = {label: max(trial().rate, trial().rate) for label, trial in trials.items()}
            best[name] = max(rates, key=rates.__getitem__)
            contenders[name] = trials[best[name]]
        samples = harness.interleave(contenders)
    harness.print_table(
        ["Server", "Settings", "Requests/s", "p50 ms", "p99 ms", "aiotf's ratio"],
        (
            [
                name,
                best[name],
                f"{sample.rate:,.0f}",
                f"{sample.p50 * 1e3:.1f}",
                f"{sample.p99 * 1e3:.1f}",
                harness.against(samples[OURS].rate / sample.rate, GOALS[name]) if name in GOALS else "",
            ]
            for name, sample in samples.items()
        ),
    )


if __name__ == "__main__":
    if shutil.which("wrk"):
        main()
    else:
        print("Skipped: this benchmark needs wrk. Install it with `apt install wrk` or `brew install wrk`.")
