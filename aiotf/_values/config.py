"""Settings of a session or an eager context."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._platform.cpus import usable_cpus, visible_cpus
from aiotf._util.checks import require_count, serialized
from aiotf._values import protos
from aiotf.errors import InvalidArgumentError

_QUOTA = usable_cpus() if usable_cpus() < visible_cpus() else None
# Each pool's field, and the environment variable that TensorFlow reads if that is 0.
_POOL_SIZES = {
    "intra_op_parallelism_threads": "TF_NUM_INTRAOP_THREADS",
    "inter_op_parallelism_threads": "TF_NUM_INTEROP_THREADS",
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The usual fields of TensorFlow's ConfigProto. For any other, pass a ConfigProto itself as `config=`.

    intra_op_threads: the threads that share the work of one op. This pool is sized once a process.
    inter_op_threads: the threads that run independent ops side by side.
    device_count: the most devices of each type to use. `{"GPU": 0}` keeps a session on the CPU.
    soft_placement: run an op on another device if the one that it names is missing, or has no kernel for it.
    gpu_memory_growth: take GPU memory as it is needed, and not all at the start.

    A thread count of 0 is one for each CPU that the process may use.
    """

    intra_op_threads: int = 0
    inter_op_threads: int = 0
    device_count: Mapping[str, int] | None = None
    soft_placement: bool = True
    gpu_memory_growth: bool = False

    def __post_init__(self) -> None:
        require_count("intra_op_threads", self.intra_op_threads, 0)
        require_count("inter_op_threads", self.inter_op_threads, 0)
        counts = self.device_count or {}
        if not isinstance(counts, Mapping) or not all(isinstance(kind, str) for kind in counts):
            raise InvalidArgumentError(f"device_count must be like {{'CPU': 2}}, not {counts!r}.")
        for kind, count in counts.items():
            require_count(f"device_count[{kind!r}]", count, 1 if kind.upper() == "CPU" else 0)

    def SerializeToString(self) -> bytes:
        """These settings as a serialized ConfigProto."""
        proto = protos.ConfigProto(
            intra_op_parallelism_threads=self.intra_op_threads,
            inter_op_parallelism_threads=self.inter_op_threads,
            device_count={kind.upper(): count for kind, count in (self.device_count or {}).items()},
            allow_soft_placement=bool(self.soft_placement),
        )
        if self.gpu_memory_growth:
            proto.gpu_options.allow_growth = True
        return bytes(proto.SerializeToString())


def local_config(config: Any) -> Any:
    """`config=` as a ConfigProto for this process. TensorFlow counts the host's CPUs, and knows of no quota."""
    message = parse_message("config", config, "ConfigProto")
    if _QUOTA is not None:
        for field, variable in _POOL_SIZES.items():
            if not getattr(message, field) and variable not in os.environ:
                setattr(message, field, _QUOTA)
    return message


def parse_message(name: str, message: Any, kind: str) -> Any:
    """`config=` or `options=` as our own message of that kind. None gives an empty one."""
    if isinstance(message, Mapping):
        fields = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in message.items())
        made = (
            f"aiotf.Config({fields}), or a ConfigProto" if kind == "ConfigProto" else f"tf.compat.v1.{kind}({fields})"
        )
        raise InvalidArgumentError(f"{name} cannot be a dict. Pass {name}={made}.")
    try:
        return getattr(protos, kind).FromString(b"" if message is None else serialized(name, message))
    except DecodeError:
        raise InvalidArgumentError(f"{name} is not a serialized {kind}.") from None
