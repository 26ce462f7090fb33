"""Holds one claim against the reviewer's data and model.

A claim holds if the data has all its samples with their labels, if the model gets the same inputs
right, and if the examples bring the accuracy down as far as claimed. The test of the inputs is what
tells another model: any example fools a bad one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import rules
from .proof import Claim, Proof, Sample
from .scoring import Scorer

STANDARD_ERRORS = 3  # On a random model, a figure may miss its claim by so many.
LEAST_DRAWS = 16  # A claim rests on at least so many passes, which limits its error.
_FAR_OFF = 0.5  # Of a random model's samples, we name those that miss their claim by this share.


@dataclass
class Tally:
    """Counts samples, as means over the passes. `variance` is that of a single pass's count."""

    count: float = 0.0
    variance: float = 0.0

    def add(self, flags: Tensor) -> None:
        """Add one batch's flags, of shape (passes, n). Its rows may share the model's draws."""
        counts = flags.sum(1).double()
        self.count += float(counts.mean())
        if len(counts) > 1:
            self.variance += float(counts.var())


class Check:
    """Gathers the evidence on a claim while the data goes by.

    `failures` has the samples that fail, by the reason. Each is given by its position in the data,
    or else by its digest. `ties` counts those that fail by no more than rounding, which is excused.
    """

    def __init__(self, proof: Proof, claim: Claim, scorer: Scorer, draws: int) -> None:
        self.claim = claim
        self.draws = draws if claim.random else 1
        self.clean = Tally()
        self.robust = Tally()
        self.failures: defaultdict[str, list[int | str]] = defaultdict(list)
        self.scored = 0
        self.ties = 0
        self._proof = proof
        self._scorer = scorer
        self._unseen: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in claim.samples:
            self._unseen[sample.digest].append(sample)
        self._with_other_label: dict[str, int] = {}
        self._far_off: list[int | str] = []

    def add(self, first_position: int, digests: list[str], x: Tensor, y: Tensor) -> None:
        """Score those samples in a batch of the data that the claim is about."""
        matches = [
            (row, sample)
            for row, digest in enumerate(digests)
            for sample in self._take(digest, y[row].cpu().numpy(), first_position + row)
        ]
        for start in range(0, len(matches), len(x)):  # A claim may list a sample several times.
            rows = [row for row, _ in matches[start : start + len(x)]]
            samples = [sample for _, sample in matches[start : start + len(x)]]
            self._score([first_position + row for row in rows], samples, x[rows], y[rows])

    def finish(self) -> None:
        """Note the samples that the data did not have. They count as robust."""
        for digest, samples in self._unseen.items():
            self.robust.count += len(samples)
            if digest in self._with_other_label:
                self.failures["DATA has another label"].append(self._with_other_label[digest])
            else:
                self.failures["DATA lacks the sample with the digest"].append(digest)
        if self.claim.random and not self._unseen:
            claimed_clean = sum(sample.clean for sample in self.claim.samples)
            claimed_robust = sum(sample.robust for sample in self.claim.samples)
            if abs(self.clean.count - claimed_clean) > self._allowance(self.clean):
                self.failures["the clean accuracy differs by more than chance explains"] = []
            if self.robust.count - claimed_robust > self._allowance(self.robust):
                self.failures["the examples fool too few of the passes"] = self._far_off

    def standard_error(self, tally: Tally) -> float:
        """Return the standard error that the model's draws leave in our count."""
        return math.sqrt(tally.variance / self.draws)

    def _allowance(self, tally: Tally) -> float:
        """Return how many samples the draws behind our count and behind the claim may explain."""
        stated_variance = (self.claim.standard_error * len(self.claim.samples)) ** 2
        variance_of_claim = min(stated_variance, tally.variance / LEAST_DRAWS)
        one_draw = 1 / LEAST_DRAWS  # It may be too rare to have come up in our passes.
        standard_error = math.sqrt(self.standard_error(tally) ** 2 + variance_of_claim)
        return STANDARD_ERRORS * max(standard_error, one_draw)

    def _take(self, digest: str, y: np.ndarray, position: int) -> list[Sample]:
        """Return the claim's samples that this input and its `y` stand for, each only once."""
        claim = self.claim
        taken = []
        for key in rules.digests_under_margin(digest, y) if claim.margin else [digest]:
            for sample in self._unseen.pop(key, []):
                # A targeted claim has its targets as labels, and a margin's `y` is in the digest.
                if claim.targeted or claim.margin or rules.has_label(sample, y):
                    taken.append(sample)
                else:
                    self._unseen[key].append(sample)
                    self._with_other_label[key] = position
        return taken

    def _score(self, positions: list[int], samples: list[Sample], x: Tensor, y: Tensor) -> None:
        examples = list(map(self._allowed_example, positions, samples, x))
        points = x.clone()
        for row, example in enumerate(examples):
            if example is not None:
                points[row] = example
        on_inputs = [self._scorer.decide(self.claim, samples, x, y) for _ in range(self.draws)]
        on_points = [self._scorer.decide(self.claim, samples, points, y) for _ in range(self.draws)]
        correct = torch.stack([decisions.correct for decisions in on_inputs])
        survives = torch.stack([decisions.survives for decisions in on_points])
        self.scored += len(samples)
        self.clean.add(correct)
        self.robust.add(survives)

        for row, (position, sample) in enumerate(zip(positions, samples, strict=True)):
            excess = survives[:, row].double().mean() - sample.robust
            if self.claim.random:  # There only the totals can be told from chance.
                if excess > _FAR_OFF:
                    self._far_off.append(position)
            elif correct[0, row] != sample.clean and not on_inputs[0].is_tied[row]:
                self.failures["MODEL decides otherwise on the clean input"].append(position)
            elif excess > 0 and on_points[0].is_tied[row]:
                self.ties += 1
            elif excess > 0 and examples[row] is not None:
                self.failures["the example does not fool MODEL"].append(position)
            elif excess > 0 and sample.point is None:
                self.failures["the sample counts as broken, and has no example"].append(position)

    def _allowed_example(self, position: int, sample: Sample, x: Tensor) -> Tensor | None:
        """Return the sample's example as the model gets it, if it has one that is allowed."""
        if sample.point is None:
            return None
        point = self._proof.numbers(sample.point)
        limits = {name: self._proof.numbers(array) for name, array in sample.limits.items()}
        reason: str | None = "has another size than its input"
        if point.size == x.numel():
            example = torch.from_numpy(point).reshape(x.shape).to(x)
            values = example.cpu().double().numpy()
            clean = x.cpu().double().numpy()
            reason = rules.why_not_allowed(self.claim, sample, limits, clean, values)
            if reason is None:
                return example
        self.failures[f"the example {reason}"].append(position)
        return None


def checked(
    proof: Proof,
    claims: list[Claim],
    scorer: Scorer,
    batches: Iterable[tuple[Tensor, Tensor]],
    draws: int,
) -> list[Check]:
    """Go once through the reviewer's batches of `(x, y)`, and return a check of each claim."""
    checks = [Check(proof, claim, scorer, draws) for claim in claims]
    position = 0
    for x, y in batches:
        exact = x if x.dtype == torch.float64 else x.float()
        digests = [rules.digest_of(row) for row in exact.cpu().numpy()]
        for check in checks:
            check.add(position, digests, x, y)
        position += len(x)
    for check in checks:
        check.finish()
    return checks
