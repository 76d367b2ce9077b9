"""CPU quotas, and memory after a close."""

import platform

import pytest

from aiotf._platform import cpus
from tests.support import run_python

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app\n", {"pod/app/cpu.max": "250000 100000", "pod/cpu.max": "max 100000"}, 3),
        ("0::/pod/app\n", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/pod/app\n", {"pod/other/cpu.max": "100000 100000"}, 64),
        ("0::/as/the/host/names/it\n", {"cpu.max": "400000 100000"}, 4),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a:b\n",
            {"cpu/a:b/cpu.cfs_quota_us": "500", "cpu/a:b/cpu.cfs_period_us": "100"},
            5,
        ),
        ("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(cpus, "visible_cpus", lambda: 64)
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.usable_cpus(tmp_path, tmp_path / "membership") == expected


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    ("opening", "environment", "pools"),
    [
        ("aiotf.Session(aiotf.Graph())", {}, 2),
        ("aiotf.EagerContext()", {}, 2),
        ("aiotf.Session(aiotf.Graph(), config=aiotf.Config(intra_op_threads=3))", {}, 1),
        ("aiotf.Session(aiotf.Graph())", {"TF_NUM_INTRAOP_THREADS": "3"}, 1),
    ],
)
def test_tensorflows_pools_follow_the_quota(opening, environment, pools):
    source = f"""
        import asyncio, os, aiotf
        aiotf._values.config._QUOTA = 150  # more than all other threads together, so that its pools can be counted
        async def main():
            before = len(os.listdir("/proc/self/task"))
            async with {opening} as opened:
                await opened.list_devices()
                print((len(os.listdir("/proc/self/task")) - before) // 150)
        asyncio.run(main())
    """
    assert int(run_python(source, **environment).stdout) == pools


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be asked to give memory back")
@pytest.mark.slow
def test_a_closed_model_gives_its_memory_back():
    source = """
        import asyncio, aiotf
        from aiotf._core.reaper import wait_for_deferred
        def megabytes():
            wait_for_deferred()
            return next(int(line.split()[1]) // 1024 for line in open("/proc/self/status") if "RssAnon" in line)
        async def load(size):
            graph = aiotf.Graph()
            weights = [graph.variable(graph.op("RandomUniform", [size], dtype="float32")) for _ in range(100)]
            return await aiotf.Model.from_graph(graph, inputs={}, outputs={"y": weights[0]}, init=graph.initializer())
        async def main():
            await (await load(1)).aclose()
            start = megabytes()
            async with await load(250_000) as model:
                for _ in range(2):
                    await model.reload()
                print(megabytes() - start)
            print(megabytes() - start)
        asyncio.run(main())
    """
    # glibc is to serve the weights from one heap, and never to shrink that unasked.
    allocator = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "8000000", "MALLOC_TRIM_THRESHOLD_": "999000000"}
    finished = run_python(source, TF_ENABLE_ONEDNN_OPTS="0", **allocator)
    serving, closed = map(int, finished.stdout.split())
    assert 90 < serving < 160
    assert closed < 50
