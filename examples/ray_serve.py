"""Ray Serve with an aiotf model in each of several replicas: `python examples/ray_serve.py [PORT]`.

POST {"pixels": [64 numbers]} to /. Each replica joins its concurrent requests into batches.
HTTP is served on loopback, but Ray gives each replica an internal gRPC port on every interface.
"""

import os
import signal
import sys
from pathlib import Path

from ray_local import local_ray  # isort: split

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import aiotf

REPLICAS = 2


# A replica batches only the requests that Ray lets it hold at once, which by default are five.
@serve.deployment(num_replicas=REPLICAS, max_ongoing_requests=256)
class Digits:
    async def __init__(self, path: str) -> None:
        batching, sample = aiotf.Batching(max_size=64), np.zeros((1, 64), np.float32)
        self.model = await aiotf.Model.load(path, batching=batching, warmup=sample)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            outputs = await self.model.predict([(await request.json())["pixels"]], timeout=10)
        except (ValueError, KeyError, TypeError) as error:
            return JSONResponse({"error": f'Send {{"pixels": [64 numbers]}}. {error}'}, 400)
        except aiotf.errors.DeadlineExceededError as error:
            return JSONResponse({"error": str(error)}, 504)
        return JSONResponse({"digit": int(outputs["digit"][0]), "process": os.getpid()})

    async def __del__(self) -> None:
        """Ray Serve awaits this when it retires the replica."""
        if hasattr(self, "model"):
            await self.model.aclose()


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    with local_ray(cpus=REPLICAS):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(Digits.bind(str(Path(__file__).parent.absolute() / "digits_model")))
        print(f"Serving on http://127.0.0.1:{port}", flush=True)
        try:
            signal.pause()
        except KeyboardInterrupt:
            serve.shutdown()
