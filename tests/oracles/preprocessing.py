"""Writes models whose rows pass through sparse and ragged values, and two with random layers that are not in use."""

import sys
from pathlib import Path

import keras
import tensorflow as tf

FOLDER = Path(sys.argv[1])
layers, v1, columns = keras.layers, tf.compat.v1, tf.feature_column
WORDS = ["the", "cat", "sat", "on"]


def write_keras_models():
    def vectorizer(**settings):
        return layers.TextVectorization(vocabulary=WORDS, **settings)

    def cross(x):
        return layers.HashedCrossing(10, output_mode="one_hot")((x[:, :1], x[:, 1:2]))

    networks = {
        "categories": ((3,), "int64", [layers.CategoryEncoding(20, "count")]),
        "cross": ((3,), "int64", [cross]),
        "multi_hot": ((2,), "string", [layers.StringLookup(vocabulary=WORDS, output_mode="multi_hot")]),
        "no_oov": ((2,), "string", [layers.StringLookup(vocabulary=WORDS, num_oov_indices=0)]),
        "fixed_length": ((), "string", [vectorizer(output_sequence_length=4, ngrams=2), layers.Embedding(9, 2)]),
        "word_counts": ((), "string", [vectorizer(output_mode="count")]),
        "letter_pairs": ((), "string", [vectorizer(output_mode="count", split="character", ngrams=2)]),
        "spectrogram": ((256,), "float32", [layers.MelSpectrogram(64, 32, num_mel_bins=8)]),
        "flip": ((4, 4, 3), "float32", [layers.RandomFlip(), layers.Conv2D(2, 3), layers.BatchNormalization()]),
        "lstm": ((5, 3), "float32", [layers.LSTM(4, dropout=0.2), layers.Dense(2)]),
    }
    for name, (shape, dtype, steps) in networks.items():
        x = y = keras.Input(shape, dtype=dtype)
        for step in steps:
            y = step(y)
        keras.Model(x, y).export(str(FOLDER / name), input_signature=[tf.TensorSpec((None, *shape), dtype, "x")])


def write_feature_columns():
    """As an Estimator exports them, with embeddings in two shards."""
    words = columns.categorical_column_with_vocabulary_list("words", WORDS)
    ranges = columns.bucketized_column(columns.numeric_column("size", default_value=0.0), [1.0, 2.0])
    used = [
        columns.embedding_column(words, 3),
        columns.indicator_column(words),
        columns.indicator_column(columns.crossed_column([words, ranges], 7)),
    ]
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.string, [None])
        with v1.variable_scope("inputs", partitioner=v1.fixed_size_partitioner(2)):
            y = v1.feature_column.input_layer(tf.io.parse_example(x, columns.make_parse_example_spec(used)), used)
        session.run(v1.global_variables_initializer())
        ends = {"x": x}, {"y": y}
        v1.saved_model.simple_save(session, str(FOLDER / "columns"), *ends, legacy_init_op=v1.tables_initializer())


def write_tf1_branch():
    """Only a control input ties the constants to the condition."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 256])
        y = x / tf.cond(tf.reduce_max(x) > 1, lambda: 255.0, lambda: 1.0)
        v1.saved_model.simple_save(session, str(FOLDER / "tf1_scaling"), {"x": x}, {"y": y})


write_keras_models()
write_feature_columns()
write_tf1_branch()
