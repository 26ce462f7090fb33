"""The report as plain data, with its storage and its views. Needs no torch."""

from .data import Accuracy, Check, Evaluation, Finding, IndicatorResult, Scalar, Step, Verdict
from .document import Report
from .indicators import BY_CODE, INDICATORS, Indicator
from .key import EvaluationKey
from .notices import describe_error, tell, warn
from .result import Result
from .storage import ReportError
from .thresholds import Thresholds
from .verdicts import with_findings
