"""Run TensorFlow from async Python."""

from aiotf import errors
from aiotf._calls.batching import Batching
from aiotf._calls.stats import Stats, Timing
from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation, Output
from aiotf._graph.variable import Variable
from aiotf._model.call_info import CallInfo
from aiotf._model.model import Model
from aiotf._model.profile import Profile, ProfiledOp
from aiotf._model.sequences.sequence import Sequence
from aiotf._model.signature import Signature, TensorSpec
from aiotf._ops.function import Function
from aiotf._util import public as _public
from aiotf._values.config import Config
from aiotf._values.devices import Device
from aiotf._values.dtypes import DType
from aiotf._values.example import encode_example
from aiotf.eager import EagerContext
from aiotf.errors import Error
from aiotf.executor import Executor
from aiotf.native import live_handles
from aiotf.session import Session, SessionCallable

__all__ = [
    "Batching",
    "CallInfo",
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
    "Profile",
    "ProfiledOp",
    "Sequence",
    "Session",
    "SessionCallable",
    "Signature",
    "Stats",
    "TensorSpec",
    "Timing",
    "Variable",
    "encode_example",
    "errors",
    "live_handles",
]

_public.publish(globals())
_public.keep_old_pickles_loading(globals())
