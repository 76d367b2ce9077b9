"""The way of an HTTP request from route to response."""

from collections.abc import Sequence

import anyio.to_thread

from aiotf._disconnect import CLIENT_LEFT, Disconnected, Message, Receive, Send, answer_nobody, while_connected
from aiotf._platform import monotonic
from aiotf.serving._catalog.catalog import Catalog
from aiotf.serving._requests import metadata
from aiotf.serving._requests.errors import HttpError, describe_failure
from aiotf.serving._requests.limits import SMALL_BYTES, Claim, Limits, on_thread
from aiotf.serving._rest.exchange import Header, read_body, respond
from aiotf.serving._rest.json_text import serialize
from aiotf.serving._rest.methods import read_request
from aiotf.serving._rest.routes import RUNS, Route, find_route

_JSON = ((b"content-type", b"application/json"),)
_PROMETHEUS_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)


async def handle(catalog: Catalog, limits: Limits, scope: Message, receive: Receive, send: Send) -> None:
    arrival = monotonic()
    route, status = None, CLIENT_LEFT
    headers: Sequence[Header] = _JSON
    claim = Claim(limits)
    try:
        route = find_route(scope["method"], scope["path"], scope.get("root_path", ""), catalog.metrics.extra_path)
        if route.action in RUNS:
            catalog.find(route.model)  # so that no body is read for nothing
            body = await _run(catalog, route, await read_body(scope, receive, claim), claim, receive)
        elif route.action == "metrics":
            body, headers = await anyio.to_thread.run_sync(catalog.metrics.render), _PROMETHEUS_TEXT
        else:
            body = serialize(await _describe(catalog, route))
        status = 200
    except Disconnected:
        await answer_nobody(send)
        return
    except Exception as error:
        status, _, message = describe_failure(error)
        body = serialize({"error": message})
        headers = [*_JSON, *error.headers] if isinstance(error, HttpError) else _JSON
    finally:
        claim.release()
        if route is not None and route.model in catalog.models:
            catalog.metrics.observe_request(route.model, route.action, status, monotonic() - arrival)
    await respond(send, status, body, headers)


async def _describe(catalog: Catalog, route: Route) -> object:
    if route.action == "health":
        await catalog.require_available()
        return {"status": "ok"}
    served = catalog.find(route.model)
    await served.require_available()
    if route.action == "status":
        return metadata.status(served, route.version, route.label)
    return metadata.metadata(served.name, served.choose(route.version, route.label))


async def _run(catalog: Catalog, route: Route, body: bytes, claim: Claim, receive: Receive) -> bytes:
    served = catalog.find(route.model)
    if not served.versions():
        await served.require_available()
    version = served.admit(route.version, route.label)
    try:
        model, deadline = version.model, monotonic() + served.timeout
        if len(body) <= SMALL_BYTES:
            run = read_request(model, route.action, body, claim, deadline)
        else:
            run = await on_thread(len(body), read_request, model, route.action, body, claim, deadline)
        call = model.predict(run.inputs, signature=run.signature, timeout=deadline - monotonic())
        outputs = await while_connected(receive, call)
        if route.version is not None:
            version.require_unchanged()
        return await claim.encode(run.respond, outputs)
    finally:
        served.release(version)
