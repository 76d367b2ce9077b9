"""One HTTP exchange in ASGI: reading the body, answering, and noticing that the client has left."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, TypeVar

import anyio

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Header = tuple[bytes, bytes]

_T = TypeVar("_T")

# A task that listens for the disconnect costs as much as a small run, so only slower runs get one.
_LISTEN_AFTER_SECONDS = 0.05


class Refusal(Exception):
    """An HTTP error that no error of aiotf's stands for."""

    def __init__(self, status: int, message: str, headers: Sequence[Header] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class Disconnected(Exception):
    """Nobody is left to answer."""


def route_path(scope: Message) -> str:
    """The path below the mount point. Servers differ in whether `path` includes that."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(f"{root}/") else path


async def read_body(scope: Message, receive: Receive, limit: float) -> bytes:
    for name, value in scope["headers"]:
        if name == b"content-length" and value.isdigit() and float(value) > limit:
            raise _too_large(limit)
        if name == b"content-encoding" and value != b"identity":
            raise Refusal(415, "A compressed body is not supported. Send it without Content-Encoding.")
    parts = []
    size = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Disconnected
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(parts)


def _too_large(limit: float) -> Refusal:
    return Refusal(413, f"The body is over the limit of {limit:,} bytes. Send fewer rows in a request.")


async def respond(send: Send, status: int, body: bytes, headers: Sequence[Header]) -> None:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T:
    """Await `work`, but cancel it and raise `Disconnected` if the client leaves. The body must have been read."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        return await _while_connected_on_trio(receive, work)

    listener: asyncio.Handle | asyncio.Task[None]

    def listen() -> None:
        nonlocal listener
        listener = loop.create_task(_cancel_on_disconnect(receive, scope))

    loop = task.get_loop()
    listener = loop.call_later(_LISTEN_AFTER_SECONDS, listen)
    try:
        with anyio.CancelScope() as scope:
            return await work
    finally:
        listener.cancel()
    raise Disconnected


async def _while_connected_on_trio(receive: Receive, work: Awaitable[_T]) -> _T:
    failure: Exception = Disconnected()
    async with anyio.create_task_group() as group:
        group.start_soon(_cancel_on_disconnect, receive, group.cancel_scope)
        try:
            return await work
        except Exception as error:
            failure = error  # the task group would wrap it
        finally:
            group.cancel_scope.cancel()
    raise failure


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    if (await receive())["type"] == "http.disconnect":
        scope.cancel()
