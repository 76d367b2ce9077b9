"""How many CPUs this process may use, and what they can do."""

import contextlib
import functools
import importlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def visible_cpus() -> int:
    """The CPUs in the affinity mask, which are what TensorFlow counts."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    """The visible CPUs, or the tightest quota on this process if that is less."""
    return min([visible_cpus(), *_quotas(cgroup, membership)])


def _quotas(cgroup: Path, membership: Path) -> Iterator[int]:
    """In whole CPUs, for the process's own cgroup and each one above it."""
    own: dict[str, str] = {}  # controller -> path. Version 2 has one hierarchy, listed with no controller.
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            own.update(dict.fromkeys(controllers.split(","), path))
    for controller, files in ("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        group = PurePosixPath(own.get(controller, "").lstrip("/"))
        # A container may see its own cgroup as the root, and then has none of the folders below it.
        for folder in (cgroup / controller / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such cgroup, or "max"
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


@functools.cache
def cpu_has(feature: str) -> bool:
    """By NumPy's name for a feature, such as "AVX2" or "AVX512BF16"."""
    features: dict[str, bool] = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    if feature in features or not features.get("AVX2"):
        return features.get(feature, False)
    # An older NumPy knows fewer features. Linux lists them all, in lower case and with underscores.
    with contextlib.suppress(OSError):
        return re.search(rf"\b{feature}\b", Path("/proc/cpuinfo").read_text().replace("_", ""), re.I) is not None
    return False
