"""The subcommands and their flags."""

import argparse
import math
from collections.abc import Callable
from typing import NoReturn

from aiotf._cli.predict import predict
from aiotf._cli.serve import serve
from aiotf._cli.show import show
from aiotf._cli.text import one_line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"aiotf: {one_line(message)}. See `{self.prog} --help`.\n")


def _number(kind: type, least: float, most: float, expected: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value: float = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return value

    return parse


def parse_arguments() -> argparse.Namespace:
    """`command` is the function to call, and the rest are its keywords."""
    parser = _Parser(prog="aiotf", description="Inspect, run and serve TensorFlow SavedModels.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="{show,predict,serve}")
    size = _number(int, 1, 2**31 - 1, "a whole number from 1 up")

    def command(function: Callable[..., int], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(function.__name__, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=function)
        subparser.add_argument("path", metavar="MODEL", help="a SavedModel, or a folder of numbered versions")
        subparser.add_argument("--tags", help="the meta graph's tags, with commas (default: the one that serves)")
        return subparser.add_argument

    command(show, "List a model's tags and signatures, and say what would keep it from running.")

    add = command(predict, "Run a model on every record of a file, and write the results in order.")
    add("source", metavar="INPUT", help="a .npy, .npz or JSON Lines file, or - for JSON Lines on standard input")
    add("-o", "--output", help="a .npy, .npz or JSON Lines file (default: JSON Lines on standard output)")
    add("--signature", metavar="NAME", help="default: serving_default, or the only one")
    add("--max-batch-size", metavar="N", type=size, default=64, help="the most records in one run (default: 64)")

    add = command(serve, "Serve a model over HTTP, with TensorFlow Serving's REST API.")
    add("--name", help="the model's name in URLs (default: its folder's)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    port = _number(int, 0, 65535, "a port from 0 to 65535")
    add("--port", type=port, default=8501, help="0 takes a free one (default: 8501)")
    add("--max-batch-size", metavar="N", type=size, help="join requests into runs of up to N rows (default: off)")
    seconds = _number(float, 0.001, 1e9, "a number of seconds from 0.001 up")
    add("--timeout", metavar="SECONDS", type=seconds, default=30.0, help="a request's deadline (default: 30)")
    return parser.parse_args()
