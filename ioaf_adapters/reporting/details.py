"""This module lists what a report says about one evaluation, for the terminal and the page alike.

The details are a list of `Statement`s, each with a label in the margin: what ran, the accuracies,
each finding, each triggered indicator with its fix, and the indicators that did not trigger.
`sections` adds them to a report, and the views only set them in type.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from . import advice, terms, wording
from .answer import answer, interval_and_cost
from .data import Evaluation, Finding, Run, Verdict, VerdictFields
from .indicators import INDICATORS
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

    def __init__(self, run: Run, *, is_folded: bool) -> None:
        self._run = run
        self._is_folded = is_folded
        self._explanations: set[str] = set()
        self._snippets: set[str] = set()  # This is the code shown for the current evaluation.

    def statements(self, evaluation: Evaluation) -> list[Statement]:
        """Return the rows of the evaluation's details."""
        self._snippets.clear()
        if self._is_folded:
            self._explanations.clear()
        rows = [Statement("attack", wording.title(evaluation))]
        if not self._is_folded:
            rows.append(Statement("verdict", answer(evaluation), verdict=evaluation.verdict))
        if evaluation.likeliest_cause:
            rows.append(Statement("cause", evaluation.likeliest_cause.message))
        rows += self._accuracies(evaluation)
        rows += [self._finding(finding, evaluation) for finding in wording.findings(evaluation)]
        if evaluation.received == "repaired":
            indicators = wording.of_first_attack(evaluation)
            if indicators:
                rows.append(Statement("indicators", indicators))
            return rows
        for code in evaluation.triggered:
            rows += self._triggered(code, evaluation)
        rows += self._outcome(evaluation)
        rows += _untriggered(evaluation)
        return rows

    def _accuracies(self, evaluation: Evaluation) -> Iterator[Statement]:
        measures = {
            terms.measure(evaluation): wording.accuracies(evaluation),
            terms.MIOU: wording.mious(evaluation),
        }
        for measure, values in measures.items():
            figures = list(wording.labelled(values, evaluation, self._run))
            for start in range(0, len(figures), _ACCURACIES_PER_LINE):
                label = measure if start == 0 else ""
                line = "   ".join(figures[start : start + _ACCURACIES_PER_LINE])
                yield Statement(label, line, "strong")
        remarks = [*wording.on_draws(evaluation), *interval_and_cost(evaluation)]
        if evaluation.has_margin and evaluation.received_accuracy is not None:
            remarks.append(terms.on_margin(evaluation))
        remarks += wording.remarks(evaluation)
        if remarks:
            yield Statement("", " ".join(remarks), "quiet")
        scoring = wording.scoring(evaluation, self._run)
        if scoring:
            if wording.is_unscored_by_program(evaluation, self._run):  # This may be a surprise.
                yield Statement("", scoring)
            else:
                yield Statement("", scoring, "quiet")

    def _finding(self, finding: Finding, evaluation: Evaluation) -> Statement:
        if not wording.is_harmless(finding.code, evaluation):
            return self._advice("finding", f"{finding.code}: ", finding.message)
        lead = f"{finding.code}, {wording.HARMLESS}: "
        if self._is_folded:
            return self._advice("finding", lead, finding.message)
        prose, _ = advice.split(finding.message)
        first_sentence = prose.partition(". ")[0].rstrip(".")
        return Statement("finding", f"{lead}{first_sentence}.", "quiet")

    def _triggered(self, code: str, evaluation: Evaluation) -> Iterator[Statement]:
        result = evaluation.indicators[code]
        noun = terms.sample(evaluation)
        count = f"{INDICATORS.get(code, code)}: {result.count} of {result.of} {noun}s"
        if wording.is_harmless(code, evaluation):
            yield Statement(code, f"{count}, {wording.HARMLESS}", "quiet")
            return
        yield Statement(code, count, "alarming")
        explanation = wording.meaning(code, evaluation)
        if explanation not in self._explanations:
            self._explanations.add(explanation)
            yield Statement("", explanation)
        # Pintor et al. call the mitigation of I1 "M1", and so on.
        yield self._advice("", f"Fix (M{code[1:]}): ", wording.cure(code, evaluation))

    def _outcome(self, evaluation: Evaluation) -> Iterator[Statement]:
        """Yield the verdict on the repair if one ran, or else what to do next."""
        if evaluation.repaired_verdict:
            verdict, why = of_repair(evaluation)
            yield Statement("repaired", why, verdict=verdict)
            return
        next_step = wording.next_step(evaluation)
        if next_step:
            yield self._advice("next", "", next_step)

    def _advice(self, label: str, lead: str, message: str) -> Statement:
        """Set the message's code apart, or point back to it if it has been shown."""
        prose, code = advice.split(message)
        if code in self._snippets:
            return Statement(label, f"{prose.removesuffix(':')}, as above.", lead=lead)
        if code:
            self._snippets.add(code)
        return Statement(label, prose, lead=lead, code=code)


def _untriggered(evaluation: VerdictFields) -> Iterator[Statement]:
    """Yield a row for each group of indicators that share their status and its reason."""
    codes_by_outcome: dict[tuple[str, str | None], list[str]] = {}
    for code, result in evaluation.indicators.items():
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
