"""Measures one finished call and adds it to its evaluation. Run it in isolation."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..report.data import Finding
from ..tracing.anatomy import Anatomy
from ..tracing.best_point import Choice, Outcome, is_random
from ..tracing.call import Call, Family
from ..tracing.goal import Goal
from ..tracing.isolation import stream_positions
from ..tracing.losses import UNKNOWN
from ..tracing.model import Model, SingleOutput
from ..tracing.recorder import Recorder
from . import path, setup
from .count import Count, describe_error
from .defects import Dossier
from .gradients import unavailable_gradients
from .stability import unstable_predictions
from .tally import Probes, Tally
from .unconstrained import equivalent, unconstrained_failure

_GRADIENT_FAMILIES: set[Family] = {"iterative", "single_step", "minimum_norm"}
_EQUIVALENT_STEPS = 50
_EQUIVALENT = "the attack cannot be rerun, so our own gradient descent on its loss stood in"


def not_applicable(call: Call, has_target: bool) -> dict[str, str]:
    """The indicators that make no sense for this attack, each with the reason."""
    families = {method.family for method in call.methods}
    reasons = {} if has_target else {"I5": "no target was given"}
    if not families & _GRADIENT_FAMILIES:
        reasons |= dict.fromkeys(("I1", "I4", "I6"), "the attack follows no gradient")
    elif "minimum_norm" in families and "iterative" not in families:
        reasons |= dict.fromkeys(("I4", "I6"), "the attack minimises the norm, not a loss")
    elif "iterative" not in families:
        reasons |= dict.fromkeys(("I4", "I6"), "the attack takes a single step")
    elif call.threat.largest_eps == 0:
        reasons |= dict.fromkeys(("I4", "I6"), "eps is 0")
    if _is_unbounded(call):
        reasons.pop("I6", None)
    return reasons


def _is_unbounded(call: Call) -> bool:
    return call.threat.minimal and any(method.unbounded for method in call.methods)


def measure(
    tally: Tally,
    recorder: Recorder,
    returned: Tensor,
    target: Model | None,
    anatomy: Anatomy,
    dossier: Dossier,
    probing: bool = True,
) -> Outcome:
    """Choose the best points, and add the accuracies, I3, I4 and I5 to the tally."""
    call = recorder.call
    if recorder.goal is None:
        raise ValueError("the attack's labels were not seen")
    choice, outcome = Choice(recorder, returned, target, dossier.spurious), None
    if tally.random_model is None and not probing and not anatomy.generators:
        # At no cost in passes: a model that draws from no random stream is not random.
        positions = stream_positions()
        outcome = choice.on_one_pass()
        tally.random_model = False if stream_positions() == positions else None
    if tally.random_model is None:
        models = [call.model] if target is None else [call.model, target]
        tally.random_model = any(is_random(model, call.threat.clean) for model in models)
    if tally.random_model:
        outcome = choice.on_fresh_draws(tally.thresholds.fresh_draws)
    outcome = outcome or choice.on_one_pass()
    counts = {
        "I3": path.silent_success(recorder, outcome),
        "I4": path.incomplete_optimisation(recorder, outcome, tally.thresholds.convergence_limit),
        "I5": path.transfer_failure(outcome),
    }
    if _is_unbounded(call):
        counts["I6"] = path.unbounded_failure(recorder, outcome)
    tally.defects |= dossier.found
    tally.note(setup.before(call) | setup.after(recorder, returned, outcome, anatomy))
    tally.note(setup.in_scores(call, outcome.returned_scores))
    if tally.random_model and "train-mode" not in tally.faults:
        tally.note({"random-model": setup.Fault(len(returned))})
    if call.doubt:
        tally.findings.setdefault("ambiguous", Finding("ambiguous", call.doubt, "not_checked"))
    valid_successes = setup.valid_successes(recorder, outcome, target or call.model)
    silent = torch.zeros(len(returned), dtype=torch.bool)
    silent[counts["I3"].rows] = counts["I3"].flags
    first = len(tally.records)
    tally.records.add(recorder, outcome, silent.to(outcome.correct.device))
    for code, count in counts.items():
        tally.counts[code].add(count)
        tally.records.mark(code, first + count.rows, count.flags)
    tally.valid_successes += valid_successes
    tally.targeted = recorder.goal.targeted
    tally.calls += 1
    tally.samples += len(returned)
    tally.correct += float(outcome.correct.sum())
    tally.broken_as_returned += float(outcome.broken_as_returned.sum())
    tally.broken_at_best += float(outcome.broken_at_best.sum())
    tally.queries += recorder.queries
    tally.unmatched += recorder.unmatched
    return outcome


def probe(
    tally: Tally, recorder: Recorder, outcome: Outcome, target: Model | None
) -> list[Exception]:
    """Run I1, I2 and I6 until the evaluation has had its share of samples. Returns our errors."""
    correct = outcome.correct > 0.5
    pool, probes = correct & outcome.unbroken, tally.on_unbroken
    if not pool.any():
        if probes.samples:
            return []
        pool, probes = correct if correct.any() else ~correct, tally.on_others
    samples = pool.nonzero()[: max(0, tally.thresholds.probe_samples - probes.samples), 0]
    if not len(samples):
        return []
    assert recorder.goal is not None
    call = recorder.call
    threat, goal = call.threat.select(samples), recorder.goal.select(samples)
    tests: dict[str, Callable[[], Count]] = {
        "I1": lambda: _gradients(call, samples, goal, had_gradients=recorder.steps > 0),
        "I2": lambda: unstable_predictions(
            call.model, threat, goal, tally.thresholds, "I1" not in tally.not_applicable
        ),
        "I6": lambda: _unconstrained(recorder, target, samples, outcome.unbroken[samples]),
    }
    probes.samples += len(samples)
    rows = len(tally.records) - len(correct) + samples.cpu()
    errors = (
        _attempt(probes, code, test, rows)
        for code, test in tests.items()
        if code not in tally.not_applicable and code not in tally.counts
    )
    return [error for error in errors if error]


def autopsy(tally: Tally, recorder: Recorder, probing: bool) -> None:
    """After the library raised, or we did: was it the set-up, or for want of a gradient?"""
    call, probes = recorder.call, tally.on_others
    samples = torch.arange(min(len(call.threat.clean), tally.thresholds.probe_samples))
    tally.note(setup.before(call))
    try:
        tally.note(setup.in_scores(call, call.model.scores(call.threat.select(samples).clean)))
    except SingleOutput:
        tally.note({"too-few-classes": setup.Fault(len(samples), 1, 2)})
    except Exception:  # the model itself fails, which the library's exception has told
        return
    if not probing or probes.samples or "I1" in tally.not_applicable:
        return

    def test() -> Count:
        predicted = call.model.scores(call.threat.select(samples).clean).argmax(1)
        goal = recorder.goal.select(samples) if recorder.goal else Goal(predicted)
        return _gradients(call, samples, goal, had_gradients=False)

    probes.samples += len(samples)
    _attempt(probes, "I1", test, None)


def _attempt(
    probes: Probes, code: str, test: Callable[[], Count], rows: Tensor | None
) -> Exception | None:
    try:
        probes.counts[code].add(count := test())
        if rows is not None:
            probes.marks.append((code, rows[count.rows], count.flags))
    except Exception as error:
        probes.counts[code].add(Count(gap=f"the probe raised {describe_error(error)}"))
        return error
    return None


def _gradients(call: Call, samples: Tensor, goal: Goal, had_gradients: bool) -> Count:
    losses = list(dict.fromkeys(method.loss for method in call.methods if method.loss))
    threat = call.threat.select(samples)
    return unavailable_gradients(call.model, threat, goal, losses, had_gradients)


def _unconstrained(
    recorder: Recorder, target: Model | None, samples: Tensor, unbroken: Tensor
) -> Count:
    failed, standing = torch.zeros_like(unbroken), samples[unbroken]
    if not len(standing):
        note = "the attack broke these samples even within its bound"
        return replace(Count.among(failed), note=note)
    call = recorder.call
    methods = [method for method in call.methods if method.family == "iterative"]
    reruns = [
        method.rerun or equivalent(call.model, method.loss or UNKNOWN, _EQUIVALENT_STEPS)
        for method in methods
    ]
    assert recorder.goal is not None
    threat, goal = call.threat.select(standing), recorder.goal.select(standing)
    failures = unconstrained_failure(target or call.model, threat, goal, reruns, call.threat.span)
    borrowed = any(method.rerun is None for method in methods)
    failed[unbroken.nonzero()[failures, 0]] = True
    return replace(Count.among(failed), note=_EQUIVALENT if borrowed else None)
