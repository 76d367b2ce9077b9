"""One scoring job: how its flags put a reader, the model and a writer together."""

import argparse
import asyncio
import contextlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from aiotf import Batching, Model, Signature
from aiotf._formats.json_tensors import brief, require_input
from aiotf._model.lookup import find_signature
from aiotf._scoring import write
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.checkpoint import VERSION, Identity, Progress
from aiotf._scoring.examples import parsed_features
from aiotf._scoring.notices import Notices
from aiotf._scoring.output import is_stream, open_output
from aiotf._scoring.pipeline import Pipeline, ShowProgress
from aiotf._scoring.read.dataset import DataSet
from aiotf._scoring.records import ResultNames
from aiotf._scoring.scorer import USUAL_BATCH_SIZE, Scorer, default_batch_size
from aiotf.errors import InvalidArgumentError

_logger = logging.getLogger("aiotf")


class ScoringJob(contextlib.ExitStack):
    """It lists the input and opens the output at once, so that a mistyped name does not wait for TensorFlow to load.

    Inside a `with` block, load the model with `batching` and without optimizing it, await `score`, and then call
    `output.finish`, which blocks.
    `chosen` and `pads` are the values of --input and --pad, by name.
    """

    def __init__(self, flags: argparse.Namespace, chosen: Mapping[str, list[str]], pads: Mapping[str, Any]) -> None:
        super().__init__()
        self._flags, self._chosen, self._pads = flags, chosen, pads
        output_format = write.format_of(flags.output)
        self._data = DataSet(flags)
        self._keep = _fields_to_keep(flags, "files" in self._data.formats, output_format)
        self._make_writer = write.writer_of(output_format)
        self.batching = None
        if pads or flags.assume_independent:
            most = flags.max_batch_size or USUAL_BATCH_SIZE
            self.batching = Batching(most, pad_values=pads, assume_independent=flags.assume_independent)
        self._is_resumable = self._data.can_be_read_again and not is_stream(flags.output)
        self._check_files()
        self.output = self.enter_context(open_output(flags.output))
        self.callback(self._data.close)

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
        identity = Identity.of(self._data, model.path, vars(flags)) if self._is_resumable else None
        progress = await self._saved_progress(identity, binder) if identity and flags.resume else Progress()
        self.output.start(writer, identity, progress)
        precision = flags.precision or ("float32" if flags.optimize else None)
        scorer = Scorer(model, name, size, bool(self._pads), progress.row_outputs, precision)
        with progress_bar(progress) as show:
            pipeline = Pipeline(scorer, writer, self.output, progress, records_errors, show)
            await pipeline.run(self._data.work(binder, progress.records, Notices()))
        return progress

    async def _saved_progress(self, identity: Identity, binder: FieldBinder) -> Progress:
        """Version 1's records are read again, without the model, to see whether today's rules read them differently."""
        progress, version = self.output.saved(identity) or (Progress(), VERSION)
        if version == VERSION:
            return progress
        notices, count = Notices(is_silent=True), 0
        with contextlib.closing(self._data.work(binder, 0, notices)) as blocks:
            while count < progress.records and not notices.correction and (work := next(blocks, None)):
                count += len(work.block)
                await asyncio.sleep(0)  # Ctrl-C lands here.
        if not notices.correction:
            return progress
        _logger.warning("The job starts again. An earlier release began it, and %s.", notices.correction)
        return Progress()

    def _check_files(self) -> None:
        output = self._flags.output or "-"
        if not is_stream(output) and os.path.exists(output):
            status, named = os.stat(output), [path for path in self._data.paths if path != "-"]
            inputs = *(part.status for part in self._data.parts), *map(os.stat, named)
            if any(os.path.samestat(status, other) for other in inputs):
                raise InvalidArgumentError(f"The output {output} would replace the input. Give it another name.")
        if output == "-":
            with contextlib.suppress(AttributeError, OSError):  # Standard output may be closed.
                status = os.fstat(sys.stdout.fileno())
                if any(not part.is_pipe and os.path.samestat(status, part.status) for part in self._data.parts):
                    raise InvalidArgumentError("Standard output goes to a file of the input. Name the output with -o.")
        if self._flags.resume and not self._is_resumable:
            raise InvalidArgumentError("--resume needs files or folders as the input, and a file after -o.")


def _fields_to_keep(flags: argparse.Namespace, is_files: bool, output_format: str) -> list[str]:
    if output_format in write.ARRAY_FORMATS:
        if flags.keep or flags.on_error == "record":
            flag = "--keep" if flags.keep else "--on-error record"
            raise InvalidArgumentError(f"{flag} needs an output with named columns: .jsonl, .csv or .parquet.")
        return []
    return list(dict.fromkeys(flags.keep or (["path"] if is_files else [])))


def _result_names(keep: list[str], signature: Signature, records_errors: bool) -> ResultNames:
    names = ResultNames(keep, list(signature.outputs), "error" if records_errors else None)
    if twice := [name for name, count in Counter(names.all).items() if count > 1]:
        flag = "--keep" if twice[0] in keep else "--on-error record"
        raise InvalidArgumentError(f"With {flag}, two columns of the output would be named {brief(twice[0])}.")
    return names
