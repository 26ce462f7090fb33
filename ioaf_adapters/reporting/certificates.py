"""This module holds the user's certificates against the adversarial examples that we know.

The column "certified" of the records is 1 for each sample that the user's verifier has certified.
Their share is a lower bound on the robust accuracy. One example for such a sample shows that the
verifier is unsound, or that it certified another task, and then we give no bound at all.
"""

from typing import Any

from .data import Evaluation, Finding

COLUMN = "certified"
BROKEN = "certificate-broken"

_RESULTS = ("best_point", "counter_attack", "repaired", "other_attacks")
_LISTED_SAMPLES = 5


def fallen_rows(evaluation: Evaluation) -> list[int]:
    """Return the certified rows that a point breaks. On a random model it must in most passes."""
    records: Any = evaluation.records
    columns = [records[name] for name in _RESULTS if name in records]
    fallen = []
    for row, is_certified in enumerate(records.get(COLUMN, ())):
        if is_certified and any(
            shares[row] is not None and shares[row] < 0.5 for shares in columns
        ):
            fallen.append(row)
    return fallen


def share(evaluation: Evaluation) -> float | None:
    """Return the certified share of the samples, or None if there are no flags or one is false."""
    records: Any = evaluation.records
    if COLUMN not in records or fallen_rows(evaluation):
        return None
    certified = sum(map(bool, records[COLUMN])) / len(records[COLUMN])
    # A random model fails on a few draws even where its most likely answer is certified.
    return min(certified, evaluation.accuracy.repaired or 0.0)


def finding(evaluation: Evaluation) -> Finding | None:
    """Return the finding that some certified samples have fallen, if any have."""
    fallen = fallen_rows(evaluation)
    if not fallen:
        return None
    records: Any = evaluation.records
    numbers = ", ".join(map(str, fallen[:_LISTED_SAMPLES]))
    if len(fallen) > _LISTED_SAMPLES:
        numbers += " and others"
    message = (
        f"We hold an adversarial example for {len(fallen)} of the samples that you passed as "
        f"certified (numbered {numbers}), so the certificates give no lower bound."
    )
    if all(records["clean"][row] < 0.5 for row in fallen):
        advice = (
            "The model gets each of those wrong without any attack. Flag a sample only if its "
            "true label is certified, and not merely the model's prediction."
        )
    else:
        advice = (
            "Check that the flags are in the order of the samples, and that the verifier had this "
            "model, norm, eps and normalisation. If so, it is unsound."
        )
    return Finding(BROKEN, f"{message} {advice}")
