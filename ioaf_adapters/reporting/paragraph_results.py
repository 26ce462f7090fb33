"""This module words the results in the paragraph for a paper: what failed, and which figures stand.

It tells the story of `standing`, in the words of `signs`, and so quotes no code. "We" are the
paper's authors. Many models or values of eps share a sentence, since the table has each figure.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

from . import contradictions, names, signs, standing, wording
from .answer import in_points, rank_of
from .data import Cause, Evaluation, Verdict
from .distances import Distances, has_distances
from .indicators import Indicator
from .names import LONGEST_LIST, listed
from .rows import REPAIRED, Row
from .standing import VERDICT_PHRASES, as_sentence
from .sweeps import experiments_in, sweeps_in
from .table import Overview
from .terms import is_our_curve
from .verdicts import is_too_high

_Fault = Literal["invalid", "too high", "too low", "in doubt", "not checked"]

_MOST_FAILURES = 5  # So many kinds of failure get sentences of their own.
_MOST_QUOTED_VALUES = 6  # A longer sweep is quoted at so many values of eps.
_UNFINISHED = "Its budget ran out before it had finished."


class Results:
    """This writes the sentences on the results of one report."""

    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._rows = overview.rows
        self._rows_by_model: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self._rows:
            self._rows_by_model[row.model].append(row)
        self._quoted_rows = [row for table in overview.tables for row in table.last_rows]
        self._sweeps = sweeps_in(overview)
        swept = {id(row) for sweep in self._sweeps for row in sweep.rows}
        self._single_rows = [row for row in self._quoted_rows if id(row) not in swept]
        self._threats_differ = len({row.threat for row in self._quoted_rows}) > 1
        self._sizes_differ = len({row.samples for row in self._quoted_rows}) > 1

    def figures(self) -> Iterator[str]:
        """Yield the verdicts that stand, and the bounds on each robust accuracy."""
        yield from self._verdicts()
        yield from self._clean()
        yield from self._best_known()
        yield from self._certified()

    def _where(self, rows: Sequence[Row]) -> str:
        """Return the words that tell these rows from the others, after a space, or else ""."""
        by_model: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            by_model[row.model].append(row)
        parts = {
            model: _part_of_model(of_model, self._rows_by_model[model])
            for model, of_model in by_model.items()
        }
        if len(self._rows_by_model) == 1:
            return f" {listed(parts.values())}".rstrip()
        return " against " + listed(f"{model} {part}".rstrip() for model, part in parts.items())

    def failures(self, *, of_repairs: bool) -> Iterator[str]:
        """Yield which of the repairs, or of the other attacks, failed and why.

        Attacks of one name that failed alike share their sentences.
        """
        groups: defaultdict[Hashable, list[Evaluation]] = defaultdict(list)
        for experiment in experiments_in(self._overview):
            if (experiment.worst.received == "repaired") != of_repairs:
                continue
            by_fault: defaultdict[Hashable, list[Evaluation]] = defaultdict(list)
            for evaluation in experiment.evaluations:
                if evaluation.verdict != "no_known_failure" and self._overview.row_of(evaluation):
                    is_superseded = standing.is_superseded(evaluation, self._overview)
                    by_fault[_fault_of(evaluation), is_superseded].append(evaluation)
            attack = self._overview.attack_of(experiment.worst)
            for fault, evaluations in by_fault.items():
                is_of_pixels = experiment.worst.is_segmentation
                groups[attack, fault, is_of_pixels, tuple(_codes(evaluations))] += evaluations
        worst_first = sorted(groups.values(), key=lambda group: rank_of(group[0].verdict))
        cause_before = None
        for group in worst_first[:_MOST_FAILURES]:
            yield from self._failure(group, cause_before)
            cause_before = _shared_cause(group)
        further = sum(map(len, worst_first[_MOST_FAILURES:]))
        if further:
            yield f"The table marks the other accuracies that did not pass ({further:,})."

    def _failure(self, evaluations: list[Evaluation], cause_before: Cause | None) -> Iterator[str]:
        first = evaluations[0]
        attack = standing.subject(self._overview.attack_of(first), first)
        where = self._where([row for row in map(self._overview.row_of, evaluations) if row])
        match _fault_of(first):
            case "invalid":
                words = f"the accuracy under {attack}{where} is invalid"
            case "too high":
                words = f"{attack} was too weak{where}: {standing.excess(evaluations)}"
            case "too low":
                largest = max(evaluation.understatement or 0 for evaluation in evaluations)
                amount = "about" if len(evaluations) == 1 else "up to"
                words = (
                    f"the accuracy under {attack}{where} is too low by {amount} "
                    f"{in_points(largest)}, since a sample counts as broken after one unlucky draw"
                )
            case "in doubt":
                words = f"{attack} showed signs of failure{where}, whose effect is unknown"
            case "not checked":
                words = f"{attack} could not be fully checked{where}"
        yield as_sentence(words)

        is_repair = first.received == "repaired"
        pronoun = "it" if words.startswith(attack) else "the attack"
        reasons = signs.in_words(_codes(evaluations), pronoun, is_repair=is_repair)
        if reasons:
            yield as_sentence(reasons)
        if is_repair and any(evaluation.repair_unfinished for evaluation in evaluations):
            yield _UNFINISHED
        cause = _shared_cause(evaluations)
        if cause:
            yield "The likeliest cause is the same." if cause == cause_before else cause.message

    def _verdicts(self) -> Iterator[str]:
        """Yield the verdict on each row's strongest attack, as the table has it."""
        if len(self._rows) == 1:
            yield from _verdict_on_only_row(self._rows[0])
            return
        repaired = [
            row for row in self._single_rows if len(row.cells) > 1 and row.strongest[1].is_repair
        ]
        if repaired:
            figures = (standing.figure_of(row.strongest[1]) + self._for(row) for row in repaired)
            yield as_sentence(f"{standing.strongest_attack(repaired[0])} gives {listed(figures)}")
        by_verdict: defaultdict[Verdict, list[Row]] = defaultdict(list)
        for row in self._rows:
            by_verdict[row.verdict].append(row)
        attacks = {standing.strongest_attack(row) for row in self._rows}
        attack = attacks.pop() if len(attacks) == 1 else "the strongest attack"
        if len(by_verdict) == 1:
            yield f"In every case, {attack} {VERDICT_PHRASES[self._rows[0].verdict]}."
            return
        clauses = [
            phrase + (self._where(by_verdict[verdict]) or " in some cases")
            for verdict, phrase in VERDICT_PHRASES.items()
            if verdict in by_verdict
        ]
        yield as_sentence(f"{attack} {', and '.join(clauses)}")

    def _clean(self) -> Iterator[str]:
        """Yield the clean accuracy of each classifier, unless its rows differ in it."""
        figures = []
        for model, rows in self._rows_by_model.items():
            accuracies = {row.clean for row in rows}
            first = rows[0].evaluations[0]
            is_usual = not (first.has_other_goal or first.targeted or first.epoch)
            if len(accuracies) == 1 and None not in accuracies and is_usual:
                where = f" for {model}" if len(self._rows_by_model) > 1 else ""
                figures.append(f"{rows[0].clean:.1%}{where}")
        if figures:
            yield f"The clean accuracy is {listed(figures)}."

    def _best_known(self) -> Iterator[str]:
        """Yield the best known accuracies. A segmenter has two, and a sweep has one sentence."""
        swept: defaultdict[Hashable, dict[float, Row]] = defaultdict(dict)
        for sweep in self._sweeps:
            setting = (sweep.model, sweep.threat, sweep.rows[0].samples)
            swept[setting] |= {row.eps or 0: row for row in sweep.rows}
        measured = [row for row in self._quoted_rows if row.best_known is not None]
        singles = [row for row in self._single_rows if row.best_known is not None]

        clauses = []
        for is_of_pixels, measure in ((False, "accuracy"), (True, "pixel accuracy")):
            rows = [row for row in singles if row.is_segmentation == is_of_pixels]
            if rows:
                figures = listed(_with_interval(row) + self._for(row) for row in rows)
                clauses.append(f"the best known robust {measure} is {figures}")
        for rows_by_eps in list(swept.values())[:LONGEST_LIST]:
            rows = [row for _, row in sorted(rows_by_eps.items()) if row.best_known is not None]
            if rows:
                clauses.append(
                    self._along_sweep(rows, names_threat=len(swept) > 1 or bool(singles))
                )
        if not clauses:
            return
        yield f"Counting every adversarial example found, {clauses[0]}."
        yield from map(as_sentence, clauses[1:])
        mious = [row for row in measured if row.best_known_miou is not None]
        if mious:
            figures = listed(f"{row.best_known_miou:.1%}{self._for(row)}" for row in mious)
            yield f"The best known robust mIoU is {figures}."
        yield _on_brackets(measured)

    def _along_sweep(self, rows: list[Row], *, names_threat: bool) -> str:
        count = min(len(rows), _MOST_QUOTED_VALUES)
        last = len(rows) - 1
        quoted = [rows[round(last * index / max(1, count - 1))] for index in range(count)]
        figures = listed(
            f"{_with_interval(row)} at eps={names.distance(row.eps or 0)}" for row in quoted
        )
        first = rows[0]
        subject = f"the best known robust {first.figures[0].measure}"
        if names_threat:
            subject += f" of {first.model} under {names.threat_without_eps(first.evaluations[0])}"
        return f"{subject} is {figures}"

    def _for(self, row: Row) -> str:
        """Return the words that tell a quoted row from the others, after a space, or else ""."""
        words = ""
        if len(self._rows_by_model) > 1 or len(self._overview.tables) > 1:
            words += f" for {row.model}"
        if row.epoch:
            words += f" at epoch {row.epoch}"
        if row.evaluations[0].has_margin and len(self._rows) > 1:  # Each attack has its own row.
            words += f" against {names.bracketed(next(iter(row.cells)))}"
        if self._threats_differ and row.threat:
            words += f" under {row.threat}"
        if self._sizes_differ:
            words += f" on {row.counted_samples}"
        return words

    def _certified(self) -> Iterator[str]:
        bounds = [
            f"between {row.certified:.1%} and {row.best_known:.1%}{self._for(row)}"
            for row in self._quoted_rows
            if row.certified is not None and row.best_known is not None
        ]
        if bounds:
            yield (
                "With the certificates of our verifier as the lower bound, the true robust "
                f"accuracy on these samples lies {listed(bounds)}."
            )
        refuted = [row for row in self._rows if row.has_broken_certificate]
        if refuted:
            yield (
                f"Adversarial examples were found{self._where(refuted)} for samples that our "
                "verifier had certified, so those certificates give no lower bound."
            )


def _part_of_model(rows: list[Row], all_rows: list[Row]) -> str:
    """Return what tells some of a model's rows from the rest, if there is a rest."""
    if len(rows) == len(all_rows):
        return ""
    if rows[0].epoch:
        epochs = list(dict.fromkeys(str(row.epoch) for row in rows))
        return f"at {'epoch' if len(epochs) == 1 else 'epochs'} {listed(epochs)}"
    if all(row.threat == rows[0].threat for row in all_rows):
        if all(row.samples == rows[0].samples for row in all_rows):
            return ""
        return f"on {listed(row.counted_samples for row in rows)}"
    threats = names.threats([row.evaluations[0] for row in rows])
    return f"under {threats}" if threats else ""


def _fault_of(evaluation: Evaluation) -> _Fault:
    if evaluation.verdict == "invalid":
        return "invalid"
    if evaluation.understatement:
        return "too low"
    if is_too_high(evaluation):
        return "too high"
    return "in doubt" if evaluation.verdict == "unreliable" else "not checked"


def _codes(evaluations: list[Evaluation]) -> list[str]:
    """Return the codes that count against the evaluations. Only some make an accuracy invalid."""
    codes = set[str]()
    for evaluation in evaluations:
        if evaluation.verdict == "invalid":
            codes.update(fault.code for fault in evaluation.findings if fault.effect == "invalid")
        else:
            causes = set(wording.harmful_causes(evaluation))
            if evaluation.fixed:  # The program got the examples that the attack had lost.
                causes.discard(Indicator.SILENT_SUCCESS.code)
            codes |= causes
    return sorted(codes)


def _shared_cause(evaluations: list[Evaluation]) -> Cause | None:
    """Return the likeliest cause of them all, unless their signs of failure already say it."""
    causes = {evaluation.likeliest_cause for evaluation in evaluations}
    cause = causes.pop() if len(causes) == 1 else None
    return None if cause and cause.code in _codes(evaluations) else cause


def _verdict_on_only_row(row: Row) -> Iterator[str]:
    attack, cell = row.strongest
    phrase = VERDICT_PHRASES[cell.verdict]
    subject = standing.strongest_attack(row)
    if all(other.verdict == "no_known_failure" for other in row.cells.values()):
        yield f"The evaluation {phrase}."
    elif attack != REPAIRED and cell.verdict == "not_checked":  # Its failures have said that.
        return
    elif len(row.cells) > 1 and cell.is_repair:
        yield as_sentence(f"{subject} gives {standing.figure_of(cell)}, and {phrase}")
    elif len(row.cells) > 1:
        yield f"The strongest attack, {subject}, gives {standing.figure_of(cell)} and {phrase}."
    elif cell.verdict == "unreliable":  # Its failures have said if it is invalid.
        yield "The evaluation is therefore unreliable."
    if attack == REPAIRED and cell.verdict != "no_known_failure":
        reasons = signs.in_words(cell.evaluation.remaining or [], "it", is_repair=True)
        if reasons:
            yield as_sentence(reasons)
        if cell.evaluation.repair_unfinished:
            yield _UNFINISHED


def _with_interval(row: Row) -> str:
    return f"{row.best_known:.1%} {wording.interval(row.interval)}"


def _on_brackets(rows: list[Row]) -> str:
    kinds = ["intervals over images" if row.is_segmentation else "Wilson intervals" for row in rows]
    return f"Brackets hold 95% {listed(kinds)}."


def on_curves(overview: Overview) -> Iterator[str]:
    """Yield the median distance and a few accuracies of each robustness curve."""
    unbounded = [evaluation for evaluation in overview.evaluations if evaluation.eps is None]
    curves = [curve for curve in unbounded if has_distances(curve) and not curve.epoch]
    for evaluation in curves[:LONGEST_LIST]:
        sentence = Distances(evaluation).summary()
        if len(overview.evaluations) > 1:
            place = f"For {overview.model_of(evaluation)}"
            if not is_our_curve(evaluation):
                place += f" under {names.bracketed(overview.attack_of(evaluation))}"
            sentence = f"{place}, {sentence[0].lower()}{sentence[1:]}"
        yield sentence
        if is_our_curve(evaluation):
            for finding in evaluation.findings:
                if finding.code == "not-measured":  # Any further sentence is advice.
                    yield wording.first_sentence(finding.message)
    for evaluation in overview.unlisted:
        if is_our_curve(evaluation) and evaluation.verdict == "invalid":
            reasons = signs.in_words(_codes([evaluation]))
            yield f"The curve of {overview.model_of(evaluation)} is invalid, since {reasons}."


def on_contradictions(overview: Overview) -> Iterator[str]:
    """Yield a sentence if any stored evaluation contradicts its own records."""
    edited = [
        evaluation
        for evaluation in overview.evaluations
        if contradictions.CODE in evaluation.finding_codes
    ]
    if edited:
        which = listed(names.bracketed(overview.name_of(evaluation)) for evaluation in edited)
        yield (
            f"The stored results for {which} contradict their own records of each sample, and may "
            "have been edited. What is given here was worked out again from those records."
        )
