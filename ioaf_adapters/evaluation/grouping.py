"""Which evaluation a call belongs to, if it is no part of training."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..core import state_of
from ..recording import Call
from ..reporting import Evaluation, EvaluationKey, Scalar
from .identity import Fingerprint, Site, code_digest, stored_digest
from .options import Options
from .session import LOCK, Session
from .totals import Totals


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
        self.state = state_of(self._models)
        weights = Fingerprint.of(self.state.weights())
        self._inputs = Fingerprint.of([call.threat.clean]).digest
        self.weights = weights.digest
        with LOCK:
            place = source.site.route, source.attack  # not the settings: a schedule may change eps
            self._history = session.trainings.advance(place, self.state, weights, self._inputs)
            self.is_training = self._history.training
            while self.is_training and self._history.evaluations:
                session.forget(self._history.evaluations.pop())

    def totals_for(self, calls: Sequence[Call]) -> list[Totals]:
        model = code_digest(self.state, state_of(self._models)), self.weights
        return [self._totals(call, model) for call in calls]

    def _totals(self, call: Call, model: Hashable) -> Totals:
        threat, options, site = call.threat, self._options, self._source.site
        bounded = math.isfinite(threat.largest_eps) and not call.ambiguity
        heading = self._source.heading(
            norm=None if call.ambiguity else threat.norm,
            eps=threat.largest_eps if bounded else None,
            minimum_norm=threat.minimal,
            targeted=bool(call.goal and call.goal.targeted),
            on_target=options.target is not None,
            loss=", ".join(dict.fromkeys(loss.name for loss in call.losses)) or None,
            settings=dict(call.settings),
            inferred=list(call.inferred),
        )
        manner = options.early_stop, options.fix, options.probes, options.counters, options.reject
        key = EvaluationKey.of(heading, site=(site.path, site.line), model=model)
        key = replace(key, options=(*manner, options.thresholds))
        if isinstance(threat.eps, Tensor):  # one for each sample, so it differs between batches
            key = replace(key, eps=None)
        key, swept = self._staged(key, call)

        def make() -> Totals:
            self._history.evaluations.add(key)
            judged = state_of(options.target if heading.on_target else call.model.source)
            digest = stored_digest(judged, self._source.model_wrappers)
            named = replace(heading, model=digest, settings={**swept, **call.settings})
            return Totals(named, options.thresholds)

        return self._session.totals(key, make)

    def _staged(self, key: EvaluationKey, call: Call) -> tuple[EvaluationKey, dict[str, Scalar]]:
        """The key of the call's stage in a sweep, and the settings that tell that stage."""
        if not call.variables and not call.eps_observed:
            return replace(key, sweep_stage=(0, None)), {}
        sweep, threat = self._session.sweeps[key], call.threat
        stage = sweep.stage(tuple(call.variables.items()), self._inputs)
        bound = sweep.bound(threat.largest_eps, len(threat.clean)) if call.eps_observed else None
        swept = (dict(call.variables) if stage else {}) | ({"reached": bound} if bound else {})
        return replace(key, sweep_stage=(stage, bound)), swept
