"""Starts a Ray of its own for the Ray examples: on loopback, with no dashboard and no usage statistics."""

import contextlib
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Ray reads these when it is imported. Without the second, it finds its address by routing to an outside host.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    before = os.environ.copy()
    with tempfile.TemporaryDirectory() as home:
        # Even with statistics off, Ray asks the clouds' metadata services where it runs, unless this file says.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
        try:
            ray.init(address="local", num_cpus=cpus, include_dashboard=False, object_store_memory=200 * 2**20)
            yield
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(before)
