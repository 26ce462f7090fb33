"""When an attack's result is scored on another model, that model is its target (I5)."""

import copy
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..adapters.handwritten.query import Query
from ..indicators import assessment
from ..indicators.defects import Dossier
from ..indicators.tally import Tally
from ..patching.case import Measured
from ..patching.identity import Fingerprint, model_id
from ..patching.session import LOCK, Session
from ..tracing.anatomy import dissect
from ..tracing.isolation import isolated
from ..tracing.model import Model
from ..tracing.run import Best
from ..tracing.threat import flat, precise

# Results wait this long, in tensor elements, for the program to score them.
_KEPT = 2**24
_COMPARED_FEATURES = 256


@dataclass
class _Result:
    call: Measured
    marks: Tensor  # some features of each row, as the model gets it
    weights: int
    targets: set[int] = field(default_factory=set)


def _marks(points: Tensor) -> Tensor:
    rows = flat(precise(points.detach()))
    return rows[:, :: rows.shape[1] // _COMPARED_FEATURES * 2 + 1].float().cpu()


class Transfers:
    def __init__(self, session: Session, measured: Callable[[Measured], None]) -> None:
        self._session, self._measured = session, measured
        self._results: deque[_Result] = deque()
        self._scored_at_home: set[int] = set()  # tallies

    def clear(self) -> None:
        self._results.clear()

    def remember(self, call: Measured) -> None:
        described = call.recorder.call
        if call.target is not None:
            return
        points = call.outcome.fix.points if call.fixed else call.returned.to(described.threat.clean)
        # A row that the attack left as it was says nothing: the program also scores clean inputs.
        points = points[flat(points != described.threat.clean).any(1)]
        points = described.to_user(points) if described.to_user else points
        if len(points):
            weights = Fingerprint.of(call.anatomy.weights()).digest
            self._results.append(_Result(call, _marks(points), weights))
        while sum(each.call.returned.numel() for each in list(self._results)[1:]) > _KEPT:
            self._results.popleft()

    def hear(self, query: Query) -> None:
        size = query.points[0].numel()
        waiting = [each for each in self._results if each.call.returned[0].numel() == size]
        marks = _marks(query.points[:: len(query.points) // 8 + 1]) if waiting else torch.empty(0)
        for result in reversed(waiting):  # a row that several attacks returned is the latest one's
            if not len(marks):
                break
            known = torch.cdist(marks, result.marks, math.inf).amin(1) <= 1e-6 * marks.abs().max()
            if known.any():
                marks = marks[~known]
                with result.call.unwatched():
                    self._scored(result, query)

    def _scored(self, result: _Result, query: Query) -> None:
        call, anatomy = result.call, dissect(query.network.parts)
        weights = Fingerprint.of(anatomy.weights()).digest
        attacked = {id(each) for each in call.anatomy.parameters()}
        trained_on = weights != result.weights and attacked & set(map(id, anatomy.parameters()))
        wraps = weights == result.weights and model_id(anatomy) != call.tally.heading.model
        if trained_on or weights in result.targets:
            return
        if weights == result.weights and not (wraps and self._differs(call, query)):
            self._scored_at_home.add(id(call.tally))
            call.tally.hidden = False
            return
        result.targets.add(weights)
        with LOCK, isolated(dissect((query.network.parts, call.recorder.call.model.source)), 0):
            self._transfer(call, query, model_id(anatomy))
        call.tally.hidden = id(call.tally) not in self._scored_at_home
        self._session.observer.after_call()

    def _target(self, call: Measured, query: Query) -> Model:
        described, shape, network = call.recorder.call, query.points.shape[1:], query.network

        def forward(points: Tensor) -> Tensor:
            points = described.to_user(points) if described.to_user else points
            return network(points.reshape(-1, *shape))

        return Model(forward, network.parts, query.points.device, len(query.points))

    def _differs(self, call: Measured, query: Query) -> bool:
        """The same weights may sit behind a defence, or behind a mere wrapper."""
        if call.tally.random_model:
            return False
        with isolated(dissect(query.network.parts), 0):
            scores = self._target(call, query).scores(call.returned[:8].to(query.points))
        own = call.outcome.returned_scores[:8].to(scores)
        return scores.shape != own.shape or not torch.allclose(scores, own, rtol=1e-2, atol=1e-2)

    def _transfer(self, call: Measured, query: Query, model: str) -> None:
        """The path is gone, so the candidates are the result and the attacked model's best."""
        target, source = self._target(call, query), call.tally
        recorder = copy.copy(call.recorder)
        assert recorder.goal is not None
        best = recorder.best
        rank = recorder.goal.rank(target.scores(best.points)).where(best.rank.isfinite(), math.inf)
        recorder.best = Best(best.points, rank, best.predicted)
        if recorder.call.threat.minimal:
            recorder.call = replace(recorder.call, keeps_successes=True)
        heading = replace(source.heading, on_target=True, model=model)
        heading = replace(heading, inferred=[*heading.inferred, "target"])
        exempt = {code: why for code, why in source.not_applicable.items() if code != "I5"}
        make = partial(Tally, heading, source.thresholds, source.advice, exempt)
        tally = self._session.tally((id(source), model), make)
        returned = call.outcome.fix.points if call.fixed else call.returned
        dossier = Dossier(None, fix=False)
        outcome = assessment.measure(tally, recorder, returned, target, call.anatomy, dossier)
        assessment.probe(tally, recorder, outcome, target)
        tally.defects |= source.defects
        self._measured(
            replace(call, tally=tally, recorder=recorder, outcome=outcome, target=target)
        )
