"""`aiotf show`."""

import argparse
import asyncio
import io
import sys
import textwrap

from aiotf import Error
from aiotf._cli.opening import open_model
from aiotf._model.lookup import find_signature
from aiotf._util.terminal import one_line
from aiotf.errors import FailedPreconditionError, UnimplementedError

SUMMARY = "List a model's tags and signatures, and say what would keep it from running."


def add_flags(parser: argparse.ArgumentParser) -> None:
    """It has only those of every command."""


def run(flags: argparse.Namespace) -> int:
    # On Windows, a pipe or a file gets a code page that lacks most of the world's letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    diagnoses = asyncio.run(_show(flags))
    for diagnosis in diagnoses:
        print(f"\ndiagnosis: {one_line(str(diagnosis))}")
    return 1 if diagnoses else 0


async def _show(flags: argparse.Namespace) -> list[Error]:
    diagnoses: list[Error] = []
    try:
        model = await open_model(flags)
    except (FailedPreconditionError, UnimplementedError) as refusal:
        diagnoses.append(refusal)
        model = await open_model(flags, diagnose=False)
    async with model:
        print(f"model: {one_line(str(model.path))}\ntags: {one_line(', '.join(sorted(model.tags)))}")
        if not model.signatures:
            print("\nno signatures")
        for name, signature in model.signatures.items():
            method = f" ({signature.method_name})" if signature.method_name else ""
            print(f"\nsignature {one_line(name + method)}")
            print(textwrap.indent(str(signature), "  "))
            try:
                find_signature(model, name)
            except Error as diagnosis:
                diagnoses.append(diagnosis)
    return diagnoses
