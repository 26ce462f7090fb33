"""The sentence that a report leads with: by how much the accuracy is too high, and the proof."""

from collections.abc import Iterator

from .data import Evaluation, Overstatement, Verdict
from .overstatement import gains
from .verdicts import is_too_high, of_repair, unanswered

VERDICTS: dict[Verdict, str] = {
    "invalid": "the accuracy does not describe the stated threat model",
    "unreliable": "the reported accuracy is probably too high",
    "not_checked": "the accuracy is neither confirmed nor refuted",
    "no_known_failure": "a stronger attack may still do better",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def points(share: float) -> str:
    return f"{100 * share:.{1 if share >= 0.001 or not share else 3}f}".removesuffix(".0")


def answer(evaluation: Evaluation) -> str:
    """What follows the verdict."""
    if evaluation.received == "repaired" and evaluation.repaired_verdict:
        return of_repair(evaluation)[1]
    size, doubts = evaluation.overstatement, unanswered(evaluation)
    parts = [evaluation.reason] if evaluation.reason else []
    if evaluation.verdict == "unreliable" and size and not is_too_high(evaluation):
        parts.append(f"{', '.join(doubts)} may hide an error of any size")
    if size and evaluation.records:
        parts.append(_size(evaluation, size))
    return "; ".join(parts) or VERDICTS[evaluation.verdict]


def _size(evaluation: Evaluation, size: Overstatement) -> str:
    examples = counted(sum(map(bool, gains(evaluation))), "example")
    least, estimate = points(size.interval[0]), points(size.estimate)
    amount = f"{least} point{'s' * (least != '1')}"
    likely = f", probably about {estimate}" * (estimate != least)
    if is_too_high(evaluation):
        beyond_proof = f", which prove {points(size.proved)}" * (least != points(size.proved))
        return f"at least {amount} too high ({examples} found{beyond_proof}){likely}"
    if size.interval[0]:
        return f"only {amount} too high for certain ({examples} found){likely}"
    if size.samples:
        closest = "closest sample" if size.samples == 1 else f"{size.samples:,} closest samples"
        return f"a stronger attack on the {closest} found nothing"
    if (evaluation.accuracy.best_point or 0) == 0:
        return "no sample survives, so the accuracy cannot be too high"
    return "no stronger attack was tried"


def cost(evaluation: Evaluation) -> Iterator[str]:
    """The overstatement's interval, and the queries that it took."""
    size, own, theirs = evaluation.overstatement, evaluation.own_queries, evaluation.queries
    if size and size.interval[0] < size.interval[1] and not evaluation.is_our_attack:
        yield "The overstatement lies between {} and {} points.".format(*map(points, size.interval))
    if own and theirs and not evaluation.is_ours:
        yield f"The attack made {theirs:,} model queries, and checking it {own:,}."
