"""This module words the facts of one evaluation, so that every view says them in the same way.

It covers what ran, the accuracies, who computed them, how to read them, and which indicators and
findings count against them. `answer` words the verdict, and `attention` what is said of a whole
report.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from . import advice, names, signs, terms
from .answer import counted, has_estimate, in_points, is_unbounded, points
from .chance import column_sum, standard_error
from .data import (
    AttackFields,
    Evaluation,
    Finding,
    IndicatorResult,
    Run,
    VerdictFields,
)
from .distances import Distances, has_distances
from .indicators import BY_CODE, INDICATORS, Indicator
from .lucky_draws import SINGLE_PASS
from .overstatement import distinct_samples, sampling_interval
from .rows import Row
from .same_samples import lowest_by_sample
from .verdicts import unanswered

NOTHING_SEEN = "no attack was seen, so nothing was checked"
TRAINING = "training-loop"  # This is the code of the finding for an attack that is trained on.
FIRST_ATTACK = "plain PGD"  # A repair begins with this attack.
HARMLESS = "measured as harmless"
INDICATOR_LEGEND = (
    "Brackets hold 95% intervals. A triggered indicator shows on how many samples it held, and ? "
    "marks one that was not measured. The indicators are "
    + ", ".join(f"{code} {name}" for code, name in INDICATORS.items())
    + "."
)

ERROR_LEGEND = "A figure after +/- is the standard error, in points, from the random model's draws."

# An indicator's own words are about a classifier's samples. These replace them in other tasks.
_STILL_IMPROVING = "The attack was still making progress when it stopped."
_MEANINGS_FOR_IMAGES = {
    Indicator.SILENT_SUCCESS.code: (
        "The attack passed through a point with a lower pixel accuracy than the one it returned."
    ),
    Indicator.INCOMPLETE_OPTIMISATION.code: _STILL_IMPROVING,
}
_MEANINGS_IF_NOT_JUDGED = {Indicator.INCOMPLETE_OPTIMISATION.code: _STILL_IMPROVING}
_MITIGATIONS_WITHOUT_CLASSES = {
    Indicator.UNAVAILABLE_GRADIENTS.code: (
        "Use a loss that does not saturate, and give each layer that has no gradient an "
        "approximate one (BPDA)."
    )
}

_INFERRED = {
    "labels": "the labels",
    "norm": "the norm",
    "box": "the range of valid inputs",
    "target": "the target model",
}
_SCORERS_AFTER_FIX = {
    "program": "The program got the best points, and computed the accuracy on those.",
    "library": "The accuracy without the fix is that of the library's own success flags.",
}
_SCORERS = {
    "program": "The reported accuracy is the one that the program computed.",
    "library": "The reported accuracy is that of the library's own success flags.",
    "ioaf": "We scored the attack's results ourselves.",
}


def spaced(name: str) -> str:
    """Return a name such as "not_checked" as words."""
    return name.replace("_", " ")


def interval(ends: Sequence[float]) -> str:
    """Return the interval of a share in percent, as in "[54.6, 84.4]"."""
    return f"[{100 * ends[0]:.1f}, {100 * ends[1]:.1f}]"


def source(evaluation: AttackFields) -> str:
    """Return the library, its version and the attack."""
    if evaluation.is_of_examples:
        return "examples given to check_examples"
    words = [evaluation.library, evaluation.library_version, evaluation.attack]
    return " ".join(filter(None, words))


def title(evaluation: Evaluation) -> str:
    """Return what ran, from which line, under which threat model and on how many samples."""
    facts = [names.threat(evaluation)]
    if evaluation.samples:  # We do not count those of another framework's hand-written attack.
        facts.append(counted(evaluation.samples, terms.sample(evaluation)))
    known_facts = ", ".join(filter(None, facts))
    attack = f"{source(evaluation)} at {evaluation.site}"
    return f"{attack} ({known_facts})" if known_facts else attack


def accuracies(evaluation: Evaluation) -> dict[str, str]:
    """Return each measured accuracy with its error and interval, under the label that it gets."""
    values = {}
    for name, label in labels(evaluation).items():
        values[label] = f"{getattr(evaluation.accuracy, name):.1%}"
        error = getattr(evaluation.standard_error, name, None)
        if error is not None:
            values[label] += f" +/-{100 * error:.1f}"
        ends = sampling_interval(evaluation, name)
        if ends:
            values[label] += f" {interval(ends)}"
    return values


def mious(evaluation: Evaluation) -> dict[str, str]:
    """Return each measured mIoU, under the label of the accuracy on the same points."""
    values = {}
    for name, label in labels(evaluation).items():
        miou = getattr(evaluation.miou, name, None)
        if miou is not None:
            values[label] = f"{miou:.1%}"
    return values


def labels(evaluation: Evaluation) -> dict[str, str]:
    """Return the label of each accuracy that is shown, by its name."""
    is_our_repair = evaluation.is_ours and evaluation.accuracy.repaired is not None
    by_name = {}
    for name, share in vars(evaluation.accuracy).items():
        if share is None or (is_our_repair and name == "reported"):  # Nobody reported that one.
            continue
        by_name[name] = spaced(name)
        if is_our_repair and name == "best_point":
            by_name[name] = FIRST_ATTACK
    return by_name


def shown_label(label: str, evaluations: Sequence[Evaluation], run: Run) -> str:
    """Return the label for the details, where nothing is "reported" that the program never got."""
    if label != "reported":
        return label
    if any(map(_was_changed_by_fix, evaluations)):
        return "without the fix"
    if all(is_unscored_by_program(evaluation, run) for evaluation in evaluations):
        return "scored by us"
    return label


def _was_changed_by_fix(evaluation: Evaluation) -> bool:
    """Return whether the program got other figures than the attack's own results give."""
    if evaluation.received != "best_point":
        return False
    has_other_miou = evaluation.miou and evaluation.miou.reported != evaluation.miou.best_point
    return evaluation.accuracy.reported != evaluation.accuracy.best_point or bool(has_other_miou)


def on_bounds(row: Row) -> str:
    """Return the sentence on a row that has a certified accuracy."""
    return (
        f"The true robust accuracy on these samples lies between {row.certified:.1%}, which your "
        f"verifier certified, and the best known {row.best_known:.1%}."
    )


def on_draws(evaluation: Evaluation) -> Iterator[str]:
    """Yield what a reader must know of the errors of a random model's accuracies."""
    if evaluation.standard_error:
        yield ERROR_LEGEND
    if evaluation.miou and evaluation.random_model:
        yield "The figures are means over draws. Segmentation has no standard errors for those."
    records = evaluation.records
    spread = standard_error(records, SINGLE_PASS)
    if spread is not None and "scored" in records and not evaluation.understatement:
        mean = (column_sum(records, "reported") or 0) / evaluation.samples
        yield (
            f"Our passes over the attack's results average {mean:.1%}, and a single pass has a "
            f"standard deviation of {100 * spread:.1f} points."
        )


def largest_error(evaluations: Sequence[Evaluation]) -> str | None:
    """Return a sentence on the largest standard error of these evaluations, if any has one."""
    errors: list[float] = []
    for evaluation in evaluations:
        if evaluation.standard_error:
            errors += filter(None, vars(evaluation.standard_error).values())
    if not errors:
        return None
    return (
        "The accuracies that we measured on a random model are means over several passes, with a "
        f"standard error of at most {in_points(max(errors))}."
    )


def is_unscored_by_program(evaluation: Evaluation, run: Run) -> bool:
    """Return whether `ioaf run` watched this attack, and saw nobody but us score its results."""
    return bool(run.command) and evaluation.scored_by == "ioaf" and not evaluation.is_ours


def scoring(evaluation: Evaluation, run: Run) -> str | None:
    """Return a sentence on who computed the reported accuracy, if one is shown."""
    if evaluation.scored_by is None or "reported" not in accuracies(evaluation):
        return None
    if terms.is_our_curve(evaluation):
        return None
    if evaluation.is_of_examples:
        return "We scored the given examples ourselves, and I1, I2 and I6 use a loss of ours."
    if is_unscored_by_program(evaluation, run):
        if evaluation.has_other_goal:  # There we do not look.
            return "We scored the attack's results ourselves. The program's own figure may differ."
        return "We scored the attack's results ourselves; the program was not seen to score them."
    if _was_changed_by_fix(evaluation) and evaluation.scored_by in _SCORERS_AFTER_FIX:
        return _SCORERS_AFTER_FIX[evaluation.scored_by]
    return _SCORERS[evaluation.scored_by]


def is_trained_on(evaluation: VerdictFields) -> bool:
    """Return whether the attack is part of adversarial training, which we leave alone."""
    return TRAINING in evaluation.finding_codes


def is_only_metrics(evaluation: Evaluation) -> bool:
    """Return whether this is the result of `masking_metrics`, which gives no verdict."""
    return evaluation.is_ours and bool(evaluation.metrics) and evaluation.verdict != "invalid"


def is_aside(evaluation: Evaluation) -> bool:
    """Return whether the evaluation claims no accuracy, so that its verdict says nothing."""
    return is_trained_on(evaluation) or is_only_metrics(evaluation)


def trained_on(evaluation: Evaluation) -> str:
    """Return the note on an attack that is part of training. Its first finding says just that."""
    calls = counted(evaluation.calls, "call")
    counts = f" ({calls}, {evaluation.samples:,} samples)" if evaluation.samples else ""
    attack = f"{source(evaluation)} at {evaluation.site}"
    note = f"{attack} is part of training, and was left alone{counts}."
    further_messages = [finding.message for finding in evaluation.findings[1:]]
    return " ".join([note, *further_messages])


def first_sentence(message: str) -> str:
    """Return the first sentence of a finding's message, which says what happened."""
    prose, _ = advice.split(message)
    return prose.partition(". ")[0].rstrip(".") + "."


def findings(evaluation: Evaluation, *, with_reason: bool = False) -> list[Finding]:
    """Return the findings to show. One that is the verdict's reason comes only `with_reason`."""
    shown = evaluation.findings
    if not with_reason:
        shown = [finding for finding in shown if finding.message != evaluation.reason]
    if evaluation.received == "repaired":  # The weakness of its first attack no longer matters.
        return [finding for finding in shown if finding.effect != "unreliable"]
    return shown


def causes(evaluation: Evaluation) -> list[str]:
    """Return the codes of the findings and the indicators that count against the accuracy."""
    codes = [finding.code for finding in findings(evaluation) if finding.effect]
    if evaluation.received == "repaired":
        codes += evaluation.remaining or []
    else:
        codes += evaluation.triggered
    return list(dict.fromkeys(codes))


def harmful_causes(evaluation: Evaluation) -> list[str]:
    """Return those of the `causes` that we have not measured as harmless."""
    return [code for code in causes(evaluation) if not is_harmless(code, evaluation)]


def is_harmless(code: str, evaluation: Evaluation) -> bool:
    """Return whether this indicator or finding suggests a weak attack, which we then ruled out."""
    if evaluation.verdict in ("invalid", "unreliable") or code in unanswered(evaluation):
        return False
    return code in evaluation.triggered or code in evaluation.weak_attack_codes


def of_first_attack(evaluation: Evaluation) -> str | None:
    """Return which indicators a repair began with and which it left, if any triggered."""
    if not evaluation.triggered:
        return None
    before = names.listed(map(signs.with_name, evaluation.triggered))
    after = names.listed(map(signs.with_name, evaluation.remaining or [])) or "none"
    return (
        f"The repair began with {FIRST_ATTACK}, which triggered {before}. "
        f"After the repair, {after} triggered."
    )


def remarks(evaluation: Evaluation) -> Iterator[str]:
    """Yield a sentence for each circumstance that changes how the accuracies are to be read."""
    if evaluation.on_target:
        yield "The accuracies are those of the target, and not of the model that was attacked."
    if evaluation.targeted and terms.has_classes(evaluation):
        yield "The attack is targeted, so each accuracy is the share not in the target class."
    if evaluation.tags and not evaluation.targeted:
        yield "The task is multi-label, so a sample counts as correct only if all its tags are."
    yield from _remarks_on_counting(evaluation)
    if "scored" in evaluation.records and evaluation.scored_by != "library":
        yield "The reported accuracy is that of the program's own passes."
    if has_distances(evaluation) and not terms.is_our_curve(evaluation):  # That has its own rows.
        yield Distances(evaluation).summary()
    yield from _remarks_on_inference(evaluation.inferred)


def _remarks_on_inference(inferred: Sequence[str]) -> Iterator[str]:
    """An entry is the name of a setting, or a clause such as "that y is `boxes`"."""
    settings = [_INFERRED.get(name, name) for name in inferred if not name.startswith("that ")]
    if settings:
        yield f"We inferred {names.listed(settings)} from what the program did."
    for clause in inferred:
        if clause.startswith("that "):
            yield f"We inferred {clause}."


def _remarks_on_counting(evaluation: Evaluation) -> Iterator[str]:
    noun = terms.sample(evaluation)
    if distinct_samples(evaluation) < evaluation.samples:
        robust = lowest_by_sample(evaluation, evaluation.sample_records[evaluation.received])
        remark = f"These are {len(robust)} distinct {noun}s, counted once for each attack on them."
        if not evaluation.is_segmentation:
            remark += f" {sum(robust.values()) / len(robust):.1%} survived every time."
        yield remark
    attack_counts: Any = evaluation.records.get("attacks", [])
    if 0 in attack_counts:
        is_classifier = not evaluation.has_other_goal
        skipped = counted(attack_counts.count(0), "misclassified sample" if is_classifier else noun)
        yield f"The accuracies include {skipped} that the program skipped."
    most = max(filter(None, attack_counts), default=1)
    if most > 1:
        yield f"A sample was attacked up to {most} times, and counts once, with its worst result."


def general_meaning(code: str, evaluation: Evaluation) -> str:
    """Return what one of the six indicators means in this evaluation's kind of task."""
    if evaluation.is_segmentation and code in _MEANINGS_FOR_IMAGES:
        return _MEANINGS_FOR_IMAGES[code]
    if not evaluation.is_judged and code in _MEANINGS_IF_NOT_JUDGED:
        return _MEANINGS_IF_NOT_JUDGED[code]
    return BY_CODE[code].meaning


def meaning(code: str, evaluation: Evaluation) -> str:
    """Return what a triggered indicator means, followed by its reason in this evaluation."""
    result = evaluation.indicators[code]
    sentences = []
    if code in BY_CODE:  # A later release may have further indicators.
        sentences.append(general_meaning(code, evaluation))
    if result.reason:
        sentences.append(f"{result.reason[0].upper()}{result.reason[1:]}.")
    return " ".join(sentences)


def cure(code: str, evaluation: Evaluation) -> str:
    """Return the advice for a triggered indicator, or else its general mitigation."""
    result = evaluation.indicators[code]
    if result.advice:
        return result.advice
    if not terms.has_classes(evaluation) and code in _MITIGATIONS_WITHOUT_CLASSES:
        return _MITIGATIONS_WITHOUT_CLASSES[code]
    return BY_CODE[code].mitigation if code in BY_CODE else ""


def next_step(evaluation: VerdictFields) -> str | None:
    """Return the evaluation's advice, unless an indicator or a finding gives the same code."""
    _, code = advice.split(evaluation.advice or "")
    said = [result.advice or "" for result in evaluation.indicators.values()]
    said += [finding.message for finding in evaluation.findings]
    if any(code in message for message in said):
        return None
    return evaluation.advice


def error_heading(evaluations: Sequence[Evaluation]) -> str:
    """Return the heading of the column that has `too_high_by` of these evaluations."""
    is_too_low = [bool(evaluation.understatement) for evaluation in evaluations]
    if not any(is_too_low):
        return "points too high"
    return "error in points" if all(is_too_low) else "points too high, unless marked"


def too_high_by(evaluation: Evaluation) -> str:
    """Return the error in points, as a cell of a table."""
    if evaluation.understatement:
        return f"about {points(evaluation.understatement)} too low"
    overstatement = evaluation.overstatement
    if overstatement is None:
        return ""
    low, high = overstatement.interval
    parts = [f"{points(overstatement.proved)} proved"]
    if is_unbounded(evaluation):
        if points(low) != points(overstatement.proved):
            parts.append(f"very likely {points(low)} or more")
        parts.append("no upper bound")
    elif points(high) != points(overstatement.proved):
        parts.append(f"very likely {points(low)} to {points(high)}")
    if has_estimate(evaluation):
        parts.append(f"estimate {points(overstatement.estimate)}")
    cell = ", ".join(parts)
    if evaluation.miou_overstatement is not None:
        return f"pixel accuracy: {cell}; mIoU: {points(evaluation.miou_overstatement)} proved"
    return cell


def verdict_cell(evaluation: Evaluation) -> str:
    """Return the verdict as a cell of a table, with that on the evaluation's repair if one ran."""
    if terms.was_repaired(evaluation):
        of_repair = spaced(evaluation.repaired_verdict or "not_checked")
        return f"{spaced(evaluation.verdict)}; repaired: {of_repair}"
    return spaced(evaluation.verdict)


def indicator_cell(result: IndicatorResult | None) -> str:
    """Return an indicator's result as a cell of a table, which `INDICATOR_LEGEND` explains."""
    if result is None or result.status == "not_measured":
        return "?"
    if result.status == "triggered":
        return f"{result.count}/{result.of}"
    return "clear" if result.status == "clear" else "n/a"


def circumstances(run: Run) -> Iterator[str]:
    """Yield a sentence if the run was cut short, and one if `ioaf run` was given options."""
    if run.partial:
        yield f"This report is partial: {run.ended_by or 'the run did not finish'}."
    flags = []
    for option, value in run.options.items():
        if value and option != "name":
            flag = "--" + option.replace("_", "-")
            flags.append(flag)
            if value is not True:
                flags.append(str(value))
    if flags:
        yield f"This report was made with {' '.join(flags)}."
