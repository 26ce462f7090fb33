"""Which evaluation a call belongs to, if it is no part of training."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..core import state_of
from ..recording import Call
from ..reporting import Evaluation, EvaluationKey
from .identity import Fingerprint, Site, note_self_written, settings_digest, stored_digest
from .options import Options
from .session import LOCK, Session
from .totals import Totals, threat_fields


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
    """Made before the attack starts, since that may change the model's state."""

    def __init__(self, call: Call, source: Source, session: Session, options: Options) -> None:
        self._source, self._session, self._options = source, session, options
        self._models = call.model.source, options.target
        self._clean = call.threat.clean
        with LOCK:
            self._look()
            place = source.site.route, source.attack  # not the settings: a schedule may change eps
            self._history = session.trainings.advance(
                place, self.state, self._weights, self._inputs
            )
            self.is_training = self._history.training
            while self.is_training and self._history.evaluations:
                session.forget(self._history.evaluations.pop())

    def _inputs(self) -> int:
        return Fingerprint.of([self._clean]).digest

    def _look(self) -> None:
        self.state = state_of(self._models)
        self._weights = Fingerprint.of_weights(self.state)
        self._is_lazy = any(map(nn.parameter.is_lazy, self.state.parameters()))
        self._volatile = self._session.volatile[tuple(self.state.layout)]
        self._identify()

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
        threat, options, site = call.threat, self._options, self._source.site
        heading = self._source.heading(
            **threat_fields(call),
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
            self._history.evaluations.add(key)
            judged = state_of(options.target if heading.on_target else call.model.source)
            digest = stored_digest(judged, self._source.model_wrappers)
            return Totals(replace(heading, model=digest), options.thresholds)

        return self._session.totals(key, make)
