"""`aiotf serve`."""

import argparse
import contextlib
import functools
import importlib
import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aiotf import Batching, Config
from aiotf._cli import flag_types, opening
from aiotf._util.cpus import usable_cpus
from aiotf._util.extras import needs_extra
from aiotf._util.terminal import one_line
from aiotf.errors import InvalidArgumentError, UnavailableError

SUMMARY = "Serve models with TensorFlow Serving's REST and gRPC APIs."


def add_flags(parser: argparse.ArgumentParser) -> None:
    count, port = flag_types.count, flag_types.number(int, 0, 65535, "a port from 0 to 65535")
    size = flag_types.number(int, 1, sys.maxsize, "a whole number from 1 up")
    seconds = flag_types.number(float, 0.001, 1e9, "a number of seconds from 0.001 up")
    add = parser.add_argument
    add("--name", help="the model's name in URLs (default: its folder's)")
    add("--model-config-file", metavar="FILE", help="TF Serving's list of models, in place of MODEL")
    add("--no-warmup", action="store_true", help="serve each version as soon as it has loaded")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--max-batch-size", metavar="N", type=count, help="join requests into runs of up to N rows (default: off)")
    add("--batching-parameters-file", metavar="FILE", help="join requests as this file of TF Serving's says")
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=port, default=8501, help="REST's; 0 takes a free one (default: 8501)")
    add("--grpc-port", metavar="PORT", type=port, help="serve gRPC too; 0 takes a free one (default: off)")
    add("--workers", metavar="N", type=count, default=1, help="processes, each with all the models (default: 1)")
    add("--timeout", metavar="SECONDS", type=seconds, default=30.0, help="a request's deadline (default: 30)")
    add("--max-body-bytes", metavar="N", type=size, default=64 * 2**20, help="the largest request (default: 64 MiB)")
    add("--max-buffered-bytes", metavar="N", type=size, help="of a worker's requests together (default: 4 times that)")
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", type=str.lower, choices=levels, default="info", help="default: info")
    add("--access-log", action="store_true", help="log a line for each request")


def run(flags: argparse.Namespace) -> int:
    # Here, so that the other commands work without the extras.
    with needs_extra("serve", "Serving"):
        importlib.import_module("uvicorn")
        from aiotf.serving import create_app
        from aiotf.serving._process.server import Listening, serve
        from aiotf.serving._process.workers import Supervisor
    if flags.grpc_port is not None:
        with needs_extra("grpc", "Serving gRPC"):
            importlib.import_module("grpc")

    set_up_logging = functools.partial(_set_up_logging, flags.log_level, flags.access_log)
    set_up_logging()
    options = _app_options(flags)
    app = create_app(**options)  # which loads nothing yet, and refuses bad settings before any worker starts
    with contextlib.ExitStack() as sockets:
        # Linux spreads connections evenly over sockets that share a port. From one socket, a worker may take them all.
        binds_http_again = flags.workers > 1 and sys.platform == "linux"
        http = _listen(flags.host, flags.port, "--port")
        http = sockets.enter_context(_placeholder_for(http) if binds_http_again else http)
        grpc_port = None if flags.grpc_port is None else _claim_grpc_port(flags, sockets)
        listening = Listening(http, binds_http_again, grpc_port, flags.workers > 1, flags.timeout, flags.access_log)

        def announce(grpc_port: int | None) -> None:
            url = f"http://{listening.address(http.getsockname()[1])}"
            lines = [f"Serving {url}/v1/models/{quote(name)}" for name in app._catalog.models] or [f"Serving {url}"]
            lines += [] if grpc_port is None else [f"Serving gRPC at {listening.address(grpc_port)}"]
            print(*lines, sep="\n", file=sys.stderr, flush=True)

        if flags.workers > 1:
            supervisor = Supervisor(options, listening, set_up_logging)
            return supervisor.run(flags.workers, lambda: announce(listening.grpc_port))
        serve(app, listening, announce)
    return 0


def _app_options(flags: argparse.Namespace) -> dict[str, Any]:
    from aiotf.serving._catalog.config_files import read_batching

    options = opening.load_options(flags)
    if flags.model_config_file is None:
        if flags.path is None:
            raise InvalidArgumentError("Give a MODEL, or --model-config-file. See `aiotf serve --help`.")
        options["models"] = {_name_of(flags.path) if flags.name is None else flags.name: flags.path}
    elif flags.path is not None or flags.name is not None:
        raise InvalidArgumentError("--model-config-file names the models, so give neither MODEL nor --name.")
    if flags.batching_parameters_file is not None:  # read once, so that all workers agree
        options["batching"] = read_batching(flags.batching_parameters_file)
    elif flags.max_batch_size:
        options["batching"] = Batching(flags.max_batch_size)
    if flags.workers > 1 and "TF_NUM_INTRAOP_THREADS" not in os.environ:
        # Pools that each span all CPUs would spend them on waking and spinning.
        options["config"] = Config(intra_op_threads=max(1, usable_cpus() // flags.workers))
    if flags.no_warmup:
        options["warmup"] = None
    same_name = ("model_config_file", "timeout", "max_body_bytes", "max_buffered_bytes")
    return options | {name: getattr(flags, name) for name in same_name}


def _name_of(path: str) -> str:
    """A version's number is no name."""
    place = Path(os.path.abspath(path))
    place = place.parent if place.name == "saved_model.pb" else place
    if place.suffix == ".pb" and not os.path.isdir(place):
        return place.stem
    return (place.parent if place.name.isdecimal() else place).name


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        # IPv4 first: "localhost" often resolves to ::1 before 127.0.0.1.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or {flag}.") from None


def _claim_grpc_port(flags: argparse.Namespace, sockets: contextlib.ExitStack) -> int:
    """The port for grpcio to bind, once the models have loaded. One that is in use is refused now."""
    with _listen(flags.host, flags.grpc_port, "--grpc-port") as probe:
        if flags.workers == 1:
            return int(flags.grpc_port)
        return int(sockets.enter_context(_placeholder_for(probe)).getsockname()[1])


def _placeholder_for(probe: socket.socket) -> socket.socket:
    """A socket that keeps the probe's port for workers to share. It never listens, so it gets no connections.

    The probe shares with nobody, or workers would quietly join another server on that port.
    """
    with probe:
        placeholder, address = socket.socket(probe.family), probe.getsockname()
    for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
        placeholder.setsockopt(socket.SOL_SOCKET, option, True)
    placeholder.bind(address)
    return placeholder


class _OneLine(logging.Formatter):
    """Messages and tracebacks may quote a client, who must not be able to start a line of its own."""

    def format(self, record: logging.LogRecord) -> str:
        return one_line(super().format(record))


def _set_up_logging(level: str, access_log: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    # uvicorn's own notes of starting and stopping are of use only in debugging.
    logging.basicConfig(handlers=[handler], level="WARNING" if level == "info" else level.upper())
    logging.getLogger("aiotf.serving").setLevel(level.upper())
    for name in "uvicorn.access", "aiotf.serving.access":
        logging.getLogger(name).setLevel("INFO" if access_log else "WARNING")
