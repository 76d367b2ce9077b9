"""The progress file, from which `--resume` continues a job. docs/predict.md describes the format."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotf._loading.remote_models import list_model_files
from aiotf._loading.urls import Url
from aiotf._scoring.read.dataset import DataSet
from aiotf._scoring.read.listing import files_in
from aiotf.errors import FailedPreconditionError

# Version 2 has the same keys and `partitions`. It marks a job whose records were read by today's rules.
VERSION = 2
# These say where things are, or how to start, and change no result.
_FREE_FLAGS = ("path", "source", "output", "resume")
_MODEL_FILES = ("saved_model.pb", "variables/", "assets/")
_START_OVER = "Leave out --resume to start over."


@dataclass(frozen=True)
class Identity:
    """What must stay the same between the runs of one job."""

    input: str
    model: str
    flags: Mapping[str, Any]
    partitions: str

    @classmethod
    def of(cls, data: DataSet, model: Path, flags: Mapping[str, Any]) -> "Identity":
        """A flag that is off is left out, so that a later release can add flags and still resume this job.

        For that, a new flag's default must be None or False.
        """
        given = {
            name: value
            for name, value in json.loads(json.dumps(flags, default=str)).items()
            if name not in _FREE_FLAGS and value not in (None, False, [], {})
        }
        first = data.paths[0]
        if len(data.paths) == 1:
            inputs = _fingerprint(first, data.folders.get(first) or [""])
        else:
            files = [
                os.path.join(path, name) if name else path
                for path in data.paths
                for name in data.folders.get(path, [""])
            ]
            inputs = _fingerprint("", files)
        partitions = hashlib.sha256(json.dumps([part.partition for part in data.parts]).encode()).hexdigest()
        return cls(inputs, _model_fingerprint(model), given, partitions)


@dataclass
class Progress:
    records: int = 0  # written, the bad ones included
    bad_records: int = 0
    bytes: int = 0  # of the partial file, which may be longer after a crash
    row_outputs: list[str] | None = None


def serialize(identity: Identity, progress: Progress) -> bytes:
    fields = {"version": VERSION, **dataclasses.asdict(identity), **dataclasses.asdict(progress)}
    return json.dumps(fields, indent=1).encode() + b"\n"


def read(path: Path, identity: Identity) -> tuple[Progress, int]:
    """The progress and the file's version. It refuses the progress of another job."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] not in (1, VERSION):
            raise FailedPreconditionError(f"Cannot resume: {path} is from a later release of aiotf. {_START_OVER}")
        partitions = identity.partitions if fields["version"] == 1 else fields["partitions"]
        stored = Identity(fields["input"], fields["model"], dict(fields["flags"]), partitions)
        progress = Progress(fields["records"], fields["bad_records"], fields["bytes"], fields["row_outputs"])
        if not all(type(count) is int and count >= 0 for count in dataclasses.astuple(progress)[:3]):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise FailedPreconditionError(f"Cannot resume: {path} is damaged. {_START_OVER}") from None
    changed = [f"the {name}" for name in ("input", "model") if getattr(stored, name) != getattr(identity, name)]
    if not changed and stored.partitions != identity.partitions:
        changed.append("the columns in the names of the input's folders")
    changed += [
        f"--{name.replace('_', '-')} (it was {json.dumps(stored.flags[name]) if name in stored.flags else 'not given'})"
        for name in sorted({*stored.flags, *identity.flags})
        if stored.flags.get(name) != identity.flags.get(name)
    ]
    if changed:
        raise FailedPreconditionError(f"Cannot resume, since {' and '.join(changed)} changed. {_START_OVER}")
    return progress, fields["version"]


def _model_fingerprint(model: Path) -> str:
    if isinstance(model, Url):
        stored = sorted((str(file.url), file.size, file.revision) for file in list_model_files(model))
        return hashlib.sha256(json.dumps(stored).encode()).hexdigest()
    # The input and the output may lie in the model's folder, whose other files are none of the model's.
    names = [name for name in files_in(str(model)) if name.startswith(_MODEL_FILES)] if model.is_dir() else [""]
    return _fingerprint(str(model), names)


def _fingerprint(folder: str, names: Iterable[str]) -> str:
    """It hashes names, sizes and times, since reading the contents could take as long as the job."""
    digest = hashlib.sha256()
    for name in names:
        path = Path(folder, name)
        status = path.stat() if path.exists() else path.lstat()
        digest.update(b"%b\0%d\0%d\0" % (os.fsencode(name), status.st_size, status.st_mtime_ns))
    return digest.hexdigest()
