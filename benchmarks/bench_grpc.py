"""MobileNetV2 over gRPC, against the same model in process and mosec with a binary body: 16 clients, an image each."""

import asyncio
import contextlib
import functools
import http.client
from collections.abc import Callable

import grpc
import numpy as np

import aiotf
from aiotf._formats.serving_messages import message_class
from benchmarks import harness, models, servers

CLIENTS = 16
IMAGE = models.rows_for("mobilenet")
PATH = "/v1/models/mobilenet:predict"
TENSOR = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": size} for size in IMAGE.shape]}}
REQUEST = message_class("PredictRequest")(
    model_spec={"name": "mobilenet"},
    inputs={"x": message_class("TensorProto")(**TENSOR, tensor_content=IMAGE.tobytes())},
).SerializeToString()

IN_PROCESS, MOSEC, OURS = "Model.predict in process", "mosec", "aiotf serve, gRPC"
GOALS = {IN_PROCESS: 0.85, MOSEC: 1.5}

Call = Callable[[], np.ndarray]


def grpc_client(port: int) -> Call:
    # With a connection of its own, as a separate client would have.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    predict = grpc.insecure_channel(f"127.0.0.1:{port}", options).unary_unary(
        "/tensorflow.serving.PredictionService/Predict", None, message_class("PredictResponse").FromString
    )
    return lambda: np.asarray(next(iter(predict(REQUEST).outputs.values())).float_val, np.float32)


def http_client(port: int) -> Call:
    connection, body = http.client.HTTPConnection("127.0.0.1", port, timeout=60), IMAGE.tobytes()

    def call() -> np.ndarray:
        connection.request("POST", PATH, body)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(response.read())
        return np.frombuffer(response.read(), np.float32)

    return call


def measure_clients(clients: list[Call]) -> harness.Sample:
    async def call() -> None:
        client = clients.pop()
        await asyncio.to_thread(client)
        clients.append(client)

    return harness.awaited(call, CLIENTS, threads=CLIENTS)


def start_servers(stack: contextlib.ExitStack) -> dict[str, dict[str, tuple[Callable[[int], Call], int]]]:
    """Each setting's kind of client, and its port."""
    path = models.path_of("mobilenet")
    expected = asyncio.run(expected_answer())

    def start(connect: Callable[[int], Call], arguments: list[object]) -> tuple[Callable[[int], Call], int]:
        def answers(port: int) -> bool:
            try:
                np.testing.assert_allclose(connect(port)(), expected, rtol=1e-3, atol=1e-3)
            except (OSError, grpc.RpcError):
                return False
            return True

        return connect, stack.enter_context(servers.server(arguments, answers))

    ours = ["aiotf", "serve", path, "--port", 0, "--grpc-port", "{port}"]
    return {
        MOSEC: {
            f"workers={workers}, batch={size}": start(
                http_client, ["benchmarks.serve_mosec", "mobilenet", "{port}", workers, size, 1]
            )
            for workers, size in ((1, 8), (2, 1), (2, 4))
        },
        OURS: {
            flags: start(grpc_client, [*ours, *flags.split()])
            for flags in ("--optimize", "--optimize --max-batch-size 4", "--optimize --workers 2")
        },
    }


async def expected_answer() -> np.ndarray:
    async with await aiotf.Model.load(models.path_of("mobilenet")) as model:
        (answer,) = (await model.predict(IMAGE)).values()
    return answer[0]


def compare(ports: dict[str, dict[str, tuple[Callable[[int], Call], int]]]) -> None:
    contenders: dict[str, dict[str, servers.Measure]] = {IN_PROCESS: {}}
    with contextlib.ExitStack() as stack:
        for label, batching in ("optimize=True", None), ("optimize=True, Batching(4)", aiotf.Batching(4)):
            loading = aiotf.Model.load(models.path_of("mobilenet"), optimize=True, batching=batching, warmup="auto")
            model = asyncio.run(loading)
            stack.callback(lambda model=model: asyncio.run(model.aclose()))
            contenders[IN_PROCESS][label] = functools.partial(
                harness.awaited, functools.partial(model.predict, IMAGE), CLIENTS
            )
        for name, settings in ports.items():
            contenders[name] = {
                label: functools.partial(measure_clients, [connect(port) for _ in range(CLIENTS)])
                for label, (connect, port) in settings.items()
            }
        servers.compare(contenders, OURS, GOALS)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        compare(start_servers(stack))
