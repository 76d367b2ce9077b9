"""The settings of batching."""

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from aiotf._util.checks import require_count
from aiotf.errors import InvalidArgumentError


@dataclass(frozen=True)
class Batching:
    """Joins concurrent calls along their first axis. A signature whose rows are not independent runs unbatched,
    and then ignores `max_size`, `allowed_sizes` and `pad_values`.

    max_size: the most rows in one run. A larger call is split and rejoined.
    max_delay: how long a call may wait for company while a worker is free, in seconds.
    shared: inputs that are not joined. Calls share a batch only if their values for these are equal.
    pad_values: input -> value. Such an input is padded on every axis but the first, to the largest in its batch.
    allowed_sizes: the only numbers of rows that a batch has. A batch is filled up to the next.
    retry: split a failed batch and run the parts, so that only the caller at fault fails.
    assume_independent: skip the checks that joining changes no answer.
    """

    max_size: int = 64
    max_delay: float = 0.0
    _: KW_ONLY
    shared: Collection[Any] = ()
    pad_values: Mapping[Any, Any] = field(default_factory=dict)
    allowed_sizes: Collection[int] = ()
    retry: bool = True
    assume_independent: bool = False

    def __post_init__(self) -> None:
        require_count("max_size", self.max_size, 1)
        if not isinstance(self.max_delay, numbers.Real) or not 0 <= self.max_delay < math.inf:
            raise InvalidArgumentError(f"max_delay must be a number of seconds from 0 up, not {self.max_delay!r}.")
        if not isinstance(self.pad_values, Mapping):
            raise InvalidArgumentError(f"pad_values must map input names to values, not be {self.pad_values!r}.")
        if not isinstance(self.allowed_sizes, Collection):
            raise InvalidArgumentError(f"allowed_sizes must be a list of sizes, not {self.allowed_sizes!r}.")
        one_name = isinstance(self.shared, str) or not isinstance(self.shared, Collection)
        object.__setattr__(self, "shared", (self.shared,) if one_name else tuple(self.shared))
        object.__setattr__(self, "pad_values", dict(self.pad_values))
        sizes = sorted({require_count("An allowed size", size, 1) for size in self.allowed_sizes})
        object.__setattr__(self, "allowed_sizes", tuple(sizes))
        if sizes:
            object.__setattr__(self, "max_size", min(self.max_size, sizes[-1]))
        if both := [name for name in self.shared if name in self.pad_values]:
            raise InvalidArgumentError(f"{both[0]!r} is shared, so it is not joined and cannot be padded.")


def require_batching(batching: Any) -> Batching | None:
    if batching is not None and not isinstance(batching, Batching):
        raise InvalidArgumentError(f"batching must be an aiotf.Batching or None, not {batching!r}.")
    return batching
