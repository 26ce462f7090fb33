"""Known defects of a library, as found in one call. The patch modules know which there are."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..report.data import Finding, Verdict


@dataclass(frozen=True)
class Defect:
    """`voids`: the result is not what was asked for. Otherwise the attack is merely weak.

    `releases` are the first and last that are affected, unless the call itself shows the defect.
    """

    message: str
    cure: str | None = None  # what the user can do, where we have no mend
    voids: bool = False
    releases: tuple[str, str] | None = None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


class Dossier:
    """`found` maps each defect to whether the figures are those of the mended attack."""

    def __init__(self, version: str | None, fix: bool) -> None:
        self.found: dict[Defect, bool] = {}
        self._version = version
        self._fix = fix
        self._tests: dict[Defect, Callable[[Tensor, Tensor], Tensor]] = {}

    def note(self, defect: Defect) -> bool:
        """Record the defect if this release has it. Returns whether to mend it."""
        if defect.releases:
            first, last = map(_numbers, defect.releases)
            if not first <= _numbers(self._version or "") <= last:
                return False
        self.found[defect] = self._fix and defect.cure is None
        return self.found[defect]

    def suspect(self, defect: Defect, test: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`test(clean, returned)` will tell which returned rows are no results at all."""
        self._tests[defect] = test

    def spurious(self, clean: Tensor, returned: Tensor) -> Tensor:
        rows = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
        for defect, test in self._tests.items():
            if (flagged := test(clean, returned.to(clean))).any():
                self.found[defect] = False
                rows |= flagged
        return rows


def describe(defect: Defect, mended: bool, fixed: bool) -> Finding:
    if mended:
        remedy = "It was mended for this run, and the figures show the mend."
        return Finding("known-defect", f"{defect.message} {remedy}")
    remedy = "Your program received corrected results." if fixed else "fix=True mends it."
    effect: Verdict = "invalid" if defect.voids else "unreliable"
    return Finding("known-defect", f"{defect.message} {defect.cure or remedy}", effect)
