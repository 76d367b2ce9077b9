"""Small models for the optimizer, as TensorFlow and Keras spell them, with their own answers for several inputs."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
FOLDER = Path(sys.argv[1])
IMAGE, SEQUENCE, ROW = (None, 8, 8, 4), (None, None, 6), (None, 6)
random = np.random.default_rng(0)
answers = {}


def inputs_for(shape):
    """Of three sizes, each other than what a load makes up."""
    sizes = [[size or unknown for size in shape] for unknown in (1, 3, 7)]
    return [random.normal(size=size).astype(np.float32) for size in sizes]


def case(shape):
    """Export `function(x, w)`, in which each call of `w(*shape)` is a variable of its own."""

    def export(function):
        module = tf.Module()
        module.made = []
        count = 0

        def w(*shape, low=-1.0):
            nonlocal count
            count += 1
            if count > len(module.made):
                with tf.init_scope():
                    module.made.append(tf.Variable(random.uniform(low, 1, shape).astype(np.float32)))
            return module.made[count - 1]

        @tf.function(autograph=False)
        def serve(x):
            nonlocal count
            count = 0
            result = function(x, w)
            return result if isinstance(result, dict) else {"y": result}

        signature = serve.get_concrete_function(tf.TensorSpec(shape, name="x"))
        tf.saved_model.save(module, str(FOLDER / function.__name__), signatures=signature)
        answers[function.__name__] = [
            (x, {name: y.numpy() for name, y in signature(x=x).items()}) for x in inputs_for(shape)
        ]

    return export


def conv(x, w, size=3, out=4, strides=1, padding="SAME", **options):
    return tf.nn.conv2d(x, w(size, size, x.shape[-1], out), strides, padding, **options)


def norm(x, w):
    size = x.shape[-1]
    return tf.nn.batch_normalization(x, w(size), w(size, low=0.2), w(size), w(size), 1e-3)


def fused_norm(x, w, training=False):
    statistics = () if training else (w(4), w(4, low=0.2))
    return v1.nn.fused_batch_norm(x, w(4), w(4), *statistics, is_training=training)


def block(x, w, size=3):
    return tf.nn.relu(x + norm(conv(tf.nn.relu(norm(conv(x, w, size), w)), w, 1), w))


@case(SEQUENCE)
def one_dimension(x, w):
    return tf.nn.relu(norm(tf.nn.conv1d(x, w(3, 6, 5), 1, "SAME"), w))


@case(IMAGE)
def nested_calls(x, w):
    weights, scale = w(3, 3, 4, 4), w(4)
    convolve = tf.function(lambda x: tf.nn.conv2d(x, weights, 1, "SAME"))
    halves = tf.function(lambda x: tf.split(convolve(x) * scale, 2, axis=3))
    return halves(x)[1]


@case(IMAGE)
def swish(x, w):
    return tf.nn.silu(conv(x, w) + w(4))


@case(IMAGE)
def hard_swish(x, w):
    x = keras.ops.hard_silu(conv(x, w) + w(4))
    x = tf.nn.depthwise_conv2d(x, w(3, 3, 4, 1), [1, 1, 1, 1], "SAME")
    return x * (tf.nn.relu6(x + 3) * (1 / 6))


@case(IMAGE)
def residual(x, w):
    return block(block(x, w), w)


@case(SEQUENCE)
def projections(x, w):
    heads = (tf.einsum("abc,cde->abde", x, w(6, 2, 3)) + w(2, 3)) * 0.5
    merged = tf.nn.bias_add(tf.einsum("abcd,cde->abe", heads, w(2, 3, 6)), w(6))
    return tf.matmul(tf.einsum("...a,ab->...b", merged, w(6, 5)), w(4, 5), adjoint_b=True) * w(4)


@case(SEQUENCE)
def gelus(x, w):
    x = tf.nn.gelu(tf.tensordot(x, w(6, 6), 1) + w(6), approximate=True)
    return tf.nn.gelu(x @ w(6, 6) + w(6))


@case(SEQUENCE)
def layer_norms(x, w):
    mean, variance = tf.nn.moments(x, [2], keepdims=True)
    x = tf.nn.batch_normalization(x, mean, variance, w(6), w(6), 1e-3)
    mean, variance = keras.ops.moments(x, [-1], keepdims=True)
    return (x - mean) * (tf.math.rsqrt(variance + 1e-12) * w(1, 1, 6)) + w(1, 1, 6)


@case(ROW)
def loop_and_branch(x, w):
    weights, scale = w(6, 6), w(6)
    x = tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, tf.tanh(x @ weights)), (0, norm(x @ w(6, 6), w)))[1]
    return tf.cond(tf.shape(x)[0] > 2, lambda: x * scale, lambda: -x)


@case(ROW)
def tf1_loop_called_twice(x, w):
    """As when a TF2 model is built on a TF1 one."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        start = (0, v1.placeholder(tf.float32, ROW, name="x"))
        y = v1.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), start)[1]
    v1.enable_control_flow_v2()
    loop = v1.wrap_function(
        lambda x: tf.import_graph_def(graph.as_graph_def(), {"x:0": x}, [y.name])[0], [tf.TensorSpec(ROW)]
    )
    return loop(loop((x @ w(6, 6)) * w(6)))


@case(ROW)
def assertion(x, w):
    @tf.function
    def require_small(x):
        tf.debugging.assert_less(x, 100.0, message="too large")

    require_small(x)
    return (x @ w(6, 5)) * w(5)


def write_tf1():
    """Reference variables, and a loop and a branch of Switch and Merge."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default(), v1.Session() as session:

        def w(*shape, low=-1.0):
            return v1.Variable(random.uniform(low, 1, shape).astype(np.float32), use_resource=False)

        x, inner = v1.placeholder(tf.float32, IMAGE), w(1, 1, 4, 4)
        y = tf.nn.relu(fused_norm(conv(x, w), w)[0])
        y = v1.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, tf.nn.conv2d(y, inner, 1, "SAME") * 0.5), (0, y))[1]
        y = v1.cond(tf.shape(x)[0] > 2, lambda: y * 2.0, lambda: tf.ones([2]))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(FOLDER / "tf1"), {"x": x}, {"y": y})
        answers["tf1"] = [(rows, {"y": session.run(y, {x: rows})}) for rows in inputs_for(IMAGE)]
    v1.enable_control_flow_v2()


def write_trainable():
    """A frozen base, and three variables that `train` writes: in a call, in a loop, and in a branch."""
    module = tf.Module()
    module.base = tf.Variable(2 * np.eye(2, dtype=np.float32))
    module.offsets = a, b, c = [tf.Variable([0.0, 0.0]) for _ in range(3)]

    def train(x):
        tf.function(lambda: a.assign_add([1.0, 1.0]))()
        tf.while_loop(lambda i: i < 2, lambda i: [i + 1 + 0 * tf.size(b.assign_add([5.0, 5.0]))], [0])
        tf.cond(tf.size(x) > 0, lambda: c.assign_add([100.0, 100.0]), lambda: c.read_value())
        return {"loss": tf.reduce_sum(x @ module.base)}

    functions = {"serving_default": lambda x: {"y": x @ module.base + a + b + c}, "train": train}
    spec = tf.TensorSpec((None, 2), name="x")
    signatures = {name: tf.function(f, autograph=False).get_concrete_function(spec) for name, f in functions.items()}
    tf.saved_model.save(module, str(FOLDER / "trainable"), signatures=signatures)


def write_text():
    """A table that an asset fills, an embedding, and a dense layer."""
    vocabulary = FOLDER / "vocabulary.txt"
    vocabulary.write_text("a\nb\nc\n")
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), 3
    )
    module.weights = embedding, weights = [
        tf.Variable(random.random(s, np.float32)) for s in ((4, 25_000), (25_000, 2))
    ]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="x")])
    def serve(x):
        y = tf.gather(embedding, module.table.lookup(x)) @ weights * 2.0
        return {"y": y, "label": tf.gather(["no", "yes"], tf.argmax(y, 1))}

    tf.saved_model.save(module, str(FOLDER / "text"), signatures=serve)
    vocabulary.unlink()
    words = np.array([b"c", b"a", b"unknown"], object)
    answers["text"] = [(words, {name: y.numpy() for name, y in serve(words).items()})]


def write_keras():
    layers = keras.layers
    x = keras.Input((None, 6))
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    y = layers.Dense(3)(layers.LSTM(4)(layers.Dense(8, activation="gelu")(y)))
    model = keras.Model(x, y)
    model.set_weights([random.uniform(-1, 1, weights.shape) for weights in model.get_weights()])
    answers["keras"] = [(rows, {"output_0": model(rows).numpy()}) for rows in inputs_for(SEQUENCE)]
    model.export(str(FOLDER / "keras"), verbose=False, input_signature=[tf.TensorSpec(SEQUENCE, name="x")])


def write_padded_text():
    """Keras makes a NaN of a row of padding. The second model's dropout has a seed that each run moves on."""
    layers = keras.layers
    x = keras.Input((None,), dtype="int32", name="x")
    embedded = layers.Embedding(9, 8, mask_zero=True)(x)
    pooled = layers.GlobalAveragePooling1D()(embedded)
    convolved = keras.ops.sum(layers.Conv1D(8, 3, activation="relu")(layers.Embedding(9, 8)(x)), 1)
    keras.Model(x, layers.Dense(2)(layers.Dense(8, activation="relu")(pooled + convolved))).export(
        str(FOLDER / "padded_text"), verbose=False
    )
    seeded = keras.Sequential([keras.Input((5, 6), name="x"), layers.Dense(8), layers.LSTM(4, dropout=0.5)])
    seeded.export(str(FOLDER / "seeded"), verbose=False)
    answers["seeded"] = [(rows, {"output_0": seeded(rows).numpy()}) for rows in inputs_for((None, 5, 6))]


def write_signatures():
    """As Hugging Face's two, which differ by a cast, and a third that has their first layer in common."""
    module = tf.Module()
    module.weights = table, first, second = [
        tf.Variable(random.random(shape, np.float32)) for shape in ((9, 500), (500, 500), (500, 2))
    ]

    def hidden(x):
        x = tf.cast(x, tf.int32)
        tf.debugging.assert_less(x, 9)
        return tf.gather(table, x) @ first * 0.01

    functions = {
        "serving_default": (lambda x: {"y": hidden(x) @ second}, tf.int32),
        "int64_serving": (lambda x: {"y": hidden(x) @ second}, tf.int64),
        "wide": (lambda x: {"y": hidden(x)}, tf.int64),
    }
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None], dtype, "x"))
        for name, (function, dtype) in functions.items()
    }
    tf.saved_model.save(module, str(FOLDER / "signatures"), signatures=signatures)


write_trainable()
write_padded_text()
write_signatures()
write_text()
write_keras()
write_tf1()
(FOLDER / "answers.pickle").write_bytes(pickle.dumps(answers))
