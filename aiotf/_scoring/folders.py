"""Lists a folder's files."""

import os
from collections.abc import Iterator


def files_in(folder: str, below: str = "") -> Iterator[str]:
    """Their paths from `folder`, at any depth and in order of name. Hidden files and folders are left out.

    A link to a folder counts as a file, since following it might never end.
    """
    with os.scandir(os.path.join(folder, below)) as entries:
        found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    for name, is_folder in found:
        if not name.startswith("."):
            path = os.path.join(below, name)
            yield from files_in(folder, path) if is_folder else [path]
