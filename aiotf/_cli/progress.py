"""A progress bar on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from time import monotonic

_WIDTH = 24
_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar(visible: bool) -> Iterator[Callable[[int, float | None], None]]:
    """Yields a function that takes a number of records just finished, and the part of the whole that is done."""
    start = monotonic()
    count, part, drawn, longest = 0, None, None, 0

    def advance(records: int, done: float | None) -> None:
        nonlocal count, part
        count, part = count + records, done
        if visible and (drawn is None or monotonic() - drawn >= _REDRAW_SECONDS):
            draw("")

    def draw(end: str) -> None:
        nonlocal drawn, longest
        drawn = monotonic()
        bar = "" if part is None else f"{part:4.0%} [{'#' * int(part * _WIDTH):{_WIDTH}}] "
        line = f"{bar}{count:,} records, {count / max(drawn - start, 1e-3):,.0f}/s"
        longest = max(longest, len(line))
        print(f"\r{line:{longest}}", end=end, file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if drawn is not None:
            draw("\n")
