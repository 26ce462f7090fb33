"""This module arranges evaluations as a paper's table: a row per model, and a column per attack.

A row is one model under one threat model, on one number of samples. A further run of the same
attack gets a further row, and each training run gets a table of its own, with a row per epoch. The
arrangement also gives each evaluation its name, which says what tells it from the others.

Segmentation has a table of its own, whose rows have two measures. Attacks under a stated margin
share no row, since two functions of one name may ask for different things.

`Overview` holds the result, and every view starts from one. `grids` turns its tables into text.
Evaluations cannot be hashed, so the dicts here find them, and the rows, by their `id`.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from . import names
from .data import Evaluation
from .overstatement import distinct_samples
from .proofs import split_by_model
from .rows import REPAIRED, Cell, Row
from .terms import is_our_curve


@dataclass(frozen=True)
class Table:
    """A table has the rows of all the models, or of the epochs of one training run."""

    rows: list[Row]

    @property
    def attacks(self) -> list[str]:
        """The names of the attacks' columns, with that of the repairs last."""
        columns = dict.fromkeys(attack for row in self.rows for attack in row.cells)
        return sorted(columns, key=lambda attack: attack == REPAIRED)

    @property
    def last_rows(self) -> list[Row]:
        """The rows of a training run's last epoch, or all the rows of any other table."""
        return [row for row in self.rows if row.epoch == self.rows[-1].epoch]

    @property
    def is_training(self) -> bool:
        return self.rows[0].epoch is not None

    @property
    def is_segmentation(self) -> bool:
        return self.rows[0].is_segmentation


class Overview:
    """This is a report's evaluations, arranged in tables and named.

    Attributes:
        evaluations: All of them, in the report's order.
        tables: The table of the models, that of the segmenters, and one for each training run.
        unlisted: The evaluations that are in no table, since they have no accuracy at one eps.
    """

    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self.evaluations = evaluations
        self.unlisted = [evaluation for evaluation in evaluations if not _gets_cell(evaluation)]
        self._models = _model_names(evaluations)
        attacks = names.attacks(evaluations)
        self._attacks = dict(zip(map(id, evaluations), attacks, strict=True))
        self.tables, self._rows = _arrange(evaluations, self._models, attacks)

        settings = _settings_that_differ(self.rows)
        self._names = {}
        for evaluation, attack in zip(evaluations, attacks, strict=True):
            row = self.row_of(evaluation)
            if row is None:
                words = [self.model_of(evaluation), attack]
                if is_our_curve(evaluation):
                    words.append(names.threat_without_eps(evaluation))
            elif row.epoch:
                words = [row.model, f"epoch {row.epoch}", attack, *settings[id(row)]]
            else:
                words = [row.model, attack, *settings[id(row)]]
            self._names[id(evaluation)] = ", ".join(filter(None, words))

    @property
    def rows(self) -> list[Row]:
        """The rows of all the tables."""
        return [row for table in self.tables for row in table.rows]

    def row_of(self, evaluation: Evaluation) -> Row | None:
        """Return the evaluation's row, unless it is `unlisted`."""
        return self._rows.get(id(evaluation))

    def model_of(self, evaluation: Evaluation) -> str | None:
        """Return the name of the evaluation's model, if anything is known of it."""
        row = self.row_of(evaluation)
        if row:
            return row.model
        return self._models.get(id(evaluation), evaluation.given_name)

    def attack_of(self, evaluation: Evaluation) -> str:
        """Return the name of the evaluation's attack, as it heads its column."""
        return self._attacks[id(evaluation)]

    def name_of(self, evaluation: Evaluation) -> str:
        """Return the evaluation's model and attack, with whatever tells it from the others."""
        return self._names[id(evaluation)]

    def part(self, evaluations: Sequence[Evaluation]) -> "Overview":
        """Return an overview of these evaluations alone. They keep their names and whole rows."""
        kept = set(map(id, evaluations))
        part = copy.copy(self)
        part.evaluations = evaluations
        part.unlisted = [evaluation for evaluation in self.unlisted if id(evaluation) in kept]
        part.tables = []
        for table in self.tables:
            rows = [row for row in table.rows if not kept.isdisjoint(map(id, row.evaluations))]
            if rows:
                part.tables.append(Table(rows))
        return part


def _gets_cell(evaluation: Evaluation) -> bool:
    return evaluation.received_accuracy is not None and not is_our_curve(evaluation)


def named(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Return the evaluations with the `name` and `full_name` that they have in this company."""
    overview = Overview(evaluations)
    renamed = []
    for evaluation in evaluations:
        if evaluation.full_name is not None:
            full_name = overview.name_of(evaluation)
            name = evaluation.given_name or full_name
            if (name, full_name) != (evaluation.name, evaluation.full_name):
                evaluation = replace(evaluation, name=name, full_name=full_name)
        renamed.append(evaluation)
    return renamed


class _RowsOfSetting:
    """These rows have the same model, threat model and samples. Each attack fills them in order."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._filled_by_attack: Counter[str] = Counter()
        self._sites_by_attack: defaultdict[str, set[str]] = defaultdict(set)

    def first_without(self, attack: str) -> Row | None:
        """Return the first row that has no cell for this attack, if there is one."""
        for index in range(self._filled_by_attack[attack], len(self.rows)):
            row = self.rows[index]
            if attack not in row.cells:
                return row
            self._filled_by_attack[attack] += 1
            self._sites_by_attack[attack].add(row.cells[attack].evaluation.site)
        return None

    def name_of_repeat(self, evaluation: Evaluation, attack: str) -> str:
        """Return what tells a run of an attack from its earlier ones, which fill all the rows."""
        if evaluation.site in self._sites_by_attack[attack]:
            return f"run {len(self.rows) + 1}"
        return evaluation.site


def _arrange(
    evaluations: Sequence[Evaluation], models: dict[int, str], attacks: list[str]
) -> tuple[list[Table], dict[int, Row]]:
    """Return the tables, and the row of each evaluation that has an accuracy."""
    rows_by_setting: defaultdict[Hashable, _RowsOfSetting] = defaultdict(_RowsOfSetting)
    rows_by_table: defaultdict[tuple[str | None, bool], list[Row]] = defaultdict(list)
    row_of = {}
    for evaluation, attack in zip(evaluations, attacks, strict=True):
        accuracy = evaluation.received_accuracy
        if accuracy is None or not _gets_cell(evaluation):
            continue
        model = models[id(evaluation)]
        threat = names.threat(evaluation)
        samples = distinct_samples(evaluation)
        only_attack = attack if evaluation.has_margin else None
        alike = rows_by_setting[model, threat, samples, evaluation.epoch, only_attack]
        row = alike.first_without(attack)
        if row is None:
            if alike.rows:
                model += f" ({alike.name_of_repeat(evaluation, attack)})"
            row = Row(model, threat, samples, evaluation.epoch)
            alike.rows.append(row)
            rows_by_table[evaluation.training_run, evaluation.is_segmentation].append(row)
        is_repair = evaluation.received == REPAIRED
        cell = Cell(accuracy, evaluation.verdict, evaluation, evaluation.received_miou, is_repair)
        row.enter(attack, cell)
        row_of[id(evaluation)] = row
    keys = sorted(rows_by_table, key=lambda key: (key[0] is not None, key[1]))
    return [Table(_sorted_rows(rows_by_table[key])) for key in keys], row_of


def _sorted_rows(rows: list[Row]) -> list[Row]:
    """Sort the rows by epoch, and bring those of each model together."""
    models = dict.fromkeys(row.model for row in rows)
    order = {model: index for index, model in enumerate(models)}
    return sorted(rows, key=lambda row: (row.epoch or 0, order[row.model]))


def _settings_that_differ(rows: list[Row]) -> dict[int, list[str]]:
    """Return each row's threat model and number of samples, as far as its name needs them."""
    threats_differ = len({row.threat for row in rows}) > 1
    sizes = {(row.model, row.threat, row.epoch, row.samples) for row in rows}
    counts = Counter(size[:-1] for size in sizes)
    settings = {}
    for row in rows:
        words = []
        if threats_differ:
            words.append(row.threat)
        if counts[row.model, row.threat, row.epoch] > 1:
            words.append(row.counted_samples)
        settings[id(row)] = words
    return settings


def _model_names(evaluations: Sequence[Evaluation]) -> dict[int, str]:
    """Return each evaluation's given name or model class, numbered where models share one."""
    groups = _by_model(evaluations)
    classes_by_name: defaultdict[str | None, set[str | None]] = defaultdict(set)
    for group in groups:
        classes_by_name[group[0].given_name].add(group[0].model_class)

    # A training run has a table of its own, so it is numbered apart from the other models.
    groups_by_label: defaultdict[tuple[str, bool], list[list[Evaluation]]] = defaultdict(list)
    for group in groups:
        given_name = group[0].given_name
        model_class = group[0].model_class or "model"
        if not given_name:
            label = model_class
        elif len(classes_by_name[given_name]) > 1:
            label = f"{given_name}, {model_class}"
        else:
            label = given_name
        groups_by_label[label, bool(group[0].training_run)].append(group)

    model_names: dict[int, str] = {}
    for (label, _), namesakes in groups_by_label.items():
        for number, group in enumerate(namesakes, start=1):
            name = label
            if len(namesakes) > 1:
                name += f" #{number}"
            model_names |= dict.fromkeys(map(id, group), name)
    return model_names


def _by_model(evaluations: Sequence[Evaluation]) -> list[list[Evaluation]]:
    """Return the evaluations of each model or training run, in the order in which those came."""
    by_identity: defaultdict[Hashable, list[Evaluation]] = defaultdict(list)
    for evaluation in evaluations:
        if evaluation.model or evaluation.received_accuracy is not None:
            identity = evaluation.training_run or evaluation.model or evaluation.site
            by_identity[evaluation.given_name, identity].append(evaluation)
    groups = []
    for group in by_identity.values():
        if group[0].training_run:
            groups.append(group)
        else:
            groups += split_by_model(group)
    order = {id(evaluation): index for index, evaluation in enumerate(evaluations)}
    return sorted(groups, key=lambda group: order[id(group[0])])
