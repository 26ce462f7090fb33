"""This module gives a new file the owner, the group and the permissions of another file.

We replace a file by renaming a new one over it, which by itself would lose them, and so could show
a private report to other users. `drafts` calls this before it writes anything to the new file.
"""

import os
import stat
import sys
from pathlib import Path

from .._interruptions import ignoring, raise_if_interruption

_ACCESS_LIST = "system.posix_acl_access"
_UNCHANGED = -1  # For `os.fchown`, this leaves the owner or the group as it is.


def copy_permissions(template: Path, descriptor: int) -> None:
    """Give the open file `descriptor` as much of what `template` has as we are allowed to.

    Whatever cannot be copied leaves the file more private, and never less.
    """
    if sys.platform == "win32":  # There a new file has the access list of its folder.
        return
    wanted = template.stat()
    with ignoring(OSError):
        os.fchown(descriptor, _UNCHANGED, wanted.st_gid)
    mode = wanted.st_mode & 0o777
    has_same_group = os.fstat(descriptor).st_gid == wanted.st_gid
    if not has_same_group or not _copy_access_list(template, descriptor):
        mode &= ~stat.S_IRWXG  # These bits would now admit other people.
    with ignoring(OSError):  # File systems such as FAT have no modes.
        os.fchmod(descriptor, mode)
    with ignoring(OSError):
        os.fchown(descriptor, wanted.st_uid, _UNCHANGED)


def _copy_access_list(template: Path, descriptor: int) -> bool:
    """Return False if the template has a POSIX access list that the new file has not taken."""
    if sys.platform != "linux":
        return True
    try:
        entries = os.getxattr(template, _ACCESS_LIST)
    except OSError as error:
        raise_if_interruption(error)
        with ignoring(OSError):  # The new file may have inherited a list from its folder.
            os.removexattr(descriptor, _ACCESS_LIST)
        return True
    try:
        os.setxattr(descriptor, _ACCESS_LIST, entries)
    except OSError as error:
        raise_if_interruption(error)
        return False
    return True
