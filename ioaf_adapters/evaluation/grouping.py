"""Which evaluation a call belongs to, if it is no part of training."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..core import state_of
from ..core.isolation.unread_settings import unread_settings
from ..recording import Call
from ..reporting import Evaluation, EvaluationKey
from .identity import (
    Fingerprint,
    Site,
    model_class,
    note_self_written,
    settings_digest,
    stored_digest,
)
from .model_settings import logs_among, stored_settings_digest
from .options import Options
from .outlook import Doubt, outlook_for
from .session import LOCK, Session
from .steps import STEPS
from .totals import Totals, threat_fields
from .training import Place, is_rehearsal
from .validation import sparing, unfixed


@dataclass(frozen=True)
class Source:
    """Who makes a call. `model_wrappers` are the libraries' modules that only hold a model."""

    library: str
    version: str | None
    site: Site
    model_wrappers: tuple[str, ...]
    attack: str = "unknown"
    samples: int = 0

    def heading(self, **known: Any) -> Evaluation:
        known |= {"library": self.library, "library_version": self.version}
        return Evaluation.blank(attack=self.attack, site=str(self.site), **known)


class Grouping:
    """Made before the attack starts, since that may change the model's state.

    `options` are those that hold for this call, and `doubt` says why they do not let us fix it.
    `mistaken` are the evaluations of earlier calls that now turn out to have been training.
    """

    def __init__(self, call: Call, source: Source, session: Session, options: Options) -> None:
        self._source = source
        self._session = session
        self._given = options
        self._models = call.model.source, options.target
        self._clean = call.threat.clean
        self.mistaken: list[Totals] = []
        STEPS.listen()
        with LOCK:
            known = session.trainings.outlooks
            self.outlook = outlook_for(source.site, source.library, source.attack, known)
            self._look()
            self._advance()
            is_training = self._place.training or self._history.training
            self.is_training = is_training or is_rehearsal(self.state)
            if is_training:
                self._withdraw_earlier()
            elif self._history.validating:
                self._number_earlier()
        self.doubt = self._doubt()
        self.options = self._options()

    def _advance(self) -> None:
        """Note the call. One line may serve both to train and to validate, as a flag decides."""
        trainings = self._session.trainings
        name = self._given.name
        outlook = self.outlook
        weights = self._weights
        # The attack's settings are left out, since a schedule may change eps.
        where = name, self._source.site.route, self._source.attack, outlook.is_trained_on
        self._place = trainings.places.setdefault(where, Place(STEPS.count, weights.digest))
        steps = STEPS.count - self._place.steps
        self._place.advance(steps, weights.digest, outlook)
        self._history = trainings.history(name, where, self.state, weights, self._inputs)
        self._history.advance(weights, self.state, self._inputs, steps, outlook)
        self._place.training |= outlook.is_trained_on and self._history.validating
        self.note_end()

    def note_end(self) -> None:
        """The steps so far are not between two calls, as those of the attack's own optimiser."""
        self._place.steps = STEPS.count

    def _doubt(self) -> Doubt | None:
        if self._history.validating:
            return None
        if self._place.has_steps_between and not self.outlook.doubt:
            for totals in filter(None, map(self._session.find, self._place.evaluations)):
                totals.admit_change()
            self._place.evaluations.clear()
            return Doubt.STEPS_BETWEEN
        return self.outlook.doubt

    def _options(self) -> Options:
        if self._history.validating:
            return sparing(self._given)
        if self.doubt is Doubt.TRAINED_ON:
            return replace(unfixed(self._given), probes=False)
        return unfixed(self._given) if self.doubt else self._given

    def _withdraw_earlier(self) -> None:
        earlier = self._place.evaluations if self._place.training else self._history.evaluations
        for key in earlier:
            totals = self._session.find(key)
            if totals:
                self._session.forget(key)
                self.mistaken.append(totals)
        self._place.evaluations.clear()
        self._history.evaluations.clear()

    def _number_earlier(self) -> None:
        for key, weights in self._history.evaluations.items():
            totals = self._session.find(key)
            if totals:
                self._history.validation.add(totals, weights)
        self._history.evaluations.clear()

    def has_optimiser(self) -> bool:
        return self._history.has_optimiser(self.state)

    def _inputs(self) -> int:
        return Fingerprint.of([self._clean]).digest

    def _look(self) -> None:
        self.state = state_of(self._models)
        self._weights = Fingerprint.of_weights(self.state)
        self._is_lazy = any(map(nn.parameter.is_lazy, self.state.parameters()))
        self._volatile = self._session.volatile[tuple(self.state.layout)]
        self._note_bookkeeping()
        self._identify()

    def _note_bookkeeping(self) -> None:
        """What changes between calls is no setting if the model's code never names it."""
        settings, layout = self.state.settings, tuple(self.state.layout)
        before = self._session.settings.get(layout, settings)
        self._session.settings[layout] = settings
        if changed := {name for name, _ in settings.items() ^ before.items()} - self._volatile:
            known = settings_digest(replace(self.state, settings=before), self._volatile)
            self._volatile |= unread_settings(self.state, changed)
            self._volatile |= logs_among(changed, self.state, before, self._source.model_wrappers)
            now = settings_digest(replace(self.state, settings=before), self._volatile)
            aliases, weights = self._session.aliases, self._weights.digest
            if now != known:
                aliases.setdefault((now, weights), aliases.get((known, weights), (known, weights)))

    def _identify(self, same_as: Hashable = None) -> None:
        """`model` stays what it was when we learn that a part of it changes by itself."""
        digests = settings_digest(self.state, self._volatile), self._weights.digest
        aliases = self._session.aliases
        self.model = (
            aliases.setdefault(digests, same_as) if same_as else aliases.get(digests, digests)
        )

    def totals_for(self, calls: Sequence[Call]) -> list[Totals]:
        before = self.state.settings
        if self._is_lazy:  # its first query has made it
            self._look()
            self._history.weights = self._weights
        after = state_of(self._models).settings
        if after != before:  # a value that an attack changes is no setting
            changed = {name for name, _ in after.items() ^ before.items()}
            if not changed <= self._volatile:
                self._volatile |= changed
                self._identify(self.model)
        return [self._totals(call, self.model) for call in calls]

    def note_written(self, tensors: list[Tensor]) -> None:
        """Our own queries made the model write these."""
        if note_self_written(self.state, tensors):
            self._history.weights = self._weights = Fingerprint.of_weights(self.state)
            self._identify(self.model)

    def _totals(self, call: Call, model: Hashable) -> Totals:
        threat, options, site = call.threat, self.options, self._source.site
        heading = self._source.heading(
            **threat_fields(call),
            name=options.name or self._session.name,
            targeted=bool(call.goal and call.goal.targeted),
            on_target=options.target is not None,
            loss=", ".join(dict.fromkeys(loss.name for loss in call.losses)) or None,
            settings=dict(call.settings),
            inferred=list(call.inferred),
        )
        # These doubts come and go within one loop, whose calls belong together.
        is_passing = self.doubt in (Doubt.OPTIMISER_WAITS, Doubt.STEPS_BETWEEN)
        fixing = self._given if is_passing else options
        manner = fixing.early_stop, fixing.fix, options.probes, options.counters
        reject = getattr(options.reject, "__code__", options.reject)
        exactly = {"options": (*manner, reject, options.thresholds), "sweep_stage": call.stage}
        key = EvaluationKey.of(heading, site=(site.path, site.line), model=model, **exactly)
        if isinstance(threat.eps, Tensor):  # one for each sample, so it differs between batches
            key = replace(key, eps=None)
        if call.stage is not None:
            key = replace(key, norm=None, eps=None, settings=frozenset())

        def make() -> Totals:
            judged = state_of(options.target if heading.on_target else call.model.source)
            digest = stored_digest(judged, self._source.model_wrappers)
            digest = self._session.digests.setdefault((model, heading.on_target), digest)
            kind = model_class(judged, self._source.model_wrappers)
            settings = stored_settings_digest(
                self.state, self._volatile, self._source.model_wrappers
            )
            settings = self._session.digests.setdefault((model, "settings"), settings)
            named = replace(heading, model=digest, model_settings=settings, model_class=kind)
            totals = Totals(named, options.thresholds)
            if self._history.validating:
                self._history.validation.add(totals, self._weights.digest)
            else:
                self._history.evaluations[key] = self._weights.digest
                self._place.evaluations[key] = None
            return totals

        return self._session.totals(key, make)
