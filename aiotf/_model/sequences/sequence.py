"""The public face of a sequence."""

from typing import Any

from aiotf._core.lifetime import Closeable
from aiotf._core.lock import LOCK
from aiotf._core.wakeup import wait
from aiotf._model.call_info import Report
from aiotf._model.reloading import Versions
from aiotf._model.sequences.state_map import StateMap, require_state
from aiotf._model.sequences.turns import SequenceCall, SequenceLifetime, StateCopy
from aiotf._values.dtypes import Array


class Sequence(Closeable):
    """Calls of a model that pass state from one to the next. Get one from `Model.sequence`, and close it."""

    _lifetime: SequenceLifetime
    _model: object  # held so that the model is not dropped, and so closed, while the sequence is in use
    _report: Report | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Use `model.sequence(state=...)`.")

    @classmethod
    def _open(cls, model: object, versions: Versions, report: Report | None, state: Any) -> "Sequence":
        """A reload switches versions under LOCK too, so the version is either kept open by this, or never seen."""
        state = require_state(state)
        names = frozenset(state.items())
        sequence = cls.__new__(cls)
        sequence._model, sequence._report = model, report
        with LOCK:
            versions.require_open()
            versions.current.lifetime.require_open()
            if names not in versions.state_maps:
                versions.state_maps[names] = StateMap(versions.current, state, versions.settings.batching)
            sequence._lifetime = SequenceLifetime(versions, versions.state_maps[names])
            sequence._lifetime.open()
        return sequence

    async def predict(
        self, inputs: Any = None, *, signature: str | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """Take one step: `Model.predict`, with the state fed to it and the state's outputs kept and not returned.

        inputs: as for `Model.predict`, without the state. A bare value will do if only one other input is needed.
            A part of the state that is given here replaces what is kept.
        signature: any of the model's. It is fed the parts of the state that it takes, and replaces those it gives.
        timeout: seconds from this call, including any wait for the sequence's earlier steps.

        Steps run in the order of their calls. If this raises anything, be that a cancellation, the state is what it
        was, and the step can be made again. It raises what `Model.predict` does.
        """
        lifetime = self._lifetime
        recorder = lifetime.versions.settings.recorder
        step = SequenceCall(lifetime, signature, inputs)
        try:
            await wait(step, timeout)
            outputs = step.commit()
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # for which `wait` has deferred it
                step.abandon()
            recorder.count_failure(error)
            if self._report is not None:
                self._report(step, error)
            raise
        recorder.count_success()
        if self._report is not None:
            self._report(step, None)
        return outputs

    async def state(self, *, timeout: float | None = None) -> dict[str, Array]:
        """Copies of what is kept, by input name, after the steps that were called before. At first there is nothing.

        Another sequence goes on from there if it is given them with the inputs of its first step.
        """
        job = StateCopy(self._lifetime)
        try:
            copies: dict[str, Array] = await wait(job, timeout)
        except GeneratorExit:  # the garbage collector is closing the coroutine, and `wait` has deferred the rest
            raise
        except BaseException:
            job.abandon()
            raise
        job.abandon()  # which ends its turn
        return copies

    async def aclose(self) -> None:
        """Refuse new steps, let accepted ones finish, then free the state. If cancelled, stop those steps instead.

        If the model has been reloaded, and nothing else uses this sequence's version, that is freed too.
        """
        await super().aclose()
        version = self._lifetime.version
        if version.closing and not (version.jobs or version.children):
            await version.wait_freed()

    def __repr__(self) -> str:
        lifetime = self._lifetime
        return f"<aiotf.Sequence kept={sorted(lifetime.kept)} {'closed' if lifetime.closing else 'open'}>"
