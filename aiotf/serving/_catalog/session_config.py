"""Reads TF Serving's --tensorflow_session_config_file, which is a ConfigProto in text form."""

import logging
from typing import Any

from google.protobuf import text_format

from aiotf._loading.urls import require_local
from aiotf._util.schemas import Schema, message_classes
from aiotf.errors import InvalidArgumentError
from aiotf.serving._catalog.config_files import read_text

logger = logging.getLogger("aiotf.serving")

_TOGGLES = {
    "layout_optimizer": 1,
    "constant_folding": 3,
    "arithmetic_optimization": 7,
    "dependency_optimization": 8,
    "loop_optimization": 9,
    "function_optimization": 10,
    "debug_stripper": 11,
    "shape_optimization": 13,
    "remapping": 14,
    "pin_to_host_optimization": 18,
    "implementation_selector": 22,
    "auto_mixed_precision": 23,
    "common_subgraph_elimination": 24,
    "auto_mixed_precision_mkl": 25,
    "auto_mixed_precision_onednn_bfloat16": 31,
}
# The C API reads no text form, so these are the fields that bear on serving, with TensorFlow's numbers.
_SCHEMA: Schema = {
    "ConfigProto": {
        "device_count": (1, "map int32"),
        "intra_op_parallelism_threads": (2, "int32"),
        "inter_op_parallelism_threads": (5, "int32"),
        "gpu_options": (6, "GPUOptions"),
        "allow_soft_placement": (7, "bool"),
        "log_device_placement": (8, "bool"),
        "use_per_session_threads": (9, "bool"),
        "graph_options": (10, "GraphOptions"),
        "operation_timeout_in_ms": (11, "int64"),
        "session_inter_op_thread_pool": (12, "repeated ThreadPool"),
        "experimental": (16, "Experimental"),
    },
    "ThreadPool": {"num_threads": (1, "int32"), "global_name": (2, "string")},
    "Experimental": {"use_numa_affinity": (5, "bool"), "disable_thread_spinning": (9, "bool")},
    "GPUOptions": {
        "per_process_gpu_memory_fraction": (1, "double"),
        "allocator_type": (2, "string"),
        "allow_growth": (4, "bool"),
        "visible_device_list": (5, "string"),
        "force_gpu_compatible": (8, "bool"),
        "experimental": (9, "GPUExperimental"),
    },
    "GPUExperimental": {
        "virtual_devices": (1, "repeated VirtualDevices"),
        "use_unified_memory": (2, "bool"),
        "use_cuda_malloc_async": (11, "bool"),
    },
    "VirtualDevices": {"memory_limit_mb": (1, "repeated float"), "priority": (2, "repeated int32")},
    "GraphOptions": {"optimizer_options": (3, "OptimizerOptions"), "rewrite_options": (10, "RewriterConfig")},
    "OptimizerOptions": {"opt_level": (3, "Level"), "global_jit_level": (5, "JitLevel"), "cpu_global_jit": (7, "bool")},
    "RewriterConfig": {
        "disable_model_pruning": (2, "bool"),
        "min_graph_nodes": (17, "int32"),
        "disable_meta_optimizer": (19, "bool"),
        "meta_optimizer_timeout_ms": (20, "int64"),
        **{name: (number, "Toggle") for name, number in _TOGGLES.items()},
    },
}
_ENUMS = {
    "Level": {"L1": 0, "L0": -1},
    "JitLevel": {"DEFAULT": 0, "OFF": -1, "ON_1": 1, "ON_2": 2},
    "Toggle": {"DEFAULT": 0, "ON": 1, "OFF": 2, "AGGRESSIVE": 3},
}
ConfigProto: Any = message_classes(_SCHEMA, _ENUMS)("ConfigProto")


def read_session_config(path: str) -> Any:
    text = read_text(require_local("--tensorflow_session_config_file", path))
    try:
        config = text_format.Parse(text, ConfigProto(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise InvalidArgumentError(f"{path} is not a ConfigProto in text form: {str(error)[:500]}") from None
    try:
        text_format.Parse(text, ConfigProto())
    except text_format.ParseError as error:
        logger.warning("%s has fields that have no effect in aiotf. The first is at %s", path, str(error)[:500])
    return config
