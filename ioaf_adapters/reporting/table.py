"""The table that a paper has: a row for each model, and a column for each attack."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from . import names
from .comparisons import per_sample, worst_cases
from .data import Evaluation, Verdict
from .overstatement import gains, wilson
from .proofs import by_margins

REPAIRED = "repaired"
BEST_FIRST = ("no_known_failure", "not_checked", "unreliable", "invalid")


@dataclass(frozen=True)
class Cell:
    """An accuracy that the program got, or that a repair of its evaluation did."""

    accuracy: float
    verdict: Verdict
    evaluation: Evaluation


@dataclass(frozen=True)
class Lowest:
    """The share of samples for which no valid adversarial example is known."""

    accuracy: float
    samples: int

    @property
    def interval(self) -> list[float]:
        return wilson(self.accuracy, max(1, self.samples))


@dataclass
class Row:
    """One model under one threat model. `cells` are by the attack's name."""

    model: str
    threat: str
    epoch: int | None
    cells: dict[str, Cell] = field(default_factory=dict)

    @property
    def evaluations(self) -> list[Evaluation]:
        return list({id(it.evaluation): it.evaluation for it in self.cells.values()}.values())

    @property
    def samples(self) -> int:
        return max(each.samples for each in self.evaluations)

    @property
    def clean(self) -> float | None:
        known = [each for each in self.evaluations if each.accuracy.clean is not None]
        return max(known, key=lambda each: each.samples).accuracy.clean if known else None

    @property
    def verdict(self) -> Verdict:
        """That of its strongest valid attack, whose accuracy is the one that a paper reports."""

        def strength(cell: Cell) -> tuple[bool, float, int]:
            return cell.verdict == "invalid", cell.accuracy, BEST_FIRST.index(cell.verdict)

        return min(self.cells.values(), key=strength).verdict

    @cached_property
    def lowest(self) -> Lowest | None:
        """None if no accuracy is valid and measured by us."""
        valid = [each for each in self.evaluations if each.verdict != "invalid"]
        found = [it for each in valid for it in _proved(each)]
        older = (each for each in valid if each.tolerance is None)  # which hold no proofs
        found += [Lowest(each.accuracy, each.samples) for each in worst_cases(older)]
        return min(found, key=lambda each: (each.accuracy, -each.samples), default=None)


def _proved(evaluation: Evaluation) -> Iterator[Lowest]:
    records: Any = evaluation.sample_records
    samples = len(set(records["id"])) if records else evaluation.samples
    if records:
        pairs = zip(records[evaluation.received], gains(evaluation), strict=True)
        robust = [share - gain for share, gain in pairs]
        if not evaluation.random_model:  # a sample that was attacked again fell if it ever did
            lowest = per_sample(evaluation, robust)
            robust = [lowest[sample] for sample in evaluation.sample_keys]
        yield Lowest(sum(robust) / len(robust), samples)
    if evaluation.accuracy.repaired is not None:
        yield Lowest(evaluation.accuracy.repaired, samples)
    if evaluation.checked_accuracy is not None:
        yield Lowest(evaluation.checked_accuracy, evaluation.checked_samples or samples)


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
        self.evaluations, self.unlisted = evaluations, list[Evaluation]()
        self._names: dict[int, str] = {}
        models = _models(evaluations)
        rows: defaultdict[Hashable, list[Row]] = defaultdict(list)
        tables: defaultdict[str | None, list[Row]] = defaultdict(list)
        is_sweep = (
            len({names.threat(each) for each in evaluations if each.received_accuracy is not None})
            > 1
        )
        for each, attack in zip(evaluations, names.attacks(evaluations), strict=True):
            model, threat = models.get(id(each), each.given_name or ""), names.threat(each)
            if (accuracy := each.received_accuracy) is None:
                self.unlisted.append(each)
            else:
                alike = rows[model, threat, each.epoch]
                if (row := next((it for it in alike if attack not in it.cells), None)) is None:
                    row = Row(model + _repeat(each, attack, alike), threat, each.epoch)
                    alike.append(row)
                    tables[each.training_run].append(row)
                _enter(row, attack, Cell(accuracy, each.verdict, each))
                model = row.model
            parts = model, f"epoch {each.epoch}" * bool(each.epoch), attack, threat * is_sweep
            self._names[id(each)] = ", ".join(filter(None, parts))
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
        for model in ([group] if group[0].training_run else by_margins(group))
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
