"""Parses the command line. Each command's module has its `SUMMARY`, its `add_flags` and its `run`."""

import argparse
from typing import NoReturn

from aiotf._cli import convert, opening, predict, serve, show
from aiotf._util.terminal import one_line

_COMMANDS = {"show": show, "predict": predict, "serve": serve, "convert": convert}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"aiotf: {one_line(message)}. See `{self.prog} --help`.\n")


def parse_arguments() -> argparse.Namespace:
    """`run` is the function to call with the rest."""
    parser = _Parser(prog="aiotf", description="Inspect, run and serve TensorFlow SavedModels.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="{" + ",".join(_COMMANDS) + "}")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        command.set_defaults(run=module.run)
        opening.add_flags(command, model_is_optional=module is serve)
        module.add_flags(command)
    return parser.parse_args()
