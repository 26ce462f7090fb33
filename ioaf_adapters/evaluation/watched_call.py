"""One outermost attack call of the user's program, from its start to its place in the report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .._interruptions import raise_if_interruption
from ..core import Model, Readout, Unrestorable, isolated, state_of
from ..core.isolation import Isolation, Sharded
from ..indicators import setup, stateful
from ..indicators.defects import DefectLog
from ..recording import Call, Fix, Recorder, Recording
from ..recording.early_stop import obstacle_in_attack, obstacle_in_model
from ..reporting import EvaluationKey, Finding, describe_error, tell
from ..reporting.wording import TRAINING
from .grouping import Grouping, Source
from .measure import Context, diagnose, measure
from .options import Options
from .outlook import Doubt
from .session import LOCK, Session
from .steps import STEPS
from .totals import Totals
from .training import is_rehearsal

WriteBack = Callable[[Any, list[Fix]], Any]
"""Puts the best points into an attack's result, and returns that."""

_TRAINING = (
    "a model's weights change from call to call, as in a training loop, so these attacks are "
    "neither checked nor fixed. To evaluate checkpoints, give each its own ioaf.audit() block"
)
# So a training begins: an untrained model, in training mode. With an optimiser at hand, we wait
# for so many calls on the same weights before we warn of it, or fix anything.
_AS_IN_TRAINING, _CALLS_IN_DOUBT = ("labels-mismatch", "train-mode"), 4
_LOOKS_UNTRAINED = "an optimiser holds a model that is at chance or in training mode"


class WatchedCall:
    """Its methods may raise, so call them inside `guarded()`."""

    def __init__(self, source: Source, session: Session, options: Options) -> None:
        self._source, self._session, self._options = source, session, options
        self.totals: list[Totals] = []  # `finish` adds this call to these, unless it raises first.
        self.defects, self.errors = DefectLog(source.version, options.fix), list[Exception]()
        self._concerned: list[Totals] = []  # those that an error of ours now concerns
        self._obstacle: str | None = None  # to early_stop
        self._may_be_training = False
        self._wants_fix = options.fix
        self._note_end: Callable[[], None] | None = None
        self.attack: Callable[[], Any] | None = None  # as in a `Measurement`
        self._counter_errors: list[Exception] = []  # which must not cost the program its fix

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error of ours lists the call as unchecked, and goes no further."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    @property
    def has_target(self) -> bool:
        return self._options.judge is not None

    def start(self, calls: Sequence[Call]) -> list[Recorder]:
        """A recorder for each call, or none if the attack is to run untouched."""
        source, call = self._source, calls[0]
        self._grouping = grouping = Grouping(call, source, self._session, self._options)
        self._note_end = grouping.note_end
        if grouping.is_training:
            line = self.skip(TRAINING, _TRAINING)
            if line.calls == 1 and not is_rehearsal(grouping.state):
                tell(f"{source.site}: {_TRAINING}.")
            if grouping.mistaken:
                line.absorb(grouping.mistaken)
            return []
        if grouping.options is not self._options:
            self._options = grouping.options
            self.defects = DefectLog(source.version, self._options.fix)
        self._target = _judge(self._options, call)
        if self._options.target is not None:  # which has the defence, if the attacked model has not
            calls = [replace(each, idle_defences=()) for each in calls]
        recorders = list(map(self._recorder, calls))
        place = (source.site.route, source.attack, *call.settings.items(), grouping.model)
        self._session.observer.admit(place, source.samples)
        if self._session.announced.get(place) != (eps := call.threat.largest_eps):
            self._session.announced[place] = eps
            self._warn_before(calls)
        return recorders

    def _warn_before(self, calls: Sequence[Call]) -> None:
        """While the norm is a guess, warn only of what is wrong under every norm."""
        faults, *others = map(setup.before, calls if "norm" in calls[0].inferred else calls[:1])
        certain = (code for code in faults if all(code in each for each in others))
        self._warn(setup.finding(code, faults[code], self._source.samples) for code in certain)

    def may_stop_early(self, call: Call) -> bool:
        options, state, known = self._options, self._grouping.state, self._session.obstacles
        if not options.early_stop:
            return False
        if not options.fix or options.judge:
            self._obstacle = f"it needs fix=True and no {options.judge or 'target'}"
        elif not (reason := obstacle_in_attack(call)):
            if (model := self._grouping.model) not in known:
                with self.isolated():
                    known[model] = obstacle_in_model(call, state)
            self._obstacle = known[model]
        else:
            self._obstacle = reason
        return self._obstacle is None

    def finish(
        self, recordings: list[Recording], result: Any, write_back: WriteBack | None, again: Context
    ) -> Any:
        """Measure the call, and return what the program is to get. Later reruns go in `again()`."""
        first = recordings[0]
        fixable = write_back and not first.call.ambiguity and not self._grouping.state.mixes_rows()
        fixing = self._options.fix and bool(fixable)
        with LOCK:
            self.totals = self._grouping.totals_for([recording.call for recording in recordings])
            self._concerned = self.totals
            fixes = list(map(partial(self._measure, fixing, again), recordings, self.totals))
            self._concerned = []
            fixing = fixing and not self._may_be_training
            if write_back and fixing and (not self.errors or first.call.stopped_early):
                if any(fix.changed.any() for fix in fixes):
                    result = write_back(result, fixes)
                for totals in self.totals:
                    totals.count_fixed()
            else:
                fixes = []
            if any(fix.changed.any() for fix in fixes) or any(self.defects.found.values()):
                self._note_change()
        return result

    def _note_change(self) -> None:
        """The program gets other points than without us. A step that we did not foresee matters."""
        outlook = self._grouping.outlook
        for totals in self.totals:
            totals.count_changed()
            if outlook.is_kept and not outlook.updates:
                STEPS.at_next_step(Totals.admit_change, totals)

    def diagnose(self, calls: Sequence[Call], raised: Exception | None) -> None:
        """Look for the cause, after the attack `raised` or our recording failed."""
        with LOCK:
            self._concerned = self._grouping.totals_for(calls)
            if raised:
                self.skip("attack-raised", f"the attack raised {describe_error(raised)}")
            for call, totals in zip(calls, self._concerned, strict=True):
                with self.isolated():
                    diagnose(call, totals, self._options.probes and raised is not None)
                self._warn(totals.findings())

    def skip(self, code: str, reason: str) -> Totals:
        """List the call as unchecked."""
        heading = self._source.heading(name=self._options.name or self._session.name)
        site = self._source.site
        key = EvaluationKey.of(heading, site=(site.path, site.line), skipped_as=code)
        with LOCK:
            make = partial(Totals, heading, self._options.thresholds)
            concerned = self._concerned or [self._session.totals(key, make)]
            for totals in concerned:
                totals.skip(self._source.samples, code, reason)
        return concerned[0]

    def fail(self, error: Exception) -> None:
        """List the call as unchecked after this error, unless a signal handler raised it."""
        raise_if_interruption(error)
        self.errors.append(error)
        if isinstance(error, Sharded):
            self.skip("not-covered", str(error))
        elif isinstance(error, Unrestorable):
            self.skip(stateful.CODE, f"{error}, so we made none")
        else:
            self.skip("not-measured", f"measuring this call raised {describe_error(error)}")

    def conclude(self, raising: bool = False) -> None:
        """The call is over. Unless the attack is `raising`, `strict` raises our first error."""
        if self._note_end:
            self._note_end()
        self._session.observer.after_call()
        for error in self.errors + self._counter_errors:
            is_refusal = isinstance(error, Unrestorable | Sharded)
            if self._options.strict and not raising and not is_refusal:
                raise error

    def isolated(self) -> AbstractContextManager[Isolation]:
        seed = self._session.next_seed()
        return isolated(self._grouping.state, seed, companions=[self._options.reject])

    def _recorder(self, call: Call) -> Recorder:
        def scores(model: Model, points: Tensor) -> Tensor:
            with self.isolated():
                return model.scores(points)

        judge = self._target or (call.model if call.rescore else None)
        judging = partial(scores, judge) if judge else None
        return Recorder(call, partial(scores, call.model), judging, self._options.reject)

    def _measure(self, fixing: bool, again: Context, recording: Recording, totals: Totals) -> Fix:
        if self._obstacle:
            totals.note(Finding("early-stop-off", f"early_stop is off here: {self._obstacle}."))
        if self._target and recording.call.stage is not None:  # its space is known only now
            self._target.forward = _forward(self._options, recording.call)
        if self._target:
            self._target.readout.tags = recording.goal.has_tags
            self._target.batch_size = recording.call.model.batch_size
        with self.isolated() as block:
            state, options = self._grouping.state, self._options
            measured = measure(recording, totals, state, options, self._target, self.defects)
        self._grouping.note_written(block.written)
        self.errors += measured.errors
        self._counter_errors += measured.counter_errors
        findings = totals.findings()
        doubt = self._grouping.doubt
        is_as_in_training = any(finding.code in _AS_IN_TRAINING for finding in findings)
        if doubt is Doubt.TRAINED_ON:
            self._may_be_training = True
            totals.note_unfixed(doubt.value, is_probed=False)
        elif is_as_in_training and totals.calls <= _CALLS_IN_DOUBT:
            is_changed = recording.call.stopped_early
            self._may_be_training = not is_changed and self._grouping.has_optimiser()
        if self._wants_fix and doubt:
            totals.note_unfixed(doubt.value)
        elif fixing and self._may_be_training:
            totals.note_unfixed(_LOOKS_UNTRAINED)
        self._warn(
            it for it in findings if not (self._may_be_training and it.code in _AS_IN_TRAINING)
        )
        fixing = fixing and not self._may_be_training
        if doubt is not Doubt.TRAINED_ON:  # The observer would follow its results, and repair them.
            self._session.observer.measured(
                replace(measured, fixed=fixing, context=again, attack=self.attack)
            )
        fix, stopped = measured.outcome.fix, recording.stopped
        return fix if stopped is None else replace(fix, changed=fix.changed | stopped)

    def _warn(self, findings: Iterable[Finding]) -> None:
        """At once, so that nobody waits hours for an accuracy that is void."""
        site = self._source.site
        for each in (each for each in findings if each.effect == "invalid"):
            topic = site.path, site.line, each.code
            self._session.warn_once(topic, f"{site}: {each.code}: {each.message}")


def _judge(options: Options, call: Call) -> Model | None:
    """The model that decides success, where there is a `target` or a detector."""
    if options.judge is None:
        return None
    source = call.model.source if options.target is None else options.target
    weights = () if options.target is None else state_of(source).parameters()
    device = next((weight.device for weight in weights), call.model.device)
    readout = Readout.of(options.reject)
    readout.tags = bool(call.goal and call.goal.has_tags)
    return Model(_forward(options, call), source, device, call.model.batch_size, readout=readout)


def _forward(options: Options, call: Call) -> Callable[[Tensor], Any]:
    """In the attack's input space. A `target` gets inputs as the attack was given."""
    if (target := options.target) is None:
        return call.model.differentiable().forward

    def forward(points: Tensor, *args: Tensor) -> Any:
        points = call.as_given(points)
        return target(points, *args) if callable(target) else target.predict(points.cpu().numpy())

    return forward
