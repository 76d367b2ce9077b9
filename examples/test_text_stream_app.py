"""Tests of text_stream_app.py over real sockets, with a tiny decoder, on asyncio and trio. None of them sleeps."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import hypercorn.asyncio
import hypercorn.trio
import pytest
import text_stream_app
from text_stream_app import app

from aiotf.testing import assert_no_leaks, hold

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="session")
def tiny_decoder(tmp_path_factory):
    """TINY_DECODER in the environment may name one that is exported already."""
    if "TINY_DECODER" in os.environ:
        return Path(os.environ["TINY_DECODER"])
    folder = tmp_path_factory.mktemp("decoder")
    subprocess.run([sys.executable, Path(__file__).with_name("export_gpt2.py"), "--tiny", folder], check=True)
    return folder


@pytest.fixture
def service(tiny_decoder, anyio_backend_name, monkeypatch):
    """`async with service() as client` starts the app on a free port of loopback."""
    monkeypatch.setattr(text_stream_app, "MODEL", tiny_decoder)
    monkeypatch.setattr(text_stream_app, "DEADLINE", 60)
    serve = hypercorn.trio.serve if anyio_backend_name == "trio" else hypercorn.asyncio.serve

    @contextlib.asynccontextmanager
    async def service():
        listener, stop = socket.create_server(("127.0.0.1", 0)), anyio.Event()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = hypercorn.Config.from_mapping(bind=[f"fd://{listener.detach()}"], loglevel="WARNING")
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(serve, app, config, shutdown_trigger=stop.wait))
            try:
                async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                    await client.get("/")
                    yield client
            finally:
                stop.set()

    with assert_no_leaks(timeout=10):  # which sees a sequence that was left open
        yield service


def ask(client, prompt="Hello", **more):
    return client.post("/generate", json={"prompt": prompt, "max_tokens": 20, **more})


def events_of(response):
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


async def test_clients_that_share_batches_get_the_text_that_each_gets_alone(service):
    prompts, together = ["A", "Once upon a time", "Two\n\nlines", "Hello"], {}

    async def ask_and_note(prompt):
        together[prompt] = events_of(await ask(client, prompt))

    async with service() as client:
        alone = {prompt: events_of(await ask(client, prompt)) for prompt in prompts}
        async with anyio.create_task_group() as group, hold(app.state.model) as held:
            for prompt in prompts:
                group.start_soon(ask_and_note, prompt)
            await held.wait_for(len(prompts))
    assert together == alone
    assert len(alone["Hello"]) == 21 and alone["Hello"][-1] == {"end": "length"}


async def test_the_text_ends_at_the_models_limit_or_its_own_end(service, monkeypatch):
    async with service() as client:
        assert len(events_of(await ask(client, "x" * 125))) == 3 + 1
        assert [(await ask(client, prompt)).status_code for prompt in ("", "x" * 128)] == [422, 422]
        assert (await ask(client, "x" * 200_000)).status_code == 413
        assert events_of(await ask(client, temperature=2)) != events_of(await ask(client))
        monkeypatch.setitem(app.state.config, "eos_token_id", ord(events_of(await ask(client))[0]["text"]))
        assert events_of(await ask(client)) == [{"end": "stop"}]


async def test_a_stream_too_many_gets_503(service, monkeypatch):
    monkeypatch.setattr(text_stream_app, "MAX_STREAMS", 2)
    async with service() as client, anyio.create_task_group() as group, hold(app.state.model) as held:
        group.start_soon(ask, client)
        group.start_soon(ask, client)
        await held.wait_for(2)
        assert (await ask(client)).status_code == 503


async def test_a_late_first_token_gets_504(service, monkeypatch):
    monkeypatch.setattr(text_stream_app, "DEADLINE", 0.01)
    async with service() as client, hold(app.state.model):
        assert (await ask(client)).status_code == 504


async def test_a_client_that_leaves_before_the_first_token_costs_no_run(service):
    async with service() as client:
        async with hold(app.state.model) as held:
            async with anyio.create_task_group() as group:
                group.start_soon(ask, client)
                await held.wait_for(1)
                group.cancel_scope.cancel()
            await held.wait_until_empty(timeout=60)
        assert app.state.model.stats().run_time.count == 0


async def test_a_client_that_leaves_in_the_middle_stops_the_stream(service):
    async with service() as client, anyio.create_task_group() as group:
        leaving = anyio.CancelScope()

        async def ask_until_leaving():
            with leaving:
                await ask(client)

        async with hold(app.state.model) as held:
            group.start_soon(ask_until_leaving)
            await held.wait_for(1)
        # The prompt's step now runs. The app shares this loop, so its next step comes after the new hold has begun.
        async with hold(app.state.model) as held:
            await held.wait_for(1)
            leaving.cancel()
            await held.wait_until_empty(timeout=60)
    stats = app.state.model.stats()
    assert (stats.succeeded, stats.cancelled, stats.run_time.count) == (1, 1, 1)


async def test_a_late_token_ends_the_stream_and_says_so(service, monkeypatch):
    async def ask_and_check():
        assert events_of(await ask(client))[1:] == [{"end": "timeout"}]
        answered.set()

    answered = anyio.Event()
    async with service() as client, anyio.create_task_group() as group:
        async with hold(app.state.model) as held:
            group.start_soon(ask_and_check)
            await held.wait_for(1)
            monkeypatch.setattr(text_stream_app, "DEADLINE", 0.01)
        async with hold(app.state.model):
            await answered.wait()
