"""The evaluation of a program that scores something other than what was watched."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..evaluation.ledger import Ledger, Unattacked, scored_otherwise, with_programs_accuracy
from ..evaluation.totals import Totals
from ..reporting import Evaluation, Finding, names
from ..reporting.combine import concatenated

DEFENDED = scored_otherwise(
    "the program changes the attack's result before the model sees it, in code that we cannot "
    "call. If that is a defence, put it in one nn.Module with the model, or give that to "
    "ioaf.watch(model=...)"
)
REDRAWN = scored_otherwise(
    "the model is random: the program draws it anew outside its forward pass, so the attack meets "
    "one draw and another scores its result. Draw inside forward, and average the gradient with "
    "ioaf.mitigations.EOT"
)
OTHER_WEIGHTS = scored_otherwise(
    "the program scores the attack's result with other weights in the same module. Load them into "
    "a module of their own, which is then checked as the target"
)
_RANDOM = Finding("random-model", "The same input gets different scores after each draw.")


def beyond_eps(distance: float, eps: float) -> Finding:
    return Finding(
        "outside-ball",
        f"The program scores points beyond eps={names.distance(eps)}, at distances up to "
        f"{distance:.4g}, and not the attack's result within it. Foolbox returns the raw points "
        "first, and the clipped ones second: score those.",
        "invalid",
    )


class Otherwise(Totals):
    """It has the indicators of its `sources`, and no accuracy but the program's own."""

    def __init__(self, source: Totals, finding: Finding) -> None:
        super().__init__(source.heading, source.thresholds)
        self.finding = finding
        self.is_certain = False  # What the program scores is surely made of the results.
        self.scored = Ledger()
        self._first_rows: dict[tuple[Totals, int], int] = {}
        self._likenesses: list[float] = []

    @property
    def calls(self) -> int:
        return 0  # They are its sources'.

    @property
    def likeness(self) -> float:
        """This cosine says how far what it scores resembles the attack's perturbations."""
        return sum(self._likenesses) / max(1, len(self._likenesses))

    def add_result(self, source: Totals, rows: range, likeness: float) -> int:
        """Take these rows of the source, and return where they begin in our ledger."""
        self.sources[source] = None
        self._likenesses.append(likeness)
        if (source, rows.start) not in self._first_rows:
            keys = ((source, sample) for sample in source.open_ledger().samples_of(rows))
            self._first_rows[source, rows.start] = self.scored.add(keys).start
        return self._first_rows[source, rows.start]

    def evaluation(self) -> Evaluation:
        parts = [source.evaluation_of_rows() for source in self.sources]
        whole = concatenated([part for part in parts if part.records] or parts[:1])
        ledgers = [source.ledger for source in self.sources if source.ledger]
        is_whole = self.scored.rows == whole.samples or self.finding is REDRAWN
        # Only a scoring of all results can also count the samples that the attack skipped.
        self.scored.unattacked = ledgers[0].unattacked if is_whole else Unattacked()
        count = None
        if not any(ledger.why_no_accuracy for ledger in ledgers):
            count = self.scored.count(must_be_stated=not (is_whole and self.is_certain))
        changes: dict[str, Any] = {"fixed": False}
        if self.finding is REDRAWN:
            whole = replace(
                whole, findings=[*whole.findings, _RANDOM], random_model=True, model=None
            )
        if self.finding.effect == "invalid":
            changes["reason"] = None
        return with_programs_accuracy(whole, self.finding, count, **changes)

    def examples(self) -> dict[int, np.ndarray]:
        return {}
