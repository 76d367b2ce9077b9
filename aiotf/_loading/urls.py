"""Where a model lies: a local path, or the URL of an object store."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotf._util.checks import require_path
from aiotf.errors import InvalidArgumentError

# `Path("s3://bucket")` has lost one slash. A scheme has two letters at least, so that "C:/models" is none.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://(.*)", re.DOTALL)
_URL_IN_A_PATH = re.compile(r"(s3|gs):[/\\](.*)", re.DOTALL)

if TYPE_CHECKING:
    _NativePath = Path
else:
    _NativePath = type(Path())  # before Python 3.12, `Path` itself cannot be subclassed


class Url(_NativePath):
    """Such as s3://bucket/model/3. It is a `Path`, since `model.path` is one, but only its name operations work."""

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    @property
    def key(self) -> str:
        """With its bucket before it, which is how fsspec names an object."""
        return "/".join(self.parts[1:])

    def __str__(self) -> str:
        has_scheme = self.parts and self.parts[0].endswith(":")  # which `relative_to` takes away
        return f"{self.scheme}://{self.key}" if has_scheme else super().__str__()


def require_location(name: str, path: Any) -> Path:
    """A `Url`, or else an absolute local path. It touches no file, so the loop may call it."""
    if isinstance(path, (str, os.PathLike)) and "\0" not in (text := os.fsdecode(path)):
        found = _URL.fullmatch(text) or (None if isinstance(path, str) else _URL_IN_A_PATH.fullmatch(text))
        if found:
            return Url(f"{found[1].lower()}:/{found[2]}")
    return require_path(name, path)


def require_local(name: str, path: Any) -> Path:
    """For what is never written to an object store, or read from one."""
    location = require_location(name, path)
    if isinstance(location, Url):
        raise InvalidArgumentError(f"{name} must be a local path, not the URL {location}. Copy the files yourself.")
    return location
