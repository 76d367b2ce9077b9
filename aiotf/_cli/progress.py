"""A progress bar on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from aiotf._scoring.checkpoint import Progress


@contextlib.contextmanager
def progress_bar(visible: bool, progress: Progress) -> Iterator[Callable[[int | None], None]]:
    """Yields a function that shows `progress` as it is now. That takes the expected number of records in all."""
    if not visible:
        yield lambda total: None
        return
    from tqdm import tqdm  # here, so that a run with no terminal does not wait for the import

    with tqdm(unit=" records", initial=progress.records, miniters=1) as bar:

        def show(total: int | None) -> None:
            bar.total = total
            bar.set_postfix_str(f"{progress.bad_records:,} bad", refresh=False)
            bar.update(progress.records - bar.n)

        yield show
