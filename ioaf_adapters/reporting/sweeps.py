"""This module finds the sweeps over eps among a report's rows.

A *sweep* is one attack on one model at three or more values of eps, whose step size may follow
eps. Each of its evaluations has a row in the table. Everywhere else it counts as one experiment:
it has one curve, one block of details and one mention in the paragraph.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from . import names
from .answer import rank_of
from .data import Evaluation, Verdict
from .rows import REPAIRED, Row
from .table import Overview

_FEWEST_VALUES = 3


@dataclass(frozen=True)
class Sweep:
    """This is one `attack` on one `model`. Its `rows` are in the order of their eps.

    `threat` is the threat model in words, without eps.
    """

    model: str
    attack: str
    threat: str
    rows: list[Row]

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        """The attack's evaluation in each row."""
        return [row.cells[self.attack].evaluation for row in self.rows]

    @cached_property
    def positions(self) -> dict[int, int]:
        """The index of each evaluation, by its `id`."""
        return {id(evaluation): index for index, evaluation in enumerate(self.evaluations)}

    @cached_property
    def verdict(self) -> Verdict:
        """The worst verdict at any eps."""
        return min((evaluation.verdict for evaluation in self.evaluations), key=rank_of)


def sweeps_in(overview: Overview) -> list[Sweep]:
    """Return the sweeps among the overview's evaluations. A training run has none."""
    shown = set(map(id, overview.evaluations))
    rows_by_experiment: defaultdict[tuple[str, str, str, int], list[Row]] = defaultdict(list)
    for row in overview.rows:
        if row.eps is None or row.epoch is not None:
            continue
        for attack, cell in row.cells.items():
            evaluation = cell.evaluation
            if attack != REPAIRED and evaluation.norm and id(evaluation) in shown:
                threat = names.threat_without_eps(evaluation)
                rows_by_experiment[row.model, attack, threat, row.samples].append(row)
    sweeps = []
    for (model, attack, threat, _), rows in rows_by_experiment.items():
        if len(rows) >= _FEWEST_VALUES:
            sweeps.append(Sweep(model, attack, threat, sorted(rows, key=lambda row: row.eps or 0)))
    return sweeps


@dataclass(frozen=True)
class Experiment:
    """This is what a report speaks of as one thing: a `sweep`, or else a single evaluation.

    The `evaluations` of a sweep are in the order of their eps.
    """

    name: str
    evaluations: list[Evaluation]
    sweep: Sweep | None = None

    @cached_property
    def worst(self) -> Evaluation:
        """The evaluation with the worst verdict, and among those with the largest proved error."""

        def worst_first(evaluation: Evaluation) -> tuple[int, float]:
            error = evaluation.overstatement.proved if evaluation.overstatement else 0
            return rank_of(evaluation.verdict), -error

        return min(reversed(self.evaluations), key=worst_first)


def experiments_in(overview: Overview) -> list[Experiment]:
    """Return the overview's evaluations in their order, with those of each sweep together."""
    of_sweeps: dict[int, Experiment] = {}
    for sweep in sweeps_in(overview):
        evaluations = sweep.evaluations
        name = f"{sweep.model}, {sweep.attack}, {names.threats(evaluations, most_listed=0)}"
        of_sweeps |= dict.fromkeys(map(id, evaluations), Experiment(name, evaluations, sweep))
    experiments = {}
    for evaluation in overview.evaluations:
        experiment = of_sweeps.get(id(evaluation))
        if experiment is None:
            experiment = Experiment(overview.name_of(evaluation), [evaluation])
        experiments[id(experiment)] = experiment
    return list(experiments.values())
