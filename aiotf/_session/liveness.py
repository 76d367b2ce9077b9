"""Tells whether a worker of a cluster is there, which TensorFlow does not: its client waits and retries for ever."""

import errno
import math
import os
import socket
import threading
from urllib.parse import urlsplit

from aiotf._core.lock import LOCK
from aiotf._core.threads import chore
from aiotf._platform import monotonic
from aiotf.errors import InvalidArgumentError, UnavailableError

# How long a worker may fail probes before its calls fail. One that refuses has ended; a silent one may be busy.
REFUSAL_SECONDS = 2.0
SILENCE_SECONDS = 15.0
PROBE_SECONDS = 2.0

_TRUST_SECONDS = 1.0  # how long a sign of life counts
_PROBE_GAP_SECONDS = 0.1
_FORGET_SECONDS = 15.0  # failed probes further apart than this are not one outage: nobody looked in between
_OWN_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
# HTTP/2's preface and an empty SETTINGS frame. A frozen process still accepts connections, but does not answer this.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


class Liveness:
    """Probes only while a call waits, and with one probe at a time however many do."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._address = _parse_address(target)
        self._heard_at = self._failed_at = -math.inf
        self._failing_since = math.inf
        self._failure: OSError | None = None
        self._probed = threading.Event()
        self._probed.set()

    def heard(self) -> None:
        with LOCK:
            self._heard_at, self._failing_since, self._failure = monotonic(), math.inf, None

    def is_trusted(self) -> bool:
        return monotonic() - self._heard_at < _TRUST_SECONDS

    def check(self, since: float) -> None:
        """Keep probes going, and raise if one that ended after `since` shows the worker to be gone."""
        with LOCK:
            failure, lasted = self._failure, self._failed_at - self._failing_since
            patience = SILENCE_SECONDS if isinstance(failure, TimeoutError) else REFUSAL_SECONDS
            if failure is not None and self._failed_at >= since and lasted >= patience:
                raise UnavailableError(
                    f"The worker at {self._target} has not answered for {lasted:.0f} s ({failure.strerror or failure})."
                    " Check that it runs and that this machine can reach it."
                )
            if self._probed.is_set() and not self.is_trusted() and monotonic() - self._failed_at >= _PROBE_GAP_SECONDS:
                probed = threading.Event()
                chore(self._probe_and_tell, probed)
                self._probed = probed

    def wait_for_news(self, seconds: float) -> None:
        probed = self._probed
        (threading.Event() if probed.is_set() else probed).wait(seconds)

    def probe(self) -> bool:
        """Whether the worker answers now."""
        began = monotonic()
        try:
            if not _is_behind_proxy(self._address[0]):
                with socket.create_connection(self._address, PROBE_SECONDS) as connection:
                    connection.sendall(_GREETING)
                    reply = connection.recv(4096)
                if len(reply) > 3 and reply[3] != 4:  # a server's first frame is SETTINGS
                    raise ConnectionError("what listens there is not a gRPC server")
                if not reply:
                    raise ConnectionError("it closed the connection")
        except OSError as error:
            # A process that cannot open a socket has learnt nothing of the worker, and gRPC has its own connection.
            if error.errno not in _OWN_SHORTAGES:
                self._note_failure(error, began)
                return False
        self.heard()
        return True

    def _note_failure(self, error: OSError, began: float) -> None:
        with LOCK:
            if self._heard_at < began:
                same_outage = began - self._failed_at < _FORGET_SECONDS
                self._failing_since = min(self._failing_since, began) if same_outage else began
                self._failure, self._failed_at = error.with_traceback(None), monotonic()

    def _probe_and_tell(self, probed: threading.Event) -> None:
        try:
            self.probe()
        finally:
            probed.set()


def _parse_address(target: str) -> tuple[str, int]:
    try:
        parts = urlsplit(target)
        if target == f"grpc://{parts.netloc}" and parts.hostname and parts.port:
            parts.hostname.encode("idna")  # as a socket will
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InvalidArgumentError(f"target must be '' for this process, or like 'grpc://host:port', not {target!r}.")


def _is_behind_proxy(host: str) -> bool:
    """If gRPC goes through a proxy, a direct connection says nothing about the worker."""
    if not any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy"))):
        return False
    exempt = next((os.environ[name] for name in ("no_grpc_proxy", "no_proxy") if name in os.environ), "")
    return not any(name and host.endswith(name) for name in exempt.replace(" ", "").lower().split(","))
