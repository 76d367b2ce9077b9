"""A feed and a fetch of 100 MB through an identity: the time, the copies, and the loop's longest stall."""

import asyncio
import functools
import re
import statistics
import time
from pathlib import Path

import numpy as np

import aiotf
from benchmarks import harness, models, peers

VALUE = np.ones(25_000_000, np.float32)


def peak_bytes() -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


async def measure(call) -> tuple[float, float, float, float]:
    """Seconds, extra peak memory in sizes of the value, the longest stall, and the loop thread's CPU time."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, stalls = peak_bytes(), []
    start, cpu = time.perf_counter(), time.thread_time()
    task = asyncio.ensure_future(call(VALUE))
    while not task.done():
        before = time.perf_counter()
        await asyncio.wait([task], timeout=0.005)
        stalls.append(max(0, time.perf_counter() - before - 0.005))
    return time.perf_counter() - start, (peak_bytes() - resident) / VALUE.nbytes, max(stalls), time.thread_time() - cpu


async def main() -> None:
    path = models.path_of("identity")
    calls = {
        f"to_thread({label})": functools.partial(asyncio.to_thread, call)
        for label, call in peers.blocking_calls(str(path)).items()
    }
    async with await aiotf.Model.load(path, warmup=VALUE) as model:
        calls["aiotf"] = model.predict
        rounds = [{name: await measure(call) for name, call in calls.items()} for _ in range(harness.ROUNDS)]
    rows = []
    for name in calls:
        seconds, copies, stall, cpu = map(statistics.median, zip(*(r[name] for r in rounds), strict=True))
        rows.append([name, f"{seconds * 1e3:.0f}", f"{copies:.1f}", f"{stall * 1e3:.1f}", f"{cpu * 1e3:.1f}"])
    harness.print_table(["", "ms", "Copies alive at the peak", "Longest stall, ms", "CPU on the loop, ms"], rows)


if __name__ == "__main__":
    asyncio.run(main())
