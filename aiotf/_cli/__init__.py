"""The `aiotf` command: runs a subcommand, and turns each way that it can fail into one line and an exit status."""

import os
import signal
import sys

from aiotf import Error
from aiotf._cli.arguments import parse_arguments
from aiotf._cli.interrupts import raise_on_signals
from aiotf._platform.files import is_broken_pipe
from aiotf._util.terminal import say

_KILLED_BY_SIGNAL = 128
_SIGPIPE = 13


def main() -> int:
    _occupy_closed_streams()
    flags = parse_arguments()
    run = vars(flags).pop("run")
    raise_on_signals()
    try:
        status: int = run(flags)
        _flush()
    except (Error, ModuleNotFoundError) as error:
        return _fail(str(error), 1)
    except OSError as error:
        if is_broken_pipe(error):
            _discard_output()  # the reader has had enough, as `head` does
            return _KILLED_BY_SIGNAL + _SIGPIPE
        try:
            _flush()
        except OSError:
            _discard_output()
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.", 1)
    except KeyboardInterrupt as interrupt:
        return _fail("Interrupted.", _KILLED_BY_SIGNAL + (interrupt.args or [signal.SIGINT])[0])
    return status


def _occupy_closed_streams() -> None:
    """If descriptor 0, 1 or 2 stayed closed, the next file to be opened would get it, and what TensorFlow prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _flush() -> None:
    if sys.stdout is not None:
        sys.stdout.flush()


def _discard_output() -> None:
    """Points standard output at the null device, so that Python does not fail again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _fail(message: str, status: int) -> int:
    say(message)
    return status
