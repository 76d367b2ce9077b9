"""`aiotf predict`: its flags, and how they put a reader, the model and a writer together."""

import argparse
import contextlib
import json
import logging
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aiotf import Batching, Signature
from aiotf._cli import flag_types
from aiotf._cli.interrupts import run_cancelling_on_signals
from aiotf._cli.opening import open_model
from aiotf._cli.progress import progress_bar
from aiotf._formats.json_tensors import brief, find_signature, require_input
from aiotf._scoring import read, write
from aiotf._scoring.binding import Binder
from aiotf._scoring.checkpoint import Identity, Progress
from aiotf._scoring.examples import parsed_features
from aiotf._scoring.job import Job, Work, work_after
from aiotf._scoring.output import is_stream, open_output
from aiotf._scoring.read.source import Source, open_source
from aiotf._scoring.records import Layout
from aiotf._scoring.scoring import USUAL_BATCH_SIZE, Scorer, default_batch_size
from aiotf._util.terminal import say
from aiotf.errors import InvalidArgumentError

SUMMARY = "Run a model on every record of a file, and write the results in order."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="INPUT", help="a file, a folder of files, or - for standard input")
    add("-o", "--output", help="a .jsonl, .csv, .tsv, .parquet, .npy or .npz file (default: JSON Lines, printed)")
    add("--format", choices=list(read.FORMATS), help="of INPUT (default: by its suffix, or else jsonl)")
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
    input_format, output_format = read.format_of(flags.source, flags.format), write.format_of(flags.output)
    keep = _fields_to_keep(flags, input_format, output_format)
    chosen = {name: flag_types.names(columns) for name, columns in _once_each(flags.input, "--input").items()}
    pad_values = {name: _pad_value(text) for name, text in _once_each(flags.pad, "--pad").items()}
    batching = None
    if pad_values or flags.assume_independent:
        most = flags.max_batch_size or USUAL_BATCH_SIZE
        batching = Batching(most, pad_values=pad_values, assume_independent=flags.assume_independent)
    records_errors = flags.on_error == "record"
    reader, make_writer = read.reader_of(input_format), write.writer_of(output_format)

    def work(binder: Binder, written: int) -> Iterator[Work]:
        with read.naming(source):
            yield from work_after(reader(source, binder), written)

    async def score() -> Progress:
        async with await open_model(flags, batching=batching) as model:
            name, signature = find_signature(model, flags.signature)
            for padded in pad_values:
                require_input(padded, signature.inputs)
            size = batching.max_size if batching else flags.max_batch_size or default_batch_size(signature)
            binder = Binder(signature.inputs, parsed_features(model, signature), chosen, keep, size)
            writer = make_writer(_layout(keep, signature, records_errors), signature.outputs)
            identity = Identity.of(source, model.path, vars(flags)) if _is_resumable(source, flags.output) else None
            progress = output.start(writer, identity, flags.resume)
            scorer = Scorer(model, name, size, bool(pad_values), progress.row_outputs)
            # Results that scroll by on the terminal are progress enough.
            with progress_bar(sys.stderr.isatty() and not output.is_terminal, progress) as show:
                job = Job(source.label, scorer, writer, output, progress, records_errors, show)
                await job.run(work(binder, progress.records))
            return progress

    # The files first: a mistyped name should not wait for TensorFlow to load.
    with open_source(flags.source, flags.output) as source, _showing_warnings():
        _check_files(source, flags)
        with open_output(flags.output) as output:
            try:
                progress = run_cancelling_on_signals(score)
                output.finish()
            except KeyboardInterrupt:
                if output.saved_records:
                    say(f"{output.saved_records:,} records are saved. Add --resume to continue from there.")
                raise
    if records_errors:
        say(f"{progress.bad_records:,} of {progress.records:,} records were bad.")
    return int(0 < progress.records == progress.bad_records)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage().replace("Batching(assume_independent=True)", "--assume-independent"))


@contextlib.contextmanager
def _showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("aiotf"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _fields_to_keep(flags: argparse.Namespace, input_format: str, output_format: str) -> list[str]:
    if output_format in write.ARRAY_FORMATS:
        if flags.keep or flags.on_error == "record":
            flag = "--keep" if flags.keep else "--on-error record"
            raise InvalidArgumentError(f"{flag} needs an output with named columns: .jsonl, .csv or .parquet.")
        return []
    return list(dict.fromkeys(flags.keep or (["path"] if input_format == "files" else [])))


def _once_each(pairs: list[tuple[str, str]], flag: str) -> dict[str, str]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise InvalidArgumentError(f"{flag} names {brief(twice[0])} twice.")
    return dict(pairs)


def _pad_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _layout(keep: list[str], signature: Signature, records_errors: bool) -> Layout:
    layout = Layout(keep, list(signature.outputs), "error" if records_errors else None)
    if twice := [name for name, count in Counter(layout.names).items() if count > 1]:
        flag = "--keep" if twice[0] in keep else "--on-error record"
        raise InvalidArgumentError(f"With {flag}, two columns of the output would be named {brief(twice[0])}.")
    return layout


def _is_resumable(source: Source, output: str | None) -> bool:
    return source.path is not None and not source.is_pipe and not is_stream(output)


def _check_files(source: Source, flags: argparse.Namespace) -> None:
    status = source.status()
    is_file = stat.S_ISREG(status.st_mode) and not is_stream(flags.output) and os.path.exists(flags.output)
    if is_file and os.path.samestat(status, os.stat(flags.output)):
        raise InvalidArgumentError(f"The output {flags.output} would replace the input. Give it another name.")
    if flags.resume and not _is_resumable(source, flags.output):
        raise InvalidArgumentError("--resume needs a file or a folder as the input, and a file after -o.")
