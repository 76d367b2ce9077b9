"""Interrupts a child process as its user would, on any platform."""

import signal
import subprocess
import sys

from aiotf._platform import IS_WINDOWS

# For `Popen`. Windows sends Ctrl-C to every process of a console, so the child gets a hidden one of its own.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}
# The exit code of a Python that a KeyboardInterrupt has ended.
INTERRUPTED = 0xC000013A if IS_WINDOWS else -signal.SIGINT

_PRESS_IN_CONSOLE = """
import ctypes, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
os._exit(not (kernel.AttachConsole(int(sys.argv[1])) and kernel.GenerateConsoleCtrlEvent(0, 0)))
"""


def press_ctrl_c(process):
    """It must have been started with `OWN_CONSOLE`."""
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS_IN_CONSOLE, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def ask_to_end(process):
    """SIGTERM, or Ctrl-C on Windows, where `terminate` kills at once."""
    if IS_WINDOWS:
        press_ctrl_c(process)
    else:
        process.terminate()
