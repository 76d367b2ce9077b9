"""Trains a linear regression by gradient descent, while another task shows that the event loop stays free."""

import asyncio
import time

import numpy as np

import aiotf


def build():
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None, 3], name="x")
    y = graph.placeholder("float32", [None, 1], name="y")
    weights = graph.variable(np.zeros((3, 1), np.float32), name="weights")
    bias = graph.variable(0.0, name="bias")
    loss = graph.op("Mean", (x @ weights + bias - y) ** 2, [0, 1], name="loss")
    weights_grad, bias_grad = graph.gradients(loss, [weights, bias])
    updates = [weights.assign_sub(0.05 * weights_grad), bias.assign_sub(0.05 * bias_grad)]
    graph.op("NoOp", control_inputs=updates, name="train")
    graph.initializer(name="init")
    return graph


async def heartbeat(delays):
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        delays.append(time.perf_counter() - before - 0.005)


async def main(graph, x, y):
    delays = []
    beating = asyncio.create_task(heartbeat(delays))
    async with aiotf.Session(graph) as session:
        await session.run("init")
        for step in range(200):
            loss = await session.run("loss:0", {"x:0": x, "y:0": y}, targets="train")
            if step % 40 == 0:
                print(f"step {step:3}: loss {loss:.4f}")
        weights, bias = await session.run(["weights:0", "bias:0"])
    beating.cancel()
    print(f"weights {weights.ravel().round(2)}, bias {bias:.1f}")
    print(f"The loop woke {len(delays)} times meanwhile, at most {max(delays) * 1000:.1f} ms late.")


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((200_000, 3), np.float32)
    y = x @ [[2.0], [-3.0], [0.5]] + 4.0 + 0.1 * random.standard_normal((len(x), 1))
    # Building is synchronous, and the first graph loads TensorFlow's library, so it comes before the loop starts.
    asyncio.run(main(build(), x, y.astype(np.float32)))
