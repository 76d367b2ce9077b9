"""Middleware for your own web app. It works with any ASGI framework and server, and needs no extra."""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
import anyio.lowlevel

from aiotf._disconnect import Disconnected, Message, Receive, Send, answer_nobody, handle_while_connected

__all__ = ["CancelOnDisconnect"]

_READ_AHEAD_BYTES = 64 * 1024
_BYTES_A_MESSAGE = 256  # what each ASGI message counts beyond its body, so that empty ones fill the limit too


class CancelOnDisconnect:
    """Cancels an HTTP handler, and so its calls of a model, if its client leaves before the response has begun.

    Use `app.add_middleware(CancelOnDisconnect)`, or wrap any ASGI `app`. Middleware further out sees status 499.
    """

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """The ASGI entry point. WebSocket and lifespan events pass through unchanged."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        with contextlib.suppress(Disconnected):
            handler = self.app(scope, exchange.receive, exchange.send)
            await handle_while_connected(exchange.read_ahead, handler, may_cancel=exchange.is_abandoned)
        if exchange.is_abandoned():
            await answer_nobody(send)


class _Exchange:
    """One request and its response, as the app sees them.

    A disconnect comes only after the body, and a server's `receive` is for one task at a time. So `read_ahead` alone
    calls that, and the app gets the same messages from here.
    """

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._unread: deque[Message] = deque()
        self._unread_bytes = 0
        self._failure: Exception | None = None
        self._changed: anyio.Event | None = None
        self._is_reading_ahead = True
        self._has_left = False
        self._is_responding = False
        self._awaits_consent = _needs_consent(scope)

    def is_abandoned(self) -> bool:
        return self._has_left and not self._is_responding

    async def read_ahead(self) -> Message:
        """Keep the body for the app, and return the message that follows it."""
        more_body = True
        try:
            while True:
                while self._awaits_consent or (more_body and self._unread_bytes > _READ_AHEAD_BYTES):
                    await self._wait()
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    self._has_left = True
                    return message
                self._unread.append(message)
                self._unread_bytes += _size(message)
                if not more_body:  # some middleware replays the body for ever, and never tells of a disconnect
                    return message
                more_body = message.get("more_body", False)
                self._notify()
        except Exception as error:  # such as a limit on the body's size, which the app is meant to see
            self._failure = error
            return {"type": "http.request"}
        finally:
            self._is_reading_ahead = False
            self._notify()

    async def receive(self) -> Message:
        if self._awaits_consent:
            self._awaits_consent = False
            self._notify()
        while self._is_reading_ahead and not self._unread:
            await self._wait()
        if self._unread:
            self._unread_bytes -= _size(self._unread[0])
            self._notify()
            return self._unread.popleft()
        if self._failure is not None:
            raise self._failure
        return {"type": "http.disconnect"} if self._has_left else await self._receive()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self._has_left:  # a cancellation that is due must come before the response, not halfway through it
                await anyio.lowlevel.checkpoint()
            self._is_responding = True
        await self._send(message)

    async def _wait(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


def _needs_consent(scope: Message) -> bool:
    """Whether the app must be the first to ask for the body.

    Asking tells a client that sent Expect to upload. It also holds a large body to the app's limit on size, which
    a route may be about to raise.
    """
    return any(
        name == b"expect" or (name == b"content-length" and value.isdigit() and float(value) > _READ_AHEAD_BYTES)
        for name, value in scope.get("headers", ())
    )


def _size(message: Message) -> int:
    return len(message.get("body", b"")) + _BYTES_A_MESSAGE
