"""What could crash, hang or bloat the process, each in a process of its own."""

import pytest

from tests.support import ROOT, run_python
from tests.support.eager import both_modes

PRELUDE = """
        import asyncio, contextlib, gc, os, random, sys, threading, time
        import numpy as np
        import aiotf
        from aiotf import EagerContext, errors
        from tests.support.eager import Channel, counting_function, function_of, value_of
        ASYNC_MODE = sys.argv[1] == "True"
"""


def run(source, async_mode, *args, **options):
    return run_python(PRELUDE + source, async_mode, *args, **options)


@both_modes
def test_calls_that_crash_the_c_api_do_not(async_mode):
    source = """
        async def main():
            negate = function_of("negate", "Neg", "float32")
            graph = aiotf.Graph()
            constant = graph.to_function("constant", [], [graph.constant(4)])
            async with EagerContext(async_mode=ASYNC_MODE) as ctx:
                assert await value_of(ctx.execute("PartitionedCall", [], Tout=["int32"], f=constant)) == 4
                assert await (await ctx.tensor(1)).shape() == ()
                for op, inputs, attrs in [
                    ("Neg", [None], {}),
                    ("AddN", [[]], {}),
                    ("AddN", [[None]], {}),
                    ("Reshape", [[1.0], [1] * 255], {}),
                    ("Fill", [[-1], 0], {}),
                    ("VarHandleOp", [], {"dtype": "float32", "shape": [1] * 255}),
                    ("PartitionedCall", [[1.0]], {"f": negate, "Tout": []}),
                    ("PartitionedCall", [[1.0]], {"f": negate, "Tout": ["int32"]}),
                    ("SymbolicGradient", [[1.0, 1.0]], {"f": negate, "Tout": ["int32"]}),
                    ("While", [[1.0, 1]], {"cond": negate, "body": negate}),
                    ("ReadVariableOp", [await ctx.variable(1)], {"dtype": "float32"}),
                ]:
                    try:
                        await ctx.execute(op, *inputs, **attrs)
                        await ctx.wait()
                    except aiotf.Error:
                        continue
                    raise AssertionError(f"{op} was accepted")
        asyncio.run(main())
    """
    run(source, async_mode)


@both_modes
@pytest.mark.slow
def test_closing_races_with_ops_reads_and_frees_on_other_threads(async_mode):
    source = """
        async def work(ctx, started):
            with contextlib.suppress(errors.ClosedError):
                started.release()
                while True:
                    async with ctx.stream() as stream:
                        variable = await stream.variable(np.ones(random.choice([1, 30_000])))
                        for runner in ctx, stream, stream, ctx:
                            doubled = await runner.execute("AddV2", variable, variable)
                            await variable.assign(doubled)
                        assert (await doubled.numpy() == 16).all()

        async def close(ctx, patience):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(ctx.aclose(), patience)
            await ctx.aclose()

        random.seed(0)
        for round in range(40):
            ctx, started = EagerContext(async_mode=ASYNC_MODE), threading.Semaphore(0)
            asyncio.run(ctx.list_devices())
            threads = [threading.Thread(target=asyncio.run, args=(work(ctx, started),)) for _ in range(3)]
            for thread in threads:
                thread.start()
                started.acquire()
            time.sleep(random.random() / 50)
            asyncio.run(close(ctx, random.choice([1e-6, 60])))
            for thread in threads:
                thread.join()
            assert not [kind for kind in aiotf.live_handles() if kind != "graph"], aiotf.live_handles()
    """
    assert run(source, async_mode).stderr.count("Traceback") == 0


@both_modes
@pytest.mark.slow
def test_a_context_collected_in_a_cycle_frees_its_parts_in_order(async_mode):
    source = """
        async def main():
            ctx = EagerContext(async_mode=ASYNC_MODE)
            cycle = [ctx, stream := ctx.stream(), await ctx.variable(1.0), await stream.execute("Neg", 1.0)]
            cycle.append(cycle)
            await stream.wait()

        for _ in range(10):
            asyncio.run(main())
            while aiotf.live_handles():
                gc.collect()
    """
    run(source, async_mode, timeout=60)


@both_modes
@pytest.mark.parametrize("work", ["loop", "blocked", "unstoppable"])
@pytest.mark.slow
def test_exiting_in_the_middle_of_an_op(async_mode, work):
    source = """
        async def main():
            global ctx
            ctx = EagerContext(async_mode=ASYNC_MODE)
            channel = await Channel.open(ctx)
            await value_of(ctx.execute("MatMul", *[np.ones((500, 500), np.float32)] * 2))  # compiles its kernel
            if sys.argv[2] == "blocked":
                task = asyncio.ensure_future(channel.take(ctx))
                while "cancellation manager" not in aiotf.live_handles():
                    await asyncio.sleep(0.001)
            else:
                function = counting_function() if sys.argv[2] == "loop" else long_product()
                task = asyncio.ensure_future(ctx.call(function, channel.handle, -1))
                await channel.get()
            sys.exit(3)

        def long_product():
            graph = aiotf.Graph()
            channel, seed = graph.placeholder("resource"), graph.placeholder("float32")
            matrix = graph.op("Fill", [8000, 8000], seed)
            announce = graph.op("QueueEnqueueV2", channel, [0.0], control_inputs=[matrix.op])
            product = graph.op("MatMul", matrix, matrix, control_inputs=[announce])
            return graph.to_function("product", [channel, seed], [product])

        asyncio.new_event_loop().run_until_complete(main())
    """
    run(source, async_mode, work, exit_code=3, timeout=60)


@both_modes
@pytest.mark.slow
@pytest.mark.posix
def test_a_forked_child_gets_fork_error(async_mode):
    source = """
        ctx = EagerContext(async_mode=ASYNC_MODE)
        tensor, variable = asyncio.run(ctx.execute("Neg", 1.0)), asyncio.run(ctx.variable(1.0))
        if os.fork() == 0:
            for use in (
                lambda: ctx.execute("Neg", 1.0), tensor.numpy, variable.read, ctx.wait, ctx.stream, EagerContext
            ):
                try:
                    asyncio.run(use())
                except errors.ForkError:
                    continue
                os._exit(1)
            del tensor, variable
            asyncio.run(ctx.aclose())
            sys.exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 0
        assert asyncio.run(tensor.numpy()) == -1
        asyncio.run(ctx.aclose())
    """
    run(source, async_mode, timeout=60)


@pytest.mark.linux
@both_modes
@pytest.mark.slow
def test_dropped_variables_and_strings_give_their_memory_back(async_mode):
    source = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        async def main():
            array, text = np.ones(10_000_000, np.float32), b"x" * 40_000_000
            async with EagerContext(async_mode=ASYNC_MODE) as ctx:
                await (await ctx.variable(1.0)).assign(2.0)
                before = resident()
                for _ in range(6):
                    await (await ctx.variable(array)).read()
                    await ctx.execute("Identity", text)
                deadline = time.monotonic() + 20
                while resident() - before > 100e6:
                    assert time.monotonic() < deadline, resident() - before
                    await asyncio.sleep(0.01)
        asyncio.run(main())
    """
    run(source, async_mode)


@pytest.mark.slow
def test_the_example_pipeline_agrees_with_numpy():
    source = f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'eager_pipeline.py')!r}, run_name='__main__')"
    lines = run_python(source).stdout.splitlines()
    assert sum("matches NumPy" in line for line in lines) == 2
    assert sum("MatMul failed" in line for line in lines) == 1
