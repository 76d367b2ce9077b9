"""The models that `optimize=True` is measured on: one of each common architecture, with one row of input.

The Keras models have random weights, and are exported into build/ when first needed. `python -m benchmarks.zoo NAME...`
exports several in one process. The two transformers are trained, and `make build/minilm build/distilbert` exports them.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models

_WORDS, _TOKENS = 10_000, 32
_CATEGORIES = 24


class Entry(NamedTuple):
    title: str
    # Makes that many rows of each input, by the input's name.
    inputs: Callable[[int], dict[str, np.ndarray]]
    # Makes the Keras model. None for a model that the Makefile exports.
    build: Callable[[], Any] | None = None
    # The ratios to the faster `to_thread` peer that the optimized model should reach, for 1 and 4 callers.
    goals: tuple[float, float] | None = None


def _floats(*shape: int, scale: float = 1) -> Callable[[int], dict[str, np.ndarray]]:
    return lambda rows: {"x": np.random.default_rng(0).random((rows, *shape), np.float32) * np.float32(scale)}


def _tokens(rows: int, name: str = "x", padding: int = 0) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, _WORDS, (rows, _TOKENS), np.int32)
    ids[:, _TOKENS - padding :] = 0
    return {name: ids}


def _categories(rows: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {f"c{number:02}": random.integers(0, 1000, (rows, 1), np.int32) for number in range(_CATEGORIES)}


def _distilbert_inputs(rows: int) -> dict[str, np.ndarray]:
    return {"attention_mask": np.ones((rows, _TOKENS), np.int32), **_tokens(rows, "input_ids")}


def _application(name: str, size: int, goals: tuple[float, float] | None = None, brightest: float = 1) -> Entry:
    """One of keras.applications, without the softmax, which would hide differences between two runtimes' answers."""

    def build():
        import keras

        shape = (size, size, 3)
        network = getattr(keras.applications, name)(weights=None, input_shape=shape, classifier_activation=None)
        # ConvNeXt starts with each block scaled by 1e-6, so that a wrong block would not show in the answer.
        for layer in network.layers:
            if type(layer).__name__ == "LayerScale":
                layer.gamma.assign(np.full(layer.gamma.shape, 0.3))
        return network

    return Entry(f"{name}, {size} px", _floats(size, size, 3, scale=brightest), build, goals)


def _regnet():
    """RegNetY-400MF's widths: grouped convolutions of 8 channels, with squeeze and excitation."""
    import keras
    from keras import layers

    def convolve(x, width, window, strides=1, groups=1, activation="relu"):
        x = layers.Conv2D(width, window, strides, "same", groups=groups, use_bias=False)(x)
        return layers.Activation(activation)(layers.BatchNormalization()(x))

    image = keras.Input((128, 128, 3))
    x = convolve(image, 32, 3, 2)
    for width, depth in (48, 1), (104, 3), (208, 6), (440, 6):
        for strides in [2] + [1] * (depth - 1):
            y = convolve(convolve(x, width, 1), width, 3, strides, width // 8)
            squeezed = layers.Conv2D(x.shape[-1] // 4, 1, activation="relu")(layers.GlobalAvgPool2D(keepdims=True)(y))
            y = convolve(y * layers.Conv2D(width, 1, activation="sigmoid")(squeezed), width, 1, activation=None)
            x = layers.ReLU()(y + (x if strides == 1 else convolve(x, width, 1, 2, activation=None)))
    return keras.Model(image, layers.Dense(1000)(layers.GlobalAvgPool2D()(x)))


def _unet():
    import keras
    from keras import layers

    def block(x, width):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))
        return x

    x = image = keras.Input((None, None, 3))
    skipped = []
    for width in 16, 32, 64:
        skipped.append(block(x, width))
        x = layers.MaxPool2D()(skipped[-1])
    x = block(x, 128)
    for skip in reversed(skipped):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2, "same")(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(3, 1)(x))


def _audio():
    """Unpadded 1-D convolutions on a waveform of any length."""
    import keras
    from keras import layers

    stack = [keras.Input((None, 1))]
    for width, window, strides in (32, 80, 4), (64, 3, 1), (128, 3, 1), (256, 3, 1):
        stack += [layers.Conv1D(width, window, strides), layers.BatchNormalization()]
        stack += [layers.ReLU(), layers.MaxPool1D(4)]
    return keras.Sequential([*stack, layers.GlobalAvgPool1D(), layers.Dense(35)])


def _recurrent(*kinds: str, bidirectional: bool, masked: bool, tags: bool = False):
    """With `tags` it answers for each token, and otherwise for the whole text."""
    import keras
    from keras import layers

    stack = [keras.Input((None,), dtype="int32"), layers.Embedding(_WORDS, 64, mask_zero=masked)]
    for number, kind in enumerate(kinds, 1):
        layer = getattr(layers, kind)(64, return_sequences=tags or number < len(kinds))
        stack.append(layers.Bidirectional(layer) if bidirectional else layer)
    return keras.Sequential([*stack, layers.Dense(17)])


def _lstms(title: str, *, bidirectional: bool, masked: bool) -> Entry:
    build = functools.partial(_recurrent, "LSTM", "LSTM", bidirectional=bidirectional, masked=masked)
    return Entry(title, functools.partial(_tokens, padding=8 * masked), build, (3, 3) if masked else (4, 4))


def _tabular():
    import keras
    from keras import layers

    stack = [keras.Input((30,))]
    for width in 128, 64, 32:
        stack += [layers.Dense(width), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.1)]
    return keras.Sequential([*stack, layers.Dense(2)])


def _recommender():
    import keras
    from keras import layers

    inputs = [keras.Input((1,), dtype="int32", name=name) for name in _categories(1)]
    x = layers.Concatenate()([layers.Flatten()(layers.Embedding(1000, 16)(ids)) for ids in inputs])
    for width in 256, 64:
        x = layers.Dense(width, activation="relu")(x)
    return keras.Model(inputs, layers.Dense(2)(x))


ZOO = {
    "convnext": _application("ConvNeXtTiny", 96, (3.5, 3), brightest=255),
    "mobilenet_v2": _application("MobileNetV2", 224, (2, 2)),
    "mobilenet_v3": _application("MobileNetV3Small", 128, (1.7, 1.5), brightest=255),
    "efficientnet": _application("EfficientNetB0", 128, brightest=255),
    "resnet50": _application("ResNet50", 128),
    "densenet": _application("DenseNet121", 96),
    "inception": _application("InceptionV3", 139),
    "xception": _application("Xception", 96),
    "nasnet": _application("NASNetMobile", 96),
    "regnet": Entry("RegNetY, 128 px", _floats(128, 128, 3), _regnet),
    "unet": Entry("U-Net of any size, 96 px", _floats(96, 96, 3), _unet, (1.4, 1.4)),
    "audio": Entry("Conv1D, 16,000 samples", _floats(16_000, 1), _audio, (1.4, 1.4)),
    "lstms": _lstms("Two LSTMs", bidirectional=False, masked=False),
    "bilstms": _lstms("Two bidirectional LSTMs", bidirectional=True, masked=False),
    "masked_bilstms": _lstms("The same, 8 tokens masked", bidirectional=True, masked=True),
    "tagger": Entry(
        "LSTM and GRU tagger",
        functools.partial(_tokens, padding=8),
        functools.partial(_recurrent, "LSTM", "GRU", bidirectional=True, masked=True, tags=True),
        (1.5, 1.7),
    ),
    "distilbert": Entry("DistilBERT", _distilbert_inputs, goals=(1.25, 1.3)),
    "minilm": Entry("MiniLM", functools.partial(_tokens, name="token_ids"), goals=(1.25, 1.3)),
    "tabular": Entry("Tabular MLP", _floats(30), _tabular),
    "recommender": Entry("Recommender, 24 inputs", _categories, _recommender),
}


def path_of(name: str) -> Path:
    """The SavedModel's folder. For a model that the Makefile exports, it may not exist."""
    if ZOO[name].build is None:
        return models.FOLDER.parent / name
    if not (models.FOLDER / name).exists():
        subprocess.run([sys.executable, "-m", "benchmarks.zoo", name], check=True, stdout=subprocess.DEVNULL)
    return models.FOLDER / name


def export(entry: Entry, folder: str) -> None:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    network, rows = entry.build(), entry.inputs(4)
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for x, name in zip(network.inputs, rows, strict=True)]
    models.calibrate(network, rows.get("x", list(rows.values())))
    network.export(folder, input_signature=specs if len(specs) == 1 else [specs], verbose=False)


if __name__ == "__main__":
    models.FOLDER.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:]:
        # Moved into place when whole, so that an interrupted export is not taken for a model.
        with tempfile.TemporaryDirectory(dir=models.FOLDER) as scratch:
            export(ZOO[name], f"{scratch}/{name}")
            Path(scratch, name).rename(models.FOLDER / name)
