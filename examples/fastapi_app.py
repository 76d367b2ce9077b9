"""A model inside a FastAPI app: `uvicorn fastapi_app:app --app-dir examples`, which listens on loopback.

MAX_QUEUE and DEADLINE (in seconds) in the environment set its limits.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import aiotf

MODEL = Path(__file__).parent / "digits_model"
MAX_QUEUE = int(os.environ.get("MAX_QUEUE", "1024"))
DEADLINE = float(os.environ.get("DEADLINE", "2"))


class Image(BaseModel):
    pixels: Annotated[list[Annotated[float, Field(ge=0, le=16)]], Field(min_length=64, max_length=64)]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Here and not at import: a server may fork its processes after importing the app.
    async with aiotf.Executor(max_queue=MAX_QUEUE) as executor:
        app.state.executor = executor
        batching, sample = aiotf.Batching(max_size=64), np.zeros((1, 64), np.float32)
        async with await aiotf.Model.load(MODEL, executor=executor, batching=batching, warmup=sample) as model:
            app.state.model = model
            yield


app = FastAPI(lifespan=lifespan)


@app.post("/classify")
async def classify(image: Image, request: Request) -> dict[str, int | float]:
    outputs = await request.app.state.model.predict([image.pixels], timeout=DEADLINE)
    digit = int(outputs["digit"][0])
    return {"digit": digit, "probability": float(outputs["probabilities"][0, digit])}


@app.exception_handler(aiotf.errors.OverloadedError)
async def overloaded(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "Too busy. Try again."}, 503, headers={"Retry-After": "1"})


@app.exception_handler(aiotf.errors.DeadlineExceededError)
async def too_slow(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": f"No answer within {DEADLINE:g} s."}, 504)
