"""What this process's TensorFlow and CPU offer to an optimized model, and the inputs that oneDNN must not get."""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from aiotf._core.job import Job
from aiotf._graph.operation import Output
from aiotf._ops.registry import registered_ops
from aiotf._session.plan import RunOptions, RunPlan
from aiotf._values.dtypes import Array
from aiotf.native import load

# The kernel that also applies a bias and an activation, for each op that has one.
KERNELS = {
    "Conv2D": "_MklNativeFusedConv2D",
    "DepthwiseConv2dNative": "_MklNativeFusedDepthwiseConv2dNative",
    "MatMul": "_MklNativeFusedMatMul",
}

_CPU_INFO = Path("/proc/cpuinfo")
# tensorflow::IsMKLEnabled(), which weighs TF_ENABLE_ONEDNN_OPTS and the CPU. The C API has nothing like it.
_IS_ENABLED = "_ZN10tensorflow12IsMKLEnabledEv"


def onednn_is_on() -> bool:
    """Whether TensorFlow picks oneDNN's kernels by itself."""
    library = load()
    return hasattr(library, _IS_ENABLED) and bool(ctypes.CFUNCTYPE(ctypes.c_bool)((_IS_ENABLED, library))())


def onednn_kernels_pay() -> bool:
    """TensorFlow leaves oneDNN off on CPUs with only AVX2. Its fused kernels are faster there too, and run if named."""
    if "TF_ENABLE_ONEDNN_OPTS" in os.environ:
        return onednn_is_on()
    return onednn_is_on() or (_cpu_has("avx2") and all(op in registered_ops() for op in KERNELS.values()))


def cpu_has_bfloat16() -> bool:
    """Without these instructions oneDNN emulates bfloat16, which is slower than float32."""
    return _cpu_has("(avx512|amx)_bf16")


def _cpu_has(flag: str) -> bool:
    try:
        return re.search(rf"\b{flag}\b", _CPU_INFO.read_text()) is not None
    except OSError:
        return False


class OneDnnPlan(RunPlan):
    """Leaves some inputs to `plain`: oneDNN gives an empty output the wrong shape, and its ReLU turns NaN into 0."""

    def __init__(self, plain: RunPlan, feeds: Sequence[Output], fetches: Sequence[Output]) -> None:
        super().__init__(plain.runtime, feeds, fetches, [])
        self._plain = plain

    def for_feeds(self, arrays: Sequence[Array]) -> RunPlan:
        for array in arrays:
            if not array.size or (array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size):
                return self._plain
        return self

    def run(self, job: Job, arrays: Sequence[Array], options: RunOptions | None = None) -> list[Array]:
        return RunPlan.run(self.for_feeds(arrays), job, arrays, options)
