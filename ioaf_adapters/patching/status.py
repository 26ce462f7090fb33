"""Whether each library is patched."""

from ..adapters.integration import Integration
from .registry import Installation


class Status(str):
    """ "absent", "pending", "patched", "untested version" or "failed", with the particulars."""

    version: str | None
    detail: str

    def __new__(cls, state: str, version: str | None = None, detail: str = "") -> "Status":
        status = super().__new__(cls, state)
        status.version, status.detail = version, detail
        return status


def status_of(library: Integration, installation: Installation | None) -> Status:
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
        detail, why = "it will be patched when its attacks are imported", packages[0].why_untested()
        return Status("pending", version, f"{detail}, but {why}" if why else detail)
    for package in hooked:
        if why := package.why_untested():
            return Status("untested version", package.version(), f"it is patched, but {why}")
    return Status("patched", version)
