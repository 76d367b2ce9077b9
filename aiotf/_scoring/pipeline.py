"""Takes blocks from a reader through the model to the output, and saves the progress as it goes."""

import asyncio
import bisect
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import anyio

from aiotf import Error, Executor
from aiotf._platform import monotonic
from aiotf._scoring.checkpoint import Progress
from aiotf._scoring.output import FileOutput, StreamOutput
from aiotf._scoring.records import Columns, Results, RowBatch, Work
from aiotf._scoring.scorer import Scorer
from aiotf._scoring.write import Writer
from aiotf._util.terminal import one_line
from aiotf.errors import InvalidArgumentError

# Results are written at the end of a block, and sooner if they take this long or grow this large.
_WRITE_SECONDS = 0.2
_WRITE_BYTES = 2 << 20
_SAVE_SECONDS = 1.0

# Shows the job's progress as it is now. It takes the expected number of records in all, if that is known.
ShowProgress = Callable[[int | None], None]


@dataclass
class Pipeline:
    scorer: Scorer
    writer: Writer
    output: StreamOutput | FileOutput
    progress: Progress  # It matches the output at every `await`, so a cancelled job can save it.
    records_errors: bool
    show: ShowProgress
    _saved_at: float = -math.inf

    async def run(self, work: Iterator[Work]) -> None:
        """The next block is read and checked while the model runs on this one."""
        self._threads = threads = Executor(workers=2)
        reading = asyncio.create_task(self._prepare(work))
        try:
            while (current := await reading) is not None:
                reading = asyncio.create_task(self._prepare(work))
                await self._score(*current)
        except asyncio.CancelledError:
            self.output.save(self.progress)
            raise
        finally:
            reading.cancel()
            with anyio.CancelScope() as scope:
                scope.cancel()  # Otherwise closing would wait for the reader, which a silent pipe may block for ever.
                await threads.aclose()
        self.output.save(self.progress)  # Making the output appear may fail, or be interrupted.

    async def _prepare(self, work: Iterator[Work]) -> tuple[Work, int, list[RowBatch]] | None:
        """The next block, the position at which the job stops or the block ends, and the calls up to there."""
        found = await self._threads.run(next, work, None)
        if found is None:
            return None
        block, start = found.block, found.start
        stop = len(block) if self.records_errors else min(block.errors, default=len(block))
        batches = [batch.only(slice(bisect.bisect_left(batch.rows, stop))) for batch in block.batches]
        return found, stop, await self.scorer.calls_for([batch for batch in batches if batch.rows], start)

    async def _score(self, work: Work, stop: int, calls: list[RowBatch]) -> None:
        block, start = work.block, work.start
        failure: type[Error] = InvalidArgumentError
        pending: list[Columns] = []
        size, since = 0, monotonic()
        async with contextlib.aclosing(self.scorer.score(calls)) as answers:
            async for rows, outputs in answers:
                if rows[-1] < start:
                    continue
                if not isinstance(outputs, Error):
                    written = bisect.bisect_left(rows, start)
                    pending.append({name: array[written:] for name, array in outputs.items()})
                    size += sum(array.nbytes for array in outputs.values())
                else:
                    block.errors[rows[0]] = str(outputs)
                    if not self.records_errors:
                        stop, failure = rows[0], type(outputs)
                        break
                if size >= _WRITE_BYTES or monotonic() - since >= _WRITE_SECONDS:
                    await self._write(work, range(start, rows[-1] + 1), pending)
                    start, pending, size, since = rows[-1] + 1, [], 0, monotonic()
        if start < stop:
            await self._write(work, range(start, stop), pending)
        if stop < len(block):
            raise failure(_describe(work, stop, names_file=True))

    async def _write(self, work: Work, rows: range, outputs: list[Columns]) -> None:
        block = work.block
        errors = {row - rows.start: _describe(work, row, work.is_one_of_many) for row in block.errors if row in rows}
        kept = {name: column[rows.start : rows.stop] for name, column in block.kept.items()}
        data = self.writer.encode(Results(len(rows), kept, outputs, errors))
        await self.output.append(data, self._threads)
        progress = self.progress
        progress.records += len(rows)
        progress.bad_records += len(errors)
        progress.bytes += len(data)
        progress.row_outputs = self.scorer.row_outputs
        self.show(work.total)
        if monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.output.save(progress)
            self._saved_at = monotonic()


def _describe(work: Work, row: int, names_file: bool) -> str:
    """A message may have several lines, or quote bytes that are not UTF-8, which no output could hold."""
    block, file = work.block, f"{work.file}, " * names_file
    return one_line(f"{file}{block.unit} {block.places[row]}: {block.errors[row]}")
