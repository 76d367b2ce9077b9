"""`tensorflow_model_server`'s flags, which `aiotf serve` takes so that a container's arguments can stay as they are."""

import argparse
import importlib.util
import logging
import math
from typing import Any

from aiotf import Config
from aiotf._cli import flag_types
from aiotf.errors import InvalidArgumentError

logger = logging.getLogger("aiotf.serving")

_GRPC_PORT = 8500
_NO_TIMEOUT_SECONDS = 1e9


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("true", "1")


_whole = flag_types.number(int, -(2**31), 2**31 - 1, "a whole number")
_WITH_EFFECT: dict[str, Any] = {
    "model_base_path": str,
    "model_name": str,
    "model_config_file": str,
    "model_config_file_poll_wait_seconds": _whole,
    "file_system_poll_wait_seconds": _whole,
    "saved_model_tags": str,
    "enable_model_warmup": _truth,
    "num_request_iterations_for_warmup": _whole,
    "enable_batching": _truth,
    "batching_parameters_file": str,
    "rest_api_port": flag_types.number(int, 0, 65535, "a port from 0 to 65535"),
    "rest_api_timeout_in_ms": _whole,
    "grpc_socket_path": str,
    "grpc_channel_arguments": str,
    "enable_grpc_healthcheck_service": _truth,
    "enable_serialization_as_tensor_content": _truth,
    "ssl_config_file": str,
    "use_alts_credentials": _truth,
    "monitoring_config_file": str,
    "tensorflow_session_config_file": str,
    "tensorflow_session_parallelism": _whole,
    "tensorflow_intra_op_parallelism": _whole,
    "tensorflow_inter_op_parallelism": _whole,
    "per_process_gpu_memory_fraction": flag_types.number(float, 0, 1e9, "a number from 0 up"),
}
# What a warning adds -> the flags that get it. A name that ends in ? may stand without a value, for true.
_WITHOUT_EFFECT = {
    "Requests are handled on one thread of each of the --workers.": "rest_api_num_threads grpc_max_threads",
    "A version that fails is tried again when its files change.": "max_num_load_retries load_retry_interval_micros",
    "Responses have no CORS headers.": "rest_api_enable_cors_support?",
    "See --precision.": "mixed_precision",
    "See --tensorflow_session_config_file, and the flags for tags and batching.": "platform_config_file",
    "": """allow_version_labels_for_unavailable_models? enable_per_model_batching_parameters? enable_profiler?
        enable_signature_method_name_check? flush_filesystem_caches? num_load_threads num_unload_threads
        num_tflite_interpreters_per_pool num_tflite_pools prefer_tflite_model? skip_initialize_tpu?
        remove_unused_fields_from_bundle_metagraph? thread_pool_factory_config_file xla_cpu_compilation_enabled?
        xla_gpu_compilation_enabled?""",
}
_REMARKS = {name: remark for remark, names in _WITHOUT_EFFECT.items() for name in names.split()}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It also takes tensorflow_model_server's flags, such as --model_base_path and --rest_api_port."
    kinds = {name.rstrip("?"): _truth if name.endswith("?") else str for name in _REMARKS}
    for name, kind in (_WITH_EFFECT | kinds).items():
        bare: dict[str, Any] = {"nargs": "?", "const": True} if kind is _truth else {}
        parser.add_argument(f"--{name}", dest=f"tf_{name}", type=kind, help=argparse.SUPPRESS, **bare)


def translate(flags: argparse.Namespace) -> None:
    """Set aiotf's own flags to what TF Serving's say, and add the settings for which aiotf has no flag.

    A `port` of None then means no REST. As in TF Serving, a flag whose value is empty counts as not given.
    """
    theirs = {name[3:]: value for name, value in vars(flags).items() if name[:3] == "tf_" and value not in (None, "")}
    if theirs.get("use_alts_credentials"):
        raise InvalidArgumentError("aiotf cannot serve with --use_alts_credentials. Use --ssl_config_file.")
    _translate_models(flags, theirs)
    _translate_ports(flags, theirs)
    flags.poll_interval = _interval(theirs.get("file_system_poll_wait_seconds", 1))
    # TF Serving reads its config only once unless it is told otherwise.
    default = 0 if "model_config_file" in theirs else 1
    flags.config_poll_interval = _interval(theirs.get("model_config_file_poll_wait_seconds", default))
    # TF Serving's timeout holds for REST alone, so it does not shorten gRPC's.
    flags.grpc_timeout = flags.timeout
    if (milliseconds := theirs.get("rest_api_timeout_in_ms")) is not None:
        flags.timeout = milliseconds / 1000 if milliseconds > 0 else _NO_TIMEOUT_SECONDS
    for name, remark in _REMARKS.items():
        if name.rstrip("?") in theirs:
            logger.warning("%s", f"--{name.rstrip('?')} has no effect in aiotf. {remark}".strip())
    if theirs.get("enable_grpc_healthcheck_service") is False:
        logger.warning("--enable_grpc_healthcheck_service has no effect in aiotf. That service is always on.")
    if theirs and flags.host is None:
        logger.warning("Only this machine can connect. To accept others, as TF Serving does, add --host=0.0.0.0.")
    flags.host = "127.0.0.1" if flags.host is None else flags.host


def session_config(flags: argparse.Namespace, intra_op_threads: int) -> Config | bytes | None:
    """`config=` for loading. `intra_op_threads` holds unless the session config file or a flag gives that number."""
    from aiotf.serving._catalog.session_config import ConfigProto, read_session_config  # which needs an extra

    both, intra, inter = (
        max(0, getattr(flags, f"tf_tensorflow_{kind}_parallelism") or 0) for kind in ("session", "intra_op", "inter_op")
    )
    if both and intra and inter:
        raise InvalidArgumentError("Give --tensorflow_session_parallelism, or the intra_op and inter_op flags.")
    if not intra and not inter:
        intra = inter = both
    config = Config(intra_op_threads=intra or intra_op_threads, inter_op_threads=inter)
    file, fraction = flags.tf_tensorflow_session_config_file, flags.tf_per_process_gpu_memory_fraction
    if not file and not fraction:
        return None if config == Config() else config
    # A merge passes over fields that are 0, so a flag overrules the file only if it is given.
    merged = ConfigProto.FromString(config.SerializeToString())
    merged.MergeFrom(read_session_config(file) if file else ConfigProto())
    gpu = {"per_process_gpu_memory_fraction": fraction}
    merged.MergeFrom(
        ConfigProto(intra_op_parallelism_threads=intra, inter_op_parallelism_threads=inter, gpu_options=gpu)
    )
    return bytes(merged.SerializeToString())


def channel_arguments(flags: argparse.Namespace) -> dict[str, int | str]:
    arguments: dict[str, int | str] = {}
    for item in filter(None, flag_types.names(flags.tf_grpc_channel_arguments or "")):
        name, sign, value = item.partition("=")
        if not name or not sign:
            raise InvalidArgumentError(f"--grpc_channel_arguments must list NAME=VALUE, not {item!r}.")
        try:
            arguments[name] = int(_whole(value))
        except argparse.ArgumentTypeError:
            arguments[name] = value
    return arguments


def _translate_models(flags: argparse.Namespace, theirs: dict[str, Any]) -> None:
    def take(name: str, own: str, spelling: str) -> None:
        if name in theirs:
            if getattr(flags, own) is not None:
                raise InvalidArgumentError(f"Give either --{name} or {spelling}, not both.")
            setattr(flags, own, theirs[name])

    flags.waits_for_models = "model_config_file" in theirs or "model_base_path" in theirs
    take("model_config_file", "model_config_file", "--model-config-file")
    # The Docker image's entry point always passes a name and a path, and a config file overrules them.
    if flags.model_config_file is None:
        take("model_base_path", "path", "MODEL")
        take("model_name", "name", "--name")
        if "model_base_path" in theirs and flags.name is None:
            flags.name = "default"
    take("saved_model_tags", "tags", "--tags")
    take("batching_parameters_file", "batching_parameters_file", "--batching-parameters-file")
    if flags.batching_parameters_file and flags.max_batch_size:
        raise InvalidArgumentError("Give either --batching_parameters_file or --max-batch-size, not both.")
    if theirs.get("enable_batching") is False and (flags.batching_parameters_file or flags.max_batch_size):
        raise InvalidArgumentError("--enable_batching is false, but another flag says how to batch.")
    flags.no_warmup |= theirs.get("enable_model_warmup") is False


def _translate_ports(flags: argparse.Namespace, theirs: dict[str, Any]) -> None:
    has_socket = "grpc_socket_path" in theirs
    if "rest_api_port" in theirs:  # Then --port is gRPC's, and a port of 0 is off.
        if flags.port is not None and flags.grpc_port is not None:
            raise InvalidArgumentError("With --rest_api_port, --port is gRPC's. Give either that or --grpc-port.")
        if flags.port is not None:
            flags.grpc_port = flags.port or None
        elif flags.grpc_port is None and importlib.util.find_spec("grpc_health"):
            flags.grpc_port = _GRPC_PORT
        elif flags.grpc_port is None:
            logger.warning("gRPC is not served on port %d, since the `grpc` extra is not installed.", _GRPC_PORT)
        flags.port = theirs["rest_api_port"] or None
        if flags.port is None and flags.grpc_port is None and not has_socket:
            raise InvalidArgumentError("With --rest_api_port, a port of 0 is off, so nothing would be served.")
    elif flags.port is None:
        flags.port = 8501
    elif flags.waits_for_models and flags.grpc_port is None:
        logger.warning("--port is REST's here. To make it gRPC's, add --rest_api_port, which may be 0 for no REST.")
    if "ssl_config_file" in theirs:
        if flags.grpc_port is None and not has_socket:
            raise InvalidArgumentError("--ssl_config_file is for gRPC, which is off. Give --rest_api_port too.")
        if flags.port is not None:
            logger.warning("--ssl_config_file holds for gRPC alone. REST is not encrypted, as in TF Serving.")


def _interval(seconds: int) -> float:
    """A change is acted on once two polls have found it, so polls come twice as often as TF Serving's, down to 1 s."""
    return max(1, seconds / 2) if seconds > 0 else math.inf
