"""Writes models with state: the example's tiny decoder, and three with a signature for each case."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from examples.export_gpt2 import export_tiny, tiny_weights

FOLDER = Path(sys.argv[1])
WIDTH = 1024  # 4 kB for each place in a history, so that a few steps make it large enough to stay in its tensor
WINDOW = 6

SPECS = {
    "x": tf.TensorSpec([None]),
    "chunk": tf.TensorSpec([None, None]),
    "turns": tf.TensorSpec([None], tf.int64),
    "total": tf.TensorSpec([None, 2]),
    "history": tf.TensorSpec([None, None, WIDTH]),
    "memory": tf.TensorSpec([None, None, WIDTH]),
    **dict.fromkeys(("mask", "span", "memory_mask"), tf.TensorSpec([None, None])),
    "text": tf.TensorSpec([None], tf.string),
    "said": tf.TensorSpec([None], tf.string),
}


def write_cases(folder, scale, has_all):
    module = tf.Module()
    module.weights = tf.Variable(scale * np.linspace(0.5, 1.5, WIDTH, dtype=np.float32))

    def embed(chunk):
        return tf.debugging.check_numerics(chunk, "x")[:, :, None] * module.weights

    def recall(history, mask):
        """It depends on the order of the history, and ignores the places that the mask has a 0 for."""
        return tf.reduce_sum(tf.reduce_mean(history, 2) * mask * tf.sqrt(tf.cumsum(mask, 1)), 1)

    def chunks(chunk, history, mask):
        history, mask = tf.concat([history, embed(chunk)], 1), tf.concat([mask, tf.ones_like(chunk)], 1)
        return {"y": recall(history, mask), "next_history": history, "next_mask": mask}

    def masked(x, history, mask):
        return chunks(x[:, None], history, mask)

    def begin(chunk):
        return chunks(chunk, embed(chunk[:, :0]), chunk[:, :0])

    def spanning(x, span, history):
        """Its caller gives a mask over the old and the new places, as Hugging Face's exports ask."""
        history = tf.concat([history, embed(x[:, None])], 1)
        return {"y": recall(history, span), "next_history": history}

    def smudged(x, history, mask):
        """It writes to the padding of its history. It ignores the pad value there, but not what it has written."""
        outputs = masked(x, history + 1, mask)
        return {**outputs, "y": outputs["y"] + tf.reduce_sum(history[:, :, 0], 1)}

    def unmasked(x, history, mask):
        outputs = masked(x, history, mask)
        return {**outputs, "y": tf.reduce_mean(outputs["next_history"], [1, 2])}

    def windowed(x, history, mask):
        outputs = masked(x, history, mask)
        return {name: value if name == "y" else value[:, -WINDOW:] for name, value in outputs.items()}

    def prepending(x, history, mask):
        history, mask = tf.concat([embed(x[:, None]), history], 1), tf.concat([tf.ones_like(x)[:, None], mask], 1)
        return {"y": recall(history, mask), "next_history": history, "next_mask": mask}

    def showing(x, history, mask):
        outputs = masked(x, history, mask)
        return {**outputs, "y": outputs["next_history"][:, :, 0]}

    def mixing(x, history, mask):
        return masked(x - tf.reduce_mean(x) + 1, history, mask)

    def sampling(x, history, mask):
        return {**masked(x, history, mask), "draw": tf.random.uniform(tf.shape(x))}

    def looping(x, turns, history, mask):
        (done,) = tf.while_loop(lambda i: tf.reduce_any(i < turns), lambda i: [i + 1], [tf.constant(0, tf.int64)])
        return masked(x + 0 * tf.cast(done, tf.float32), history, mask)

    def encode(chunk):
        return {"new_memory": embed(chunk), "new_memory_mask": tf.ones_like(chunk)}

    def decode(x, history, mask, memory, memory_mask):
        return masked(x + recall(memory, memory_mask), history, mask)

    def consulting(x, memory):
        """Its memory is one table for all the rows."""
        return {"y": x + tf.reduce_sum(memory[:, :, 0])}

    def add(x, total):
        total = 0.5 * total + embed(x[:, None])[:, 0, :2]
        return {"y": total[:, 0], "next_total": total}

    def add_chunk(chunk, total):
        return add(tf.reduce_sum(chunk, 1), total)

    def say(text, said):
        return {"length": tf.strings.length(said + text), "next_said": said + text}

    usual = [begin, masked, chunks, looping, encode, decode, add]
    odd = [spanning, smudged, unmasked, windowed, prepending, showing, mixing, sampling, consulting, add_chunk, say]
    signatures = {}
    for function in usual + odd * has_all:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        traced = tf.function(function, autograph=False)
        signatures[function.__name__] = traced.get_concrete_function(*(SPECS[name] for name in names))
    tf.saved_model.save(module, str(folder), signatures)


export_tiny(FOLDER / "decoder")
np.savez(FOLDER / "decoder_weights.npz", **tiny_weights())
write_cases(FOLDER / "cases", 1, has_all=False)
write_cases(FOLDER / "doubled", 2, has_all=False)
write_cases(FOLDER / "odd", 1, has_all=True)
