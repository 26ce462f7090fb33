"""Measures a recorded call, whoever made it. Run these functions inside `isolated()`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..core import (
    Model,
    ModelState,
    current_isolation,
    row_numbers,
    stream_positions,
    unwatched,
)
from ..indicators import setup, stateful, units
from ..indicators.defects import DefectLog
from ..indicators.rule import Evidence, rule_of
from ..recording import Call, Choice, Outcome, Recording
from ..reporting import Indicator
from .countering import counter
from .options import Options
from .totals import Totals

Context = Callable[[], AbstractContextManager[None]]

_PASSES = 2  # per call, that the budget does not count: on the inputs and on the result


@dataclass(frozen=True)
class Measurement:
    """A measured call, for those who go on from it. `errors` are those of our probes."""

    totals: Totals
    recording: Recording
    outcome: Outcome
    state: ModelState
    target: Model | None
    defects: DefectLog
    options: Options
    errors: list[Exception]
    counter_errors: list[Exception]
    fixed: bool = False  # the program gets the best points
    context: Context = unwatched  # to run the attack again in
    attack: Callable[[], Any] | None = None  # makes a copy of it, as `sanity_checks` takes one

    @property
    def points(self) -> Tensor:
        """What the program gets, in the shape of the clean inputs."""
        return self.outcome.fix.points if self.fixed else self.recording.returned


def measure(
    recording: Recording,
    totals: Totals,
    state: ModelState,
    options: Options,
    target: Model | None = None,
    defects: DefectLog | None = None,
) -> Measurement:
    """Choose the best points, run the indicators, and add the call to its evaluation's totals."""
    call, defects, budget = recording.call, defects or DefectLog(), totals.budget
    models = [each for each in (call.model, target) if each]
    totals.expect(call, target is not None)
    budget.attack += recording.queries
    budget.scoring += _sent(models)  # for iterates that the attack did not score itself
    outcome, random = _outcome(recording, totals, options, target, defects)
    if _turns_out_stateful([each.under(call.threat) for each in models], call.threat.clean, totals):
        outcome, random = _outcome(recording, totals, options, target, defects)
    evidence = Evidence(recording, outcome, target, random, budget)
    counts = {each: count for each in Indicator if (count := rule_of(each).from_path(evidence))}
    faults = setup.before(call, outcome.is_feasible)
    faults |= setup.after(recording, outcome, state, random)
    totals.note_setup(faults, defects.found)
    if call.stage is not None:
        totals.revise("ambiguous", call.ambiguity, "not_checked")
    is_first = not len(totals.samples) and "input-out-of-range" not in faults
    if is_first and (mistaken := units.finding(call, recording.returned)):
        totals.note(mistaken)
    if options.reject is None and (spare := setup.spare_score(target or call.model)):
        totals.note(spare)
    valid_successes = setup.valid_successes(recording, outcome, target or call.model)
    totals.samples.keeps_pictures = options.pictures
    rows = totals.add(evidence, counts, valid_successes)
    budget.spent += _sent(models)
    errors = totals.indicators.probe(evidence, rows) if options.probes else []
    budget.spent += _sent(models)
    counter_errors = counter(evidence, totals, rows) if options.counters else []
    totals.distances.add(evidence, options.probes and not totals.is_invalid and totals.has_slope)
    budget.spent += _sent(models)
    found = target, defects, options, errors, counter_errors
    return Measurement(totals, recording, outcome, state, *found)


def _outcome(
    recording: Recording, totals: Totals, options: Options, target: Model | None, defects: DefectLog
) -> tuple[Outcome, bool]:
    """With whether the model is random."""
    call, budget, random = recording.call, totals.budget, totals.heading.random_model
    judge, models = target or call.model, [each for each in (call.model, target) if each]
    judge.noise, outcome = totals.noise, None
    choice = Choice(
        recording, target, defects.spurious, probes=options.probes, is_stale=totals.is_stateful
    )
    if random is None and not options.probes and not current_isolation().has_generators:
        # At no cost in passes: a model that draws from no random stream is not random.
        positions, outcome = stream_positions(), choice.on_one_pass()
        random = False if stream_positions() == positions else None
    scoring = _sent(models)
    if random is None:
        random = any(each.under(call.threat).is_random(call.threat.clean) for each in models)
        budget.spent += _sent(models)
    if random:
        outcome = choice.on_fresh_draws(totals.thresholds.fresh_draws)
    outcome = outcome or choice.on_one_pass()
    scoring += _sent(models)
    free = scoring if random or target else min(scoring, _PASSES * len(call.threat.clean))
    budget.scoring, budget.spent = budget.scoring + free, budget.spent + scoring - free
    totals.noise = None if random else judge.noise
    return outcome, random


def _turns_out_stateful(models: list[Model], clean: Tensor, totals: Totals) -> bool:
    """We look in the first calls, and then ever more seldom."""
    if totals.has(stateful.CODE) or totals.calls & (totals.calls - 1):
        return False
    if found := next(filter(None, (stateful.finding(each, clean) for each in models)), None):
        totals.note(found)
        totals.is_stateful = found.effect is not None
    totals.budget.spent += _sent(models)
    return totals.is_stateful


def _sent(models: list[Model]) -> int:
    return sum(each.take_queries() for each in models)


def diagnose(call: Call, totals: Totals, probes: bool) -> None:
    """After the library raised, or we did: was it the set-up, or for want of a gradient?"""
    totals.expect(call, totals.heading.on_target)
    samples = row_numbers(min(len(call.threat.clean), totals.thresholds.probe_samples))
    faults = setup.before(call)
    try:
        faults |= setup.in_scores(call, call.model.scores(call.threat.select(samples).clean))
    except Exception:  # the model itself fails, which the library's exception has told
        probes = False
    totals.note_setup(faults, {})
    if probes:
        totals.indicators.diagnose(call, samples)
    totals.budget.spent += call.model.take_queries()
