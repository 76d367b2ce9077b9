"""The ops that the loaded library has registered."""

from typing import Any

from aiotf import _protos
from aiotf.native import Handle, blocking, buffer_bytes

_registered: dict[str, Any] | None = None


def registered_ops() -> dict[str, Any]:
    """Every OpDef, by name."""
    if _registered is None:
        return reread_registered_ops()
    return _registered


def reread_registered_ops() -> dict[str, Any]:
    """As `registered_ops`, with those that an op library has added since."""
    global _registered
    with Handle("buffer", blocking.TF_GetAllOpList(), blocking.TF_DeleteBuffer) as buffer:
        serialized = _protos.OpList.FromString(buffer_bytes(buffer)).op
    _registered = {op.name: op for op in map(_protos.OpDef.FromString, serialized)}
    return _registered
