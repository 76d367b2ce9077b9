"""GPT-2 in NumPy, in float64 and with no cache: every token is worked out from the whole text before it."""

import numpy as np


def next_logits(weights, heads, tokens):
    def layer(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalized(name, x):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = (weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]).astype(np.float64)
    for block in range(sum(name.endswith("ln_1.bias") for name in weights)):
        projected = layer(f"h.{block}.attn.c_attn", normalized(f"h.{block}.ln_1", x))
        queries, keys, values = projected.reshape(len(tokens), 3, heads, -1).transpose(1, 2, 0, 3)
        scores = np.einsum("hqd,hkd->hqk", queries, keys) / np.sqrt(keys.shape[-1])
        scores = np.where(np.tri(len(tokens), dtype=bool), scores, -np.inf)
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        attended = np.einsum("hqk,hkd->qhd", attention / attention.sum(-1, keepdims=True), values)
        x = x + layer(f"h.{block}.attn.c_proj", attended.reshape(x.shape))
        wide = layer(f"h.{block}.mlp.c_fc", normalized(f"h.{block}.ln_2", x))
        x = x + layer(
            f"h.{block}.mlp.c_proj", wide / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
        )
    return weights["wte.weight"] @ normalized("ln_f", x[-1])


def greedy_tokens(weights, heads, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(next_logits(weights, heads, tokens).argmax()))
    return tokens[len(prompt) :]
