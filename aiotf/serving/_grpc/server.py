"""TF Serving's gRPC services, on grpcio's asyncio server, over the same models and limits as an app's REST API."""

import asyncio
import functools
import logging
import math
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from aiotf._disconnect import CLIENT_LEFT
from aiotf._formats.json_tensors import brief
from aiotf._formats.serving_messages import message_class
from aiotf._platform import monotonic
from aiotf._util.schemas import message_classes
from aiotf.errors import InvalidArgumentError, OverloadedError, UnavailableError, UnimplementedError
from aiotf.serving._catalog.catalog import Catalog
from aiotf.serving._catalog.served import Served
from aiotf.serving._grpc.methods import read_request
from aiotf.serving._grpc.settings import GrpcSettings
from aiotf.serving._requests import metadata
from aiotf.serving._requests.errors import HttpError, describe_failure
from aiotf.serving._requests.limits import SMALL_BYTES, Claim, Limits, on_thread

access_logger = logging.getLogger("aiotf.serving.access")

# Service -> method -> its action, as in REST's routes, and how the names of its request and response begin.
# A method with no such names is not implemented. It is listed so that its calls show in the access log.
_SERVICES = {
    "tensorflow.serving.PredictionService": {
        "Predict": ("predict", "Predict"),
        "Classify": ("classify", "Classification"),
        "Regress": ("regress", "Regression"),
        "GetModelMetadata": ("metadata", "GetModelMetadata"),
        "MultiInference": ("multi_inference", ""),
    },
    "tensorflow.serving.ModelService": {
        "GetModelStatus": ("status", "GetModelStatus"),
        "HandleReloadConfigRequest": ("reload", ""),
    },
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_LARGEST_INT = 2**31 - 1
_OPTIONS = {
    # By default grpcio cancels calls once 1,000 wait for the loop, or one has waited for 30 s. `max_pending` decides.
    "grpc.server.max_pending_requests": _LARGEST_INT,
    "grpc.server.max_pending_requests_hard_limit": _LARGEST_INT,
    "grpc.server_max_unrequested_time_in_server": 24 * 3600,
    "grpc.server_handshake_timeout_ms": 10_000,  # for a connection that sends nothing
}
# grpcio hands over only whole messages, so those that are arriving can be bounded only by their number.
_MOST_ARRIVING = 1024
_COUNT_INPUTS_ABOVE_BYTES = 1024 * 1024
_MOST_INPUTS = 10_000
_UnparsedInputs = message_classes({"PredictRequest": {"inputs": (2, "repeated bytes")}})("PredictRequest")
# A call that grpcio ends this soon, before its request is read, is logged as too large.
_AT_ONCE_SECONDS = 0.1
# An exit resets the connections, which drops what the kernel has yet to send. grpcio does not show how much that is.
# So the process waits as long as its last answers would take on a slow link, and `_LINGER_SECONDS` more.
_SLOW_LINK_BYTES_PER_SECOND = 1024 * 1024
_KERNEL_BUFFER_BYTES = 4 * 1024 * 1024  # the most that Linux holds for a connection, by default
_LINGER_SECONDS = 0.5
# A status travels percent-encoded in a header, and clients may refuse headers over 8 KiB.
_LONGEST_DETAILS_BYTES = 2048
_SIGNATURE_DEF_MAP_URL = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
# grpcio does not show a message's progress, so the whole message gets this many times `upload_timeout`.
_UPLOAD_TIMEOUTS = 3


class GrpcServer:
    """The prediction, model and health services of one process."""

    def __init__(self, catalog: Catalog, limits: Limits, settings: GrpcSettings) -> None:
        self.catalog, self.limits, self.settings = catalog, limits, settings
        # grpcio's task of each call -> the size of its answer. The task ends once the kernel has all of that.
        self.accepted: dict[asyncio.Task[Any], int] = {}
        self.arriving = 0
        self._delivered_by = -math.inf  # when a slow link will have carried the answers so far
        self._health = health.aio.HealthServicer()
        options = {
            **_OPTIONS,
            "grpc.max_receive_message_length": int(min(limits.max_body_bytes, _LARGEST_INT)),
            **settings.channel_arguments,
            "grpc.so_reuseport": settings.shares_port,
        }
        self._server = grpc.aio.server(options=list(options.items()))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        for service, methods in _SERVICES.items():
            # On the wire a single request is a stream of one. As a stream, its upload can be timed out.
            handlers: dict[str, Any] = {
                name: grpc.stream_unary_rpc_method_handler(_Method(self, name, *method).handle)
                for name, method in methods.items()
            }
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def start(self) -> list[str]:
        """Listen, and return the addresses. A port of 0 is replaced by the one that was taken."""
        addresses = [self._listen_on(address) for address in self.settings.addresses]
        for service in _SERVICES:
            for name in service, service.rpartition(".")[2]:
                await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return addresses

    async def drain(self, seconds: float) -> None:
        """Turn unready, and wait up to `seconds` for the accepted calls. `catalog.is_draining` refuses new ones.

        The process must then exit without `stop`. grpcio's stop, however graceful, ends each call that is on its way
        to a handler with CANCELLED, which no client retries. A connection that closes gives UNAVAILABLE.
        """
        await self._health.enter_graceful_shutdown()
        if self.accepted:
            await asyncio.wait(self.accepted, timeout=seconds)
        await asyncio.sleep(max(0, self._delivered_by + _LINGER_SECONDS - monotonic()))

    def accept(self) -> "asyncio.Task[Any]":
        """Make `drain` wait for the current call, and return its task. Raises if the call must be refused."""
        task = asyncio.current_task()
        assert task is not None
        if self.catalog.is_draining:
            raise UnavailableError("The server is shutting down. Try another.")
        if self.arriving >= _MOST_ARRIVING:
            raise OverloadedError(f"The server has {self.arriving} requests that are still arriving. Try again.")
        self.accepted[task] = 0
        task.add_done_callback(self._count_answer)
        return task

    async def stop(self) -> None:
        """Cancel all calls and close the ports, in a process that goes on."""
        await self._server.stop(None)

    def _count_answer(self, task: "asyncio.Task[Any]") -> None:
        now = monotonic()
        unsent = max(0, self._delivered_by - now) * _SLOW_LINK_BYTES_PER_SECOND + self.accepted.pop(task)
        self._delivered_by = now + min(unsent, _KERNEL_BUFFER_BYTES) / _SLOW_LINK_BYTES_PER_SECOND

    def _listen_on(self, address: str) -> str:
        try:
            if (tls := self.settings.tls) is None:
                port = self._server.add_insecure_port(address)
            else:
                pairs = [(tls.server_key, tls.server_cert)]
                credentials = grpc.ssl_server_credentials(pairs, tls.custom_ca or None, tls.client_verify)
                port = self._server.add_secure_port(address, credentials)
        except RuntimeError:
            remedy = "Check the key and certificates of --ssl_config_file." if tls else "Change the host or the port."
            raise UnavailableError(f"Cannot listen on {address} for gRPC. {remedy}") from None
        return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


class _Method:
    def __init__(self, server: GrpcServer, name: str, action: str, messages: str) -> None:
        self._server = server
        self._name = name
        self._action = action
        self._request_class = message_class(f"{messages}Request") if messages else None
        self._response_class: Any = message_class(f"{messages}Response") if messages else None

    async def handle(self, _: object, context: Any) -> bytes:
        """grpcio cancels this task, and so the run, when the client cancels or its deadline passes."""
        arrival, server, catalog = monotonic(), self._server, self._server.catalog
        peer = context.peer() if access_logger.isEnabledFor(logging.INFO) else None
        model, status, code = "", CLIENT_LEFT, grpc.StatusCode.CANCELLED
        claim = Claim(server.limits)
        try:
            task = server.accept()
            request, size = await self._receive(context, claim)
            if not (model := request.model_spec.name):
                raise InvalidArgumentError("The request must have a model_spec with a name.")
            response = await self._answer(catalog.find(model), request, size, claim)
            status, code, server.accepted[task] = 200, grpc.StatusCode.OK, len(response)
            return response
        except _EndedByGrpc:
            # grpcio gives no reason. It refuses a message that is too large by its first 5 bytes, and so at once.
            if monotonic() - arrival < _AT_ONCE_SECONDS:
                code = grpc.StatusCode.RESOURCE_EXHAUSTED
            raise asyncio.CancelledError from None
        except Exception as error:
            failure = describe_failure(error)
            status, code = failure.status, _CODES[failure.grpc_code]
        finally:
            claim.release()
            seconds = monotonic() - arrival
            # A call that is refused before it is read has no model yet, and is counted under the empty name.
            if model in catalog.models or (not model and status == 503):
                catalog.metrics.observe_request(model, f"grpc_{self._action}", status, seconds)
            if peer is not None:
                seen = grpc.StatusCode.DEADLINE_EXCEEDED if _is_past_deadline(context, status, seconds) else code
                access_logger.info('%s - "%s %s gRPC" %s', peer, self._name, brief(model), seen.name)
        context.set_code(code)
        context.set_details(failure.message.encode()[:_LONGEST_DETAILS_BYTES].decode(errors="ignore"))
        return b""

    async def _receive(self, context: Any, claim: Claim) -> tuple[Any, int]:
        if self._request_class is None:
            raise UnimplementedError(f"aiotf has no {self._name}.")
        timeout = claim.limits.upload_timeout * _UPLOAD_TIMEOUTS
        self._server.arriving += 1
        try:
            data = await asyncio.wait_for(context.read(), None if timeout == math.inf else timeout)
        except asyncio.TimeoutError:
            raise HttpError(408, f"The request did not arrive within {timeout:g} seconds.") from None
        finally:
            self._server.arriving -= 1
        if data is grpc.aio.EOF:
            try:
                await context.send_initial_metadata(())  # which fails if the call has ended already
            except grpc.aio.InternalError:
                raise _EndedByGrpc from None
            raise InvalidArgumentError("The call has no request.")
        claim.grow_to(len(data))
        try:
            if self._action == "predict" and len(data) > _COUNT_INPUTS_ABOVE_BYTES:
                _require_few_inputs(data)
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
        settings = self._server.settings
        version = served.admit(version.number, None)
        try:
            deadline = monotonic() + max(served.timeout, settings.least_timeout)
            read = functools.partial(
                read_request, version.model, self._action, request, response, size, claim, settings
            )
            run = read() if size <= SMALL_BYTES else await on_thread(size, read)
            outputs = await version.model.predict(run.inputs, signature=run.signature, timeout=deadline - monotonic())
            return await claim.encode(run.respond, outputs)
        finally:
            served.release(version)


class _EndedByGrpc(Exception):
    """The call ended before its request was read, and grpcio has given the client its status."""


def _require_few_inputs(request: bytes) -> None:
    """Parsed in full, a message of a million empty inputs would take twenty times its size."""
    if (count := len(_UnparsedInputs.FromString(request).inputs)) > _MOST_INPUTS:
        raise InvalidArgumentError(f"The request has {count:,} inputs, and the limit is {_MOST_INPUTS:,}.")


def _is_past_deadline(context: Any, status: int, seconds: float) -> bool:
    """Whether the client saw DEADLINE_EXCEEDED, whatever the server made of a call that took `seconds`.

    A client cancels its call when the deadline passes. The server's copy of the deadline is a little later: the client
    rounds the time up by as much as 1%, and it counts only from the call's arrival.
    """
    left = context.time_remaining()
    return left is not None and left <= (0.02 + 0.02 * seconds if status == CLIENT_LEFT else 0)
