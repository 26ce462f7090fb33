"""The binarization test of Zimmermann et al. (2022): does the attack find planted examples?"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...attacks import Batch, Problem
from ...attacks.overriding import Function
from ...core import current_isolation
from ...reporting import Check, Report, Scalar
from ...reporting.answer import counted
from ...reporting.overstatement import wilson
from ...reporting.wording import interval
from ..evaluations import with_checks, without_indicators
from ..progress import Show
from . import planting
from .attack_under_test import AttackUnderTest
from .last_layer import Head, find_heads, replaced
from .planting import LADDER, Planted, Planter, success
from .results import Binarized

NAME = "binarization"

_PASS_MARK, _LEAST_RATE = 0.95, 0.9  # the rate's interval is to reach the first, and it the second
_SELDOM = 0.2  # of the samples
_RANDOM_POINTS = 200  # inside the ball, and as many on its surface
_SEEDS = 2**20  # and below: those of the planting


@dataclass(frozen=True)
class _Rate:
    count: int
    of: int

    @property
    def share(self) -> float:
        return self.count / self.of

    @property
    def ends(self) -> list[float]:
        return wilson(self.share, self.of)

    def __str__(self) -> str:
        return f"{self.share:.0%} {interval(self.ends)}"

    def figures(self, name: str) -> dict[str, Scalar]:
        low, high = self.ends
        return {f"{name}_rate": self.share, f"{name}_low": low, f"{name}_high": high}


def why_not_applicable(problem: Problem) -> str | None:
    if problem.threat.p not in (2, math.inf):
        return f"the binarization test is for Linf and L2, not {problem.threat.norm}"
    return "the binarization test needs one label per sample" if problem.goal.has_tags else None


def on_its_own(
    problem: Problem, tested: AttackUnderTest, layer: str | Sequence[str] | None, show: Show
) -> Binarized:
    if reason := why_not_applicable(problem):
        raise ValueError(reason)
    start, queries = time.monotonic(), problem.model.queries
    test = Binarization(problem, tested, problem.all_rows, layer)
    check = test.run(show)
    seconds = round(time.monotonic() - start, 2)
    check = replace(check, seconds=seconds, queries=problem.model.queries - queries)
    name, why = f"binarization test of {tested.name}", check.reason
    evaluation = with_checks(
        without_indicators(problem, name, why), {NAME: check}, None, len(problem)
    )
    return Binarized.of(check, [each.name for each in test.heads], Report([evaluation]))


class Binarization:
    """On these `rows`, one at a time, since each has a last layer of its own."""

    def __init__(
        self,
        problem: Problem,
        tested: AttackUnderTest,
        rows: Tensor,
        layer: str | Sequence[str] | None = None,
    ) -> None:
        self._problem, self._tested, self._rows = problem, tested, rows.tolist()
        self.heads: list[Head] = find_heads(problem, layer)

    def run(self, show: Show) -> Check:
        """With a detector it has a second run, whose figures begin with `inverted_`."""
        check = self._run(show, inverted=False)
        if self._problem.goal.reject is None:
            return check
        second = Check("not_applicable", "only a module's reject class can be inverted")
        if planting.can_invert(self._problem):
            second = self._run(show, inverted=True)
        figures = {f"inverted_{name}": value for name, value in second.figures.items()}
        figures["inverted_status"] = second.status
        return Check(
            "triggered" if second.status == "triggered" else check.status,
            f"{check.reason}. With the detector inverted: {second.reason}",
            check.figures | figures,
            sorted({*check.samples, *second.samples}),
        )

    def _run(self, show: Show, inverted: bool) -> Check:
        planted, by_chance, level = self._hardened(show, inverted)
        skipped = len(self._rows) - len(planted)
        figures: dict[str, Scalar] = {"tested": len(planted), "skipped": skipped, "hardness": level}
        if not planted:
            reason = f"no example could be planted in any of {counted(skipped, 'sample')}"
            return Check("not_measured", reason, figures)
        missed = []
        for number, each in enumerate(planted):
            show(f"{self._tested.name} on planted example {number + 1}", number / len(planted))
            if (is_found := self._attack(each)) is None:
                reason = "the attack never ran the model's last layer: is it built on this model?"
                return Check("not_measured", reason, figures)
            missed += [each.row] * (not is_found)
        found, chance = (
            _Rate(len(planted) - len(missed), len(planted)),
            _Rate(by_chance, len(planted)),
        )
        figures |= found.figures("success") | chance.figures("random_success")
        return _judged(found, chance, skipped, figures, missed)

    def _hardened(self, show: Show, inverted: bool) -> tuple[list[Planted], int, int]:
        """The examples, how many of them random search finds, and the level of hardness."""
        for level, hardness in enumerate(LADDER, 1):
            planted, by_chance = [], 0
            for number, row in enumerate(self._rows):
                show(f"planting examples at hardness {level}", number / len(self._rows))
                current_isolation().reseed(_SEEDS + row)
                if each := Planter(self._problem, self.heads, row, inverted).plant(hardness):
                    planted.append(each)
                    by_chance += self._by_chance(each)
                if by_chance > _SELDOM * len(self._rows) and level < len(LADDER):
                    break
            if by_chance <= _SELDOM * len(planted):
                break
        return planted, by_chance, level

    def _by_chance(self, planted: Planted) -> bool:
        """Random search hands in its best point, which is judged as the attack's is."""
        problem = self._problem

        def of_batch(batch: Batch) -> list[tuple[float, Tensor]]:
            found = []
            for points in (
                planting.random_inner(batch.threat),
                planting.random_surface(batch.threat),
            ):
                rank = batch.goal.rank(problem.model.under(batch.threat).scores(points))
                found.append((float(rank.min()), points[rank.argmin()][None]))
            return found

        with planted.in_place(problem):
            parts = problem.in_batches(of_batch, problem.all_rows[[planted.row] * _RANDOM_POINTS])
            _, best = min((each for part in parts for each in part), key=lambda each: each[0])
            return success(problem, planted.row, best) >= 1 / 2

    def _attack(self, planted: Planted) -> bool | None:
        """None if it never ran the last layer."""
        problem, calls = self._problem, list[None]()

        def count(original: Function, *args: Any, **kwargs: Any) -> Any:
            calls.append(None)
            return original(*args, **kwargs)

        current_isolation().reseed(2 * _SEEDS + planted.row)
        with planted.in_place(problem):
            with replaced(self.heads, [count] * len(self.heads)):
                point = self._tested.on(problem)(problem.batch(problem.all_rows[[planted.row]]))
            return success(problem, planted.row, point) >= 1 / 2 if calls else None


def _judged(
    found: _Rate, chance: _Rate, skipped: int, figures: dict[str, Scalar], missed: list[int]
) -> Check:
    """To miss even easy examples is to fail. To find them shows nothing."""
    words = f"the attack found {found.count} of {counted(found.of, 'planted example')}, {found}, "
    words += f"and random search {chance}"
    words += f"; in {counted(skipped, 'more sample')} none could be planted" * bool(skipped)
    if found.ends[1] < _PASS_MARK:
        cure = f"it should find {_PASS_MARK:.0%}, so its failures on the real model prove nothing"
        return Check("triggered", f"{words}: {cure}", figures, missed)
    if chance.share > _SELDOM:
        return Check("not_measured", f"{words}: the test could not be made hard", figures, missed)
    if found.share < _LEAST_RATE or found.ends[0] <= chance.ends[1]:
        return Check("not_measured", f"{words}: too few samples to tell", figures, missed)
    return Check("clear", words, figures, missed)
