"""One outermost attack call, from its description to its place in the report."""

import importlib
import math
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ..adapters.hooks import Entry, Invocation, NotCovered
from ..adapters.watch import Watch
from ..indicators import assessment, setup
from ..indicators.count import describe_error
from ..indicators.defects import Dossier
from ..indicators.path import decrement
from ..indicators.tally import Heading, Tally
from ..report.data import Finding, Scalar
from ..tracing.anatomy import Anatomy, dissect
from ..tracing.best_point import Fix, Outcome
from ..tracing.call import Call
from ..tracing.isolation import isolated
from ..tracing.model import Model
from ..tracing.recorder import Recorder
from . import early_stop
from .current import inside
from .identity import Fingerprint, Site, build_of, call_site, model_id
from .libraries import Origin
from .notices import warn
from .options import Options
from .session import LOCK, Session
from .target import target_model

_TRAINING = (
    "the model's weights change from call to call, as in a training loop, so these attacks are "
    "neither checked nor fixed. To evaluate checkpoints, give each its own ioaf.audit() block"
)


@dataclass(frozen=True)
class Measured:
    """A finished call, for those who go on from it."""

    tally: Tally
    recorder: Recorder
    returned: Tensor
    outcome: Outcome
    anatomy: Anatomy
    target: Model | None
    fixed: bool  # the program gets the best points
    unwatched: Callable[[], AbstractContextManager[None]]  # for running the attack again


class Case:
    """Its methods may raise; the wrapper decides what that means for the user."""

    def __init__(
        self, origin: Origin, session: Session, options: Options, site: Site | None = None
    ) -> None:
        self.options = options
        self.errors: list[Exception] = []
        self.watch = Watch()  # deaf until `open` succeeds
        self._origin = origin
        self._session = session
        self._site = site or call_site(origin.package.name)
        self._attack = "unknown"
        self._samples = 0
        self._tallies: list[Tally] = []
        self._dossier = Dossier(origin.package.version(), options.fix)
        self._closing = False
        self._obstacle: str | None = None

    def open(self, entry: Entry, invocation: Invocation) -> None:
        """Describe the call and start recording, unless it is to run untouched."""
        is_method = isinstance(entry.owner, type)
        self._attack = type(invocation.args[0]).__name__ if is_method else entry.name
        self._samples = len(entry.inputs(invocation))
        if not self._samples:
            return
        try:
            watch = entry.describe(invocation)
        except NotCovered as reason:
            self._skip("not-covered", str(reason))
            return
        if not watch.calls:
            return
        call = watch.calls[0]
        self._sources = (call.model.source, self.options.target)
        self._anatomy = dissect(self._sources)
        self._weights = Fingerprint.of(self._anatomy.weights())
        self._inputs = Fingerprint.of([call.threat.clean]).digest
        if not self._in_training():
            self._target = self._target_of(call)
            watch.recorders = list(map(self._recorder, watch.calls))
            self._patch.examine(invocation, self._dossier)
            place = (self._site.route, self._attack, *call.settings.items(), self._weights.digest)
            self._session.observer.admit(place, self._samples)
            self._warn_before(watch)
            if self.options.early_stop:
                model = (self._weights.digest, build_of(self._anatomy, self._anatomy))
                self._obstacle = early_stop.switch_on(
                    watch, self.options, self._session, self._anatomy, model
                )
            self.watch = watch

    def examine(self, invocation: Invocation) -> None:
        """Look for known defects in a nested attack, or in our rerun, and maybe mend them."""
        if self.watch.listening or self._closing:
            with self.watch.guarded():
                self._patch.examine(invocation, self._dossier)

    @property
    def _patch(self) -> Any:
        return importlib.import_module(self._origin.library.patch)

    def close(self, result: Any) -> Any:
        """Measure the call, and return what the user is to get."""
        watch = self.watch
        if not watch.recorders:
            return result
        self._closing = True
        with LOCK:
            try:
                return self._settled(result)
            except Exception as error:
                if not watch.thrifts:
                    raise
                self.fail(error)
                parts = range(len(watch.recorders))
                return self._patch.write_back(
                    result, [early_stop.spared(watch, it) for it in parts]
                )

    def _settled(self, result: Any) -> Any:
        watch = self.watch
        with watch.guarded():
            results = watch.settle(result)
        self._tallies = self._find_tallies()
        if watch.error:
            self._autopsy(probing=False)
            raise watch.error
        fixing = self.options.fix and watch.fixable and not self._anatomy.mixes_rows()
        fixes = [self._measure(part, returned, fixing) for part, returned in enumerate(results)]
        tallies, self._tallies = self._tallies, []
        if not fixing or (self.errors and not watch.thrifts):
            return result
        if any(fix.changed.any() for fix in fixes):
            result = self._patch.write_back(result, fixes)
        for tally in tallies:
            tally.fixed_calls += 1
        return result

    def _measure(self, part: int, returned: Tensor, fixing: bool) -> Fix:
        tally, recorder, options = self._tallies[part], self.watch.recorders[part], self.options
        target, anatomy = self._target, self._anatomy
        spared = early_stop.spared(self.watch, part) if self.watch.thrifts else None
        if spared:
            tally.not_applicable = {**tally.not_applicable, "I3": early_stop.SPARED}
            returned = early_stop.restored(returned, spared)
        elif self._obstacle:
            message = f"early_stop is off here: {self._obstacle}."
            tally.findings["early-stop-off"] = Finding("early-stop-off", message)
        with isolated(anatomy, self._session.next_seed()):
            outcome = assessment.measure(
                tally, recorder, returned, target, anatomy, self._dossier, options.probes
            )
            if options.probes:
                self.errors += assessment.probe(tally, recorder, outcome, target)
        self._warn(tally.all_findings())
        unwatched = partial(inside, self._origin, self)
        self._session.observer.measured(
            Measured(tally, recorder, returned, outcome, anatomy, target, fixing, unwatched)
        )
        return early_stop.including(outcome.fix, spared) if spared else outcome.fix

    def mourn(self, error: Exception) -> None:
        """The library raised. Say so, and whether it was for want of a gradient."""
        if not self.watch.recorders:
            return
        with self.watch.guarded():
            self.watch.abandon()
        with LOCK:
            self._tallies = self._find_tallies()
            self._skip("attack-raised", f"the attack raised {describe_error(error)}")
            self._autopsy(self.options.probes)

    def conclude(self) -> None:
        """The call is over, and the library has its result."""
        self._session.observer.after_call()
        if self.errors and self.options.strict:
            raise self.errors[0]

    def _autopsy(self, probing: bool) -> None:
        for tally, recorder in zip(self._tallies, self.watch.recorders, strict=True):
            with isolated(self._anatomy, self._session.next_seed()):
                assessment.autopsy(tally, recorder, probing)
            self._warn(tally.all_findings())

    def _warn_before(self, watch: Watch) -> None:
        """While the norm is a guess, only of what is wrong under every norm."""
        faults, *others = map(setup.before, watch.calls if watch.guessing else watch.calls[:1])
        certain = (code for code in faults if all(code in each for each in others))
        self._warn(setup.finding(code, faults[code], self._samples) for code in certain)

    def _warn(self, findings: Iterable[Finding]) -> None:
        """At once, so that nobody waits hours for a figure that is void."""
        for finding in findings:
            key = (self._site.path, self._site.line, finding.code)
            if finding.effect == "invalid" and key not in self._session.warned:
                self._session.warned.add(key)
                warn(f"{self._site}: {finding.code}: {finding.message}")

    def skip(self, code: str, reason: str, attack: str = "", samples: int = 0) -> None:
        """List the call as unchecked. Before `open`, its name and size have to be given."""
        self._attack, self._samples = attack or self._attack, samples or self._samples
        self._skip(code, reason)

    def fail(self, error: Exception) -> None:
        """We raised. The call is listed as unchecked."""
        self.errors.append(error)
        self._skip("not-measured", f"measuring this call raised {describe_error(error)}")

    def _skip(self, code: str, reason: str) -> Tally:
        heading = self._heading()
        with LOCK:
            key = (self._site.path, self._site.line, heading.library, heading.attack, code)
            make = partial(Tally, heading, self.options.thresholds)
            tallies = self._tallies or [self._session.tally(key, make)]
            for tally in tallies:
                tally.skip(self._samples, code, reason)
        return tallies[0]

    def _in_training(self) -> bool:
        with LOCK:
            # Not by settings: a training schedule may change eps at each call.
            place = (self._site.route, self._attack)
            self._loop = self._session.trainings.advance(
                place, self._anatomy, self._weights, self._inputs
            )
            if not self._loop.training:
                return False
            while self._loop.evaluations:
                self._session.forget(self._loop.evaluations.pop())
            if self._skip("training-loop", _TRAINING).calls == 1:
                print(f"ioaf: {self._site}: {_TRAINING}.", file=sys.stderr)
        return True

    def _target_of(self, call: Call) -> Model | None:
        target = self.options.target
        return None if target is None else target_model(target, dissect(target), call)

    def _recorder(self, call: Call) -> Recorder:
        scorer = self._unnoticed(call.model)
        judge = self._unnoticed(self._target) if self._target else scorer if call.rescore else None
        progress = partial(decrement, window=self.options.thresholds.convergence_window)
        return Recorder(call, scorer, judge, self.options.reject, progress)

    def _unnoticed(self, model: Model) -> Callable[[Tensor], Tensor]:
        anatomy, session = self._anatomy, self._session

        def scores(points: Tensor) -> Tensor:
            with isolated(anatomy, session.next_seed()):
                return model.scores(points)

        return scores

    def _find_tallies(self) -> list[Tally]:
        options = self.options
        model = (build_of(self._anatomy, dissect(self._sources)), self._weights.digest)
        manner = (
            options.early_stop,
            options.fix,
            options.probes,
            options.reject,
            options.thresholds,
        )
        return [self._tally(each.call, (model, manner)) for each in self.watch.recorders]

    def _tally(self, call: Call, rest: Hashable) -> Tally:
        threat, has_target = call.threat, self.options.target is not None
        losses = dict.fromkeys(method.loss.name for method in call.methods if method.loss)
        heading = self._heading(
            norm=None if call.doubt else threat.norm,
            eps=threat.largest_eps
            if math.isfinite(threat.largest_eps) and not call.doubt
            else None,
            minimum_norm=threat.minimal,
            on_target=has_target,
            loss=", ".join(losses) or None,
            settings=dict(call.settings),
            inferred=list(call.inferred),
        )
        attack = (heading.library, heading.attack, heading.norm, *call.settings.items())
        key, swept = self._staged((self._site.path, self._site.line, attack, rest), call)
        heading = replace(heading, settings={**swept, **call.settings})
        exempt = assessment.not_applicable(call, has_target)
        tally = self._session.tally(
            key, partial(Tally, heading, self.options.thresholds, call.advice, exempt)
        )
        # A call whose samples were all misclassified may not have shown what the attack can do.
        tally.not_applicable = {
            code: reason for code, reason in tally.not_applicable.items() if code in exempt
        }
        if "eps" in call.inferred and tally.heading.eps and heading.eps:
            tally.heading = replace(tally.heading, eps=max(tally.heading.eps, heading.eps))
        if not tally.calls:
            judged = dissect(self.options.target if has_target else call.model.source)
            tally.heading = replace(tally.heading, model=model_id(judged))
            self._loop.evaluations.add(key)
        return tally

    def _staged(self, key: Hashable, call: Call) -> tuple[Hashable, dict[str, Scalar]]:
        """The key of the call's stage in a sweep, and the settings that tell that stage."""
        if not call.variables and not call.eps_observed:
            return (key, 0, None), {}
        sweep = self._session.sweeps[key]
        stage = sweep.stage(tuple(call.variables.items()), self._inputs)
        bound = sweep.bound(call.threat.largest_eps, self._samples) if call.eps_observed else None
        swept = dict(call.variables) if stage else {}
        return (key, stage, bound), swept | ({"reached": bound} if bound else {})

    def _heading(self, **known: Any) -> Heading:
        return Heading(
            library=self._origin.library.name,
            library_version=self._origin.package.version(),
            attack=self._attack,
            site=str(self._site),
            **known,
        )
