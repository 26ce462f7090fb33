"""Which evaluations need a reader's attention, and what is said of them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from . import epochs, extras, wording
from .answer import VERDICTS, answer
from .data import Evaluation, Run, Verdict
from .table import Overview

_NAMED = 3  # evaluations, in a note that several share


def _needs_attention(evaluation: Evaluation) -> bool:
    if evaluation.verdict != "no_known_failure":
        return True
    return any(extras.grids(evaluation)) or any(
        not wording.is_harmless(each.code, evaluation) for each in wording.findings(evaluation)
    )


def in_need(overview: Overview) -> list[Evaluation]:
    """The worst verdicts first. The last epoch speaks for a training run, and the first invalid."""
    speaking: set[int] = set()
    for table in (each for each in overview.tables if each.is_training):
        cells = [(row, each) for row in table.rows for each in row.evaluations]
        speaking |= {id(each) for row, each in cells if row.epoch == table.rows[-1].epoch}
        speaking |= set([id(each) for _, each in cells if each.verdict == "invalid"][:1])
    found = [
        each
        for each in overview.evaluations
        if (not each.epoch or id(each) in speaking) and _needs_attention(each)
        if not wording.is_trained_on(each)
    ]
    return sorted(found, key=lambda each: list(VERDICTS).index(each.verdict))


def distinct(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Without those that fail on the same model in the same way as an earlier one."""
    first: dict[Hashable, Evaluation] = {}
    for each in evaluations:
        codes = frozenset([*each.triggered, *(finding.code for finding in each.findings)])
        is_alone = each.model is None or any(extras.grids(each))
        first.setdefault(id(each) if is_alone else (each.model, each.verdict, codes), each)
    return list(first.values())


def notes(overview: Overview, detailed: list[Evaluation]) -> Iterator[str]:
    """How to read the accuracies of those that are not `detailed`, and what was trained on."""
    shown, sharing = set(map(id, detailed)), defaultdict[str, list[str]](list)
    for each in (each for each in overview.evaluations if id(each) not in shown):
        if wording.is_trained_on(each):
            yield wording.trained_on(each)
        for remark in wording.remarks(each):
            sharing[remark].append(overview.name_of(each))
    rows = (row for table in overview.tables for row in table.rows)
    if any(re.search(r" #\d+$", row.model) and not row.evaluations[0].given_name for row in rows):
        yield 'Models are numbered as they came. To name the next: ioaf.patch_all(name="...").'
    for remark, names in sharing.items():
        which = "; ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (
            len(names) > _NAMED
        )
        yield remark if len(names) == len(overview.evaluations) else f"{which}: {remark}"


def scoring_notes(overview: Overview, run: Run, detailed: Sequence[Evaluation]) -> Iterator[str]:
    """Say who scored the evaluations that are not `detailed`, and name them if that differs."""
    shown = set(map(id, detailed))
    names_by_sentence: dict[str, list[str]] = {}
    for evaluation in overview.evaluations:
        sentence = wording.scoring(evaluation, run)
        if sentence is None:
            continue
        names = names_by_sentence.setdefault(sentence, [])
        if id(evaluation) not in shown:
            names.append(overview.name_of(evaluation))
    for sentence, names in names_by_sentence.items():
        if not names:
            continue
        if len(names_by_sentence) == 1:
            yield sentence
        else:
            yield f"{'; '.join(names)}: {sentence}"


def warnings(overview: Overview) -> Iterator[str]:
    for table in overview.tables:
        yield from (f"{table.rows[0].model}: {each}" for each in epochs.overfitting(table))


def headline(overview: Overview) -> tuple[Verdict, str]:
    """The worst verdict, and a sentence on it."""
    judged = [it for it in overview.evaluations if not wording.is_aside(it)] or overview.evaluations
    if not judged:
        return "not_checked", f"{wording.NOTHING_SEEN}."
    counts = Counter(each.verdict for each in judged)
    worst = min(counts, key=list(VERDICTS).index)
    if len(judged) == 1:
        return worst, f"{answer(judged[0])}."
    others = (
        f"{counts[it]} {wording.spaced(it)}" for it in VERDICTS if it in counts and it != worst
    )
    which = f"{counts[worst]} of {len(judged)}" if len(counts) > 1 else f"all {len(judged)}"
    rest = f" The others: {', '.join(others)}." * (len(counts) > 1)
    return worst, f"in {which} evaluations, {VERDICTS[worst]}.{rest}"
