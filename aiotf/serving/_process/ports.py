"""Claims ports before the models load, so that one in use is refused at once, but accepts nothing until they have."""

import socket

from aiotf._platform import IS_LINUX, IS_WINDOWS
from aiotf.errors import InvalidArgumentError, UnavailableError

# Linux spreads connections evenly over sockets that share a port. From one socket, a worker may take them all.
EACH_WORKER_BINDS = IS_LINUX


def require_workers_can_share() -> None:
    if IS_WINDOWS:
        raise InvalidArgumentError("--workers must be 1 on Windows, where processes cannot share a port.")


def claim(host: str, port: int, flag: str, for_workers: bool = False) -> socket.socket:
    """A socket that is bound and does not listen. With `for_workers`, it keeps the port for workers to bind too."""
    try:
        # IPv4 first: "localhost" often resolves to ::1 before 127.0.0.1.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        bound = _bind(family, address, is_shared=False)
        if not for_workers:
            return bound
        # That bind shared with nobody, or the workers would quietly join another server on the same port.
        with bound:
            address = bound.getsockname()
        return _bind(family, address, is_shared=True)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or {flag}.") from None


def listen(claimed: socket.socket, is_worker: bool) -> socket.socket:
    try:
        own = _bind(claimed.family, claimed.getsockname(), True) if is_worker and EACH_WORKER_BINDS else claimed
        own.listen()
    except OSError as error:  # Another process took the port while the models loaded.
        raise UnavailableError(f"Cannot listen on {address_of(claimed)}: {error}.") from None
    return own


def address_of(bound: socket.socket, port: int | None = None) -> str:
    host, own_port = bound.getsockname()[:2]
    return f"{f'[{host}]' if ':' in host else host}:{own_port if port is None else port}"


def _bind(family: socket.AddressFamily, address: tuple[object, ...], is_shared: bool) -> socket.socket:
    bound = socket.socket(family)
    try:
        if not IS_WINDOWS:  # On Windows this option would let the socket take a port that is in use.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if is_shared:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound
