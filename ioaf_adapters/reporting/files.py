"""Writes a file whole or not at all."""

import os
from pathlib import Path

from .._interruptions import raise_if_interruption
from . import drafts

FilePath = str | os.PathLike[str]


def is_special(path: Path) -> bool:
    """A pipe or a device, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


def why_unwritable(path: Path) -> str | None:
    """What can be told before any work is done."""
    folder = Path(os.path.realpath(path)).parent
    try:
        if path.is_dir():
            return "it is a folder"
        if is_special(path):
            return None
        if not folder.is_dir():
            return f"there is no folder {folder}"
    except OSError as error:
        raise_if_interruption(error)
        return error.strerror
    return None if os.access(folder, os.W_OK) else f"the folder {folder} is not writable"


def write(
    content: str | bytes | drafts.Writer, path: Path, *, permissions_from: FilePath | None = None
) -> None:
    """Write the file. An OSError names `path`, and leaves what was there.

    A file that is replaced keeps its permissions, and a symbolic link keeps leading to it. A new
    file gets the permissions of the file `permissions_from`, if that exists.
    """
    data = content.encode() if isinstance(content, str) else content
    writer = data if callable(data) else lambda file: file.write(data)
    try:
        if is_special(path):
            with path.open("wb") as file:
                writer(file)
        else:
            candidates = (Path(name) for name in (path, permissions_from) if name)
            template = next(filter(Path.is_file, candidates), None)
            drafts.replace(writer, Path(os.path.realpath(path)), template)
    except OSError as error:
        raise_if_interruption(error)
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
