"""The words for what a repair, the checks, the metrics and a search add to an evaluation."""

from collections.abc import Iterator

from .data import Evaluation, Metric, Step
from .wording import spaced


def _step(step: Step) -> str:
    cause = f"{step.indicator} -> " if step.indicator else ""
    result = f"Broke {step.gain:g} more, leaving {step.accuracy:.1%}."
    return f"{cause}{step.mitigation}: {step.action}. {result}"


def _metric(metric: Metric) -> str:
    own = (
        "undefined" if metric.mean is None else f"{metric.mean:.3g} (spread {metric.std or 0:.2g})"
    )
    other = ""
    if metric.reference is not None:
        other = f", reference {metric.reference:.3g} (spread {metric.reference_std or 0:.2g})"
    return own + other + (f": {metric.reason}" if metric.reason else "")


def lines(evaluation: Evaluation) -> Iterator[tuple[str, str, str]]:
    """Each is a heading, a status to colour it by, and a sentence."""
    for step in evaluation.repair:
        yield (
            "repair",
            "" if step.gain > 0 else "clear",
            _step(step) + f" {step.how}" * (step.gain > 0),
        )
    if evaluation.search:
        yield "search", "", f"{evaluation.search.accuracy:.1%} under: {evaluation.search.attack}"
    if evaluation.checked_accuracy is not None:
        yield (
            "checks",
            "",
            f"The worst case over all that was tried is {evaluation.checked_accuracy:.1%}.",
        )
    for name, check in evaluation.checks.items():
        words = f"{spaced(name)}, {spaced(check.status)}: {check.reason} ({check.seconds:g} s)."
        yield "checks", check.status, words
    for name, metric in evaluation.metrics.items():
        yield "metrics", "", f"{spaced(name)}: {_metric(metric)}"
