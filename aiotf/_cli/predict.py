"""`aiotf predict`."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path

from aiotf import Model
from aiotf._cli.progress import progress_bar
from aiotf._cli.read_arrays import read_npy, read_npz
from aiotf._cli.read_lines import read_lines
from aiotf._cli.records import Columns, Records
from aiotf._cli.scoring import Scorer
from aiotf._cli.write import open_whole, write_lines, write_npy, write_npz
from aiotf._json_tensors import find_signature
from aiotf.errors import InvalidArgumentError

_READERS = {".npy": read_npy, ".npz": read_npz}
_WRITERS = {".npy": write_npy, ".npz": write_npz}
_JSON_LINES_SUFFIXES = ("", ".json", ".jsonl", ".ndjson", ".txt")


def predict(
    path: str, tags: str | None, source: str, output: str | None, signature: str | None, max_batch_size: int
) -> int:
    label = "standard input" if source == "-" else source
    output_suffix = Path(output or "").suffix.lower()
    if output_suffix not in (*_WRITERS, *_JSON_LINES_SUFFIXES):
        raise InvalidArgumentError(f"Cannot write a {output_suffix} file. Name the output .jsonl, .npy or .npz.")
    if output is not None and not os.path.basename(output):
        raise InvalidArgumentError(f"The output {output!r} names no file. Give one, such as results.jsonl.")
    if output and os.path.isfile(output) and os.path.samestat(_stat(source), os.stat(output)):
        raise InvalidArgumentError(f"The output {output} would replace the input. Give it another name.")
    read = _READERS.get(Path(source).suffix.lower(), read_lines)
    open_writer = _WRITERS.get(output_suffix, write_lines)

    async def run() -> None:
        async with await Model.load(path, tags=tags) as model:
            name, specs = find_signature(model, signature)
            # Results that scroll by on the terminal are progress enough.
            with (
                open_writer(sink, specs.outputs) as write,
                progress_bar(sys.stderr.isatty() and not sink.isatty()) as advance,
            ):

                def deliver(records: Records, outputs: Columns) -> None:
                    write(outputs, len(records))
                    advance(len(records), records.done)

                await Scorer(model, name, label, deliver).score(read(file, label, specs.inputs, max_batch_size))

    # The files first: a mistyped name should not wait for TensorFlow to load.
    with (
        contextlib.nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as file,
        open_whole(output) as sink,
    ):
        asyncio.run(run())
    return 0


def _stat(source: str) -> os.stat_result:
    return os.stat(sys.stdin.fileno() if source == "-" else source)
