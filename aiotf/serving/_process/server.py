"""One process of `aiotf serve`: an app under uvicorn, and gRPC beside it, until a signal ends them."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import uvicorn

from aiotf._util.memory import keep_memory_for_reuse
from aiotf.serving._app import App
from aiotf.serving._process.http_protocol import JoinedWritesProtocol

if sys.platform == "win32":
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
class Listening:
    """Where and how a process listens. grpcio takes no socket, so workers each bind its port with SO_REUSEPORT."""

    http: socket.socket
    binds_http_again: bool  # since `http` only keeps the port
    grpc_port: int | None
    shares_grpc_port: bool
    timeout: float
    access_log: bool

    def address(self, port: int) -> str:
        host = self.http.getsockname()[0]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def serve(app: App, listening: Listening, on_ready: Callable[[int | None], None]) -> None:
    """`on_ready` gets gRPC's port, once the models have loaded."""
    keep_memory_for_reuse()
    run_loop(_serve(app, listening, on_ready))


async def _serve(app: App, listening: Listening, on_ready: Callable[[int | None], None]) -> None:
    server = _Server(app, listening)
    async with app:
        grpc_port = None
        if listening.grpc_port is not None:
            from aiotf.serving._grpc.server import start_server  # which needs an extra

            address = listening.address(listening.grpc_port)
            server.grpc, grpc_port = await start_server(app._catalog, app._limits, address, listening.shares_grpc_port)
        http = listening.http
        if listening.binds_http_again:
            http = socket.create_server(http.getsockname(), family=http.family, reuse_port=True)
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, server.handle_exit)
        gc.freeze()  # a full collection would stall every request to look at what never dies
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        on_ready(grpc_port)
        await server.serve([http])


class _Server(uvicorn.Server):
    grpc: Any = None

    def __init__(self, app: App, listening: Listening) -> None:
        self._drain_seconds = int(listening.timeout) + _DRAIN_MARGIN_SECONDS
        self._app = app
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",  # its end would close the models while gRPC still drains
                http=JoinedWritesProtocol,
                ws="none",
                log_config=None,
                access_log=listening.access_log,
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
        self.should_exit = True

    async def main_loop(self) -> None:
        polling = asyncio.create_task(self._app._keep_polling())
        try:
            await super().main_loop()
        finally:
            polling.cancel()
            await asyncio.wait([polling])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        others = [] if self.grpc is None else [self.grpc.stop(self._drain_seconds)]
        await asyncio.gather(super().shutdown(sockets), *others)
