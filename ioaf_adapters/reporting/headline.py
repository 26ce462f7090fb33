"""This module gives a whole report one verdict and a few sentences, for the top of its page.

The verdict is the worst one that stands. So it is that of the table's worst row, unless an
evaluation is invalid or has no row.
"""

from collections import Counter

from . import signs, standing, wording
from .answer import answer_with_cause, meaning_of, rank_of
from .data import Verdict
from .rows import REPAIRED, Row
from .sweep_details import answer_on_sweep
from .sweeps import experiments_in
from .table import Overview
from .verdicts import of_repair


def headline(overview: Overview) -> tuple[Verdict, str]:
    """Return the report's verdict, and the words that follow it."""
    if not overview.evaluations:
        return "not_checked", f"{wording.NOTHING_SEEN}."
    judged = [evaluation for evaluation in overview.evaluations if not wording.is_aside(evaluation)]
    if not judged:
        judged = list(overview.evaluations)
    remaining = [other for other in judged if not standing.is_superseded(other, overview)]
    repaired_rows = [row for row in overview.rows if row.strongest[0] == REPAIRED]
    verdicts = [evaluation.verdict for evaluation in remaining]
    verdicts += [row.verdict for row in repaired_rows]
    worst = min(verdicts, key=rank_of)

    if len(judged) == 1 and not repaired_rows:
        return worst, answer_with_cause(judged[0])
    rows = overview.rows
    has_weaker_attacks = len(remaining) < len(judged) or bool(repaired_rows)
    first, *others = experiments_in(overview)
    if first.sweep and not others and not has_weaker_attacks:
        cause = first.worst.likeliest_cause
        return worst, f"{answer_on_sweep(first.sweep)}. {cause.message if cause else ''}".rstrip()
    is_all_in_one_row = len(rows) == 1 and len(rows[0].evaluations) == len(judged)
    if is_all_in_one_row and has_weaker_attacks and worst == rows[0].verdict:
        faults = [standing.as_sentence(weak.fault) for weak in standing.corrections(overview)]
        return worst, " ".join([_on_strongest(rows[0]), *faults[: standing.MOST_CORRECTIONS]])
    meaning = meaning_of(worst, remaining)
    if has_weaker_attacks and any(row.verdict == worst for row in rows):
        sentence = _on_counts(Counter(row.verdict for row in rows), worst, "row", meaning)
    else:
        counts = Counter(evaluation.verdict for evaluation in judged)
        sentence = _on_counts(counts, worst, "evaluation", meaning)
    return worst, " ".join([sentence, *standing.corrections_in_words(overview)])


def _on_strongest(row: Row) -> str:
    attack, cell = row.strongest
    words = f"{standing.strongest_attack(row)} gives {standing.figure_of(cell)}"
    if cell.verdict == "no_known_failure":
        return f"{words}."
    if attack == REPAIRED:
        _, why = of_repair(cell.evaluation)
        return f"{words}; {signs.spelled_out(why)}."
    return f"{words}; {answer_with_cause(cell.evaluation)}"


def _on_counts(counts: Counter[Verdict], worst: Verdict, noun: str, meaning: str) -> str:
    """Say how many rows or evaluations have the `worst` verdict, whose `meaning` is given."""
    total = counts.total()
    everything = {1: f"the {noun}", 2: f"both {noun}s"}.get(total, f"all {total:,} {noun}s")
    if worst == "no_known_failure":
        passes = "passes" if total == 1 else "pass"
        return f"{everything} {passes}, though {meaning}."
    if counts[worst] == total:
        return f"in {everything}, {meaning}."
    others = " and ".join(
        f'"{wording.spaced(verdict)}" in {counts[verdict]:,}'
        for verdict in sorted(counts, key=rank_of)
        if verdict != worst
    )
    return f"in {counts[worst]:,} of {total:,} {noun}s, {meaning}. The verdict is {others}."
