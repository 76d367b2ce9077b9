"""`optimize=True` and bfloat16 on three real models, one row a call, against `asyncio.to_thread` and OpenVINO.

Run it again with TF_ENABLE_ONEDNN_OPTS=0 for the figures without oneDNN.
"""

import asyncio
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import aiotf
from aiotf._optimize.onednn import cpu_has_bfloat16, onednn_is_on, onednn_kernels_pay
from benchmarks import harness, models, peers

MINILM = models.FOLDER.parent / "minilm"
GOALS = {"MobileNetV2": {1: 1.8, 4: 1.8}, "ResNet50": {1: 1.3, 4: 1.3}, "MiniLM": {1: 1.2, 4: 1.4}}
BFLOAT16_GOALS = {"MobileNetV2": 2, "ResNet50": 2}
OPENVINO_GOAL = 0.8  # with 4 callers


def real_models() -> Iterator[tuple[str, Path, str, np.ndarray]]:
    """Each one's title and path, the name of its input, and a row."""
    for name in "mobilenet", "resnet":
        yield models.TITLES[name], models.path_of(name), "x", models.rows_for(name)
    if MINILM.exists():
        yield "MiniLM", MINILM, "token_ids", np.random.default_rng(0).integers(1000, 30_000, (1, 32), np.int32)
    else:
        print("MiniLM is skipped. Export it with `make build/minilm`, which downloads it.\n")


def openvino_call(path: Path, row: np.ndarray, callers: int) -> Callable[[np.ndarray], np.ndarray]:
    """In float32, compiled for this one shape, and for latency or throughput as suits the callers."""
    sys.modules["openvino_telemetry"] = None  # or the import reports itself to Intel
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(row.shape))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY" if callers == 1 else "THROUGHPUT"}
    compiled, mine = core.compile_model(model, "CPU", settings), threading.local()

    def call(rows: np.ndarray) -> np.ndarray:
        if not hasattr(mine, "request"):
            mine.request = compiled.create_infer_request()
        return mine.request.infer(rows)[0]

    return call


def with_best_threads(call: Callable[[np.ndarray], object], row: np.ndarray, callers: int) -> Callable:
    measure = functools.partial(harness.awaited, functools.partial(asyncio.to_thread, call, row), callers)
    threads = 1 if callers == 1 else max((1, 2, 3, 4), key=lambda count: measure(threads=count).rate)
    return functools.partial(measure, threads=threads)


def rates(blocking: dict, ours: dict[str, aiotf.Model], row: np.ndarray, callers: int) -> dict[str, float]:
    contenders = {label: with_best_threads(call, row, callers) for label, call in blocking.items()}
    for label, model in ours.items():
        contenders[label] = functools.partial(harness.awaited, functools.partial(model.predict, row), callers)
        contenders[label]()  # as the others have had a round, to settle their threads
    return {label: sample.rate for label, sample in harness.interleave(contenders).items()}


def measure(title: str, path: Path, input_name: str, row: np.ndarray) -> Iterator[list[object]]:
    settings = {"plain": {}, "optimized": {"optimize": True}}
    if onednn_is_on() and cpu_has_bfloat16():
        settings["bfloat16"] = {"precision": "bfloat16"}
    ours = {label: asyncio.run(aiotf.Model.load(path, warmup=row, **chosen)) for label, chosen in settings.items()}
    tensorflow = peers.blocking_calls(str(path), input_name)
    expected = tensorflow["Session.run"](row)
    for callers, goal in GOALS[title].items():
        blocking = {**tensorflow, "OpenVINO": openvino_call(path, row, callers)}
        for answer in *(call(row) for call in blocking.values()), *asyncio.run(ours["optimized"].predict(row)).values():
            np.testing.assert_allclose(np.reshape(answer, expected.shape), expected, atol=1e-4 * np.ptp(expected))
        rate = rates(blocking, ours, row, callers)
        peer = max(rate[label] for label in tensorflow)
        ratio = {label: value / peer for label, value in rate.items()}
        bfloat16, share = (
            f"{ratio['bfloat16']:.2f}x" if "bfloat16" in ours else "",
            rate["optimized"] / rate["OpenVINO"],
        )
        if bfloat16 and title in BFLOAT16_GOALS:
            bfloat16 = harness.against(ratio["bfloat16"], BFLOAT16_GOALS[title])
        yield [
            *(title, callers, f"{peer:.1f}", f"{ratio['plain']:.2f}x", harness.against(ratio["optimized"], goal)),
            *(bfloat16, f"{ratio['OpenVINO']:.2f}x"),
            f"{share:.2f}x" if callers == 1 else harness.against(share, OPENVINO_GOAL),
        ]
    for model in ours.values():
        asyncio.run(model.aclose())


if __name__ == "__main__":
    print(f"Ratios to the faster to_thread peer. oneDNN: {onednn_is_on()}. If optimized: {onednn_kernels_pay()}.\n")
    header = [
        "Model",
        "Callers",
        "Peer, calls/s",
        "Plain",
        "Optimized",
        "bfloat16",
        "OpenVINO",
        "Optimized to OpenVINO",
    ]
    harness.print_table(header, (line for model in real_models() for line in measure(*model)))
