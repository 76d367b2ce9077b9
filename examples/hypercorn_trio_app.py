"""A session behind Hypercorn on trio: `python examples/hypercorn_trio_app.py [PORT]`, which listens on loopback.

GET /harmonic/N sums 1/1 + ... + 1/N in a TensorFlow loop. For a large N, trio's own deadline stops that loop.
"""

import functools
import signal
import sys

import hypercorn
import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import aiotf

DEADLINE = 2.0


def build() -> aiotf.Graph:
    graph = aiotf.Graph()
    terms = graph.placeholder("float64", [], name="terms")
    zero = graph.constant(0.0, "float64")
    _, total = graph.while_loop(
        lambda done, total: graph.op("Less", done, terms),
        lambda done, total: (done + 1.0, total + 1.0 / (done + 1.0)),
        [zero, zero],
    )
    graph.op("Identity", total, name="total")
    return graph


async def harmonic(session: aiotf.Session, request: Request) -> JSONResponse:
    with trio.move_on_after(DEADLINE):
        try:
            total = await session.run("total:0", {"terms:0": request.path_params["terms"]})
        except aiotf.errors.InvalidArgumentError as error:
            return JSONResponse({"error": str(error)}, 400)
        return JSONResponse({"sum": float(total)})
    return JSONResponse({"error": f"No answer within {DEADLINE:g} s."}, 504)


async def main(graph: aiotf.Graph, port: int) -> None:
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{port}"]
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with aiotf.Session(graph) as session:
            app = Starlette(routes=[Route("/harmonic/{terms:int}", functools.partial(harmonic, session))])
            await hypercorn.trio.serve(app, config, shutdown_trigger=signals.__anext__)


if __name__ == "__main__":
    trio.run(main, build(), int(sys.argv[1]) if len(sys.argv) > 1 else 8000)
