"""Gives the remedy for `async with Model.load(...)`, of which Python says only that it is no context manager."""

import functools
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Coroutine[Any, Any, Any]])


def explains_missing_await(function: _Function) -> _Function:
    """For an `async def` whose result is an async context manager. It still passes for a coroutine function."""
    return cast(_Function, functools.update_wrapper(_Opener(function), function))


class _Opener(functools.partial[Any]):
    """A partial, since `inspect.iscoroutinefunction` looks through one. Before Python 3.12, it has no other hook."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return _Opening(self.func(*args, **keywords))

    @property
    def __code__(self) -> types.CodeType:  # by which `mock.create_autospec` knows a coroutine function
        return self.func.__code__


class _Opening:
    """Stands for a coroutine, for asyncio, trio and `inspect` alike."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.CoroutineType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return cast(Generator[Any, None, Any], self._coroutine.__await__())

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> NoReturn:
        self.close()  # or a warning that it was never awaited would follow
        name = self._coroutine.__qualname__
        raise TypeError(f"{name}() must be awaited first. Write `async with await {name}(...)`.")

    async def __aexit__(self, *exception: object) -> None:
        pass
