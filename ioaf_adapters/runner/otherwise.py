"""The evaluation of a program that scores something other than what was watched."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..evaluation.totals import Totals
from ..reporting import Evaluation, Finding, names
from ..reporting.combine import concatenated
from ..reporting.verdicts import SCORED_OTHERWISE, withheld

_ONE_MODULE = "in one nn.Module with the model, or give that to ioaf.watch(model=...)"

DEFENDED = Finding(
    SCORED_OTHERWISE,
    "the program changes the attack's result before the model sees it, in code that we cannot "
    f"call. If that is a defence, put it {_ONE_MODULE}",
    "not_checked",
)
REDRAWN = Finding(
    SCORED_OTHERWISE,
    "the model is random: the program draws it anew outside its forward pass, so the attack meets "
    "one draw and another scores its result. Draw inside forward, and average the gradient with "
    "ioaf.mitigations.EOT",
    "not_checked",
)
OTHER_WEIGHTS = Finding(
    SCORED_OTHERWISE,
    "the program scores the attack's result with other weights in the same module. Load them into "
    "a module of their own, which is then checked as the target",
    "not_checked",
)
COMBINED = Finding(
    SCORED_OTHERWISE,
    "its loss runs through several models, and how the program combines their scores of the "
    "result cannot be seen. Put them in one nn.Module",
    "not_checked",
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
        self.finding, self.is_certain = finding, False
        self._robust = self._samples = 0
        self._likeness, self._is_unknown = 0.0, False

    @property
    def calls(self) -> int:
        return 0  # they are its sources'

    @property
    def likeness(self) -> float:
        """How far what it scores resembles the attack's perturbations, as a cosine."""
        return self._likeness / max(1, self._samples)

    def count(
        self, source: Totals, robust: list[bool] | None, samples: int, likeness: float
    ) -> None:
        """`robust` has a flag for each pass on each of these samples, if they can be told."""
        self.sources[source] = None
        self._is_unknown |= robust is None
        self._samples, self._likeness = self._samples + samples, self._likeness + likeness * samples
        self._robust += sum(robust or ())

    def evaluation(self) -> Evaluation:
        parts = [each.evaluation() for each in self.sources]
        whole = concatenated([each for each in parts if each.records] or parts[:1])
        skipped = whole.records.get("attacks", []).count(0)
        is_once = self._samples + skipped == whole.samples or self.finding is REDRAWN
        reported = (
            self._robust / (self._samples + skipped) if is_once and not self._is_unknown else None
        )
        findings = [each for each in whole.findings if each.code != SCORED_OTHERWISE]
        changes: dict[str, Any] = {"fixed": False}
        if self.finding is REDRAWN:
            findings, changes["random_model"], changes["model"] = [*findings, _RANDOM], True, None
        if self.finding.effect == "invalid":
            changes["reason"] = None
        return withheld(replace(whole, findings=findings), self.finding, reported, **changes)

    def examples(self) -> dict[int, np.ndarray]:
        return {}
