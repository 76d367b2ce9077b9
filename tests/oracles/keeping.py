"""TF1 checkpoints, and models that train themselves, for the tests of opening and saving."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

FOLDER = Path(sys.argv[1])
v1 = tf.compat.v1
X = np.arange(6, dtype="f").reshape(2, 3)


def checkpoint(name, resource, device="", with_saver=True):
    """A paper's training graph: dropout, an optimizer, a partitioned variable, a table and a metric."""
    with tf.Graph().as_default() as graph:
        with tf.device(device), v1.variable_scope("", use_resource=resource):
            x = v1.placeholder(tf.float32, [None, 3], name="x")
            keep = v1.placeholder(tf.float32, name="keep_prob")
            w = v1.get_variable("w", [3, 2])
            parts = v1.get_variable("parts", [4, 2], partitioner=v1.fixed_size_partitioner(2))
            y = tf.identity(tf.nn.dropout(x, 1 - keep) @ w + tf.reduce_sum(tf.convert_to_tensor(parts), 0), "y")
            train = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(y**2), v1.train.create_global_step(), name="fit")
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), -1)
            tf.identity(table.lookup(v1.placeholder(tf.string, [None], name="word")), "id")
            tf.identity(v1.metrics.mean(x)[1], "mean_so_far")
        saver = v1.train.Saver() if with_saver else None
        (FOLDER / name).mkdir()
        prefix = str(FOLDER / name / "model.ckpt-3")
        meta_graph = v1.train.export_meta_graph(prefix + ".meta", saver_def=saver and saver.as_saver_def())
        (FOLDER / name / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(meta_graph, clear_devices=True)
        session.run(v1.global_variables_initializer())
        for _ in range(3):
            session.run(train.name, {x.name: X, keep.name: 0.5})
        saver.save(session, prefix, write_meta_graph=False, write_state=False)
        return session.run(y.name, {x.name: X, keep.name: 1})


class Learner(tf.Module):
    """`step` adds to two variables, with a long product between the two writes."""

    def __init__(self, words):
        self.first, self.second = tf.Variable(0.0), tf.Variable(0.0)
        self.weights = tf.Variable(np.linspace(0, 1, 300 * 300, dtype="f").reshape(300, 300))
        self.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
        self.words, self.file = tf.lookup.StaticHashTable(lines, -1), tf.saved_model.Asset(str(words))

    @tf.function(input_signature=[tf.TensorSpec([], name="x")])
    def step(self, x):
        first = self.first.assign(self.first * 0.5 + x)
        product = (self.weights + first) @ self.weights @ self.weights
        with tf.control_dependencies([product]):
            return {"y": self.second.assign(self.second * 0.5 + x + tf.minimum(tf.abs(product[0, 0]), 0))}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="word")])
    def see(self, word):
        self.seen.insert(word, self.seen.lookup(word) + 2)
        return {"size": self.seen.size()}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="word")])
    def read(self, word):
        tables = {"seen": self.seen.lookup(word), "id": self.words.lookup(word), "file": tf.io.read_file(self.file)}
        return {"first": self.first + 0, "second": self.second + 0, **tables}

    @tf.function(input_signature=[tf.TensorSpec([None, 300], name="x")])
    def project(self, x):
        return {"y": tf.nn.relu(x @ self.weights * 2)}


def tf2_learner():
    words = FOLDER / "words.txt"
    words.write_text("a\nb\n")
    learner = Learner(words)
    signatures = {name: getattr(learner, name) for name in ("step", "see", "project")}
    tf.saved_model.save(learner, str(FOLDER / "learner"), {"serving_default": learner.read, **signatures})
    words.unlink()


def tf1_learner():
    """Its saver leaves out the local variable that `count` writes, and its main op resets that."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [])
        total = v1.get_variable("total", initializer=0.0, use_resource=False)
        calls = v1.get_variable("calls", initializer=0.0, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        outputs = {"total": total.assign_add(x), "calls": tf.identity(calls.assign_add(1.0))}
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, outputs)}
        session.run(total.initializer)
        builder = v1.saved_model.Builder(str(FOLDER / "tf1_learner"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=v1.local_variables_initializer())
        builder.save()


answers = {
    "reference": checkpoint("reference", False),
    "resource": checkpoint("resource", True),
    "cluster": checkpoint("cluster", False, "/job:ps/task:3/device:GPU:1"),
    "no_saver": checkpoint("no_saver", True, with_saver=False),
}
(FOLDER / "answers.pickle").write_bytes(pickle.dumps((X, answers)))
tf2_learner()
tf1_learner()
