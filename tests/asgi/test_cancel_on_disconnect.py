"""The middleware over real sockets, under each server and loop."""

import contextlib
import hashlib
import logging
import random
import sys
import threading

import anyio
import httpx
import pytest
from fastapi import Depends, FastAPI, Request
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

import aiotf
from aiotf.asgi import CancelOnDisconnect
from aiotf.serving import create_app
from tests.support import ROOT, occupied, until
from tests.support.web import connection, read_until, served

pytestmark = pytest.mark.anyio

DIGITS = ROOT / "examples" / "digits_model"
BLANK = [[0] * 64]


@pytest.fixture(
    params=[
        "uvicorn-asyncio",
        pytest.param("uvicorn-uvloop", marks=pytest.mark.posix),
        "hypercorn-asyncio",
        "hypercorn-trio",
    ]
)
def stack(request):
    return request.param.split("-")


@pytest.fixture
def anyio_backend(stack):
    return ("asyncio", {"use_uvloop": True}) if stack[1] == "uvloop" else stack[1]


@pytest.fixture
def serve(stack, caplog):
    yield lambda app: served(app, stack[0])
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


def starlette_app(handler):
    return CancelOnDisconnect(Starlette(routes=[Route("/", handler, methods=["GET", "POST"])]))


async def settle():
    """Gives what must not happen the time to. anyio cannot tell when Hypercorn's tasks are blocked on Python 3.10."""
    await anyio.sleep(0.1)


def record_statuses(app):
    statuses = []

    async def dispatch(request, call_next):
        response = await call_next(request)
        statuses.append(response.status_code)
        return response

    app.add_middleware(BaseHTTPMiddleware, dispatch=dispatch)
    return statuses


@pytest.mark.parametrize("other_middleware", ["none", "outside", "inside"])
async def test_the_calls_of_clients_that_left_never_run(serve, one_worker, other_middleware):
    app = FastAPI()

    @app.post("/")
    async def classify(rows: list[list[int]]):
        return (await model.predict(rows))["digit"].tolist()

    if other_middleware == "inside":
        record_statuses(app)
    app.add_middleware(CancelOnDisconnect)
    statuses = record_statuses(app) if other_middleware == "outside" else None
    body, json = str(BLANK).encode(), "Content-Type: application/json\r\n"
    async with await aiotf.Model.load(DIGITS, executor=one_worker) as model, serve(app) as port:
        async with occupied(one_worker) as release, connection(port, "/", body, headers=json) as patient:
            async with contextlib.AsyncExitStack() as impatient:
                for _ in range(8):
                    await impatient.enter_async_context(connection(port, "/", body, headers=json))
                await until(lambda: model.stats().queued == 9)
            await until(lambda: model.stats().cancelled == 8)
            release.set()
            assert (await read_until(patient, b"]")).startswith(b"HTTP/1.1 200")
        assert model.stats().succeeded == 1
    assert statuses is None or sorted(statuses) == [200] + [499] * 8


@pytest.mark.parametrize("wrapped", [False, True])
async def test_the_mounted_server_answers_the_middleware_around_it(serve, one_worker, wrapped):
    app = FastAPI()
    if wrapped:
        app.add_middleware(CancelOnDisconnect)
    statuses = record_statuses(app)
    async with await aiotf.Model.load(DIGITS, executor=one_worker) as model:
        app.mount("/tf", create_app({"m": model}))
        async with serve(app) as port, occupied(one_worker):
            async with connection(port, "/tf/v1/models/m:predict", b'{"instances": %a}' % BLANK):
                await until(lambda: model.stats().queued == 1)
            await until(lambda: statuses)
        assert (statuses, model.stats().cancelled) == ([499], 1)


@pytest.mark.parametrize(("method", "body"), [("GET", b""), ("POST", b"never read")])
async def test_a_handler_that_reads_no_body_is_cancelled_and_can_clean_up(serve, stack, method, body):
    events = []

    async def handler(request):
        try:
            events.append("started")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=stack[1] == "trio" or sys.version_info < (3, 11)):
                await anyio.sleep(0.03)  # long enough for a second cancellation, if there were one
            events.append("cleaned up")

    async with serve(starlette_app(handler)) as port:
        async with connection(port, "/", body, method=method):
            await until(lambda: events)
        await until(lambda: events == ["started", "cleaned up"])


async def test_a_def_handler_keeps_its_dependencies_until_its_thread_ends(serve):
    app, events, release = FastAPI(), [], threading.Event()

    async def database():
        try:
            yield
        finally:
            events.append("closed")

    @app.post("/", dependencies=[Depends(database)])
    def handler():
        events.append("started")
        release.wait(60)
        events.append("ended")

    async def spy(scope, receive, send):
        async def watched():
            message = await receive()
            if message["type"] == "http.disconnect":
                events.append("left")
            return message

        await app(scope, watched, send)

    app.add_middleware(CancelOnDisconnect)
    statuses = record_statuses(app)
    async with serve(spy) as port:
        async with connection(port, "/"):
            await until(lambda: events)
        await until(lambda: "left" in events)
        await settle()
        release.set()
        await until(lambda: statuses and "closed" in events)
    assert [event for event in events if event != "left"] == ["started", "ended", "closed"]


async def test_a_large_upload_arrives_whole_and_little_of_it_is_read_ahead(serve):
    upload, taken, first, go = random.Random(0).randbytes(4_000_000), [], [], anyio.Event()

    async def handler(request):
        digest = hashlib.sha256()
        async for chunk in request.stream():
            digest.update(chunk)
            first.append(len(chunk))
            await go.wait()
        return PlainTextResponse(digest.hexdigest())

    async def spy(scope, receive, send):
        async def counted():
            message = await receive()
            if message.get("body"):
                taken.append(len(message["body"]))
            return message

        await starlette_app(handler)(scope, counted, send)

    async def send_upload():
        async with connection(port, "/", upload) as stream:
            await read_until(stream, hashlib.sha256(upload).hexdigest().encode())

    async with serve(spy) as port, anyio.create_task_group() as group:
        group.start_soon(send_upload)
        await until(lambda: first and sum(taken) - first[0] > 40_000)
        await settle()
        read_ahead = sum(taken[1:-1])
        go.set()
    assert read_ahead <= 64 * 1024


async def test_a_streaming_response_is_left_to_its_framework(serve):
    ended = []

    async def chunks():
        yield "first"
        await anyio.sleep_forever()

    async def afterwards():
        await anyio.lowlevel.checkpoint()
        ended.append(True)

    async def handler(request):
        return StreamingResponse(chunks(), background=BackgroundTask(afterwards))

    async with serve(starlette_app(handler)) as port:
        async with connection(port, "/") as stream:
            await read_until(stream, b"first")
        await until(lambda: ended)  # Starlette saw the disconnect, and nothing cancelled what came next


async def test_a_background_task_outlives_its_client(serve):
    seen = []

    async def afterwards(request: Request):
        while not await request.is_disconnected():
            await anyio.sleep(0.001)
        await anyio.sleep(0.03)  # long enough for a cancellation, if there were one
        seen.append("finished")

    async def handler(request):
        return PlainTextResponse("done", background=BackgroundTask(afterwards, request))

    async with serve(starlette_app(handler)) as port:
        async with connection(port, "/") as stream:
            await read_until(stream, b"done")
        await until(lambda: seen)


async def test_one_connection_serves_many_requests_and_the_lifespan_runs(serve):
    events = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        events.append("up")
        yield
        events.append("down")

    async def echo(request):
        return PlainTextResponse(await request.body())

    app = CancelOnDisconnect(Starlette(routes=[Route("/", echo, methods=["POST"])], lifespan=lifespan))
    async with serve(app) as port, httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
        for text in "one", "", "three":
            assert (await client.post(f"http://127.0.0.1:{port}/", content=text)).text == text
    assert events == ["up", "down"]
