"""The binarization test of Zimmermann et al. (2022), which tests an attack on planted examples.

For each sample, the model's last layer is replaced by a two-class readout under which an
adversarial example is known to lie in the ball (planting.py). The rest of the defence stays as it
is. An attack that misses these examples is too weak for its failures on the real model to mean
anything. To find them shows something only if they are hard to find, so random search tries too,
and the examples are planted again at a greater hardness if it often succeeds.

A model with a detector gets a second run, with the detector inverted: there the planted example is
one that the real detector rejects. An attack that ignores the detector fails one of the two runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ...attacks import Batch, Problem
from ...attacks.overriding import Function
from ...core import current_isolation
from ...core.progress import Show, part_of
from ...core.time_limit import TimeLimit
from ...reporting import Check, Finding, Report, Scalar, with_findings
from ...reporting.answer import counted
from ...reporting.data import Status
from ...reporting.overstatement import wilson
from ...reporting.wording import interval
from ..evaluations import with_checks, without_indicators
from . import planting
from .attack_under_test import AttackUnderTest
from .cost import with_cost
from .last_layer import Head, find_heads, replaced
from .planting import LADDER, Planted, Planter, success
from .results import Binarized

NAME = "binarization"

_PASS_MARK = 0.95  # An attack fails unless the interval of its success rate reaches this.
_LEAST_RATE = 0.9  # It passes only if the rate itself reaches this.
_MOST_BY_CHANCE = 0.2  # The test is too easy if random search finds more than this share.
_RANDOM_POINTS = 200  # Random search draws so many inside the ball, and as many on its surface.
# A sample's row is added to these seeds, so its draws do not depend on the other samples.
_PLANTING_SEED = 2**20
_ATTACK_SEED = 2**21


@dataclass(frozen=True)
class _Rate:
    """A number of successes among a `total`."""

    count: int
    total: int

    @property
    def share(self) -> float:
        return self.count / self.total

    @property
    def ends(self) -> list[float]:
        """The lower and the upper end of the share's 95% interval."""
        return wilson(self.share, self.total)

    def __str__(self) -> str:
        return f"{self.share:.0%} {interval(self.ends)}"

    def figures(self, name: str) -> dict[str, Scalar]:
        low, high = self.ends
        return {f"{name}_rate": self.share, f"{name}_low": low, f"{name}_high": high}


def why_not_applicable(problem: Problem) -> str | None:
    """Return why the test cannot take this problem's task, or None if it can."""
    if not problem.goal.is_classification:
        return "the binarization test replaces a last layer's decision, and here the margin decides"
    framework = problem.model.framework
    if framework:
        return f"the binarization test replaces the last layer, which we cannot do in {framework}"
    if problem.threat.p not in (2, math.inf):
        return f"the binarization test is for Linf and L2, not {problem.threat.norm}"
    if problem.goal.has_tags:
        return "the binarization test needs one label per sample"
    return None


def on_its_own(
    problem: Problem,
    tested: AttackUnderTest,
    layer: str | Sequence[str] | None,
    show: Show,
    limit: TimeLimit,
) -> Binarized:
    """Run the test on all samples of a problem that has been entered, with a report of its own.

    Under a stated margin the result is "not_applicable". Any other unfit task raises an error.
    """
    reason = why_not_applicable(problem)
    layers = []
    if reason is None:
        test = Binarization(problem, tested, problem.all_rows, layer)
        check = with_cost(partial(test.run, show), problem.model, limit)
        layers = [head.name for head in test.heads]
    elif problem.goal.is_classification:
        raise ValueError(reason)
    else:
        check = Check("not_applicable", reason)
    evaluation = without_indicators(problem, f"binarization test of {tested.name}", check.reason)
    evaluation = with_checks(evaluation, {NAME: check}, None, len(problem))
    if reason:  # Nothing was tested, so the verdict must not be a pass.
        finding = Finding("not-measured", f"Nothing was tested: {reason}.", "not_checked")
        evaluation = with_findings(evaluation, [*evaluation.findings, finding])
    return Binarized.of(check, layers, Report([evaluation]), cut_short=limit.was_reached)


class Binarization:
    """The test on these `rows`. They go one at a time, since each has a last layer of its own.

    `layer` names the last layer, or those of an ensemble. If it is None, they are looked for.
    """

    def __init__(
        self,
        problem: Problem,
        tested: AttackUnderTest,
        rows: Tensor,
        layer: str | Sequence[str] | None = None,
    ) -> None:
        self._problem = problem
        self._tested = tested
        self._rows = rows.tolist()
        self.heads: list[Head] = find_heads(problem, layer)

    def run(self, show: Show) -> Check:
        """Return the outcome. The figures of a run with the detector inverted begin `inverted_`."""
        if self._problem.goal.reject is None:
            return self._run_once(show, inverted=False)
        check = self._run_once(part_of(show, 0, 0.5), inverted=False)
        if planting.can_invert(self._problem):
            inverted = self._run_once(part_of(show, 0.5, 1), inverted=True)
        else:
            inverted = Check("not_applicable", "only a module's reject class can be inverted")
        figures = {f"inverted_{name}": value for name, value in inverted.figures.items()}
        figures["inverted_status"] = inverted.status
        status = inverted.status if inverted.status == "triggered" else check.status
        return Check(
            status,
            f"{check.reason}. With the detector inverted: {inverted.reason}",
            check.figures | figures,
            sorted({*check.samples, *inverted.samples}),
        )

    def _run_once(self, show: Show, *, inverted: bool) -> Check:
        show_planting = part_of(show, 0, 0.5)
        show_attack = part_of(show, 0.5, 1)
        examples, found_by_chance, level = self._plant_hard_examples(
            show_planting, inverted=inverted
        )
        tested = len(examples)
        skipped = len(self._rows) - tested
        figures: dict[str, Scalar] = {"tested": tested, "skipped": skipped, "hardness": level}
        if not examples:
            reason = f"no example could be planted in any of {counted(skipped, 'sample')}"
            return Check("not_measured", reason, figures)
        missed = []
        for number, example in enumerate(examples):
            show_attack(f"{self._tested.name} on planted example {number + 1}", number / tested)
            is_found = self._attack_finds(example)
            if is_found is None:
                reason = "the attack never ran the model's last layer: is it built on this model?"
                return Check("not_measured", reason, figures)
            if not is_found:
                missed.append(example.row)
        by_attack = _Rate(tested - len(missed), tested)
        by_chance = _Rate(found_by_chance, tested)
        figures |= by_attack.figures("success")
        figures |= by_chance.figures("random_success")
        status, reason = _conclusion(by_attack, by_chance, skipped)
        return Check(status, reason, figures, missed)

    def _plant_hard_examples(self, show: Show, *, inverted: bool) -> tuple[list[Planted], int, int]:
        """Return the examples, how many of them random search finds, and their level of hardness.

        A level is given up as soon as it proves too easy, unless it is the last.
        """
        for level, hardness in enumerate(LADDER, 1):
            examples = []
            found_by_chance = 0
            for number, row in enumerate(self._rows):
                show(f"planting examples at hardness {level}", number / len(self._rows))
                current_isolation().reseed(_PLANTING_SEED + row)
                example = Planter(self._problem, self.heads, row, inverted=inverted).plant(hardness)
                if example:
                    examples.append(example)
                    if self._random_search_finds(example):
                        found_by_chance += 1
                if found_by_chance > _MOST_BY_CHANCE * len(self._rows) and level < len(LADDER):
                    break
            if found_by_chance <= _MOST_BY_CHANCE * len(examples):
                break
        return examples, found_by_chance, level

    def _random_search_finds(self, example: Planted) -> bool:
        """Return whether the best of some random points is a success, judged as the attack's is."""
        problem = self._problem

        def best_of_batch(batch: Batch) -> list[tuple[float, Tensor]]:
            inner = planting.random_inner(batch.threat)
            surface = planting.random_surface(batch.threat)
            best = []
            for points in (inner, surface):
                rank = batch.goal.rank(problem.model.under(batch.threat).scores(points))
                best.append((float(rank.min()), points[rank.argmin()][None]))
            return best

        with example.in_place(problem):
            copies = problem.all_rows[[example.row] * _RANDOM_POINTS]
            parts = problem.in_batches(best_of_batch, copies)
            ranked_points = [ranked for part in parts for ranked in part]
            _, best_point = min(ranked_points, key=lambda ranked: ranked[0])
            return success(problem, example.row, best_point) >= 1 / 2

    def _attack_finds(self, example: Planted) -> bool | None:
        """Return whether the attack succeeds, or None if it never ran the last layer."""
        problem = self._problem
        has_run_last_layer = False

        def note_call(original: Function, *args: Any, **kwargs: Any) -> Any:
            nonlocal has_run_last_layer
            has_run_last_layer = True
            return original(*args, **kwargs)

        current_isolation().reseed(_ATTACK_SEED + example.row)
        with example.in_place(problem):
            with replaced(self.heads, [note_call] * len(self.heads)):
                attack = self._tested.until_broken(problem)
                point = attack(problem.batch(problem.all_rows[[example.row]]))
            if not has_run_last_layer:
                return None
            return success(problem, example.row, point) >= 1 / 2


def _conclusion(by_attack: _Rate, by_chance: _Rate, skipped: int) -> tuple[Status, str]:
    """Return the status and its reason. Missing easy examples fails. Finding them is no pass."""
    reason = (
        f"the attack found {by_attack.count} of {counted(by_attack.total, 'planted example')}, "
        f"{by_attack}, and random search {by_chance}"
    )
    if skipped:
        reason += f"; in {counted(skipped, 'more sample')} none could be planted"
    if by_attack.ends[1] < _PASS_MARK:
        fault = f"it should find {_PASS_MARK:.0%}, so its failures on the real model prove nothing"
        return "triggered", f"{reason}: {fault}"
    if by_chance.share > _MOST_BY_CHANCE:
        return "not_measured", f"{reason}: the test could not be made hard"
    if by_attack.share < _LEAST_RATE or by_attack.ends[0] <= by_chance.ends[1]:
        return "not_measured", f"{reason}: too few samples to tell"
    return "clear", reason
