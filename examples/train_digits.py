"""Makes digits_model/ and digits.npz. Needs `pip install scikit-learn`, which ships the data.

The data is the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository (CC BY 4.0): 1,797 images of 8 by 8 pixels, each from 0 to 16.
The model learns from half of them, and digits.npz holds the other half.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

HERE = Path(__file__).parent

keras.utils.set_random_seed(0)
pixels, labels = load_digits(return_X_y=True)
learn, keep = np.array_split(np.random.default_rng(0).permutation(len(labels)), 2)

network = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Rescaling(1 / 16),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
network.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
network.fit(pixels[learn], labels[learn], epochs=60, verbose=0)
network.optimizer = None  # its state is of no use for serving


def classify(pixels):
    probabilities = network(pixels)
    return {"digit": tf.argmax(probabilities, axis=1), "probabilities": probabilities}


archive = keras.export.ExportArchive()
archive.track(network)
archive.add_endpoint("serving_default", classify, [tf.TensorSpec((None, 64), name="pixels")])
archive.write_out(str(HERE / "digits_model"))
np.savez_compressed(HERE / "digits.npz", pixels=pixels[keep].astype(np.uint8), labels=labels[keep].astype(np.uint8))
