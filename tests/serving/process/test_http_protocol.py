"""The bounds that `aiotf serve` puts on a connection, before the app sees a request."""

import asyncio
import contextlib
import logging

import pytest
import uvicorn

from aiotf.serving._process import http_protocol
from tests.support import until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

LIMIT = http_protocol._LARGEST_HEAD_BYTES


async def count_bytes(scope, receive, send):
    """Answers with the size of the body, or at /early without reading it."""
    size, more = 0, scope["path"] != "/early"
    while more:
        message = await receive()
        size, more = size + len(message.get("body", b"")), message.get("more_body")
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"9")]})
    await send({"type": "http.response.body", "body": b"%8d." % size})


@contextlib.asynccontextmanager
async def connected():
    config = uvicorn.Config(
        count_bytes, port=0, http=http_protocol.HttpProtocol, lifespan="off", log_config=None, timeout_keep_alive=999
    )
    config.load()
    state = uvicorn.server.ServerState()
    loop = asyncio.get_running_loop()
    async with await loop.create_server(
        lambda: config.http_protocol_class(config, state, {}), "127.0.0.1", 0
    ) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
            await until(lambda: not state.connections and not state.tasks)


def head_of(size, more=b""):
    return (b"POST / HTTP/1.1\r\n" + more + b"x: ").ljust(size - 4, b"a") + b"\r\n\r\n"


@pytest.mark.everywhere
async def test_each_head_may_fill_the_limit_and_a_body_does_not_count():
    async with connected() as (reader, writer):
        for size in 0, 5 * LIMIT, 0:
            writer.write(head_of(LIMIT, b"content-length: %d\r\n" % size) + bytes(size))
            assert (await reader.readuntil(b".")).startswith(b"HTTP/1.")
            assert (await reader.readuntil(b".")).endswith(b"%8d." % size)


@pytest.mark.parametrize(
    "head",
    [head_of(LIMIT + 1), head_of(100 * LIMIT), b"GET /" + b"a" * LIMIT, b"GET / HTTP/1.1\r\n" + b"a:b\r\n" * LIMIT],
    ids=["one byte", "a long header", "a long path", "many headers"],
)
async def test_a_head_past_the_limit_is_431(head, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    async with connected() as (reader, writer):
        writer.write(head)
        assert (await reader.read()).startswith(b"HTTP/1.1 431")
    assert caplog.messages[-1].endswith('"-" 431')


async def test_endless_trailers_end_the_connection():
    async with connected() as (reader, writer):
        writer.write(head_of(99, b"transfer-encoding: chunked\r\n") + b"0\r\n" + b"a:b\r\n" * LIMIT)
        with contextlib.suppress(ConnectionError):
            assert await asyncio.wait_for(reader.read(), 60) == b""


@pytest.mark.parametrize(
    ("answered", "then"),
    [
        (b"", b""),
        (b"", b"GET / HT"),
        (head_of(99), b"GET / HT"),
        (head_of(99), b"\r\n"),
        (b"POST /early HTTP/1.1\r\ncontent-length: 9\r\n\r\n", b"a"),
    ],
    ids=["silent", "half a head", "half a second head", "a blank line", "the rest of a refused body"],
)
async def test_a_connection_that_stalls_outside_a_request_is_closed(monkeypatch, answered, then):
    monkeypatch.setattr(http_protocol, "_HEAD_SECONDS", 60 if answered else 0.05)
    async with connected() as (reader, writer):
        if answered:
            writer.write(answered)
            await reader.readuntil(b" 0.")
            monkeypatch.setattr(http_protocol, "_HEAD_SECONDS", 0.05)
        writer.write(then)
        with contextlib.suppress(ConnectionError):
            assert await asyncio.wait_for(reader.read(), 30) == b""


async def test_a_refused_body_may_take_its_time_and_its_connection_stays_open(monkeypatch):
    """Most clients read no answer before they have sent all, and a proxy then uses the connection again."""
    loop, timers = asyncio.get_running_loop(), []
    call_later = loop.call_later

    def record(delay, *arguments, **keywords):
        timer = call_later(delay, *arguments, **keywords)
        if delay in (http_protocol._HEAD_SECONDS, 999):
            timers.append((delay, timer))
        return timer

    def running():
        return [(delay, id(timer)) for delay, timer in timers if not timer.cancelled()]

    monkeypatch.setattr(loop, "call_later", record)
    async with connected() as (reader, writer):
        writer.write(b"POST /early HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (LIMIT + 2))
        await reader.readuntil(b" 0.")
        for size, seconds in (1, http_protocol._HEAD_SECONDS), (LIMIT, http_protocol._HEAD_SECONDS), (1, 999):
            before = running()
            writer.write(bytes(size))
            await until(lambda before=before: running() != before)
            assert [delay for delay, _ in running()] == [seconds]
