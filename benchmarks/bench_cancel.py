"""With a single worker: from cancelling a long run to the answer of the next call."""

import asyncio
import contextlib
import statistics
import time

import numpy as np

import aiotf
from benchmarks import harness, models

GOAL_MS = 20
REPEATS = 21


async def recovery_ms(long_call, short_call) -> list[float]:
    await short_call()
    times = []
    for _ in range(REPEATS):
        task = asyncio.ensure_future(long_call())
        await asyncio.sleep(0.1)
        assert not task.done()
        start = time.perf_counter()
        task.cancel()
        await short_call()
        times.append((time.perf_counter() - start) * 1e3)
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return times


async def main() -> None:
    graph = aiotf.Graph()
    dequeue = graph.op("QueueDequeueV2", graph.op("FIFOQueueV2", component_types=["int32"]), component_types=["int32"])
    one = graph.constant(1)
    long, short = np.ones((1, 100_000, 8), np.float32), np.ones((1, 2, 8), np.float32)
    async with (
        aiotf.Executor(workers=1) as executor,
        await aiotf.Model.load(models.path_of("loop"), executor=executor) as loop,
        await aiotf.Model.load(models.path_of("lstm"), executor=executor) as lstm,
        aiotf.Session(graph, executor=executor) as session,
    ):
        cases = {
            "tf.while_loop": await recovery_ms(lambda: loop.predict(10**9), lambda: loop.predict(1)),
            "Keras LSTM, 100,000 steps": await recovery_ms(lambda: lstm.predict(long), lambda: lstm.predict(short)),
            "Blocked dequeue": await recovery_ms(lambda: session.run(dequeue), lambda: session.run(one)),
        }
    harness.print_table(
        ["Cancelled run", "Median, ms", "Worst, ms"],
        ([name, harness.within(statistics.median(ms), GOAL_MS), f"{max(ms):.1f}"] for name, ms in cases.items()),
    )


if __name__ == "__main__":
    asyncio.run(main())
