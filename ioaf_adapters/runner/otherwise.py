"""Builds the evaluation for a program that scores something other than the attack's result.

The program may first pass the result through a defence that we cannot call, draw its random model
anew, load other weights, or score points that were never projected. Our own figures then do not
describe its accuracy. So `scorings.py` makes a `ScoredOtherwise`, which has the attack's
indicators, one of the findings below, and no accuracy but the program's own.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ..evaluation.counting import CandidateCount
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
_RANDOM_MODEL = Finding("random-model", "The same input gets different scores after each draw.")


def beyond_eps(distance: float, eps: float) -> Finding:
    """Return the finding that the program scores points at up to this distance."""
    return Finding(
        "outside-ball",
        f"The program scores points beyond eps={names.distance(eps)}, at distances up to "
        f"{names.length(distance, eps)}, and not the attack's result within it. Foolbox returns "
        "the raw points first, and the clipped ones second: score those.",
        "invalid",
    )


class ScoredOtherwise(Totals):
    """The evaluation of what one line of the program scores in place of its `sources`' results."""

    def __init__(self, source: Totals, finding: Finding) -> None:
        super().__init__(source.heading, source.thresholds)
        self.finding = finding
        self.is_certain = False  # What the program scores is surely made from the results.
        self.scored = Ledger()  # This has a row for each sample that the line has scored.
        self._first_rows: dict[tuple[Totals, int], int] = {}
        self._likenesses: list[float] = []

    @property
    def calls(self) -> int:
        """Return zero, since the calls count in the sources."""
        return 0

    @property
    def likeness(self) -> float:
        """Return the mean cosine between the scored perturbations and the attack's."""
        return sum(self._likenesses) / max(1, len(self._likenesses))

    def add_result(self, source: Totals, rows: range, likeness: float) -> int:
        """Add these rows of the source unless we have them, and return their first in `scored`."""
        self.sources[source] = None
        self._likenesses.append(likeness)
        result = source, rows.start
        if result not in self._first_rows:
            samples = source.open_ledger().samples_of(rows)
            new_rows = self.scored.add((source, sample) for sample in samples)
            self._first_rows[result] = new_rows.start
        return self._first_rows[result]

    def evaluation(self) -> Evaluation:
        """Return the sources' evaluation, with our finding and only the program's accuracy."""
        parts = [source.evaluation_of_rows() for source in self.sources]
        measured_parts = [part for part in parts if part.records]
        joined = concatenated(measured_parts or parts[:1])
        count = self._programs_count(attacked_rows=joined.samples)

        if self.finding is REDRAWN:
            findings = [*joined.findings, _RANDOM_MODEL]
            joined = replace(joined, findings=findings, random_model=True, model=None)
        changes: dict[str, Any] = {"fixed": False}  # The program does not score our best points.
        if self.finding.effect == "invalid":  # A `reason` is only for the verdict `not_checked`.
            changes["reason"] = None
        return with_programs_accuracy(joined, self.finding, count, **changes)

    def examples(self) -> dict[int, np.ndarray]:
        """Return none, since our examples were not tested on what the program scores."""
        return {}

    def _programs_count(self, attacked_rows: int) -> CandidateCount | None:
        """Return the program's own accuracy, or None if we cannot tell it.

        Unless it has surely scored all the results, it must also print or return that figure.
        """
        ledgers = [source.ledger for source in self.sources if source.ledger]
        has_all_results = self.scored.rows == attacked_rows or self.finding is REDRAWN
        # Only a scoring of all results can also count the samples that the attack skipped.
        self.scored.unattacked = ledgers[0].unattacked if has_all_results else Unattacked()
        if any(ledger.why_no_accuracy for ledger in ledgers):
            return None
        count = self.scored.count(must_be_stated=not (has_all_results and self.is_certain))
        if count and self.heading.targeted and count.has_unattacked:
            return None  # A skipped sample need not be in its target class.
        return count
