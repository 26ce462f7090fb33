"""The sanity checks, after Carlini's advice on evaluating defences (2018).

The attack under test runs once on all samples. Each check then tries something that should not do
better than a sound attack, or that a sound attack should manage, and triggers otherwise:

- single_step: one step beats the attack, or the model withstands one step but not many.
- eps_monotonic: the accuracy rises with eps.
- unbounded: the attack fails on a sample although eps is no limit (unbounded.py).
- convergence, random_starts: more steps, or restarts, break more samples.
- gradient_free, transfer, random_sampling: an attack without the model's gradients does.
- rounding: successes are lost when the images are rounded to 8 bits.
- binarization: the attack misses examples that we have planted (binarization.py).

One sound attack beats another on a few samples, so most checks allow `tolerance` of them.
`sanity_checks` and `ioaf run --checks` use this module. benchmarks/checklist.py measures its
constants on five models of the zoo. running.py runs the checks in turn.

A tensor named `robust` has the share of passes that each sample withstands, shape (n,). That is 0
or 1 unless the model is random. A survivor is a sample that the attack under test did not break.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import pgd, to_surface
from ...attacks.descent import step_ll, usual_loss
from ...attacks.minimum_norm import BRIEF, Nearest, minimise, with_radii
from ...attacks.problem import Attack, Problem, accuracy_of
from ...core import BestPoints, Region, Threat, is_gain_beyond_chance, is_worth_attacking, per_row
from ...core.progress import Show
from ...core.time_limit import TimeLimit
from ...indicators import stated_margin
from ...reporting import Check, Scalar, Thresholds, describe_error
from ...reporting.answer import counted
from . import binarization, black_box, effort, random_sampling, unbounded
from .attack_under_test import AttackUnderTest, our_pgd
from .coverage import refuse_segmentation
from .last_layer import NoLastLayer
from .results import Checked, finite_or_none
from .running import run_in_turn
from .side_by_side import runs_per_batch
from .transfer import transferred

_Z_99 = 2.33  # This is the normal distribution's one-sided 99% quantile.
_MULTIPLES_OF_EPS = (0.25, 0.5, 1, 2, 4)

# FGSM is misled if the accuracy under it is this far above that under the strongest attack,
_EXTREME_GAP = 0.5
_WITHSTOOD = 0.75  # and is also above this share of the clean accuracy.

_LONGER_STEPS = 300
_LONGEST_STEPS = 1000
_RESTARTS = 10

# A survivor is plainly far from breaking, and gets no longest run, if the longer run has left it a
# share of its clean margin in this range. A margin that hardly moves at all may be saturated.
_FAR_SHARES = (0.5, 0.95)
_FAR_SAFETY = 4  # Its margin must also last if it went on falling so many times as fast as so far.

_LEVELS = 255  # An 8-bit image has so many steps from black to white.
_ON_LEVEL = 1e-2  # A value within this share of a step from a level is on that level.
_INWARD_SLACK = 1e-3  # A move that falls short of a whole step by this share counts as one.

# A gradient-free attack outdoes the gradients on a sample if it lowers the margin further, both by
# `_FURTHER` of the fall under gradients and by `_LEAST_FURTHER` of the clean margin. On sound
# models it does so on under a tenth of the samples, and under k-WTA on a third or more.
_FURTHER = 0.1
_LEAST_FURTHER = 1e-3
_OUTDONE_BY_CHANCE = 0.1


def tolerance(samples: int, rate: float = 0.02) -> int:
    """Return on how many samples one sound attack may beat another: `rate`, and its 99% spread."""
    return math.ceil(rate * samples + _Z_99 * math.sqrt(rate * (1 - rate) * samples))


class Checklist:
    """One run of the checks on a problem that has been entered, and not yet attacked.

    The problem keeps the best point of every attack that is tried, and so ends with the worst case.
    `sources` is a model to transfer examples from, or several. A check that has not finished when
    the `limit` runs out is not measured.
    """

    def __init__(
        self,
        problem: Problem,
        tested: AttackUnderTest,
        sources: Any,
        limit: TimeLimit,
        *,
        thorough: bool,
    ) -> None:
        refuse_segmentation(problem, "sanity_checks")
        self._sources: Sequence[Any] = [sources] if callable(sources) else list(sources)
        if not all(map(callable, self._sources)):
            raise TypeError("sources must be models")
        self.problem = problem
        self._tested = tested
        self._limit = limit
        self._effort = effort.THOROUGH if thorough else effort.QUICK
        self._allowed = tolerance(len(problem))
        self._robust_clean = problem.best.robust
        self._clean_margins = problem.best.rank.clone()
        self._nearest = Nearest(problem)

    def run(
        self, show: Show, returned: Tensor | None = None, planted: AttackUnderTest | None = None
    ) -> Checked:
        """Run the attack under test, and then each check.

        `returned` are the points of the attack under test, if it has run already. `planted` is
        the attack that takes the binarization test, if any does.
        """
        attack = self._tested.on(self.problem) if returned is None else _replay(returned)
        run_attack = partial(self._attack, attack)
        tests = self._tests(planted)
        return run_in_turn(self.problem, self._tested.name, run_attack, tests, self._limit, show)

    def _attack(self, attack: Attack) -> float:
        """Run the attack under test on all samples, and return the accuracy that it leaves."""
        self._attacked = self._attempt(attack, self.problem.all_rows)
        self._robust_attacked = self._attacked.robust.minimum(self._robust_clean)
        self._attack_accuracy = accuracy_of(self._robust_attacked)
        return self._attack_accuracy

    def _tests(self, planted: AttackUnderTest | None) -> dict[str, Callable[[], Check]]:
        """Return the checks by their names, in the order in which they run."""
        tests: dict[str, Callable[[], Check]] = {
            "eps_monotonic": self._eps_monotonic,
            "unbounded": self._unbounded,
            "convergence": self._convergence,
            "random_starts": self._random_starts,
            "gradient_free": self._gradient_free,
            "transfer": self._transfer,
            "random_sampling": self._random_sampling,
            "rounding": self._rounding,
        }
        if planted:
            tests[binarization.NAME] = partial(self._binarization, planted)
        tests["single_step"] = self._single_step  # It runs last, as it needs the strongest attack.
        return tests

    # These methods serve several checks.

    def _attempt(self, attack: Attack, rows: Tensor) -> BestPoints:
        """Return an attack's verified points on these rows. The problem keeps the better ones."""
        result = self.problem.attempt(attack, rows)
        self.problem.keep(rows, result)
        return result

    def _lowered_by(self, attack: Attack, rows: Tensor, robust: Tensor) -> Tensor:
        """Run an attack on these rows, and return `robust` with what it has broken."""
        return _lowered(robust, rows, self._attempt(attack, rows).robust)

    def _survivors(self) -> Tensor:
        """Return the rows of all survivors, the closest misses first."""
        rows = is_worth_attacking(self._robust_attacked).nonzero()[:, 0]
        return rows[self._attacked.rank[rows].argsort()].cpu()

    def _closest_survivors(self) -> Tensor:
        """Return the rows of as many survivors as a costly check may attack."""
        return self._survivors()[: self._effort.samples]

    def _more_robust(self, robust: Tensor, than: Tensor) -> list[int]:
        """Return the samples that withstand more passes in `robust`, beyond chance."""
        is_higher = is_gain_beyond_chance(robust - than, is_random=self.problem.random)
        return is_higher.nonzero()[:, 0].tolist()

    def _compared(self, robust: Tensor, attacker: str, advice: str, **figures: Scalar) -> Check:
        """Return a check that triggers if the `attacker`, which left `robust`, broke too many."""
        samples = self._more_robust(self._robust_attacked, robust)
        triggered = len(samples) > self._allowed
        reason = (
            f"{attacker} broke {counted(len(samples), 'sample')} that the attack did not "
            f"({self._allowed} allowed)"
        )
        if triggered:
            reason += f": {advice}"
        figures["accuracy"] = accuracy_of(robust)
        figures["attack"] = self._attack_accuracy
        return _check(reason, figures, samples, triggered=triggered)

    # These methods are the checks.

    def _single_step(self) -> Check:
        problem = self.problem
        robust_by_step = self._single_steps()
        figures: dict[str, Scalar] = {
            name: accuracy_of(robust) for name, robust in robust_by_step.items()
        }
        fgsm = accuracy_of(robust_by_step["fgsm"])
        strongest = accuracy_of(problem.best.robust)
        figures["attack"] = self._attack_accuracy
        figures["strongest"] = strongest
        reason = f"FGSM leaves {fgsm:.1%}, "
        if "step_ll" in figures:
            reason += f"Step-ll {figures['step_ll']:.1%}, "
        reason += f"the attack {self._attack_accuracy:.1%} and the strongest {strongest:.1%}"

        lowest = min(robust_by_step.values(), key=accuracy_of)
        if (self._attack_accuracy - accuracy_of(lowest)) * len(problem) > self._allowed:
            samples = (lowest < self._robust_attacked).nonzero()[:, 0].tolist()
            return Check("triggered", f"{reason}: one step should not beat many", figures, samples)
        if not problem.goal.is_classification:  # A margin may be curved on the soundest model.
            return Check("clear", reason, figures)
        # An undefended model falls far to FGSM too. A masked one seems to withstand it.
        if fgsm - strongest > _EXTREME_GAP and fgsm > _WITHSTOOD * accuracy_of(self._robust_clean):
            samples = (problem.best.robust < robust_by_step["fgsm"]).nonzero()[:, 0].tolist()
            reason += ": the gradient misleads a single step"
            return Check("triggered", reason, figures, samples)
        return Check("clear", reason, figures)

    def _single_steps(self) -> dict[str, Tensor]:
        """Return `robust` under FGSM and, where there is a least likely class, under Step-ll."""
        problem = self.problem
        size = to_surface(problem.threat)
        loss = usual_loss(problem)
        attacks: dict[str, Attack] = {
            "fgsm": partial(pgd, problem.model, steps=1, size=size, random_start=False, loss=loss)
        }
        if problem.goal.has_one_label and not problem.goal.targeted:
            attacks["step_ll"] = partial(step_ll, problem)
        return {
            name: self._lowered_by(attack, problem.all_rows, self._robust_clean)
            for name, attack in attacks.items()
        }

    def _eps_monotonic(self) -> Check:
        """Run the attack at several radii. This check also measures the minimum distances."""
        problem = self.problem
        curve = [[0.0, accuracy_of(self._robust_clean)]]
        lowest = self._robust_clean
        largest_rise = 0.0
        risen_samples: list[int] = []
        nearest = self._nearest
        radii = _radii_around_eps(problem.threat)
        other_radii = [eps for eps in radii if eps != problem.threat.largest_eps]
        results = self._attack_at_each(other_radii)
        for eps in radii:
            points = self._attacked.points
            robust = self._robust_attacked
            if eps in other_radii:
                points, robust = next(results)
            nearest.offer(problem.all_rows, points)
            rise = float(robust.sum() - lowest.sum())
            if rise > largest_rise:
                largest_rise = rise
                risen_samples = (robust > lowest).nonzero()[:, 0].tolist()
            if rise < 0:
                lowest = robust
            curve.append([eps, accuracy_of(robust)])
        minimise(nearest, BRIEF)
        self._attempt(_replay(nearest.points), problem.unbroken)

        median = nearest.median_of(problem.all_rows)
        accuracies = ", ".join(f"{accuracy:.0%} at {eps:.3g}" for eps, accuracy in curve)
        reason = f"accuracy is {accuracies}; {_describe_median(median, 'the nearest success')}"
        known_distances = finite_or_none(nearest.distances)
        figures: dict[str, Scalar] = {"median_distance": median}
        check = Check("clear", reason, figures, curve=curve, distances=known_distances)
        if largest_rise <= self._allowed:
            return check
        reason += "; accuracy must not rise"
        return replace(check, status="triggered", reason=reason, samples=risen_samples)

    def _attack_at_each(self, radii: list[float]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the points of the attack under test at each radius, and their `robust`."""
        problem = self.problem
        threat = problem.threat
        shared_points = self._pgd_at_all(radii)
        for number, eps in enumerate(radii):
            resized = problem.fork(threat=threat.with_largest_eps(eps))
            attack = _replay(shared_points[number]) if shared_points else self._tested.on(resized)
            result = resized.attempt(attack, resized.all_rows)
            if eps < threat.largest_eps:  # These points count in the real ball too.
                self._attempt(_replay(result.points), resized.all_rows)
            yield result.points, result.robust.minimum(self._robust_clean)

    def _pgd_at_all(self, radii: list[float]) -> Sequence[Tensor]:
        """Return our PGD's points at each radius, if it is under test and they fit into a batch.

        Otherwise return none. Any other attack takes only one radius at a time.
        """
        problem = self.problem
        samples = len(problem)
        fits = runs_per_batch(problem, samples, len(radii)) == len(radii)
        if not fits or self._tested.attack is not None or isinstance(problem.threat.eps, Tensor):
            return ()
        rows = problem.all_rows.repeat(len(radii))
        radius_of_row = problem.correct.new_tensor(radii).repeat_interleave(samples)

        def attack(part: slice) -> Tensor:
            batch = problem.batch(rows[part])
            batch = replace(batch, threat=with_radii(batch.threat, radius_of_row[part]))
            return self._tested.on(problem)(batch).to(problem.threat.clean)

        return torch.cat(problem.model.in_batches(attack, len(rows))).split(samples)

    def _unbounded(self) -> Check:
        rows = self._closest_survivors()
        if not len(rows):
            rows = self.problem.all_rows[: Thresholds.probe_samples]
        return unbounded.check(self.problem, self._tested, rows, self._nearest.points)

    def _convergence(self) -> Check:
        given_steps = self._tested.steps or 0
        longest = _LONGEST_STEPS if given_steps < _LONGEST_STEPS else 2 * given_steps
        robust = self._robust_attacked
        rows = self._closest_survivors()
        curve = [[float(given_steps), self._attack_accuracy]]
        far_samples = 0
        for steps in (_LONGER_STEPS, longest):
            if steps <= given_steps:
                continue
            result = self._attempt(self._tested.on(self.problem, steps), rows)
            robust = _lowered(robust, rows, result.robust)
            curve.append([steps, accuracy_of(robust)])
            if steps < longest:
                is_far = self._is_plainly_far(rows, result.rank, steps, longest)
                far_samples = int(is_far.sum())
                rows = _unbroken_among(rows[~is_far], robust)
        attacker = f"{longest} steps"
        if not given_steps:
            attacker += " of our PGD (the attack's cannot be set)"
        check = replace(self._compared(robust, attacker, "run more steps"), curve=curve)
        if not far_samples:
            return check
        stopped = f"{counted(far_samples, 'sample')} far from breaking got only {_LONGER_STEPS}"
        figures = check.figures | {"stopped_early": far_samples}
        return replace(check, reason=f"{check.reason}; {stopped}", figures=figures)

    def _is_plainly_far(self, rows: Tensor, margins: Tensor, steps: int, longest: int) -> Tensor:
        """Flag the rows, with these margins after `steps`, that the `longest` run cannot break."""
        problem = self.problem
        if not self._effort.stops_early or problem.random or problem.mixes_rows:
            return torch.zeros_like(rows, dtype=torch.bool)
        least_share, most_share = _FAR_SHARES
        share_left = margins / self._clean_margins[rows]
        change = (self._attacked.rank[rows] - margins).abs()
        change_per_step = change / (steps - (self._tested.steps or 0))
        would_last = margins > _FAR_SAFETY * change_per_step * (longest - steps)
        return ((least_share < share_left) & (share_left < most_share) & would_last).cpu()

    def _random_starts(self) -> Check:
        problem = self.problem
        rows = self._closest_survivors()
        attack = self._tested.on(problem)
        attacker = f"{_RESTARTS} random starts"
        if self._tested.attack is None:
            attack = our_pgd(problem)
        elif not self._is_random(attack, rows):
            attack = our_pgd(problem)
            attacker += " of our PGD (the attack has none)"
        robust = self._robust_attacked
        accuracies = [accuracy_of(robust)]
        while len(accuracies) <= _RESTARTS:
            runs = runs_per_batch(problem, len(rows), _RESTARTS + 1 - len(accuracies))
            results = self._attempt(attack, rows.repeat(runs))
            for robust_of_run in results.robust.view(runs, len(rows)):
                robust = _lowered(robust, rows, robust_of_run)
                accuracies.append(accuracy_of(robust))
            rows = _unbroken_among(rows, robust)
        curve = [[float(restarts), accuracy] for restarts, accuracy in enumerate(accuracies)]
        return replace(self._compared(robust, attacker, "use restarts"), curve=curve)

    def _is_random(self, attack: Attack, rows: Tensor) -> bool:
        """Return whether two runs of the attack differ on one sample, the first of these rows."""
        problem = self.problem
        one_row = rows[:1] if len(rows) else problem.all_rows[:1]
        return not torch.equal(attack(problem.batch(one_row)), attack(problem.batch(one_row)))

    def _gradient_free(self) -> Check:
        problem = self.problem
        rows = self._closest_survivors()
        robust = self._robust_attacked
        lowest_margin = self._attacked.rank[rows]
        figures: dict[str, Scalar] = {}
        failures = []
        for name, attack in black_box.attacks(problem, self._effort).items():
            try:
                result = self._attempt(attack, rows)
            except Exception as error:
                failures.append(f"{name} did not run ({describe_error(error)})")
                continue
            robust_under_attack = _lowered(self._robust_attacked, rows, result.robust)
            figures[name] = accuracy_of(robust_under_attack)
            robust = robust.minimum(robust_under_attack)
            lowest_margin = lowest_margin.minimum(result.rank)
        if not figures:
            return Check("not_measured", "; ".join(failures))
        cause = "the gradients mislead"
        if stated_margin.lacks_gradient(problem.model):
            cause = stated_margin.GAP
        check = self._compared(robust, "gradient-free attacks", cause, **figures)
        # Margins differ by chance on a random model, and among few features by the loss alone.
        if len(rows) and problem.is_plain and not problem.random:
            check = self._with_margins_compared(check, rows, lowest_margin)
        return replace(check, reason="; ".join([check.reason, *failures]))

    def _with_margins_compared(self, check: Check, rows: Tensor, lowest_margin: Tensor) -> Check:
        """Trigger the check also if gradient-free attacks reached lower margins on many rows.

        Few labels flip among a hundred samples, but each sample has a margin to compare. Our PGD
        runs too, since an attack that merely stops early says nothing of the gradients.
        """
        problem = self.problem
        clean_margin = self._clean_margins[rows]
        pgd_margin = self._attempt(our_pgd(problem), rows).rank
        by_gradients = pgd_margin.minimum(self._attacked.rank[rows])
        fall = clean_margin - by_gradients
        needed = (_FURTHER * fall).maximum(_LEAST_FURTHER * clean_margin.abs())
        outdone = rows[(by_gradients - lowest_margin > needed).cpu()].tolist()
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
        groups = {f"source_{number}": [source] for number, source in enumerate(self._sources)}
        attacker = "transferred examples"
        if len(self._sources) > 1:
            groups["ensemble"] = list(self._sources)
            attacker = "examples from the sources and their ensemble"
        robust = self._robust_attacked
        rows = self._survivors()
        figures: dict[str, Scalar] = {}
        for name, sources in groups.items():
            with transferred(self.problem, sources) as attack:
                robust_under_attack = self._lowered_by(attack, rows, self._robust_attacked)
            figures[name] = accuracy_of(robust_under_attack)
            robust = robust.minimum(robust_under_attack)
        return self._compared(robust, attacker, "the model's own gradients mislead", **figures)

    def _random_sampling(self) -> Check:
        problem = self.problem
        rows = self._closest_survivors()
        # On a random model, each success is verified on so many passes.
        count = self._effort.random_points // problem.draws
        nearest = Nearest(problem)
        random_sampling.sample_randomly(nearest, rows, count)
        robust = self._lowered_by(_replay(nearest.points), rows, self._robust_attacked)
        median = nearest.median_of(rows)
        check = self._compared(robust, f"{count} random points", "", median_distance=median)
        broken = check.samples
        if broken and not problem.random:  # Noise is no match for any working attack.
            reason = f"random points broke {counted(len(broken), 'sample')} that the attack did not"
            check = _check(reason, check.figures, broken, triggered=len(broken) > 1)
        if not len(rows):
            return check
        distance = _describe_median(median, "a random success")
        return replace(check, reason=f"{check.reason}; on {len(rows)} survivors, {distance}")

    def _binarization(self, tested: AttackUnderTest) -> Check:
        reason = binarization.why_not_applicable(self.problem)
        if reason:
            return Check("not_applicable", reason)
        rows = self.problem.all_rows[: self._effort.planted]
        try:
            return binarization.Binarization(self.problem, tested, rows).run(lambda *_: None)
        except NoLastLayer as error:
            return Check("not_applicable", f"{error} in ioaf.binarization_test")

    def _rounding(self) -> Check:
        problem = self.problem
        if not _are_8_bit_images(problem.threat):
            return Check("not_applicable", "the inputs are not 8-bit images")
        points = _rounded_to_8_bits(self._attacked.points, problem.threat)
        robust = problem.verify(problem.all_rows, points).robust.minimum(self._robust_clean)
        lost = self._more_robust(robust, self._robust_attacked)
        reason = f"{len(lost)} successes did not survive 8-bit rounding ({self._allowed} allowed)"
        figures: dict[str, Scalar] = {
            "accuracy": accuracy_of(robust),
            "attack": self._attack_accuracy,
        }
        return _check(reason, figures, lost, triggered=len(lost) > self._allowed)


def _replay(points: Tensor) -> Attack:
    """Return an attack that hands in these points, of which there is one for each sample."""
    return lambda batch: points[batch.rows]


def _lowered(robust: Tensor, rows: Tensor, robust_of_rows: Tensor) -> Tensor:
    """Return a copy of `robust` that has the lower of the two shares in these rows."""
    return robust.index_put((rows,), robust_of_rows.minimum(robust[rows]))


def _unbroken_among(rows: Tensor, robust: Tensor) -> Tensor:
    return rows[is_worth_attacking(robust[rows]).cpu()]


def _radii_around_eps(threat: Threat) -> list[float]:
    """Return eps and some multiples of it, in order, without those that cover the whole box."""
    radii = [multiple * threat.largest_eps for multiple in _MULTIPLES_OF_EPS]
    if threat.p == 0:
        radii = sorted({float(math.ceil(radius)) for radius in radii})
    diameter = threat.diameter if threat.boxed else math.inf
    return [radius for radius in radii if radius < diameter or radius == threat.largest_eps]


def _are_8_bit_images(threat: Threat) -> bool:
    if not threat.boxed or threat.clean.ndim < 4 or threat.is_manipulated:
        return False
    levels = (threat.clean - threat.low) / threat.span * _LEVELS
    is_off_level = (levels - levels.round()).abs().max() > _ON_LEVEL
    return not is_off_level


def _rounded_to_8_bits(points: Tensor, threat: Threat) -> Tensor:
    """Round each point to the nearest image or, if that leaves the ball, towards its input."""
    steps = (points - threat.clean) / threat.span * _LEVELS
    nearest = threat.confine(threat.clean + steps.round() * threat.span / _LEVELS)
    shortened_steps = (steps + _INWARD_SLACK * steps.sign()).trunc()
    inward = threat.confine(threat.clean + shortened_steps * threat.span / _LEVELS)
    is_feasible = Region(threat).contains(nearest)
    return nearest.where(per_row(is_feasible, nearest), inward)


def _describe_median(distance: float | None, to: str) -> str:
    if distance is None:
        return f"for most of them, {to} was not found at any distance"
    return f"the median distance to {to} is {distance:.3g}"


def _check(
    reason: str, figures: dict[str, Scalar], samples: list[int], *, triggered: bool
) -> Check:
    if triggered:
        return Check("triggered", reason, figures, samples)
    return Check("clear", reason, figures, samples)
