"""Sequences: distilgpt2's tokens a second, a GRU's CPU time for a step, and memory over many steps.

`python -m benchmarks.bench_sequences [long] [mixed] [gru] [memory]` runs some of them.
"""

import asyncio
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import aiotf
from benchmarks import harness

BUILD = Path(__file__).parent.parent / "build"
DECODER, ONNX_DECODER = BUILD / "distilgpt2", BUILD / "distilgpt2.onnx"
LAYERS = 6
CACHE = ["mask", *(f"{kind}_{layer}" for layer in range(LAYERS) for kind in ("keys", "values"))]
STATE = {name: f"next_{name}" for name in CACHE}
BATCHING = aiotf.Batching(pad_values=dict.fromkeys(CACHE, 0))
LONG, MIXED = [1000], [61, 74, 85, 97, 103, 118, 126, 140]
TOKENS = 20  # for each caller in a round, after one that is not timed

# Takes a token, and gives the likeliest next one.
Step = Callable[[int], Awaitable[int]]
# Opens a stream that goes on from a cache.
Stream = Callable[[dict[str, np.ndarray]], contextlib.AbstractAsyncContextManager[Step]]


def with_sequences(model: aiotf.Model) -> Stream:
    @contextlib.asynccontextmanager
    async def stream(cache: dict[str, np.ndarray]) -> AsyncIterator[Step]:
        given = dict(cache)

        async def step(token: int) -> int:
            outputs = await sequence.predict({"tokens": [[token]], **given}, signature="extend")
            given.clear()
            return int(outputs["logits"].argmax())

        async with model.sequence(STATE) as sequence:
            yield step

    return stream


def with_tensorflow() -> Stream:
    """`to_thread` around the loaded signature, with the cache kept in eager tensors."""
    import tensorflow as tf

    loaded = tf.saved_model.load(str(DECODER))

    @contextlib.asynccontextmanager
    async def stream(cache: dict[str, np.ndarray]) -> AsyncIterator[Step]:
        kept = {name: tf.constant(value) for name, value in cache.items()}

        def step(token: int) -> int:
            outputs = loaded.signatures["extend"](tokens=tf.constant([[token]]), **kept)
            kept.update({name: outputs[output] for name, output in STATE.items()})
            return int(outputs["logits"].numpy().argmax())

        yield functools.partial(asyncio.to_thread, step)

    return stream


def with_onnx_runtime(threads: int) -> Stream:
    """`to_thread` around `run_with_iobinding`, with the cache kept in the runtime's own values."""
    import onnxruntime

    if not ONNX_DECODER.exists():
        from benchmarks import gpt2_onnx
        from examples.export_gpt2 import download

        gpt2_onnx.write(*download("distilbert/distilgpt2")[:2], ONNX_DECODER)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(ONNX_DECODER, options, providers=["CPUExecutionProvider"])

    @contextlib.asynccontextmanager
    async def stream(cache: dict[str, np.ndarray]) -> AsyncIterator[Step]:
        stacked = (np.stack([cache[f"keys_{layer}"], cache[f"values_{layer}"]]) for layer in range(LAYERS))
        kept = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, stacked))

        def step(token: int) -> int:
            binding = session.io_binding()
            binding.bind_cpu_input("tokens", np.array([[token]], np.int32))
            binding.bind_cpu_input("positions", np.array([[kept[0].shape()[3]]], np.int32))
            binding.bind_output("logits")
            for layer, value in enumerate(kept):
                binding.bind_ortvalue_input(f"past_{layer}", value)
                binding.bind_output(f"present_{layer}")
            session.run_with_iobinding(binding)
            logits, *kept[:] = binding.get_outputs()
            return int(logits.numpy().argmax())

        yield functools.partial(asyncio.to_thread, step)

    return stream


async def generate(stream: Stream, caches: list[dict[str, np.ndarray]], threads: int) -> tuple[float, list[list[int]]]:
    """Tokens a second, and each caller's tokens. The callers start together, but nothing keeps them in step."""

    async def caller(step: Step, tokens: list[int], count: int) -> None:
        for _ in range(count):
            tokens.append(await step(tokens[-1]))

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
    texts = [[262] for _ in caches]
    async with contextlib.AsyncExitStack() as stack:
        steps = [await stack.enter_async_context(stream(cache)) for cache in caches]
        for count in 1, TOKENS:
            start = time.perf_counter()
            await asyncio.gather(*(caller(step, text, count) for step, text in zip(steps, texts, strict=True)))
        return len(caches) * TOKENS / (time.perf_counter() - start), texts


def caches_of(model: aiotf.Model, lengths: list[int]) -> list[dict[str, np.ndarray]]:
    async def cache(length: int) -> dict[str, np.ndarray]:
        async with model.sequence(STATE) as sequence:
            await sequence.predict(random.integers(0, 50_000, (1, length)), signature="prompt")
            return await sequence.state()

    random = np.random.default_rng(0)
    return [asyncio.run(cache(length)) for length in lengths]


def decoding(lengths: list[int], goals: dict[str, float]) -> None:
    plain = asyncio.run(aiotf.Model.load(DECODER, batching=BATCHING))
    optimized = asyncio.run(aiotf.Model.load(DECODER, batching=BATCHING, optimize=True))
    caches, is_alone = caches_of(plain, lengths), len(lengths) == 1
    tensorflow = with_tensorflow()
    # Each has the settings to try: a stream, and the threads behind `to_thread`.
    candidates = {
        "to_thread, tensors kept": [(tensorflow, threads) for threads in ([1] if is_alone else [2, 4])],
        "ONNX Runtime, IOBinding": [(with_onnx_runtime(0), 1), *([] if is_alone else [(with_onnx_runtime(1), 2)])],
        "aiotf": [(with_sequences(plain), 1)],
        "aiotf, optimize=True": [(with_sequences(optimized), 1)],
    }
    contenders, texts = {}, []
    for label, settings in candidates.items():
        trials = [asyncio.run(generate(stream, caches, threads)) for stream, threads in settings]
        contenders[label] = settings[max(range(len(trials)), key=lambda index: trials[index][0])]
        texts.append(trials[0][1])
    assert all(text == texts[0] for text in texts), "The contenders' greedy tokens differ."
    rounds = [
        {label: asyncio.run(generate(stream, caches, threads))[0] for label, (stream, threads) in contenders.items()}
        for _ in range(harness.ROUNDS)
    ]
    rows = []
    for label in contenders:
        ratio = statistics.median(rates[label] / rates["to_thread, tensors kept"] for rates in rounds)
        verdict = harness.against(ratio, goals[label]) if label in goals else f"{ratio:.2f}x"
        rows.append([label, f"{statistics.median(rates[label] for rates in rounds):.1f}", verdict])
    print(f"distilgpt2, with contexts of {lengths} tokens, one for each caller.\n")
    harness.print_table(["Contender", "Tokens a second", "Ratio"], rows)
    gain = statistics.median(rates["aiotf, optimize=True"] / rates["aiotf"] for rates in rounds)
    print(f"Optimized to plain: {harness.against(gain, 0.95)}\n")
    for model in plain, optimized:
        asyncio.run(model.aclose())


def gru_model(features: int = 80, units: int = 256) -> aiotf.Model:
    graph, random = aiotf.Graph(), np.random.default_rng(0)
    frame, h = graph.placeholder("float32", [None, features]), graph.placeholder("float32", [None, units])

    def dense(x: aiotf.Output, size: int) -> aiotf.Output:
        return x @ random.normal(0, 0.05, (x.shape[1], size)).astype(np.float32) + np.full(size, 0.01, np.float32)

    new, old = (graph.op("Split", 1, dense(x, 3 * units), num_split=3) for x in (frame, h))
    update, reset = (graph.op("Sigmoid", new[gate] + old[gate]) for gate in (0, 1))
    next_h = update * h + (1 - update) * graph.op("Tanh", new[2] + reset * old[2])
    names = {"inputs": {"frame": frame, "h": h}, "outputs": {"next_h": next_h, "scores": dense(next_h, 10)}}
    return asyncio.run(aiotf.Model.from_graph(graph, **names, batching=aiotf.Batching()))


def gru(callers: int = 100, steps: int = 100) -> None:
    model, frames = gru_model(), np.random.default_rng(0).normal(size=(callers, 1, 80)).astype(np.float32)

    async def by_hand(frame: np.ndarray) -> None:
        h = np.zeros((1, 256), np.float32)
        for _ in range(steps):
            h = (await model.predict({"frame": frame, "h": h}))["next_h"]

    async def in_sequence(frame: np.ndarray) -> None:
        async with model.sequence({"h": "next_h"}) as sequence:
            for _ in range(steps):
                await sequence.predict({"frame": frame})

    async def microseconds(caller: Callable[[np.ndarray], Awaitable[None]]) -> float:
        start = time.process_time()
        await asyncio.gather(*map(caller, frames))
        return (time.process_time() - start) / callers / steps * 1e6

    rounds = [
        [asyncio.run(microseconds(caller)) for caller in (by_hand, in_sequence)] for _ in range(3 * harness.ROUNDS)
    ]
    predict, sequence = np.median(rounds, axis=0)
    print(f"A GRU of 256 units with {callers} callers: CPU time of a step, in all threads.\n")
    ratio = harness.within(statistics.median(second / first for first, second in rounds), 1)
    harness.print_table(["Batched predict", "Sequences", "Ratio"], [[f"{predict:.1f} us", f"{sequence:.1f} us", ratio]])
    asyncio.run(model.aclose())


def memory(callers: int = 4) -> None:
    """Needs Linux. Each text lasts 30 to 60 tokens, and then its caller begins another, so the state stays level."""

    def megabytes() -> float:
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    async def caller(number: int, steps: int) -> None:
        while steps > 0:
            async with model.sequence(STATE) as sequence:
                await sequence.predict([range(20 + 10 * number)], signature="prompt")
                for _ in range(min(steps, 30 + 10 * number)):
                    await sequence.predict([[262]], signature="extend")
                    sizes.append(megabytes())
                    steps -= 1

    async def peak(steps: int) -> float:
        await asyncio.gather(*(caller(number, steps) for number in range(callers)))
        return max(sizes)

    model, sizes = asyncio.run(aiotf.Model.load(DECODER, batching=BATCHING)), []
    few, many = asyncio.run(peak(60)), asyncio.run(peak(540))
    print(f"distilgpt2 with {callers} callers whose texts come and go: the most memory held.\n")
    harness.print_table(["After 60 steps each", "After 600"], [[f"{few:,.0f} MB", f"{many:,.0f} MB"]])
    asyncio.run(model.aclose())


PARTS = {
    "long": functools.partial(decoding, LONG, {"aiotf": 0.95}),
    "mixed": functools.partial(decoding, MIXED, {"aiotf": 2, "aiotf, optimize=True": 3}),
    "gru": gru,
    "memory": memory,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        if part == "gru" or DECODER.is_dir():
            PARTS[part]()
        else:
            print(f"Skipped {part}: export the model with `make build/distilgpt2`, which downloads it.")
