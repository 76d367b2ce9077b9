"""Keras applications on small images, with calibrated batch norms, and TensorFlow's own answers."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.models import calibrate

SIZES = {"MobileNetV3Small": 64, "ResNet50": 64, "EfficientNetB0": 64}

if __name__ == "__main__":
    folder, random = Path(sys.argv[1]), np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    for name, size in SIZES.items():
        shape = (size, size, 3)
        build = getattr(keras.applications, name)
        model = build(weights=None, input_shape=shape, classes=20, classifier_activation=None)
        # Two of them take pixels up to 255, and rescale those themselves.
        images = random.random((16, *shape), np.float32) * (
            255 if name in ("MobileNetV3Small", "EfficientNetB0") else 1
        )
        calibrate(model, images)
        # As `model.export` does, but in half the time, since it traces one signature and not two.
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serving_default", model.__call__, [tf.TensorSpec((None, *shape), name="x")])
        archive.write_out(str(folder / name), verbose=False)
        np.savez(folder / f"{name}.npz", x=images[:3], y=model(images[:3]).numpy())
