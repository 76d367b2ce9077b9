"""Finds a model and its versions in an object store, and downloads one. Each function blocks.

An outage or a refusal is raised as an `Error`, and never looks like an empty folder.
"""

from pathlib import Path

from aiotf._core.job import Job
from aiotf._loading.checkpoint_files import is_part_of_checkpoint, prefix_of
from aiotf._loading.model_files import GRAPH_FILE, MODEL_PARTS
from aiotf._loading.object_stores import StoredFile, download, list_folder, list_tree
from aiotf._loading.urls import Url
from aiotf._util.messages import listing
from aiotf.errors import NotFoundError, UnavailableError


def list_versions(base: Url, job: Job | None = None) -> list[Url]:
    """The numbered folders in `base`, highest first. A URL of a single model or file gives only itself."""
    folders, files = list_folder(base, job)
    if any(file.url == base for file in files if file.size):
        return [base.parent if base.name == GRAPH_FILE else base]
    if any(file.url == base / GRAPH_FILE for file in files):
        return [base]
    return sorted((url for url in folders if url.name.isdecimal()), key=lambda url: int(url.name), reverse=True)


def list_model_files(version: Url, job: Job | None = None) -> list[StoredFile]:
    """What a load of one of `list_versions` downloads. Two lists are equal only if none of that has changed."""
    folders, files = list_folder(version, job)
    if itself := [file for file in files if file.url == version and file.size]:
        return itself
    parts = [folder for folder in folders if folder.name in MODEL_PARTS]
    own = [file for file in files if file.url.parent == version and file.url.name in MODEL_PARTS and file.size]
    return own + [file for part in parts for file in list_tree(part, job)]


def download_model(job: Job, base: Url, scratch: Path) -> tuple[Url, Path]:
    """Download the highest version that holds a model, or the file that `base` is. Returns its URL and local path."""
    for version in list_versions(base, job):
        files = list_model_files(version, job)
        if any(file.url in (version, version / GRAPH_FILE) for file in files):
            # Not under its own name: TensorFlow would take a "[" or a "*" in that for a pattern.
            local = scratch / ("model" + (version.suffix if files[0].url == version else ""))
            download(job, files, version, local)
            _require_unchanged(version, files, list_model_files(version, job))
            return version, local
    folders, files = list_folder(base, job)
    if names := [url.name for url in (*folders, *(file.url for file in files)) if url != base]:
        raise NotFoundError(
            f"There is no model at {base}: it holds neither {GRAPH_FILE} nor numbered versions, but {listing(names)}."
        )
    raise NotFoundError(f"There is no model at {base}: nothing is stored there.")


def download_graph(job: Job, url: Url, scratch: Path) -> Path:
    """Download a GraphDef's file, or the files of a TF1 checkpoint. Returns the local path that stands for `url`."""

    def look() -> list[StoredFile]:
        files = [file for file in list_folder(url, job).files if file.url == url]
        if files and prefix_of(url) == url:
            return files
        beside = list_folder(url.parent, job).files if url.parent.key else []
        return [file for file in beside if is_part_of_checkpoint(file.url, prefix_of(url))]

    if not (files := look()):
        raise NotFoundError(f"There is no graph at {url}: no object has that name.")
    download(job, files, url.parent, scratch)
    _require_unchanged(url, files, look())
    return scratch / url.name


def _require_unchanged(url: Url, before: list[StoredFile], after: list[StoredFile]) -> None:
    """An upload during the download could have given us halves of two models."""
    if after != before:
        raise UnavailableError(f"{url} changed while it was being downloaded. Try again when its upload has ended.")
