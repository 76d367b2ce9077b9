"""Seeded random networks must answer every input as they do unoptimized, or fail as they do.

`python -m tests.optimize.test_generated_networks FIRST LAST` tries other seeds.
"""

import asyncio
import sys

import numpy as np
import pytest

import aiotf
from aiotf._optimize import measuring, rules, trials
from aiotf._optimize.onednn import onednn_is_on
from tests.support.optimizing import is_optimized
from tests.support.passes import Builder, assert_same


class Network(Builder):
    """Each method whose name starts with `image_` or `row_` is a layer, on four axes or on two."""

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def w(self, *shape, low=-1.0):
        value = self.random.uniform(low, 1, shape) / np.sqrt(np.prod(shape[:-1]))
        return self.ReadVariableOp(self.variable(value, f"w{len(self.initializers)}"), dtype="float32")

    def activated(self, x):
        x = self.pick(self.norm, lambda x: self.BiasAdd(x, self.w(x.shape[-1])), lambda x: x)(x)
        swishes = (lambda x: x * self.Sigmoid(x)), (lambda x: x * (self.Relu6(x + 3.0) * (1 / 6)))
        return self.pick(self.Relu, self.Relu, self.Relu6, self.Elu, self.LeakyRelu, self.Tanh, *swishes, self.Neg)(x)

    def window(self):
        spacing = self.pick({}, {}, {"strides": 2}, {"strides": [1, 3]}, {"dilations": [1, 2, 2, 1]})
        return {"size": self.pick(1, 2, 3), "padding": self.pick("SAME", "VALID"), **spacing}

    def image_convolution(self, x):
        return self.activated(self.conv(x, out=self.pick(1, 4, 16), **self.window()))

    def image_depthwise(self, x):
        return self.activated(self.depthwise(x, self.pick(1, 2), size=3, padding=self.pick("SAME", "VALID")))

    def image_padded(self, x):
        layer, padded = self.pick(self.conv, self.depthwise), self.pad(x, self.pick(0, 1, 2), 1)
        return self.activated(layer(padded, strides=self.pick(1, 2), padding="VALID"))

    def image_residual(self, x):
        inner = self.conv(x, self.pick(1, 2), padding=self.pick("SAME", "SAME", "VALID"))
        inner = self.conv(self.activated(inner), 1, x.shape[-1])
        return self.conv(self.Relu(x + self.norm(inner)), 1, strides=self.pick(1, 2))

    def image_grouped(self, x):
        inputs = self.pick(1, 2)
        return self.activated(self.Identity(self.conv(self.conv(x, 1), weights=self.w(3, 3, inputs, 8)) * 2.0))

    def image_transposed(self, x):
        sizes, window = self.Shape(x) * [1, 2, 2, 0] + [0, 0, 0, 4], self.pick(2, 3, 4)
        weights = self.w(window, window, 4, x.shape[-1])
        spread = self.Conv2DBackpropInput(sizes, weights, x, strides=[1, 2, 2, 1], padding="SAME")
        return self.activated(self.EnsureShape(spread, shape=(None, None, None, 4)))

    def image_normalized_first(self, x):
        channels = x.shape[-1]
        return self.image_pool(self.conv(self.Relu(x * self.w(channels, low=0.1) + self.w(channels)), 1))

    def image_pool(self, x):
        pool = self.pick(self.MaxPool, self.AvgPool)
        return pool(x, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding=self.pick("SAME", "VALID"))

    def image_excitation(self, x):
        squeezed = self.Relu(self.conv(self.Mean(x, [1, 2], keep_dims=True), 1))
        return x * self.Sigmoid(self.conv(squeezed, 1, x.shape[-1]))

    def image_dense(self, x):
        return self.activated(self.Einsum([x, self.w(x.shape[-1], 4)], equation="abcd,de->abce"))

    def image_cropped_by_values(self, x):
        """The height depends on the input's values, and may be claimed to be 8."""
        cropped = self.row_kept_by_values(x, 1)
        claimed = self.Identity(cropped, _output_shapes=[(None, 8, None, x.shape[-1])])
        return self.pick(cropped, claimed, self.hidden(cropped))

    def hidden(self, x):
        """The result of a branch, whose shape the graph only states."""
        return self.graph.cond(self.positives > 0, lambda: x, lambda: -x)

    def row_kept_by_values(self, x, axis=0):
        count = self.Minimum(self.GatherV2(self.Shape(x), axis, 0), self.positives)
        return self.GatherV2(x, self.Range(0, count, 1), axis)

    def row_divided_by_a_count(self, x):
        count = self.Cast(self.positives, DstT="float32")
        return x * count / count

    image_kept_by_values, image_divided_by_a_count = row_kept_by_values, row_divided_by_a_count

    def row_dense(self, x):
        return self.activated(self.dense(x, self.pick(3, 8, 32)))

    def row_layer_norm(self, x):
        mean = self.Mean(x, -1, keep_dims=True)
        variance = self.Mean(self.SquaredDifference(x, mean), -1, keep_dims=True)
        scale = self.Rsqrt(variance + 1e-3) * self.w(x.shape[-1])
        return x * scale + (self.w(x.shape[-1]) - mean * scale)

    def build(self, x):
        self.positives = self.Size(self.Where(x > 0.0))
        for kind, count in ("image_", 4), ("row_", 2):
            layers = [name for name in dir(Network) if name.startswith(kind)] + [f"{kind}dense"]
            for _ in range(count):
                x = getattr(self, self.pick(*layers))(x)
            if kind == "image_":
                image, x = x, self.pick(self.Mean, self.Sum)(x, [1, 2])
        y = self.dense(self.Relu(self.dense(x, 8)), 2)
        return {"image": image, "y": self.SelectV2(self.IsNan(y), -1.0, y) if self.pick(0, 1) else y}


def inputs_for(random, size):
    usual = random.normal(size=(2, size, size, 3))
    spotted = [np.where(np.arange(usual.size).reshape(usual.shape) == 40, x, usual) for x in (np.nan, np.inf, -3e38)]
    yield from [usual, usual[:1], usual * 0, -np.abs(usual), usual * 1e-30, usual * 1e20, usual * 5e37, *spotted]
    yield np.where(np.arange(usual.size).reshape(usual.shape) == 0, 1, -np.abs(usual))
    yield random.normal(size=(1, size, size, 6))
    for shape in (0, size, size), (1, 0, size), (1, 1, 1), (1, 2, 3), (3, 7, 5), (1, size + 1, size):
        yield random.normal(size=(*shape, 3))


async def answer(model, x):
    try:
        return list((await model.predict(x)).values())
    except aiotf.Error as error:
        return type(error)


async def compare(seed):
    """Returns whether the network was optimized."""
    g = Network(seed=seed)
    x = g.graph.placeholder("float32", g.pick((None, None, None, 3), (None, 40, 40, 3)))
    try:
        outputs = g.build(x)
    except aiotf.errors.InvalidArgumentError:  # its layers do not fit together
        return False
    inputs = [np.float32(x) for x in inputs_for(g.random, 40)]
    settings = {"inputs": {"x": x}, "outputs": outputs, "init": g.initializers, "check_shapes": False}
    async with await aiotf.Model.from_graph(g.graph, **settings) as plain:
        if isinstance(await answer(plain, inputs[0]), type):
            return False
        async with await aiotf.Model.from_graph(g.graph, **settings, optimize=True, warmup=inputs[0]) as model:
            for number, x in enumerate(inputs):
                try:
                    assert_same(await answer(model, x), await answer(plain, x), 2e-4)
                except AssertionError as error:
                    raise AssertionError(f"Seed {seed}, input {number}: {error}") from None
            return is_optimized(model)


@pytest.mark.anyio
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 32), marks=pytest.mark.slow)])
async def test_every_input_gets_the_plain_answer(seeds):
    if onednn_is_on():
        pytest.skip("the plain model then returns unwritten memory for some of these inputs")
    assert sum([await compare(seed) for seed in seeds]) > 0.6 * len(seeds)


if __name__ == "__main__":
    measuring.SHARE_OF_LOAD, trials._LEAST_WORK_UNTRIED, rules.checks_drafts = 0, 0, True
    optimized = 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            optimized += asyncio.run(compare(seed))
        except AssertionError as failure:
            print(str(failure)[:600], flush=True)
    print(f"{optimized} networks were optimized.")
