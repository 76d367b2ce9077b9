"""The "extend" signature of examples/export_gpt2.py as an ONNX model, for ONNX Runtime to run with IOBinding.

It uses that runtime's own fused operators for GPT-2, as its transformer optimizer would leave them. So it is that
peer at its best, and a second implementation of the model too.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write(config: dict, weights: dict[str, np.ndarray], path: Path) -> None:
    """Inputs `tokens`, `positions` and `past_0`, ...; outputs `logits` and `present_0`, ..."""
    heads, width, layers = config["n_head"], config["n_embd"], range(config["n_layer"])
    nodes = []

    def op(kind: str, *inputs: str, more_outputs: tuple[str, ...] = (), **attributes: object) -> str:
        output = f"value_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output, *more_outputs], **attributes))
        return output

    def norm(x: str, name: str) -> str:
        return op("LayerNormalization", x, f"{name}.weight", f"{name}.bias", epsilon=1e-5)

    def dense(x: str, name: str) -> str:
        return op("Add", op("MatMul", x, f"{name}.weight"), f"{name}.bias")

    x = op("Add", op("Gather", "wte.weight", "tokens"), op("Gather", "wpe.weight", "positions"))
    for layer in layers:
        block = f"h.{layer}"
        inputs = norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn.weight", f"{block}.attn.c_attn.bias", ""
        settings = {"domain": "com.microsoft", "num_heads": heads, "unidirectional": 1}
        attended = op("Attention", *inputs, f"past_{layer}", more_outputs=(f"present_{layer}",), **settings)
        x = op("Add", x, dense(attended, f"{block}.attn.c_proj"))
        hidden = op("MatMul", norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc.weight")
        hidden = op("FastGelu", hidden, f"{block}.mlp.c_fc.bias", domain="com.microsoft")
        x = op("Add", x, dense(hidden, f"{block}.mlp.c_proj"))
    nodes.append(helper.make_node("MatMul", [norm(op("Gather", x, "last", axis=1), "ln_f"), "output"], ["logits"]))

    def floats(name: str, *shape: object) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    constants = {**weights, "output": weights["wte.weight"].T, "last": np.array(-1)}
    graph = helper.make_graph(
        nodes,
        "gpt2",
        [helper.make_tensor_value_info(name, TensorProto.INT32, ["rows", "new"]) for name in ("tokens", "positions")]
        + [floats(f"past_{layer}", 2, "rows", heads, "past", width // heads) for layer in layers],
        [floats("logits", "rows", config["vocab_size"])]
        + [floats(f"present_{layer}", 2, "rows", heads, "all", width // heads) for layer in layers],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
