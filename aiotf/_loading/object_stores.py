"""Lists and reads the objects at s3:// and gs:// URLs, through fsspec. Each function blocks.

Requests run on fsspec's own event loop, and only the calling thread writes files. So a stopped job can cancel a
request that hangs, and can remove its folder without racing a write.
"""

import asyncio
import concurrent.futures
import functools
import importlib
import os
import threading
from collections import deque
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from aiotf._core.job import Job
from aiotf._loading.urls import Url
from aiotf._util.extras import needs_extra
from aiotf.errors import (
    ClosedError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs"}
# A client reads its endpoint and its keys from these variables once, so a change in one of them needs a new client.
_SETTINGS = ("AWS_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_")
_CHUNK_BYTES = 8 << 20
_CHUNKS_AT_ONCE = 4
_LONGEST_LOOK_SECONDS = 10  # for a request that belongs to no job, since nothing else could end it
_CLIENT_LOCK = threading.Lock()  # the clients' packages cannot be imported and set up by two threads at once


class StoredFile(NamedTuple):
    url: Url
    size: int
    revision: str  # it changes when the object is written with other contents


class FolderContents(NamedTuple):
    folders: list[Url]
    files: list[StoredFile]


def list_folder(url: Url, job: Job | None = None) -> FolderContents:
    """What lies directly in it, which is nothing if it is absent. An object's URL gives that object as a file."""
    client = _client(url)
    try:
        entries = _result(_submit(client, client._ls(url.key, detail=True)), url, job)
    except NotFoundError:
        entries = []
    folders = [Url(f"{url.scheme}:/{entry['name']}") for entry in entries if entry["type"] == "directory"]
    return FolderContents([folder for folder in folders if folder.parent == url], _files(url, entries))


def list_tree(url: Url, job: Job | None = None) -> list[StoredFile]:
    """Every object below it."""
    client = _client(url)
    entries = _result(_submit(client, client._find(url.key, detail=True)), url, job).values()
    files = _files(url, entries)
    # Some tools mark a folder by an empty object with its name.
    folders = {parent for file in files for parent in file.url.parents}
    return [file for file in files if file.url not in folders and file.url != url]


def download(job: Job, files: Iterable[StoredFile], base: Url, folder: Path) -> None:
    """Write each of `files` where it lies relative to `base`, but in `folder`."""
    pending: deque[tuple[concurrent.futures.Future[bytes], StoredFile, Path, int]] = deque()

    def write_oldest() -> None:
        request, file, path, size = pending.popleft()
        data = _result(request, file.url, job)
        if len(data) != size:
            raise UnavailableError(f"The download of {file.url} was cut short, or the object changed. Try again.")
        with path.open("ab") as local:
            local.write(data)

    try:
        for file in files:
            client, path = _client(file.url), _local_path(file.url, base, folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            for start in range(0, file.size, _CHUNK_BYTES):
                end = min(start + _CHUNK_BYTES, file.size)
                request = _submit(client, client._cat_file(file.url.key, start=start, end=end))
                pending.append((request, file, path, end - start))
                if len(pending) == _CHUNKS_AT_ONCE:
                    write_oldest()
        while pending:
            write_oldest()
    finally:
        for request, *_ in pending:
            request.cancel()


def _local_path(url: Url, base: Url, folder: Path) -> Path:
    """An object may have any name, and ".." in one would lead out of `folder`. So would a drive, on Windows."""
    parts = url.parts[len(base.parts) :]
    if not url.is_relative_to(base) or any(part == ".." or Path(part).anchor for part in parts):
        raise InvalidArgumentError(f"The object {str(url)!r} has a name that leads out of its folder. Remove it.")
    return folder.joinpath(*parts)


def _files(url: Url, entries: Iterable[dict[str, Any]]) -> list[StoredFile]:
    return sorted(
        StoredFile(
            Url(f"{url.scheme}:/{entry['name']}"), int(entry["size"]), entry.get("ETag") or entry.get("etag", "")
        )
        for entry in entries
        if entry["type"] == "file" and not entry["name"].endswith("/")
    )


def _client(url: Url) -> Any:
    if url.scheme not in _PACKAGES:
        raise NotFoundError(f"{url} is a URL, and only s3:// and gs:// are read. Download the model, or mount it.")
    if not url.key:
        raise NotFoundError(f"{url} names no bucket.")
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    with _CLIENT_LOCK:
        with needs_extra("cloud", f"Reading {url.scheme}://"):
            fsspec = importlib.import_module("fsspec")
            importlib.import_module(_PACKAGES[url.scheme])
        try:
            return _new_client(fsspec, url.scheme, os.getpid(), settings)
        except Exception as error:
            raise _as_error(url, error) from error


@functools.cache
def _new_client(fsspec: Any, scheme: str, *cache_key: object) -> Any:
    return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False)


def _submit(client: Any, request: Coroutine[Any, Any, Any]) -> "concurrent.futures.Future[Any]":
    return asyncio.run_coroutine_threadsafe(request, client.loop)


def _result(request: "concurrent.futures.Future[Any]", url: Url, job: Job | None) -> Any:
    try:
        if job is not None and not job.on_stop(request.cancel):
            request.cancel()
        return request.result(_LONGEST_LOOK_SECONDS if job is None else None)
    except concurrent.futures.CancelledError:
        raise ClosedError(f"Reading {url} was stopped.") from None
    except Exception as error:  # each client has classes of its own
        raise _as_error(url, error) from error
    finally:
        request.cancel()


def _as_error(url: Url, error: Exception) -> Error:
    cause = str(error).rstrip(".") or "the store does not answer"
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"Cannot read {url}: it does not exist.")
    # gcsfs gives a 401 as the `code` of its error, and a 403 as a plain OSError.
    is_refused = getattr(error, "code", None) == 401 or cause.startswith("Forbidden")
    if is_refused or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return PermissionDeniedError(f"Cannot read {url}: {cause}. Check the credentials that this process has.")
    return UnavailableError(f"Cannot read {url}: {cause}.")
