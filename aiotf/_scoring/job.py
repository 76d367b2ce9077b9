"""One scoring job: how its flags put a reader, the model and a writer together."""

import argparse
import contextlib
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aiotf import Batching, Model, Signature
from aiotf._formats.json_tensors import brief, require_input
from aiotf._model.lookup import find_signature
from aiotf._scoring import read, write
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.checkpoint import Identity, Progress
from aiotf._scoring.examples import parsed_features
from aiotf._scoring.output import is_stream, open_output
from aiotf._scoring.pipeline import Pipeline, ShowProgress, Work, work_after
from aiotf._scoring.read.source import open_source
from aiotf._scoring.records import ResultNames
from aiotf._scoring.scorer import USUAL_BATCH_SIZE, Scorer, default_batch_size
from aiotf.errors import InvalidArgumentError


class ScoringJob(contextlib.ExitStack):
    """It opens the input and the output at once, so that a mistyped name does not wait for TensorFlow to load.

    Inside a `with` block, load the model with `batching`, await `score`, and then call `output.finish`, which blocks.
    `chosen` and `pads` are the values of --input and --pad, by name.
    """

    def __init__(self, flags: argparse.Namespace, chosen: Mapping[str, list[str]], pads: Mapping[str, Any]) -> None:
        super().__init__()
        self._flags, self._chosen, self._pads = flags, chosen, pads
        input_format, output_format = read.format_of(flags.source, flags.format), write.format_of(flags.output)
        self._keep = _fields_to_keep(flags, input_format, output_format)
        self._reader, self._make_writer = read.reader_of(input_format), write.writer_of(output_format)
        self.batching = None
        if pads or flags.assume_independent:
            most = flags.max_batch_size or USUAL_BATCH_SIZE
            self.batching = Batching(most, pad_values=pads, assume_independent=flags.assume_independent)
        with contextlib.ExitStack() as stack:
            self._source = source = stack.enter_context(open_source(flags.source, flags.output))
            self._is_resumable = source.path is not None and not source.is_pipe and not is_stream(flags.output)
            self._check_files()
            self.output = stack.enter_context(open_output(flags.output))
            self.push(stack.pop_all())

    async def score(
        self, model: Model, progress_bar: Callable[[Progress], contextlib.AbstractContextManager[ShowProgress]]
    ) -> Progress:
        flags, records_errors = self._flags, self._flags.on_error == "record"
        name, signature = find_signature(model, flags.signature)
        for padded in self._pads:
            require_input(padded, signature.inputs)
        size = self.batching.max_size if self.batching else flags.max_batch_size or default_batch_size(signature)
        features = parsed_features(model, signature)
        binder = FieldBinder(signature.inputs, features, self._chosen, self._keep, size)
        writer = self._make_writer(_result_names(self._keep, signature, records_errors), signature.outputs)
        identity = Identity.of(self._source, model.path, vars(flags)) if self._is_resumable else None
        progress = self.output.start(writer, identity, flags.resume)
        scorer = Scorer(model, name, size, bool(self._pads), progress.row_outputs)
        with progress_bar(progress) as show:
            pipeline = Pipeline(self._source.label, scorer, writer, self.output, progress, records_errors, show)
            await pipeline.run(self._work(binder, progress.records))
        return progress

    def _work(self, binder: FieldBinder, written: int) -> Iterator[Work]:
        with read.naming(self._source):
            yield from work_after(self._reader(self._source, binder), written)

    def _check_files(self) -> None:
        output, status = self._flags.output or "-", self._source.status()
        is_file = stat.S_ISREG(status.st_mode) and not is_stream(output) and os.path.exists(output)
        if is_file and os.path.samestat(status, os.stat(output)):
            raise InvalidArgumentError(f"The output {output} would replace the input. Give it another name.")
        if self._flags.resume and not self._is_resumable:
            raise InvalidArgumentError("--resume needs a file or a folder as the input, and a file after -o.")


def _fields_to_keep(flags: argparse.Namespace, input_format: str, output_format: str) -> list[str]:
    if output_format in write.ARRAY_FORMATS:
        if flags.keep or flags.on_error == "record":
            flag = "--keep" if flags.keep else "--on-error record"
            raise InvalidArgumentError(f"{flag} needs an output with named columns: .jsonl, .csv or .parquet.")
        return []
    return list(dict.fromkeys(flags.keep or (["path"] if input_format == "files" else [])))


def _result_names(keep: list[str], signature: Signature, records_errors: bool) -> ResultNames:
    names = ResultNames(keep, list(signature.outputs), "error" if records_errors else None)
    if twice := [name for name, count in Counter(names.all).items() if count > 1]:
        flag = "--keep" if twice[0] in keep else "--on-error record"
        raise InvalidArgumentError(f"With {flag}, two columns of the output would be named {brief(twice[0])}.")
    return names
