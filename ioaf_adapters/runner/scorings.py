"""What the program does with an attack's result: where it scores it, and what it scores instead."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..adapters.registry import model_wrappers
from ..core import RESULT_TOLERANCE, Region, flat, precise, state_of
from ..evaluation.identity import stored_digest, weights_digest
from ..evaluation.measure import Measurement
from ..evaluation.session import Session
from ..evaluation.totals import Totals
from ..handwritten import queries
from ..handwritten.ensemble import Ensemble
from ..handwritten.matching import cosine, is_near, is_same, is_tidied, match
from ..handwritten.query import Query
from ..handwritten.space import Space, fitted
from ..reporting import EvaluationKey, Finding
from . import otherwise
from .otherwise import Otherwise
from .results import Result, Results, Rows
from .transfer import are_alike, differs, target_of, transfer

_DERIVED = 0.3  # a perturbation with this cosine to the attack's is made of it
_PROJECTED = 1e-4  # of the largest value
_FEW_SAMPLES = 3  # whose order says little


class Scorings:
    """An evaluation is hidden while its results have only been scored in some other way."""

    def __init__(self, session: Session, measured: Callable[[Measurement], None]) -> None:
        self._session, self._measured = session, measured
        self.clear()

    def clear(self) -> None:
        self._results, self._at_home = Results(), set[Totals]()
        self._others: dict[Totals, list[Otherwise]] = {}  # by their sources
        self._targets: set[Totals] = set()  # the sources that have some
        self._members: list[Query] = []  # of an attacked ensemble, whose others may follow
        self._changed: tuple[Otherwise, Tensor] | None = None  # the latest such query
        self._refuted: set[Otherwise] = set()

    def remember(self, call: Measurement) -> None:
        if call.recording.call.stage is None:
            queries.note_streams()
        self.note_clean(call.recording.call.as_given(call.recording.call.threat.clean))
        if call.target is None:
            self._results.add(call, weights_digest(call.state))

    def note_clean(self, clean: Tensor) -> None:
        changed, self._changed = self._changed, None
        if changed and is_same(changed[1], clean):
            self._refuted.add(changed[0])
            self._show(changed[0])

    def knows(self, query: Query) -> bool:
        return bool(self._results.among(query.points))

    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Returns whether it scores a result. Unless `exactly`, that may have been changed."""
        found = self._results.among(query.points)
        ensembles = (each.kept.recording.call.model.source for each in found)
        if ensemble := next(
            (it for it in ensembles if isinstance(it, Ensemble) and it.has(query)), None
        ):
            self._gather(ensemble, query)
            return True
        self.flush()
        is_whole = sum(len(rows[0]) for rows in found.values()) == len(query.points)
        if not is_whole and not exactly and self._is_changed_result(query, found):
            return True
        self._score(query, found)
        return bool(found)

    def flush(self) -> None:
        """Members of an ensemble that have scored its result alone are targets."""
        members, self._members = self._members, []
        for each in members:
            self._score(each, self._results.among(each.points))

    def _gather(self, ensemble: Ensemble, query: Query) -> None:
        if self._members and not is_same(self._members[0].points, query.points):
            self.flush()
        query.keep()
        self._members.append(query)
        if not (joined := ensemble.joined(self._members)):
            return
        if (together := ensemble.is_called_by(self._members)) is False:
            self.flush()
            return
        self._members = []
        for result, rows in self._results.among(joined.points).items():
            if together:
                self._note_at_home(result, joined, rows)
            else:
                self._count(result, joined, None, otherwise.COMBINED, True)

    def _score(self, query: Query, found: dict[Result, Rows], space: Space | None = None) -> None:
        for result, rows in found.items():
            if result.is_scored_by(query.scores):
                with result.kept.context():
                    self._scored(result, query, rows, space)

    def _scored(self, result: Result, query: Query, rows: Rows, space: Space | None) -> None:
        call, state = result.kept, state_of(query.network.parts)
        weights, attacked = weights_digest(state), set(map(id, call.state.parameters()))
        is_same_module = bool(attacked & set(map(id, state.parameters())))
        if weights != result.weights and is_same_module:
            if not query.takes_gradient and not result.is_scored:  # or else it is trained on
                finding = otherwise.REDRAWN if query.drawn else otherwise.OTHER_WEIGHTS
                self._count(result, query, rows, finding, True)
            return
        target, digest = (
            target_of(call.recording.call, query, space),
            stored_digest(state, model_wrappers()),
        )
        if weights == result.weights:
            is_plain = digest == call.totals.heading.model and not query.drawn and not space
            is_other = not is_plain and differs(call, target, state)
            if query.drawn and is_same_module and not call.totals.heading.random_model:
                watched = call.recording.call
                is_redrawn = (watched.rescore and watched.stage is not None) or (
                    is_other and self._is_attacked(call, query)
                )
                if self._count(result, query, rows, otherwise.REDRAWN, is_redrawn).is_certain:
                    return
            if not is_other:
                self._note_at_home(result, query, rows)
                return
        if (weights, digest) not in result.targets:
            is_incomplete = call.totals in self._results.incomplete
            measured = transfer(self._session, result.call, target, digest, is_incomplete)
            result.targets[weights, digest] = (
                measured.totals,
                len(measured.totals.samples) - result.size,
            )
            self._measured(measured)
        totals, first = result.targets[weights, digest]
        if totals.ledger and call.totals.ledger:
            totals.ledger.skipped = call.totals.ledger.skipped
        _note(totals, first, _robust(result, query, rows), rows, query)
        self._targets.add(call.totals)
        self._update(call.totals)

    @staticmethod
    def _is_attacked(call: Measurement, query: Query) -> bool:
        """Whether it is the attacked module itself, and no wrapper around it."""
        return all(any(part is each for each in call.state.modules) for part in query.network.parts)

    def _note_at_home(self, result: Result, query: Query, rows: Rows) -> None:
        source = result.kept.totals
        self._at_home.add(source)
        self._results.note_scored(result)
        _note(source, result.first, _robust(result, query, rows), rows, query)
        self._update(source)

    def _is_changed_result(self, query: Query, found: dict[Result, Rows]) -> bool:
        """Whether its rows are those of a recent result, in order, and changed."""
        for result in self._results.recent():
            if (
                len(query.points) % result.size
                or query.points[0].numel() != result.kept.points[0].numel()
            ):
                continue
            if not result.is_scored_by(query.scores):
                continue
            call, copies = result.call, len(query.points) // result.size
            watched = call.recording.call
            given, clean = (
                watched.as_given(it).to(query.points).reshape(-1, *query.points.shape[1:])
                for it in (call.points, watched.threat.clean)
            )
            samples, costs = match(query.points, given)
            first = samples.argsort(stable=True)[::copies]
            points, everyone = query.points[first], torch.arange(result.size, device=samples.device)
            if (
                not torch.equal(samples[first], everyone)
                or (costs > 1).any()
                or (copies == 1 and not torch.equal(first, everyone))
            ):
                continue
            if is_same(points, clean) or fitted(clean, points):
                return False
            known = {row for rows in found.values() for row in rows[1]}
            is_new = [
                row not in known and not is_same(points[at], clean[at])
                for at, row in enumerate(first.tolist())
            ]
            if not any(is_new) or (
                result.size < _FEW_SAMPLES
                and not is_near(points, given)
                and not fitted(given, points)
            ):
                continue
            self._on_changed(
                result, query, (samples.tolist(), list(range(len(samples)))), points, given, clean
            )
            return True
        return False

    def _on_changed(
        self, result: Result, query: Query, rows: Rows, points: Tensor, given: Tensor, clean: Tensor
    ) -> None:
        call, is_single = result.kept, len(query.points) == result.size
        threat, likeness = result.call.recording.call.threat, _likeness(points, given, clean)
        is_own = weights_digest(state_of(query.network.parts)) == result.weights
        if is_single and (space := fitted(given, points)):
            self._score(query, {result: rows}, space)
        elif is_single and (distance := _beyond_eps(result.call, points, given, clean)):
            self._count(
                result, query, rows, otherwise.beyond_eps(distance, threat.largest_eps), True
            )
        elif is_single and is_tidied(points, given, clean):
            self._score(query, {result: rows})
        elif (
            is_single
            and is_own
            and not call.fixed
            and are_alike(query.scores, call.outcome.returned_scores)
            and not _is_within(query, call)
        ):
            self._note_at_home(result, query, rows)  # the attacked model has this step inside it
        else:
            other = self._count(
                result, query, rows, otherwise.DEFENDED, likeness > _DERIVED, likeness
            )
            self._changed = other, query.points.clone()

    def _count(
        self,
        result: Result,
        query: Query,
        rows: Rows | None,
        finding: Finding,
        is_certain: bool,
        likeness: float = 0,
    ) -> Otherwise:
        source = result.kept.totals
        is_drawn = finding is otherwise.REDRAWN  # and so each draw is an evaluation of its own
        place: Hashable = (query.place, finding.effect, None if is_drawn else source)
        key = EvaluationKey.of(source.heading, model=place, skipped_as=finding.code)
        key = replace(key, norm=None, settings=key.settings if is_drawn else frozenset())
        other = self._session.totals(key, partial(Otherwise, source, finding))
        assert isinstance(other, Otherwise)
        robust = _robust(result, query, rows) if rows else None
        if rows and robust is not None and len(rows[0]) < result.size:  # the others are the inputs
            unchanged = set(range(result.size)) - set(rows[0])
            robust += [bool(result.kept.outcome.correct[row] > 0.5) for row in unchanged]
        other.count(source, robust, len(robust) if robust else result.size, likeness)
        other.is_certain |= is_certain
        result.is_scored |= finding is otherwise.DEFENDED
        if other not in (known := self._others.setdefault(source, [])):
            known.append(other)
        self._show(other)
        return other

    def _show(self, other: Otherwise) -> None:
        for source in other.sources:
            self._update(source, False)
        self._session.observer.after_call()

    def _update(self, source: Totals, tell: bool = True) -> None:
        """Of the changed copies of a result that is never scored itself, the likeliest counts."""
        others, hidden = self._others.get(source, []), self._session.hidden
        possible = [each for each in others if each not in self._refuted]
        shown = [each for each in possible if each.is_certain]
        is_elsewhere = source in self._targets
        if not shown and not is_elsewhere and source not in self._at_home:
            changed = (each for each in possible if each.finding is otherwise.DEFENDED)
            shown = sorted(changed, key=lambda each: each.likeness)[-1:]
        is_drawn = any(each.finding is otherwise.REDRAWN for each in shown)
        is_hidden = is_drawn or (source not in self._at_home and (is_elsewhere or bool(shown)))
        before = source in hidden
        hidden.difference_update([source, *others])
        hidden.update([source] * is_hidden, (each for each in others if each not in shown))
        if tell and (before != is_hidden or is_elsewhere or source.ledger):
            self._session.observer.after_call()


def _robust(result: Result, query: Query, rows: Rows) -> list[bool] | None:
    goal, device = result.kept.recording.goal, query.scores.device
    if int(goal.labels.max()) >= query.scores.shape[1]:
        return None
    samples, own = (torch.tensor(each, device=device) for each in rows)
    flags: list[bool] = (goal.select(samples, device).rank(query.scores[own]) >= 0).tolist()
    return flags


def _note(totals: Totals, first: int, robust: list[bool] | None, rows: Rows, query: Query) -> None:
    if totals.ledger and robust is not None:
        totals.ledger.note_scored([first + each for each in rows[0]], robust, query.place)


def _is_within(query: Query, call: Measurement) -> bool:
    """Whether the query went to all of the attacked model, and not to a part of it."""
    return len(state_of(query.network.parts).layout) >= len(
        state_of(call.recording.call.model.source).layout
    )


def _likeness(points: Tensor, result: Tensor, clean: Tensor) -> float:
    """The cosine of the two perturbations, less what clipping at the box gives any two."""
    level = flat(precise(clean)) - clean.float().mean()

    def own(each: Tensor) -> Tensor:
        change = flat(precise(each - clean)).nan_to_num(0, 0, 0)
        return change - change.mean() - level * (change * level).sum() / level.square().sum()

    return cosine(own(points), own(result))


def _beyond_eps(call: Measurement, points: Tensor, result: Tensor, clean: Tensor) -> float | None:
    """The largest distance, if the result is these points, projected into its ball."""
    watched = call.recording.call
    threat, space = watched.threat, fitted(watched.threat.clean, clean.to(watched.threat.clean))
    if not watched.has_ball or not space or is_tidied(points, result, clean):
        return None
    region, own = Region(threat, RESULT_TOLERANCE), space.from_model(points.to(threat.clean))
    ours, theirs = (flat(precise(each - threat.clean)) for each in (call.points, own))
    is_parallel = torch.cosine_similarity(ours, theirs, eps=1e-30) > 1 - _PROJECTED
    is_clipped = flat((threat.project(own) - call.points).abs()).amax(1) <= _PROJECTED * threat.span
    is_far = ~region.in_ball(own) & region.in_ball(call.points)
    is_projected = is_far.any() and (is_parallel | is_clipped).all()
    return float(region.distance(own).max()) if is_projected else None
