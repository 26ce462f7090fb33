"""This module finds the sweeps over eps among a report's rows.

A *sweep* is one attack on one model at three or more values of eps, whose step size may follow
eps. Each of its evaluations has a row in the table. Everywhere else it counts as one experiment:
it has one curve, one block of details and one mention in the paragraph.
"""

from collections import defaultdict
from dataclasses import dataclass

from . import names
from .data import Evaluation
from .table import REPAIRED, Overview, Row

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

    @property
    def evaluations(self) -> list[Evaluation]:
        """The attack's evaluation in each row."""
        return [row.cells[self.attack].evaluation for row in self.rows]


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
