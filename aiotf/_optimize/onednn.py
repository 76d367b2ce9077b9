"""What oneDNN offers to an optimized model, given this process's TensorFlow and CPU."""

import os

from aiotf._ops.registry import registered_ops
from aiotf._platform.cpus import cpu_has
from aiotf._platform.library import onednn_is_enabled
from aiotf.native import load

# The kernel that also applies a bias and an activation, for each op that has one.
KERNELS = {
    "Conv2D": "_MklNativeFusedConv2D",
    "DepthwiseConv2dNative": "_MklNativeFusedDepthwiseConv2dNative",
    "MatMul": "_MklNativeFusedMatMul",
}


def onednn_is_on() -> bool:
    """Whether TensorFlow picks oneDNN's kernels by itself."""
    return onednn_is_enabled(load())


def onednn_kernels_pay() -> bool:
    """TensorFlow leaves oneDNN off on CPUs with only AVX2. Its fused kernels are faster there too, and run if named."""
    if "TF_ENABLE_ONEDNN_OPTS" in os.environ:
        return onednn_is_on()
    return onednn_is_on() or (cpu_has("AVX2") and all(op in registered_ops() for op in KERNELS.values()))


def cpu_has_bfloat16() -> bool:
    """Without these instructions oneDNN emulates bfloat16, which is slower than float32."""
    return cpu_has("AVX512BF16") or cpu_has("AMXBF16")
