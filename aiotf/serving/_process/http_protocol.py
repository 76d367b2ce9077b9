"""uvicorn's HTTP protocol, with bounds on a request's head, a gentler end, and a response that leaves in one packet."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Of a request line and its headers, or of a chunked body's trailers. The parser keeps all of those in memory.
_LARGEST_HEAD_BYTES = 64 * 1024
# For a new connection to send its first head, and for a later head from its first byte. A body whose request was
# answered early is read and dropped, and has as long for each `_DROPPED_STEP_BYTES` of it.
_HEAD_SECONDS = 10.0
_DROPPED_STEP_BYTES = 64 * 1024
# At shutdown an idle connection stays this long, since its client may have sent a request that is still on its way.
_LAST_REQUEST_SECONDS = 0.5

_TOO_LARGE = b'{"error":"The headers are over the limit of %d bytes."}' % _LARGEST_HEAD_BYTES
_TOO_LARGE_RESPONSE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n"
    b"content-length: %d\r\n\r\n%b" % (len(_TOO_LARGE), _TOO_LARGE)
)


class HttpProtocol(HttpToolsProtocol):
    _head_bytes = 0  # received since the parser last gave a whole head or a piece of a body
    _dropped_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None
    _is_refused = _is_ending = False

    def connection_made(self, transport: Any) -> None:
        joining: Any = _JoiningTransport(transport)
        super().connection_made(joining)
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    # The next four run for every request, so they name the base class, which is faster than `super()`.

    def data_received(self, data: Any) -> None:
        if (size := self._head_bytes + len(data)) > _LARGEST_HEAD_BYTES:
            self._receive_in_pieces(memoryview(data))
            return
        self._head_bytes = size
        HttpToolsProtocol.data_received(self, data)
        # Any byte stops uvicorn's keep-alive timer, and only a response starts it again.
        if self._is_idle():
            self._start_head_timer()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_head_timer()
        HttpToolsProtocol.on_headers_complete(self)
        if self._is_ending:
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        HttpToolsProtocol.on_body(self, body)
        if self.cycle.response_complete:
            steps, self._dropped_bytes = divmod(self._dropped_bytes + len(body), _DROPPED_STEP_BYTES)
            if steps:
                self._stop_head_timer()  # `data_received` starts it anew.

    def on_message_complete(self) -> None:
        HttpToolsProtocol.on_message_complete(self)
        if self.cycle.response_complete:
            self.loop.call_soon(self._keep_alive)

    def send_400_response(self, msg: str) -> None:
        self._log_refusal(400)
        super().send_400_response(msg)

    def shutdown(self) -> None:
        self._is_ending = True
        if self._is_idle():
            self.loop.call_later(_LAST_REQUEST_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _is_idle(self) -> bool:
        """Whether the app has no request of this connection."""
        return self.cycle is None or self.cycle.response_complete

    def _start_head_timer(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(_HEAD_SECONDS, self.transport.close)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _keep_alive(self) -> None:
        """A dropped body has ended, so the connection may now be idle for as long as after any other request."""
        if self._is_idle() and not self._is_refused:
            self._stop_head_timer()
            self.on_response_complete()  # which starts uvicorn's keep-alive timer

    def _receive_in_pieces(self, data: memoryview) -> None:
        """The parser is fed no more at a time than the head has room for, so it never holds more than the limit."""
        while data and not self._is_refused and not self.transport.is_closing():
            if room := _LARGEST_HEAD_BYTES - self._head_bytes:
                self.data_received(data[:room])
                data = data[room:]
            else:
                self._refuse_head()

    def _refuse_head(self) -> None:
        """What follows is read and dropped until the head's timer ends it. A close now would reset the answer away."""
        self._is_refused = True
        if self._is_idle():
            self._log_refusal(431)
            self.transport.write(_TOO_LARGE_RESPONSE)
            self.transport.write_eof()
        else:
            self.transport.close()

    def _log_refusal(self, status: int) -> None:
        if self.access_log:
            self.access_logger.info('%s:%d - "-" %d', *(self.client or ("", 0)), status)


class _JoiningTransport:
    """Holds back what is written until the loop's next turn.

    uvicorn writes a response's head and its body apart. Each write is a system call that wakes the client and hands
    over the GIL, and is the dearest step of a small request.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._unsent: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._call_soon(self._flush)
        self._unsent.append(data)

    def write_eof(self) -> None:
        self._flush()
        self._transport.write_eof()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.is_closing():
            self._transport.writelines(unsent)
