"""What a caller asked a session for, resolved against its graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiotf._dtypes import Array
from aiotf._graph import Graph
from aiotf._operation import Operation, Output
from aiotf._plan import Feed, Plan
from aiotf._runtime import Runtime
from aiotf.errors import InvalidArgumentError


class Request:
    """A plan for flat lists of names, outputs and operations. A fetched operation is a target that gives None."""

    def __init__(
        self,
        runtime: Runtime,
        feeds: Sequence[Any],
        fetches: Sequence[Any],
        targets: Sequence[Any],
        check_shapes: bool,
    ) -> None:
        graph = runtime.graph
        fed = [fed_output(graph, feed) for feed in feeds]
        fetched = [graph._element(fetch, "The fetch") for fetch in fetches]
        run = [graph._element(target, "The target") for target in targets]
        run += [element for element in fetched if isinstance(element, Operation)]
        outputs = [element for element in fetched if isinstance(element, Output)]
        operations = dict.fromkeys(element.op if isinstance(element, Output) else element for element in run)
        self.plan = Plan(runtime, fed, outputs, list(operations))
        self.feeds = [Feed(output, check_shapes) for output in fed]
        self.output_names = [output.name for output in outputs]
        self._gaps = [position for position, element in enumerate(fetched) if isinstance(element, Operation)]

    def convert(self, values: Sequence[Any]) -> list[Array]:
        return list(map(Feed.convert, self.feeds, values))

    def shape_results(self, rebuild: Callable[[Iterator[Any]], Any], results: list[Any]) -> Any:
        for position in self._gaps:
            results.insert(position, None)
        return rebuild(iter(results))


def fed_output(graph: Graph, reference: Any) -> Output:
    """The tensor to feed. An operation stands for its only output."""
    element = graph._element(reference, "The feed")
    if isinstance(element, Output):
        return element
    if len(element.outputs) != 1:
        raise InvalidArgumentError(
            f"The feed {element.name!r} is an operation with {len(element.outputs)} outputs. "
            f"Name one, as in '{element.name}:0'."
        )
    return element.outputs[0]
