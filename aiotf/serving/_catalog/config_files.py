"""Reads TF Serving's configs of models, batching, monitoring and SSL, which are protocol buffers in text form."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format

from aiotf import Batching
from aiotf._formats.json_tensors import brief
from aiotf._loading.urls import require_local
from aiotf._util.checks import read_file
from aiotf._util.schemas import message_classes
from aiotf.errors import InvalidArgumentError
from aiotf.serving._catalog.config import ModelConfig, absolute, require_name

logger = logging.getLogger("aiotf.serving")

DEFAULT_BATCH_SIZE = 1000  # TF Serving's
# In the text form: a string, a comment, a word, or any one character.
_TOKEN = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*|\w+|[\s\S]""")
_BATCHING_WITHOUT_EFFECT = {
    "max_enqueued_batches": "Int64Value",
    "num_batch_threads": "Int64Value",
    "thread_pool_name": "StringValue",
    "pad_variable_length_inputs": "bool",
}

# The text form knows fields by name alone, so they are simply numbered in order.
_FIELDS = {
    "Int64Value": {"value": "int64"},
    "BoolValue": {"value": "bool"},
    "StringValue": {"value": "string"},
    "ModelServerConfig": {"model_config_list": "ModelConfigList"},
    "ModelConfigList": {"config": "repeated ModelConfig"},
    "ModelConfig": {
        "name": "string",
        "base_path": "string",
        "model_type": "ModelType",
        "model_platform": "string",
        "model_version_policy": "ServableVersionPolicy",
        "version_labels": "map int64",
        "logging_config": "LoggingConfig",
    },
    "ServableVersionPolicy": {"latest": "oneof Latest", "all": "oneof All", "specific": "oneof Specific"},
    "Latest": {"num_versions": "uint32"},
    "All": {},
    "Specific": {"versions": "repeated int64"},
    "LoggingConfig": {},  # whose fields `_without_logging_fields` takes out
    "MonitoringConfig": {"prometheus_config": "PrometheusConfig"},
    "PrometheusConfig": {"enable": "bool", "path": "string"},
    "SSLConfig": {"server_key": "bytes", "server_cert": "bytes", "custom_ca": "bytes", "client_verify": "bool"},
    "BatchingParameters": {
        "max_batch_size": "Int64Value",
        "batch_timeout_micros": "Int64Value",
        "allowed_batch_sizes": "repeated int64",
        "enable_large_batch_splitting": "BoolValue",
        "max_execution_batch_size": "Int64Value",
        **_BATCHING_WITHOUT_EFFECT,
    },
}
_MODEL_TYPES = {"MODEL_TYPE_UNSPECIFIED": 0, "TENSORFLOW": 1, "OTHER": 2}
_message_class = message_classes(
    {
        message: {name: (number, declared) for number, (name, declared) in enumerate(fields.items(), 1)}
        for message, fields in _FIELDS.items()
    },
    {"ModelType": _MODEL_TYPES},
)


@dataclass(frozen=True)
class ConfigFile:
    """A model config file's text at one moment."""

    path: str
    text: str

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ConfigFile":
        absolute_path = require_local("model_config_file", path)
        return cls(str(absolute_path), read_text(absolute_path))

    def models(self) -> dict[str, ModelConfig]:
        """A relative `base_path` starts from the file's folder."""
        models = {}
        for entry in self._entries():
            try:
                if require_name("model", entry.name) in models:
                    raise InvalidArgumentError("It is listed twice.")
                models[entry.name] = _model_config(entry, os.path.dirname(self.path))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"The model {brief(entry.name)} in {self.path} is wrong. {error}") from None
        return models

    def warn_of_request_logging(self) -> None:
        for entry in self._entries():
            if entry.HasField("logging_config"):
                logger.warning("%s: the logging_config of %r has no effect in aiotf.", self.path, entry.name)

    def _entries(self) -> Any:
        message = _parse(_without_logging_fields(self.text), self.path, "ModelServerConfig")
        if not message.HasField("model_config_list"):
            raise InvalidArgumentError(f"{self.path} has no model_config_list.")
        return message.model_config_list.config


def read_batching(path: str | os.PathLike[str]) -> Batching:
    message = _parse(read_text(require_local("batching_parameters_file", path)), path, "BatchingParameters")
    size = message.max_batch_size.value if message.HasField("max_batch_size") else DEFAULT_BATCH_SIZE
    if message.enable_large_batch_splitting.value and message.HasField("max_execution_batch_size"):
        size = message.max_execution_batch_size.value
    try:
        delay = message.batch_timeout_micros.value / 1e6
        batching = Batching(size, delay, allowed_sizes=list(message.allowed_batch_sizes))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path} has a wrong batch size or timeout. {error}") from None
    if ignored := [field.name for field, _ in message.ListFields() if field.name in _BATCHING_WITHOUT_EFFECT]:
        logger.warning("%s: these have no effect in aiotf: %s.", path, ", ".join(ignored))
    return batching


def read_metrics_path(path: str) -> str | None:
    """Where a monitoring config puts the metrics, if it names a place."""
    config = _parse(read_text(require_local("--monitoring_config_file", path)), path, "MonitoringConfig")
    if not config.prometheus_config.enable:
        logger.warning("%s does not enable metrics, but aiotf always serves them, at /metrics.", path)
        return None
    return config.prometheus_config.path or None


class Tls(NamedTuple):
    """The fields of TF Serving's SSLConfig. The first three are PEM text."""

    server_key: bytes
    server_cert: bytes
    custom_ca: bytes
    client_verify: bool


def read_tls(path: str) -> Tls:
    try:
        message = text_format.Parse(read_text(require_local("--ssl_config_file", path)), _message_class("SSLConfig")())
    except text_format.ParseError as error:  # Its message would quote the line, which may hold the private key.
        raise InvalidArgumentError(f"{path} is not an SSLConfig in text form: see line {error.GetLine()}.") from None
    if not (message.server_key and message.server_cert) or (message.client_verify and not message.custom_ca):
        raise InvalidArgumentError(f"{path} needs a server_key and a server_cert, and for client_verify a custom_ca.")
    return Tls(message.server_key, message.server_cert, message.custom_ca, message.client_verify)


def _without_logging_fields(text: str) -> str:
    """Empty every `logging_config`, but for its line breaks, so that errors keep their line numbers.

    Its fields have no effect here, and `custom_logging_config` holds a message of a type that only its owner knows.
    """
    depth, is_next = 0, False

    def keep(match: re.Match[str]) -> str:
        nonlocal depth, is_next
        token, was_inside = match[0], depth > 0
        if was_inside or is_next:
            depth += (token in "{<") - (token in "}>")
        if not token.isspace() and token[0] not in ":#":
            is_next = token == "logging_config" and not was_inside
        return "" if was_inside and depth > 0 and token != "\n" else token

    return _TOKEN.sub(keep, text)


def read_text(path: Path) -> str:
    try:
        return read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{path} is not UTF-8 text: {error}.") from None


def _parse(text: str, path: str | os.PathLike[str], message_name: str) -> Any:
    try:
        return text_format.Parse(text, _message_class(message_name)())
    except text_format.ParseError as error:
        raise InvalidArgumentError(f"{path} is not a {message_name} in text form: {str(error)[:500]}") from None


def _model_config(entry: Any, folder: str) -> ModelConfig:
    if not entry.base_path:
        raise InvalidArgumentError("It has no base_path.")
    if re.search(r"[\a\b\f\n\r\t\v]", entry.base_path):  # as comes of C:\new, where the backslash starts an escape
        raise InvalidArgumentError(f"Its base_path is {entry.base_path!r}. Write a backslash twice, or use / for it.")
    if entry.model_platform not in ("", "tensorflow") or entry.model_type == _MODEL_TYPES["OTHER"]:
        raise InvalidArgumentError('The only model_platform is "tensorflow".')
    policy = entry.model_version_policy
    versions: Any = None
    if policy.HasField("all"):
        versions = "all"
    elif policy.HasField("specific"):
        versions = list(policy.specific.versions)
    path, labels = absolute(entry.base_path, folder), dict(entry.version_labels)
    return ModelConfig(path, latest=policy.latest.num_versions or None, versions=versions, labels=labels)
