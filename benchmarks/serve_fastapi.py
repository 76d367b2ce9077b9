"""A peer for bench_serving: FastAPI with `asyncio.to_thread`, on uvloop and httptools, with orjson and no validation.

Run as `python -m benchmarks.serve_fastapi PORT THREADS`.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orjson
import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response

from benchmarks import models, peers

app = FastAPI()
run = peers.blocking_calls(str(models.path_of("mlp")))["Session.run"]


@app.post("/v1/models/mlp:predict")
async def predict(request: Request) -> Response:
    rows = np.array(orjson.loads(await request.body())["instances"], np.float32)
    answer = {"predictions": await asyncio.to_thread(run, rows)}
    return Response(orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")


async def serve(port: int, threads: int) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
    await uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, access_log=False, log_level="warning")).serve()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
