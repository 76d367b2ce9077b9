"""Hides the notices that TensorFlow prints whatever TF_CPP_MIN_LOG_LEVEL says."""

import contextlib
import ctypes
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p

from aiotf._platform import IS_WINDOWS, glibc
from aiotf._platform.cpus import cpu_has

_NOTICE = re.compile(rb"(WARNING: All log messages before absl::Init|I\d{4} .*\] oneDNN custom operations are on).*\n")
_CAPACITY = 1 << 16  # Past this, the stream writes through, notice and all.
_FULLY_BUFFERED, _UNBUFFERED = 0, 2
_SIGACTION_SIZE = 256  # More than `struct sigaction` takes on any architecture.
_WINDOWS_DESCRIPTOR_OFFSET = 24  # In its 64-bit FILE, two pointers and two integers come before the descriptor.
# The releases of Abseil that TensorFlow up to 2.20 may be built with: conda-forge picks other ones than the wheels.
# The release is part of the name of each function.
_ABSEIL_RELEASES = ("20230802", "20240116", "20240722", "20250127", "20250512", "20250814", "20260107")


def set_abseil_log_level(library: ctypes.CDLL, level: int) -> None:
    """Up to 2.20, TensorFlow logs some lines through Abseil, but does not pass the log level on to it."""
    for release in _ABSEIL_RELEASES:
        with contextlib.suppress(AttributeError):
            library[f"_ZN4absl12lts_{release}14SetMinLogLevelENS0_18LogSeverityAtLeastE"](level)


def without_load_notice() -> contextlib.AbstractContextManager[None]:
    """Hide the notice about oneDNN while the library loads. What else C code writes comes out at the block's end.

    A static initializer of libtensorflow_framework logs it before the one that reads the log level has run. No call
    can come between the two, so the text has to be held back and the notice taken out.

    Abseil logs to C's `stderr`, and only that is diverted. Descriptor 2 is not touched, so Python's `sys.stderr` and
    child processes write as ever.
    """
    if libc := glibc():
        return _held_in_a_buffer(libc)
    # On an older CPU, TensorFlow may abort as it loads, and Windows has no moment in which to write out the reason.
    return _held_in_a_file() if IS_WINDOWS and cpu_has("AVX2") else contextlib.nullcontext()


@contextlib.contextmanager
def _held_in_a_file() -> Iterator[None]:
    """On Windows, Abseil flushes after each warning. So during the block, `stderr` has a file's descriptor."""
    crt = ctypes.CDLL("ucrtbase")
    stream = c_void_p(ctypes.CFUNCTYPE(c_void_p, ctypes.c_uint)(("__acrt_iob_func", crt))(2))
    descriptor = ctypes.c_int.from_address((stream.value or 0) + _WINDOWS_DESCRIPTOR_OFFSET)
    held = None
    if descriptor.value == crt._fileno(stream) == 2:  # Otherwise there is no standard error, or FILE is laid out anew.
        with contextlib.suppress(OSError):  # No folder can be written to.
            held = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    if held is None:
        yield
        return
    with held:
        descriptor.value = held.fileno()
        try:
            yield
        finally:
            crt._lock_file(stream)  # This waits for a write of another thread's that has the file's descriptor.
            crt.fflush(stream)
            descriptor.value = 2
            crt._unlock_file(stream)
            held.seek(0)
            _pass_on(held.read())


@contextlib.contextmanager
def _held_in_a_buffer(libc: ctypes.CDLL) -> Iterator[None]:
    """In glibc, `stderr` is a variable. During the block it names a buffered stream on the same descriptor."""
    libc.fdopen.restype = c_void_p
    # Never closed: that would close descriptor 2, and a library that loads meanwhile may keep the stream.
    stream = c_void_p(libc.fdopen(2, b"w"))
    if not stream:  # The process has no standard error.
        yield
        return
    held = ctypes.create_string_buffer(_CAPACITY)
    libc.setvbuf(stream, held, _FULLY_BUFFERED, c_size_t(_CAPACITY))
    stderr = c_void_p.in_dll(libc, "stderr")
    original, stderr.value = stderr.value, stream.value
    try:
        with _flushing_on_abort(libc):
            yield
    finally:
        stderr.value = original
        text = held.raw[: libc["__fpending"](stream)]
        libc["__fpurge"](stream)
        libc.setvbuf(stream, None, _UNBUFFERED, c_size_t(0))
        _pass_on(text)


def _pass_on(text: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(2, _NOTICE.sub(b"", text))


@contextlib.contextmanager
def _flushing_on_abort(libc: ctypes.CDLL) -> Iterator[None]:
    """On a CPU that it was not built for, TensorFlow says so and aborts as it loads. That must not stay held back."""
    previous = ctypes.create_string_buffer(_SIGACTION_SIZE)
    libc.sigaction(signal.SIGABRT, None, previous)
    libc.signal(signal.SIGABRT, libc.fcloseall)  # It flushes every stream, and takes no argument.
    try:
        yield
    finally:
        libc.sigaction(signal.SIGABRT, previous, None)
