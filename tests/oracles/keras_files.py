"""Keras files as people have them, and Keras's own answers."""

import json
import pickle
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
from keras import layers

FOLDER = Path(sys.argv[1])
random = np.random.default_rng(0)
answers = {}


def keep(name, model, inputs):
    """`inputs` are by name, in the model's order."""
    model.save(FOLDER / name)
    values = [keras.ops.convert_to_tensor(value) for value in inputs.values()]
    outputs = keras.tree.flatten(model(values if len(values) > 1 else values[0]))
    answers[name] = inputs, [np.asarray(output) for output in outputs]


class Doubler(layers.Layer):
    def call(self, x):
        return 2 * x


def around(layer):
    return keras.Sequential([keras.Input([3]), layer])


stack = [keras.Input([8, 8, 1], name="pixels"), layers.Conv2D(2, 3), layers.BatchNormalization(), layers.Dropout(0.5)]
convolutional = keras.Sequential([*stack, layers.Flatten(), layers.Dense(3)])
keep("sequential.h5", convolutional, {"pixels": random.random((2, 8, 8, 1), "f")})
convolutional.save_weights(FOLDER / "only.weights.h5")

text, age = keras.Input([], dtype="string", name="Title"), keras.Input([1], name="age (years)")
vectorize = layers.TextVectorization(vocabulary=["red", "wine"], output_sequence_length=4)
joined = layers.Concatenate()([layers.LSTM(3)(layers.Embedding(4, 2)(vectorize(text))), age])
model = keras.Model([text, age], [layers.Dense(1)(joined), layers.Dense(2)(joined)])
keep("functional.keras", model, {"Title": ["red wine", "tea"], "age (years)": random.random((2, 1), "f")})

around(Doubler()).save(FOLDER / "custom.keras")
around(Doubler()).save(FOLDER / "custom.h5")
around(layers.Lambda(lambda x: x + 1)).save(FOLDER / "lambda.keras")
around(layers.Lambda(lambda x: x + 1)).save(FOLDER / "lambda.h5")

# Keras 2 wrote `time_major` for every recurrent layer, and Keras 3 refuses it.
keras.Sequential([keras.Input([2, 3]), layers.LSTM(2)]).save(FOLDER / "keras2.h5")
with h5py.File(FOLDER / "keras2.h5", "r+") as file:
    config = json.loads(file.attrs["model_config"])
    config["config"]["layers"][-1]["config"]["time_major"] = False
    file.attrs.update(model_config=json.dumps(config), keras_version="2.11.0")

(FOLDER / "answers.pickle").write_bytes(pickle.dumps(answers))
