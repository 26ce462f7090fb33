"""This module lists what a report says about one evaluation, for the terminal and the page alike.

The details are a list of `Statement`s, each with a label in the margin: what ran, the accuracies,
each finding, each triggered indicator with its fix, and the indicators that did not trigger.
`sections` adds them to a report, and the views only set them in type.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from . import advice, alerts, signs, standing, terms, wording
from .answer import answer, on_cost, on_interval
from .data import Evaluation, Finding, IndicatorResult, Run, Verdict
from .distances import Distances, has_distances
from .indicators import INDICATORS
from .rows import REPAIRED
from .table import Overview
from .verdicts import of_repair

_ACCURACIES_PER_LINE = 2
_STATUS_LABELS = {"clear": "clear", "not_applicable": "n/a", "not_measured": "unmeasured"}


@dataclass(frozen=True)
class Statement:
    """This is one row of an evaluation's details.

    Attributes:
        label: The word in the margin. It is empty if the row continues the one above.
        text: What the row says.
        tone: How much the text should stand out.
        verdict: A verdict that comes before the text, in its colour.
        lead: Words that come before the text, in bold.
        code: Code that follows the text, for the reader to copy.
    """

    label: str
    text: str
    tone: Literal["plain", "strong", "quiet", "alarming"] = "plain"
    verdict: Verdict | None = None
    lead: str = ""
    code: str = ""


class Narrator:
    """This writes the statements on a report's evaluations, and remembers what it has said.

    With `is_folded`, the reader opens each evaluation on its own, under a title that already has
    its verdict. Otherwise they follow one another, so they are kept short: an indicator is
    explained only once, and a harmless finding gets only its first sentence.
    """

    def __init__(self, overview: Overview, run: Run, *, is_folded: bool) -> None:
        self.is_folded = is_folded
        self._overview = overview
        self._run = run
        self._explanations: set[str] = set()
        self._snippets: set[str] = set()  # This is the code shown for the current evaluation.

    def begin(self) -> None:
        """Start on the next block of details."""
        self._snippets.clear()
        if self.is_folded:
            self._explanations.clear()

    def statements(self, evaluation: Evaluation) -> list[Statement]:
        """Return the rows of the evaluation's details."""
        self.begin()
        rows = [Statement("attack", wording.title(evaluation))]
        if not self.is_folded:
            rows.append(Statement("verdict", answer(evaluation), verdict=evaluation.verdict))
        if evaluation.likeliest_cause:
            rows.append(Statement("cause", evaluation.likeliest_cause.message))
        rows += self._replacement(evaluation)
        if terms.is_our_curve(evaluation):
            rows += _distances(evaluation)
        else:
            rows += self._accuracies(evaluation)
        rows += self._circumstances(evaluation)
        rows += [self.finding(finding, evaluation) for finding in wording.findings(evaluation)]
        if evaluation.received == "repaired":
            indicators = wording.of_first_attack(evaluation)
            if indicators:
                rows.append(Statement("indicators", indicators))
            return rows
        for code in evaluation.triggered:
            rows += self.triggered(code, evaluation)
        next_step = self.next_step(evaluation)
        if next_step:
            rows.append(self.advice("next", "", next_step))
        rows += untriggered(evaluation.indicators)
        return rows

    def _replacement(self, evaluation: Evaluation) -> Iterator[Statement]:
        """Yield the result of the evaluation's repair, and that of an attack that supersedes it."""
        has_own_repair = terms.was_repaired(evaluation)
        if has_own_repair:
            verdict, why = of_repair(evaluation)
            words = f"at {evaluation.accuracy.repaired:.1%}, {signs.spelled_out(why)}"
            yield Statement("repaired", words, verdict=verdict)
        row = self._overview.row_of(evaluation)
        if row and standing.is_superseded(evaluation, self._overview):
            attack, cell = row.strongest
            if attack != REPAIRED or cell.evaluation is not evaluation or not has_own_repair:
                words = f"{standing.strongest_attack(row)} gives {standing.figure_of(cell)}"
                yield Statement("instead", words, verdict=cell.verdict)

    def _accuracies(self, evaluation: Evaluation) -> Iterator[Statement]:
        yield from self._figures(
            terms.measure(evaluation), wording.accuracies(evaluation), evaluation
        )
        on_errors = list(wording.on_draws(evaluation))
        # The interval rests on the evaluation's own attacks, and ignores one that supersedes them.
        if terms.was_repaired(evaluation) or not standing.is_superseded(evaluation, self._overview):
            on_errors += on_interval(evaluation)
        if on_errors:
            yield Statement("", " ".join(on_errors), "quiet")
        yield from self._figures(terms.MIOU, wording.mious(evaluation), evaluation)
        row = self._overview.row_of(evaluation)
        if row and row.certified is not None and evaluation.certified is not None:
            yield Statement(terms.CERTIFIED, wording.on_bounds(row))

    def _figures(
        self, measure: str, values: dict[str, str], evaluation: Evaluation
    ) -> Iterator[Statement]:
        figures = [
            f"{wording.shown_label(label, [evaluation], self._run)} {value}"
            for label, value in values.items()
        ]
        for start in range(0, len(figures), _ACCURACIES_PER_LINE):
            line = "   ".join(figures[start : start + _ACCURACIES_PER_LINE])
            yield Statement(measure if start == 0 else "", line, "strong")

    def remarks(self, evaluation: Evaluation) -> Iterator[str]:
        """Yield the sentences on how to read the evaluation's accuracies, and who scored them."""
        if evaluation.has_margin and evaluation.received_accuracy is not None:
            yield terms.on_margin(evaluation)
        yield from wording.remarks(evaluation)
        scoring = wording.scoring(evaluation, self._run)
        if scoring:
            yield scoring

    def _circumstances(self, evaluation: Evaluation) -> Iterator[Statement]:
        surprise = None
        if wording.is_unscored_by_program(evaluation, self._run):
            surprise = wording.scoring(evaluation, self._run)
        for index, sentence in enumerate([*self.remarks(evaluation), *on_cost(evaluation)]):
            label = "notes" if index == 0 else ""
            yield Statement(label, sentence, "plain" if sentence == surprise else "quiet")

    def finding(self, finding: Finding, evaluation: Evaluation, where: str = "") -> Statement:
        """Return the row on a finding. In a sweep, `where` says at which eps it holds."""
        subject = f"{finding.code} {where}".rstrip()
        message = self._still_needed(finding.message, evaluation)
        if finding.code in alerts.CODES:
            return Statement("finding", message, "alarming", lead=f"{subject}: ")
        if not wording.is_harmless(finding.code, evaluation):
            return self.advice("finding", f"{subject}: ", message)
        lead = f"{subject}, {wording.HARMLESS}: "
        if self.is_folded:
            return self.advice("finding", lead, message)
        return Statement("finding", lead + wording.first_sentence(message), "quiet")

    def triggered(self, code: str, evaluation: Evaluation, where: str = "") -> Iterator[Statement]:
        """Yield the count of a triggered indicator, and then its meaning and its fix."""
        result = evaluation.indicators[code]
        subject = f"{INDICATORS.get(code, code)} {where}".rstrip()
        count = f"{result.count} of {result.of} {terms.sample(evaluation)}s"
        if wording.is_harmless(code, evaluation):
            yield Statement(code, f"{subject}: {count}, {wording.HARMLESS}", "quiet")
            return
        yield Statement(code, f"{subject}: {count}", "alarming")
        explanation = wording.meaning(code, evaluation)
        if explanation not in self._explanations:
            self._explanations.add(explanation)
            yield Statement("", explanation)
        cure = wording.cure(code, evaluation)
        if cure == self._still_needed(cure, evaluation):
            # Pintor et al. call the mitigation of I1 "M1", and so on.
            yield self.advice("", f"Fix (M{code[1:]}): ", cure)

    def next_step(self, evaluation: Evaluation) -> str:
        """Return the advice on what to do next, or "" if nothing is left to say."""
        return self._still_needed(wording.next_step(evaluation) or "", evaluation)

    def _still_needed(self, message: str, evaluation: Evaluation) -> str:
        return standing.with_needed_advice(message, evaluation, self._overview)

    def advice(self, label: str, lead: str, message: str) -> Statement:
        """Set the message's code apart, or point back to it if it has been shown."""
        prose, code = advice.split(message)
        if code in self._snippets:
            return Statement(label, f"{prose.removesuffix(':')}, as above.", lead=lead)
        if code:
            self._snippets.add(code)
        return Statement(label, prose, lead=lead, code=code)


def _distances(evaluation: Evaluation) -> Iterator[Statement]:
    """Yield what stands for the accuracies of a robustness curve."""
    if not has_distances(evaluation):
        return
    distances = Distances(evaluation)
    yield Statement("distance", distances.on_median(), "strong")
    clean = evaluation.accuracy.clean or 0
    sentences = [f"The clean accuracy is {clean:.1%}.", *distances.on_accuracies()]
    yield Statement("accuracy", " ".join(sentences), "strong")


def untriggered(results: Mapping[str, IndicatorResult]) -> Iterator[Statement]:
    """Yield a row for each group of indicators that share their status and its reason."""
    codes_by_outcome: dict[tuple[str, str | None], list[str]] = {}
    for code, result in results.items():
        if result.status == "triggered":
            continue
        # A clear indicator needs no reason, unless it is clear although the model is random.
        needs_reason = result.status != "clear" or result.details.get("random")
        reason = result.reason if needs_reason else None
        codes_by_outcome.setdefault((result.status, reason), []).append(code)
    for status, reason in sorted(codes_by_outcome, key=lambda outcome: outcome[0]):
        codes = codes_by_outcome[status, reason]
        if len(codes) >= len(INDICATORS):  # The verdict has said it.
            continue
        text = ", ".join(codes)
        if reason:
            text += f" ({reason})"
        yield Statement(_STATUS_LABELS[status], text, "quiet")
