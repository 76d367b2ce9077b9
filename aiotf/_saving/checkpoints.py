"""`Session.save` and `Session.restore`."""

import ctypes
import dataclasses
import os
from pathlib import Path

from aiotf._core.job import Job
from aiotf._loading.checkpoint_files import reading_variables, require_checkpoint, with_ending
from aiotf._saving.folders import partial_folder, prepare_to_move
from aiotf._saving.saver import RESTORE, SAVE, require_local_session, run_saver, with_values
from aiotf._saving.state import Entry, StateNode, find_state
from aiotf._session.native_session import NativeSession
from aiotf._util.checks import is_folder, unreadable
from aiotf._util.messages import shape_text, suggestion
from aiotf._values.dtypes import DType
from aiotf.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from aiotf.native import Handle, call, without_gil


def save_checkpoint(job: Job, runtime: NativeSession, prefix: Path) -> None:
    states = _changeable_state(runtime)
    with partial_folder(prefix) as folder:
        if is_folder(prefix):
            raise InvalidArgumentError(
                f"It is a folder. Give a prefix for the files' names, such as {prefix / 'model'}."
            )
        with runtime.write_gate.alone(job) as writes:
            ready = with_values(job, runtime, states)
            storages = {state.storage for state in ready}
            if lacking := [
                state for state in states if state.storage not in storages and not (state.optional and ready)
            ]:
                raise FailedPreconditionError(f"The {lacking[0]} has no value yet. Run its initializer first.")
            run_saver(job, runtime, ready, SAVE, folder / "checkpoint")
        prepare_to_move(job, folder)
        # The index moves last, since readers go by it. The lock keeps two saves to one prefix from mixing their files.
        with runtime.lock:
            for file in sorted(folder.iterdir(), key=lambda file: file.suffix == ".index"):
                os.replace(file, with_ending(prefix, file.suffix))
    runtime.write_gate.mark_saved(writes)


def restore_checkpoint(job: Job, runtime: NativeSession, path: Path) -> None:
    states = _changeable_state(runtime)
    try:
        prefix = require_checkpoint(path)
        with reading_variables(prefix):
            stored = _read_index(prefix)
            matched = [found for state in states if (found := _match(state, stored, prefix))]
            if not matched:
                raise NotFoundError(f"The checkpoint {prefix} lacks the {states[0]}.")
            with runtime.write_gate.alone(job):
                run_saver(job, runtime, matched, RESTORE, prefix)
                runtime.write_gate.mark_saved()
    except (DataLossError, InvalidArgumentError, NotFoundError) as error:
        raise type(error)(f"Nothing was restored. {error}") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _changeable_state(runtime: NativeSession) -> list[StateNode]:
    require_local_session(runtime)
    runtime.open()
    if states := [state for state in find_state(runtime.graph) if not state.is_fixed_table]:
        return states
    raise FailedPreconditionError("The session's graph has no variable and no mutable table, so it has no checkpoint.")


def _match(state: StateNode, stored: dict[str, Entry], prefix: Path) -> StateNode | None:
    """`state` with the keys that the checkpoint has for it. None if it has none, and need not."""
    entries = []
    for entry in state.entries:
        found = stored.get(entry.key) or stored.get(entry.other_key)
        if found is None and state.optional:
            return None
        if found is None:
            hint = suggestion(entry.key, stored)
            raise NotFoundError(f"The checkpoint {prefix} lacks the {state}.{hint}")
        if found.dtype != entry.dtype or not _fits(found, entry):
            raise InvalidArgumentError(
                f"The {state} is {_describe(entry)}, but the checkpoint {prefix} has {_describe(found)} for it."
            )
        entries.append(entry._replace(key=found.key))
    return dataclasses.replace(state, entries=tuple(entries))


def _fits(stored: Entry, wanted: Entry) -> bool:
    sizes = stored.shape or ()
    return wanted.shape is None or (
        len(sizes) == len(wanted.shape)
        and all(size in (None, other) for size, other in zip(wanted.shape, sizes, strict=True))
    )


def _describe(entry: Entry) -> str:
    dtype = next((str(known) for known in DType if known == entry.dtype), f"type {entry.dtype}")
    return f"{dtype} {'of any shape' if entry.shape is None else shape_text(entry.shape)}"


def _read_index(prefix: Path) -> dict[str, Entry]:
    """The type and shape of each tensor in a checkpoint, by its key."""
    api, entries = without_gil, {}
    pointer = call(api.TF_NewCheckpointReader, os.fsencode(prefix))
    with Handle("checkpoint reader", pointer, api.TF_DeleteCheckpointReader) as reader:
        for index in range(api.TF_CheckpointReaderSize(reader)):
            name = api.TF_CheckpointReaderGetVariable(reader, index)
            sizes = (ctypes.c_int64 * api.TF_CheckpointReaderGetVariableNumDims(reader, name))()
            call(api.TF_CheckpointReaderGetVariableShape, reader, name, sizes, len(sizes))
            key = name.decode(errors="replace")
            entries[key] = Entry(key, api.TF_CheckpointReaderGetVariableDataType(reader, name), tuple(sizes))
    return entries
