"""The report as plain data, with its storage and its views. Needs no torch."""

from .data import Accuracy, Evaluation, Finding, Indicator
from .document import Report
from .storage import ReportError

__all__ = ["Accuracy", "Evaluation", "Finding", "Indicator", "Report", "ReportError"]
