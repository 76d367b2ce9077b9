"""`aiotf predict`: its flags, and what it prints. `_scoring` does the work."""

import argparse
import contextlib
import functools
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aiotf._cli import flag_types
from aiotf._cli.interrupts import run_cancelling_on_signals
from aiotf._cli.opening import open_model
from aiotf._scoring.checkpoint import Progress
from aiotf._scoring.job import ScoringJob
from aiotf._scoring.pipeline import ShowProgress
from aiotf._scoring.read import FORMATS
from aiotf._util.messages import listing
from aiotf._util.terminal import say
from aiotf.errors import InvalidArgumentError

SUMMARY = "Run a model on every record of some files, and write the results in order."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="INPUT", nargs="+", help="files, folders of files, or - for standard input")
    add("-o", "--output", help="a .jsonl, .csv, .tsv, .parquet, .npy or .npz file (default: JSON Lines, printed)")
    add("--format", choices=list(FORMATS), help="of INPUT, or of the parts in its folder (default: by the suffix)")
    add("--encoding", type=_encoding, help="of text, such as cp1252 or utf-16 (default: utf-8)")
    add("--columns", metavar="A,B", type=flag_types.names, help="the names of the columns of a CSV with no header")
    explanation = "a CSV's decimal mark, . or , (default: . or else, between semicolons, what the numbers show)"
    add("--decimal", choices=[".", ","], metavar="MARK", help=explanation)
    explanation = 'whether a cell that starts with " is quoted (default: it is, unless a row of TSV shows otherwise)'
    add("--quoting", choices=["csv", "none"], help=explanation)
    add("--signature", metavar="NAME", help="default: serving_default, or the only one")
    pairs: dict[str, Any] = {"action": "append", "type": flag_types.assignment, "default": []}
    add("--input", metavar="NAME=A,B", **pairs, help="the columns that feed an input (default: the one of its name)")
    add("--keep", metavar="A,B", action="extend", type=flag_types.names, help="columns to copy to the output")
    add("--pad", metavar="NAME=VALUE", **pairs, help="batch an input's different lengths, by padding with VALUE")
    explanation = "the most records in one run (default: 64, or 1024 small ones)"
    add("--max-batch-size", metavar="N", type=flag_types.count, help=explanation)
    add("--assume-independent", action="store_true", help="batch records without checking that it changes no answer")
    add("--on-error", choices=["stop", "record"], default="stop", help="what to do at a bad record (default: stop)")
    add("--resume", action="store_true", help="continue the job that was writing OUTPUT, if there is one")


def run(flags: argparse.Namespace) -> int:
    async def score() -> Progress:
        # Results that scroll by on the terminal are progress enough.
        shows_bar = sys.stderr.isatty() and not job.output.is_terminal
        # The job optimizes the model itself, once it has read records to check the result on.
        plain = argparse.Namespace(**vars(flags) | {"optimize": False, "precision": None})
        async with await open_model(plain, batching=job.batching) as model:
            return await job.score(model, functools.partial(_progress_bar, shows_bar))

    chosen = {name: flag_types.names(columns) for name, columns in _once_each(flags.input, "--input").items()}
    pad_values = {name: _pad_value(text) for name, text in _once_each(flags.pad, "--pad").items()}
    with _showing_warnings(), ScoringJob(flags, chosen, pad_values) as job:
        try:
            progress = run_cancelling_on_signals(score)
            job.output.finish()
        except (KeyboardInterrupt, OSError):
            if job.output.saved_records:
                say(f"{job.output.saved_records:,} records are saved. Add --resume to continue from there.")
            raise
    if flags.on_error == "record":
        say(f"{progress.bad_records:,} of {progress.records:,} records were bad.")
    return int(0 < progress.records == progress.bad_records)


@contextlib.contextmanager
def _progress_bar(visible: bool, progress: Progress) -> Iterator[ShowProgress]:
    if not visible:
        yield lambda total: None
        return
    from tqdm import tqdm  # A run with no terminal need not wait for this import.

    with tqdm(unit=" records", initial=progress.records, miniters=1) as bar:

        def show(total: int | None) -> None:
            bar.total = total
            bar.set_postfix_str(f"{progress.bad_records:,} bad", refresh=False)
            bar.update(progress.records - bar.n)

        yield show


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A warning that names an argument of the Python API has a second wording, which names the flag.
        say(getattr(record, "for_command_line", None) or record.getMessage())


@contextlib.contextmanager
def _showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("aiotf"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as cp1252 or utf-16") from None
    return name


def _once_each(pairs: list[tuple[str, str]], flag: str) -> dict[str, str]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise InvalidArgumentError(f"{flag} names {listing(twice)} twice.")
    return dict(pairs)


def _pad_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
