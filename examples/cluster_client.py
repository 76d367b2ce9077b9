"""Runs a graph and a model on the tasks of cluster_worker.py: `python examples/cluster_client.py grpc://HOST:PORT`.

Those listen on every interface with no authentication. Read the warning there first.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np

import aiotf

HERE = Path(__file__).parent


async def sum_of_squares(graph: aiotf.Graph, target: str, numbers: np.ndarray) -> None:
    """Gives each device of the cluster a share, in one run."""
    async with aiotf.Session(graph, target=target) as session:
        devices = [device.name for device in await session.list_devices(timeout=30) if device.type == "CPU"]
        feeds, sums = {}, []
        for device, share in zip(devices, np.array_split(numbers, len(devices)), strict=True):
            x = graph.placeholder("int64", [None])
            feeds[x] = share
            sums.append(graph.op("Sum", graph.op("Square", x, device=device), 0, device=device))
        total = await session.run(graph.op("AddN", sums), feeds, timeout=30)
    print(f"Sum of squares over {len(devices)} devices: {total}")


async def classify(target: str, pixels: np.ndarray, labels: np.ndarray) -> None:
    # The worker reads the variables, so the folder must have the same path there.
    batching = aiotf.Batching(max_size=64)
    async with await aiotf.Model.load(HERE / "digits_model", target=target, batching=batching, timeout=30) as model:
        results = await asyncio.gather(*(model.predict(image[None], timeout=30) for image in pixels))
    digits = np.concatenate([outputs["digit"] for outputs in results])
    print(f"Accuracy: {np.mean(digits == labels):.1%}")


if __name__ == "__main__":
    asyncio.run(sum_of_squares(aiotf.Graph(), sys.argv[1], np.arange(1000)))
    with np.load(HERE / "digits.npz") as data:
        asyncio.run(classify(sys.argv[1], data["pixels"], data["labels"]))
