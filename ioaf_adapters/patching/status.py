"""Says whether a library is patched, and if not then why, for `ioaf.status()` and `ioaf doctor`."""

from ..adapters.integration import Integration
from .registry import Installation


class Status(str):
    """One of the strings "absent", "pending", "patched", "untested version" and "failed".

    It also has the library's `version`, if that is known, and a `detail` that explains it.
    """

    version: str | None
    detail: str

    def __new__(cls, state: str, version: str | None = None, detail: str = "") -> "Status":
        status = super().__new__(cls, state)
        status.version = version
        status.detail = detail
        return status


def status_of(library: Integration, installation: Installation | None) -> Status:
    """Return the library's status. It has an `installation` only while someone watches it."""
    hooked = list(installation.modules.values()) if installation else []
    packages = hooked or [package for package in library.packages if package.installed()]
    if not packages:
        return Status("absent", None, "it is not installed")
    version = packages[0].version()
    if installation is None:
        return Status("pending", version, "it is installed, and patching is switched off")
    if installation.failure:
        return Status("failed", version, installation.failure)
    if not hooked:
        detail = "it will be patched when its attacks are imported"
        doubt = packages[0].why_untested()
        if doubt:
            detail += f", but {doubt}"
        return Status("pending", version, detail)
    for package in hooked:
        doubt = package.why_untested()
        if doubt:
            return Status("untested version", package.version(), f"it is patched, but {doubt}")
    return Status("patched", version)
