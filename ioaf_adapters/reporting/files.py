"""This module writes a file whole or not at all. Every file that we save goes through `write`.

A run may be killed at any moment, and must then leave the earlier file rather than half of a new
one. So a regular file is written beside its path first, and then renamed: `drafts` does that.
"""

import os
from pathlib import Path
from typing import BinaryIO

from .._interruptions import raise_if_interruption
from . import drafts

FilePath = str | os.PathLike[str]


def is_special(path: Path) -> bool:
    """Return whether the path is a pipe or a device, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


def why_unwritable(path: Path) -> str | None:
    """Return why the path cannot be written, as far as we can tell before any work is done."""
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
    if not os.access(folder, os.W_OK):
        return f"the folder {folder} is not writable"
    return None


def write(
    content: str | bytes | drafts.Writer, path: Path, *, permissions_from: FilePath | None = None
) -> None:
    """Write the content to `path`. An OSError names that path, and leaves what was there.

    The content may be a function that writes to an open file. A file that is replaced keeps its
    permissions, and a symbolic link keeps leading to it. A new file gets the permissions of the
    file `permissions_from`, if that exists.
    """
    writer = _as_writer(content)
    try:
        if is_special(path):
            with path.open("wb") as file:
                writer(file)
        else:
            template = _permissions_template(path, permissions_from)
            drafts.replace(writer, Path(os.path.realpath(path)), template)
    except OSError as error:
        raise_if_interruption(error)
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _as_writer(content: str | bytes | drafts.Writer) -> drafts.Writer:
    if callable(content):
        return content
    data = content.encode() if isinstance(content, str) else content

    def write_data(file: BinaryIO) -> None:
        file.write(data)

    return write_data


def _permissions_template(path: Path, permissions_from: FilePath | None) -> Path | None:
    if path.is_file():
        return path
    if permissions_from and Path(permissions_from).is_file():
        return Path(permissions_from)
    return None
