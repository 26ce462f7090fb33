"""The nine checks, after Carlini's advice on evaluating defences (2018)."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine import baseline, geometry
from ..engine.arena import BEATEN, Arena, Task, share
from ..engine.descent import Keeper
from ..engine.progress import Tell
from ..engine.surrogate import Surrogate
from ..indicators.count import describe_error
from ..indicators.unconstrained import lifted_radii
from ..report.data import Check, Scalar
from ..tracing.anatomy import dissect
from ..tracing.isolation import isolated
from ..tracing.model import Model
from ..tracing.threat import Region, per_row
from . import black_box, effort, reporting
from .results import Checked
from .subject import Subject

Attack = Callable[[Task], Tensor]

_MULTIPLES = (0.25, 0.5, 1, 2, 4)  # of eps
_EXTREME_GAP = 0.5  # in accuracy, from FGSM to the strongest attack
# Without gradients, an attack outdoes the one under test if the margin falls this much further.
# On sound models it does so on under a tenth of the samples, and under k-WTA on a third or more.
_FURTHER = 0.1
_OUTDONE_BY_CHANCE = 0.1


def tolerance(samples: int, rate: float = 0.02) -> int:
    """On how many samples one sound attack may beat another: `rate`, and its 99% spread."""
    return math.ceil(rate * samples + 2.33 * math.sqrt(rate * (1 - rate) * samples))


class Checklist:
    """`arena` gathers the worst case. `_direct` is how each sample stood the attack under test."""

    def __init__(self, arena: Arena, subject: Subject, sources: Any, thorough: bool) -> None:
        self._sources: Sequence[Any] = [sources] if callable(sources) else list(sources)
        if not all(map(callable, self._sources)):
            raise TypeError("sources must be models")
        self.arena, self._subject = arena, subject
        self._effort = effort.THOROUGH if thorough else effort.QUICK
        self._allowed = tolerance(len(arena.points))
        self._clean = arena.standing.clone()
        self._direct = self._points = self._margin = torch.empty(0)

    def run(self, tell: Tell, returned: Tensor | None = None) -> Checked:
        """`returned` are the points of the attack under test, if it has run already."""
        arena = self.arena
        tell(self._subject.name, 0)
        attack = self._subject.on(arena) if returned is None else lambda task: returned[task.rows]
        self._points, standing, self._margin = arena.attempt(attack, arena.everyone)
        arena.keep(arena.everyone, self._points, standing, self._margin)
        self._direct = standing.minimum(self._clean)
        tests = {
            "eps_monotonic": self._monotonic,
            "unbounded": self._unbounded,
            "convergence": self._convergence,
            "random_starts": self._random_starts,
            "gradient_free": self._gradient_free,
            "transfer": self._transfer,
            "random_sampling": self._random_sampling,
            "rounding": self._rounding,
            "single_step": self._single_step,  # last, since it needs the strongest attack
        }
        checks = {}
        for number, (name, test) in enumerate(tests.items()):
            tell(name.replace("_", " "), (number + 1) / (len(tests) + 1))
            start, queries = time.monotonic(), arena.queries
            try:
                check = test()
            except Exception as error:
                check = Check("not_measured", f"it raised {describe_error(error)}")
            checks[name] = replace(
                check, seconds=round(time.monotonic() - start, 2), queries=arena.queries - queries
            )
        checks = {"single_step": checks["single_step"]} | checks
        worst = share(arena.verified())
        report = reporting.of_checks(arena, self._subject.name, share(self._direct), checks, worst)
        return Checked(report, checks, worst, arena.points)

    def _rows(self, limited: bool = True) -> Tensor:
        rows = (self._direct > BEATEN).nonzero()[:, 0]
        return rows[self._margin[rows].argsort()][: self._effort.samples if limited else None].cpu()

    def _try(self, attack: Attack, rows: Tensor, standing: Tensor) -> Tensor:
        """`standing`, lowered by this attack."""
        points, found, margin = self.arena.attempt(attack, rows)
        self.arena.keep(rows, points, found, margin)
        return self._lowered(standing, rows, found)

    @staticmethod
    def _lowered(standing: Tensor, rows: Tensor, found: Tensor) -> Tensor:
        lowered = standing.clone()
        lowered[rows] = found.minimum(standing[rows])
        return lowered

    def _gain(self, standing: Tensor, what: str, cure: str, **figures: Scalar) -> Check:
        """Triggered if `what` broke more of the attack's survivors than chance allows."""
        gain = self._direct - standing
        # On a random model the least of several estimates is low by chance alone.
        samples = (gain > (0.3 if self.arena.random else 0)).nonzero()[:, 0].tolist()
        reason = (
            f"{what} broke {len(samples)} samples that the attack did not ({self._allowed} allowed)"
        )
        triggered = len(samples) > self._allowed
        figures |= {"accuracy": share(standing), "attack": share(self._direct)}
        return Check(
            "triggered" if triggered else "clear",
            reason + f": {cure}" * triggered,
            figures,
            samples,
        )

    def _single_step(self) -> Check:
        arena = self.arena
        fgsm = partial(
            baseline.pgd, arena, steps=1, size=2 if arena.threat.p == 1 else 1, random_start=False
        )
        standing = self._try(fgsm, arena.everyone, self._clean)
        single, direct, strongest = share(standing), share(self._direct), share(arena.standing)
        figures: dict[str, Scalar] = {"fgsm": single, "attack": direct, "strongest": strongest}
        words = (
            f"FGSM leaves {single:.1%}, the attack {direct:.1%} and the strongest {strongest:.1%}"
        )
        if (direct - single) * len(standing) > self._allowed:
            samples = (standing < self._direct).nonzero()[:, 0].tolist()
            return Check("triggered", f"{words}: one step should not beat many", figures, samples)
        # An undefended model falls far to FGSM too. A masked one seems to withstand it.
        if single - strongest > _EXTREME_GAP and single > 0.75 * share(self._clean):
            samples = (arena.standing < standing).nonzero()[:, 0].tolist()
            return Check(
                "triggered", f"{words}: the gradient misleads a single step", figures, samples
            )
        return Check("clear", words, figures)

    def _at(self, eps: float, rows: Tensor) -> tuple[Tensor, Tensor]:
        other = self.arena.fork(eps=eps)
        points, standing, _ = other.attempt(self._subject.on(other), rows)
        return points, standing.minimum(self._clean[rows])

    def _monotonic(self) -> Check:
        arena, threat = self.arena, self.arena.threat
        diameter = threat.span * threat.corner if threat.boxed else math.inf
        radii = [it * threat.largest_eps for it in _MULTIPLES]
        radii = [eps for eps in radii if eps < diameter or eps == threat.largest_eps]
        curve, lowest, worst, rise = [[0.0, share(self._clean)]], self._clean, torch.zeros(0), 0.0
        distance = torch.full_like(self._clean, math.inf).where(self._clean > 0.5, 0)
        for eps in radii:
            points, standing = (
                (self._points, self._direct)
                if eps == threat.largest_eps
                else self._at(eps, arena.everyone)
            )
            if eps < threat.largest_eps:
                self._try(lambda task, points=points: points[task.rows], arena.everyone, standing)  # type: ignore[misc]
            reached = Region(threat).distance(points).to(distance)
            distance = distance.minimum(reached.where(standing <= 0.5, math.inf))
            if (gap := float(standing.sum() - lowest.sum())) > rise:
                rise, worst = gap, (standing > lowest).nonzero()[:, 0]
            lowest = standing if gap < 0 else lowest
            curve.append([eps, share(standing)])
        median = float(distance.median())
        figures: dict[str, Scalar] = {"median_distance": median if math.isfinite(median) else None}
        path = ", ".join(f"{accuracy:.0%} at {eps:.3g}" for eps, accuracy in curve)
        where = f"at most {median:.3g}" if math.isfinite(median) else "beyond these"
        reason = f"accuracy is {path}; the median distance to a success is {where}"
        if rise > self._allowed:
            return Check("triggered", f"{reason}; it must not rise", figures, worst.tolist(), curve)
        return Check("clear", reason, figures, curve=curve)

    def _unbounded(self) -> Check:
        """The attack as in I6: at the box's diameter, or else midway to it."""
        threat, rows = self.arena.threat, self._rows()
        rows = rows if len(rows) else self.arena.everyone[:10]
        tried = len(rows)
        for eps in lifted_radii(threat, threat.span):
            if len(rows):
                other = self.arena.fork(eps=eps)
                attack = self._subject.on(other)
                if self._subject.attack is None:  # noise that large would win by itself
                    attack = partial(
                        baseline.best_of_pgd, other, steps=100, size=0.05, random_start=False
                    )
                rows = rows[(other.attempt(attack, rows)[1] > 0.5).cpu()]
        reason = f"with no bound, the attack failed on {len(rows)} of {tried} samples"
        return Check(
            "triggered" if len(rows) else "clear",
            reason,
            {"failed": len(rows), "of": tried},
            rows.tolist(),
        )

    def _convergence(self) -> Check:
        own = self._subject.steps
        standing, rows, curve = self._direct, self._rows(), [[float(own or 0), share(self._direct)]]
        longest = 1000 if (own or 0) < 1000 else 2 * (own or 0)
        for steps in (it for it in (300, longest) if it > (own or 0)):
            standing = self._try(self._subject.on(self.arena, steps), rows, standing)
            rows = rows[(standing[rows] > BEATEN).cpu()]
            curve.append([steps, share(standing)])
        what = f"{longest} steps" + ("" if own else " of our PGD (the attack's cannot be set)")
        return replace(self._gain(standing, what, "run more steps"), curve=curve)

    def _random_starts(self) -> Check:
        arena, standing, rows = self.arena, self._direct, self._rows()
        first = rows[:1] if len(rows) else arena.everyone[:1]
        twice = [self._subject.on(arena)(next(arena.tasks(first))) for _ in range(2)]
        own_start, curve = not torch.equal(*twice), [[0.0, share(standing)]]
        for number in range(10):
            standing = self._try(self._subject.on(arena, own_start=own_start), rows, standing)
            rows = rows[(standing[rows] > BEATEN).cpu()]
            curve.append([number + 1, share(standing)])
        what = "ten random starts" + ("" if own_start else " of our PGD (the attack has none)")
        return replace(self._gain(standing, what, "use restarts"), curve=curve)

    def _gradient_free(self) -> Check:
        arena, rows, standing = self.arena, self._rows(), self._direct
        lowest = self._margin[rows]
        figures: dict[str, Scalar] = {}
        missing = []
        for name, attack in black_box.attacks(arena, self._effort).items():
            try:
                points, found, margin = arena.attempt(attack, rows)
            except Exception as error:
                missing.append(f"{name} did not run ({describe_error(error)})")
                continue
            arena.keep(rows, points, found, margin)
            left = self._lowered(self._direct, rows, found)
            figures[name], standing = share(left), standing.minimum(left)
            lowest = lowest.minimum(margin)
        if not figures:
            return Check("not_measured", "; ".join(missing))
        check = self._gain(standing, "gradient-free attacks", "the gradients mislead", **figures)
        if len(rows) and not arena.random:  # there, margins differ by chance
            check = self._with_margins(check, rows, lowest)
        return replace(check, reason="; ".join([check.reason, *missing]))

    def _with_margins(self, check: Check, rows: Tensor, lowest: Tensor) -> Check:
        """Few labels flip among a hundred samples, but each sample has a margin to compare.

        Our PGD runs too: an attack that merely stops early says nothing of the gradients.
        """
        arena = self.arena
        start = arena.judge(rows, arena.threat.clean[rows])[1]
        points, found, reached = arena.attempt(self._subject.on(arena, own_start=False), rows)
        arena.keep(rows, points, found, reached)
        reached = reached.minimum(self._margin[rows])
        needed = (_FURTHER * (start - reached)).maximum(1e-3 * start.abs())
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
        arena, standing = self.arena, self._direct
        for source in self._sources:
            with isolated(dissect(source), arena.seed):
                model = Model(source, source, arena.model.device, arena.model.batch_size)
                other = Arena(model, arena.threat, replace(arena.goal, reject=None), arena.seed)
                standing = self._try(
                    partial(baseline.pgd, other, steps=50), self._rows(False), standing
                )
        return self._gain(standing, "transferred examples", "the model's own gradients mislead")

    def _random_sampling(self) -> Check:
        arena, count = self.arena, self._effort.random_points

        def sample(task: Task) -> Tensor:
            keeper = Keeper(task, Surrogate(arena))
            for number in range(1 if arena.random else count):
                threat = keeper.task.threat
                points = geometry.random_point(threat, 1 if number % 2 else 1000)  # inside; corners
                kept = keeper.see(points, arena.model.scores(points))
                if kept is not None and not len(kept):
                    break
            return keeper.points

        check = self._gain(
            self._try(sample, self._rows(), self._direct), f"{count} random points", ""
        )
        if check.samples and not arena.random:  # noise is no match for any working attack
            reason = f"random points broke {len(check.samples)} samples that the attack did not"
            return replace(
                check, status="triggered" if len(check.samples) > 1 else "clear", reason=reason
            )
        return check

    def _rounding(self) -> Check:
        arena, threat = self.arena, self.arena.threat
        levels = (threat.clean - threat.low) / threat.span * 255
        if (
            not threat.boxed
            or threat.clean.ndim < 4
            or (levels - levels.round()).abs().max() > 1e-2
        ):
            return Check("not_applicable", "the inputs are not 8-bit images")
        steps = (self._points - threat.clean) / threat.span * 255
        nearest = threat.confine(threat.clean + steps.round() * threat.span / 255)
        inward = threat.confine(
            threat.clean + (steps + 1e-3 * steps.sign()).trunc() * threat.span / 255
        )
        points = nearest.where(per_row(Region(threat).contains(nearest), nearest), inward)
        standing = arena.judge(arena.everyone, points)[0].minimum(self._clean)
        samples = (standing - self._direct > (0.3 if arena.random else 0)).nonzero()[:, 0].tolist()
        reason = (
            f"{len(samples)} successes did not survive 8-bit rounding ({self._allowed} allowed)"
        )
        status: Any = "triggered" if len(samples) > self._allowed else "clear"
        return Check(
            status, reason, {"accuracy": share(standing), "attack": share(self._direct)}, samples
        )
