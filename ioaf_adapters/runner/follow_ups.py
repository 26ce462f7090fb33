"""Carries out --repair, --checks and --search, which follow up on each evaluation of `ioaf run`.

These analyses need all of an evaluation's samples at once. So each attacked batch waits on the CPU,
with its best points, until the program ends or until its model's weights are about to change. The
batches are then joined into one `Problem`, and each result is added to the program's evaluation.

A follow-up that fails leaves a finding that says why, and never ends the program. So does one
that the user skips with Ctrl-C.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._interruptions import raise_if_interruption
from ..analyses.best_points import examples_in, pictures_of_gains
from ..analyses.checks import binarization, metrics
from ..analyses.checks.attack_under_test import AttackUnderTest
from ..analyses.checks.sanity import Checklist
from ..analyses.evaluations import with_checks, with_repair
from ..analyses.repair import BUDGET
from ..analyses.repair.protocol import Protocol
from ..analyses.search.algorithm import find
from ..analyses.search.budget import Budget
from ..attacks import Problem
from ..core import CPU, Goal, Model, Threat, in_modes, row_numbers, skipping, state_of
from ..core.progress import Show, bar, part_of
from ..core.references import References
from ..core.time_limit import TimeLimit
from ..evaluation.identity import weights_digest
from ..evaluation.kept_examples import as_given
from ..evaluation.measure import Measurement
from ..evaluation.session import Session
from ..evaluation.totals import Amendment, Totals
from ..handwritten.observing import threads
from ..indicators.counter_attack.threat import attackable, threat_of
from ..recording import Recording
from ..reporting import Check, Evaluation, Finding, describe_error, examples
from ..reporting.verdicts import with_variances
from .plan import Plan

_MOST_CHECKED_SAMPLES = 200
_SEED = 0
_SKIPPED = "Ctrl-C skipped it"
_NOT_RERUN = Check(
    "not_applicable", "the attack cannot be rerun: give it to ioaf.binarization_test"
)


@dataclass
class _WaitingEvaluation:
    """An evaluation's model, and its batches so far. Each list has an item for each batch."""

    totals: Totals
    model: Model
    weights_digest: int
    training_modes: dict[nn.Module, bool]  # Each module was in this mode under attack.
    to_user: Callable[[Tensor], Tensor] | None  # This turns points into the program's own inputs.
    attack: Any = None  # This is a copy of the program's attack, if that can be run again.
    threats: list[Threat] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)
    best_points: list[Tensor] = field(default_factory=list)
    returned_points: list[Tensor] = field(default_factory=list)

    def add_batch(self, call: Measurement) -> None:
        recording = call.recording
        rows = row_numbers(len(recording.returned))
        # A batch as large as the attack's own is known to fit into memory.
        batch_size = min(len(rows), recording.call.model.batch_size or len(rows))
        self.model.batch_size = max(self.model.batch_size or 0, batch_size)
        threat = _in_known_box(recording).select(rows, CPU)
        self.threats.append(threat)
        self.goals.append(recording.goal.select(rows, CPU))
        self.best_points.append(call.outcome.fix.points.to(threat.clean, copy=True))
        self.returned_points.append(recording.returned.to(threat.clean, copy=True))

    def has_any_of(self, weight_ids: set[int]) -> bool:
        for module in self.training_modes:
            if not weight_ids.isdisjoint(map(id, module._parameters.values())):
                return True
        return False


_FollowUp = Callable[[Problem, _WaitingEvaluation, Show], Amendment]


class FollowUps:
    """Keeps the evaluations that wait, and runs on them the follow-ups that the plan asks for."""

    def __init__(self, plan: Plan, session: Session) -> None:
        self._session = session
        self._shows_progress = not plan.no_progress
        self._waiting: dict[Totals, _WaitingEvaluation] = {}
        self._by_option: dict[str, _FollowUp] = {}
        if plan.repair:
            self._by_option["repair"] = _repair
        if plan.checks:
            self._by_option["checks"] = _check
        if plan.search:
            self._by_option["search"] = _search

    def add(self, call: Measurement) -> None:
        """Keep the batch of a call that has just been measured."""
        if not self._by_option:
            return
        if call.totals not in self._waiting:
            self._waiting[call.totals] = self._start_waiting(call)
        self._waiting[call.totals].add_batch(call)

    def clear(self) -> None:
        """Drop all that waits."""
        self._waiting.clear()

    def run_before_change(self, weights: Iterable[object]) -> None:
        """Follow up on the evaluations whose models have any of these weights."""
        weight_ids = set(map(id, weights))
        for waiting in list(self._waiting.values()):
            if waiting.has_any_of(weight_ids):
                self._follow_up(waiting, has_program_ended=False)

    def run_at_end(self) -> None:
        """Follow up on all the evaluations that still wait."""
        for waiting in list(self._waiting.values()):
            self._follow_up(waiting, has_program_ended=True)

    def _start_waiting(self, call: Measurement) -> _WaitingEvaluation:
        attack_call = call.recording.call
        judged = (call.target or attack_call.model).differentiable()
        device = judged.device or call.recording.returned.device
        state = state_of(judged.source)
        model = Model(
            judged.forward, judged.source, device, readout=judged.readout, backend=judged.backend
        )
        waiting = _WaitingEvaluation(
            call.totals, model, weights_digest(state), state.modes(), attack_call.to_user
        )

        attacks_this_model = call.options.target is None and not attack_call.to_user
        if call.attack and attacks_this_model and "checks" in self._by_option:
            waiting.attack = call.attack()
        return waiting

    def _follow_up(self, waiting: _WaitingEvaluation, *, has_program_ended: bool) -> None:
        del self._waiting[waiting.totals]
        is_shown = any(totals is waiting.totals for _, totals in self._session.shown())
        if is_shown:
            for option in self._by_option:
                self._attempt(option, waiting, has_program_ended=has_program_ended)
            self._session.observer.after_call()

    def _attempt(
        self, option: str, waiting: _WaitingEvaluation, *, has_program_ended: bool
    ) -> None:
        totals = waiting.totals
        if totals.skips_checks:
            _note_not_done(totals, option, _SKIPPED)
            return
        try:
            problem = _joined_problem(waiting)
            if weights_digest(problem.state) != waiting.weights_digest:
                raise ValueError("the program has changed the model's weights since")
            with (
                threads.thread.latest_passes.protected(),
                bar(f"--{option}", self._shows_progress) as show,
                skipping.on_ctrl_c(f"--{option}, and the rest of our work on this evaluation"),
                skipping.may_stop(),
                in_modes(waiting.training_modes),
                problem.entered(),
            ):
                amendment = self._by_option[option](problem, waiting, show)
                totals.amend(amendment)
                totals.skips_checks = skipping.is_requested()
        except skipping.Skipped:
            totals.skips_checks = True
            _note_not_done(totals, option, _SKIPPED)
        except Exception as error:
            _note_not_done(totals, option, describe_error(error))
            if not has_program_ended:
                raise_if_interruption(error)


def _in_known_box(recording: Recording) -> Threat:
    """Return the call's threat model. Where its box is open, keep to what was surely allowed."""
    threat = recording.call.threat
    if threat.boxed:
        return threat
    allowed = threat_of(recording)
    if allowed is None:
        return threat
    return replace(threat, low=allowed.low, high=allowed.high)


def _note_not_done(totals: Totals, option: str, reason: str) -> None:
    message = f"--{option} was not done: {reason}."
    totals.note(Finding("not-measured", message, "not_checked"), topic=option)


def _joined_problem(waiting: _WaitingEvaluation) -> Problem:
    """Join the batches into one problem. Raise a ValueError if our attacks cannot take it."""
    first = waiting.threats[0]
    if not math.isfinite(first.largest_eps) or waiting.totals.heading.norm is None:
        raise ValueError("it needs an Lp ball, and the attack has none")
    if first.feasible:
        raise ValueError("our attacks cannot keep to a bound that is given as feasible=")
    threat = attackable(_joined_threat(waiting.threats))
    if threat is None:
        raise ValueError("an L0 ball needs a box, and room for a whole pixel")
    labels = torch.cat([goal.labels for goal in waiting.goals])
    return Problem(waiting.model, threat, replace(waiting.goals[0], labels=labels), _SEED)


def _joined_threat(threats: list[Threat]) -> Threat:
    first = threats[0]
    feed = first.feed
    if feed:
        args_by_batch = [threat.feed.args for threat in threats if threat.feed]
        args = tuple(torch.cat(batches) for batches in zip(*args_by_batch, strict=True))
        feed = replace(feed, args=args)
    references = None
    if first.references:
        references = References.joined([part.references for part in threats if part.references])
    return replace(
        first,
        clean=torch.cat([threat.clean for threat in threats]),
        eps=_joined_field(threats, "eps", of_plain_values=max),
        low=_joined_field(threats, "low", of_plain_values=min),
        high=_joined_field(threats, "high", of_plain_values=max),
        mask=_joined_field(threats, "mask", of_plain_values=lambda _: None),
        feed=feed,
        references=references,
        minimal=False,
    )


def _joined_field(
    threats: list[Threat], name: str, of_plain_values: Callable[[list[Any]], Any]
) -> Any:
    """Join a field that may be a tensor. If it is one in no batch, `of_plain_values` does that."""
    values = [getattr(threat, name) for threat in threats]
    if not any(isinstance(value, Tensor) for value in values):
        return of_plain_values(values)
    batches = [
        torch.as_tensor(value, device=CPU).expand_as(threat.clean)
        for value, threat in zip(values, threats, strict=True)
    ]
    return torch.cat(batches)


def _start_from_best_points(problem: Problem, waiting: _WaitingEvaluation) -> None:
    best_points = torch.cat(waiting.best_points)
    problem.attack(lambda batch: best_points[batch.rows], problem.all_rows)


def _adding_examples(
    problem: Problem, waiting: _WaitingEvaluation, robust: Tensor
) -> Callable[[Evaluation], Evaluation]:
    """Return an amendment that adds the problem's best points. Each leaves a `robust` share."""
    found = examples_in(problem, robust)
    recovered = {
        key: as_given(point, waiting.to_user, problem.model.device)
        for key, point in found.recovered.items()
    }
    found = replace(found, recovered=recovered)

    def amendment(evaluation: Evaluation) -> Evaluation:
        return replace(evaluation, examples=examples.joined([evaluation.examples, found]))

    return amendment


def _repair(problem: Problem, waiting: _WaitingEvaluation, show: Show) -> Amendment:
    _start_from_best_points(problem, waiting)
    protocol = Protocol(problem)
    if problem.goal.is_by_pixel:  # These may have a lower mIoU than the best points.
        returned = torch.cat(waiting.returned_points)
        protocol.returned.append(problem.verify_feasible(problem.all_rows, returned).points)
    protocol.run(waiting.totals.evaluation(), BUDGET, show)
    steps, columns = protocol.results()
    doubts = protocol.doubts
    variance = problem.variances.get("repaired")
    robust = torch.tensor(columns["repaired"], device=CPU)
    add_examples = _adding_examples(problem, waiting, robust)
    pictures = []
    if waiting.totals.illustrations.keeps_pictures:
        pictures = pictures_of_gains(problem, waiting.totals.evaluation_of_rows(), robust)

    def amendment(evaluation: Evaluation) -> Evaluation:
        evaluation = replace(add_examples(evaluation), pictures=pictures or evaluation.pictures)
        return with_variances(with_repair(evaluation, steps, columns, **doubts), repaired=variance)

    return amendment


def _check(problem: Problem, waiting: _WaitingEvaluation, show: Show) -> Amendment:
    """Run the sanity checks and the masking metrics.

    The program's points stand for the attack under test, and where that must run again, our PGD
    does. The binarization test alone needs the program's own attack.
    """
    eps = problem.threat.largest_eps
    problem = problem.fork(problem.all_rows[:_MOST_CHECKED_SAMPLES])
    checklist = Checklist(problem, AttackUnderTest(None, eps), (), TimeLimit(), thorough=False)
    programs_attack = None
    if waiting.attack is not None:
        programs_attack = AttackUnderTest(waiting.attack, eps)
    checked = checklist.run(show, torch.cat(waiting.returned_points), programs_attack)

    checks = dict(checked.checks)
    if programs_attack is None and not binarization.why_not_applicable(problem):
        checks[binarization.NAME] = _NOT_RERUN
    accuracy = checked.robust_accuracy
    samples = len(problem)
    masking = metrics.measure(problem, part_of(show, 1, 1), TimeLimit())
    add_examples = _adding_examples(problem, waiting, problem.best.robust)

    def amendment(evaluation: Evaluation) -> Evaluation:
        evaluation = with_checks(add_examples(evaluation), checks, accuracy, samples)
        return replace(evaluation, metrics=masking.metrics, cross_section=masking.cross_section)

    return amendment


def _search(problem: Problem, waiting: _WaitingEvaluation, show: Show) -> Amendment:
    problem.model.take_cost()  # Those of --repair and --checks are not the search's.
    _start_from_best_points(problem, waiting)
    result = find(problem, Budget(), True, None, show, TimeLimit())
    robust = problem.verified()
    variance = problem.variances.get("repaired")
    (searched,) = result.report.evaluations
    add_examples = _adding_examples(problem, waiting, robust)

    def amendment(evaluation: Evaluation) -> Evaluation:
        repaired = evaluation.accuracy.repaired
        if repaired is None or result.robust_accuracy < repaired:
            evaluation = with_repair(
                add_examples(evaluation),
                evaluation.repair,
                {"repaired": robust.tolist()},
                remaining=searched.remaining,
                repair_unfinished=searched.repair_unfinished,
            )
            evaluation = with_variances(evaluation, repaired=variance)
        return replace(evaluation, search=searched.search)

    return amendment
