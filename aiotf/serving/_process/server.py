"""One process of `aiotf serve`: an app under uvicorn, and gRPC beside it, until a signal ends them."""

import asyncio
import atexit
import contextlib
import functools
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import uvicorn

from aiotf._platform import ENDING_SIGNALS, IS_WINDOWS
from aiotf._platform.memory import keep_memory_for_reuse
from aiotf.serving._app import App
from aiotf.serving._grpc.settings import GrpcSettings
from aiotf.serving._process import ports
from aiotf.serving._process.http_protocol import HttpProtocol

if IS_WINDOWS:
    from asyncio import run as run_loop
else:
    from uvloop import run as run_loop

FORCED_EXIT_STATUS = 128 + signal.SIGINT

# After a signal, beyond the deadline: for requests that are still being sent or received.
_DRAIN_MARGIN_SECONDS = 5
# Longer than a load balancer's usual 60, so that the server never closes a connection which that is about to use.
_KEEP_ALIVE_SECONDS = 75
# More than the requests in progress hold, which would otherwise be searched for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@dataclass(frozen=True)
class ProcessSettings:
    """What a serving process needs beyond its app."""

    http: socket.socket | None  # from `ports.claim`
    grpc: GrpcSettings | None
    is_worker: bool
    longest_timeout: float
    access_log: bool
    metrics_path: str | None
    config_poll_interval: float
    # Whether a start that finds no model at all waits for one, as TF Serving's does, and does not fail.
    waits_for_models: bool


def serve(app: App, settings: ProcessSettings, on_ready: Callable[[list[str]], None]) -> None:
    """`on_ready` gets gRPC's addresses once the models have loaded and the ports are open.

    With gRPC, a clean end exits the process and does not return.
    """
    keep_memory_for_reuse()
    with contextlib.suppress(asyncio.CancelledError):  # a worker that was ended before it was ready
        run_loop(_serve(app, settings, on_ready))


async def _serve(app: App, settings: ProcessSettings, on_ready: Callable[[list[str]], None]) -> None:
    server = _Server(app, settings)
    app._catalog.waits_for_models = settings.waits_for_models
    app._catalog.metrics.extra_path = settings.metrics_path
    if settings.is_worker:
        # By default SIGTERM would kill a worker that is still loading, and leave its downloads on the disk.
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        signal.signal(signal.SIGTERM, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(task.cancel))
    async with app:
        if settings.grpc is not None:
            from aiotf.serving._grpc.server import GrpcServer  # which needs an extra

            server.grpc = GrpcServer(app._catalog, app._limits, settings.grpc)
        for number in ENDING_SIGNALS:
            signal.signal(number, server.handle_exit)
        gc.freeze()  # a full collection would stall every request to look at what never dies
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        sockets = [] if settings.http is None else [ports.listen(settings.http, settings.is_worker)]
        on_ready(await server.grpc.start() if server.grpc else [])
        await server.serve(sockets)
    if server.grpc:
        atexit._run_exitfuncs()  # They flush the logs, and remove what a cancelled load has downloaded.
        os._exit(0)  # `GrpcServer.drain` says why grpcio must not see the end.


class _Server(uvicorn.Server):
    grpc: Any = None

    def __init__(self, app: App, settings: ProcessSettings) -> None:
        self._config_poll_interval = settings.config_poll_interval
        self._drain_seconds = int(settings.longest_timeout) + _DRAIN_MARGIN_SECONDS
        self._app = app
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",  # its end would close the models while gRPC still drains
                http=HttpProtocol,
                ws="none",
                log_config=None,
                access_log=settings.access_log,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=self._drain_seconds,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's would raise each signal again at the end

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:  # a second Ctrl-C must not wait for the runs
            os._exit(FORCED_EXIT_STATUS)
        self.should_exit = self._app._catalog.is_draining = True

    async def main_loop(self) -> None:
        polling = asyncio.create_task(self._app._keep_polling(self._config_poll_interval))
        try:
            await super().main_loop()
        finally:
            polling.cancel()
            await asyncio.wait([polling])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        others = [] if self.grpc is None else [self.grpc.drain(self._drain_seconds)]
        await asyncio.gather(self._drain_rest(sockets or []), *others)

    async def _drain_rest(self, sockets: list[socket.socket]) -> None:
        """Closing a port resets the connections that wait to be accepted, whose clients have sent their requests."""
        waiting = []
        for listener in sockets:
            with contextlib.suppress(OSError):  # none is left
                for _ in range(self.config.backlog):
                    waiting.append(listener.accept()[0])
        for server in self.servers:
            server.close()
        protocol = functools.partial(HttpProtocol, self.config, self.server_state, {})
        adopting = [asyncio.get_running_loop().connect_accepted_socket(protocol, each) for each in waiting]
        await asyncio.gather(*adopting, return_exceptions=True)  # A client may have left already.
        await super().shutdown(sockets)
