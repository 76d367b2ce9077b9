"""What the readers noticed in the input: things that are no error, but that a user must hear of, once."""

import logging
from collections.abc import Iterable

from aiotf._util.messages import listing

_logger = logging.getLogger("aiotf")


class Notices:
    """For one pass over the input. `is_silent` is for a pass that another will repeat."""

    def __init__(self, is_silent: bool = False) -> None:
        # A reader sets this when it applies a rule that the release with version 1 of the progress file lacked, so
        # that its results for these records may be wrong. It is a clause about that release: "it took ...".
        self.correction: str | None = None
        self._is_silent = is_silent
        self._said: set[object] = set()
        self._empty_rows = self._skipped = 0  # All so far, and those of them that a record has followed.
        self._first_empty = ""

    def say(self, topic: object, message: str) -> None:
        """Only the first message on a topic is logged, since a data set may have thousands of files."""
        if topic not in self._said and not self._is_silent:
            self._said.add(topic)
            _logger.warning("%s", message)

    def absent(self, label: str, optional: Iterable[str]) -> None:
        """A file has no column for these optional inputs or features."""
        if new := [name for name in optional if ("absent", name) not in self._said]:
            self.say(("absent", new[0]), f"{label} has no column for the optional {listing(new)}, so defaults apply.")
            self._said.update(("absent", name) for name in new)

    def empty_rows(self, count: int, place: str) -> None:
        """So many were skipped, the first of them at `place`. They shift no result unless a record follows."""
        self._empty_rows += count
        self._first_empty = self._first_empty or place

    def record_follows(self) -> None:
        """A record comes after the empty rows so far, in their file or in a later one."""
        self._skipped = self._empty_rows

    def finish(self) -> None:
        if self._skipped:
            rows = "1 empty row was" if self._skipped == 1 else f"{self._skipped:,} empty rows were"
            self.say(
                "skipped",
                f"{rows} skipped among the records, so later results do not line up with the input's rows. "
                f"The first is {self._first_empty}.",
            )
