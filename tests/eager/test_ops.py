"""Ops, functions, tensors and devices, which behave alike in both modes."""

import copy
import pickle
import threading

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import DType, EagerContext, errors
from tests.support import FREE_THREADED, op_table, run_tensorflow, until
from tests.support.eager import MATRIX, MISMATCH, SQUARED, TWO_CPUS, asyncio_only, both_modes, function_of, value_of

pytestmark = [pytest.mark.anyio, both_modes]


@pytest.fixture
async def ctx(async_mode):
    async with EagerContext(async_mode=async_mode) as context:
        yield context


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return op_table.read_answers(run_tensorflow("op_table", tmp_path_factory.mktemp("op_table")))


@pytest.mark.everywhere
async def test_a_handle_resolves_to_its_bytes_and_multiplies(ctx):
    a = await ctx.tensor(MATRIX)
    assert (await a.numpy()).tobytes() == np.array([1, 2, 3, 4], np.float32).tobytes()
    for _ in range(3):  # a repeated op takes a shorter way
        product = await ctx.execute("MatMul", a, a, transpose_a=False)
        assert (product.dtype, await product.shape()) == (DType.float32, (2, 2))
        assert (await product.numpy()).tolist() == SQUARED


async def test_shape_runs_on_a_second_device(async_mode):
    async with EagerContext(async_mode=async_mode, config=TWO_CPUS) as ctx:
        first, second = [device for device in await ctx.list_devices() if device.type == "CPU"]
        a = await ctx.tensor(MATRIX)
        moved = await a.to("CPU:1")
        assert (a.device, moved.device, moved.backing_device) == (first.name, second.name, second.name)
        for device in second, "CPU:1", "/CPU:1", "/device:CPU:1", "cpu:1", second.name, first:
            shape = await ctx.execute("Shape", moved, device=device)
            expected = first.name if device is first else second.name
            assert (shape.device, shape.backing_device) == (expected, first.name)  # shapes stay on the host
            await ctx.wait()
            assert (shape.device, (await shape.numpy()).tolist()) == (expected, [2, 2])
        assert await value_of(ctx.execute("MatMul", a, moved)) == SQUARED
        assert (await ctx.tensor(1, device="CPU:1")).device == second.name


async def test_an_op_follows_its_variable_to_its_device(async_mode):
    async with EagerContext(async_mode=async_mode, config=TWO_CPUS) as ctx:
        variables = [await ctx.variable(1.0, device=device) for device in ("CPU:0", "CPU:1")]
        assert variables[1].device.endswith("CPU:1")
        for variable in variables * 3:
            assert (await variable.read()).device == variable.device


async def test_a_missing_device_is_refused_even_with_soft_placement(async_mode):
    async with EagerContext(async_mode=async_mode, config=TWO_CPUS) as ctx:
        a = await ctx.execute("Neg", 1.0)
        for call in lambda: ctx.execute("Neg", a, device="CPU:2"), lambda: a.to("TPU:0"), lambda: a.to(1):
            with pytest.raises(errors.InvalidArgumentError, match=r"no device .* 'CPU:0', 'CPU:1'"):
                await call()


@asyncio_only
async def test_the_table_of_ops_matches_tensorflow(ctx, answers):
    def make_function(body):
        return function_of(f"apply_{body.op}", body.op, *["float32"] * body.arity)

    async def operand(value):
        if isinstance(value, list):
            return [await operand(item) for item in value]
        return await run(value) if isinstance(value, op_table.Call) else value

    async def run(call):
        return await ctx.execute(call.op, *await operand(list(call.inputs)), **call.attrs_with(make_function))

    for call, expected in zip(op_table.CALLS, answers, strict=True):
        for _ in range(2):
            result = await run(call)
            outputs = () if result is None else result if isinstance(result, tuple) else (result,)
            actual = [(tensor.dtype.name, await tensor.numpy()) for tensor in outputs]
            try:
                op_table.assert_same(actual, expected)
            except AssertionError as error:
                raise AssertionError(f"{call} gave {actual}, not {expected}") from error


async def test_outputs_are_counted_from_the_op_def(ctx):
    assert await ctx.execute("NoOp") is None
    pieces = await ctx.execute("Split", 0, np.arange(300), num_split=300)
    assert isinstance(pieces, tuple)
    assert await value_of(ctx.execute("AddN", list(pieces))) == [sum(range(300))]


async def test_a_python_value_takes_its_siblings_dtype(ctx):
    half = await ctx.execute("Mul", await ctx.tensor(3, "float64"), 0.5)
    assert (half.dtype, await half.numpy()) == (DType.float64, 1.5)
    with pytest.raises(errors.InvalidArgumentError, match=r"cannot hold 1\.5"):
        await ctx.execute("Mul", await ctx.tensor(3), 1.5)


@pytest.mark.parametrize("size", [3, 100_000])
async def test_tensors_share_no_memory_with_arrays(ctx, size):
    array = np.ones(size, np.float32)
    tensors = [await ctx.tensor(array)] + [await ctx.execute("Identity", array) for _ in range(3)]
    array[:] = 5
    for tensor in tensors:
        (await tensor.numpy())[:] = 7
        assert (await tensor.numpy() == 1).all()


async def test_strings_keep_every_byte(ctx):
    words = [b"", b"nul\0", b"x" * 1000]
    assert await value_of(ctx.execute("Add", await ctx.tensor(words), b"\0")) == [word + b"\0" for word in words]


@asyncio_only
@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "kind", "message"),
    [
        ("MatMull", (), {}, errors.NotFoundError, "Did you mean 'MatMul'"),
        (None, (), {}, errors.InvalidArgumentError, "must be a name"),
        ("MatMul", (MATRIX,), {}, errors.InvalidArgumentError, "takes 2 inputs"),
        ("MatMul", (MATRIX, MATRIX), {"transposeA": True}, errors.InvalidArgumentError, "Did you mean 'transpose_a'"),
        ("MatMul", (MATRIX, MATRIX), {"transpose_a": 1}, errors.InvalidArgumentError, "True or False"),
        ("Neg", (None,), {}, errors.InvalidArgumentError, "Input 'x' of Neg"),
        ("AddN", ([],), {}, errors.InvalidArgumentError, "at least 1"),
        ("Conv2D", (np.ones((1,) * 4, "f"),) * 2, {"strides": [1], "padding": "SAME"}, aiotf.Error, "Conv2D.*strides"),
        ("Assign", (1.0, 2.0), {}, errors.UnimplementedError, "AssignVariableOp"),
        ("Switch", (1, True), {}, errors.UnimplementedError, "Use If"),
    ],
)
async def test_a_bad_call_is_refused_at_once(ctx, op, inputs, attrs, kind, message):
    earlier = await ctx.execute("MatMul", MATRIX, MATRIX)
    with pytest.raises(kind, match=message):
        await ctx.execute(op, *inputs, **attrs)
    await ctx.wait()
    assert (await earlier.numpy()).tolist() == SQUARED


async def test_an_attribute_that_contradicts_an_input_is_refused(ctx):
    with pytest.raises(errors.InvalidArgumentError, match="makes it float32"):
        await ctx.execute("Neg", await ctx.tensor(1.0), T="int32")


async def test_a_failed_op_is_named_and_the_context_goes_on(ctx):
    a, row = await ctx.tensor(MATRIX), await ctx.tensor([[1.0, 2.0, 3.0]])
    for _ in range(3):
        with pytest.raises(errors.InvalidArgumentError, match=f"MatMul.*{MISMATCH}"):
            await value_of(ctx.execute("MatMul", a, row))
        assert await value_of(ctx.execute("MatMul", a, a)) == SQUARED


@pytest.mark.slow  # With oneDNN, TensorFlow's allocator waits 10 s for memory to be freed before it gives up.
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_op_that_runs_out_of_memory_fails_and_the_context_goes_on(ctx):
    with pytest.raises(errors.ResourceExhaustedError):
        await value_of(ctx.execute("Fill", [2**25, 2**25], 1.0))
    assert await value_of(ctx.execute("MatMul", MATRIX, MATRIX)) == SQUARED


async def test_resources_without_a_name_are_separate(ctx):
    first, second = [await ctx.execute("MutableHashTableV2", key_dtype="int64", value_dtype="int64") for _ in range(2)]
    named = [await ctx.execute("FIFOQueueV2", component_types=["int32"], shared_name="same") for _ in range(2)]
    await ctx.execute("LookupTableInsertV2", first, np.int64([1]), np.int64([2]))
    await ctx.execute("QueueEnqueueV2", named[0], [5])
    assert [await value_of(ctx.execute("LookupTableSizeV2", table)) for table in (first, second)] == [1, 0]
    assert await value_of(ctx.execute("QueueSizeV2", named[1])) == 1
    with pytest.raises(errors.UnimplementedError, match="opaque"):
        await first.numpy()


async def test_a_function_runs_as_one_op(ctx):
    graph = aiotf.Graph()
    x, y = graph.placeholder("float32"), graph.placeholder("float32")
    function = graph.to_function("both", [x, y], [x @ x, x + y])
    for _ in range(2):
        square, total = await ctx.call(function, await ctx.tensor(MATRIX), 1)
        assert ((await square.numpy()).tolist(), (await total.numpy()).tolist()) == (SQUARED, [[2, 3], [4, 5]])
    with pytest.raises(errors.InvalidArgumentError, match="takes 2 inputs"):
        await ctx.call(function, 1.0)
    with pytest.raises(errors.InvalidArgumentError, match="must be float32, not int32"):
        await ctx.call(function, await ctx.tensor(1), 1.0)
    with pytest.raises(errors.InvalidArgumentError, match=r"call\(\)"):
        await ctx.execute(function, 1.0, 2.0)
    with pytest.raises(errors.InvalidArgumentError, match="to_function"):
        await ctx.call("both", 1.0, 2.0)


async def test_functions_of_one_name_stay_apart(ctx):
    def calling(inner):
        graph = aiotf.Graph()
        x = graph.placeholder("float32")
        return graph.to_function("outer", [x], [graph.op("PartitionedCall", [x], Tout=["float32"], f=inner)])

    negate, square = function_of("f", "Neg", "float32"), function_of("f", "Square", "float32")
    assert [await value_of(ctx.call(f, 3.0)) for f in (negate, square, negate)] == [-3, 9, -3]
    assert [await value_of(ctx.call(calling(f), 3.0)) for f in (negate, square)] == [-3, 9]
    branches = {"else_branch": square, "then_branch": negate}
    assert [await value_of(ctx.execute("If", flag, [3.0], Tout=[1], **branches)) for flag in (True, False)] == [-3, 9]


async def test_a_tensor_of_another_context_is_refused(ctx):
    await ctx.execute("Neg", await ctx.tensor(1.0))
    async with EagerContext() as other:
        foreign = await other.tensor(1.0)
        with pytest.raises(errors.InvalidArgumentError, match="another eager context"):
            await ctx.execute("Neg", foreign)
    with pytest.raises(errors.ClosedError):
        await ctx.execute("Neg", foreign)


async def test_a_tensor_is_not_mistaken_for_its_value(ctx):
    tensor = await ctx.tensor(False)
    for mistake in bool, np.asarray, pickle.dumps:
        with pytest.raises(TypeError, match=r"await tensor\.numpy"):
            mistake(tensor)
    with pytest.raises(errors.InvalidArgumentError, match="Pack"):
        await ctx.tensor([tensor, tensor])
    with pytest.raises(errors.InvalidArgumentError, match="Cast"):
        await ctx.tensor(tensor, "int32")
    assert copy.copy(tensor) is copy.deepcopy(tensor) is tensor
    assert repr(tensor) == "<aiotf.eager.Tensor bool on CPU:0>"


@pytest.mark.parametrize("size", [1, 1_000_000])
async def test_a_dropped_tensor_is_freed(ctx, size):
    kept = await ctx.tensor(np.ones(size, np.float32))
    for _ in range(5):
        await ctx.execute("Neg", kept)
        await ctx.execute("OptionalFromValue", [kept])
    await until(lambda: aiotf.live_handles()["eager tensor"] == 1)


@pytest.mark.skipif(FREE_THREADED, reason="there the witness is finalized by the thread that made it")
@pytest.mark.parametrize("kept", ["whole", "slice", "reshaped slice"])
async def test_a_large_tensor_is_freed_off_the_loop(ctx, kept):
    """The registry of live objects shows who frees: its entry goes just before the object does."""
    freed_on = []

    class Witness(aiotf.native.LiveObject):
        def __del__(self):
            freed_on.append(threading.current_thread())

    tensor = await ctx.tensor(np.ones((10_000, 64)))
    if kept != "whole":  # a slice keeps the whole buffer
        tensor = await ctx.execute("StridedSlice", tensor, [0], [1], [1])
    if kept == "reshaped slice":
        tensor = await ctx.execute("Reshape", tensor, [-1])
    await ctx.wait()
    aiotf.native.live[tensor._pointer] = Witness("eager tensor", "")
    del tensor
    await until(lambda: freed_on)
    assert freed_on != [threading.current_thread()]


async def test_one_context_serves_several_loops_at_once(ctx):
    total = await ctx.variable(0)

    async def add():
        for _ in range(100):
            await total.assign_add(await ctx.execute("Neg", -1))

    async with anyio.create_task_group() as group:
        for backend in "asyncio", "trio":
            group.start_soon(anyio.to_thread.run_sync, lambda backend=backend: anyio.run(add, backend=backend))
        await add()
    assert await value_of(total.read()) == 300
