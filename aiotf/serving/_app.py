"""The ASGI app: its settings and its life."""

import math
import os
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

import anyio

from aiotf import Error, Model
from aiotf._disconnect import Message, Receive, Send
from aiotf._formats.json_tensors import brief
from aiotf._platform import monotonic
from aiotf.errors import InvalidArgumentError
from aiotf.serving._catalog.catalog import Catalog, FileCatalog
from aiotf.serving._catalog.config import LoadOptions, ModelConfig, require_limit, require_name, require_settings
from aiotf.serving._catalog.config_files import ConfigFile, read_batching
from aiotf.serving._requests.limits import Limits
from aiotf.serving._rest.handler import handle

if TYPE_CHECKING:
    from typing_extensions import Unpack


def create_app(
    models: Mapping[str, Model | ModelConfig | str | os.PathLike[str]] | None = None,
    *,
    model_config_file: str | os.PathLike[str] | None = None,
    batching_parameters_file: str | os.PathLike[str] | None = None,
    timeout: float | None = 30.0,
    upload_timeout: float | None = 10.0,
    max_pending: int | None = 1024,
    max_body_bytes: int | None = 64 * 1024 * 1024,
    max_buffered_bytes: int | None = None,
    poll_interval: float | None = 1.0,
    **load_options: "Unpack[LoadOptions]",
) -> "App":
    """An ASGI app that serves `models` by name, with TensorFlow Serving's REST API.

        app = create_app({"digits": "models/digits"}, batching=aiotf.Batching(64))  # uvicorn module:app

    models: each name's path, `ModelConfig` or loaded `Model`. The app loads a path, follows the numbered versions in
        it, and closes it. A `Model` stays the caller's to reload and close.
    model_config_file: TF Serving's list of models, in place of `models`. Changes to it are followed.
    batching_parameters_file: TF Serving's file of that name, in place of `batching=`.
    timeout: seconds from the end of a request's body to its outputs. Past it, the answer is 504.
    upload_timeout: seconds for each 64 KiB of a body. Past it, the answer is 408.
    max_pending: the most requests that wait, run or are encoded, for each model. Past it, the answer is 503.
    max_body_bytes: the largest request. Past it, the answer is 413.
    max_buffered_bytes: of all requests and their outputs. Past it, the answer is 503. By default 4 * `max_body_bytes`.
    poll_interval: seconds between looks for a new version or config. None: never look.
    load_options: keywords for `Model.load`, or with `outputs=` for `Model.from_graph`. Here `check_shapes` defaults
        to False, and `warmup` to "auto".

    None turns a limit off. Raises `InvalidArgumentError` for a bad setting or file, `NotFoundError` for a missing
    file, and `TypeError` for an unknown keyword. Models load, and so may fail, only when the app starts.
    """
    if batching_parameters_file is not None:
        if load_options.get("batching") is not None:
            raise InvalidArgumentError("Give either batching= or batching_parameters_file=, not both.")
        load_options["batching"] = read_batching(batching_parameters_file)
    limits = Limits(max_body_bytes, max_buffered_bytes, upload_timeout)
    settings = {"check_shapes": False, "warmup": "auto", "timeout": timeout, "max_pending": max_pending, **load_options}
    settings = require_settings("create_app", settings)
    if model_config_file is None:
        catalog = Catalog(_sources(models, load_options), settings)
    elif models is None:
        file: Any = model_config_file  # A worker process gets a `ConfigFile`, not a path.
        catalog = FileCatalog(file if isinstance(file, ConfigFile) else ConfigFile.read(file), settings)
    else:
        raise InvalidArgumentError("Give either models or model_config_file=, not both.")
    return App(catalog, limits, require_limit("poll_interval", poll_interval))


def _sources(models: Any, load_options: Mapping[str, Any]) -> dict[str, Model | ModelConfig]:
    if not isinstance(models, Mapping) or not models:
        raise InvalidArgumentError(f"models must map one or more names to models or paths, not {brief(models)}.")
    if load_options and all(isinstance(source, Model) for source in models.values()):
        raise InvalidArgumentError(f"{min(load_options)}= applies only to paths. Pass it to Model.load.")
    return {
        require_name("model", name): source if isinstance(source, (Model, ModelConfig)) else ModelConfig(source)
        for name, source in models.items()
    }


class App:
    """What `create_app` returns. Entering it loads its models, and leaving it closes them, as lifespan events do."""

    def __init__(self, catalog: Catalog, limits: Limits, poll_interval: float) -> None:
        self._catalog = catalog
        self._limits = limits
        self._poll_interval = poll_interval
        self._next_poll = monotonic() + poll_interval

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """The ASGI entry point, for HTTP and lifespan events."""
        if scope["type"] == "http":
            await handle(self._catalog, self._limits, scope, receive, send)
            # A mounted app has no task of its own, so a request that has been answered does the polling.
            if monotonic() >= self._next_poll:
                self._next_poll = monotonic() + self._poll_interval
                await self._catalog.poll()
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        else:
            await send({"type": "websocket.close"})

    async def __aenter__(self) -> "App":
        try:
            await self._catalog.load()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Refuse new requests, let accepted runs finish, and close the models that were given as paths."""
        await self._catalog.aclose()

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.__aenter__()
        except Error as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        try:
            await send({"type": "lifespan.startup.complete"})
            async with anyio.create_task_group() as group:
                group.start_soon(self._keep_polling)
                await receive()
                group.cancel_scope.cancel()
        finally:
            await self.aclose()
        await send({"type": "lifespan.shutdown.complete"})

    async def _keep_polling(self, config_interval: float | None = None) -> None:
        """`config_interval` gives the config file an interval of its own."""

        async def repeat(interval: float, poll: Callable[[], Coroutine[Any, Any, None]]) -> None:
            while True:
                await anyio.sleep(interval)
                group.start_soon(poll)  # so that one slow load holds up no other model

        self._next_poll = math.inf
        async with anyio.create_task_group() as group:
            group.start_soon(repeat, self._poll_interval, self._catalog.poll_folders)
            group.start_soon(repeat, config_interval or self._poll_interval, self._catalog.poll_file)
