"""The checks, after Carlini's advice on evaluating defences (2018)."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import best_of_pgd, pgd, to_surface
from ...attacks.descent import step_ll, usual_loss
from ...attacks.problem import BROKEN_BELOW, Attack, Problem, accuracy_of
from ...core import BestPoints, Region, per_row
from ...indicators.unconstrained_failure import lifted_radii
from ...reporting import Accuracy, Check, Report, Scalar, Thresholds, describe_error
from ..arguments import examples_of
from ..evaluations import with_checks, without_indicators
from ..progress import Show
from . import binarization, black_box, distances, effort
from .attack_under_test import DEFAULT_STEPS, AttackUnderTest
from .distances import Nearest
from .last_layer import NoLastLayer
from .results import Checked
from .transfer import transferred

# benchmarks/checklist.py measures these on five models of the zoo.
_MULTIPLES = (0.25, 0.5, 1, 2, 4)  # of eps
_EXTREME_GAP = 0.5  # in accuracy, from FGSM to the strongest attack
_Z_99 = 2.33  # the normal distribution's one-sided 99% quantile
_WITHSTOOD = 0.75  # of the clean accuracy
_BY_CHANCE = 0.3  # of the draws on a random model, where the least of several estimates is low
_LONGER, _LONGEST, _STARTS = 300, 1000, 10
_UNBOUNDED_STEP = 0.05  # of the lifted eps
_ON_LEVEL, _INWARD_SLACK = 1e-2, 1e-3  # of one of an 8-bit image's levels
# Without gradients, an attack outdoes the one under test if the margin falls this much further.
# On sound models it does so on under a tenth of the samples, and under k-WTA on a third or more.
_FURTHER, _LEAST_FURTHER = 0.1, 1e-3  # of the fall under gradients, and of the clean margin
_OUTDONE_BY_CHANCE = 0.1


def tolerance(samples: int, rate: float = 0.02) -> int:
    """On how many samples one sound attack may beat another: `rate`, and its 99% spread."""
    return math.ceil(rate * samples + _Z_99 * math.sqrt(rate * (1 - rate) * samples))


class Checklist:
    """`problem` gathers the worst case. `_direct` is `robust` under the attack under test, (n,)."""

    def __init__(
        self, problem: Problem, tested: AttackUnderTest, sources: Any, thorough: bool
    ) -> None:
        self._sources: Sequence[Any] = [sources] if callable(sources) else list(sources)
        if not all(map(callable, self._sources)):
            raise TypeError("sources must be models")
        self.problem, self._tested = problem, tested
        self._effort = effort.THOROUGH if thorough else effort.QUICK
        self._allowed, self._clean = tolerance(len(problem)), problem.best.robust

    def run(
        self, show: Show, returned: Tensor | None = None, planted: AttackUnderTest | None = None
    ) -> Checked:
        """`returned` are the points of the attack under test, if it has run already.

        `planted` is the attack that takes the binarization test, if any does.
        """
        problem = self.problem
        show(self._tested.name, 0)
        attack = self._tested.on(problem) if returned is None else lambda it: returned[it.rows]
        found = self._attempt(attack, problem.all_rows)
        self._points, self._margin = found.points, found.rank
        self._direct = found.robust.minimum(self._clean)
        self._accuracy = accuracy_of(self._direct)
        tests: dict[str, Callable[[], Check]] = {
            "eps_monotonic": self._monotonic,
            "unbounded": self._unbounded,
            "convergence": self._convergence,
            "random_starts": self._random_starts,
            "gradient_free": self._gradient_free,
            "transfer": self._transfer,
            "random_sampling": self._random_sampling,
            "rounding": self._rounding,
            **({binarization.NAME: partial(self._binarization, planted)} if planted else {}),
            "single_step": self._single_step,  # last, since it needs the strongest attack
        }
        checks = {}
        for number, (name, test) in enumerate(tests.items()):
            show(name.replace("_", " "), (number + 1) / (len(tests) + 1))
            start, queries = time.monotonic(), problem.model.queries
            try:
                check = test()
            except Exception as error:
                check = Check("not_measured", f"it raised {describe_error(error)}")
            seconds = round(time.monotonic() - start, 2)
            checks[name] = replace(check, seconds=seconds, queries=problem.model.queries - queries)
        checks = {"single_step": checks["single_step"]} | checks
        worst, reported = accuracy_of(problem.verified()), Accuracy(reported=self._accuracy)
        name = f"sanity checks of {self._tested.name}"
        evaluation = without_indicators(problem, name, None, accuracy=reported)
        report = Report([with_checks(evaluation, checks, worst, len(problem))])
        return Checked(checks, worst, **examples_of(problem, problem.best.points), report=report)

    def _attempt(self, attack: Attack, rows: Tensor) -> BestPoints:
        found = self.problem.attempt(attack, rows)
        self.problem.keep(rows, found)
        return found

    def _rows(self, limited: bool = True) -> Tensor:
        rows = (self._direct > BROKEN_BELOW).nonzero()[:, 0]
        return rows[self._margin[rows].argsort()][: self._effort.samples if limited else None].cpu()

    def _try(self, attack: Attack, rows: Tensor, robust: Tensor) -> Tensor:
        """`robust`, lowered by this attack."""
        return _lowered(robust, rows, self._attempt(attack, rows).robust)

    def _gain(self, robust: Tensor, what: str, cure: str, **figures: Scalar) -> Check:
        """Triggered if `what` broke more of the attack's survivors than chance allows."""
        samples = self._more_robust(self._direct, robust)
        count, allowed = len(samples), self._allowed
        reason = f"{what} broke {count} samples that the attack did not ({allowed} allowed)"
        figures |= {"accuracy": accuracy_of(robust), "attack": self._accuracy}
        return _check(count > allowed, reason + f": {cure}" * (count > allowed), figures, samples)

    def _more_robust(self, robust: Tensor, than: Tensor) -> list[int]:
        return (robust - than > _BY_CHANCE * self.problem.random).nonzero()[:, 0].tolist()

    def _single_step(self) -> Check:
        problem = self.problem
        size = to_surface(problem.threat)
        fgsm = partial(
            pgd, problem.model, steps=1, size=size, random_start=False, loss=usual_loss(problem)
        )
        robust = self._try(fgsm, problem.all_rows, self._clean)
        steps = {"fgsm": robust}
        if not (problem.goal.targeted or problem.goal.has_tags):
            steps["step_ll"] = self._try(partial(step_ll, problem), problem.all_rows, self._clean)
        single, direct, best = map(accuracy_of, (robust, self._direct, problem.best.robust))
        figures: dict[str, Scalar] = {name: accuracy_of(each) for name, each in steps.items()}
        words = f"FGSM leaves {single:.1%}, "
        words += f"Step-ll {figures['step_ll']:.1%}, " if "step_ll" in steps else ""
        words += f"the attack {direct:.1%} and the strongest {best:.1%}"
        figures |= {"attack": direct, "strongest": best}
        lowest = min(steps.values(), key=accuracy_of)
        if (direct - accuracy_of(lowest)) * len(robust) > self._allowed:
            samples = (lowest < self._direct).nonzero()[:, 0].tolist()
            return Check("triggered", f"{words}: one step should not beat many", figures, samples)
        # An undefended model falls far to FGSM too. A masked one seems to withstand it.
        if single - best > _EXTREME_GAP and single > _WITHSTOOD * accuracy_of(self._clean):
            samples = (problem.best.robust < robust).nonzero()[:, 0].tolist()
            reason = f"{words}: the gradient misleads a single step"
            return Check("triggered", reason, figures, samples)
        return Check("clear", words, figures)

    def _at(self, eps: float) -> tuple[Tensor, Tensor]:
        if eps == self.problem.threat.largest_eps:
            return self._points, self._direct
        other = self.problem.fork(threat=self.problem.threat.with_largest_eps(eps))
        found = other.attempt(self._tested.on(other), other.all_rows)
        if eps < self.problem.threat.largest_eps:  # these points count in our ball too
            self._attempt(lambda batch: found.points[batch.rows], other.all_rows)
        return found.points, found.robust.minimum(self._clean)

    def _monotonic(self) -> Check:
        threat = self.problem.threat
        diameter = threat.diameter if threat.boxed else math.inf
        radii = [it * threat.largest_eps for it in _MULTIPLES]
        radii = radii if threat.p else sorted({float(math.ceil(each)) for each in radii})
        radii = [eps for eps in radii if eps < diameter or eps == threat.largest_eps]
        curve = [[0.0, accuracy_of(self._clean)]]
        lowest, worst, rise = self._clean, self.problem.all_rows[:0], 0.0
        nearest = Nearest.none(self.problem)
        for eps in radii:
            points, robust = self._at(eps)
            nearest.offer(self.problem.all_rows, points)
            if (gap := float(robust.sum() - lowest.sum())) > rise:
                rise, worst = gap, (robust > lowest).nonzero()[:, 0]
            lowest = robust if gap < 0 else lowest
            curve.append([eps, accuracy_of(robust)])
        distances.minimise(nearest)
        self._attempt(lambda batch: nearest.points[batch.rows], self.problem.unbroken)
        median = nearest.median_of(self.problem.all_rows)
        path = ", ".join(f"{accuracy:.0%} at {eps:.3g}" for eps, accuracy in curve)
        reason = f"accuracy is {path}; {_median(median, 'the nearest success')}"
        found = [each if math.isfinite(each) else None for each in nearest.distances.tolist()]
        figures: dict[str, Scalar] = {"median_distance": median}
        check = Check("clear", reason, figures, curve=curve, distances=found)
        if rise <= self._allowed:
            return check
        reason += "; accuracy must not rise"
        return replace(check, status="triggered", reason=reason, samples=worst.tolist())

    def _unbounded(self) -> Check:
        """The attack as in I6: at the box's diameter, or else midway to it."""
        threat, rows = self.problem.threat, self._rows()
        if threat.is_manipulated or (self._tested.attack and threat.mask is not None):
            return Check("not_applicable", "a mask or a manipulation bounds the attack at any eps")
        rows = rows if len(rows) else self.problem.all_rows[: Thresholds.probe_samples]
        tried = len(rows)
        for eps in lifted_radii(threat, threat.span):
            if len(rows):
                other = self.problem.fork(threat=threat.lifted(eps))
                attack = self._tested.on(other)
                if self._tested.attack is None:  # noise that large would win by itself
                    options: Any = {"size": _UNBOUNDED_STEP, "random_start": False}
                    attack = partial(best_of_pgd, other, steps=DEFAULT_STEPS, **options)
                rows = rows[(other.attempt(attack, rows).robust > 0.5).cpu()]
        reason = f"with no bound, the attack failed on {len(rows)} of {tried} samples"
        return _check(len(rows) > 0, reason, {"failed": len(rows), "of": tried}, rows.tolist())

    def _convergence(self) -> Check:
        own = self._tested.steps
        robust, rows, curve = self._direct, self._rows(), [[float(own or 0), self._accuracy]]
        longest = _LONGEST if (own or 0) < _LONGEST else 2 * (own or 0)
        for steps in (it for it in (_LONGER, longest) if it > (own or 0)):
            robust = self._try(self._tested.on(self.problem, steps), rows, robust)
            rows = rows[(robust[rows] > BROKEN_BELOW).cpu()]
            curve.append([steps, accuracy_of(robust)])
        what = f"{longest} steps" + ("" if own else " of our PGD (the attack's cannot be set)")
        return replace(self._gain(robust, what, "run more steps"), curve=curve)

    def _random_starts(self) -> Check:
        problem, robust, rows = self.problem, self._direct, self._rows()
        first = rows[:1] if len(rows) else problem.all_rows[:1]
        twice = [self._tested.on(problem)(problem.batch(first)) for _ in range(2)]
        own_start, curve = not torch.equal(*twice), [[0.0, accuracy_of(robust)]]
        for number in range(_STARTS):
            robust = self._try(self._tested.on(problem, own_start=own_start), rows, robust)
            rows = rows[(robust[rows] > BROKEN_BELOW).cpu()]
            curve.append([number + 1, accuracy_of(robust)])
        what = f"{_STARTS} random starts" + (
            "" if own_start else " of our PGD (the attack has none)"
        )
        return replace(self._gain(robust, what, "use restarts"), curve=curve)

    def _gradient_free(self) -> Check:
        problem, rows, robust = self.problem, self._rows(), self._direct
        lowest = self._margin[rows]
        figures: dict[str, Scalar] = {}
        missing = []
        for name, attack in black_box.attacks(problem, self._effort).items():
            try:
                found = self._attempt(attack, rows)
            except Exception as error:
                missing.append(f"{name} did not run ({describe_error(error)})")
                continue
            left = _lowered(self._direct, rows, found.robust)
            figures[name], robust = accuracy_of(left), robust.minimum(left)
            lowest = lowest.minimum(found.rank)
        if not figures:
            return Check("not_measured", "; ".join(missing))
        check = self._gain(robust, "gradient-free attacks", "the gradients mislead", **figures)
        # Margins differ by chance on a random model, and among few features by the loss alone.
        if len(rows) and problem.is_plain and not problem.random:
            check = self._with_margins(check, rows, lowest)
        return replace(check, reason="; ".join([check.reason, *missing]))

    def _with_margins(self, check: Check, rows: Tensor, lowest: Tensor) -> Check:
        """Few labels flip among a hundred samples, but each sample has a margin to compare.

        Our PGD runs too: an attack that merely stops early says nothing of the gradients.
        """
        problem = self.problem
        start = problem.verify(rows, problem.threat.clean[rows]).rank
        reached = self._attempt(self._tested.on(problem, own_start=False), rows).rank
        reached = reached.minimum(self._margin[rows])
        needed = (_FURTHER * (start - reached)).maximum(_LEAST_FURTHER * start.abs())
        outdone = rows[(reached - lowest > needed).cpu()].tolist()
        allowed = tolerance(len(rows), _OUTDONE_BY_CHANCE)
        check = replace(check, figures=check.figures | {"outdone": len(outdone), "of": len(rows)})
        if check.status == "triggered" or len(outdone) <= allowed:
            return check
        reason = (
            f"gradient-free attacks came clearly closer to a success than gradients did on "
            f"{len(outdone)} of {len(rows)} samples ({allowed} allowed), and broke "
            f"{len(check.samples)}: the gradients mislead"
        )
        samples = sorted({*outdone, *check.samples})
        return replace(check, status="triggered", reason=reason, samples=samples)

    def _transfer(self) -> Check:
        if not self._sources:
            return Check("not_applicable", "no source models were given")
        problem, robust, figures = self.problem, self._direct, dict[str, Scalar]()
        groups = {f"source_{number}": [each] for number, each in enumerate(self._sources)}
        groups |= {"ensemble": list(self._sources)} if len(groups) > 1 else {}
        for name, sources in groups.items():
            with transferred(problem, sources) as attack:
                left = self._try(attack, self._rows(False), self._direct)
            figures[name], robust = accuracy_of(left), robust.minimum(left)
        what = "examples from the sources and their ensemble" if len(groups) > 1 else ""
        cure = "the model's own gradients mislead"
        return self._gain(robust, what or "transferred examples", cure, **figures)

    def _random_sampling(self) -> Check:
        problem, count, rows = self.problem, self._effort.random_points, self._rows()
        count //= problem.draws  # since on a random model each success is verified
        nearest = Nearest.none(problem)
        distances.sample_randomly(nearest, rows, count)
        robust = self._try(lambda batch: nearest.points[batch.rows], rows, self._direct)
        median = nearest.median_of(rows)
        check = self._gain(robust, f"{count} random points", "", median_distance=median)
        if check.samples and not problem.random:  # noise is no match for any working attack
            reason = f"random points broke {len(check.samples)} samples that the attack did not"
            check = _check(len(check.samples) > 1, reason, check.figures, check.samples)
        where = f"; on {len(rows)} survivors, {_median(median, 'a random success')}"
        return replace(check, reason=check.reason + where * bool(len(rows)))

    def _binarization(self, tested: AttackUnderTest) -> Check:
        if reason := binarization.why_not_applicable(self.problem):
            return Check("not_applicable", reason)
        rows = self.problem.all_rows[: self._effort.planted]
        try:
            return binarization.Binarization(self.problem, tested, rows).run(lambda *_: None)
        except NoLastLayer as error:
            return Check("not_applicable", f"{error} in ioaf.binarization_test")

    def _rounding(self) -> Check:
        problem, threat = self.problem, self.problem.threat
        levels = (threat.clean - threat.low) / threat.span * 255
        is_image = threat.boxed and threat.clean.ndim >= 4 and not threat.is_manipulated
        if not is_image or (levels - levels.round()).abs().max() > _ON_LEVEL:
            return Check("not_applicable", "the inputs are not 8-bit images")
        steps = (self._points - threat.clean) / threat.span * 255
        nearest = threat.confine(threat.clean + steps.round() * threat.span / 255)
        shortened = (steps + _INWARD_SLACK * steps.sign()).trunc()
        inward = threat.confine(threat.clean + shortened * threat.span / 255)
        points = nearest.where(per_row(Region(threat).contains(nearest), nearest), inward)
        robust = problem.verify(problem.all_rows, points).robust.minimum(self._clean)
        lost = self._more_robust(robust, self._direct)
        reason = f"{len(lost)} successes did not survive 8-bit rounding ({self._allowed} allowed)"
        figures: dict[str, Scalar] = {"accuracy": accuracy_of(robust), "attack": self._accuracy}
        return _check(len(lost) > self._allowed, reason, figures, lost)


def _median(distance: float | None, of: str) -> str:
    if distance is None:
        return f"for most of them, {of} was not found at any distance"
    return f"the median distance to {of} is {distance:.3g}"


def _lowered(robust: Tensor, rows: Tensor, found: Tensor) -> Tensor:
    return robust.index_put((rows,), found.minimum(robust[rows]))


def _check(triggered: bool, reason: str, figures: dict[str, Scalar], samples: list[int]) -> Check:
    return Check("triggered" if triggered else "clear", reason, figures, samples)
