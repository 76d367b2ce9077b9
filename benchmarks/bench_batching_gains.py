"""Two kinds of model that gain only if aiotf finds that they may: one by the proof, and one by the limit on bytes."""

import asyncio
import functools
import subprocess
import sys

import numpy as np

import aiotf
from benchmarks import harness, models

CALLERS = 64
TABULAR = models.FOLDER / "lookups"
WORDS = [f"word{number}" for number in range(500)]


def export_tabular() -> None:
    import keras

    layers = keras.layers
    forms = {"amounts": (8, "float32"), "ids": (3, "int64"), "tags": (3, "string"), "title": (1, "string")}
    inputs = {name: keras.Input((width,), dtype=dtype, name=name) for name, (width, dtype) in forms.items()}
    tokens = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=8)(inputs["title"])
    features = [
        inputs["amounts"],
        layers.CategoryEncoding(50, "multi_hot")(inputs["ids"]),
        layers.HashedCrossing(64, output_mode="one_hot")((inputs["ids"][:, :1], inputs["ids"][:, 1:2])),
        keras.ops.cast(layers.StringLookup(vocabulary=WORDS, output_mode="multi_hot")(inputs["tags"]), "float32"),
        layers.GlobalAveragePooling1D()(layers.Embedding(len(WORDS) + 2, 16)(tokens)),
    ]
    hidden = layers.Dense(64, "relu")(layers.Concatenate()(features))
    keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden)).export(str(TABULAR))


def tabular():
    if not TABULAR.exists():
        command = [sys.executable, "-m", "benchmarks.bench_batching_gains", "export"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    random = np.random.default_rng(0)
    inputs = [
        {
            "amounts": random.random((1, 8), np.float32),
            "ids": random.integers(0, 50, (1, 3)),
            "tags": [random.choice(WORDS, 3).tolist()],
            "title": [[" ".join(random.choice(WORDS, random.integers(1, 12)))]],
        }
        for _ in range(256)
    ]
    return functools.partial(aiotf.Model.load, TABULAR), inputs


def decoder():
    """It pools 600 kB of context, and passes that through 100 MB of weights, as a decoder does for one token."""
    random, graph = np.random.default_rng(0), aiotf.Graph()
    x = graph.placeholder("float32", [None, 150, 1024])
    y = graph.op("Mean", x, 1)
    for _ in range(3):
        wide = graph.op("Relu", y @ (random.standard_normal((1024, 4096), np.float32) / 32))
        y = y + wide @ (random.standard_normal((4096, 1024), np.float32) / 64)
    load = functools.partial(aiotf.Model.from_graph, graph, inputs={"x": x}, outputs={"y": y})
    return load, list(random.random((8, 1, 150, 1024), np.float32))


def compare(title: str, load, inputs) -> list[str]:
    settings = {"off": None, "on": aiotf.Batching(), "assumed": aiotf.Batching(assume_independent=True)}
    loaded = {label: asyncio.run(load(batching=batching)) for label, batching in settings.items()}
    contenders = {
        label: functools.partial(harness.awaited, harness.in_turn(model.predict, inputs), CALLERS)
        for label, model in loaded.items()
    }
    rate = {label: sample.rate for label, sample in harness.interleave(contenders).items()}
    for model in loaded.values():
        asyncio.run(model.aclose())
    return [title, *(f"{rate[label]:,.0f}" for label in settings), f"{rate['on'] / rate['off']:.1f}x"]


if __name__ == "__main__" and sys.argv[1:] == ["export"]:
    export_tabular()
elif __name__ == "__main__":
    header = ["Model", "Calls/s, unbatched", "Batched", "With `assume_independent`", "Batched to unbatched"]
    harness.print_table(header, [compare("Keras lookups", *tabular()), compare("Calls of 600 kB", *decoder())])
