"""The words that every view of a report shares."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from . import advice, answer
from .comparisons import WorstCase, per_sample
from .data import Evaluation, IndicatorResult, Run
from .indicators import BY_CODE, INDICATORS
from .overstatement import sampling_interval
from .verdicts import unanswered

NOTHING_SEEN = "no attack was seen, so nothing was checked"

_MOSTLY_DISTINCT = 0.9  # data sets have a few duplicates of their own
_LISTED_TAGS = 10


def printable(words: object) -> str:
    """Names and messages come from the user's program, and may hold control codes."""
    return "".join(char if char.isprintable() else " " for char in str(words))


def spaced(name: str) -> str:
    return name.replace("_", " ")


def name(evaluation: Evaluation) -> str:
    parts = [evaluation.library, evaluation.library_version, evaluation.attack]
    return " ".join(filter(None, parts))


def threat(evaluation: Evaluation) -> str:
    facts = ["targeted"] if evaluation.targeted else []
    if evaluation.norm:
        budget = "" if evaluation.eps is None else f" eps={evaluation.eps:.4g}"
        facts.append("minimum " * evaluation.minimum_norm + evaluation.norm + budget)
    return ", ".join([*facts, *evaluation.task])


def title(evaluation: Evaluation) -> str:
    samples = f"{evaluation.samples} sample" + "s" * (evaluation.samples != 1)
    facts = ", ".join(filter(None, [threat(evaluation), samples]))
    return f"{name(evaluation)} at {evaluation.site} ({facts})"


def accuracies(evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """The name of each that was measured, and its value with its sampling interval."""
    for column, share in vars(evaluation.accuracy).items():
        if share is not None:
            ends = sampling_interval(evaluation, column)
            interval = f" [{100 * ends[0]:.1f}, {100 * ends[1]:.1f}]" if ends else ""
            yield column, f"{share:.1%}{interval}"


def remarks(evaluation: Evaluation) -> Iterator[str]:
    yield from answer.remarks(evaluation)
    if evaluation.on_target:
        yield "Measured on the target, not on the model that was attacked."
    if evaluation.targeted:
        yield "Targeted attack: each accuracy is the share that is not in its target class."
    yield from _tags(evaluation)
    robust = per_sample(evaluation, "reported") if evaluation.records else {}
    if 0 < len(robust) < _MOSTLY_DISTINCT * evaluation.samples:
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


def _tags(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.tags and not evaluation.targeted:
        yield "Multi-label: a sample counts as correct only if all its tags are."
    state = "at their targets" if evaluation.targeted else "correct"
    for column, shares in (each for each in evaluation.tags.items() if each[1]):
        listed = ", ".join(f"{share:.0%}" for share in shares[:_LISTED_TAGS])
        listed += ", ..." * (len(shares) > _LISTED_TAGS)
        yield f"Tags {state}, {spaced(column)}: {statistics.fmean(shares):.1%} ({listed})."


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
    decides = evaluation.verdict in ("invalid", "unreliable") or evaluation.tolerance is None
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


def worst_case(case: WorstCase) -> str:
    return (
        f"{case.accuracy:.1%} of {case.samples} samples survive all of {', '.join(case.attacks)} "
        f"up to {case.norm} eps={case.eps:.4g} (model {case.model})"
    )


def circumstances(run: Run) -> Iterator[str]:
    if run.partial:
        yield f"This report is partial: {run.ended_by or 'the run did not finish'}."
    if flags := [
        f"--{key.replace('_', '-')}" + ("" if value is True else f" {value}")
        for key, value in run.options.items()
        if value
    ]:
        yield f"Run with {' '.join(flags)}."


HARMLESS = "measured as harmless"
LEGEND = (
    "Brackets hold 95% intervals. A triggered indicator shows its count of samples, and ? one that "
    "went unmeasured."
)


def overview(evaluations: Sequence[Evaluation]) -> list[list[str]]:
    """A heading and one row per evaluation, after Table 1 of Pintor et al."""
    columns = ["clean", "reported", "best_point"]
    columns += ["repaired"] * any(each.accuracy.repaired is not None for each in evaluations)
    heading = ["attack", "site", "threat model", "samples", *INDICATORS, *map(spaced, columns)]
    return [
        [*heading, "points too high", "verdict"],
        *(
            [
                *(name(each), each.site, threat(each), str(each.samples)),
                *(mark(each.indicators.get(code)) for code in INDICATORS),
                *(dict(accuracies(each)).get(column, "") for column in columns),
                too_high_by(each),
                spaced(each.verdict),
            ]
            for each in evaluations
        ),
    ]
