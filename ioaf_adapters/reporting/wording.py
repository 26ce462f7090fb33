"""The words that every view of a report shares."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from . import advice, answer, names
from .comparisons import per_sample
from .data import Evaluation, Finding, IndicatorResult, Run
from .indicators import BY_CODE, INDICATORS
from .overstatement import distinct_samples, sampling_interval
from .verdicts import unanswered

NOTHING_SEEN = "no attack was seen, so nothing was checked"
TRAINING = "training-loop"
FIRST_ATTACK = "plain PGD"  # of a repair
_SCORERS = {
    "program": "The reported accuracy is the one that the program computed.",
    "library": "The reported accuracy is that of the library's own success flags.",
    "ioaf": "We scored the attack's results ourselves.",
}


def spaced(name: str) -> str:
    return name.replace("_", " ")


def source(evaluation: Evaluation) -> str:
    if evaluation.is_of_examples:
        return "examples given to check_examples"
    parts = [evaluation.library, evaluation.library_version, evaluation.attack]
    return " ".join(filter(None, parts))


def title(evaluation: Evaluation) -> str:
    samples = answer.counted(evaluation.samples, "sample")
    facts = ", ".join(filter(None, [names.threat(evaluation), samples]))
    return f"{source(evaluation)} at {evaluation.site} ({facts})"


def interval(ends: Sequence[float]) -> str:
    return f"[{100 * ends[0]:.1f}, {100 * ends[1]:.1f}]"


def is_unscored_by_program(evaluation: Evaluation, run: Run) -> bool:
    """Whether `ioaf run` watched this attack, and saw nobody but us score its results."""
    return bool(run.command) and evaluation.scored_by == "ioaf" and not evaluation.is_ours


def scoring(evaluation: Evaluation, run: Run) -> str | None:
    """Return a sentence on who computed the reported accuracy, if one is shown."""
    if evaluation.scored_by is None or "reported" not in dict(accuracies(evaluation)):
        return None
    if evaluation.is_of_examples:
        return "We scored the given examples ourselves, and I1, I2 and I6 use a loss of ours."
    if is_unscored_by_program(evaluation, run):
        return "We scored the attack's results ourselves; the program was not seen to score them."
    return _SCORERS[evaluation.scored_by]


def shown_accuracies(evaluation: Evaluation, run: Run) -> Iterator[tuple[str, str]]:
    """Yield the `accuracies`, and call none "reported" that the program did not report."""
    for label, value in accuracies(evaluation):
        if label == "reported" and is_unscored_by_program(evaluation, run):
            yield "scored by us", value
        else:
            yield label, value


def accuracies(evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """The name of each that was measured, and its value with its sampling interval."""
    labels = {column: spaced(column) for column in vars(evaluation.accuracy)}
    if evaluation.is_ours and evaluation.accuracy.repaired is not None:  # nobody reported these
        labels |= {"reported": "", "best_point": FIRST_ATTACK}
    for column, share in vars(evaluation.accuracy).items():
        if share is not None and labels[column]:
            ends = sampling_interval(evaluation, column)
            yield labels[column], f"{share:.1%}" + (f" {interval(ends)}" if ends else "")


def is_trained_on(evaluation: Evaluation) -> bool:
    return any(each.code == TRAINING for each in evaluation.findings)


def is_only_metrics(evaluation: Evaluation) -> bool:
    return evaluation.is_ours and bool(evaluation.metrics) and evaluation.verdict != "invalid"


def is_aside(evaluation: Evaluation) -> bool:
    """Whether it claims no accuracy that could be wrong, so that its verdict says nothing."""
    return is_trained_on(evaluation) or is_only_metrics(evaluation)


def trained_on(evaluation: Evaluation) -> str:
    calls = f"{answer.counted(evaluation.calls, 'call')}, {evaluation.samples:,} samples"
    more = (each.message for each in evaluation.findings[1:])
    what = f"{source(evaluation)} at {evaluation.site}"
    return " ".join([f"{what} is part of training, and was left alone ({calls}).", *more])


def findings(evaluation: Evaluation) -> list[Finding]:
    """Those that the verdict has not said, and that concern the accuracy which the program got."""
    is_repair = evaluation.received == "repaired"
    kept = (it for it in evaluation.findings if not (is_repair and it.effect == "unreliable"))
    return [each for each in kept if each.message != evaluation.reason]


def causes(evaluation: Evaluation) -> list[str]:
    """The codes of the indicators and findings that count against it."""
    if evaluation.received == "repaired":
        codes = evaluation.remaining or []
    else:
        codes = evaluation.triggered
    return list(dict.fromkeys([*(it.code for it in findings(evaluation) if it.effect), *codes]))


def of_first_attack(evaluation: Evaluation) -> Iterator[str]:
    """What a repair began with, and what it left."""
    if evaluation.triggered:
        triggered = ", ".join(f"{it} ({INDICATORS.get(it, it)})" for it in evaluation.triggered)
        left = ", ".join(evaluation.remaining or ()) or "none"
        yield f"Triggered by {FIRST_ATTACK}: {triggered}. After the repair: {left}."


def remarks(evaluation: Evaluation) -> Iterator[str]:
    """What changes how its accuracies are to be read."""
    if evaluation.on_target:
        yield "Measured on the target, not on the model that was attacked."
    if evaluation.targeted:
        yield "Targeted attack: each accuracy is the share that is not in its target class."
    if evaluation.tags and not evaluation.targeted:
        yield "Multi-label: a sample counts as correct only if all its tags are."
    if distinct_samples(evaluation) < evaluation.samples:
        robust = per_sample(evaluation, evaluation.sample_records[evaluation.received])
        yield (
            f"These are {len(robust)} distinct samples, counted once for each attack on them. "
            f"{sum(robust.values()) / len(robust):.1%} survived every time."
        )
    attacks: Any = evaluation.records.get("attacks") or [1]
    if skipped := attacks.count(0):
        count = answer.counted(skipped, "misclassified sample")
        yield f"The accuracies include {count} that the program skipped."
    if (most := max(each or 0 for each in attacks)) > 1:
        yield f"A sample was attacked up to {most} times, and counts once, with its worst result."
    if "scored" in evaluation.records:
        yield "The reported accuracy is that of the program's own passes."
    if evaluation.minimum_norm and (distances := _distances(evaluation)):
        found = answer.counted(len(distances), "broken sample")
        yield f"The median distance is {statistics.median(distances):.4g}, over {found}."
    if evaluation.inferred:
        yield f"Inferred from what the attack did: {', '.join(evaluation.inferred)}."


def _distances(evaluation: Evaluation) -> list[float]:
    """Of the best points of the samples that were classified correctly and then broken."""
    records: Any = evaluation.records
    columns = (records.get(name, ()) for name in ("distance", "clean", "best_point"))
    rows = zip(*columns, strict=False)
    return [far for far, clean, best in rows if far is not None and clean > 0.5 >= best]


def meaning(code: str, indicator: IndicatorResult) -> str:
    remark = indicator.reason and f"{indicator.reason[0].upper()}{indicator.reason[1:]}."
    return " ".join(filter(None, [getattr(BY_CODE.get(code), "meaning", None), remark]))


def cure(code: str, indicator: IndicatorResult) -> str:
    return indicator.advice or getattr(BY_CODE.get(code), "mitigation", "")


def is_harmless(code: str, evaluation: Evaluation) -> bool:
    """Whether this indicator or finding would have decided the verdict, but for the measurement."""
    weak = (each.code for each in evaluation.findings if each.effect == "unreliable")
    decides = evaluation.verdict in ("invalid", "unreliable")
    is_open = code in unanswered(evaluation)
    return not decides and not is_open and code in (*evaluation.triggered, *weak)


def next_step(evaluation: Evaluation) -> str | None:
    """The advice for an overstatement, unless that for its cause has the same code."""
    given = [each.advice or "" for each in evaluation.indicators.values()]
    given += [each.message for each in evaluation.findings]
    code = advice.split(evaluation.advice or "")[1]
    return None if any(code in each for each in given) else evaluation.advice


def too_high_by(evaluation: Evaluation) -> str:
    """A cell of the table, in points."""
    if (size := evaluation.overstatement) is None:
        return ""
    return "{} [{}, {}]".format(*map(answer.points, (size.estimate, *size.interval)))


def mark(indicator: IndicatorResult | None) -> str:
    """An indicator's cell in a table."""
    if indicator is None or indicator.status == "not_measured":
        return "?"
    words = {"clear": "clear", "not_applicable": "n/a"}
    return words.get(indicator.status, f"{indicator.count}/{indicator.of}")


def circumstances(run: Run) -> Iterator[str]:
    if run.partial:
        yield f"This report is partial: {run.ended_by or 'the run did not finish'}."
    if flags := [
        f"--{key.replace('_', '-')}" + ("" if value is True else f" {value}")
        for key, value in run.options.items()
        if value and key != "name"
    ]:
        yield f"Run with {' '.join(flags)}."


HARMLESS = "measured as harmless"
LEGEND = (
    "Brackets hold 95% intervals. A triggered indicator shows its count of samples, and ? one that "
    "went unmeasured."
)


def by_evaluation(evaluations: Sequence[Evaluation]) -> list[list[str]]:
    """A heading and one row per evaluation, after Table 1 of Pintor et al."""
    shares = [dict(accuracies(each)) for each in evaluations]
    further = [it for it in (FIRST_ATTACK, "repaired") if any(it in each for each in shares)]
    columns = ["clean", "reported", "best point", *further]
    heading = ["attack", "site", "threat model", "samples", *INDICATORS, *columns]
    return [
        [*heading, "scored by", "points too high", "verdict"],
        *(
            [
                *(source(each), each.site, names.threat(each), str(each.samples)),
                *(mark(each.indicators.get(code)) for code in INDICATORS),
                *(own.get(column, "") for column in columns),
                each.scored_by or "",
                too_high_by(each),
                spaced(each.verdict),
            ]
            for each, own in zip(evaluations, shares, strict=True)
        ),
    ]
