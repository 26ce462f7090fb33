"""Tells whether the robust accuracy from an attack library can be believed.

The names below, `zoo` and `testing` are public. Everything else may change.
"""

# This loads the subpackage `report` first, so that the name ends up meaning the function.
from .report import Report, ReportError  # isort: skip
from .patching.api import audit, patch, patch_all, report, status, unpatch_all, watch

__version__ = "0.1.0"

__all__ = [
    "Report",
    "ReportError",
    "audit",
    "patch",
    "patch_all",
    "report",
    "status",
    "unpatch_all",
    "watch",
]
