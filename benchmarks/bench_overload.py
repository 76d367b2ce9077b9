"""Ten times more calls than the MLP can serve, with `max_queue`: latency and memory over time."""

import asyncio
import re
import time
from pathlib import Path

import numpy as np

import aiotf
from benchmarks import harness, models

ROWS = 256  # a call is this heavy so that one loop can offer ten times the capacity
MAX_QUEUE = 16
WINDOWS, WINDOW_SECONDS = 4, 2.0


async def window(model: aiotf.Model, rows: np.ndarray, rate: float) -> list[str]:
    latencies, running, offered = [], set(), 0

    async def call() -> None:
        start = time.perf_counter()
        try:
            await model.predict(rows)
        except aiotf.errors.OverloadedError:
            return
        latencies.append(time.perf_counter() - start)

    begin = time.perf_counter()
    while (elapsed := time.perf_counter() - begin) < WINDOW_SECONDS:
        while offered < elapsed * rate:
            offered += 1
            task = asyncio.create_task(call())
            running.add(task)
            task.add_done_callback(running.discard)
        await asyncio.sleep(0.001)
    resident_kb = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    await asyncio.gather(*running)
    p50, p99 = np.percentile(latencies, [50, 99]) * 1e3
    return [f"{offered:,}", f"{len(latencies):,}", f"{p50:.0f}", f"{p99:.0f}", f"{resident_kb / 1024:.0f}"]


async def main(label: str, batching: aiotf.Batching | None) -> list[list[str]]:
    rows = models.rows_for("mlp", ROWS)
    async with (
        aiotf.Executor(max_queue=MAX_QUEUE) as executor,
        await aiotf.Model.load(models.path_of("mlp"), executor=executor, batching=batching, warmup=rows) as model,
    ):
        start = time.perf_counter()
        for _ in range(10):
            await asyncio.gather(*(model.predict(rows) for _ in range(MAX_QUEUE)))
        capacity = 10 * MAX_QUEUE / (time.perf_counter() - start)
        return [[label, index + 1, *await window(model, rows, 10 * capacity)] for index in range(WINDOWS)]


if __name__ == "__main__":
    table = asyncio.run(main("off", None)) + asyncio.run(main("on", aiotf.Batching(4 * ROWS)))
    harness.print_table(["Batching", "Window", "Offered", "Served", "p50 ms", "p99 ms", "Resident MB"], table)
