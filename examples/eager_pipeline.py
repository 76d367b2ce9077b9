"""A pipeline in async mode: each source's batches are computed while its next one is still arriving.

Every source has a stream of its own, so the one that sends a malformed batch fails alone.
"""

import asyncio

import numpy as np

import aiotf

FEATURES, CLASSES, ROWS, BATCHES = 64, 4, 256, 20


async def arriving(batches):
    """Stands in for a socket."""
    for batch in batches:
        await asyncio.sleep(0.001)
        yield batch


async def mean_probabilities(ctx, weights, source):
    async with ctx.stream() as stream:
        total = await stream.variable(np.zeros(CLASSES, np.float32))
        rows = 0
        async for batch in source:
            # None of these waits for a result: each queues an op and goes on.
            logits = await stream.execute("MatMul", batch, weights)
            probabilities = await stream.execute("Softmax", logits)
            await total.assign_add(await stream.execute("Sum", probabilities, 0))
            rows += len(batch)
        mean = await stream.execute("RealDiv", total, rows)
        return await mean.numpy()


def with_numpy(weights, batches):
    scores = np.exp(np.concatenate(batches) @ weights)
    return (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0)


async def main():
    random = np.random.default_rng(0)
    weights = random.normal(0, 0.2, (FEATURES, CLASSES)).astype(np.float32)
    sources = {name: list(random.random((BATCHES, ROWS, FEATURES), np.float32)) for name in ("north", "south", "west")}
    sources["west"][5] = sources["west"][5][:, :10]

    async with aiotf.EagerContext(async_mode=True) as ctx:
        shared = await ctx.tensor(weights)
        pipelines = [mean_probabilities(ctx, shared, arriving(batches)) for batches in sources.values()]
        results = await asyncio.gather(*pipelines, return_exceptions=True)

    for (name, batches), result in zip(sources.items(), results, strict=True):
        if isinstance(result, aiotf.Error):
            print(f"{name}: {result}")
        else:
            np.testing.assert_allclose(result, with_numpy(weights, batches), rtol=1e-4)
            print(f"{name}: {result.round(3)} matches NumPy")


if __name__ == "__main__":
    asyncio.run(main())
