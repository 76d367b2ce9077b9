"""`aiotf convert`."""

import argparse
import os

from aiotf._cli.interrupts import run_cancelling_on_signals
from aiotf._cli.opening import open_model
from aiotf.errors import AlreadyExistsError, InvalidArgumentError

SUMMARY = "Write a Keras file, a TF1 checkpoint, a frozen graph or a model at a URL as a local SavedModel."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the SavedModel to write, which must not exist yet")


def run(flags: argparse.Namespace) -> int:
    if flags.optimize or flags.precision == "bfloat16":
        raise InvalidArgumentError(
            "A model is saved as it was before optimizing. Optimize it when you serve or run it."
        )
    if os.path.lexists(flags.folder):  # said now, since opening the model may take minutes
        raise AlreadyExistsError(f"{flags.folder} exists, and a model is never saved over anything. Give a new folder.")

    async def convert() -> None:
        async with await open_model(flags) as model:
            await model.save(flags.folder)

    run_cancelling_on_signals(convert)
    return 0
