"""`Session.save` and `Session.restore`."""

import contextlib
import ctypes
import dataclasses
import os
from pathlib import Path

from aiotf._core.job import Job
from aiotf._loading.checkpoint_files import prefix_of, reading_variables, require_checkpoint, with_ending
from aiotf._platform.files import sync_folder
from aiotf._saving.folders import partial_folder, prepare_to_move
from aiotf._saving.saver import RESTORE, SAVE, require_local_session, run_saver, with_values
from aiotf._saving.state import Entry, StateNode, find_state
from aiotf._session.native_session import NativeSession
from aiotf._util.checks import is_file, is_folder, unreadable
from aiotf._util.messages import shape_text, suggestion
from aiotf._values.dtypes import DType
from aiotf.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from aiotf.native import Handle, call, without_gil

_ENDINGS = (".data-00000-of-00001", ".index")  # in the order in which they are moved, since readers go by the index
_NEW = ".new"


def save_checkpoint(job: Job, runtime: NativeSession, prefix: Path) -> None:
    states = _changeable_state(runtime)
    with partial_folder(prefix) as folder, contextlib.ExitStack() as until_in_place:
        if is_folder(prefix):
            raise InvalidArgumentError(
                f"It is a folder. Give a prefix for the files' names, such as {prefix / 'model'}."
            )
        with runtime.write_gate.alone(job) as writes:
            until_in_place.enter_context(runtime.checkpoint_lock)
            ready = with_values(job, runtime, states)
            storages = {state.storage for state in ready}
            if lacking := [
                state for state in states if state.storage not in storages and not (state.optional and ready)
            ]:
                raise FailedPreconditionError(f"The {lacking[0]} has no value yet. Run its initializer first.")
            run_saver(job, runtime, ready, SAVE, folder / "checkpoint")
        prepare_to_move(job, folder)
        _finish_replacing(prefix)
        for ending in _ENDINGS:
            os.replace(folder / f"checkpoint{ending}", with_ending(prefix, ending + _NEW))
        sync_folder(prefix.parent)
        _finish_replacing(prefix)
    runtime.write_gate.mark_saved(writes)


def _finish_replacing(prefix: Path) -> None:
    """Two files cannot be replaced in one step, so both first wait beside the old ones, with ".new" after their names.

    Until PREFIX.index.new appears, the old checkpoint is whole. From then on the new one is, and after a crash the next
    save or restore makes the renames that are left.
    """
    if is_file(with_ending(prefix, ".index" + _NEW)):
        for ending in _ENDINGS:
            with contextlib.suppress(FileNotFoundError):
                os.replace(with_ending(prefix, ending + _NEW), with_ending(prefix, ending))


def restore_checkpoint(job: Job, runtime: NativeSession, path: Path) -> None:
    states = _changeable_state(runtime)
    pool, lifetime = runtime.pool, runtime.lifetime

    def busy_jobs() -> set[Job]:
        return {each for each in pool.running - pool.blocked if lifetime in (each.owner, each.owner.parent)}

    try:
        _finish_replacing(prefix_of(path))
        prefix = require_checkpoint(path)
        with reading_variables(prefix):
            stored = _read_index(prefix)
            matched = [found for state in states if (found := _match(state, stored, prefix))]
            if not matched:
                raise NotFoundError(f"The checkpoint {prefix} lacks the {states[0]}.")
            with runtime.write_gate.alone(job, busy_jobs), runtime.checkpoint_lock:
                run_saver(job, runtime, matched, RESTORE, prefix)
                runtime.was_restored = True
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
    if len({(stored[entry.key].shape or ())[:1] for entry in entries}) > 1:
        raise InvalidArgumentError(f"The checkpoint {prefix} has unequal numbers of keys and values for the {state}.")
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
