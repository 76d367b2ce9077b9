"""TensorFlow's notices are hidden, and nothing else is."""

import platform
import signal
import sys

import pytest

from tests.support import run_python

IS_GLIBC = platform.libc_ver()[0] == "glibc"
pytestmark = pytest.mark.skipif(not (IS_GLIBC or sys.platform == "win32"), reason="the notice is not hidden here")

LOAD = "import aiotf.native; aiotf.native.load()"
HOLDING = """
    import ctypes, os, threading
    from aiotf._platform.notices import without_load_notice
    def write_in_c(text):
        if os.name == "nt":
            libc = ctypes.CDLL("ucrtbase")
            stream = ctypes.c_void_p(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint)(("__acrt_iob_func", libc))(2))
            libc.fputs(text, stream)
            libc.fflush(stream)
        else:
            libc = ctypes.CDLL(None)
            libc.fputs(text, ctypes.c_void_p.in_dll(libc, "stderr"))
"""


@pytest.mark.everywhere
@pytest.mark.parametrize(("onednn", "level"), [("0", None), ("1", None), ("1", "1")])
def test_loading_is_quiet(onednn, level):
    assert run_python(LOAD, TF_ENABLE_ONEDNN_OPTS=onednn, TF_CPP_MIN_LOG_LEVEL=level).stderr == ""


@pytest.mark.everywhere
@pytest.mark.windows
def test_loading_needs_no_temporary_folder():
    run_python(f"import tempfile; tempfile.tempdir = 'nowhere'; {LOAD}")


@pytest.mark.slow
def test_a_user_who_asks_for_notices_gets_it():
    source = "import aiotf; aiotf.Graph()"
    assert "oneDNN" in run_python(source, TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="0").stderr


@pytest.mark.everywhere
@pytest.mark.parametrize("size", [10, 200_000])
@pytest.mark.slow
def test_what_other_threads_write_meanwhile_is_kept(size):
    source = f"""{HOLDING}
    def write():
        os.write(2, b"direct\\n")
        write_in_c(b"x" * {size})
    with without_load_notice():
        thread = threading.Thread(target=write)
        thread.start()
        thread.join()
    write_in_c(b"after")
    os._exit(0)
    """
    assert run_python(source).stderr == "direct\n" + "x" * size + "after"


@pytest.mark.linux
@pytest.mark.slow
def test_the_reason_for_an_abort_is_kept():
    source = f"""{HOLDING}
    with without_load_notice():
        write_in_c(b"this CPU lacks AVX")
        os.abort()
    """
    assert run_python(source, exit_code=-signal.SIGABRT).stderr == "this CPU lacks AVX"


@pytest.mark.linux
@pytest.mark.slow
def test_the_programs_own_handler_of_aborts_is_put_back():
    assert (
        "Fatal Python error: Aborted" in run_python(f"{LOAD}; import os; os.abort()", exit_code=-signal.SIGABRT).stderr
    )


@pytest.mark.linux
@pytest.mark.slow
def test_loading_needs_no_standard_error():
    run_python(f"import os; os.close(2); {LOAD}", TF_ENABLE_ONEDNN_OPTS="1")
