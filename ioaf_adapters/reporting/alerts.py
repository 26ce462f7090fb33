"""This module words what no reader of a report may miss, whatever its verdicts are.

That is a stored report that contradicts its own records, a certificate that an adversarial example
refutes, and catastrophic overfitting. Every view shows these.
"""

from collections.abc import Iterable, Iterator

from . import certificates, contradictions, epochs
from .data import Evaluation
from .rows import Row
from .table import Overview
from .wording import first_sentence

CODES = (contradictions.CODE, certificates.BROKEN)

_MOST_ALERTS = 6  # Further ones are only counted.


def of_report(overview: Overview) -> list[str]:
    """Return the report's alerts, each after the name of what it is about."""
    alerts = of_results(overview)
    for table in overview.tables:
        alerts += [f"{table.rows[0].model}: {words}" for words in epochs.overfitting(table)]
    return alerts


def of_results(overview: Overview) -> list[str]:
    """Return the alerts on single evaluations and rows."""
    alerts = []
    for evaluation in overview.evaluations:
        alerts += [f"{overview.name_of(evaluation)}: {words}" for words in _of(evaluation)]
    for row in overview.rows:
        alerts += [f"{row.model} under {row.threat}: {words}" for words in _on_bounds(row)]
    if len(alerts) > _MOST_ALERTS:
        rest = (
            f"There are {len(alerts) - _MOST_ALERTS + 1:,} more such alerts. The details have them."
        )
        return [*alerts[: _MOST_ALERTS - 1], rest]
    return alerts


def has_any(evaluations: Iterable[Evaluation]) -> bool:
    """Return whether any of these evaluations has a finding that is an alert."""
    return any(code in CODES for evaluation in evaluations for code in evaluation.finding_codes)


def of_row(row: Row) -> list[str]:
    """Return the alerts on one row of a table."""
    alerts = [words for evaluation in row.evaluations for words in _of(evaluation)]
    return [*alerts, *_on_bounds(row)]


def _of(evaluation: Evaluation) -> Iterator[str]:
    for finding in evaluation.findings:
        if finding.code in CODES:
            message = finding.message
            if finding.code == certificates.BROKEN:  # The rest is advice, which the details have.
                message = first_sentence(message)
            yield f"{message.removesuffix('.')} ({finding.code})."


def _on_bounds(row: Row) -> Iterator[str]:
    """Attacks that share no examples can refute a certificate without naming a sample."""
    has_finding = any(certificates.BROKEN in member.finding_codes for member in row.evaluations)
    if row.has_broken_certificate and not has_finding:
        yield (
            f"Your verifier certifies {row.claimed_certified:.1%} of the samples, but only "
            f"{row.best_known:.1%} survived the attacks, so the certificates give no lower bound."
        )
