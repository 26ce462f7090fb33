"""Writes a file whole or not at all."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

Writer = Callable[[BinaryIO], object]  # for what is too large to copy into bytes first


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
        return error.strerror
    return None if os.access(folder, os.W_OK) else f"the folder {folder} is not writable"


def write(content: str | bytes | Writer, path: Path) -> None:
    """An OSError names `path`, and leaves what was there."""
    data = content.encode() if isinstance(content, str) else content
    writer = data if callable(data) else lambda file: file.write(data)
    try:
        if is_special(path):
            with path.open("wb") as file:
                writer(file)
        else:
            _replace(writer, Path(os.path.realpath(path)))
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _replace(writer: Writer, path: Path) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            writer(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
