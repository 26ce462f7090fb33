"""What the program does with an attack's result: where it scores it, and what it scores instead."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from ..adapters.registry import model_wrappers
from ..core import state_of
from ..evaluation.identity import stored_digest, weights_digest
from ..evaluation.ledger import Ledger
from ..evaluation.measure import Measurement
from ..evaluation.session import Session
from ..evaluation.statements import TRANSCRIPT
from ..evaluation.totals import Totals
from ..handwritten import queries, scoring
from ..handwritten.matching import are_alike, is_same
from ..handwritten.query import Query
from ..handwritten.space import Space
from ..reporting import EvaluationKey, Finding
from . import otherwise
from .copies import Copy
from .otherwise import Otherwise
from .results import Result, Results, Rows
from .transfer import differs, target_of, transfer

_UNREAD = (
    "the program passes the attack's results to a model, and we did not see it get class scores"
)
_RECENT = 4
_DERIVED = 0.3  # a perturbation with this cosine to the attack's is made of it


class Scorings:
    """An evaluation is hidden while its results have only been scored in some other way."""

    def __init__(self, session: Session, measured: Callable[[Measurement], None]) -> None:
        self._session, self._measured = session, measured
        self.clear()

    def clear(self) -> None:
        self._results, self._at_home = Results(), set[Totals]()
        self._others: dict[Totals, list[Otherwise]] = {}  # by their sources
        self._targets: set[Totals] = set()  # the sources that have some
        self._changed: deque[tuple[Otherwise, Query]] = deque(maxlen=_RECENT)  # changed results
        self._refuted: set[Otherwise] = set()

    def remember(self, call: Measurement) -> None:
        if call.recording.call.stage is None:  # It is a library's.
            queries.note_streams()
            TRANSCRIPT.note_attack()
            ledger = call.totals.open_ledger()
            clean_scores = getattr(queries.current_listener(), "clean_scores", None)
            if clean_scores:
                clean = call.recording.call.threat.clean
                clean_scores.note_attacked(ledger, clean, call.recording.goal.classes)
        self.note_clean(call.recording.call.as_given(call.recording.call.threat.clean))
        if call.target is None:
            self._results.add(call, weights_digest(call.state))

    def note_clean(self, clean: Tensor, function: FrameType | None = None) -> None:
        for other, query in self._changed:
            if is_same(query.points, clean) or query.depth_of(function) is not None:
                self._refuted.add(other)
                self._show(other)
        self._changed.clear()

    def knows(self, query: Query) -> bool:
        return bool(self._results.among(query.points))

    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Returns whether it scores a result. Unless `exactly`, that may have been changed."""
        found, space = self._results.among(query.points), None
        known = {row for rows in found.values() for row in rows[1]}
        if (
            not exactly
            and len(known) < len(query.points)
            and (changed := self._copy(query, found, known))
        ):
            result, copy = changed
            if (space := copy.normalisation()) is None and not copy.is_tidied():
                return self._on_changed(result, query, copy)
            found = {result: copy.rows}
        is_scoring = False
        for result, rows in found.items():
            if result.is_scored_by(query):
                is_scoring = True
                with result.kept.context():
                    self._scored(result, query, rows, space)
            elif set(query.network.parts) & set(result.kept.state.modules):
                ledger = result.kept.totals.open_ledger()
                ledger.own_doubt = ledger.own_doubt or _UNREAD
        return is_scoring

    def _scored(self, result: Result, query: Query, rows: Rows, space: Space | None) -> None:
        call, state = result.kept, state_of(query.network.source)
        weights, attacked = weights_digest(state), set(map(id, call.state.parameters()))
        is_same_module = bool(attacked & set(map(id, state.parameters())))
        if is_same_module and weights_digest(call.state) != result.weights:
            if not query.takes_gradient and not result.is_scored:  # or else it is trained on
                finding = otherwise.REDRAWN if query.drawn else otherwise.OTHER_WEIGHTS
                self._count(result, query, rows, finding, True)
            return
        target = target_of(call.recording.call, query, space)
        digest = stored_digest(state, model_wrappers())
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
            source_rows = range(result.first, result.first + result.size)
            measured.totals.open_ledger(call.totals.open_ledger().samples_of(source_rows))
            self._measured(measured)
        totals, first = result.targets[weights, digest]
        ledger = totals.open_ledger()
        ledger.unattacked = call.totals.open_ledger().unattacked
        ledger.doubt = call.totals.open_ledger().doubt
        self._follow(ledger, first, result, query, rows)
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
        self._follow(source.open_ledger(), result.first, result, query, rows)
        self._update(source)

    def _follow(
        self,
        ledger: Ledger,
        first: int,
        result: Result,
        query: Query,
        rows: Rows,
        finding: Finding | None = None,
    ) -> None:
        """The result's rows begin at the ledger's `first`."""
        recording, device = result.kept.recording, query.scores.device
        goal = recording.goal.select(torch.tensor(rows[0]), device)
        scored = scoring.Scored(ledger, [first + row for row in rows[0]], rows[1], goal, finding)
        readout = recording.call.model.readout
        scoring.follow(scored, query, readout, self._session.observer.after_call)

    def _copy(
        self, query: Query, found: dict[Result, Rows], known: set[int]
    ) -> tuple[Result, Copy] | None:
        recent = self._results.recent()
        for result in found or recent:
            if result.is_scored_by(query):
                is_latest = result is recent[0] and result.kept.totals not in self._at_home
                copy = Copy.of(result, query, known, is_latest)
                if copy:
                    return result, copy
        return None

    def _on_changed(self, result: Result, query: Query, copy: Copy) -> bool:
        """Returns whether the query is surely made of the result."""
        call, rows = result.kept, copy.rows
        if distance := copy.distance_beyond_eps():
            eps = call.recording.call.threat.largest_eps
            self._count(result, query, rows, otherwise.beyond_eps(distance, eps), True)
        elif _repeats_a_part(result, query):
            self._note_at_home(result, query, rows)
        else:
            is_derived = (likeness := copy.likeness()) > _DERIVED
            if is_derived or call.totals not in self._at_home:
                other = self._count(result, query, rows, otherwise.DEFENDED, is_derived, likeness)
                self._changed.append((other, query))
            return is_derived
        return True

    def _count(
        self,
        result: Result,
        query: Query,
        rows: Rows,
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
        first = other.add_result(source, range(result.first, result.first + result.size), likeness)
        self._follow(other.scored, first, result, query, rows, finding)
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
            shown = sorted(changed, key=lambda each: (each.scored.rows, each.likeness))[-1:]
        is_drawn = any(each.finding is otherwise.REDRAWN for each in shown)
        is_hidden = is_drawn or (source not in self._at_home and (is_elsewhere or bool(shown)))
        before = source in hidden
        hidden.difference_update([source, *others])
        hidden.update([source] * is_hidden, (each for each in others if each not in shown))
        if tell and (before != is_hidden or is_elsewhere or source.ledger):
            self._session.observer.after_call()


def _repeats_a_part(result: Result, query: Query) -> bool:
    """Whether the program does outside what the attacked model does inside, such as a defence."""
    call, state = result.kept, state_of(query.network.parts)
    is_inner = len(state.layout) < len(state_of(call.recording.call.model.source).layout)
    is_alike = not call.fixed and are_alike(query.scores, call.outcome.returned_scores)
    return is_inner and is_alike and weights_digest(state) == result.weights
