"""`aiotf serve`."""

import argparse
import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aiotf import Batching
from aiotf._cli import flag_types, opening, tf_serving_flags
from aiotf._model.warmup import auto_with_repeats
from aiotf._platform.cpus import usable_cpus
from aiotf._util.extras import needs_extra
from aiotf._util.terminal import one_line
from aiotf.errors import InvalidArgumentError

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
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=port, help="REST's; 0 takes a free one (default: 8501)")
    add("--grpc-port", metavar="PORT", type=port, help="serve gRPC too; 0 takes a free one (default: off)")
    add("--workers", metavar="N", type=count, default=1, help="processes, each with all the models (default: 1)")
    add("--timeout", metavar="SECONDS", type=seconds, default=30.0, help="a request's deadline (default: 30)")
    add("--max-body-bytes", metavar="N", type=size, default=64 * 2**20, help="the largest request (default: 64 MiB)")
    add("--max-buffered-bytes", metavar="N", type=size, help="of a worker's requests together (default: 4 times that)")
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", type=str.lower, choices=levels, default="info", help="default: info")
    add("--access-log", action="store_true", help="log a line for each request")
    tf_serving_flags.add_flags(parser)


def run(flags: argparse.Namespace) -> int:
    # Here, so that the other commands work without the extras.
    with needs_extra("serve", "Serving"):
        importlib.import_module("uvicorn")
        from aiotf.serving import create_app
        from aiotf.serving._catalog.config_files import read_metrics_path
        from aiotf.serving._process import ports
        from aiotf.serving._process.server import ProcessSettings, serve
        from aiotf.serving._process.workers import Supervisor

    set_up_logging = functools.partial(_set_up_logging, flags.log_level, flags.access_log)
    set_up_logging()
    tf_serving_flags.translate(flags)
    has_workers = flags.workers > 1
    if has_workers:
        ports.require_workers_can_share()
    options = _app_options(flags)
    app = create_app(**options)  # which loads nothing yet, and refuses bad settings before any worker starts
    with contextlib.ExitStack() as sockets:
        http = None
        if flags.port is not None:
            flag = "--port" if flags.tf_rest_api_port is None else "--rest_api_port"
            http = sockets.enter_context(
                ports.claim(flags.host, flags.port, flag, has_workers and ports.EACH_WORKER_BINDS)
            )
        grpc = _grpc_settings(flags, sockets)
        settings = ProcessSettings(
            http,
            grpc,
            is_worker=has_workers,
            longest_timeout=max(flags.timeout, flags.grpc_timeout),
            access_log=flags.access_log,
            metrics_path=read_metrics_path(file) if (file := flags.tf_monitoring_config_file) else None,
            config_poll_interval=flags.config_poll_interval,
            waits_for_models=flags.waits_for_models,
        )

        def announce(grpc_addresses: Iterable[str]) -> None:
            places = []
            if http is not None:
                url = f"http://{ports.address_of(http)}"
                places += [f"{url}/v1/models/{quote(name)}" for name in app._catalog.models] or [url]
            places += [f"gRPC at {address}" for address in grpc_addresses]
            print(*(f"Serving {place}" for place in places), sep="\n", file=sys.stderr, flush=True)

        if has_workers:
            supervisor = Supervisor(options, settings, set_up_logging)
            return supervisor.run(flags.workers, lambda: announce(grpc.addresses if grpc else ()))
        serve(app, settings, announce)
    return 0


def _grpc_settings(flags: argparse.Namespace, sockets: contextlib.ExitStack) -> Any:
    from aiotf.serving._catalog.config_files import read_tls
    from aiotf.serving._grpc.settings import GrpcSettings
    from aiotf.serving._process import ports

    if flags.grpc_port is None and not flags.tf_grpc_socket_path:
        return None
    with needs_extra("grpc", "Serving gRPC"):
        importlib.import_module("grpc")
        importlib.import_module("grpc_health.v1.health")
    addresses, has_workers = [], flags.workers > 1
    if flags.grpc_port is not None:
        if flags.grpc_port and flags.grpc_port == flags.port:
            raise InvalidArgumentError(f"REST and gRPC cannot both have port {flags.port}.")
        flag = "--grpc-port" if flags.tf_rest_api_port is None else "--port"
        claimed = sockets.enter_context(ports.claim(flags.host, flags.grpc_port, flag, has_workers))
        addresses.append(ports.address_of(claimed, None if has_workers else flags.grpc_port))
        if not has_workers:
            claimed.close()  # grpcio binds the port itself, and alone it shares with nobody.
    if flags.tf_grpc_socket_path:
        if has_workers:
            raise InvalidArgumentError("Processes cannot share a --grpc_socket_path, so --workers must be 1.")
        addresses.append(f"unix:{flags.tf_grpc_socket_path}")
    return GrpcSettings(
        tuple(addresses),
        shares_port=has_workers,
        tls=read_tls(flags.tf_ssl_config_file) if flags.tf_ssl_config_file else None,
        channel_arguments=tf_serving_flags.channel_arguments(flags),
        least_timeout=flags.grpc_timeout,
        writes_tensor_content=bool(flags.tf_enable_serialization_as_tensor_content),
    )


def _app_options(flags: argparse.Namespace) -> dict[str, Any]:
    from aiotf.serving._catalog.config_files import DEFAULT_BATCH_SIZE, read_batching

    options = opening.load_options(flags)
    if flags.model_config_file is None:
        if flags.path is None:
            raise InvalidArgumentError("Give a MODEL, or --model-config-file. See `aiotf serve --help`.")
        options["models"] = {_name_of(flags.path) if flags.name is None else flags.name: flags.path}
    elif flags.path is not None or flags.name is not None:
        raise InvalidArgumentError("--model-config-file names the models, so give neither MODEL nor --name.")
    if flags.batching_parameters_file is not None:  # read once, so that all workers agree
        options["batching"] = read_batching(flags.batching_parameters_file)
    elif flags.max_batch_size or flags.tf_enable_batching:
        options["batching"] = Batching(flags.max_batch_size or DEFAULT_BATCH_SIZE)
    # Workers whose pools each spanned all CPUs would spend them on waking and spinning.
    divides_cpus = flags.workers > 1 and "TF_NUM_INTRAOP_THREADS" not in os.environ
    threads = max(1, usable_cpus() // flags.workers) if divides_cpus else 0
    options["config"] = tf_serving_flags.session_config(flags, threads)
    if flags.no_warmup:
        options["warmup"] = None
    elif (times := flags.tf_num_request_iterations_for_warmup or 0) > 1:
        options["warmup"] = auto_with_repeats(times)
    same_name = ("model_config_file", "timeout", "poll_interval", "max_body_bytes", "max_buffered_bytes")
    return options | {name: getattr(flags, name) for name in same_name}


def _name_of(path: str) -> str:
    """A version's number is no name."""
    place = Path(os.path.abspath(path))
    place = place.parent if place.name == "saved_model.pb" else place
    if place.suffix == ".pb" and not os.path.isdir(place):
        return place.stem
    return (place.parent if place.name.isdecimal() else place).name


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
