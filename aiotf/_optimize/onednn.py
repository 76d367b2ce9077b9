"""What this process's TensorFlow and CPU offer to an optimized model."""

import ctypes
import os
import re
from pathlib import Path

from aiotf._ops.registry import registered_ops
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
