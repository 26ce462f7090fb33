"""Follows one thread's model queries, and finds the hand-written attacks among them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ..core import state_of
from ..evaluation.identity import call_site, weights_digest
from ..evaluation.options import Options
from ..evaluation.session import Session
from ..evaluation.watched_call import WatchedCall
from ..reporting import describe_error
from . import following, origin, queries, scoring
from .attack import HandwrittenAttack
from .holders import marks
from .in_progress import InProgress, Scorings
from .matching import Sighting, is_near, is_same, match
from .opening import Opening
from .query import Query, user_frames
from .results import arrays_in
from .returns import is_returning
from .skipped import CleanScores
from .unaccounted import NOT_FOLLOWED, Unaccounted, source_at


class Discovery:
    """Samples are in an `Opening` until their queries show an attack: then it is `InProgress`."""

    def __init__(self, session: Session, options: Options, scorings: Scorings) -> None:
        self._watching, self._scorings = (session, options), scorings
        self.tap = queries.Tap(self)
        self.forget()

    def forget(self) -> None:
        self.unaccounted = Unaccounted(*self._watching)
        self._current = InProgress(self._scorings, self.unaccounted, self._watching[1].fix)
        self._opening: Opening | None = None
        self._weights = 0  # a digest, when the opening began
        self._plain: Query | None = None  # the latest query that belonged to nothing
        self._clean: set[int] = set()  # the marks of all clean inputs
        self._depths: dict[int, int] = {}  # from the place of a step to its attack's function

    @property
    def clean_scores(self) -> CleanScores:
        return self._current.clean_scores

    def on_query(self, query: Query) -> None:
        with self._guarded():
            floor = self._current.outer_attack(query)
            if not self._current.continues(query) and not self._opens(query):
                self._begin(query, floor)
            if not query.is_grad_enabled:  # so no step is under way that could claim them
                self.unaccounted.flush()

    def on_backward(self, rows: int, inside: object = None) -> None:
        attack, opening = self._current.attack, self._opening
        frames = user_frames() if rows else ()
        if attack and attack.value is None and any(it is attack.loop.frame for it, _ in frames):
            self.unaccounted.note_used(frames, inside)
        elif rows and opening and opening.first.query.takes_gradient:
            opening.other_gradients.append((frames, rows, inside))
        elif rows:
            self.unaccounted.add_other(frames, rows, inside)
        self.unaccounted.count_pass()

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None:
        self.tap.flush()
        if stepped:
            with self._guarded(), queries.paused():
                self._end_opening(is_training=True)
                self.unaccounted.note_trained()
        self.finish()
        if weights := list(weights):
            self._current.clean_scores = CleanScores()
        self._watching[0].observer.before_change(weights)

    def finish(self, error: Exception | None = None) -> None:
        """End all that is in progress. With `error`, the program has died."""
        self.tap.flush()
        with self._guarded(), queries.paused():
            if error and (opening := self._opening) and opening.has_failed:
                self._confirm(opening, opening.first, opening.first)
            self._end_opening()
            self._current.end(error)
            self._current.close_parked()
            self.unaccounted.flush()

    def interrupt(self) -> None:
        """The program was stopped. An attack that has not returned is no finished call."""
        self._opening = None
        if (attack := self._current.attack) and attack.returned is None:
            self._current.drop()
        self.finish()

    def on_error(self, error: Exception) -> None:
        session, options = self._watching
        self._opening = None
        self._current.drop()
        if options.strict:
            raise error
        WatchedCall(source_at(call_site()), session, options).fail(error)
        message = f"following a hand-written attack raised {describe_error(error)}"
        session.warn_once("discovery", message)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.on_error(error)
        finally:
            attack, opening = self._current.attack, self._opening
            is_open = bool(opening and opening.queries[-1][0].query.takes_gradient)
            is_running = bool(attack and attack.value is None)
            self.tap.returns.await_them("attack", is_wanted=is_open or is_running)

    def _begin(self, query: Query, floor: FrameType | None) -> None:
        """Take a query that belongs to no attack in progress."""
        scores = self._scorings.knows if query.takes_gradient else self._scorings.on_query
        is_scoring = self._current.claims(query) | scores(query)
        plain, self._plain = self._plain, None
        if query.takes_gradient or (plain and not is_scoring and _is_next_try(query, plain)):
            self._open(query, floor, is_scoring)
        elif plain and not is_scoring and self._opens_at_start(plain, query):
            pass
        elif not is_scoring and not _is_training(query):
            self.clean_scores.add(query, query.points, query.scores, origin.label_options(query))
            # A further model may score the same points.
            self._plain = plain if plain and is_same(query.points, plain.points) else query

    def _open(self, query: Query, floor: FrameType | None, is_scoring: bool) -> None:
        opening = Opening(found, floor) if (found := origin.locate(query, self._clean)) else None
        if opening and (seen := opening.sight(query) or opening.as_given(query)):
            self._opening, self._weights = opening, weights_digest(state_of(query.network.parts))
            opening.add(seen)
            if not is_scoring:
                self._add_clean_scores(opening, seen[0])
        elif query.takes_gradient:
            self.unaccounted.await_gradient(query)

    def _opens_at_start(self, start: Query, query: Query) -> bool:
        """A search may go on with only those samples that its random start has not broken."""
        if query.network.parts != start.network.parts or len(query.points) >= len(start.points):
            return False
        if query.points.shape[1:] != start.points.shape[1:]:
            return False
        rows = match(query.points, start.points)[0]
        if not _is_next_try(query, replace(start, points=start.points[rows])):
            return False
        self._open(start, None, is_scoring=True)
        if self._opening and is_same(self._opening.origin.clean, start.points):
            self._opening = None
        return self._opens(query)

    def _add_clean_scores(self, opening: Opening, seen: Sighting) -> None:
        found = opening.origin
        options = [replace(each, values=seen.of_samples(each.values)) for each in found.labels]
        self.clean_scores.add(seen.query, seen.of_samples(found.clean), seen.scores, options)

    def _opens(self, query: Query) -> bool:
        """Whether the query is on the opening's samples. It may show that they are under attack."""
        if (opening := self._opening) is None:
            return False
        begun, found = opening.first.query, opening.sight(query)
        if (seen := found or opening.as_given(query)) and (
            step := following.followed(opening, seen[0])
        ):
            self._confirm(opening, step, seen[0])
            return self._current.take(query, seen)
        if query.points.shape[1:] != begun.points.shape[1:] and opening.is_within(query):
            return True  # a network that the loss uses, on features or at another size
        if not found or opening.is_over(found[0]):
            self._end_opening()
            return self._current.continues(query)
        opening.add(found)
        if not opening.differentiated and is_same(query.points, begun.points):
            self._add_clean_scores(opening, found[0])
        if not query.takes_gradient:
            self._on_try(opening, found[0])
        return True

    def _on_try(self, opening: Opening, seen: Sighting) -> None:
        """A further query that takes no gradient."""
        is_known = (
            opening.is_full and not opening.differentiated and seen.query.place in self._depths
        )
        if (frame := following.search_frame(opening)) or is_known:
            self._confirm(opening, seen, seen, frame)
        elif not opening.differentiated or opening.is_aside(seen):
            self._scorings.on_query(seen.query, exactly=not opening.differentiated)

    def _confirm(
        self, opening: Opening, step: Sighting, then: Sighting, frame: FrameType | None = None
    ) -> None:
        """The query `then` has followed the `step`."""
        query, unaccounted, self._opening = step.query, self.unaccounted, None
        if query.place in self._depths and opening.floor is None:  # as on the earlier batches
            frame = query.frames[self._depths[query.place]][0]
        frame = frame or opening.attack_frame(step, then)
        self._depths[query.place] = query.depth_of(frame) or 0
        self._clean.update(marks(opening.origin.clean))
        function = frame if opening.origin.was_given_to(frame) else None
        self._scorings.note_clean(opening.origin.clean, function)
        unaccounted.strike_off(id(opening.floor))
        for each in (it for it in opening.differentiated if it.query.depth_of(frame) is None):
            unaccounted.add(each.query.frames, len(each.points), NOT_FOLLOWED)
        for frames, rows, inside in opening.other_gradients:
            if any(each is frame for each, _ in frames):
                unaccounted.note_used(frames, inside)
            else:
                unaccounted.add_other(frames, rows, inside)
        given = self._watching[0].stated
        attack = HandwrittenAttack(opening, (step, then), frame, self._watching, given)
        unaccounted.strike_off(("idle", query.place))
        if frame in opening.returns:
            attack.note_return(opening.returns[frame])
        self._current.attack = attack

    def _end_opening(self, is_training: bool = False) -> None:
        """No query has followed its gradient. A returned point may have, or earlier batches did."""
        opening, self._opening = self._opening, None
        if opening is None:
            return
        opening.end()
        if opening.differentiated and (found := following.returned_step(opening)):
            self._confirm(opening, opening.first, *found)
            later = opening.sightings[opening.sightings.index(opening.differentiated[-1]) + 1 :]
            for each in later:  # which may have scored a changed copy of its result
                if not self._current.continues(each.query):
                    self._scorings.on_query(each.query)
            return
        if opening.differentiated or opening.is_full:
            step = opening.first if opening.differentiated else opening.sightings[-2]
            if step.query.place in self._depths and opening.floor is None:
                self._confirm(opening, step, opening.sightings[-1])
                return
        scored = [each for each in opening.sightings if not each.query.backward.happened]
        for each in (each for each in scored if each.query.takes_gradient):
            self._scorings.on_query(each.query)  # a result may be scored with its graph
        weights = weights_digest(state_of(opening.first.query.network.parts))
        if not is_training and weights == self._weights:
            for other in opening.other_gradients:
                self.unaccounted.add_other(*other)
            rows, is_idle = len(opening.origin.clean), any(map(opening.is_aside, scored))
            for query in {it.query.place: it.query for it in opening.differentiated}.values():
                self.unaccounted.add_opening(query, rows, is_idle)

    def on_return(self, frame: FrameType, value: Any) -> None:
        attack = self._current.attack
        if attack and frame is attack.loop.frame and is_returning(frame):
            self.tap.flush()
            with self._guarded(), queries.paused():
                if self._current.attack is attack:
                    self._current.on_return(value)
        elif self._opening and value is not None and frame in self._opening.frames:
            with queries.paused():
                self._opening.returns[frame] = [values for _, values in arrays_in(value)]
        scoring.note_return(frame, value)


def _is_next_try(query: Query, earlier: Query) -> bool:
    """Whether a search without gradients may have begun."""
    if query.network.parts != earlier.network.parts:
        return False
    return is_near(query.points, earlier.points) and not is_same(query.points, earlier.points)


def _is_training(query: Query) -> bool:
    model = query.network.parts[0]
    return isinstance(model, nn.Module) and model.training and query.is_grad_enabled
