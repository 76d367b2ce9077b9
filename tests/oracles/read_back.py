"""What TensorFlow's Python makes of the models and checkpoints that aiotf wrote, as `requests.pickle` lists them."""

import pickle
import sys
from pathlib import Path

import tensorflow as tf

FOLDER = Path(sys.argv[1])
answers = {}
for name, inputs in pickle.loads((FOLDER / "requests.pickle").read_bytes()).items():
    if inputs is None:
        reader = tf.train.load_checkpoint(str(FOLDER / name))
        answers[name] = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    else:
        model = tf.saved_model.load(str(FOLDER / name))
        (signature,) = [model.signatures[key] for key in ("serving_default", "default") if key in model.signatures]
        outputs = signature(**{key: tf.constant(value) for key, value in inputs.items()})
        answers[name] = {key: value.numpy() for key, value in outputs.items()}
(FOLDER / "answers.pickle").write_bytes(pickle.dumps(answers))
