"""Whatever could crash or hang the process, each in a process of its own."""

import ctypes.util
import os
import subprocess
import sys
import textwrap

import pytest

from aiotf import errors
from aiotf.native import check_version
from tests.support import FOR_EVER, child_environment, run_python
from tests.support.signals import INTERRUPTED, OWN_CONSOLE, press_ctrl_c

wheel_only = pytest.mark.skipif("AIOTF_LIBRARY" in os.environ, reason="two TensorFlows cannot share a process")

# Starts the run that is named, and prints once it is under way.
MID_RUN = """
    import asyncio, atexit, sys, aiotf
    from tests.support import until_in_tensorflow
    atexit.register(print, "finalized")
    session = aiotf.Session(aiotf.Graph.from_graph_def(sys.argv[1]))
    async def start():
        await session.run("enqueue", {"n:0": 1})
        await session.run(sys.argv[2], {"n:0": 1})
        task = asyncio.ensure_future(session.run(sys.argv[2], {"n:0": int(sys.argv[3])}))
        await until_in_tensorflow()
        await asyncio.wait([task], timeout=0.1)  # further in, on a quiet machine
        assert not task.done()
        print("running", flush=True)
        return task
"""
# The chain of large products would take minutes, and cannot be stopped.
LONG_RUNS = [("loop:0", FOR_EVER), ("dequeue:0", 0), ("chain:0", 4000)]


@pytest.mark.everywhere
@pytest.mark.linux
def test_import_loads_nothing_native_and_use_never_imports_tensorflow(exports):
    source = """
        import asyncio, sys, aiotf, aiotf.testing
        assert "libtensorflow" not in open("/proc/self/maps").read()
        async def main():
            async with await aiotf.Model.load(sys.argv[1]) as model:
                print((await model.predict([1]))["y"])
        asyncio.run(main())
        assert "libtensorflow" in open("/proc/self/maps").read()
        assert not {"tensorflow", "keras", "trio", "ml_dtypes"} & sys.modules.keys()
    """
    finished = run_python(source, exports / "adds_1")
    assert (finished.stdout, finished.stderr) == ("[2.]\n", "")


@wheel_only
@pytest.mark.parametrize("order", ["tensorflow, ours", "ours, tensorflow, ours"])
@pytest.mark.slow
def test_tensorflow_may_be_imported_before_or_after(exports, order):
    source = """
        import asyncio, sys, aiotf
        config = None
        async def ours():
            async with await aiotf.Model.load(sys.argv[1], config=config) as model:
                assert (await model.predict([1]))["y"] == 2
        async def tensorflow():
            global config
            import tensorflow as tf
            assert tf.add(1, 2).numpy() == 3
            assert aiotf.DType(tf.qint8) is aiotf.DType.qint8
            config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
        for step in sys.argv[2].split(", "):
            asyncio.run(globals()[step]())
    """
    run_python(source, exports / "adds_1", order)


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("/no/such/library.so", "Cannot load"),
        (ctypes.util.find_library("m") or "ucrtbase", "not TensorFlow's"),
        (None, "not found"),
    ],
)
def test_a_missing_library_names_the_fix(library, cause):
    source = """
        import ctypes.util, sys, aiotf
        sys.modules["tensorflow"] = None  # as if it were not installed
        sys.prefix, ctypes.util.find_library = "/nowhere", lambda name: None
        try:
            aiotf.Graph()
        except aiotf.errors.LibraryError as error:
            print(error)
    """
    message = run_python(source, AIOTF_LIBRARY=library).stdout
    assert cause in message
    assert "pip install" in message


def test_an_old_library_is_refused():
    for version in "2.15.1", "2.9.0", "1.20.0":
        with pytest.raises(errors.LibraryError, match=f"{version}, which is too old.*pip install"):
            check_version("libtensorflow.so", version)
    for version in "2.16.0-rc0", "3.0.0":
        check_version("libtensorflow.so", version)


@pytest.mark.parametrize(("fetch", "n"), LONG_RUNS)
@pytest.mark.slow
@pytest.mark.everywhere
def test_exit_in_the_middle_of_a_run(exports, fetch, n):
    source = MID_RUN + "    asyncio.new_event_loop().run_until_complete(start())\n    sys.exit(7)"
    finished = run_python(source, exports / "graph.pb", fetch, n, exit_code=7, timeout=60)
    assert finished.stdout.split() == ["running", "finalized"]


@pytest.mark.parametrize(("fetch", "n"), LONG_RUNS)
@pytest.mark.slow
@pytest.mark.everywhere
def test_ctrl_c_in_the_middle_of_a_run(exports, fetch, n):
    ending = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    async def main():
        async with session:
            await (await start())
    asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(MID_RUN + ending), exports / "graph.pb", fetch, str(n)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=child_environment(), text=True, **pipes, **OWN_CONSOLE) as process:
        try:
            assert process.stdout.readline() == "running\n"
            press_ctrl_c(process)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == INTERRUPTED, stderr
    assert "KeyboardInterrupt" in stderr


@pytest.mark.everywhere
@pytest.mark.parametrize("has_glibc", [True, False])
def test_exit_does_not_wait_for_a_function_that_blocks(has_glibc):
    source = f"""
        import asyncio, sys, threading, aiotf, aiotf._platform
        if not {has_glibc}:
            aiotf._platform.glibc = lambda: None
        async def main():
            started = threading.Event()
            asyncio.ensure_future(aiotf.Executor().run(lambda: (started.set(), threading.Event().wait())))
            await asyncio.to_thread(started.wait)
        asyncio.run(main())
        sys.exit(7)
    """
    run_python(source, exit_code=7, timeout=60)


@pytest.mark.linux
@pytest.mark.slow
def test_a_destructor_that_is_registered_during_the_exit_is_skipped_too(exports):
    # oneDNN registers one when it first compiles a kernel. atexit runs this handler after aiotf's.
    late = """
    import atexit, ctypes
    libc = ctypes.CDLL(None)
    atexit.register(libc["__cxa_atexit"], libc.abort, None, None)
    """
    source = late + MID_RUN + "    asyncio.new_event_loop().run_until_complete(start())\n    sys.exit(7)"
    run_python(source, exports / "graph.pb", "chain:0", 4000, exit_code=7, timeout=60)


@pytest.mark.slow
def test_exit_in_the_middle_of_loading_the_library(exports):
    source = """
        import asyncio, sys, aiotf
        try:
            asyncio.run(aiotf.Model.load(sys.argv[1], timeout=0.05))
        except TimeoutError:
            sys.exit(7)
    """
    run_python(source, exports / "toolbox", exit_code=7)


@pytest.mark.slow
@pytest.mark.posix
def test_fork_works_before_first_use_and_is_refused_after(exports):
    source = """
        import asyncio, faulthandler, os, signal, sys, aiotf
        faulthandler.register(signal.SIGALRM, chain=True)
        async def predict():
            async with await aiotf.Model.load(sys.argv[1]) as model:
                return (await model.predict([1]))["y"].item()
        def in_child(function):
            pid = os.fork()
            if pid == 0:
                signal.alarm(60)  # A child that hangs says where, and ends.
                try:
                    print(function())
                except aiotf.errors.ForkError as error:
                    print("ForkError", "start-up" in str(error))
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        in_child(lambda: asyncio.run(predict()))
        graph, executor = aiotf.Graph(), aiotf.Executor()
        asyncio.run(executor.run(abs, 1))
        in_child(lambda: (asyncio.run(predict()), asyncio.run(executor.run(abs, -1))))
        model = asyncio.run(aiotf.Model.load(sys.argv[1]))
        in_child(lambda: asyncio.run(model.predict([1])))
        in_child(lambda: asyncio.run(model.reload()))
        in_child(lambda: asyncio.run(predict()))
        in_child(lambda: aiotf.Session(graph))
        in_child(aiotf.Graph)
        in_child(lambda: asyncio.run(model.aclose()))
        print(asyncio.run(model.predict([2]))["y"].item())
    """
    lines = run_python(source, exports / "adds_1").stdout.splitlines()
    assert lines == ["2.0", "(2.0, 1)", *["ForkError True"] * 5, "None", "3.0"]


@pytest.mark.linux
@pytest.mark.slow
def test_a_fork_waits_for_the_thread_that_the_first_graph_starts():
    source = """
        import os, pathlib
        def threads():
            return set(pathlib.Path("/proc/self/task").iterdir())
        def print_states():
            print(*((thread / "stat").read_text().rpartition(")")[2].split()[0] for thread in threads() - earlier))
        os.register_at_fork(before=print_states)  # Hooks run in reverse, so this one follows aiotf's.
        import aiotf
        from aiotf import native
        aiotf.Graph
        native.load()
        earlier = threads()
        # With one CPU and this policy, a new thread does not run until this one waits or has had its share.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        graph = aiotf.Graph()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
    """
    assert run_python(source).stdout.split() == ["S"]


# With oneDNN, TensorFlow's allocator waits 10 s for memory to be freed each time before it gives up.
@pytest.mark.parametrize("onednn", ["0", "1"])
@pytest.mark.linux
@pytest.mark.slow
def test_impossible_sizes_raise_and_the_session_goes_on(exports, onednn):
    source = """
        import asyncio, gc, resource, sys, aiotf, numpy as np
        from aiotf._core.reaper import wait_for_deferred
        async def main():
            async with aiotf.Session(aiotf.Graph.from_graph_def(sys.argv[1])) as session:
                async def attempt(fetch, feeds):
                    try:
                        await session.run(fetch, feeds)
                    except aiotf.Error as error:
                        print(type(error).__name__)
                    assert (await session.run("ones:0", {"sizes:0": [2]})).tolist() == [1, 1]
                await attempt("ones:0", {"sizes:0": [2**46]})
                await attempt("out_float32:0", {"in_float32:0": np.broadcast_to(np.float32(1), [2**46])})
                await attempt("out_float64:0", {"in_float64:0": np.broadcast_to(np.int8(1), [2**62])})
                await attempt("out_string:0", {"in_string:0": np.broadcast_to(np.array(b"a", object), [2**46])})
                for sizes in [-1], [2**40, 2**40], [1] * 255:
                    await attempt("ones:0", {"sizes:0": sizes})
                # Room for TensorFlow's result, but not for our copy of it.
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + 700 * 2**20, -1))
                await attempt("ones:0", {"sizes:0": [100 * 2**20]})
            gc.collect()
            wait_for_deferred()
            print(aiotf.live_handles())
        asyncio.run(main())
    """
    exhausted, invalid = "ResourceExhaustedError", "InvalidArgumentError"
    lines = run_python(source, exports / "graph.pb", TF_ENABLE_ONEDNN_OPTS=onednn).stdout.split()
    assert lines == [*[exhausted] * 4, *[invalid] * 3, exhausted, "{}"]


@pytest.mark.slow
def test_stops_and_closes_are_quiet_and_touch_no_freed_memory(exports):
    source = """
        import asyncio, sys, aiotf
        async def main():
            for cycle in range(12):
                session = aiotf.Session(aiotf.Graph.from_graph_def(sys.argv[1]))
                await session.run("loop:0", {"n:0": 1})
                fetches = ["loop:0", "dequeue:0", "out_string:0"] * 4
                feeds = {"n:0": 10**15, "in_string:0": [b"x" * 10000] * 10}
                runs = [session.run(fetch, feeds, timeout=0.01 + index / 100) for index, fetch in enumerate(fetches)]
                runs = asyncio.gather(*runs, return_exceptions=True)
                await asyncio.sleep(0)
                impatient_close = asyncio.wait_for(session.aclose(), 0.001 + cycle / 100)
                await asyncio.gather(impatient_close, runs, return_exceptions=True)
                await session.aclose()
        asyncio.run(main())
    """
    assert run_python(source, exports / "graph.pb").stderr == ""


@pytest.mark.linux
@pytest.mark.slow
def test_long_strings_are_freed(exports):
    source = """
        import asyncio, resource, sys, aiotf
        async def main():
            async with aiotf.Session(aiotf.Graph.from_graph_def(sys.argv[1])) as session:
                for repeats in 20, 300:
                    for _ in range(repeats):
                        await session.run("out_string:0", {"in_string:0": [b"x" * 100_000] * 10})
                        await session.run("set_kept_text", {"new_kept_text:0": [b"x" * 100_000] * 10})
                    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20)
        asyncio.run(main())
    """
    before, after = map(int, run_python(source, exports / "graph.pb").stdout.split())
    assert after - before < 50  # a leak would be 300 MB


@pytest.mark.slow
def test_the_users_log_level_is_respected(exports):
    source = "import asyncio, sys, aiotf; asyncio.run(aiotf.Model.load(sys.argv[1]))"
    assert "SavedModel" in run_python(source, exports / "adds_1", TF_CPP_MIN_LOG_LEVEL="0").stderr


@pytest.mark.slow
def test_an_update_in_a_graph_takes_its_variables_dtype():
    source = """
        import asyncio, aiotf, numpy as np, pytest
        graph = aiotf.Graph()
        weights = graph.variable(np.array([1.0, 2.0]))
        descend = graph.op("ResourceApplyGradientDescent", weights, 0.5, [2.0, 2.0])
        scatter = graph.op("ResourceScatterNdAdd", weights.handle, [[0]], [3.0])
        with pytest.raises(aiotf.errors.InvalidArgumentError, match="variable is float64"):
            graph.op("ResourceApplyGradientDescent", weights, graph.constant(0.5), [2.0, 2.0])
        async def main():
            async with aiotf.Session(graph) as session:
                for step in weights.initializer, descend, scatter:
                    await session.run(step)
                print((await session.run(weights)).tolist())
        asyncio.run(main())
    """
    assert run_python(source).stdout == "[3.0, 1.0]\n"
