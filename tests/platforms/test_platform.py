"""What `_platform` knows. Each file in `wheels/` lists the main libraries of one real wheel of TensorFlow."""

import asyncio
import io
import time
from pathlib import Path

import pytest

import aiotf
from aiotf._core import wakeup
from aiotf._platform.files import lock_file, write_unbuffered
from aiotf._platform.library import library_in
from aiotf.errors import DeadlineExceededError
from tests.support import run_python

pytestmark = pytest.mark.everywhere


@pytest.mark.parametrize(
    ("wheel", "platform", "library"),
    [
        ("tensorflow-2.16.1-macosx_10_15_x86_64", "darwin", "libtensorflow_cc.2.dylib"),
        ("tensorflow-2.16.1-macosx_12_0_arm64", "darwin", "libtensorflow_cc.2.dylib"),
        ("tensorflow-2.22.1-macosx_12_0_arm64", "darwin", "libtensorflow_cc.2.dylib"),
        ("tensorflow_intel-2.16.1-win_amd64", "win32", "python/_pywrap_tensorflow_internal.pyd"),
        ("tensorflow-2.19.1-win_amd64", "win32", "python/_pywrap_tensorflow_internal.pyd"),
        ("tensorflow-2.22.1-win_amd64", "win32", "python/_pywrap_tensorflow_common.dll"),
    ],
)
def test_the_library_is_found_among_a_wheels_files(wheel, platform, library, tmp_path):
    for name in (Path(__file__).parent / "wheels" / f"{wheel}.txt").read_text().split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert library_in(tmp_path / "tensorflow", platform) == tmp_path / "tensorflow" / library


def test_a_locked_file_can_be_read_but_not_locked_until_it_is_closed(tmp_path):
    path = tmp_path / "held"
    with path.open("w+b", buffering=0) as holder, path.open("r+b") as other:
        holder.write(b"ab")
        lock_file(holder)
        holder.write(b"c")
        with pytest.raises(BlockingIOError):
            lock_file(other)
        assert other.read() == b"abc"
        holder.close()
        lock_file(other)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_switch_of_onednn_is_read_from_the_library(setting):
    source = "import aiotf.native; print(aiotf._platform.library.onednn_is_enabled(aiotf.native.load()))"
    assert run_python(source, TF_ENABLE_ONEDNN_OPTS=setting).stdout.split() == [str(setting == "1")]


def test_a_loop_with_a_coarse_clock_ends_no_call_early(monkeypatch):
    """The loop takes its clock for one that moves once a minute, so it fires every timer whenever it wakes."""
    monkeypatch.setattr(wakeup, "HAS_FINE_TIMERS", False)

    async def main():
        asyncio.get_running_loop()._clock_resolution = 60
        async with aiotf.Executor(workers=1) as executor:
            call = asyncio.create_task(executor.run(time.sleep, 0.05, timeout=30))
            while not call.done():
                await asyncio.sleep(0)
            await call
            with pytest.raises(DeadlineExceededError):
                await executor.run(time.sleep, 0.2, timeout=0.01)

    asyncio.run(main())


def test_a_stream_that_takes_a_little_at_a_time_gets_it_all():
    """As Windows's console does. Its buffer's lock is not taken, or an exit during the write would abort."""

    class Console(io.RawIOBase):
        taken = b""

        def writable(self):
            return True

        def write(self, data):
            self.taken += bytes(data[:3])
            return len(data[:3])

    for file in (console := Console()), io.BufferedWriter(console):
        write_unbuffered(file, b"abcdefg")
    assert console.taken == b"abcdefg" * 2
