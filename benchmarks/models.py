"""The models that the benchmarks run. They have random weights, and are exported once into build/."""

import subprocess
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent.parent / "build" / "benchmark_models"

TITLES = {"affine": "a*x+b", "mlp": "MLP", "mobilenet": "MobileNetV2"}
_ROW_SHAPES = {"affine": (4,), "mlp": (256,), "mobilenet": (224, 224, 3)}


def path_of(name: str) -> Path:
    """A SavedModel with the one input "x"."""
    if not (FOLDER / "complete").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.models"], check=True, stdout=subprocess.DEVNULL)
    return FOLDER / name


def rows_for(name: str, count: int = 1) -> np.ndarray:
    return np.random.default_rng(0).random((count, *_ROW_SHAPES[name]), np.float32)


def export_all() -> None:
    import keras
    import tensorflow as tf

    def save_function(name, module, function, spec):
        signature = tf.function(function).get_concrete_function(spec)
        tf.saved_model.save(module, str(FOLDER / name), signatures=signature)

    def save_keras(name, model, row_shape):
        model(np.zeros((1, *(size or 1 for size in row_shape)), np.float32))
        model.export(str(FOLDER / name), input_signature=[tf.TensorSpec((None, *row_shape), name="x")])

    def count_to(x):
        return {"y": tf.while_loop(lambda i: i < x, lambda i: [i + 1], [0])[0]}

    keras.utils.set_random_seed(0)
    affine = tf.Module()
    affine.a, affine.b = tf.Variable(0.5), tf.Variable(2.0)
    save_function("affine", affine, lambda x: {"y": affine.a * x + affine.b}, tf.TensorSpec((None, 4), name="x"))
    save_function("identity", tf.Module(), lambda x: {"y": tf.identity(x)}, tf.TensorSpec((None,), name="x"))
    save_function("loop", tf.Module(), count_to, tf.TensorSpec((), tf.int32, name="x"))
    hidden = [keras.layers.Dense(512, activation="relu") for _ in range(3)]
    save_keras("mlp", keras.Sequential([keras.Input((256,)), *hidden, keras.layers.Dense(10)]), (256,))
    save_keras("mobilenet", keras.applications.MobileNetV2(weights=None), (224, 224, 3))
    save_keras("lstm", keras.Sequential([keras.Input((None, 8)), keras.layers.LSTM(64)]), (None, 8))
    (FOLDER / "complete").touch()


if __name__ == "__main__":
    export_all()
