"""`optimize=True` on the zoo, one row a call, against `asyncio.to_thread` and OpenVINO.

`python -m benchmarks.bench_optimize NAME...` measures only some models. BENCH_ROUNDS and BENCH_SECONDS shorten it.
"""

import asyncio
import functools
import statistics
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import aiotf
from aiotf._optimize.onednn import cpu_has_bfloat16, onednn_is_on, onednn_kernels_pay
from benchmarks import harness, peers, zoo

CALLERS = (1, 4)
OPENVINO = "OpenVINO"

Inputs = Mapping[str, np.ndarray]
# Calls a second by the number of callers, and then by contender. "Peer" is the faster `to_thread` around TensorFlow.
Rates = dict[int, dict[str, float]]


def openvino_calls(path: Path, row: Inputs) -> dict[int, Callable[[Inputs], np.ndarray]]:
    """By the number of callers: in float32, compiled for this one shape, and for latency or throughput as suits."""
    sys.modules["openvino_telemetry"] = None  # or the import reports itself to Intel
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(rows.shape) for name, rows in row.items()})

    def compiled_for(hint: str) -> Callable[[Inputs], np.ndarray]:
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": hint})
        mine = threading.local()

        def call(inputs: Inputs) -> np.ndarray:
            if not hasattr(mine, "request"):
                mine.request = compiled.create_infer_request()
            return mine.request.infer(inputs)[0]

        return call

    return {callers: compiled_for("LATENCY" if callers == 1 else "THROUGHPUT") for callers in CALLERS}


class Contest:
    """One model in every runtime. Each is checked to give TensorFlow's answer."""

    def __init__(self, name: str) -> None:
        path, self.row = zoo.path_of(name), zoo.ZOO[name].inputs(1)
        self.tensorflow = peers.blocking_calls_by_name(str(path))
        try:
            self.openvino = openvino_calls(path, self.row)
        except RuntimeError as error:
            print(f"OpenVINO cannot run {name}: {str(error).strip().splitlines()[-1]}\n")
            self.openvino = {}
        self._load = functools.partial(aiotf.Model.load, path, warmup=self.row)
        self.ours = {"Plain": asyncio.run(self._load())}
        self._expected = self.tensorflow["Session.run"](self.row)
        for call in *self.tensorflow.values(), *self.openvino.values():
            self._check(call(self.row))

    def optimize(self) -> None:
        """This times kernels, so the machine must be as quiet as for `measure`."""
        self.ours["Optimized"] = model = asyncio.run(self._load(optimize=True))
        self._check(*asyncio.run(model.predict(self.row)).values())
        if onednn_is_on() and cpu_has_bfloat16():
            self.ours["bfloat16"] = asyncio.run(self._load(precision="bfloat16"))

    def measure(self) -> Rates:
        return {callers: self._rates(callers) for callers in CALLERS}

    def close(self) -> None:
        for model in self.ours.values():
            asyncio.run(model.aclose())

    def _check(self, answer: object) -> None:
        expected = self._expected
        np.testing.assert_allclose(np.reshape(answer, expected.shape), expected, atol=2e-4 * np.ptp(expected))

    def _rates(self, callers: int) -> dict[str, float]:
        blocking = {**self.tensorflow, **({OPENVINO: self.openvino[callers]} if self.openvino else {})}
        contenders = {label: self._with_best_threads(call, callers) for label, call in blocking.items()}
        for label, model in self.ours.items():
            contenders[label] = functools.partial(harness.awaited, functools.partial(model.predict, self.row), callers)
            contenders[label]()  # as the others have had a round, to settle their threads
        rates = {label: sample.rate for label, sample in harness.interleave(contenders).items()}
        return {"Peer": max(rates.pop(label) for label in self.tensorflow), **rates}

    def _with_best_threads(self, call: Callable[[Inputs], object], callers: int) -> Callable[[], harness.Sample]:
        measure = functools.partial(harness.awaited, functools.partial(asyncio.to_thread, call, self.row), callers)
        threads = 1 if callers == 1 else max((1, 2, 4), key=lambda count: measure(threads=count).rate)
        return functools.partial(measure, threads=threads)


def print_results(results: dict[str, Rates]) -> None:
    """Each cell has the figures for 1 and 4 callers. A column's mean is over the models that have a figure in it."""
    labels = list(dict.fromkeys(label for rates in results.values() for label in rates[1] if label != "Peer"))

    def ratios(label: str, names: list[str]) -> list[float]:
        rounds = [[results[name][callers] for name in names if label in results[name][1]] for callers in CALLERS]
        return [statistics.geometric_mean(rate[label] / rate["Peer"] for rate in rates) for rates in rounds if rates]

    def cells(names: list[str]) -> list[str]:
        return [", ".join(f"{ratio:.2f}x" for ratio in ratios(label, names)) for label in labels]

    rows = []
    for name, rates in results.items():
        entry, peer = zoo.ZOO[name], ", ".join(f"{rates[callers]['Peer']:,.0f}" for callers in CALLERS)
        goals = zip(entry.goals or (), ratios("Optimized", [name]), strict=False)
        verdict = ", ".join(f"{goal:g}x{'' if ratio >= goal else ' MISSED'}" for goal, ratio in goals)
        rows.append([entry.title, peer, *cells([name]), verdict])
    rows.append(["Geometric mean", "", *cells(list(results)), ""])
    harness.print_table(["Model", "Peer, calls/s", *labels, "Goal"], rows)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(zoo.ZOO):
        sys.exit(f"The zoo has no {', '.join(sorted(unknown))}. It has: {', '.join(zoo.ZOO)}.")
    print(f"Ratios to the faster to_thread peer. oneDNN: {onednn_is_on()}. If optimized: {onednn_kernels_pay()}.\n")
    results = {}
    for name in names or zoo.ZOO:
        if zoo.path_of(name).exists():
            contest = Contest(name)
            contest.optimize()
            results[name] = contest.measure()
            contest.close()
        else:
            print(f"{zoo.ZOO[name].title} is skipped. Export it with `make build/{name}`, which downloads it.\n")
    print_results(results)


if __name__ == "__main__":
    main(sys.argv[1:])
