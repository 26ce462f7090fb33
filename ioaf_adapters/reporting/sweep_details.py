"""This module gives a sweep over eps one block of details, in the place of one for each eps.

Each finding and each triggered indicator is said once, with all the values of eps at which it
holds. Its figures and its advice are those at the largest of these values.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from . import extras, names, signs, standing, terms, wording
from .answer import answer, meaning_of
from .data import Evaluation, Finding, Run, Verdict
from .details import Narrator, Statement, untriggered
from .grids import Grid, GridCell, percent
from .sweeps import Sweep
from .table import Overview
from .verdicts import is_too_high, of_repair

_SHORTEST_RANGE = 4  # So many neighbouring values of eps are given by their two ends.
_NUMBER = re.compile(r"\d[\d.,/e+-]*")


def answer_on_sweep(sweep: Sweep) -> str:
    """Return the clause that follows the sweep's worst verdict."""
    worst = [evaluation for evaluation in sweep.evaluations if evaluation.verdict == sweep.verdict]
    answers = set(map(answer, worst))
    if len(answers) == 1:
        clause = answers.pop()
    elif sweep.verdict == "no_known_failure":
        clause = f"the evaluation passes, though {meaning_of(sweep.verdict, worst)}"
    elif all(map(is_too_high, worst)):
        clause = standing.excess(worst, determiner="the")
    else:
        clause = meaning_of(sweep.verdict, worst)
    return f"{_at(worst, sweep)}, {clause}"


def _at(evaluations: Sequence[Evaluation], sweep: Sweep) -> str:
    """Return where some of the sweep's evaluations are, as in "at eps=2/255 and 8/255"."""
    if len(evaluations) == len(sweep.rows):
        return "at every eps"
    ranges: list[list[str]] = []
    next_position = None
    for evaluation in evaluations:
        position = sweep.positions[id(evaluation)]
        if position != next_position:
            ranges.append([])
        ranges[-1].append(_eps_of(evaluation))
        next_position = position + 1
    phrases = []
    for values in ranges:
        if len(values) >= _SHORTEST_RANGE:
            phrases.append(f"{values[0]} to {values[-1]}")
        else:
            phrases += values
    return f"at eps={names.listed(phrases, most=len(phrases))}"


class SweepNarrator:
    """This writes the details of one sweep. It lets the `narrator` word each single fact."""

    def __init__(self, sweep: Sweep, narrator: Narrator, overview: Overview, run: Run) -> None:
        self._evaluations = sweep.evaluations
        self._sweep = sweep
        self._narrator = narrator
        self._overview = overview
        self._run = run

    def statements(self) -> list[Statement]:
        """Return the rows of the sweep's details."""
        self._narrator.begin()
        first = self._evaluations[0]
        facts = f"{len(self._evaluations)} values of eps, {self._sweep.rows[0].counted_samples}"
        rows = [Statement("attack", f"{wording.source(first)} at {first.site} ({facts})")]
        if not self._narrator.is_folded:
            words = answer_on_sweep(self._sweep)
            rows.append(Statement("verdict", words, verdict=self._sweep.verdict))
        rows += self._further_verdicts()
        rows += self._causes()
        rows += self._replacements()
        rows += self._bounds()
        rows += self._remarks()
        rows += self._findings()
        if first.received == "repaired":
            return [*rows, *self._first_attacks()]
        rows += self._indicators()
        rows += self._next_step()
        rows += self._untriggered()
        return rows

    def grids(self) -> list[Grid]:
        """Return the results at each eps, the repairs' steps that gained, and any other tables."""
        grids = [self._results()]
        repair_steps = []
        for evaluation in self._evaluations:
            eps = GridCell(_eps_of(evaluation))
            all_steps = extras.repair_grid(evaluation)
            for step, cells in zip(evaluation.repair, all_steps.rows, strict=True):
                if step.gain > 0:
                    repair_steps.append([eps, *cells])
            for grid in extras.grids(replace(evaluation, repair=[])):
                grids.append(replace(grid, title=f"At eps={eps.text}: {grid.title}"))
        if repair_steps:
            title = "Repair: the steps that lowered the accuracy"
            grids.insert(1, Grid(title, ["eps", *all_steps.heading], repair_steps, range(2, 4)))
        return grids

    def _results(self) -> Grid:
        labels: dict[str, str] = {}
        for evaluation in self._evaluations:
            labels |= wording.labels(evaluation)
        labels.pop("clean", None)
        has_errors = any(map(wording.too_high_by, self._evaluations))
        rows = []
        for evaluation in self._evaluations:
            cells = [_eps_of(evaluation)]
            cells += [percent(getattr(evaluation.accuracy, name)) for name in labels]
            if has_errors:
                cells.append(wording.too_high_by(evaluation))
            verdict = GridCell(wording.spaced(evaluation.verdict), evaluation.verdict)
            rows.append([*map(GridCell, cells), verdict])
        heading = ["eps"]
        heading += [
            wording.shown_label(label, self._evaluations, self._run) for label in labels.values()
        ]
        if has_errors:
            heading.append(wording.error_heading(self._evaluations))
        title = f"{terms.measure(self._evaluations[0]).capitalize()} at each eps"
        heading.append(f"verdict on {self._sweep.attack}")
        return Grid(title, heading, rows, numeric=range(len(labels) + 1))

    def _at(self, evaluations: Sequence[Evaluation]) -> str:
        return _at(evaluations, self._sweep)

    def _in_one_place(self, sentence: str, evaluations: Sequence[Evaluation]) -> str:
        """Put the values of eps before a sentence, unless it holds at all of them."""
        if len(evaluations) == len(self._evaluations):
            return sentence
        return f"{self._at(evaluations).capitalize()}: {sentence}"

    def _further_verdicts(self) -> Iterator[Statement]:
        """Yield why the sweep fails at some eps, unless its answer or an error's size says so."""
        by_reason: defaultdict[tuple[Verdict, str], list[Evaluation]] = defaultdict(list)
        for evaluation in self._evaluations:
            if evaluation.verdict != "no_known_failure" and not is_too_high(evaluation):
                by_reason[evaluation.verdict, answer(evaluation)].append(evaluation)
        already_said = answer_on_sweep(self._sweep)
        for (verdict, reason), evaluations in by_reason.items():
            words = f"{self._at(evaluations)}, {reason}"
            if words != already_said:
                yield Statement("verdict", words, verdict=verdict)

    def _causes(self) -> Iterator[Statement]:
        by_message: defaultdict[str, list[Evaluation]] = defaultdict(list)
        for evaluation in self._evaluations:
            if evaluation.likeliest_cause:
                by_message[evaluation.likeliest_cause.message].append(evaluation)
        for message, evaluations in by_message.items():
            if len(by_message) > 1:
                message = self._in_one_place(message, evaluations)
            yield Statement("cause", message)

    def _replacements(self) -> Iterator[Statement]:
        """Yield the verdicts on the repairs, and on the attacks that supersede this one."""
        by_statement: defaultdict[Statement, list[Evaluation]] = defaultdict(list)
        for row, evaluation in zip(self._sweep.rows, self._evaluations, strict=True):
            if terms.was_repaired(evaluation):
                verdict, why = of_repair(evaluation)
                statement = Statement("repaired", signs.spelled_out(why), verdict=verdict)
                by_statement[statement].append(evaluation)
            elif standing.is_superseded(evaluation, self._overview):
                words = f"{standing.strongest_attack(row)} takes this attack's place"
                by_statement[Statement("instead", words, verdict=row.verdict)].append(evaluation)
        for statement, evaluations in by_statement.items():
            yield replace(statement, text=f"{self._at(evaluations)}, {statement.text}")

    def _remarks(self) -> Iterator[Statement]:
        by_wording: defaultdict[str, list[tuple[Evaluation, str]]] = defaultdict(list)
        for evaluation in self._evaluations:
            for remark in self._narrator.remarks(evaluation):
                by_wording[_NUMBER.sub("", remark)].append((evaluation, remark))
        for index, pairs in enumerate(by_wording.values()):
            _, latest = pairs[-1]
            alike = [evaluation for evaluation, remark in pairs if remark == latest]
            yield Statement("" if index else "notes", self._in_one_place(latest, alike), "quiet")
        on_errors = wording.largest_error(self._evaluations)
        if on_errors:
            yield Statement("" if by_wording else "notes", on_errors, "quiet")

    def _bounds(self) -> Iterator[Statement]:
        for row, evaluation in zip(self._sweep.rows, self._evaluations, strict=True):
            if evaluation.certified is not None and row.certified is not None:
                bounds = self._in_one_place(wording.on_bounds(row), [evaluation])
                yield Statement(terms.CERTIFIED, bounds)

    def _findings(self) -> Iterator[Statement]:
        """Findings are the same if they differ only in their numbers."""
        by_wording: defaultdict[Hashable, list[tuple[Evaluation, Finding]]] = defaultdict(list)
        for evaluation in self._evaluations:
            for finding in wording.findings(evaluation, with_reason=True):
                is_harmless = wording.is_harmless(finding.code, evaluation)
                key = (finding.code, _NUMBER.sub("", finding.message), is_harmless)
                by_wording[key].append((evaluation, finding))
        for pairs in by_wording.values():
            evaluations = list({id(evaluation): evaluation for evaluation, _ in pairs}.values())
            where = self._at(evaluations)
            last = evaluations[-1]
            if len(evaluations) > 1 and len({finding.message for _, finding in pairs}) > 1:
                where += f" (shown for {_eps_of(last)})"
            for evaluation, finding in pairs:
                if evaluation is last:
                    yield self._narrator.finding(finding, last, where)

    def _indicators(self) -> Iterator[Statement]:
        by_outcome: defaultdict[tuple[str, bool], list[Evaluation]] = defaultdict(list)
        for evaluation in self._evaluations:
            for code in evaluation.triggered:
                by_outcome[code, wording.is_harmless(code, evaluation)].append(evaluation)
        for (code, _), evaluations in sorted(by_outcome.items()):
            last = evaluations[-1]
            where = self._at(evaluations)
            if len(evaluations) > 1:
                where += f" (shown for {_eps_of(last)})"
            yield from self._narrator.triggered(code, last, where)

    def _first_attacks(self) -> Iterator[Statement]:
        by_words: defaultdict[str | None, list[Evaluation]] = defaultdict(list)
        for evaluation in self._evaluations:
            by_words[wording.of_first_attack(evaluation)].append(evaluation)
        for words, evaluations in by_words.items():
            if words:
                yield Statement("indicators", self._in_one_place(words, evaluations))

    def _next_step(self) -> Iterator[Statement]:
        advised = [other for other in self._evaluations if self._narrator.next_step(other)]
        if advised:
            lead = f"{self._at(advised).capitalize()}: " if len(advised) > 1 else ""
            yield self._narrator.advice("next", lead, self._narrator.next_step(advised[-1]))

    def _untriggered(self) -> Iterator[Statement]:
        """Yield the indicators that went unmeasured at some eps, and those that never triggered."""
        by_gap: defaultdict[str, list[Evaluation]] = defaultdict(list)
        noted = set[str]()
        for evaluation in self._evaluations:
            gaps = {
                code: result
                for code, result in evaluation.indicators.items()
                if result.status == "not_measured"
            }
            noted.update(gaps, evaluation.triggered)
            for statement in untriggered(gaps):
                by_gap[statement.text].append(evaluation)
        for text, evaluations in by_gap.items():
            yield Statement("unmeasured", f"{self._at(evaluations)}: {text}", "quiet")
        latest = self._evaluations[-1].indicators
        yield from untriggered({code: latest[code] for code in latest if code not in noted})


def _eps_of(evaluation: Evaluation) -> str:
    return names.distance(evaluation.eps or 0)
