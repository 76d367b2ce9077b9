"""A run of a session that is resolved once and called many times."""

from collections.abc import Callable, Iterator
from typing import Any

from aiotf._batch_layout import Layout
from aiotf._batcher import Batcher
from aiotf._batching import Batching, require_batching
from aiotf._dtypes import Array
from aiotf._entry import Call, Entry
from aiotf._messages import listing
from aiotf._request import Request, fed_output
from aiotf._stats import Recorder
from aiotf._wakeup import wait
from aiotf.errors import InvalidArgumentError


class _PositionalEntry(Entry):
    def __init__(self, request: Request, rebuild: Callable[[Iterator[Any]], Any]) -> None:
        super().__init__(request.plan, request.feeds, Recorder())
        self.pool = request.plan.runtime.pool
        self._request = request
        self._rebuild = rebuild

    def entry(self, name: None) -> Entry:
        return self

    def convert(self, inputs: tuple[Any, ...]) -> list[Array]:
        if len(inputs) != len(self.feeds):
            raise InvalidArgumentError(
                f"Expected {len(self.feeds)} values, for the feeds {listing(self.plan.feed_names)}; got {len(inputs)}."
            )
        return self._request.convert(inputs)

    def present(self, results: list[Array]) -> Any:
        return self._request.shape_results(self._rebuild, results)

    def enable_batching(self, batching: Batching) -> None:
        graph, names = self.plan.runtime.graph, self.plan.feed_names

        def position(reference: Any) -> int:
            name = fed_output(graph, reference).name
            if name not in names:
                raise InvalidArgumentError(f"Batching names {name!r}, but the feeds are {listing(names)}.")
            return names.index(name)

        outputs = [(f"The fetch {name!r}", graph[name].shape) for name in self._request.output_names]
        shared = {position(reference) for reference in batching.shared}
        pad_values = {position(reference): value for reference, value in batching.pad_values.items()}
        self.batcher = Batcher(self, Layout(self.feeds, outputs, shared, pad_values, {}), batching)


class SessionCallable:
    """What `Session.make_callable` returns. It works for as long as its session is open."""

    def __init__(
        self, session: object, request: Request, rebuild: Callable[[Iterator[Any]], Any], batching: Batching | None
    ) -> None:
        self._session = session  # kept from being collected, and so closed
        self._entry = _PositionalEntry(request, rebuild)
        if (settings := require_batching(batching)) is not None:
            self._entry.enable_batching(settings)

    async def __call__(self, *values: Any, timeout: float | None = None) -> Any:
        return await wait(Call(self._entry, None, values), timeout)
