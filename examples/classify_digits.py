"""Classifies every sample of digits.npz concurrently, and watches the event loop meanwhile."""

import asyncio
import time
from pathlib import Path

import numpy as np

import aiotf

HERE = Path(__file__).parent
TICK_SECONDS = 0.001


async def watch_loop(stalls: list[float]) -> None:
    while True:
        before = time.perf_counter()
        await asyncio.sleep(TICK_SECONDS)
        stalls.append(time.perf_counter() - before - TICK_SECONDS)


async def main(pixels: np.ndarray, labels: np.ndarray) -> None:
    stalls = [0.0]
    watcher = asyncio.create_task(watch_loop(stalls))
    async with await aiotf.Model.load(HERE / "digits_model", warmup=pixels[:1]) as model:
        start = time.perf_counter()
        results = await asyncio.gather(*(model.predict(image[None]) for image in pixels))
        elapsed = time.perf_counter() - start
    watcher.cancel()
    digits = np.concatenate([outputs["digit"] for outputs in results])
    print(f"Accuracy: {np.mean(digits == labels):.1%} on {len(labels)} digits that the model has not seen")
    print(f"Rate: {len(labels) / elapsed:,.0f} calls a second")
    print(f"Longest stall of the loop, loading included: {max(stalls) * 1000:.1f} ms")


if __name__ == "__main__":
    with np.load(HERE / "digits.npz") as data:
        asyncio.run(main(data["pixels"], data["labels"]))
