"""Logs the known defects of an attack library that one call has met, and words them for the report.

The modules of `ioaf_patches` know which defects there are. They examine each call, and note here
the ones that apply. With `fix=True` they also correct those for which we have a fix.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ..recording import RowTest
from ..reporting import Finding, Verdict


@dataclass(frozen=True)
class Defect:
    """Describes one known defect of a library."""

    message: str
    cure: str | None = None  # This says what the user can do, where we have no fix.
    voids: bool = False  # The result is not what was asked for. Otherwise the attack is just weak.
    # These are the first and last affected releases, unless the call itself shows the defect.
    releases: tuple[str, str] | None = None

    def affects(self, version: str) -> bool:
        if not self.releases:
            return True
        first, last = map(_release_numbers, self.releases)
        return first <= _release_numbers(version) <= last


def _release_numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


class DefectLog:
    """Collects the defects of one call to this `version` of a library, which we may `fix`.

    `found` maps each defect to whether the attack ran with it fixed.
    """

    def __init__(self, version: str | None = None, fix: bool = False) -> None:
        self.found: dict[Defect, bool] = {}
        self._version = version
        self._fix = fix
        self._tests: dict[Defect, RowTest] = {}

    def note(self, defect: Defect, version: str | None = None) -> bool:
        """Log the defect if the library's release has it, and return whether to fix it.

        Give a `version` where the defect is in another library than the one that was called.
        """
        if not defect.affects(version or self._version or ""):
            return False
        self.found[defect] = self._fix and defect.cure is None
        return self.found[defect]

    def test_results(self, defect: Defect, test: RowTest) -> None:
        """Log the defect later, if `test(clean, returned)` flags rows that are no real results."""
        self._tests[defect] = test

    @property
    def spurious(self) -> RowTest | None:
        """This is one test that runs all those of `test_results`, or None if there are none."""
        return self._run_tests if self._tests else None

    def _run_tests(self, clean: Tensor, returned: Tensor) -> Tensor:
        is_spurious = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
        for defect, test in self._tests.items():
            flagged = test(clean, returned.to(clean))
            if flagged.any():
                self.found[defect] = False
                is_spurious |= flagged
        return is_spurious


def defect_finding(defect: Defect, ran_fixed: bool, results_fixed: bool) -> Finding:
    """Return the report's finding on a defect.

    With `ran_fixed`, the attack itself was corrected. With `results_fixed`, only its results were.
    """
    if ran_fixed:
        remedy = "It was fixed for this run, and the accuracies are those of the fixed attack."
        return Finding("known-defect", f"{defect.message} {remedy}")
    if defect.cure:
        remedy = defect.cure
    elif results_fixed:
        remedy = "Your program received corrected results."
    else:
        remedy = "fix=True fixes it."
    effect: Verdict = "invalid" if defect.voids else "unreliable"
    return Finding("known-defect", f"{defect.message} {remedy}", effect)
