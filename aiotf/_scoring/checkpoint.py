"""The progress file, from which `--resume` continues a job. docs/predict.md describes the format."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotf._scoring.read.source import InputFile, files_in
from aiotf.errors import FailedPreconditionError

VERSION = 1
# These say where things are, or how to start, and change no result.
_FREE_FLAGS = ("path", "source", "output", "resume")
_MODEL_FILES = ("saved_model.pb", f"variables{os.sep}", f"assets{os.sep}")
_START_OVER = "Leave out --resume to start over."


@dataclass(frozen=True)
class Identity:
    """What must stay the same between the runs of one job."""

    input: str
    model: str
    flags: Mapping[str, Any]

    @classmethod
    def of(cls, source: InputFile, model: Path, flags: Mapping[str, Any]) -> "Identity":
        """A flag that is off is left out, so that a later release can add flags and still resume this job.

        For that, a new flag's default must be None or False.
        """
        given = {
            name: value
            for name, value in json.loads(json.dumps(flags, default=str)).items()
            if name not in _FREE_FLAGS and value not in (None, False, [], {})
        }
        # The input and the output may lie in the model's folder, whose other files are none of the model's.
        names = [name for name in files_in(str(model)) if name.startswith(_MODEL_FILES)] if model.is_dir() else [""]
        inputs = _fingerprint(source.label, source.files) if source.files else _digest([("", source.status())])
        return cls(inputs, _fingerprint(str(model), names), given)


@dataclass
class Progress:
    records: int = 0  # written, the bad ones included
    bad_records: int = 0
    bytes: int = 0  # of the partial file, which may be longer after a crash
    row_outputs: list[str] | None = None


def serialize(identity: Identity, progress: Progress) -> bytes:
    fields = {"version": VERSION, **dataclasses.asdict(identity), **dataclasses.asdict(progress)}
    return json.dumps(fields, indent=1).encode() + b"\n"


def read(path: Path, identity: Identity) -> Progress:
    """Refuses the progress of another job."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] != VERSION:
            raise FailedPreconditionError(f"Cannot resume: {path} is from a later release of aiotf. {_START_OVER}")
        stored = Identity(fields["input"], fields["model"], dict(fields["flags"]))
        progress = Progress(fields["records"], fields["bad_records"], fields["bytes"], fields["row_outputs"])
        if not all(type(count) is int and count >= 0 for count in dataclasses.astuple(progress)[:3]):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise FailedPreconditionError(f"Cannot resume: {path} is damaged. {_START_OVER}") from None
    changed = [f"the {name}" for name in ("input", "model") if getattr(stored, name) != getattr(identity, name)]
    changed += [
        f"--{name.replace('_', '-')} (it was {json.dumps(stored.flags[name]) if name in stored.flags else 'not given'})"
        for name in sorted({*stored.flags, *identity.flags})
        if stored.flags.get(name) != identity.flags.get(name)
    ]
    if changed:
        raise FailedPreconditionError(f"Cannot resume, since {' and '.join(changed)} changed. {_START_OVER}")
    return progress


def _fingerprint(folder: str, names: Iterable[str]) -> str:
    def status(path: Path) -> os.stat_result:
        return path.stat() if path.exists() else path.lstat()

    return _digest((name, status(Path(folder, name))) for name in names)


def _digest(files: Iterable[tuple[str, os.stat_result]]) -> str:
    """It hashes names, sizes and times, since reading the contents could take as long as the job."""
    digest = hashlib.sha256()
    for name, status in files:
        digest.update(b"%b\0%d\0%d\0" % (os.fsencode(name), status.st_size, status.st_mtime_ns))
    return digest.hexdigest()
