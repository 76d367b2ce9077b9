"""TF Serving's gRPC services, on grpcio's asyncio server, over the same models and limits as an app's REST API."""

import asyncio
import functools
import logging
import math
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from aiotf._disconnect import CLIENT_LEFT
from aiotf._formats.json_tensors import brief
from aiotf._formats.serving_messages import message_class
from aiotf._platform import monotonic
from aiotf.errors import InvalidArgumentError, UnavailableError
from aiotf.serving._catalog.catalog import Catalog
from aiotf.serving._catalog.served import Served
from aiotf.serving._grpc.methods import read_request
from aiotf.serving._requests import metadata
from aiotf.serving._requests.errors import Refusal, describe_failure
from aiotf.serving._requests.limits import SMALL_BYTES, Claim, Limits, on_thread

access_logger = logging.getLogger("aiotf.serving.access")

# Service -> method -> its action, as in REST's routes, and how the names of its request and response begin.
_SERVICES = {
    "tensorflow.serving.PredictionService": {
        "Predict": ("predict", "Predict"),
        "Classify": ("classify", "Classification"),
        "Regress": ("regress", "Regression"),
        "GetModelMetadata": ("metadata", "GetModelMetadata"),
    },
    "tensorflow.serving.ModelService": {"GetModelStatus": ("status", "GetModelStatus")},
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_LARGEST_MESSAGE = 2**31 - 1
# A status travels percent-encoded in a header, and clients may refuse headers over 8 KiB.
_LONGEST_DETAILS_BYTES = 2048
_SIGNATURE_DEF_MAP_URL = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
# grpcio does not show a message's progress, so the whole message gets this many times `upload_timeout`.
_UPLOAD_TIMEOUTS = 3


async def start_server(catalog: Catalog, limits: Limits, address: str, shares_port: bool) -> tuple[Any, int]:
    """Listen on `address`, and return grpcio's server and the port that it took."""
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", int(min(limits.max_body_bytes, _LARGEST_MESSAGE))),
            ("grpc.so_reuseport", shares_port),
        ]
    )
    for service, methods in _SERVICES.items():
        # On the wire a single request is a stream of one. As a stream, its upload can be timed out.
        handlers: dict[str, Any] = {
            name: grpc.stream_unary_rpc_method_handler(_Method(catalog, limits, name, *method).handle)
            for name, method in methods.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise UnavailableError(f"Cannot listen on {address} for gRPC. Change --host or --grpc-port.") from None
    await server.start()
    return server, port


class _Method:
    def __init__(self, catalog: Catalog, limits: Limits, name: str, action: str, messages: str) -> None:
        self._catalog = catalog
        self._limits = limits
        self._name = name
        self._action = action
        self._request_class = message_class(f"{messages}Request")
        self._response_class = message_class(f"{messages}Response")

    async def handle(self, _: object, context: Any) -> bytes:
        """grpcio cancels this task, and so the run, when the client cancels or its deadline passes."""
        arrival = monotonic()
        model, status, code = "", CLIENT_LEFT, grpc.StatusCode.CANCELLED
        claim = Claim(self._limits)
        try:
            request, size = await self._receive(context, claim)
            if not (model := request.model_spec.name):
                raise InvalidArgumentError("The request must have a model_spec with a name.")
            response = await self._answer(self._catalog.find(model), request, size, claim)
            status, code = 200, grpc.StatusCode.OK
            return response
        except Exception as error:
            failure = describe_failure(error)
            status, code = failure.status, _CODES[failure.grpc_code]
        finally:
            claim.release()
            if model in self._catalog.models:
                self._catalog.metrics.observe_request(model, f"grpc_{self._action}", status, monotonic() - arrival)
            if access_logger.isEnabledFor(logging.INFO):
                access_logger.info('%s - "%s %s gRPC" %s', context.peer(), self._name, brief(model), code.name)
        context.set_code(code)
        context.set_details(failure.message.encode()[:_LONGEST_DETAILS_BYTES].decode(errors="ignore"))
        return b""

    async def _receive(self, context: Any, claim: Claim) -> tuple[Any, int]:
        timeout = self._limits.upload_timeout * _UPLOAD_TIMEOUTS
        try:
            data = await asyncio.wait_for(context.read(), None if timeout == math.inf else timeout)
        except asyncio.TimeoutError:
            raise Refusal(408, f"The request did not arrive within {timeout:g} seconds.") from None
        if data is grpc.aio.EOF:
            raise InvalidArgumentError("The call has no request.")
        claim.grow_to(len(data))
        try:
            return self._request_class.FromString(data), len(data)  # Parsing holds the GIL, so a thread is no use.
        except DecodeError:
            raise InvalidArgumentError(f"The message is not a valid request for {self._name}.") from None

    async def _answer(self, served: Served, request: Any, size: int, claim: Claim) -> bytes:
        spec = request.model_spec
        number = spec.version.value if spec.HasField("version") else None
        label = spec.version_label if spec.HasField("version_label") else None
        await served.require_available()
        response = self._response_class()
        if self._action == "status":
            return bytes(json_format.ParseDict(metadata.status(served, number, label), response).SerializeToString())
        version = served.choose(number, label)
        response.model_spec.name, response.model_spec.version.value = served.name, version.number
        if self._action == "metadata":
            if set(request.metadata_field) != {"signature_def"}:
                raise InvalidArgumentError('metadata_field must be ["signature_def"].')
            signatures = json_format.ParseDict(metadata.signature_def_map(version), message_class("SignatureDefMap")())
            packed = response.metadata["signature_def"]
            packed.type_url, packed.value = _SIGNATURE_DEF_MAP_URL, signatures.SerializeToString()
            return bytes(response.SerializeToString())
        version = served.admit(version.number, None)
        try:
            deadline = monotonic() + served.timeout
            read = functools.partial(read_request, version.model, self._action, request, response, size, claim)
            run = read() if size <= SMALL_BYTES else await on_thread(size, read)
            outputs = await version.model.predict(run.inputs, signature=run.signature, timeout=deadline - monotonic())
            return await claim.encode(run.respond, outputs)
        finally:
            served.release(version)
