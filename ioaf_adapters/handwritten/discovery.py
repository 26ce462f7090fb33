"""Follows one thread's model queries under `ioaf run`, and finds hand-written attacks among them.

A *query* is one forward pass of a model. Each query is offered to these in turn, until one takes
it:

1. The attack that is `InProgress`, if there is one.
2. The `EarlyQueries`, which are the first queries on some samples that may be under attack. The
   query shows that they are if it has moved along an earlier query's gradient, or goes on with a
   search that needs no gradient.
3. The `ScoringFollower`, if the query holds the results of an earlier attack.

Any other query begins new early queries if it takes a gradient, or if it tries a changed copy of
the query before it. Otherwise it is taken to score clean inputs. An input gradient that ends up in
no attack and no training goes to `Unaccounted`, which lists it in the report as not checked.

A query's *route* is the chain of source lines that led to it, and so is the same at each step of a
loop. An error of ours never reaches the program, unless the user has asked for `strict`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core import is_same, state_of
from ..core.restoring import restoring
from ..core.sample_identity import quick_digests
from ..evaluation.identity import call_site, weights_digest
from ..evaluation.options import Options
from ..evaluation.session import Session
from ..evaluation.statements import TRANSCRIPT
from ..evaluation.watched_call import WatchedCall
from ..reporting import describe_error
from . import following, scoring
from .attack import HandwrittenAttack
from .early_queries import EarlyQueries
from .in_progress import InProgress, ScoringFollower
from .matching import MatchedRows, is_near, match
from .observing import threads
from .observing.query import Frames, Query, user_frames
from .observing.returns import is_returning
from .observing.tap import QueryTap
from .origin import find_origin, label_options
from .results import arrays_in
from .skipped import CleanScores
from .unaccounted import CAPTURED, NOT_FOLLOWED, Unaccounted, source_at
from .unjudged import TokenAttacks


class Discovery:
    """Listens to one thread. `observing.tap.Listener` says when each `on_` method is called."""

    def __init__(self, session: Session, options: Options, scorings: ScoringFollower) -> None:
        self._session = session
        self._options = options
        self._scorings = scorings
        self.tap = QueryTap(self)
        self.unaccounted = Unaccounted(self._session, self._options)
        self._current = InProgress(self._scorings, self.unaccounted, fix=self._options.fix)
        self._tokens = TokenAttacks(self._session, self._options)
        self._early: EarlyQueries | None = None
        self._modules: Any = WeakIdKeyDictionary()  # These have been queried.
        self._early_weights = 0  # The model had this digest at the first of the early queries.
        self._unclaimed: Query | None = None  # This is the latest query, if nothing has taken it.
        self._attacked: set[int] = set()  # These are digests of all clean inputs so far.
        # This maps the route of a known attack's step to the depth of its frame in the stack.
        self._attack_depths: dict[int, int] = {}

    @property
    def clean_scores(self) -> CleanScores:
        return self._current.clean_scores

    @property
    def is_idle(self) -> bool:
        return self._early is None and self._current.is_empty and not self._scorings.has_results

    @property
    def has_margin(self) -> bool:
        return self._options.margin is not None

    @property
    def takes_unjudged(self) -> bool:
        attack = self._current.attack
        if attack and attack.value is None and attack.loop.first_query.of_classes:
            return not _includes(user_frames(), attack.loop.frame)
        early = self._early
        return not (early and early.differentiated and early.first.query.of_classes)

    def on_query(self, query: Query) -> None:
        with self._guarded():
            if not query.of_classes and not query.takes_gradient and not self._may_be_result(query):
                return
            self._note_model(query)
            outer_frame = self._current.outer_attack(query)
            if not self._current.continues(query) and not self._continues_early_queries(query):
                self._on_other_query(query, outer_frame)
            if not query.is_grad_enabled:  # No step is under way that could claim a gradient.
                self.unaccounted.flush()

    def on_backward(self, rows: int, inside: object = None) -> None:
        attack = self._current.attack
        if rows:
            frames = user_frames()
            if attack and attack.value is None and _includes(frames, attack.loop.frame):
                self.unaccounted.note_used(frames, inside)
            elif self._early and self._early.first.query.takes_gradient:
                self._early.other_gradients.append((frames, rows, inside))
            else:
                self.unaccounted.add_other(frames, rows, inside)
        self.unaccounted.count_pass()

    def on_captured_backward(self, rows: int) -> None:
        if rows:
            self.unaccounted.add(user_frames(), rows, CAPTURED)

    def on_return(self, frame: FrameType, value: Any) -> None:
        attack = self._current.attack
        may_have_scored = self._early is not None and frame in self._early.frames
        if attack and frame is attack.loop.frame and is_returning(frame):
            self.tap.flush()
            with self._guarded(), threads.paused():
                if self._current.attack is attack:
                    self._current.on_return(value)
                    may_have_scored = attack.returned is None
        elif self._early and value is not None and frame in self._early.frames:
            with threads.paused():
                self._early.returns[frame] = [values for _, values in arrays_in(value)]
        may_have_scored = may_have_scored or self._current.may_have_scored(frame)
        scoring.note_return(frame, value, may_have_scored=may_have_scored)

    def on_error(self, error: Exception) -> None:
        self._early = None
        self._current.drop()
        if self._options.strict:
            raise error
        WatchedCall(source_at(call_site()), self._session, self._options).fail(error)
        message = f"following a hand-written attack raised {describe_error(error)}"
        self._session.warn_once("discovery", message)

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None:
        """End what is in progress, while the model is still the attacked one.

        If an optimiser has `stepped`, the latest gradients were those of training.
        """
        self.tap.flush()
        if stepped:
            with restoring(), self._guarded(), threads.paused():
                self._end_early_queries(is_training=True)
                self.unaccounted.note_trained()
        self.finish()
        weights = list(weights)
        if weights:
            self._current.clean_scores = CleanScores()
        self._session.observer.before_change(weights)

    def finish(self, error: Exception | None = None) -> None:
        """End all that is in progress. With an `error`, the program has died of it."""
        self.tap.flush()
        with restoring(), self._guarded(), threads.paused():
            early = self._early
            if error and early and early.has_failed:
                self._begin_attack(early, early.first, early.first)
            self._end_early_queries()
            self._current.end(error)
            self._current.close_waiting()
            self._tokens.flush()
            self.unaccounted.flush()

    def interrupt(self) -> None:
        """End a program that was stopped. An attack that has not returned is left out."""
        self._early = None
        attack = self._current.attack
        if attack and (attack.value is None or attack.returns_gradient):
            self._current.drop()
        self.finish()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Keep our errors from the program, and then await returns if an attack may be running."""
        try:
            yield
        except Exception as error:
            self.on_error(error)
        finally:
            attack = self._current.attack
            is_running = attack is not None and attack.value is None
            may_be_step = self._early is not None and self._early.matches[-1].query.takes_gradient
            self.tap.returns.set_reason("attack", is_wanted=is_running or may_be_step)

    def _may_be_result(self, query: Query) -> bool:
        """Return whether a query with no gradient and no class scores has an attack's points."""
        early = self._early
        if early and not early.first.query.of_classes and query.output is not None:
            for matched in early.match_rows(query)[:1]:
                if following.followed_query(early, matched):
                    return True
        return self._current.may_hold_result(query)

    def _note_model(self, query: Query) -> None:
        module = query.network.parts[0]
        if isinstance(module, nn.Module) and module not in self._modules:
            self._modules[module] = True
            TRANSCRIPT.note_other_model()

    def _on_other_query(self, query: Query, outer_frame: FrameType | None) -> None:
        """Take a query that belongs neither to the attack in progress nor to the early queries."""
        is_scoring = self._current.closes_waiting(query)
        if not query.of_classes:
            if query.takes_gradient:
                self._begin_early_queries(query, outer_frame, may_be_clean=False)
            return
        if query.takes_gradient:
            is_scoring |= self._scorings.knows(query)
        else:
            is_scoring |= self._scorings.on_query(query)
        previous = self._unclaimed
        self._unclaimed = None
        if query.takes_gradient:
            self._begin_early_queries(query, outer_frame, may_be_clean=not is_scoring)
        elif is_scoring:
            return
        elif previous and _is_next_try(query, previous):
            self._begin_early_queries(query, outer_frame, may_be_clean=True)
        elif previous and self._continues_on_survivors(previous, query):
            return
        elif not _is_training(query):
            self.clean_scores.add(query, query.points, query.scores, label_options(query))
            self._unclaimed = query
            if previous is not None and is_same(query.points, previous.points):
                self._unclaimed = previous  # A further model has scored the same inputs.

    def _begin_early_queries(
        self, query: Query, outer_frame: FrameType | None, *, may_be_clean: bool
    ) -> None:
        """Trace the query to its clean inputs, and keep it as the first query on those.

        `outer_frame` is a function that is known to be part of the attack, if there is one.
        """
        origin = find_origin(query, self._attacked)
        if origin:
            early = EarlyQueries(origin, outer_frame)
            copies = early.match_rows(query) or early.as_given(query)
            if copies:
                self._early = early
                self._early_weights = weights_digest(state_of(query.network.parts))
                early.add(copies)
                if may_be_clean:
                    self._add_clean_scores(early, copies[0])
                return
        if query.takes_gradient:
            self.unaccounted.await_gradient(query)

    def _continues_on_survivors(self, start: Query, query: Query) -> bool:
        """Take a search that goes on with only the samples that its random start did not break."""
        if query.network.parts != start.network.parts or len(query.points) >= len(start.points):
            return False
        if query.points.shape[1:] != start.points.shape[1:]:
            return False
        rows = match(query.points, start.points)[0]
        if not _is_next_try(query, replace(start, points=start.points[rows])):
            return False
        self._begin_early_queries(start, outer_frame=None, may_be_clean=False)
        if self._early and is_same(self._early.origin.clean, start.points):
            self._early = None  # That query scored the clean inputs, and was no random start.
        return self._continues_early_queries(query)

    def _add_clean_scores(self, early: EarlyQueries, matched: MatchedRows) -> None:
        labels = early.origin.labels
        options = [replace(option, values=matched.of_samples(option.values)) for option in labels]
        self.clean_scores.add(
            matched.query, matched.of_samples(early.origin.clean), matched.scores, options
        )

    def _continues_early_queries(self, query: Query) -> bool:
        """Take the query if it is on the same samples. It may show that they are under attack."""
        early = self._early
        if early is None:
            return False
        first = early.first.query
        copies = early.match_rows(query)
        assumed_copies = copies or early.as_given(query)
        if assumed_copies:
            step = following.followed_query(early, assumed_copies[0])
            if step:
                self._begin_attack(early, step, assumed_copies[0])
                return self._current.take(query, assumed_copies)
        if query.points.shape[1:] != first.points.shape[1:] and early.is_within(query):
            return True  # The loss uses a further network, on features or at another size.
        if not copies or early.is_over(copies[0]):
            self._end_early_queries()
            return self._current.continues(query)
        early.add(copies)
        if not query.of_classes:
            return True
        if not early.differentiated and is_same(query.points, first.points):
            self._add_clean_scores(early, copies[0])
        if not query.takes_gradient:
            self._on_try(early, copies[0])
        return True

    def _on_try(self, early: EarlyQueries, matched: MatchedRows) -> None:
        """Take a further early query that has no gradient. It is part of a search, or a scoring."""
        frame = following.search_frame(early)
        is_known_route = matched.query.route in self._attack_depths
        if frame or (is_known_route and early.is_full and not early.differentiated):
            self._begin_attack(early, matched, matched, frame)
        elif not early.differentiated or early.repeats_known_points(matched):
            self._scorings.on_query(matched.query, exactly=not early.differentiated)

    def _begin_attack(
        self,
        early: EarlyQueries,
        step: MatchedRows,
        then: MatchedRows,
        frame: FrameType | None = None,
    ) -> None:
        """Turn the early queries into an attack, since the query `then` has followed the `step`."""
        self._early = None
        query = step.query
        if query.route in self._attack_depths and early.outer_frame is None:
            frame = query.frames[self._attack_depths[query.route]][0]
        frame = frame or early.attack_frame(step, then)
        self._attack_depths[query.route] = query.depth_of(frame) or 0
        self._attacked.update(quick_digests(early.origin.clean))
        function = frame if early.origin.was_given_to(frame) else None
        self._scorings.note_clean(early.origin.clean, function)
        self._account_for_gradients(early, frame)
        watching = self._session, self._options
        attack = HandwrittenAttack(early, (step, then), frame, watching, self._session.stated)
        self.unaccounted.withdraw(("idle", query.route))
        if frame in early.returns:
            attack.note_return(early.returns[frame])
        self._current.attack = attack

    def _account_for_gradients(self, early: EarlyQueries, attack: FrameType) -> None:
        """List the early gradients that were taken outside the attack's function."""
        self.unaccounted.withdraw(id(early.outer_frame))
        for matched in early.differentiated:
            if not _includes(matched.query.frames, attack):
                self.unaccounted.add(matched.query.frames, len(matched.points), NOT_FOLLOWED)
        for frames, rows, inside in early.other_gradients:
            if _includes(frames, attack):
                self.unaccounted.note_used(frames, inside)
            else:
                self.unaccounted.add_other(frames, rows, inside)

    def _end_early_queries(self, is_training: bool = False) -> None:
        """End early queries in which none has followed a gradient."""
        early = self._early
        self._early = None
        if early is None:
            return
        early.end()
        if self._begins_by_returned_step(early) or self._begins_by_known_route(early):
            return
        scored = [matched for matched in early.matches if not matched.query.backward.happened]
        for matched in scored:
            # A result may be scored with its graph.
            if matched.query.takes_gradient and matched.query.of_classes:
                self._scorings.on_query(matched.query)
        weights = weights_digest(state_of(early.first.query.network.parts))
        if is_training or weights != self._early_weights:
            return
        for frames, rows, inside in early.other_gradients:
            self.unaccounted.add_other(frames, rows, inside)
        if early.first.query.is_on_tokens:
            for matched in early.differentiated:
                self._tokens.add(matched.query)
            return
        is_idle = any(map(early.repeats_known_points, scored))
        latest_by_route = {matched.query.route: matched.query for matched in early.differentiated}
        for query in latest_by_route.values():
            self.unaccounted.add_unfollowed(query, len(early.origin.clean), is_idle=is_idle)

    def _begins_by_returned_step(self, early: EarlyQueries) -> bool:
        """Begin an attack if a function has returned a step along the gradient."""
        if not early.differentiated:
            return False
        returned = following.returned_step(early)
        if returned is None:
            return False
        self._begin_attack(early, early.first, *returned)
        last_step = early.matches.index(early.differentiated[-1])
        for later in early.matches[last_step + 1 :]:  # These may score a changed result.
            if not self._current.continues(later.query) and later.query.of_classes:
                self._scorings.on_query(later.query)
        return True

    def _begins_by_known_route(self, early: EarlyQueries) -> bool:
        """Begin an attack if the same lines were one on an earlier batch."""
        if early.outer_frame is not None:
            return False
        if not early.differentiated and not early.is_full:
            return False
        step = early.first if early.differentiated else early.matches[-2]
        if step.query.route not in self._attack_depths:
            return False
        self._begin_attack(early, step, early.matches[-1])
        return True


def _includes(frames: Frames, frame: FrameType | None) -> bool:
    return any(running is frame for running, _ in frames)


def _is_next_try(query: Query, earlier: Query) -> bool:
    """Return whether a search without gradients may have begun."""
    if query.network.parts != earlier.network.parts:
        return False
    return is_near(query.points, earlier.points) and not is_same(query.points, earlier.points)


def _is_training(query: Query) -> bool:
    model = query.network.parts[0]
    return isinstance(model, nn.Module) and model.training and query.is_grad_enabled
