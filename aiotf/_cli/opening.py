"""The flags that say how to open a model, which every command has."""

import argparse
import json
from typing import Any

from aiotf import Model
from aiotf.errors import InvalidArgumentError


def add_flags(parser: argparse.ArgumentParser, model_is_optional: bool) -> None:
    kinds = "a SavedModel, a folder of numbered versions, a Keras file, a frozen graph or a TF1 checkpoint"
    parser.add_argument(
        "path",
        metavar="MODEL",
        nargs="?" if model_is_optional else None,
        help=f"{kinds}, as a path or an s3:// or gs:// URL",
    )
    add = parser.add_argument_group("opening the model").add_argument
    add("--tags", help="the meta graph's tags, with commas, or '' for none (default: the one that serves)")
    add("--op-library", metavar="LIBRARY", action="append", help="a file or a package of custom ops; may be repeated")
    for flag, example in ("--inputs", "x=x:0"), ("--outputs", "y=y:0"):
        explanation = f"a frozen graph's or a checkpoint's {flag[2:]}, such as {example}; use commas or repeat the flag"
        add(flag, metavar="NAME=TENSOR", action="extend", type=_items, help=explanation)
    explanation = "make an input of such a graph optional, as in keep_prob=1.0; VALUE is JSON or text; may be repeated"
    add("--defaults", metavar="NAME=VALUE", action="append", help=explanation)
    add("--init", metavar="TARGET", action="extend", type=_items, help="a frozen graph's operations to run first")
    add("--optimize", action="store_true", help="freeze, fold and fuse: faster calls, for more memory and load time")
    explanation = "bfloat16 is faster still where the CPU has it, and less exact; it implies --optimize"
    add("--precision", choices=("float32", "bfloat16"), help=explanation)


def is_frozen_graph(flags: argparse.Namespace) -> bool:
    return any(given is not None for given in (flags.inputs, flags.outputs, flags.defaults, flags.init))


def load_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `Model.from_graph` if `is_frozen_graph`, and else for `Model.load`."""
    precision = flags.precision or "float32"
    options = {"op_libraries": flags.op_library or (), "optimize": flags.optimize, "precision": precision}
    if not is_frozen_graph(flags):
        return {**options, "tags": flags.tags}
    if flags.tags is not None:
        raise InvalidArgumentError("--tags is for a SavedModel, and --inputs, --outputs and --init for a frozen graph.")
    if not flags.outputs:
        raise InvalidArgumentError("A frozen graph or a checkpoint needs --outputs, such as --outputs y=y:0.")
    inputs, outputs = _by_name("--inputs", flags.inputs or []), _by_name("--outputs", flags.outputs)
    defaults = dict(map(_default, flags.defaults or ()))
    return {**options, "inputs": inputs, "outputs": outputs, "defaults": defaults, "init": flags.init or ()}


async def open_model(flags: argparse.Namespace, **settings: Any) -> Model:
    """`settings` are further keywords of `Model.load`."""
    if is_frozen_graph(flags):
        return await Model.from_graph(flags.path, **load_options(flags), **settings)
    return await Model.load(flags.path, **load_options(flags), **settings)


def _default(item: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in item.partition("="))
    if not equals:
        raise InvalidArgumentError(f"--defaults takes NAME=VALUE, such as keep_prob=1.0, not {item!r}.")
    try:
        return name, json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return name, text


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _by_name(flag: str, items: list[str]) -> dict[str, str]:
    """A tensor given with no name takes its operation's."""
    tensors: dict[str, str] = {}
    for item in items:
        name, _, tensor = (part.strip() for part in item.rpartition("="))
        name = name or tensor.partition(":")[0]
        if tensors.setdefault(name, tensor) != tensor:
            raise InvalidArgumentError(f"{flag} gives the name {name!r} to both {tensors[name]!r} and {tensor!r}.")
    return tensors
