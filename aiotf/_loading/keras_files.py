"""Exports a .keras or .h5 file as a SavedModel. That needs TensorFlow's Python, so a child process does it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from aiotf import errors
from aiotf._core.job import Job
from aiotf._platform import SPARED_CTRL_C

SUFFIXES = (".keras", ".h5", ".hdf5")

_SCRIPT = Path(__file__).with_name("keras_child.py")
_LOG_CHARACTERS_SHOWN = 500


def export_keras_file(job: Job, file: Path, scratch: Path) -> Path:
    """Returns the SavedModel's folder, which is in `scratch`. Stopping the job kills the child."""
    folder, refusal, log = scratch / "model", scratch / "refusal.json", scratch / "log"
    environment = {
        **os.environ,
        "KERAS_BACKEND": "tensorflow",
        # With a GPU in sight, the child would take its memory, and Keras would export ops that only a GPU runs.
        "CUDA_VISIBLE_DEVICES": "-1",
        **dict.fromkeys(("TMPDIR", "KERAS_HOME"), str(scratch)),  # so that whatever it leaves goes with that folder
    }
    command = [sys.executable, str(_SCRIPT), str(file), str(folder), str(refusal)]
    # The child exits when its stdin closes, so it cannot outlive this process. The terminal's Ctrl-C is for this
    # process to act on.
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, **SPARED_CTRL_C
        ) as child,
    ):
        if not job.on_stop(child.kill):
            child.kill()
        status = child.wait()
    if job.stopped:
        raise errors.ClosedError(f"Loading {file} was stopped.")
    if refusal.exists():
        error_class, cause = json.loads(refusal.read_text())
        raise getattr(errors, error_class)(f"Cannot open {file}. {cause}")
    if status:
        last_words = log.read_text(errors="replace").strip()[-_LOG_CHARACTERS_SHOWN:]
        raise errors.InternalError(f"Cannot open {file}. Keras's process ended with status {status}: {last_words!r}")
    return folder
