"""The C functions of eager execution, in the form of `_prototypes`."""

from typing import Any

EAGER_PROTOTYPES: dict[str, tuple[Any, ...]] = {}
