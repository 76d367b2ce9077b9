"""`--workers`: a supervisor that keeps several serving processes alive, and adds up their metrics.

The supervisor loads no model. It has two pipes to each worker. On one the worker speaks first: that it is ready, why
it cannot start, or that it wants the metrics of all. On the other the supervisor asks for the worker's own.
"""

import contextlib
import enum
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from aiotf import Error
from aiotf._platform import ENDING_SIGNALS, monotonic
from aiotf.errors import UnavailableError
from aiotf.serving._app import App, create_app
from aiotf.serving._catalog.catalog import FileCatalog, Serving
from aiotf.serving._metrics import Samples, add_up, without_gauges
from aiotf.serving._process.server import FORCED_EXIT_STATUS, ProcessSettings, serve

logger = logging.getLogger("aiotf.serving")

_TICK_SECONDS = 0.1
_REPORT_SECONDS = 1.0  # how often reports are asked for in any case, and how long one is waited for
_LONGEST_RETRY_SECONDS = 30
_CLEAN_UP_SECONDS = 5


class _Signal(enum.Enum):
    READY = enum.auto()
    WANTS_METRICS = enum.auto()


class _Worker:
    """One worker process, as the supervisor sees it."""

    def __init__(self, arguments: tuple[Any, ...], failed_starts: int) -> None:
        self.failed_starts = failed_starts  # how many workers in a row ended here before they were ready
        self.is_ready = self.owes_report = False
        self.samples: Samples = {}
        self.failure = ""
        self.messages, their_messages = multiprocessing.Pipe()
        self.reports, their_reports = multiprocessing.Pipe()
        with their_messages, their_reports:
            self.process = multiprocessing.get_context("spawn").Process(
                target=_work, args=(*arguments, their_messages, their_reports)
            )
            self.process.start()


class Supervisor:
    def __init__(
        self, options: Mapping[str, Any], settings: ProcessSettings, set_up_logging: Callable[[], None]
    ) -> None:
        """`options` are the keywords of `create_app`."""
        self._options = dict(options)
        self._settings = settings
        self._set_up_logging = set_up_logging
        self._workers: list[_Worker] = []
        self._replacements: list[tuple[float, int]] = []  # when each is due, and its `failed_starts`
        self._ended: Samples = {}  # the last counts of workers that have died, kept so that no counter falls
        self._serving: Serving = {}
        self._signals: list[int] = []
        self._is_serving = self._is_draining = False
        self._next_reports = 0.0

    def run(self, count: int, on_ready: Callable[[], None]) -> int:
        """Keep `count` workers alive until a signal has ended them all, and return the exit status."""
        for number in ENDING_SIGNALS:
            signal.signal(number, lambda number, frame: self._signals.append(number))
        try:
            for _ in range(count):
                self._start(0)
            while self._workers or not self._is_draining:
                if signal.SIGINT in self._signals[1:]:
                    return FORCED_EXIT_STATUS
                if self._signals and not self._is_draining:
                    self._drain()
                self._attend()
                if not self._is_serving and not self._signals and all(worker.is_ready for worker in self._workers):
                    self._is_serving = True
                    on_ready()
            return 0
        except UnavailableError:  # One worker cannot start. The others get a moment to remove their downloads.
            self._drain()
            for worker in self._workers:
                worker.process.join(_CLEAN_UP_SECONDS)
            raise
        finally:
            for worker in self._workers:
                worker.process.kill()
                worker.process.join()

    def _start(self, failed_starts: int) -> None:
        if failed_starts and not any(worker.is_ready for worker in self._workers):
            self._serving = {}  # It may be those versions that cannot be loaded, and no worker is left to agree with.
        arguments = self._options, self._serving, self._settings, self._set_up_logging
        self._workers.append(_Worker(arguments, failed_starts))

    def _drain(self) -> None:
        self._is_draining = True
        self._replacements = []
        if self._settings.http is not None:
            self._settings.http.close()
        for worker in self._workers:
            worker.process.terminate()

    def _attend(self) -> None:
        by_pipe = {worker.messages: worker for worker in self._workers}
        for pipe in wait(list(by_pipe), _TICK_SECONDS):
            self._hear(by_pipe[pipe])  # type: ignore[index]
        for replacement in [each for each in self._replacements if each[0] <= monotonic()]:
            self._replacements.remove(replacement)
            self._take_reports()
            self._start(replacement[1])
        if monotonic() >= self._next_reports:
            self._take_reports()

    def _hear(self, worker: _Worker) -> None:
        try:
            message = worker.messages.recv()
            if message is _Signal.READY:
                worker.is_ready = True
            elif message is _Signal.WANTS_METRICS:
                self._take_reports()
                worker.messages.send(add_up([self._ended, *(each.samples for each in self._workers)]))
            else:
                worker.failure = message
        except (EOFError, OSError):
            self._bury(worker)

    def _bury(self, worker: _Worker) -> None:
        worker.process.join()
        worker.messages.close()
        worker.reports.close()
        self._workers.remove(worker)
        self._ended = add_up([self._ended, without_gauges(worker.samples)])
        if self._signals:
            return
        cause = worker.failure or f"Worker {worker.process.pid} ended with status {worker.process.exitcode}."
        if not self._is_serving:
            raise UnavailableError(cause)
        failed_starts = 0 if worker.is_ready else worker.failed_starts + 1
        delay = min(2**failed_starts - 1, _LONGEST_RETRY_SECONDS)
        logger.error("%s Another starts %s.", cause, f"in {delay} s" if delay else "now")
        self._replacements.append((monotonic() + delay, failed_starts))

    def _take_reports(self) -> None:
        """A worker that is slow to answer is counted by its last report. One that has died is noticed elsewhere."""
        self._next_reports = deadline = monotonic() + _REPORT_SECONDS
        ready = [worker for worker in self._workers if worker.is_ready]
        late = [worker for worker in ready if worker.owes_report]
        for worker in ready:
            if worker not in late:
                worker.owes_report = True
                with contextlib.suppress(OSError):
                    worker.reports.send(None)
        for worker in ready:
            with contextlib.suppress(EOFError, OSError):
                if worker.reports.poll(0 if worker in late else max(0, deadline - monotonic())):
                    worker.samples, self._serving, applied = worker.reports.recv()
                    worker.owes_report = False
                    # A replacement takes the others' config and versions. The files may hold what those refused.
                    self._options["model_config_file"] = applied


def _work(
    options: Mapping[str, Any],
    serving: Serving,
    settings: ProcessSettings,
    set_up_logging: Callable[[], None],
    messages: Connection,
    reports: Connection,
) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # a terminal's Ctrl-C is for the supervisor alone
    set_up_logging()
    asking = threading.Lock()

    def gather() -> Samples:
        with asking:
            messages.send(_Signal.WANTS_METRICS)
            samples: Samples = messages.recv()
            return samples

    try:
        app = create_app(**options)
        app._catalog.inherit(serving)
        app._catalog.metrics.gather = gather
        threading.Thread(target=_report, args=(app, reports), daemon=True).start()
        serve(app, settings, lambda addresses: messages.send(_Signal.READY))
    except Error as error:
        messages.send(str(error))


def _report(app: App, reports: Connection) -> None:
    catalog = app._catalog
    try:
        while True:
            reports.recv()
            applied = catalog.applied if isinstance(catalog, FileCatalog) else None
            reports.send((catalog.metrics.samples(), catalog.serving(), applied))
    except (EOFError, OSError):  # the supervisor was killed, and nobody else would end this process
        os.kill(os.getpid(), signal.SIGTERM)
