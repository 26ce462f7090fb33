"""Sees the program score an attack's results, and decides which evaluation that belongs to.

Under `ioaf run`, each model query that is no part of an attack comes here. If it holds a result
(see `results.py` and `copies.py`), it scores that result in one of three ways:

- On the attacked model. That gives the attack's own evaluation its accuracy.
- On another model, which is then the target of an evaluation of its own (see `transfer.py`).
- After a change that we cannot replay, such as a defence outside any module (see `otherwise.py`).

In each case, `handwritten/scoring.py` then follows the query's scores to the program's comparison
with the labels, and writes the outcome into that evaluation's ledger.

The attack's own evaluation is called the source of the other two kinds. It is hidden from the
report while its results have been scored in the last two ways only. That of an attack in
TensorFlow 2 or JAX is never hidden, since we would not see the first way there.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from ..evaluation.statements import TRANSCRIPT, Moment
from ..evaluation.totals import Totals
from ..handwritten import scoring
from ..handwritten.matching import are_alike
from ..handwritten.observing import queries, threads
from ..handwritten.observing.query import Query
from ..handwritten.space import InputSpace
from ..reporting import EvaluationKey, Finding
from .copies import ChangedCopy
from .otherwise import DEFENDED, OTHER_WEIGHTS, REDRAWN, ScoredOtherwise, beyond_eps
from .results import KeptResult, KeptResults, RowPairs
from .transfer import measure_on_target, model_of_query, scores_differently

_NO_CLASS_SCORES = (
    "the program passes the attack's results to a model, and we did not see it get class scores"
)
# This many of the latest scorings of changed copies may still turn out to be of clean inputs.
_MOST_REFUTABLE = 4
_DERIVED_LIKENESS = 0.3  # A perturbation with this cosine to the attack's is made from it.


@dataclass(frozen=True)
class _ResultInQuery:
    """A query of the program holds these rows of a result."""

    result: KeptResult
    query: Query
    rows: RowPairs

    @property
    def source(self) -> Totals:
        """Return the evaluation of the attack that made the result."""
        return self.result.call.totals


class ScoringWatcher:
    """Follows the results of all attacks in one process.

    `on_measured` is given each call that we measure on a target.
    """

    def __init__(self, session: Session, on_measured: Callable[[Measurement], None]) -> None:
        self._session = session
        self._on_measured = on_measured
        self.clear()

    def clear(self) -> None:
        """Forget all results, as a forked child does."""
        self._results = KeptResults()
        # These three say in which ways the results of each source have been scored.
        self._scored_on_attacked_model: set[Totals] = set()
        self._scored_on_target: set[Totals] = set()
        self._scored_otherwise: dict[Totals, list[ScoredOtherwise]] = {}
        self._refutable: deque[tuple[ScoredOtherwise, Query]] = deque(maxlen=_MOST_REFUTABLE)
        self._refuted: set[ScoredOtherwise] = set()

    @property
    def has_results(self) -> bool:
        """Return whether any result is kept, so that a query may score one."""
        return bool(self._results)

    def remember(self, call: Measurement) -> None:
        """Keep the result of a call that has just been measured."""
        attack_call = call.recording.call
        clean = attack_call.threat.clean
        if attack_call.threat.references:  # We follow only how class scores are counted.
            return
        if attack_call.stage is None:  # It is a library's. A hand-written attack does this itself.
            threads.note_streams()
            TRANSCRIPT.note_attack()
            ledger = call.totals.open_ledger()
            if attack_call.model.backend:  # We see no pass of the program in that framework.
                ledger.note_unobserved(Moment(TRANSCRIPT.position, frames=frozenset()))
                self._scored_on_attacked_model.add(call.totals)
            clean_scores = getattr(queries.current_listener(), "clean_scores", None)
            if clean_scores:
                clean_scores.note_attacked(ledger, clean, call.recording.goal.classes)
        self.note_clean(attack_call.as_given(clean))
        if call.target is None:
            self._results.add(call, weights_digest(call.state))

    def note_clean(self, clean: Tensor, function: FrameType | None = None) -> None:
        """Note that these inputs are being attacked, by this function if it is known.

        A recent query of these inputs, or from within that function, then scored no changed copy.
        """
        for scored_otherwise, query in self._refutable:
            if is_same(query.points, clean) or query.depth_of(function) is not None:
                self._refuted.add(scored_otherwise)
                self._update_report(*scored_otherwise.sources)
        self._refutable.clear()

    def knows(self, query: Query) -> bool:
        """Return whether the query holds any row of a result, unchanged."""
        return bool(self._results.among(query.points))

    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Take a query of the program, and return whether it scores a result.

        Unless `exactly` is set, a changed copy of a result counts too.
        """
        rows_by_result = self._results.among(query.points)
        space = None
        changed = None if exactly else self._find_changed_copy(query, rows_by_result)
        if changed:
            result, copy = changed
            space = copy.normalisation()
            if space is None and not copy.is_clipped_or_rounded():
                return self._on_changed_copy(_ResultInQuery(result, query, copy.rows), copy)
            rows_by_result = {result: copy.rows}

        is_scoring = False
        for result, rows in rows_by_result.items():
            if result.may_be_scored_by(query):
                is_scoring = True
                with result.call.context(), threads.thread.latest_passes.protected():
                    self._on_result(_ResultInQuery(result, query, rows), space)
            elif set(query.network.parts) & set(result.call.state.modules):
                ledger = result.call.totals.open_ledger()
                if not ledger.why_not_ours:
                    ledger.why_not_ours = _NO_CLASS_SCORES
        return is_scoring

    def _find_changed_copy(
        self, query: Query, rows_by_result: dict[KeptResult, RowPairs]
    ) -> tuple[KeptResult, ChangedCopy] | None:
        """Find the result that the query's unknown rows are changed copies of."""
        known_rows = {row for rows in rows_by_result.values() for row in rows.of_query}
        if len(known_rows) == len(query.points):
            return None
        recent = self._results.recent()
        candidates = list(rows_by_result) if rows_by_result else recent
        for result in candidates:
            if not result.may_be_scored_by(query):
                continue
            is_latest = result is recent[0]
            is_due = is_latest and result.call.totals not in self._scored_on_attacked_model
            copy = ChangedCopy.of(result, query, known_rows, is_due=is_due)
            if copy:
                return result, copy
        return None

    def _on_result(self, seen: _ResultInQuery, space: InputSpace | None) -> None:
        """Take a query of the result itself, which the program may have normalised into `space`."""
        result = seen.result
        query = seen.query
        call = result.call
        state = state_of(query.network.source)
        attacked_weights = set(map(id, call.state.parameters()))
        shares_weights = not attacked_weights.isdisjoint(map(id, state.parameters()))
        if shares_weights and weights_digest(call.state) != result.weights_digest:
            self._on_changed_weights(seen)
            return

        model = model_of_query(call.recording.call, query, space)
        weights = weights_digest(state)
        digest = stored_digest(state, model_wrappers())
        if weights != result.weights_digest:
            self._on_target(seen, model, weights, digest)
            return

        is_surely_same = digest == seen.source.heading.model and not query.drawn and not space
        is_other_model = not is_surely_same and scores_differently(call, model, state)
        if query.drawn and shares_weights and not seen.source.heading.random_model:
            # The program has drawn random numbers before this pass, and perhaps a new model.
            is_certain = _is_surely_redrawn(seen, scores_differ=is_other_model)
            redrawn = self._on_scored_otherwise(seen, REDRAWN, is_certain=is_certain)
            if redrawn.is_certain:
                return
        if is_other_model:
            self._on_target(seen, model, weights, digest)
        else:
            self._on_attacked_model(seen)

    def _on_changed_weights(self, seen: _ResultInQuery) -> None:
        """Take a query of the attacked module, whose weights have changed since the attack."""
        is_trained_on = seen.query.takes_gradient or seen.result.is_scored
        if not is_trained_on:
            finding = REDRAWN if seen.query.drawn else OTHER_WEIGHTS
            self._on_scored_otherwise(seen, finding, is_certain=True)

    def _on_changed_copy(self, seen: _ResultInQuery, copy: ChangedCopy) -> bool:
        """Take a query of a changed copy. Return whether it is surely made from the result."""
        distance = copy.distance_beyond_eps()
        if distance:
            eps = seen.result.call.recording.call.threat.largest_eps
            self._on_scored_otherwise(seen, beyond_eps(distance, eps), is_certain=True)
            return True
        if _applies_the_models_own_defence(seen):
            self._on_attacked_model(seen)
            return True
        likeness = copy.likeness()
        is_derived = likeness > _DERIVED_LIKENESS
        if is_derived or seen.source not in self._scored_on_attacked_model:
            defended = self._on_scored_otherwise(
                seen, DEFENDED, is_certain=is_derived, likeness=likeness
            )
            self._refutable.append((defended, seen.query))
        return is_derived

    def _on_attacked_model(self, seen: _ResultInQuery) -> None:
        self._scored_on_attacked_model.add(seen.source)
        self._results.note_scored(seen.result)
        self._follow_scores(seen, seen.source.open_ledger(), seen.result.first_row)
        self._update_report(seen.source)

    def _on_target(self, seen: _ResultInQuery, target: Model, weights: int, digest: str) -> None:
        """Take a query of another model, which is known by its two digests."""
        targets = seen.result.targets
        if (weights, digest) not in targets:
            targets[weights, digest] = self._measure_on(target, digest, seen.result)
        totals, first_row = targets[weights, digest]

        ledger = totals.open_ledger()
        source_ledger = seen.source.open_ledger()
        ledger.unattacked = source_ledger.unattacked
        ledger.why_no_accuracy = source_ledger.why_no_accuracy
        ledger.why_not_ours = source_ledger.why_not_ours
        self._follow_scores(seen, ledger, first_row)
        self._scored_on_target.add(seen.source)
        self._update_report(seen.source)

    def _measure_on(self, target: Model, digest: str, result: KeptResult) -> tuple[Totals, int]:
        """Return the target's evaluation, and the row at which the result begins there."""
        source = result.call.totals
        has_lost_results = source in self._results.incomplete
        measured = measure_on_target(
            self._session, result.on_device(), target, digest, has_lost_results=has_lost_results
        )
        sample_keys = source.open_ledger().samples_of(result.ledger_rows)
        measured.totals.open_ledger(sample_keys)
        self._on_measured(measured)
        return measured.totals, len(measured.totals.samples) - result.size

    def _on_scored_otherwise(
        self, seen: _ResultInQuery, finding: Finding, *, is_certain: bool, likeness: float = 0
    ) -> ScoredOtherwise:
        """Add the query to the evaluation of what its line scores in place of the results."""
        source = seen.source
        key = _key_of_scored_otherwise(seen, finding)
        evaluation = self._session.totals(key, partial(ScoredOtherwise, source, finding))
        assert isinstance(evaluation, ScoredOtherwise)
        first_row = evaluation.add_result(source, seen.result.ledger_rows, likeness)
        self._follow_scores(seen, evaluation.scored, first_row, finding)
        evaluation.is_certain |= is_certain
        if finding is DEFENDED:
            seen.result.is_scored = True

        of_this_source = self._scored_otherwise.setdefault(source, [])
        if evaluation not in of_this_source:
            of_this_source.append(evaluation)
        self._update_report(*evaluation.sources)
        return evaluation

    def _follow_scores(
        self, seen: _ResultInQuery, ledger: Ledger, first_row: int, finding: Finding | None = None
    ) -> None:
        """Tell the ledger, where the result begins at `first_row`, what becomes of the scores."""
        recording = seen.result.call.recording
        samples = torch.tensor(seen.rows.of_result, device=CPU)
        goal = recording.goal.select(samples, seen.query.scores.device)
        ledger_rows = [first_row + row for row in seen.rows.of_result]
        scored = scoring.Scored(ledger, ledger_rows, seen.rows.of_query, goal, finding)
        readout = recording.call.model.readout
        scoring.follow(scored, seen.query, readout, self._session.observer.after_call)

    def _update_report(self, *sources: Totals) -> None:
        for source in sources:
            self._choose_shown(source)
        self._session.observer.after_call()

    def _choose_shown(self, source: Totals) -> None:
        """Decide whether the report shows the source, and which of its `ScoredOtherwise`."""
        candidates = self._scored_otherwise.get(source, [])
        possible = [candidate for candidate in candidates if candidate not in self._refuted]
        shown = [candidate for candidate in possible if candidate.is_certain]
        is_scored_plainly = source in self._scored_on_attacked_model
        is_transferred = source in self._scored_on_target
        if not shown and not is_scored_plainly and not is_transferred:
            # The result itself is never scored, so we show the likeliest of its changed copies.
            defended = [candidate for candidate in possible if candidate.finding is DEFENDED]
            defended.sort(key=lambda candidate: (candidate.scored.rows, candidate.likeness))
            shown = defended[-1:]

        hidden = self._session.hidden
        hidden.difference_update([source, *shown])
        hidden.update(candidate for candidate in candidates if candidate not in shown)
        is_redrawn = any(candidate.finding is REDRAWN for candidate in shown)
        is_scored_only_elsewhere = not is_scored_plainly and (is_transferred or shown)
        if is_redrawn or is_scored_only_elsewhere:
            hidden.add(source)


def _key_of_scored_otherwise(seen: _ResultInQuery, finding: Finding) -> EvaluationKey:
    """Return a key in which the line of the query stands in for the model."""
    key = EvaluationKey.of(seen.source.heading, skipped_as=finding.code)
    line = seen.query.route
    if finding is REDRAWN:  # Each draw of the model is a source of its own, so we join them.
        return replace(key, norm=None, model=(line, finding.effect, None))
    return replace(key, norm=None, model=(line, finding.effect, seen.source), settings=frozenset())


def _is_surely_redrawn(seen: _ResultInQuery, *, scores_differ: bool) -> bool:
    """Return whether the program has surely drawn the attacked model anew since the attack."""
    call = seen.result.call
    attack_call = call.recording.call
    if attack_call.rescore and attack_call.stage is not None:
        return True  # The model's scores have changed since this hand-written attack's last step.
    # A wrapper around the attacked module would explain other scores as well.
    attacked_modules = set(map(id, call.state.modules))
    return scores_differ and attacked_modules.issuperset(map(id, seen.query.network.parts))


def _applies_the_models_own_defence(seen: _ResultInQuery) -> bool:
    """Return whether the program does by hand what the attacked model does inside.

    It then gives the changed result to an inner part of the model, and gets the same scores.
    """
    call = seen.result.call
    state = state_of(seen.query.network.parts)
    is_inner_part = len(state.layout) < len(state_of(call.recording.call.model.source).layout)
    has_same_scores = not call.fixed and are_alike(seen.query.scores, call.outcome.returned_scores)
    return is_inner_part and has_same_scores and weights_digest(state) == seen.result.weights_digest
