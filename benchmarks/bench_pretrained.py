"""all-MiniLM-L6-v2, with 64 callers of one sentence each: batched `model.predict` against `asyncio.to_thread`."""

import asyncio
import functools
from pathlib import Path

import numpy as np

import aiotf
from benchmarks import harness

MODEL = Path(__file__).parent.parent / "build" / "minilm"
CALLERS = 64
TOKENS = 16


def measure() -> dict[str, harness.Sample]:
    from benchmarks import peers

    # A call waits for 63 others, so a round must be long enough for each caller to make several.
    harness.SECONDS, harness.ROUNDS = 4 * harness.SECONDS, max(1, harness.ROUNDS // 2)
    row = np.random.default_rng(0).integers(1000, 30_000, (1, TOKENS), np.int32)
    calls = peers.blocking_calls(str(MODEL), "token_ids")
    contenders = {}
    for label, call in calls.items():
        call(row)
        run = functools.partial(harness.awaited, functools.partial(asyncio.to_thread, call, row), CALLERS)
        threads = max((1, 2, 3, 6), key=lambda count: run(threads=count).rate)
        contenders[f"to_thread({label})"] = functools.partial(run, threads=threads)
    models = {
        "aiotf": asyncio.run(aiotf.Model.load(MODEL)),
        "aiotf, batched": asyncio.run(aiotf.Model.load(MODEL, batching=aiotf.Batching(max_size=64))),
    }
    for label, model in models.items():
        answer = asyncio.run(model.predict(row))["embedding"]
        np.testing.assert_allclose(answer, calls["Session.run"](row), atol=1e-5)
        contenders[label] = functools.partial(harness.awaited, functools.partial(model.predict, row), CALLERS)
    samples = harness.interleave(contenders)
    for model in models.values():
        asyncio.run(model.aclose())
    return samples


def main() -> None:
    if not (MODEL / "saved_model.pb").exists():
        print("Skipped: the model is not in build/minilm. Export it with `make build/minilm`, which downloads it.")
        return
    samples = measure()
    best_peer = max(sample.rate for label, sample in samples.items() if label.startswith("to_thread"))
    print(f"{CALLERS} callers, one sentence of {TOKENS} tokens a call. The ratio is to the faster peer.\n")
    harness.print_table(
        ["Contender", "Calls a second", "p50, ms", "p99, ms", "Ratio"],
        (
            [label, f"{s.rate:,.0f}", f"{s.p50 * 1e3:,.0f}", f"{s.p99 * 1e3:,.0f}", f"{s.rate / best_peer:.2f}x"]
            for label, s in samples.items()
        ),
    )


if __name__ == "__main__":
    main()
