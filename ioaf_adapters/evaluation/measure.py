"""Measures one recorded call of an attack, and adds it to the totals of its evaluation.

A library's attack, a hand-written loop and our own baseline all end here. `measure` chooses each
sample's best point, looks for mistakes in the set-up, and runs the indicators and our
counter-attack. `diagnose` does what can still be done for a call that raised an exception. Both
query the user's model, so they must run inside `isolated()`.

Each row that we send to a model is charged to the evaluation's budget: as `scoring` if the
accuracies need it, and as `spent` if it is for a check. Ctrl-C may skip the checks, as
`interrupted.py` explains.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ..core import (
    Cost,
    Model,
    ModelState,
    current_isolation,
    progress,
    row_numbers,
    skipping,
    stream_positions,
    unwatched,
)
from ..core.draws import DrawPlan, is_ever_random
from ..core.mixed_rows import mixes_rows
from ..indicators import batch_dependence, setup, stated_margin, stateful, units
from ..indicators.defects import DefectLog
from ..indicators.rule import Count, Evidence, rule_of
from ..recording import Call, Choice, Outcome, Recording
from ..reporting import Indicator
from .countering import counter
from .interrupted import note_skipped_checks
from .options import Options
from .totals import Totals

Context = Callable[[], AbstractContextManager[None]]

_SCORING_PASSES = 2  # The accuracies take one pass on a call's inputs, and one on its result.


@dataclass(frozen=True)
class Measurement:
    """Holds a measured call, for code that goes on from it, as the follow-ups of `ioaf run` do."""

    totals: Totals
    recording: Recording
    outcome: Outcome
    state: ModelState
    target: Model | None
    defects: DefectLog
    options: Options
    errors: list[Exception]  # Our probes raised these.
    counter_errors: list[Exception]  # Our counter-attack raised these.
    fixed: bool = False  # The program gets the best points.
    context: Context = unwatched  # The attack can be run again in this context.
    attack: Callable[[], Any] | None = None  # This copies the attack, as `sanity_checks` takes it.

    @property
    def points(self) -> Tensor:
        """These are the points that the program gets, in the shape of the clean inputs."""
        if self.fixed:
            return self.outcome.fix.points
        return self.recording.returned


def measure(
    recording: Recording,
    totals: Totals,
    state: ModelState,
    options: Options,
    target: Model | None = None,
    defects: DefectLog | None = None,
) -> Measurement:
    """Choose the best points, run the indicators, and add the call to its evaluation's totals.

    `state` is that of the attacked model. `target` decides success instead of that model, if it is
    given. `defects` are those of the library that this call has met.
    """
    call = recording.call
    budget = totals.budget
    models = _models(call, target)
    if defects is None:
        defects = DefectLog()
    if totals.skips_checks and options.probes:
        note_skipped_checks(totals)
        options = replace(options, probes=False)
    progress.name_activity("scoring")
    totals.expect(call, target is not None)
    budget.attack += recording.cost
    budget.scoring += _take_cost(models)  # We scored the iterates that the attack did not.

    outcome, is_random = _choose_best_points(recording, totals, options, target, defects)
    is_stateful = _turns_out_stateful(call, models, totals)
    may_test_batch = options.probes and not state.mixes_rows()  # Training mode has its own finding.
    is_mixing = may_test_batch and _turns_out_to_mix_rows(call, target or call.model, totals)
    if is_stateful or is_mixing:  # Then the scores on the path do not hold.
        outcome, is_random = _choose_best_points(recording, totals, options, target, defects)
    evidence = Evidence(recording, outcome, target, is_random, budget)
    with skipping.must_finish():
        counts = _counts_from_path(evidence)
        _note_setup(evidence, totals, state, options, defects)
        valid_successes = setup.valid_successes(recording, outcome, target or call.model)
        totals.illustrations.keeps_pictures = options.pictures
        totals.samples.examples.keeps_all = options.proof
        rows = totals.add(evidence, counts, valid_successes)
    budget.spent += _take_cost(models)

    measured = Measurement(totals, recording, outcome, state, target, defects, options, [], [])
    try:
        with skipping.may_stop():
            _check(measured, evidence, rows)
    except skipping.Skipped:
        note_skipped_checks(totals)
    except KeyboardInterrupt:
        note_skipped_checks(totals)
        raise
    budget.spent += _take_cost(models)
    totals.illustrate(evidence, rows)
    if skipping.is_requested():  # It may have come after the last pass.
        totals.skips_checks = True
    return measured


def _check(measured: Measurement, evidence: Evidence, rows: range) -> None:
    """Run the probes and the counter-attack on a call that has been added as these rows."""
    totals = measured.totals
    options = measured.options
    if options.probes:
        progress.name_activity("probes", passes_left=totals.budget.left.passes)
        measured.errors.extend(totals.indicators.probe(evidence, rows))
    may_search = options.probes and totals.has_telling_margins
    totals.distances.add(evidence, may_search=may_search)
    totals.budget.spent += _take_cost(_models(measured.recording.call, measured.target))
    if options.counters:
        progress.name_activity("counter-attack", passes_left=totals.budget.left.passes)
        measured.counter_errors.extend(counter(evidence, totals, rows))


def charge_unfinished(call: Call, totals: Totals, target: Model | None) -> None:
    """Charge the queries that `measure` had made for this call's scoring when it was skipped."""
    totals.budget.scoring += _take_cost(_models(call, target))


def diagnose(call: Call, totals: Totals, probes: bool) -> None:
    """Look for the cause of an exception in the library's code, or in ours.

    It may be a mistake in the set-up or, if we may run `probes`, a model that has no gradient.
    """
    totals.expect(call, totals.heading.on_target)
    samples = row_numbers(min(len(call.threat.clean), totals.thresholds.probe_samples))
    threat = call.threat.select(samples)
    faults = setup.before(call)
    try:
        faults |= setup.in_scores(call, call.model.under(threat).scores(threat.clean))
    except Exception:  # The model itself fails, as the library's exception has told the user.
        probes = False
    totals.note_setup(faults, {})
    if probes:
        totals.indicators.diagnose(call, samples)
    totals.budget.spent += call.model.take_cost()


def _models(call: Call, target: Model | None) -> list[Model]:
    if target:
        return [call.model, target]
    return [call.model]


def _take_cost(models: list[Model]) -> Cost:
    return sum((model.take_cost() for model in models), Cost())


def _choose_best_points(
    recording: Recording, totals: Totals, options: Options, target: Model | None, defects: DefectLog
) -> tuple[Outcome, bool]:
    """Return the call's outcome, and whether either of its models is random."""
    call = recording.call
    budget = totals.budget
    models = _models(call, target)
    clean = call.threat.clean
    deciding_model = target or call.model
    deciding_model.noise = totals.noise
    choice = Choice(
        recording,
        target,
        defects.spurious,
        probes=options.probes,
        is_stale=totals.is_stateful,
        keeps_result=bool(totals.mixes_rows),
    )

    is_random = totals.heading.random_model  # It is None until one call has been measured.
    outcome = None
    if is_random is None and not options.probes and not current_isolation().has_generators:
        # A model that draws from no random stream is not random, which takes no further pass.
        positions = stream_positions()
        outcome = choice.on_one_pass()
        if stream_positions() == positions:
            is_random = False
    cost = _take_cost(models)
    if is_random is None:
        test = partial(is_ever_random, clean=clean, may_reject=recording.goal.reject is not None)
        is_random = any(test(model.under(call.threat)) for model in models)
        budget.spent += _take_cost(models)
    if is_random:
        earlier = totals.samples.count_others(call.threat)
        outcome = choice.on_fresh_draws(
            DrawPlan.for_samples(len(clean), totals.thresholds, earlier)
        )
    elif outcome is None:
        outcome = choice.on_one_pass()
    cost += _take_cost(models)

    scoring = cost
    if not is_random and not target:
        batches = math.ceil(len(clean) / (call.model.batch_size or len(clean)))
        scoring = cost.at_most(Cost(len(clean), batches) * _SCORING_PASSES)
    budget.scoring += scoring
    budget.spent += cost - scoring
    totals.noise = None if is_random else deciding_model.noise
    return outcome, is_random


def _turns_out_stateful(call: Call, models: list[Model], totals: Totals) -> bool:
    """Return whether this call shows, for the first time, that queries change the model's scores.

    We look in the first calls, and then only when their number is a power of two.
    """
    is_due = (totals.calls & (totals.calls - 1)) == 0
    if totals.has(stateful.CODE) or not is_due:
        return False
    for model in models:
        finding = stateful.finding(model.under(call.threat), call.threat.clean)
        if finding:
            totals.note(finding)
            totals.is_stateful = finding.effect is not None
            break
    totals.budget.spent += _take_cost(models)
    return totals.is_stateful


def _turns_out_to_mix_rows(call: Call, model: Model, totals: Totals) -> bool:
    """Return whether this call shows, for the first time, that a batch's rows affect each other.

    We look in the first call that has several.
    """
    batch_size = len(call.threat.clean)
    if totals.mixes_rows is not None or batch_size < 2:
        return False
    threat = call.threat
    if model is not call.model:
        threat = threat.for_target()
    if totals.calls:  # The noise was measured on single rows, which cannot show this.
        model = model.apart()
        model.noise = None
    totals.mixes_rows = mixes_rows(model, threat)
    totals.budget.spent += model.take_cost()
    if totals.mixes_rows:
        totals.note(batch_dependence.finding(batch_size))
    return totals.mixes_rows


def _counts_from_path(evidence: Evidence) -> dict[Indicator, Count]:
    counts = {}
    for indicator in Indicator:
        count = rule_of(indicator).from_path(evidence)
        if count is not None:
            counts[indicator] = count
    return counts


def _note_setup(
    evidence: Evidence, totals: Totals, state: ModelState, options: Options, defects: DefectLog
) -> None:
    """Add the mistakes in this call's set-up to the evaluation."""
    recording = evidence.recording
    call = recording.call
    faults = setup.before(call, is_feasible=evidence.outcome.is_feasible)
    faults |= setup.after(recording, evidence.outcome, state, is_random=evidence.random)
    totals.note_setup(faults, defects.found)
    if call.stage is not None:
        totals.revise("ambiguous", call.ambiguity, "not_checked")
    is_first_call = not len(totals.samples)
    if is_first_call and "input-out-of-range" not in faults:
        wrong_units = units.finding(call, recording.returned)
        if wrong_units:
            totals.note(wrong_units)
    without_gradient = stated_margin.finding(call.model)
    if without_gradient:
        totals.note(without_gradient)
    if options.reject is None:
        spare_score = setup.spare_score(evidence.target or call.model)
        if spare_score:
            totals.note(spare_score)
