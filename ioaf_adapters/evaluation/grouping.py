"""Which evaluation a call belongs to, if it is no part of training."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..core import state_of
from ..core.isolation.reachable import unnamed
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
from .options import Options
from .session import LOCK, Session
from .totals import Totals, threat_fields
from .training import is_rehearsal
from .validation import sparing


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

    `options` are those that hold for this call. `mistaken` are the evaluations of earlier calls
    that now turn out to have been training.
    """

    def __init__(self, call: Call, source: Source, session: Session, options: Options) -> None:
        self._source, self._session, self.options = source, session, options
        self._models = call.model.source, options.target
        self._clean = call.threat.clean
        with LOCK:
            self._look()
            place = source.site.route, source.attack  # not the settings: a schedule may change eps
            self._history = history = session.trainings.advance(
                options.name, place, self.state, self._weights, self._inputs
            )
            self.is_training = history.training or is_rehearsal(self.state)
            self.mistaken: list[Totals] = []
            if history.training or history.validating:
                self._settle_earlier()
            if history.validating:
                self.options = sparing(options)

    def _settle_earlier(self) -> None:
        history, session = self._history, self._session
        for key, weights in history.evaluations.items():
            if totals := session.find(key):
                if history.training:
                    session.forget(key)
                    self.mistaken.append(totals)
                else:
                    history.validation.add(totals, weights)
        history.evaluations.clear()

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
            self._volatile |= unnamed(self.state, changed)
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
        manner = options.early_stop, options.fix, options.probes, options.counters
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
            totals = Totals(replace(heading, model=digest, model_class=kind), options.thresholds)
            if self._history.validating:
                self._history.validation.add(totals, self._weights.digest)
            else:
                self._history.evaluations[key] = self._weights.digest
            return totals

        return self._session.totals(key, make)
