"""One HTTP exchange in ASGI: reading its body within the limits, and answering."""

import asyncio
import gzip
import io
import math
import sys
import zlib
from collections.abc import Sequence

import anyio

from aiotf._disconnect import Disconnected, Message, Receive, Send, asyncio_task
from aiotf._platform import monotonic
from aiotf.errors import InvalidArgumentError
from aiotf.serving._requests.errors import HttpError
from aiotf.serving._requests.limits import SMALL_BYTES, Claim, on_thread

Header = tuple[bytes, bytes]

_INFLATE_STEP_BYTES = 1024 * 1024


async def read_body(scope: Message, receive: Receive, claim: Claim) -> bytes:
    is_gzip = False
    for name, value in scope["headers"]:
        if name == b"content-length" and value.isdigit():
            claim.check(float(value))
        elif name == b"content-encoding":
            is_gzip = value.lower() in (b"gzip", b"x-gzip")
            if not is_gzip and value.lower() != b"identity":
                raise HttpError(415, "A compressed body must be gzip.", [(b"accept-encoding", b"gzip")])
    message = await _receive_within(claim.limits.upload_timeout, receive)
    body: bytes = message.get("body", b"")
    if message.get("more_body"):
        body = await _read_on(body, receive, claim)
    claim.grow_to(len(body))
    return await on_thread(len(body), _inflate, body, claim) if is_gzip else body


async def _read_on(beginning: bytes, receive: Receive, claim: Claim) -> bytes:
    """Read the rest of a body. Each 64 KiB must come within `upload_timeout`, so that a trickle counts as a stall."""
    body = io.BytesIO()
    body.write(beginning)
    deadline, milestone = 0.0, 0
    while True:
        claim.grow_to(size := body.tell())
        if size >= milestone:
            deadline, milestone = monotonic() + claim.limits.upload_timeout, size + SMALL_BYTES
        message = await _receive_within(deadline - monotonic(), receive)
        body.write(message.get("body", b""))
        if not message.get("more_body"):
            return body.getvalue()


async def _receive_within(seconds: float, receive: Receive) -> Message:
    """The next message, or 408. asyncio gets a bare timer, since anyio's costs as much as parsing a small request."""
    message = None
    if (task := asyncio_task()) is None or sys.version_info < (3, 11) or seconds == math.inf:
        with anyio.move_on_after(seconds):
            message = await receive()
    else:
        is_late = False

        def give_up() -> None:
            nonlocal is_late
            is_late = task.cancel()

        timer = task.get_loop().call_later(seconds, give_up)
        try:
            message = await receive()
        except asyncio.CancelledError:
            if not is_late or task.uncancel():  # someone else cancelled it
                raise
        finally:
            timer.cancel()
    if message is None:
        raise HttpError(408, "The upload has stalled.", [(b"connection", b"close")])
    if message["type"] == "http.disconnect":
        raise Disconnected
    return message


def _inflate(compressed: bytes, claim: Claim) -> bytes:
    body = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
            while body.write(file.read(_INFLATE_STEP_BYTES)):
                claim.grow_to(body.tell(), "The inflated body")
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidArgumentError(f"The body is not valid gzip: {error}.") from None
    return body.getvalue()


async def respond(send: Send, status: int, body: bytes, headers: Sequence[Header]) -> None:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
