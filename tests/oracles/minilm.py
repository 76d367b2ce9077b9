"""What TensorFlow's Python makes of each text of the search example, alone and so with no padding."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from examples.semantic_search import MODEL, QUESTIONS, SENTENCES, load_tokenizer

if __name__ == "__main__":
    model, tokenizer = tf.saved_model.load(str(MODEL)), load_tokenizer()
    embed = model.signatures["serving_default"]
    rows = [embed(token_ids=tf.constant([tokenizer.encode(text).ids]))["embedding"] for text in SENTENCES + QUESTIONS]
    np.save(Path(sys.argv[1]) / "embeddings.npy", np.concatenate(rows))
