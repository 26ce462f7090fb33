"""Sees the program score an attack's results, and decides which evaluation that belongs to.

A query that holds a result scores it in one of three ways:

- On the attacked model. That gives the attack's own evaluation its accuracy.
- On another model, which is then the target of an evaluation of its own (see `transfer`).
- After a change that we cannot replay, such as a defence outside any module (see `otherwise`).

An evaluation is hidden while its results have been scored in the last two ways only.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from ..adapters.registry import model_wrappers
from ..core import CPU, Model, is_same, state_of
from ..evaluation.identity import stored_digest, weights_digest
from ..evaluation.ledger import Ledger
from ..evaluation.measure import Measurement
from ..evaluation.session import Session
from ..evaluation.statements import TRANSCRIPT
from ..evaluation.totals import Totals
from ..handwritten import scoring
from ..handwritten.matching import are_alike
from ..handwritten.observing import queries, threads
from ..handwritten.observing.query import Query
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
_RECENT = 4  # So many scorings of changed results may still turn out to be of clean inputs.
_DERIVED = 0.3  # A perturbation with this cosine to the attack's is made from it.


class Scorings:
    def __init__(self, session: Session, on_measured: Callable[[Measurement], None]) -> None:
        """`on_measured` is given each call that we measure on a target."""
        self._session = session
        self._on_measured = on_measured
        self.clear()

    def clear(self) -> None:
        self._results = Results()
        self._scored_plainly: set[Totals] = set()  # The attacked model has scored their results.
        self._transferred: set[Totals] = set()  # Another model has.
        self._others: dict[Totals, list[Otherwise]] = {}  # They are keyed by their sources.
        self._recently_changed: deque[tuple[Otherwise, Query]] = deque(maxlen=_RECENT)
        self._refuted: set[Otherwise] = set()

    @property
    def has_results(self) -> bool:
        return bool(self._results)

    def remember(self, call: Measurement) -> None:
        """Keep the result of a call that has just been measured."""
        watched = call.recording.call
        if watched.stage is None:  # It is a library's attack. A hand-written one does this itself.
            threads.note_streams()
            TRANSCRIPT.note_attack()
            ledger = call.totals.open_ledger()
            clean_scores = getattr(queries.current_listener(), "clean_scores", None)
            if clean_scores:
                clean_scores.note_attacked(
                    ledger, watched.threat.clean, call.recording.goal.classes
                )
        self.note_clean(watched.as_given(watched.threat.clean))
        if call.target is None:
            self._results.add(call, weights_digest(call.state))

    def note_clean(self, clean: Tensor, function: FrameType | None = None) -> None:
        """These inputs are being attacked. No query of them, or by this function, was a scoring."""
        for other, query in self._recently_changed:
            if is_same(query.points, clean) or query.depth_of(function) is not None:
                self._refuted.add(other)
                self._refresh(*other.sources)
        self._recently_changed.clear()

    def knows(self, query: Query) -> bool:
        return bool(self._results.among(query.points))

    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Return whether the query scores a result. Unless `exactly`, a changed copy counts too."""
        rows_by_result = self._results.among(query.points)
        space = None
        changed = None if exactly else self._changed_copy(query, rows_by_result)
        if changed:
            result, copy = changed
            space = copy.normalisation()
            if space is None and not copy.is_tidied():
                return self._on_changed(result, query, copy)
            rows_by_result = {result: copy.rows}
        is_scoring = False
        for result, rows in rows_by_result.items():
            if result.is_scored_by(query):
                is_scoring = True
                with result.kept.context(), threads.thread.latest_passes.protected():
                    self._on_unchanged(result, query, rows, space)
            elif set(query.network.parts) & set(result.kept.state.modules):
                ledger = result.kept.totals.open_ledger()
                ledger.why_not_ours = ledger.why_not_ours or _UNREAD
        return is_scoring

    def _changed_copy(
        self, query: Query, rows_by_result: dict[Result, Rows]
    ) -> tuple[Result, Copy] | None:
        """Find the result that the query's unknown rows are changed copies of."""
        known = {row for rows in rows_by_result.values() for row in rows.of_query}
        if len(known) == len(query.points):
            return None
        recent = self._results.recent()
        for result in rows_by_result or recent:
            if result.is_scored_by(query):
                is_due = result is recent[0] and result.kept.totals not in self._scored_plainly
                copy = Copy.of(result, query, known, is_due)
                if copy:
                    return result, copy
        return None

    def _on_unchanged(self, result: Result, query: Query, rows: Rows, space: Space | None) -> None:
        """Take a query of the result itself, which the program may have normalised."""
        call = result.kept
        state = state_of(query.network.source)
        attacked = set(map(id, call.state.parameters()))
        is_same_module = not attacked.isdisjoint(map(id, state.parameters()))
        if is_same_module and weights_digest(call.state) != result.weights:
            is_trained_on = query.takes_gradient or result.is_scored
            if not is_trained_on:
                finding = otherwise.REDRAWN if query.drawn else otherwise.OTHER_WEIGHTS
                self._add_otherwise(result, query, rows, finding, is_certain=True)
            return
        watched = call.recording.call
        target = target_of(watched, query, space)
        weights = weights_digest(state)
        digest = stored_digest(state, model_wrappers())
        if weights == result.weights:
            is_plain = digest == call.totals.heading.model and not query.drawn and not space
            is_other = not is_plain and differs(call, target, state)
            if query.drawn and is_same_module and not call.totals.heading.random_model:
                is_redrawn = watched.rescore and watched.stage is not None
                is_redrawn = is_redrawn or (is_other and _is_attacked_module(call, query))
                other = self._add_otherwise(result, query, rows, otherwise.REDRAWN, is_redrawn)
                if other.is_certain:
                    return
            if not is_other:
                self._on_attacked_model(result, query, rows)
                return
        if (weights, digest) not in result.targets:
            result.targets[weights, digest] = self._measure_on(target, digest, result)
        totals, first_row = result.targets[weights, digest]
        ledger = totals.open_ledger()
        source_ledger = call.totals.open_ledger()
        ledger.unattacked = source_ledger.unattacked
        ledger.why_no_accuracy = source_ledger.why_no_accuracy
        ledger.why_not_ours = source_ledger.why_not_ours
        self._follow(ledger, first_row, result, query, rows)
        self._transferred.add(call.totals)
        self._refresh(call.totals)

    def _measure_on(self, target: Model, digest: str, result: Result) -> tuple[Totals, int]:
        """Return the target's evaluation, and the row at which the result begins there."""
        source = result.kept.totals
        is_incomplete = source in self._results.incomplete
        measured = transfer(self._session, result.call, target, digest, is_incomplete)
        measured.totals.open_ledger(source.open_ledger().samples_of(result.ledger_rows))
        self._on_measured(measured)
        return measured.totals, len(measured.totals.samples) - result.size

    def _on_attacked_model(self, result: Result, query: Query, rows: Rows) -> None:
        source = result.kept.totals
        self._scored_plainly.add(source)
        self._results.note_scored(result)
        self._follow(source.open_ledger(), result.first_row, result, query, rows)
        self._refresh(source)

    def _on_changed(self, result: Result, query: Query, copy: Copy) -> bool:
        """Take a query of a changed copy. Return whether it is surely made from the result."""
        call = result.kept
        distance = copy.distance_beyond_eps()
        if distance:
            finding = otherwise.beyond_eps(distance, call.recording.call.threat.largest_eps)
            self._add_otherwise(result, query, copy.rows, finding, is_certain=True)
            return True
        if _repeats_a_part(result, query):
            self._on_attacked_model(result, query, copy.rows)
            return True
        likeness = copy.likeness()
        is_derived = likeness > _DERIVED
        if is_derived or call.totals not in self._scored_plainly:
            finding = otherwise.DEFENDED
            other = self._add_otherwise(result, query, copy.rows, finding, is_derived, likeness)
            self._recently_changed.append((other, query))
        return is_derived

    def _add_otherwise(
        self,
        result: Result,
        query: Query,
        rows: Rows,
        finding: Finding,
        is_certain: bool,
        likeness: float = 0,
    ) -> Otherwise:
        """Add the query to the evaluation of what this line scores in place of the results."""
        source = result.kept.totals
        key = replace(EvaluationKey.of(source.heading, skipped_as=finding.code), norm=None)
        if finding is otherwise.REDRAWN:  # Each draw is a source of its own, so we join them.
            key = replace(key, model=(query.route, finding.effect, None))
        else:
            key = replace(key, model=(query.route, finding.effect, source), settings=frozenset())
        other = self._session.totals(key, partial(Otherwise, source, finding))
        assert isinstance(other, Otherwise)
        first_row = other.add_result(source, result.ledger_rows, likeness)
        self._follow(other.scored, first_row, result, query, rows, finding)
        other.is_certain |= is_certain
        result.is_scored |= finding is otherwise.DEFENDED
        others = self._others.setdefault(source, [])
        if other not in others:
            others.append(other)
        self._refresh(*other.sources)
        return other

    def _follow(
        self,
        ledger: Ledger,
        first_row: int,
        result: Result,
        query: Query,
        rows: Rows,
        finding: Finding | None = None,
    ) -> None:
        """Tell the ledger, where the result begins at `first_row`, what becomes of the scores."""
        recording = result.kept.recording
        goal = recording.goal.select(torch.tensor(rows.of_result, device=CPU), query.scores.device)
        ledger_rows = [first_row + row for row in rows.of_result]
        scored = scoring.Scored(ledger, ledger_rows, rows.of_query, goal, finding)
        scoring.follow(
            scored, query, recording.call.model.readout, self._session.observer.after_call
        )

    def _refresh(self, *sources: Totals) -> None:
        for source in sources:
            self._choose_shown(source)
        self._session.observer.after_call()

    def _choose_shown(self, source: Totals) -> None:
        """Decide which of an attack's evaluations the report shows.

        Of the changed copies of a result that is never scored itself, it shows the likeliest.
        """
        others = self._others.get(source, [])
        possible = [other for other in others if other not in self._refuted]
        shown = [other for other in possible if other.is_certain]
        is_plain = source in self._scored_plainly
        is_transferred = source in self._transferred
        if not shown and not is_plain and not is_transferred:
            changed = [other for other in possible if other.finding is otherwise.DEFENDED]
            shown = sorted(changed, key=lambda other: (other.scored.rows, other.likeness))[-1:]
        hidden = self._session.hidden
        hidden.difference_update([source, *shown])
        hidden.update(other for other in others if other not in shown)
        is_redrawn = any(other.finding is otherwise.REDRAWN for other in shown)
        if is_redrawn or (not is_plain and (is_transferred or shown)):
            hidden.add(source)


def _is_attacked_module(call: Measurement, query: Query) -> bool:
    """Return whether the query is of the attacked module itself, and of no wrapper around it."""
    attacked = set(map(id, call.state.modules))
    return attacked.issuperset(map(id, query.network.parts))


def _repeats_a_part(result: Result, query: Query) -> bool:
    """Return whether the program does outside what the attacked model does inside, as a defence."""
    call = result.kept
    state = state_of(query.network.parts)
    is_inner = len(state.layout) < len(state_of(call.recording.call.model.source).layout)
    is_alike = not call.fixed and are_alike(query.scores, call.outcome.returned_scores)
    return is_inner and is_alike and weights_digest(state) == result.weights
