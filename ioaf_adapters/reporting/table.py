"""The table that a paper has: a row for each model, and a column for each attack."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from . import names
from .answer import counted
from .comparisons import per_sample, worst_cases
from .data import Evaluation, Verdict
from .overstatement import distinct_samples, gains, wilson
from .proofs import has_clean_margins, split_by_model

REPAIRED = "repaired"
BEST_FIRST = ("no_known_failure", "not_checked", "unreliable", "invalid")


@dataclass(frozen=True)
class Cell:
    """An accuracy that the program got, or that a repair of its evaluation did."""

    accuracy: float
    verdict: Verdict
    evaluation: Evaluation


@dataclass
class Row:
    """One model under one threat model, on so many samples. `cells` are by the attack's name."""

    model: str
    threat: str
    samples: int
    epoch: int | None
    cells: dict[str, Cell] = field(default_factory=dict)

    @property
    def evaluations(self) -> list[Evaluation]:
        return list({id(it.evaluation): it.evaluation for it in self.cells.values()}.values())

    @property
    def clean(self) -> float | None:
        shares = (each.accuracy.clean for each in self.evaluations)
        return next((each for each in shares if each is not None), None)

    @property
    def verdict(self) -> Verdict:
        """That of its strongest valid attack, whose accuracy is the one that a paper reports."""

        def strength(cell: Cell) -> tuple[bool, float, int]:
            return cell.verdict == "invalid", cell.accuracy, BEST_FIRST.index(cell.verdict)

        return min(self.cells.values(), key=strength).verdict

    @cached_property
    def lowest(self) -> float | None:
        """The share of samples with no known adversarial example, if we measured a valid one."""
        valid = [each for each in self.evaluations if each.verdict != "invalid"]
        older = worst_cases(each for each in valid if not has_clean_margins(each))
        found = [it for each in valid for it in _proved(each)] + [it.accuracy for it in older]
        return min(found, default=None)

    @property
    def interval(self) -> list[float]:
        """That of the `lowest` accuracy."""
        return wilson(self.lowest or 0, max(1, self.samples))


def _proved(evaluation: Evaluation) -> Iterator[float]:
    if records := evaluation.sample_records:
        received: Any = records[evaluation.received]
        robust = [share - gain for share, gain in zip(received, gains(evaluation), strict=True)]
        if not evaluation.random_model:  # a sample that was attacked again fell if it ever did
            lowest = per_sample(evaluation, robust)
            robust = [lowest[sample] for sample in evaluation.sample_keys]
        yield sum(robust) / len(robust)
    if evaluation.accuracy.repaired is not None:
        yield evaluation.accuracy.repaired
    is_whole = evaluation.checked_samples in (None, evaluation.samples)
    if evaluation.checked_accuracy is not None and is_whole:
        yield evaluation.checked_accuracy


@dataclass(frozen=True)
class Table:
    """Of all models, or of the epochs of one training run."""

    rows: list[Row]

    @property
    def attacks(self) -> list[str]:
        found = dict.fromkeys(name for row in self.rows for name in row.cells)
        return sorted(found, key=REPAIRED.__eq__)

    @property
    def is_training(self) -> bool:
        return self.rows[0].epoch is not None


class Overview:
    """A report's `tables`, and the evaluations that are `unlisted` since they have no accuracy."""

    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self.evaluations = evaluations
        self.unlisted = [each for each in evaluations if each.received_accuracy is None]
        models, attacks = _models(evaluations), names.attacks(evaluations)
        rows: defaultdict[Hashable, list[Row]] = defaultdict(list)
        tables: defaultdict[str | None, list[Row]] = defaultdict(list)
        places: dict[int, Row] = {}
        for each, attack in zip(evaluations, attacks, strict=True):
            if (accuracy := each.received_accuracy) is not None:
                model, setting = (
                    models[id(each)],
                    (names.threat(each), distinct_samples(each), each.epoch),
                )
                alike = rows[model, setting]
                if (row := next((it for it in alike if attack not in it.cells), None)) is None:
                    alike.append(row := Row(model + _repeat(each, attack, alike), *setting))
                    tables[each.training_run].append(row)
                _enter(row, attack, Cell(accuracy, each.verdict, each))
                places[id(each)] = row
        full = _row_names([row for each in tables.values() for row in each])
        self._names = {}
        for each, attack in zip(evaluations, attacks, strict=True):
            model = models.get(id(each), each.given_name or "")
            before, after = full[id(places[id(each)])] if id(each) in places else (model, "")
            self._names[id(each)] = ", ".join(filter(None, [before, attack, after]))
        runs = sorted(tables, key=lambda run: run is not None)
        self.tables = [Table(_by_model(tables[run])) for run in runs]

    def name_of(self, evaluation: Evaluation) -> str:
        """What tells it from the others."""
        return self._names[id(evaluation)]

    def part(self, evaluations: Sequence[Evaluation]) -> "Overview":
        """These alone, under the names that they have in the whole. Their rows stay whole."""
        part, kept = copy.copy(self), set(map(id, evaluations))
        rows = (
            [it for it in each.rows if kept & set(map(id, it.evaluations))] for each in self.tables
        )
        part.evaluations, part.tables = evaluations, [Table(each) for each in rows if each]
        part.unlisted = [each for each in self.unlisted if id(each) in kept]
        return part


def named(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """With the names that follow from one another. Those of an older file stay without."""
    overview, found = Overview(evaluations), []
    for each in evaluations:
        full = None if each.full_name is None else overview.name_of(each)
        changes: Any = {"name": each.given_name or full, "full_name": full}
        found.append(each if changes.items() <= vars(each).items() else replace(each, **changes))
    return found


def _row_names(rows: list[Row]) -> dict[int, tuple[str, str]]:
    """By each row's id: the words for it before an attack's name, and those after."""
    is_sweep, found = len({row.threat for row in rows}) > 1, {}
    counts = Counter((row.model, row.threat, row.epoch) for row in rows)
    for row in rows:
        samples = counted(row.samples, "sample") * (counts[row.model, row.threat, row.epoch] > 1)
        after = ", ".join(filter(None, [row.threat * is_sweep, samples]))
        found[id(row)] = row.model + f", epoch {row.epoch}" * bool(row.epoch), after
    return found


def _enter(row: Row, attack: str, cell: Cell) -> None:
    evaluation, known = cell.evaluation, row.cells.get(REPAIRED)
    row.cells[attack], repaired = cell, evaluation.accuracy.repaired
    if repaired is None or evaluation.received == REPAIRED:
        return
    if known is None or repaired < known.accuracy:
        row.cells[REPAIRED] = Cell(
            repaired, evaluation.repaired_verdict or "not_checked", evaluation
        )


def _repeat(evaluation: Evaluation, attack: str, earlier: list[Row]) -> str:
    """What tells a further run of an attack on a model from those in the `earlier` rows."""
    if not earlier:
        return ""
    sites = {row.cells[attack].evaluation.site for row in earlier}
    return f" ({f'run {len(earlier) + 1}' if evaluation.site in sites else evaluation.site})"


def _by_model(rows: list[Row]) -> list[Row]:
    order = {model: number for number, model in enumerate(dict.fromkeys(it.model for it in rows))}
    return sorted(rows, key=lambda row: (row.epoch or 0, order[row.model]))


def _models(evaluations: Sequence[Evaluation]) -> dict[int, str]:
    """By each evaluation's id: the given name or the model's class, numbered where it is shared."""
    groups: defaultdict[Hashable, list[Evaluation]] = defaultdict(list)
    for each in evaluations:
        if each.model or each.received_accuracy is not None:
            groups[each.given_name, each.training_run or each.model or each.site].append(each)
    models = [
        model
        for group in groups.values()
        for model in ([group] if group[0].training_run else split_by_model(group))
    ]
    order = {id(each): number for number, each in enumerate(evaluations)}
    models.sort(key=lambda model: order[id(model[0])])
    classes: defaultdict[str | None, set[str | None]] = defaultdict(set)
    for first, *_ in models:
        classes[first.given_name].add(first.model_class)
    labels = []
    for first, *_ in models:
        given, kind = first.given_name, first.model_class or "model"
        label = (f"{given}, {kind}" if len(classes[given]) > 1 else given) if given else kind
        labels.append((label, bool(first.training_run)))
    counts, met, found = Counter(labels), Counter[Hashable](), dict[int, str]()
    for model, key in zip(models, labels, strict=True):
        met[key] += 1
        found |= dict.fromkeys(map(id, model), key[0] + f" #{met[key]}" * (counts[key] > 1))
    return found
