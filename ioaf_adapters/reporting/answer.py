"""This module words the answer that a report leads with: is the accuracy too high, and by how much?

Every view prints `answer` after an evaluation's verdict, as in "unreliable: the accuracy is at
least 6.2 points too high (2 examples found)". A *point* is a percentage point of accuracy.
"""

from collections.abc import Iterator

from .data import Evaluation, Overstatement, Verdict
from .overstatement import gains
from .verdicts import is_too_high, of_repair, unanswered

# This says what each verdict means. The worst comes first.
VERDICTS: dict[Verdict, str] = {
    "invalid": "the accuracy does not describe the stated threat model",
    "unreliable": "the reported accuracy is probably too high",
    "not_checked": "the accuracy is neither confirmed nor refuted",
    "no_known_failure": "a stronger attack may still do better",
}


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 sample" and "1,000 samples"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def points(share: float) -> str:
    """Return a share in percentage points, with further decimals if it would round to zero."""
    decimals = 1 if share >= 0.001 or not share else 3
    return f"{100 * share:.{decimals}f}".removesuffix(".0")


def answer(evaluation: Evaluation) -> str:
    """Return the clause that follows the evaluation's verdict, without a full stop."""
    if evaluation.received == "repaired" and evaluation.repaired_verdict:
        _, why = of_repair(evaluation)
        return why
    overstatement = evaluation.overstatement
    clauses = []
    if evaluation.reason:
        clauses.append(evaluation.reason)
    if evaluation.verdict == "unreliable" and overstatement and not is_too_high(evaluation):
        clauses.append(f"{', '.join(unanswered(evaluation))} may hide an error of any size")
    if overstatement and evaluation.records:
        clauses.append(_how_much_too_high(evaluation, overstatement))
    if not clauses:
        return VERDICTS[evaluation.verdict]
    return "; ".join(clauses)


def _how_much_too_high(evaluation: Evaluation, overstatement: Overstatement) -> str:
    if not overstatement.interval[0]:
        return _why_nothing_was_found(evaluation, overstatement.samples)
    least = points(overstatement.interval[0])
    amount = "1 point" if least == "1" else f"{least} points"
    example_count = sum(gain > 0 for gain in gains(evaluation))
    proof = f"{counted(example_count, 'example')} found"
    proved = points(overstatement.proved)
    if proved != least:
        proof += f", which prove {proved}"
    clause = f"the accuracy is at least {amount} too high ({proof})"
    if not is_too_high(evaluation):
        clause += ", which is within the tolerance"
    estimate = points(overstatement.estimate)
    if estimate != least:
        clause += f"; our estimate is {estimate}"
    return clause


def _why_nothing_was_found(evaluation: Evaluation, attacked: int) -> str:
    if attacked == 1:
        return "a stronger attack on the closest sample found nothing"
    if attacked:
        return f"a stronger attack on the {attacked:,} closest samples found nothing"
    if not evaluation.accuracy.best_point:
        return "no sample survives, so the accuracy cannot be too high"
    return "no stronger attack was tried"


def interval_and_cost(evaluation: Evaluation) -> Iterator[str]:
    """Yield a sentence on the overstatement's interval, and one on the queries that it took."""
    if evaluation.overstatement and not evaluation.is_our_attack:
        low, high = evaluation.overstatement.interval
        if 0 < low < high:
            yield f"The accuracy is between {points(low)} and {points(high)} points too high."
        elif low < high:
            yield f"The accuracy may still be up to {points(high)} points too high."
    if evaluation.own_queries and evaluation.queries and not evaluation.is_ours:
        yield (
            f"Model queries: {evaluation.queries:,} by the attack, "
            f"{evaluation.own_queries:,} by our checks."
        )
