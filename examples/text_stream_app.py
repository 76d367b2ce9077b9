"""A service to copy: it streams a language model's text as server-sent events, and stops when the client leaves.

python examples/export_gpt2.py build/distilgpt2    # once
uvicorn text_stream_app:app --app-dir examples     # listens on loopback
curl -N 127.0.0.1:8000/generate --json '{"prompt": "The best thing about trains is"}'

MODEL (a folder), MAX_STREAMS and DEADLINE (in seconds, for each token) in the environment change its settings.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from tokenizers import Tokenizer

import aiotf
from aiotf.asgi import CancelOnDisconnect

MODEL = Path(os.environ.get("MODEL", Path(__file__).parent.parent / "build" / "distilgpt2"))
# Streams are limited, and not the queue of calls: a stream that has begun should not be refused half way.
MAX_STREAMS = int(os.environ.get("MAX_STREAMS", "32"))
DEADLINE = float(os.environ.get("DEADLINE", "10"))
MAX_BODY_BYTES = 100_000


class Question(BaseModel):
    prompt: Annotated[str, Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] = 100
    temperature: Annotated[float, Field(ge=0, le=2)] = 0  # 0 always takes the likeliest token


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.config = config = json.loads((MODEL / "config.json").read_bytes())
    app.state.tokenizer = Tokenizer.from_file(str(MODEL / "tokenizer.json")).compile()
    cache = ["mask", *(f"{kind}_{layer}" for layer in range(config["n_layer"]) for kind in ("keys", "values"))]
    app.state.cache = {name: f"next_{name}" for name in cache}
    # The model ignores the places where its mask is 0, so texts of different lengths can share a batch.
    batching = aiotf.Batching(max_size=MAX_STREAMS, pad_values=dict.fromkeys(cache, 0))
    async with await aiotf.Model.load(MODEL, batching=batching, optimize=True) as app.state.model:
        yield


app = FastAPI(lifespan=lifespan)
# This covers the wait for the first token. Once the response has begun, StreamingResponse stops for a disconnect.
app.add_middleware(CancelOnDisconnect)
app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)


async def open_sequence(request: Request) -> AsyncIterator[aiotf.Sequence]:
    """FastAPI leaves a dependency however the response ends. It would not close a generator that was never read."""
    model = request.app.state.model
    if model.stats().sequences >= MAX_STREAMS:
        raise HTTPException(503, "Too busy. Try again.", headers={"Retry-After": "1"})
    async with model.sequence(state=request.app.state.cache) as sequence:
        yield sequence


@app.post("/generate")
async def generate(
    question: Question, request: Request, sequence: Annotated[aiotf.Sequence, Depends(open_sequence)]
) -> StreamingResponse:
    """Sends `{"text": ...}` for each piece of the text, and last `{"end": "stop" | "length" | "timeout"}`."""
    config, tokenizer = request.app.state.config, request.app.state.tokenizer
    prompt = tokenizer.encode(question.prompt).ids
    room = config["n_positions"] - len(prompt)
    if not prompt or room < 1:
        raise HTTPException(422, f"The prompt has {len(prompt)} tokens, not 1 to {config['n_positions'] - 1}.")
    # The first step comes before the response begins, so that its failure can still be a status.
    first = await sequence.predict([prompt], signature="prompt", timeout=DEADLINE)

    async def events(outputs: dict[str, np.ndarray]) -> AsyncIterator[str]:
        text, end = tokenizer.decode_stream(), "length"
        for left in reversed(range(min(question.max_tokens, room))):
            token = choose(outputs["logits"][0], question.temperature)
            if token == config["eos_token_id"]:
                end = "stop"
                break
            if piece := text.step(token):  # None while a character is still incomplete
                yield event(text=piece)
            try:
                if left:
                    outputs = await sequence.predict([[token]], signature="extend", timeout=DEADLINE)
            except aiotf.errors.DeadlineExceededError:
                end = "timeout"
                break
        yield event(end=end)

    return StreamingResponse(events(first), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def choose(logits: np.ndarray, temperature: float) -> int:
    if temperature:  # with Gumbel noise, the largest is a draw from softmax(logits / temperature)
        logits = logits + temperature * np.random.default_rng().gumbel(size=len(logits))
    return int(logits.argmax())


def event(**fields: str) -> str:
    """As JSON, in which a line break in the text cannot end the event."""
    return f"data: {json.dumps(fields)}\n\n"


@app.exception_handler(aiotf.errors.DeadlineExceededError)
async def too_slow(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": f"No first token within {DEADLINE:g} s."}, 504)
