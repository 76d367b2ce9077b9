"""Run TensorFlow from async Python."""

from aiotf import errors
from aiotf._config import Config
from aiotf._devices import Device
from aiotf._dtypes import DType
from aiotf._graph import Graph
from aiotf._operation import Operation, Output
from aiotf.errors import Error
from aiotf.executor import Executor
from aiotf.native import live_handles
from aiotf.session import Session

__all__ = [
    "Config",
    "DType",
    "Device",
    "Error",
    "Executor",
    "Graph",
    "Operation",
    "Output",
    "Session",
    "errors",
    "live_handles",
]
