"""This module words the answer that a report leads with: is the accuracy wrong, and by how much?

Every view prints `answer` after an evaluation's verdict, as in "unreliable: the accuracy is at
least 6.2 points too high (2 examples found)". A *point* is a percentage point of accuracy.
"""

from collections.abc import Iterator, Sequence

from . import signs, terms
from .chance import SHARE_ROUNDING, column_sum
from .data import Evaluation, Overstatement, Verdict
from .lucky_draws import programs_accuracy
from .overstatement import gains
from .verdicts import is_too_high, of_repair, unanswered

_LAST_DECIMAL = 0.001  # Accuracies are printed to a tenth of a point.

# This says what each verdict means. The worst comes first.
VERDICTS: dict[Verdict, str] = {
    "invalid": "the accuracy does not describe the stated threat model",
    "unreliable": "the reported accuracy is probably too high",
    "not_checked": "the accuracy is neither confirmed nor refuted",
    "no_known_failure": "a stronger attack may still do better",
}
_ON_CURVE: dict[Verdict, str] = {
    "not_checked": "the curve is an upper bound, and may lie well above the truth",
    "no_known_failure": "the curve is an upper bound, which a stronger attack may still lower",
}


def rank_of(verdict: Verdict) -> int:
    """Return 0 for the worst verdict, and 3 for the best."""
    return list(VERDICTS).index(verdict)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 sample" and "1,000 samples"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def points(share: float) -> str:
    """Return a share in percentage points, with further decimals if it would round to zero."""
    decimals = 1 if share >= 0.001 or not share else 3
    return f"{100 * share:.{decimals}f}".removesuffix(".0")


def in_points(share: float) -> str:
    """Return a share as in "1 point" and "6.2 points"."""
    number = points(share)
    return "1 point" if number == "1" else f"{number} points"


def answer(evaluation: Evaluation) -> str:
    """Return the clause that follows the evaluation's verdict, without a full stop."""
    if evaluation.received == "repaired" and evaluation.repaired_verdict:
        _, why = of_repair(evaluation)
        return signs.spelled_out(why)
    if evaluation.reason and not evaluation.is_judged:
        return evaluation.reason.removesuffix(".")
    if terms.is_our_curve(evaluation):
        return _ON_CURVE.get(evaluation.verdict, VERDICTS[evaluation.verdict])
    overstatement = evaluation.overstatement
    clauses = []
    if evaluation.reason:
        clauses.append(signs.spelled_out(evaluation.reason))
    if evaluation.understatement:
        clauses.append(_how_much_too_low(evaluation, evaluation.understatement))
        return "; ".join(clauses)
    if evaluation.verdict == "unreliable" and overstatement and not is_too_high(evaluation):
        doubts = signs.in_words(unanswered(evaluation)) or "there are signs of failure"
        clauses.append(f"{doubts}, which may hide an error of any size")
    if overstatement and evaluation.records:
        clauses.append(_how_much_too_high(evaluation, overstatement))
    if not clauses:
        return meaning_of(evaluation.verdict, [evaluation])
    return "; ".join(clauses)


def answer_with_cause(evaluation: Evaluation) -> str:
    """Return the `answer` with a full stop, and then the likeliest cause if there is one."""
    if evaluation.likeliest_cause is None:
        return f"{answer(evaluation)}."
    return f"{answer(evaluation)}. {evaluation.likeliest_cause.message}"


def meaning_of(verdict: Verdict, evaluations: Sequence[Evaluation]) -> str:
    """Return what the verdict means for those of the evaluations that have it."""
    judged = [evaluation for evaluation in evaluations if evaluation.verdict == verdict]
    if judged and not any(evaluation.is_judged for evaluation in judged):
        return "we cannot judge whether the attack succeeded"
    if verdict != "unreliable" or not any(map(_may_be_too_low, judged)):
        return VERDICTS[verdict]
    if all(evaluation.understatement for evaluation in judged):
        return "the reported accuracy is too low"
    return "the reported accuracy may be too high or too low"


def _may_be_too_low(evaluation: Evaluation) -> bool:
    """A random model's draws can move an accuracy either way."""
    if not evaluation.random_model:
        return False
    return is_below_our_mean(evaluation) or not is_too_high(evaluation)


def _how_much_too_low(evaluation: Evaluation, understatement: float) -> str:
    return (
        f"the accuracy of {programs_accuracy(evaluation):.1%} is about "
        f"{in_points(understatement)} too low for this attack, since a sample counts as broken "
        "after one unlucky draw"
    )


def _how_much_too_high(evaluation: Evaluation, overstatement: Overstatement) -> str:
    """Say first what examples prove, then what we infer, and last what we estimate."""
    if evaluation.is_segmentation:
        return _how_much_both_are_too_high(evaluation, overstatement)
    low = overstatement.interval[0]
    if not low:
        return _why_nothing_was_found(evaluation, overstatement.samples)
    subject = "the accuracy"
    if is_below_our_mean(evaluation):
        subject = f"the mean accuracy over many passes, {_our_mean(evaluation):.1%},"
    if evaluation.accuracy.repaired is None:
        ground = "judging by the samples that we attacked"
    else:
        ground = "judging by the repair"

    if overstatement.proved:
        examples = counted(sum(gain > 0 for gain in gains(evaluation)), "example")
        proved = in_points(overstatement.proved)
        clause = f"{subject} is at least {proved} too high ({examples} found)"
        if points(low) != points(overstatement.proved):
            clause += f", and very likely {points(low)} or more, {ground}"
    else:
        clause = f"{subject} is very likely {in_points(low)} or more too high, {ground}"
    if has_estimate(evaluation):
        clause += f"; we estimate the whole error at {in_points(overstatement.estimate)}"
    return clause + _on_tolerance(evaluation, overstatement)


def _on_tolerance(evaluation: Evaluation, overstatement: Overstatement) -> str:
    """Return the words that follow the last figure of an error which does not fail the verdict."""
    if is_too_high(evaluation):
        return ""
    if has_estimate(evaluation) and overstatement.estimate > evaluation.tolerance + SHARE_ROUNDING:
        return (
            f", but cannot show that it exceeds the tolerance of {in_points(evaluation.tolerance)}"
        )
    return ", which is within the tolerance"


def _how_much_both_are_too_high(evaluation: Evaluation, overstatement: Overstatement) -> str:
    """Give the proved errors of the pixel accuracy and the mIoU, and then what we infer."""
    low = overstatement.interval[0]
    of_miou = evaluation.miou_overstatement
    if not low and not of_miou:
        return _why_nothing_was_found(evaluation, overstatement.samples)
    errors = {terms.PIXEL_ACCURACY: overstatement.proved, terms.MIOU: of_miou}
    clause = ", and ".join(
        f"the {measure} is at least {in_points(error)} too high"
        for measure, error in errors.items()
        if error
    )
    if points(low) != points(overstatement.proved):
        clause += (
            f"; judging by the {counted(overstatement.samples, 'image')} that we attacked, the "
            f"pixel accuracy is very likely {in_points(low)} or more too high"
        )
    if has_estimate(evaluation):
        estimate = in_points(overstatement.estimate)
        clause += f"; we estimate the whole error of the pixel accuracy at {estimate}"
    return clause + _on_tolerance(evaluation, overstatement)


def has_estimate(evaluation: Evaluation) -> bool:
    """Return whether the estimate rests on samples that we broke, and adds to the lower end."""
    overstatement = evaluation.overstatement
    if overstatement is None or not evaluation.sample_records:
        return False
    low = overstatement.interval[0]
    if not low or points(overstatement.estimate) == points(low):
        return False
    if evaluation.accuracy.repaired is not None:
        return True
    if evaluation.random_model:  # We can afford too few draws and samples there to estimate it.
        return False
    return any(gains(evaluation, ["counter_attack"], over="best_point"))


def is_unbounded(evaluation: Evaluation) -> bool:
    """Return whether the overstatement's interval ends only where the accuracy does."""
    if evaluation.overstatement is None:
        return False
    low, high = evaluation.overstatement.interval
    return low < high - SHARE_ROUNDING and high >= _our_mean(evaluation) - SHARE_ROUNDING


def is_below_our_mean(evaluation: Evaluation) -> bool:
    """Return whether the program's own draws gave less than the mean that we call too high."""
    programs = programs_accuracy(evaluation)
    return programs is not None and programs < _our_mean(evaluation) - _LAST_DECIMAL


def _our_mean(evaluation: Evaluation) -> float:
    """Return the accuracy that the overstatement is counted from."""
    total = column_sum(evaluation.sample_records, evaluation.received)
    if total is None or evaluation.is_segmentation:
        return evaluation.received_accuracy or 0
    return total / evaluation.samples


def _why_nothing_was_found(evaluation: Evaluation, attacked: int) -> str:
    if attacked and evaluation.is_segmentation:
        return f"a stronger attack on {counted(attacked, 'image')} found nothing"
    if attacked == 1:
        return "a stronger attack on the closest sample found nothing"
    if attacked:
        return f"a stronger attack on the {attacked:,} closest samples found nothing"
    if not evaluation.accuracy.best_point:
        if evaluation.is_segmentation:
            return "no pixel is right, so neither measure can be too high"
        return "no sample survives, so the accuracy cannot be too high"
    return "no stronger attack was tried"


def on_interval(evaluation: Evaluation) -> Iterator[str]:
    """Yield a sentence on the overstatement's interval, if there is anything to say."""
    if evaluation.overstatement and not evaluation.is_our_attack and not evaluation.understatement:
        yield from _interval_in_words(evaluation, evaluation.overstatement)


def on_cost(evaluation: Evaluation) -> Iterator[str]:
    """Yield a sentence on the queries of a watched attack, and on those of our checks."""
    if evaluation.own_queries and evaluation.queries and not evaluation.is_ours:
        attacks = _cost(evaluation.queries, evaluation.passes)
        ours = _cost(evaluation.own_queries, evaluation.own_passes)
        yield f"Model queries: {attacks} by the attack, {ours} by our checks."


def _interval_in_words(evaluation: Evaluation, overstatement: Overstatement) -> Iterator[str]:
    low, high = overstatement.interval
    error = "the error"
    survivors = "survivors"
    if evaluation.is_segmentation:
        error = "the error of the pixel accuracy"
        survivors = "pixels that are still right"
    if is_unbounded(evaluation):
        yield f"We cannot bound the error: a stronger attack may break any of the {survivors}."
    elif 0 < low < high:
        yield f"With 95% confidence, {error} is {points(low)} to {points(high)} points."
    elif low < high:
        yield f"The {terms.measure(evaluation)} may still be up to {points(high)} points too high."


def _cost(queries: int, passes: int | None) -> str:
    if not passes:
        return f"{queries:,}"
    plural = "es" if passes > 1 else ""
    return f"{queries:,} in {passes:,} pass{plural}"
