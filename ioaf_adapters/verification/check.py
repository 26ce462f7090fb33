"""Holds one claim against the reviewer's data and model.

A claim holds if the data has all its samples with their labels, if the model gets the same inputs
right, and if the examples bring the accuracy down as far as claimed. The test of the inputs is what
tells another model: any example fools a bad one.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import threat
from .matching import Matcher, digest_of
from .proof import Claim, Proof, Sample
from .scoring import Decisions, Scorer

# Other hardware, or another batch size, may decide otherwise between two scores that are within
# this share of the model's largest lead on a clean input.
TIE = 1e-4
STANDARD_ERRORS = 3  # On a random model, a figure may miss its claim by so many.
LEAST_DRAWS = 16  # A claim rests on at least so many passes, which limits its error.
_FAR_OFF = 0.5  # Of a random model's samples, we name those that miss their claim by this share.


@dataclass
class Tally:
    """Counts samples: as they are `claimed`, and as they are `found` in the mean over the passes.

    `variance` is that of a single pass's count.
    """

    claimed: float = 0.0
    found: float = 0.0
    variance: float = 0.0

    def add(self, flags: Tensor) -> None:
        """Add one batch's flags, of shape (passes, n). Its rows may share the model's draws."""
        counts = flags.sum(1).double()
        self.found += float(counts.mean())
        if len(counts) > 1:
            self.variance += float(counts.var())


class Check:
    """Gathers the evidence on a claim while the data goes by.

    `samples` are those that count, and `missing` is how many of them the data lacks. `failures` has
    the samples that fail, by the reason. Each is given by its position in the data, or else by its
    digest. `ties` counts those that fail by no more than rounding, which is excused.
    """

    def __init__(self, proof: Proof, claim: Claim, scorer: Scorer, draws: int) -> None:
        self.claim = claim
        self.draws = draws if claim.random else 1
        self.samples: list[Sample] = []
        self.missing = 0
        self.clean = Tally()
        self.robust = Tally()
        self.failures: defaultdict[str, list[int | str]] = defaultdict(list)
        self.ties = 0
        self._proof = proof
        self._scorer = scorer
        self._matcher = Matcher(claim)
        self._largest_lead = 0.0
        self._far_off: list[int | str] = []
        self._forbidden: set[int] = set()  # The examples at these positions have failed already.

    @property
    def holds(self) -> bool:
        return not self.failures

    @property
    def median_distance(self) -> float:
        """A curve's median over the correct samples. One without an example is at infinity."""
        distances = []
        for sample in self.samples:
            if sample.clean > 0.5:
                has_example = sample.point is not None and sample.robust <= 0.5
                distances.append((sample.distance or 0) if has_example else math.inf)
        return statistics.median(distances or [0])

    def add(self, first_position: int, digests: list[str], x: Tensor, y: Tensor) -> None:
        """Score those samples in a batch of the data that the claim is about."""
        matches = [
            (row, sample)
            for row, digest in enumerate(digests)
            for sample in self._matcher.take(digest, y[row].cpu().numpy(), first_position + row)
        ]
        for start in range(0, len(matches), len(x)):  # An input may have several targets.
            rows = [row for row, _ in matches[start : start + len(x)]]
            samples = [sample for _, sample in matches[start : start + len(x)]]
            self._score([first_position + row for row in rows], samples, x[rows], y[rows])

    def finish(self) -> None:
        """Decide what needs the whole data. A sample that it did not have counts as robust."""
        other_labels = self._matcher.other_labels
        for sample in self._matcher.missing():
            self.samples.append(sample)
            self.missing += 1
            self.robust.found += 1
            if sample.digest in other_labels:
                self.failures["DATA has another label"].append(other_labels[sample.digest])
            else:
                self.failures["DATA lacks the sample with the digest"].append(sample.digest)
        self.clean.claimed = sum(sample.clean for sample in self.samples)
        self.robust.claimed = sum(sample.robust for sample in self.samples)
        if self.claim.random and not self.missing:  # Only its totals can be told from chance.
            if abs(self.clean.found - self.clean.claimed) > self.allowance(self.clean):
                self.failures["the clean accuracy differs by more than chance explains"] = []
            if self.robust.found - self.robust.claimed > self.allowance(self.robust):
                self.failures["the examples fool too few of the passes"] = self._far_off

    def standard_error(self, tally: Tally) -> float:
        """Return the standard error that the model's draws leave in our count."""
        return math.sqrt(tally.variance / self.draws)

    def allowance(self, tally: Tally) -> float:
        """Return how many samples the draws behind our count and behind the claim may explain."""
        stated_variance = (self.claim.standard_error * len(self.samples)) ** 2
        variance_of_claim = min(stated_variance, tally.variance / LEAST_DRAWS)
        one_draw = 1 / LEAST_DRAWS  # It may be too rare to have come up in our passes.
        standard_error = math.sqrt(self.standard_error(tally) ** 2 + variance_of_claim)
        return STANDARD_ERRORS * max(standard_error, one_draw)

    def _score(self, positions: list[int], samples: list[Sample], x: Tensor, y: Tensor) -> None:
        """Score the inputs and the examples. Without an allowed example, the input stands in."""
        points = x.clone()
        for row, (position, sample) in enumerate(zip(positions, samples, strict=True)):
            points[row] = self._allowed_example(position, sample, x[row])
        on_inputs = [self._scorer.decide(self.claim, samples, x, y) for _ in range(self.draws)]
        on_points = [self._scorer.decide(self.claim, samples, points, y) for _ in range(self.draws)]
        survives = torch.stack([decisions.survives for decisions in on_points])
        self.samples += samples
        self.clean.add(torch.stack([decisions.correct for decisions in on_inputs]))
        self.robust.add(survives)
        if self.claim.random:
            shares = survives.double().mean(0)
            for position, sample, share in zip(positions, samples, shares, strict=True):
                if share - sample.robust > _FAR_OFF:
                    self._far_off.append(position)
        else:
            self._compare(positions, samples, on_inputs[0], on_points[0])

    def _compare(
        self, positions: list[int], samples: list[Sample], on_input: Decisions, on_point: Decisions
    ) -> None:
        """Hold a deterministic model's decisions against what is claimed of each sample."""
        largest_lead = float(on_input.lead.nan_to_num(0, 0, 0).max())
        self._largest_lead = max(self._largest_lead, largest_lead)

        def is_tied(decisions: Decisions, row: int) -> bool:
            return bool(decisions.is_open[row] and decisions.lead[row] < TIE * self._largest_lead)

        for row, (position, sample) in enumerate(zip(positions, samples, strict=True)):
            if on_input.correct[row] != sample.clean and not is_tied(on_input, row):
                self.failures["MODEL decides otherwise on the clean input"].append(position)
            if sample.robust == 1 or not on_point.survives[row] or position in self._forbidden:
                continue
            if is_tied(on_point, row):
                self.ties += 1
            elif sample.point is not None:
                self.failures["the example does not fool MODEL"].append(position)
            elif on_input.correct[row] == sample.clean:  # Otherwise it has failed above.
                self.failures["the sample counts as broken, and has no example"].append(position)

    def _allowed_example(self, position: int, sample: Sample, x: Tensor) -> Tensor:
        """Return the sample's example as the model gets it, or `x` if it has no allowed one."""
        if sample.point is None:
            return x
        point = self._proof.numbers(sample.point)
        limits = {name: self._proof.numbers(array) for name, array in sample.limits.items()}
        reason: str | None = "has another size than its input"
        if point.size == x.numel():
            example = torch.from_numpy(point).reshape(x.shape).to(x)
            values = example.cpu().double().numpy()
            clean = x.cpu().double().numpy()
            reason = threat.why_not_allowed(self.claim, sample, limits, clean, values)
            if reason is None:
                return example
        self.failures[f"the example {reason}"].append(position)
        self._forbidden.add(position)
        return x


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
        digests = [digest_of(row) for row in exact.cpu().numpy()]
        for check in checks:
            check.add(position, digests, x, y)
        position += len(x)
    for check in checks:
        check.finish()
    return checks
