"""This module replaces a file with a complete draft, and leaves no draft behind.

A *draft* is a temporary file in the same folder, which is renamed over the file once it is written.
`files.write` saves every regular file in this way.

On Linux a draft has no name until it is complete, so a killed process leaves nothing. Elsewhere,
and on file systems such as NFS, it has a visible name, and a later save in its folder removes it.
A writer holds a lock on its draft, which tells a draft in use from an abandoned one.
"""

import hashlib
import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from .._interruptions import ignoring, raise_if_interruption
from .permissions import copy_permissions

if sys.platform != "win32":
    import fcntl

# A writer fills an open file. It serves for content that is too large to copy into bytes first.
Writer = Callable[[BinaryIO], object]

_PREFIX = "ioaf-draft-"
_ABANDONED_SECONDS = 60  # Some file systems do not show one host's locks to another.
_ATTEMPTS = 5


def replace(writer: Writer, path: Path, template: Path | None) -> None:
    """Put what `writer` writes at `path`, with the permissions of `template` if there is one."""
    _remove_abandoned(path)
    for attempts_left in reversed(range(_ATTEMPTS)):
        draft = path.with_name(f"{_prefix_for(path)}{uuid.uuid4().hex}.tmp")
        try:
            if not _write_unnamed(writer, draft, template):
                _write_named(writer, draft, template)
            os.replace(draft, path)
            return
        except FileNotFoundError:  # Another writer saw our draft at a moment when it had no lock.
            if not attempts_left:
                raise
        finally:
            draft.unlink(missing_ok=True)


def _prefix_for(path: Path) -> str:
    """Return how the names of a file's drafts begin. The file's name may be too long to extend."""
    return f"{_PREFIX}{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"


def _initial_mode(template: Path | None) -> int:
    """Whoever opens a draft can read it later, so it is private until it has its permissions."""
    return 0o666 if template is None else 0o600


def _write_unnamed(writer: Writer, draft: Path, template: Path | None) -> bool:
    """Write a file that gets the name `draft` only at the end. Return False if we cannot."""
    if not hasattr(os, "O_TMPFILE"):
        return False
    try:
        descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, _initial_mode(template))
    except OSError as error:
        raise_if_interruption(error)
        return False
    with open(descriptor, "wb") as file:
        _fill(file, writer, template)
        try:
            # Python follows the link in /proc only if it is given a descriptor, which goes unused.
            os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        except OSError as error:
            raise_if_interruption(error)
            return False
    return True


def _write_named(writer: Writer, draft: Path, template: Path | None) -> None:
    mode = _initial_mode(template)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        _fill(file, writer, template)


def _fill(file: BinaryIO, writer: Writer, template: Path | None) -> None:
    if sys.platform != "win32":
        with ignoring(OSError):  # The file system may have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
    if template is not None:
        copy_permissions(template, file.fileno())
    writer(file)
    file.flush()
    os.fsync(file.fileno())


def _remove_abandoned(path: Path) -> None:
    """Remove the unlocked drafts of this file, and those of other files that are old too."""
    try:
        names = [name for name in os.listdir(path.parent) if name.startswith(_PREFIX)]
    except OSError as error:
        raise_if_interruption(error)
        return
    for name in names:
        draft = path.with_name(name)
        with ignoring(OSError):
            is_old = time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
            is_suspect = is_old or name.startswith(_prefix_for(path))
            if is_suspect and draft.suffix == ".tmp" and draft.is_file() and not _is_locked(draft):
                draft.unlink()


def _is_locked(draft: Path) -> bool:
    if sys.platform == "win32":  # Windows itself refuses to remove a file that is open.
        return False
    with draft.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            raise_if_interruption(error)
            return isinstance(error, BlockingIOError)
    return False
