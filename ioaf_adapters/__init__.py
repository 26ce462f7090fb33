"""This package tells whether the robust accuracy from an attack library can be believed.

The names in `__all__` are public, and so are `adaptive`, `mitigations`, `testing` and `zoo`, which
load on first use because they import torch. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING

from ._version import __version__ as __version__
from .adapters.registry import register_titles as _register_titles
from .analyses.checks import binarization_test, masking_metrics, sanity_checks
from .analyses.curve import robustness_curve
from .analyses.examples import check_examples
from .analyses.repair import repair
from .analyses.search import search
from .patching.api import audit, patch, patch_all, report, reset, status, unpatch_all, watch
from .reporting import Report, ReportError

if TYPE_CHECKING:
    from . import adaptive, mitigations, testing, zoo  # noqa: F401

__all__ = [
    "Report",
    "ReportError",
    "audit",
    "binarization_test",
    "check_examples",
    "masking_metrics",
    "patch",
    "patch_all",
    "repair",
    "report",
    "reset",
    "robustness_curve",
    "sanity_checks",
    "search",
    "status",
    "unpatch_all",
    "watch",
]
_LAZY = ("adaptive", "mitigations", "testing", "zoo")

_register_titles()  # Reports name the libraries, and lie below the adapters that know them.


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted([*__all__, *_LAZY])
