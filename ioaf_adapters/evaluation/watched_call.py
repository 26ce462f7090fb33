"""Takes one outermost attack call of the user's program from its start to its row in the report.

A library's adapter, or the code that follows a hand-written attack, drives a `WatchedCall`:

1. `start` groups the call (see `grouping.py`), warns of a faulty set-up, and returns a recorder for
   the attack's queries. It returns none if the call is part of a training.
2. The attack runs.
3. `finish` measures the recording (see `measure.py`), and writes the best points into the attack's
   result if the call is to be fixed. If the attack raised, `diagnose` looks for the cause instead.
4. `conclude` ends the call in any case.

One call of a library may attack with several values of eps. It then has a `Call`, a recorder and an
evaluation for each of them.

Step 3 runs inside `checking()`, which shows its progress and lets Ctrl-C skip it.

An error of ours never ends the program, unless the option `strict` is set. The call is then listed
as not checked, with the reason.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .._interruptions import raise_if_interruption
from ..core import (
    Backend,
    BadMargin,
    Bridge,
    Model,
    Readout,
    Unrestorable,
    backend_for,
    isolated,
    skipping,
    state_of,
)
from ..core.isolation import Isolation, Sharded
from ..indicators import setup, stateful
from ..indicators.defects import DefectLog
from ..indicators.unjudged import LossPath
from ..recording import Call, Fix, Recorder, Recording
from ..recording.early_stop import why_attack_cannot_stop, why_model_cannot_stop
from ..reporting import EvaluationKey, Finding, describe_error, tell
from ..reporting.data import NOT_JUDGED
from ..reporting.wording import TRAINING
from .criteria import with_criterion
from .grouping import Grouping, Source
from .interrupted import checking, note_skipped_scoring
from .measure import Context, Measurement, charge_unfinished, diagnose, measure
from .options import Options
from .outlook import Doubt
from .session import LOCK, Session
from .steps import STEPS
from .totals import Totals
from .training import is_lightning_sanity_check

WriteBack = Callable[[Any, list[Fix]], Any]
"""This puts the best points into an attack's result, and returns that result."""

_IS_TRAINING = (
    "a model's weights change from call to call, as in a training loop, so these attacks are "
    "neither checked nor fixed. To evaluate checkpoints, give each its own ioaf.audit() block"
)
_LOOKS_UNTRAINED = "an optimiser holds a model that is at chance or in training mode"

# A training begins with these findings, since its model is untrained and in training mode.
_SIGNS_OF_NEW_TRAINING = ("constant-model", "labels-mismatch", "train-mode")
# If an optimiser holds such a model, we wait for this many calls on the same weights before we warn
# of those findings, or fix anything.
_CALLS_IN_DOUBT = 4


class WatchedCall:
    """One attack call. Its methods may raise, so call them inside `guarded()`."""

    def __init__(self, source: Source, session: Session, options: Options) -> None:
        self._source = source
        self._session = session
        self._options = options
        self.totals: list[Totals] = []  # `finish` adds this call to these, unless it raises first.
        self.defects = DefectLog(source.version, options.fix)
        self.errors: list[Exception] = []  # These errors of ours cost the program its fix.
        self.attack: Callable[[], Any] | None = None  # This makes a copy of the attack, if it can.
        self._counter_errors: list[Exception] = []  # The counter-attack's errors do not cost that.
        self._affected_by_error: list[Totals] = []  # An error of ours would now be noted in these.
        self._early_stop_obstacle: str | None = None
        self._may_be_training = False
        self._wants_fix = options.fix
        self._note_end: Callable[[], None] | None = None

    @property
    def has_target(self) -> bool:
        """Return whether a target or a detector decides success, and not the attacked model."""
        return self._options.judge is not None

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Catch an error of ours in this block, and list the call as not checked."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Open the block for our work on the finished attack. Ctrl-C may end it early."""
        with (
            checking(self._source.attack, shown=self._options.progress),
            suppress(skipping.Skipped),
        ):
            yield

    def isolated(self) -> AbstractContextManager[Isolation]:
        """Return a block in which our own queries leave no trace on the model or the program."""
        seed = self._session.next_seed()
        companions = [self._options.reject, self._options.margin]
        return isolated(self._grouping.model.state, seed, companions=companions)

    def start(self, calls: Sequence[Call]) -> list[Recorder]:
        """Return a recorder for each of the calls, or none if the attack is to run untouched."""
        source = self._source
        first_call = calls[0]
        grouping = Grouping(first_call, source, self._session, self._options)
        self._grouping = grouping
        self._note_end = grouping.note_end
        if grouping.is_training:
            self._skip_as_training()
            return []

        if grouping.options is not self._options:
            self._options = grouping.options
            self.defects = DefectLog(source.version, self._options.fix)
        first_output = partial(self._first_output, first_call)
        calls = [with_criterion(call, self._options, first_output) for call in calls]
        self._target = _target_model(self._options, calls[0])
        if self._options.target is not None:
            # The target has the defence, so it is no fault if the attacked model skips it.
            calls = [replace(call, idle_defences=()) for call in calls]
        recorders = [self._recorder(call) for call in calls]

        settings = first_call.settings.items()
        evaluation = (source.site.route, source.attack, *settings, grouping.model.key)
        self._session.observer.admit(evaluation, source.samples)
        eps = first_call.threat.largest_eps
        if self._session.checked_eps.get(evaluation) != eps:
            self._session.checked_eps[evaluation] = eps
            self._warn_of_setup(calls)
        return recorders

    def may_stop_early(self, call: Call) -> bool:
        """Return whether the attack may be stopped once it has succeeded."""
        if not self._options.early_stop:
            return False
        self._early_stop_obstacle = self._find_early_stop_obstacle(call)
        return self._early_stop_obstacle is None

    def finish(
        self, recordings: list[Recording], result: Any, write_back: WriteBack | None, again: Context
    ) -> Any:
        """Measure the call, and return what the program is to get in place of the attack's result.

        Without `write_back` the call cannot be fixed. `again()` is the context in which the attack
        may later be run again.
        """
        first_call = recordings[0].call
        # A library's own predictions are about classes, and we could not make them fit our points.
        has_other_goal = first_call.returns_predictions and first_call.threat.references is not None
        is_fixable = (
            write_back is not None
            and not has_other_goal
            and not first_call.ambiguity
            and not self._grouping.model.state.mixes_rows()
        )
        is_to_be_fixed = self._options.fix and is_fixable
        with LOCK:
            calls = [recording.call for recording in recordings]
            self.totals = self._grouping.totals_for(calls, may_query=True)
            self._affected_by_error = self.totals
            with self._listed_if_interrupted():
                fixes = [
                    self._measure(recording, totals, again, is_to_be_fixed=is_to_be_fixed)
                    for recording, totals in zip(recordings, self.totals, strict=True)
                ]
            self._affected_by_error = []

            # An attack that we stopped early has no result of its own to fall back on.
            trusts_fixes = not self.errors or first_call.stopped_early
            is_changed = False
            if write_back and is_to_be_fixed and trusts_fixes and not self._may_be_training:
                is_changed = any(fix.changed.any() for fix in fixes)
                if is_changed:
                    result = write_back(result, fixes)
                for totals in self.totals:
                    totals.count_fixed()
            if is_changed or any(self.defects.found.values()):
                self._note_changed_result()
        return result

    def diagnose(self, calls: Sequence[Call], raised: Exception | None) -> None:
        """Look for the cause, after the attack `raised` an error or our recording failed."""
        with LOCK:
            self._affected_by_error = self._grouping.totals_for(calls)
            if raised:
                self.note_raised(raised)
            may_probe = self._options.probes and raised is not None
            for call, totals in zip(calls, self._affected_by_error, strict=True):
                with self.isolated():
                    diagnose(call, totals, may_probe)
                self._warn_if_invalid(totals.findings())

    def note_raised(self, error: Exception) -> None:
        """List the call as not checked, since the attack itself has raised this error."""
        self.skip("attack-raised", f"the attack raised {describe_error(error)}")

    def skip(self, code: str, reason: str) -> Totals:
        """List the call as not checked, with a finding of this code. Return its evaluation."""
        heading = self._source.heading(name=self._options.name or self._session.name)
        site = self._source.site
        key = EvaluationKey.of(heading, site=(site.path, site.line), skipped_as=code)
        with LOCK:
            evaluations = self._affected_by_error
            if not evaluations:
                make = partial(Totals, heading, self._options.thresholds)
                evaluations = [self._session.totals(key, make)]
            for totals in evaluations:
                totals.skip(self._source.samples, code, reason)
        return evaluations[0]

    def skip_unjudged(self, reason: str, path: LossPath, call: Call | None = None) -> None:
        """List a call whose success we cannot judge, with the signs of failure in its loss.

        Where the `call` is known, so are its ball and the reach of its steps.
        """
        with LOCK:
            if call:
                self._affected_by_error = self._grouping.totals_for([call])
            totals = self.skip(NOT_JUDGED, reason)
            totals.add_unjudged(path, call)

    def fail(self, error: Exception) -> None:
        """List the call as not checked after this error, unless a signal handler raised it."""
        raise_if_interruption(error)
        self.errors.append(error)
        if isinstance(error, Sharded):
            self.skip("not-covered", str(error))
        elif isinstance(error, BadMargin):
            self.skip("bad-margin", str(error))
            site = self._source.site
            self._session.warn_once((site.path, site.line, "bad-margin"), f"{site}: {error}")
        elif isinstance(error, Unrestorable):
            self.skip(stateful.CODE, f"{error}, so we made none")
        else:
            self.skip("not-measured", f"measuring this call raised {describe_error(error)}")

    def conclude(self, raising: bool = False) -> None:
        """End the call. Under `strict`, raise our first error, unless the attack is `raising`."""
        if self._note_end:
            self._note_end()
        self._session.observer.after_call()
        if not self._options.strict or raising:
            return
        for error in self.errors + self._counter_errors:
            is_refusal = isinstance(error, Unrestorable | Sharded)
            if not is_refusal:
                raise error

    @contextmanager
    def _listed_if_interrupted(self) -> Iterator[None]:
        """If Ctrl-C ends this block, list the call as skipped wherever it has not been added."""
        calls_before = [totals.calls for totals in self.totals]
        try:
            if any(totals.skips_scoring for totals in self.totals):
                raise skipping.Skipped
            yield
        except (skipping.Skipped, KeyboardInterrupt):
            self._affected_by_error = []
            for totals, calls in zip(self.totals, calls_before, strict=True):
                if totals.calls == calls:
                    note_skipped_scoring(totals, self._source.samples)
            raise

    def _skip_as_training(self) -> None:
        totals = self.skip(TRAINING, _IS_TRAINING)
        if totals.calls == 1 and not is_lightning_sanity_check(self._grouping.model.state):
            tell(f"{self._source.site}: {_IS_TRAINING}.")
        if self._grouping.withdrawn:
            totals.absorb(self._grouping.withdrawn)

    def _first_output(self, call: Call) -> Any:
        with self.isolated():
            return call.model.first_output(call.threat)

    def _recorder(self, call: Call) -> Recorder:
        def isolated_scores(model: Model, points: Tensor, samples: Tensor | None) -> Tensor:
            if samples is not None:
                model = model.under(call.threat.for_target().select(samples))
            with self.isolated():
                return model.scores(points)

        deciding_scores = None
        if self._target:
            deciding_scores = partial(isolated_scores, self._target)
        elif call.rescore:
            deciding_scores = partial(isolated_scores, call.model)
        attacked_scores = partial(isolated_scores, call.model)
        return Recorder(call, attacked_scores, deciding_scores, self._options.reject)

    def _find_early_stop_obstacle(self, call: Call) -> str | None:
        options = self._options
        if not options.fix or options.judge:
            excluded = options.judge or "target"
            return f"it needs fix=True and no {excluded}"
        obstacle = why_attack_cannot_stop(call)
        if obstacle:
            return obstacle
        model = self._grouping.model
        obstacles = self._session.models.early_stop_obstacles
        if model.key not in obstacles:
            with self.isolated():
                obstacles[model.key] = why_model_cannot_stop(call, model.state)
        return obstacles[model.key]

    def _measure(
        self, recording: Recording, totals: Totals, again: Context, *, is_to_be_fixed: bool
    ) -> Fix:
        """Add one recording to its evaluation, and return the best points for the program."""
        if self._early_stop_obstacle:
            message = f"early_stop is off here: {self._early_stop_obstacle}."
            totals.note(Finding("early-stop-off", message))
        measured = self._measure_in_isolation(recording, totals)
        self.errors += measured.errors
        self._counter_errors += measured.counter_errors

        findings = totals.findings()
        self._look_for_training(recording, totals, findings)
        self._explain_missing_fix(totals, is_to_be_fixed=is_to_be_fixed)
        if self._may_be_training:
            findings = [
                finding for finding in findings if finding.code not in _SIGNS_OF_NEW_TRAINING
            ]
        self._warn_if_invalid(findings)

        # The observer would follow the results of a training, and repair them.
        if self._grouping.doubt is not Doubt.TRAINED_ON:
            is_fixed = is_to_be_fixed and not self._may_be_training
            self._session.observer.measured(
                replace(measured, fixed=is_fixed, context=again, attack=self.attack)
            )

        fix = measured.outcome.fix
        if recording.stopped is None:
            return fix
        return replace(fix, changed=fix.changed | recording.stopped)

    def _measure_in_isolation(self, recording: Recording, totals: Totals) -> Measurement:
        target = self._target
        if target:
            if recording.call.stage is not None:
                # The input space of a hand-written attack is known only now.
                target.forward = _target_forward(self._options, recording.call)
            target.readout.tags = recording.goal.has_tags
            target.batch_size = recording.call.model.batch_size
        state = self._grouping.model.state
        measured = None
        with self.isolated() as isolation, suppress(skipping.Skipped), skipping.may_stop():
            measured = measure(recording, totals, state, self._options, target, self.defects)
        self._grouping.note_written(isolation.written)
        if measured is None:
            charge_unfinished(recording.call, totals, target)
            raise skipping.Skipped
        return measured

    def _look_for_training(
        self, recording: Recording, totals: Totals, findings: list[Finding]
    ) -> None:
        """Decide whether this may be one of the first calls of a training."""
        looks_untrained = any(finding.code in _SIGNS_OF_NEW_TRAINING for finding in findings)
        if self._grouping.doubt is Doubt.TRAINED_ON:
            self._may_be_training = True
        elif looks_untrained and totals.calls <= _CALLS_IN_DOUBT:
            is_already_changed = recording.call.stopped_early
            self._may_be_training = not is_already_changed and self._grouping.has_optimiser()

    def _explain_missing_fix(self, totals: Totals, *, is_to_be_fixed: bool) -> None:
        doubt = self._grouping.doubt
        if doubt is Doubt.TRAINED_ON:
            totals.note_unfixed(doubt.value, is_probed=False)
        elif doubt and self._wants_fix:
            totals.note_unfixed(doubt.value)
        elif is_to_be_fixed and self._may_be_training:
            totals.note_unfixed(_LOOKS_UNTRAINED)

    def _note_changed_result(self) -> None:
        """Note that the program gets other points than it would without us.

        If an optimiser then takes a step that we did not foresee, the user has to be told.
        """
        outlook = self._grouping.outlook
        for totals in self.totals:
            totals.count_changed()
            if outlook.is_kept and not outlook.updates:
                STEPS.at_next_step(Totals.admit_change, totals)

    def _warn_of_setup(self, calls: Sequence[Call]) -> None:
        """Warn before the attack. While the norm is a guess, a fault must hold under every norm."""
        faults = setup.before(calls[0])
        if "norm" in calls[0].inferred:
            for call in calls[1:]:
                other_faults = setup.before(call)
                faults = {code: fault for code, fault in faults.items() if code in other_faults}
        samples = self._source.samples
        self._warn_if_invalid(setup.finding(code, fault, samples) for code, fault in faults.items())

    def _warn_if_invalid(self, findings: Iterable[Finding]) -> None:
        """Warn at once, so that nobody waits hours for an accuracy that is void."""
        site = self._source.site
        for finding in findings:
            if finding.effect == "invalid":
                topic = site.path, site.line, finding.code
                self._session.warn_once(topic, f"{site}: {finding.code}: {finding.message}")


def _target_model(options: Options, call: Call) -> Model | None:
    """Return the model that decides success, if there is a `target` or a detector."""
    if options.judge is None:
        return None
    source = call.model.source
    device = call.model.device
    if options.target is not None:
        source = options.target
        device = next((weight.device for weight in state_of(source).parameters()), device)
    readout = Readout.of(options.reject)
    backend = _backend_of_target(options, call)
    if backend and readout.detector:
        readout.detector = Bridge(readout.detector, backend)
    readout.tags = bool(call.goal and call.goal.has_tags)
    readout.criterion = call.model.readout.criterion
    forward = _target_forward(options, call)
    return Model(forward, source, device, call.model.batch_size, readout=readout, backend=backend)


def _backend_of_target(options: Options, call: Call) -> Backend | None:
    """Return the deciding model's back end. A function takes arrays as the attacked model does."""
    backend = call.model.backend
    if options.target is None:
        return backend
    inputs = call.threat.clean[:1]
    return backend_for(options.target, backend.array(inputs) if backend else inputs)


def _target_forward(options: Options, call: Call) -> Callable[[Tensor], Any]:
    """Return the deciding model's forward pass, on points in the attack's own input space.

    A `target` gets its inputs in the form in which the attack was given them.
    """
    target = options.target
    if target is None:
        return call.model.differentiable().forward
    backend = _backend_of_target(options, call)
    if backend and callable(target):
        target = Bridge(target, backend)

    def forward(points: Tensor, *args: Tensor) -> Any:
        points = call.as_given(points)
        if callable(target):
            return target(points, *args)
        return target.predict(points.cpu().numpy())

    return forward
