"""The names in a stoppable run, and the way back from them to the user's."""

import hashlib
import re

from aiotf._ops.hidden import HIDDEN_MARK, HIDDEN_PREFIX

# Starts the name of a node that is there only to stop runs, and belongs to no node of the user's.
STOP_PREFIX = f"{HIDDEN_PREFIX}stop_"
# The placeholder that every check reads.
FLAG = f"{STOP_PREFIX}flag"

# An optimized signature has its copies in a scope of its own.
_MARKS = re.compile(f"{HIDDEN_MARK}(copy|check)[0-9a-f]*|{HIDDEN_PREFIX}optimized_[0-9]+/")


def copy_name(name: str, variant: str = "") -> str:
    """`variant` is hexadecimal. It tells apart the copies of one node or function."""
    return f"{name}{HIDDEN_MARK}copy{variant}"


def digest(value: object) -> str:
    """A variant that stands for `value`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def check_name(consumer: str, number: int) -> str:
    """If a check fails on a tensor that its consumer would have refused too, the message names the consumer."""
    return f"{consumer}{HIDDEN_MARK}check{number}"


def with_original_names(text: str) -> str:
    """A message of TensorFlow's, as it would read if the originals had run."""
    return _MARKS.sub("", text)


def visible_name(name: str) -> str | None:
    """The user's name for a node in a trace, or None for a node that is there only to stop the run."""
    return None if STOP_PREFIX in name or f"{HIDDEN_MARK}check" in name else with_original_names(name)
