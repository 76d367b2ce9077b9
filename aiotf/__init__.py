"""Run TensorFlow from async Python."""

from aiotf import errors
from aiotf._batching import Batching
from aiotf._config import Config
from aiotf._devices import Device
from aiotf._dtypes import DType
from aiotf._example import encode_example
from aiotf._function import Function
from aiotf._graph import Graph
from aiotf._model import Model
from aiotf._operation import Operation, Output
from aiotf._signature import Signature, TensorSpec
from aiotf._stats import Stats
from aiotf.eager import EagerContext
from aiotf.errors import Error
from aiotf.executor import Executor
from aiotf.native import live_handles
from aiotf.session import Session

__all__ = [
    "Batching",
    "Config",
    "DType",
    "Device",
    "EagerContext",
    "Error",
    "Executor",
    "Function",
    "Graph",
    "Model",
    "Operation",
    "Output",
    "Session",
    "Signature",
    "Stats",
    "TensorSpec",
    "encode_example",
    "errors",
    "live_handles",
]
