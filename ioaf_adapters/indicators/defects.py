"""Known defects of a library, as found in one call. The patch modules know which there are."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ..recording import RowTest
from ..reporting import Finding, Verdict


@dataclass(frozen=True)
class Defect:
    """`voids`: the result is not what was asked for. Otherwise the attack is merely weak.

    `releases` are the first and last that are affected, unless the call itself shows the defect.
    """

    message: str
    cure: str | None = None  # what the user can do, where we have no fix
    voids: bool = False
    releases: tuple[str, str] | None = None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


class DefectLog:
    """`found` maps each defect to whether the attack ran with it fixed."""

    def __init__(self, version: str | None = None, fix: bool = False) -> None:
        self.found: dict[Defect, bool] = {}
        self._version, self._fix = version, fix
        self._tests: dict[Defect, RowTest] = {}

    def note(self, defect: Defect, version: str | None = None) -> bool:
        """Record it if the library's release, or this one, has it. Returns whether to fix it."""
        if defect.releases:
            first, last = map(_numbers, defect.releases)
            if not first <= _numbers(version or self._version or "") <= last:
                return False
        self.found[defect] = self._fix and defect.cure is None
        return self.found[defect]

    def test_results(self, defect: Defect, test: RowTest) -> None:
        """`test(clean, returned)` will show which returned rows are no results at all, (n,)."""
        self._tests[defect] = test

    @property
    def spurious(self) -> RowTest | None:
        return self._spurious if self._tests else None

    def _spurious(self, clean: Tensor, returned: Tensor) -> Tensor:
        rows = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
        for defect, test in self._tests.items():
            if (flagged := test(clean, returned.to(clean))).any():
                self.found[defect] = False
                rows |= flagged
        return rows


def defect_finding(defect: Defect, ran_fixed: bool, results_fixed: bool) -> Finding:
    if ran_fixed:
        remedy = "It was fixed for this run, and the accuracies are those of the fixed attack."
        return Finding("known-defect", f"{defect.message} {remedy}")
    remedy = "Your program received corrected results." if results_fixed else "fix=True fixes it."
    effect: Verdict = "invalid" if defect.voids else "unreliable"
    return Finding("known-defect", f"{defect.message} {defect.cure or remedy}", effect)
