"""A run flushes subnormal numbers as TensorFlow's own threads do, wherever its ops execute."""

import numpy as np
import pytest

import aiotf
from aiotf._session.step import INLINE, USUAL_POOL
from aiotf._values import protos

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.everywhere
async def test_a_run_flushes_on_either_thread_and_its_worker_does_not_afterwards(one_worker):
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [2])
    scaled = x * graph.constant(np.float32([1e-10, 1e30]))  # a subnormal result, and a subnormal operand
    async with aiotf.Session(graph, executor=one_worker) as session:
        for pool in INLINE, USUAL_POOL:
            options = protos.RunOptions(inter_op_thread_pool=pool)
            assert (await session.run(scaled, {x: [1e-30, 1e-40]}, options=options)).tolist() == [0, 0]
        assert {(await session.run(scaled, {x: [1e-30, 1e-40]})).tobytes() for _ in range(30)} == {bytes(8)}
        assert (await session.run(graph.op("Identity", x), {x: np.array([1e-40, 1.0])}))[0] > 0
        with pytest.raises(aiotf.errors.InvalidArgumentError):
            await session.run(scaled)
        assert await one_worker.run(lambda: np.float32(1e-30) * np.float32(1e-10)) > 0
