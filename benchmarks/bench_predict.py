"""`model.predict` with default settings and one row a call, against `asyncio.to_thread` around TensorFlow."""

import asyncio
import functools

import numpy as np

import aiotf
from benchmarks import harness, models, peers

GOALS = {"affine": {1: 2.5, 64: 3.5}, "mlp": {1: 2, 64: 3}, "mobilenet": {1: 1, 4: 1}}


def measure(name: str):
    path, rows = models.path_of(name), models.rows_for(name)
    model = asyncio.run(aiotf.Model.load(path))
    (answer,) = asyncio.run(model.predict(rows)).values()
    np.testing.assert_allclose(answer, peers.blocking_calls(str(path))["Session.run"](rows), rtol=1e-4, atol=1e-6)
    for callers, goal in GOALS[name].items():
        to_thread = peers.to_thread_contenders(name, callers)
        predict = functools.partial(model.predict, rows)
        ours = {backend: functools.partial(harness.awaited, predict, callers, backend) for backend in harness.BACKENDS}
        with peers.bare_session_runs(model, rows) as runs:
            floors = {f"floor {index}": functools.partial(harness.blocking, run) for index, run in enumerate(runs)}
            rate = {key: sample.rate for key, sample in harness.interleave(to_thread | ours | floors).items()}
        yield [
            models.TITLES[name],
            callers,
            *(f"{rate[key]:,.0f}" for key in (*to_thread, *ours)),
            f"{max(rate[key] for key in floors):,.0f}",
            harness.against(rate["asyncio"] / max(rate[key] for key in to_thread), goal),
        ]
    asyncio.run(model.aclose())


if __name__ == "__main__":
    print("Calls a second. The ratio is aiotf on asyncio to the faster peer.\n")
    header = [
        "Model",
        "Callers",
        "to_thread(signature)",
        "to_thread(Session.run)",
        *harness.BACKENDS,
        "Bare run",
        "Ratio",
    ]
    harness.print_table(header, (row for name in GOALS for row in measure(name)))
