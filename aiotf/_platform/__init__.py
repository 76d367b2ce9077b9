"""What differs between Linux, macOS and Windows, and between CPUs. It imports nothing else of aiotf."""

import ctypes
import signal
import sys
import time
from typing import Any, Final

IS_LINUX: Final = sys.platform == "linux"
IS_WINDOWS: Final = sys.platform == "win32"

# The clock of every deadline. Before Python 3.13, Windows's `time.monotonic` moves only every 15.6 ms.
monotonic: Final = time.perf_counter if IS_WINDOWS else time.monotonic
# Whether an event loop's timer of a millisecond is worth setting. Windows's may fire 15.6 ms early or late.
HAS_FINE_TIMERS: Final = not IS_WINDOWS

# What asks a process to end. Ctrl-Break is the one signal that a Windows program can send to another, and so it
# stands for SIGTERM there.
ENDING_SIGNALS: Final = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
# For `subprocess.Popen`: the child does not get the terminal's Ctrl-C. Windows's flag is CREATE_NEW_PROCESS_GROUP.
SPARED_CTRL_C: Final[dict[str, Any]] = {"creationflags": 0x200} if IS_WINDOWS else {"start_new_session": True}


def glibc() -> ctypes.CDLL | None:
    """The C library, if it is GNU's. Several fast paths and safeguards use calls that no other has."""
    libc = ctypes.CDLL(None) if IS_LINUX else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def spare_running_threads_at_exit() -> bool:
    """See to it that no static destructor of a library runs while another thread does. False if that cannot be done.

    Python still finishes its own shutdown, and the process ends with the status that it chose.
    """
    libc = glibc()
    if libc is None:
        return IS_WINDOWS  # It ends every other thread before it runs a library's destructors.
    # glibc calls the last handler first, with the exit status as its first argument.
    # A run may still register destructors, so `on_exit(_exit)` is left to this thread's own, which `exit` runs first.
    return bool(libc["__cxa_thread_atexit_impl"](libc.on_exit, libc._exit, libc._exit) == 0)
