"""This module decides whether a report passes the option `--check`, which gates a CI job.

The option is about the accuracies that a program got. So an attack that failed does not pass, even
where a repair or a stronger attack has taken its place in the table.
"""

from collections.abc import Sequence

from . import alerts
from .data import Evaluation
from .wording import is_only_metrics, spaced


def why_check_fails(evaluations: Sequence[Evaluation]) -> str | None:
    """Return the first reason why the evaluations do not pass, or None if they all do.

    The gradient-masking metrics judge no attack, so their rows are left out. A report that has
    nothing else does not pass.
    """
    judged = [evaluation for evaluation in evaluations if not is_only_metrics(evaluation)]
    for evaluation in judged or evaluations:
        name = evaluation.full_name or evaluation.attack
        if evaluation.verdict != "no_known_failure":
            return f'the verdict on {name} is "{spaced(evaluation.verdict)}"'
        for code in evaluation.finding_codes:
            if code in alerts.CODES:
                return f"{name} has the finding {code}"
    return None
