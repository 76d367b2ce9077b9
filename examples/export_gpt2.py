"""Exports a GPT-2 from Hugging Face as a SavedModel whose cache is an input and an output, for text_stream_app.py.

pip install huggingface_hub safetensors
python examples/export_gpt2.py build/distilgpt2
python examples/export_gpt2.py --tiny FOLDER    # random weights and no download, for tests
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

TINY = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 128, "vocab_size": 129, "eos_token_id": 128}


class Decoder(tf.Module):
    """`weights` has the names of Hugging Face's checkpoints."""

    def __init__(self, config: dict, weights: dict[str, np.ndarray]) -> None:
        self.layers, self.heads, self.width = config["n_layer"], config["n_head"], config["n_embd"]
        # The output layer gets its own copy of the embedding. Sharing the variable makes a step five times as slow.
        weights = {**weights, "output.weight": np.ascontiguousarray(weights["wte.weight"].T)}
        self.weights = {name: tf.Variable(value, trainable=False) for name, value in weights.items()}

    def prompt(self, tokens):
        rows = tf.shape(tokens)[0]
        empty = tf.zeros([rows, self.heads, 0, self.width // self.heads])
        return self.extend(tokens, tf.zeros([rows, 0], tf.int32), **dict.fromkeys(self.cache_names(), empty))

    def extend(self, tokens, mask, **cache):
        """`mask` has a 1 for each token in the cache, and a 0 where a batch has padded it."""
        count, past = tf.shape(tokens)[1], tf.shape(mask)[1]
        # Positions come from the mask and not from the cache's length, which would count the padding.
        positions = tf.reduce_sum(mask, axis=1, keepdims=True) + tf.range(count)
        mask = tf.concat([mask, tf.ones_like(tokens)], axis=1)
        is_earlier = tf.range(past + count) <= past + tf.range(count)[:, None]
        bias = tf.where(is_earlier & (mask[:, None, None, :] > 0), 0.0, -1e9)

        outputs = {"next_mask": mask}
        x = tf.gather(self.weights["wte.weight"], tokens) + tf.gather(self.weights["wpe.weight"], positions)
        for layer in range(self.layers):
            block = f"h.{layer}"
            projected = self.dense(self.norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
            queries, keys, values = map(self.by_head, tf.split(projected, 3, axis=2))
            keys = outputs[f"next_keys_{layer}"] = tf.concat([cache[f"keys_{layer}"], keys], axis=2)
            values = outputs[f"next_values_{layer}"] = tf.concat([cache[f"values_{layer}"], values], axis=2)
            scores = tf.matmul(queries, keys, transpose_b=True) * (self.width // self.heads) ** -0.5
            attended = tf.transpose(tf.matmul(tf.nn.softmax(scores + bias), values), [0, 2, 1, 3])
            x += self.dense(tf.reshape(attended, tf.shape(x)), f"{block}.attn.c_proj")
            hidden = tf.nn.gelu(self.dense(self.norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate=True)
            x += self.dense(hidden, f"{block}.mlp.c_proj")
        outputs["logits"] = tf.matmul(self.norm(x[:, -1], "ln_f"), self.weights["output.weight"])
        return outputs

    def cache_names(self) -> list[str]:
        return [f"{kind}_{layer}" for layer in range(self.layers) for kind in ("keys", "values")]

    def by_head(self, x):
        split = tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], self.heads, self.width // self.heads])
        return tf.transpose(split, [0, 2, 1, 3])

    def dense(self, x, name):
        weight = self.weights[f"{name}.weight"]
        product = tf.matmul(tf.reshape(x, [-1, weight.shape[0]]), weight) + self.weights[f"{name}.bias"]
        return tf.reshape(product, [tf.shape(x)[0], tf.shape(x)[1], weight.shape[1]])

    def norm(self, x, name):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * self.weights[f"{name}.weight"] + self.weights[
            f"{name}.bias"
        ]


def save(config: dict, weights: dict[str, np.ndarray], folder: Path) -> None:
    """With two signatures: "prompt" begins a text, and "extend" adds tokens to it."""
    decoder = Decoder(config, weights)
    tokens = mask = tf.TensorSpec([None, None], tf.int32)
    cached = tf.TensorSpec([None, decoder.heads, None, decoder.width // decoder.heads])
    cache = dict.fromkeys(decoder.cache_names(), cached)
    signatures = {
        "prompt": tf.function(decoder.prompt).get_concrete_function(tokens),
        "extend": tf.function(decoder.extend).get_concrete_function(tokens, mask, **cache),
    }
    tf.saved_model.save(decoder, str(folder), signatures)
    (folder / "config.json").write_text(json.dumps(config))


def download(repository: str) -> tuple[dict, dict[str, np.ndarray], str]:
    """The config, the weights, and the path of the tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    stored = load_file(hf_hub_download(repository, "model.safetensors"))
    # What a checkpoint calls "attn.bias" is the causal mask, which is no weight.
    weights = {name.removeprefix("transformer."): stored[name] for name in stored if not name.endswith(".attn.bias")}
    return config, weights, hf_hub_download(repository, "tokenizer.json")


def tiny_weights() -> dict[str, np.ndarray]:
    width, random = TINY["n_embd"], np.random.default_rng(0)
    shapes = {"wte": (TINY["vocab_size"], width), "wpe": (TINY["n_positions"], width), "ln_f": (width,)}
    for layer in range(TINY["n_layer"]):
        shapes |= {f"h.{layer}.ln_1": (width,), f"h.{layer}.ln_2": (width,)}
        shapes |= {f"h.{layer}.attn.c_attn": (width, 3 * width), f"h.{layer}.attn.c_proj": (width, width)}
        shapes |= {f"h.{layer}.mlp.c_fc": (width, 4 * width), f"h.{layer}.mlp.c_proj": (4 * width, width)}
    weights = {f"{name}.weight": random.normal(len(shape) == 1, 0.5, shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": random.normal(0, 0.1, shapes[name][-1]) for name in shapes if name[0] != "w"}
    return {name: value.astype(np.float32) for name, value in weights.items()}


def export_tiny(folder: Path) -> None:
    """Its tokens are the 128 characters of ASCII, and one that ends the text."""
    save(TINY, tiny_weights(), folder)
    vocabulary = {chr(code): code for code in range(128)} | {"<|endoftext|>": TINY["eos_token_id"]}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "decoder": {"type": "Fuse"}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Export a GPT-2 as a SavedModel, with its config and tokenizer.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repository", default="distilbert/distilgpt2", help="on Hugging Face (%(default)s)")
    parser.add_argument("--tiny", action="store_true", help="a small decoder with random weights, for tests")
    arguments = parser.parse_args()
    if arguments.tiny:
        export_tiny(arguments.folder)
    else:
        config, weights, tokenizer = download(arguments.repository)
        save(config, weights, arguments.folder)
        shutil.copyfile(tokenizer, arguments.folder / "tokenizer.json")
    print(f"Exported to {arguments.folder}")
