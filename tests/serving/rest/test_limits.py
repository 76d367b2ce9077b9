"""What bounds a server's memory: sizes, the shared budget, stalled uploads, gzip, and long bodies read in pieces."""

import asyncio
import contextlib
import gc
import gzip
import json
import threading
import tracemalloc
import weakref

import anyio
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from aiotf import errors
from aiotf.serving import create_app
from aiotf.serving._requests import limits as request_limits
from aiotf.serving._rest import long_json
from tests.support import until
from tests.support.serving import direct_client
from tests.support.web import connection, read_until, served

pytestmark = pytest.mark.anyio

PREDICT = "/v1/models/m:predict"
ROW = b'{"instances": [[1, 2]]}'
MB = 1_000_000


@contextlib.contextmanager
def without_collections():
    """`aiotf serve` collects rarely, and counts objects for that, not their sizes."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def test_large_requests_share_a_budget_that_small_ones_do_not_need(models):
    app = create_app({"m": models / "times_two"}, max_body_bytes=MB, max_buffered_bytes=MB, upload_timeout=None)
    large = ROW.ljust(MB)

    async def status_of(body, **options):
        async with connection(port, PREDICT, body, **options) as stream:
            return (await read_until(stream, b"}")).split()[1]

    async with served(app) as port:
        async with connection(port, PREDICT, length=MB):  # a size that is only declared takes nothing
            assert await status_of(large) == b"200"
        async with connection(port, PREDICT, large[:-1], length=MB) as first:
            await until(lambda: app._limits.free_bytes < MB / 10)
            assert await status_of(b"", length=MB) == b"503", "it is refused before it is sent"
            assert await status_of(gzip.compress(large), headers="Content-Encoding: gzip\r\n") == b"503"
            assert await status_of(ROW) == b"200"
            await first.send(b" ")
            assert b"[[2.0,4.0]]" in await read_until(first, b"}")
        async with connection(port, PREDICT, large[:-1], length=MB):
            await until(lambda: app._limits.free_bytes < MB / 10)
        await until(lambda: app._limits.free_bytes == MB)  # a client that leaves gives its share back


@pytest.mark.parametrize(
    ("signature", "limit", "cause"),
    [
        ("numbers", {"max_pending": 1}, "pending"),
        ("numbers", {"max_body_bytes": MB // 10}, "The model ran"),
        ("text", {"max_body_bytes": MB // 10}, "The model ran"),
    ],
)
async def test_outputs_count_until_they_are_encoded(models, signature, limit, cause):
    async def ask(count):
        return await client.post(PREDICT, json={"signature_name": signature, "inputs": [count]})

    async def ask_for_more_than_the_whole_budget():
        assert len((await ask(MB)).json()["outputs"]) == MB

    async with direct_client(app := create_app({"m": models / "large_outputs"}, **limit)) as client:
        budget = app._limits.free_bytes
        await ask_for_more_than_the_whole_budget()
        async with anyio.create_task_group() as group, (lane := request_limits._lanes.get()[0]):
            group.start_soon(ask_for_more_than_the_whole_budget)
            await until(lambda: lane.statistics().tasks_waiting)
            refused = await ask(MB)
            assert (refused.status_code, cause in refused.text) == (503, True)
            assert (await ask(1)).status_code == (503 if "max_pending" in limit else 200)
        assert app._limits.free_bytes == budget


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cancelled_task_keeps_its_lane_until_its_thread_is_done():
    started, finish = threading.Event(), threading.Event()
    running = asyncio.create_task(request_limits.on_thread(1, lambda: (started.set(), finish.wait(60))))
    await until(started.is_set)
    lane = request_limits._lanes.get()[0]
    queued = asyncio.create_task(request_limits.on_thread(1, pytest.fail, message := np.zeros(1)))
    await until(lambda: lane.statistics().tasks_waiting)
    message = weakref.ref(message)
    running.cancel()
    queued.cancel()
    with without_collections():
        with pytest.raises(asyncio.CancelledError):
            await queued
        del queued  # On Python 3.10, a cancelled task keeps its frames.
        await until(lambda: message() is None)
    assert (running.done(), lane.borrowed_tokens) == (False, 1)
    finish.set()
    await until(running.cancelled)


@pytest.mark.parametrize(
    ("beginning", "end", "status"),
    [
        (b'{"inputs": [', b"[1, 2]]}", 200),
        (b'{"inputs": [', b"[1, 2]", 400),
        (b'{"inputs": [', b"[1, null]]}", 400),
        (b'{"signature_name": "lookup", "inputs": [', b"9]}", 400),
        (b'{"signature_name": "spin", "inputs": [', b"%d]}" % 2**62, 504),
    ],
    ids=range(5),
)
async def test_a_body_is_freed_without_the_garbage_collector(models, beginning, end, status):
    async def body():
        yield beginning
        for _ in range(100):
            yield b" " * (MB // 100)
        yield end

    app = create_app({"m": models / "assorted"}, timeout=0.2 if status == 504 else None, warmup=None)
    async with direct_client(app) as client:
        tracemalloc.start()
        try:
            with without_collections():
                assert (await client.post(PREDICT, content=body())).status_code == status
                await until(lambda: max(trace.size for trace in tracemalloc.take_snapshot().traces) < MB)
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("sent", [0, 10, MB // 2])
async def test_a_stalled_upload_is_408(models, sent):
    app = create_app({"m": models / "times_two"}, max_body_bytes=MB, upload_timeout=0.05)
    async with served(app) as port, connection(port, PREDICT, b" " * sent, length=MB) as stream:
        assert (await read_until(stream, b"stalled")).startswith(b"HTTP/1.1 408")
    assert app._limits.free_bytes == 4 * MB


async def test_a_trickle_is_a_stall(models):
    async def trickle():
        for _ in range(10_000):
            yield b" "
            await anyio.sleep(0.001)

    async with direct_client(create_app({"m": models / "times_two"}, upload_timeout=0.1)) as client:
        assert (await client.post(PREDICT, content=trickle())).status_code == 408


@pytest.mark.parametrize(
    ("body", "encoding", "status", "text"),
    [
        (gzip.compress(ROW), "gzip", 200, "[[2.0,4.0]]"),
        (gzip.compress(ROW[:9]) + gzip.compress(ROW[9:].ljust(MB - 9)), "GZIP", 200, "[[2.0,4.0]]"),
        (gzip.compress(ROW.ljust(MB + 1)), "gzip", 413, "inflated body is over the limit of 1,000,000"),
        (gzip.compress(bytes(10 * MB)) * 50, "gzip", 413, "inflated"),
        (gzip.compress(ROW)[:-5], "gzip", 400, "not valid gzip"),
        (gzip.compress(ROW)[:10] + b"\xff" * 20, "gzip", 400, "not valid gzip"),
        (ROW, "gzip", 400, "not valid gzip"),
        (ROW, "br", 415, "must be gzip"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_gzip(models, body, encoding, status, text):
    async with direct_client(create_app({"m": models / "times_two"}, max_body_bytes=MB)) as client:
        response = await client.post(PREDICT, content=body, headers={"content-encoding": encoding})
    assert (response.status_code, text in response.text) == (status, True), response.text


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_long_body_takes_a_few_times_its_size_in_memory(models):
    body = b'{"signature_name": "lengths", "instances": [[%b0.5]]}' % (b"0.5," * (MB - 1))
    async with direct_client(create_app({"m": models / "assorted"})) as client:
        tracemalloc.start()
        try:
            response = await client.post(PREDICT, content=body)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert response.json() == {"predictions": [MB]}
    assert peak < 5 * len(body)


@pytest.mark.parametrize(
    ("template", "member", "status"),
    [
        (b'{%b"inputs": [[1, 2]]}', b'"%d":0,', 200),
        (b'{"inputs": {%b"x": [[1, 2]]}}', b'"%d":0,', 200),
        (b'{"inputs": [[1, 2]], "unused": [{%b"a": 0}]}', b'"%d":0,', 200),
        (b'{%b"inputs": [[1, 2]]}', b'"%d":[' + b"[]," * 999 + b"[]],", 200),
        (b'{"instances": [{%b"x": [1, 2]}]}', b'"%d":0,', 400),
        (b'{"inputs": {"x": [{%b"b64": ""}]}}', b'"%d":0,', 400),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_unused_keys_are_not_kept(models, monkeypatch, template, member, status):
    monkeypatch.setattr(long_json, "_PIECE_BYTES", 4096)
    body = template % b"".join(member % number for number in range(MB // 4 // len(member)))
    async with direct_client(create_app({"m": models / "times_two"})) as client:
        await client.post(PREDICT, content=ROW.ljust(MB))  # which starts the thread
        tracemalloc.start()
        try:
            response = await client.post(PREDICT, content=body)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (response.status_code, peak < 4 * len(body)) == (status, True), peak / len(body)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_pieces_give_the_answers_of_a_whole_body(models, deployments, monkeypatch):
    cube = np.arange(60).reshape(3, 4, 5).tolist()
    rows = [{"text": 'a"],\\' * count, "count": count, "flag": True} for count in range(9)]
    examples = [{"x": 1.0, "unused": list(range(40))}, *[{"x": 2.0}] * 9]
    requests = [
        ("odd:predict", {"signature_name": "int32", "instances": cube}),
        ("odd:predict", {"signature_name": "int32", "instances": [{"x": plane} for plane in cube]}),
        ("odd:predict", {"signature_name": "int32", "inputs": {"x": cube, "extra": cube}}),
        ("odd:predict", {"signature_name": "int32", "inputs": [[]] * 30}),
        ("odd:predict", {"signature_name": "string", "inputs": [{"b64": "YWJj" * 30}, "b"]}),
        ("m:predict", {"signature_name": "echo", "instances": rows}),
        ("m:regress", {"signature_name": "regress", "examples": examples}),
        ("m:regress", {"signature_name": "regress", "examples": [{"a": 1}], "context": {"x": 3.0, "b": "b" * 80}}),
        ("odd:predict", {"signature_name": "string", "inputs": {"x": {"b64": "YWJj" * 30}}}),
        ("odd:predict", {"signature_name": "string", "instances": [{"x": {"b64": "YWJj" * 30}}]}),
        ("m:regress", {"signature_name": "regress", "examples": examples, "context": {"unused": [1] * 40}}),
        ("odd:predict", {"signature_name": "int32", "instances": [{"x": cube, "extra": cube}]}),
        ("m:predict", {"signature_name": "echo", "instances": [*rows, {"text": "a"}]}),
        ("odd:predict", {"signature_name": "int32", "instances": [*cube, cube[0][:3]]}),
        ("odd:predict", {"signature_name": "int32", "inputs": [*range(40), 0.5]}),
    ]
    async with direct_client(create_app({"m": models / "assorted", "odd": deployments / "oddities"})) as client:

        async def answers():
            return [(await client.post(f"/v1/models/{path}", json=request)).json() for path, request in requests]

        expected = await answers()
        assert ["error" in answer for answer in expected] == [False] * 10 + [True] * 5
        for size in 8, 30, 70:
            monkeypatch.setattr(long_json, "_PIECE_BYTES", size)
            assert await answers() == expected


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_long_body_is_not_read_past_its_deadline(models):
    async with direct_client(create_app({"m": models / "times_two"}, timeout=1e-9)) as client:
        response = await client.post(PREDICT, content=ROW.ljust(MB))
    assert (response.status_code, "could not be read" in response.text) == (504, True)


def in_full(value):
    if isinstance(value, long_json.LongObject):
        value = {key: item for piece in value.pieces() for key, item in piece.items()}
    elif isinstance(value, long_json.LongList):
        value = [item for piece in value.pieces() for item in piece]
    if isinstance(value, dict):
        return {key: in_full(item) for key, item in value.items()}
    return [in_full(item) for item in value] if isinstance(value, list) else value


TEXT = st.text('a"\\[]{},: é', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=20,
)


@pytest.mark.slow
@hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    VALUES, st.sampled_from([None, 0, 3]), st.integers(1, 30), st.integers(0), st.sampled_from(',"]} \\x')
)
def test_any_text_read_in_pieces_gives_what_json_gives(value, indent, size, place, character):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    place %= len(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_json, "_PIECE_BYTES", size)
        for variant in text, text[:place], text[:place] + text[place + 1 :], text[:place] + character + text[place:]:
            try:
                expected = json.loads(variant)
            except ValueError:
                with pytest.raises(errors.InvalidArgumentError, match="not valid JSON"):
                    in_full(long_json.parse_long(variant.encode()))
            else:
                assert in_full(long_json.parse_long(variant.encode())) == expected
