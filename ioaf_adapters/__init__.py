"""Tells whether the robust accuracy from an attack library can be believed.

The names below, `adaptive`, `mitigations`, `testing` and `zoo` are public.
 Everything else may change.
"""

# This loads the subpackage `report` first, so that the name ends up meaning the function.
from .report import Report, ReportError  # isort: skip
from .checks import masking_metrics, sanity_checks
from .patching.api import audit, patch, patch_all, report, status, unpatch_all, watch
from .repair import repair
from .search import search

__version__ = "0.1.0"

__all__ = [
    "Report",
    "ReportError",
    "audit",
    "masking_metrics",
    "patch",
    "patch_all",
    "repair",
    "report",
    "sanity_checks",
    "search",
    "status",
    "unpatch_all",
    "watch",
]
