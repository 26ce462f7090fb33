"""Follows one thread's model queries, and cuts them into hand-written attacks."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..core import state_of
from ..evaluation.identity import call_site, weights_digest
from ..evaluation.options import Options
from ..evaluation.session import Session
from ..evaluation.watched_call import WatchedCall
from ..reporting import describe_error
from . import origin, queries, unaccounted
from .attack import HandwrittenAttack
from .loop import Ending
from .matching import Sighting, is_near, is_same, is_tidied
from .opening import Opening
from .query import Query, user_frames
from .results import arrays_in
from .returns import Returns, is_returning
from .skipped import CleanScores
from .unaccounted import NOT_FOLLOWED

_MOST_PARKED, _PARKED_VALUES = 256, 2**21  # attacks that wait for their results to be scored
_INCOMPLETE = "on some batches this loop could not be followed, so they are listed apart"


class Scorings(Protocol):
    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Take a query that is no step of an attack. Returns whether it scores a known result."""

    def knows(self, query: Query) -> bool: ...

    def note_clean(self, clean: Tensor) -> None:
        """These inputs are being attacked, so a query of them scored no earlier result."""


class Discovery:
    """Samples are in the `Opening` until their queries show an attack, and then in its `Loop`."""

    def __init__(self, session: Session, options: Options, scorings: Scorings) -> None:
        self._watching, self._scorings = (session, options), scorings
        self._returns = Returns(self._on_return)
        self.forget()

    def forget(self) -> None:
        self._opening: Opening | None = None
        self._attack: HandwrittenAttack | None = None
        self._weights = 0  # a digest, when the opening began
        self._parked: deque[HandwrittenAttack] = deque()
        self._plain: Query | None = None  # the latest query that belonged to nothing
        self._scoring: Query | None = None  # of a returned result, if no gradient follows
        self._clean: set[int] = set()  # the marks of all clean inputs
        self._depths: dict[
            int, int
        ] = {}  # of the attack's function, from each place that began one
        self.gates, self.unaccounted = CleanScores(), unaccounted.Unaccounted(*self._watching)

    def on_query(self, query: Query) -> None:
        with self._guarded():
            self.unaccounted.note_query(query)
            floor = self._outer_attack(query)
            if not (self._attack and self._continues(self._attack, query)):
                if not (self._opening and self._opens(self._opening, query)):
                    self._begin(query, floor)

    def on_backward(self, rows: int, inside: object = None) -> None:
        if not rows:
            self.unaccounted.count_pass()
            return
        with self._guarded():
            frames, attack, opening = user_frames(), self._attack, self._opening
            live = [frame for frame, _ in frames]
            if attack and attack.loop.frame in live and attack.value is None:
                self.unaccounted.note_used(frames, inside)
                return

            if opening and opening.first.query.takes_gradient:
                opening.other_gradients.append((frames, rows, inside))
            else:
                self.unaccounted.add_other(frames, rows, inside)
            self.unaccounted.count_pass()

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None:
        if stepped:
            with self._guarded(), queries.paused():
                self._end_opening(is_training=True)
                self.unaccounted.note_trained()
        self.finish()
        if weights := list(weights):
            self.gates = CleanScores()
        self._watching[0].observer.before_change(weights)

    def finish(self, error: Exception | None = None) -> None:
        """End all that is in progress. With `error`, the program has died."""
        with self._guarded(), queries.paused():
            opening = self._opening
            if error and opening and opening.has_failed:
                self._confirm(opening, opening.first, opening.first)
            self._end_opening()
            self._end_attack(error)
            while self._parked:
                self._close(self._parked.popleft())
            self.unaccounted.flush()

    def interrupt(self) -> None:
        """The program was stopped. An attack that has not returned is no finished call."""
        self._opening = None
        if self._attack and self._attack.returned is None:
            self._attack = None
        self.finish()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._opening = self._attack = self._scoring = None
            session, options = self._watching
            if options.strict:
                raise
            WatchedCall(unaccounted.source_at(call_site()), session, options).fail(error)
            message = f"following a hand-written attack raised {describe_error(error)}"
            session.warn_once("discovery", message)
        finally:
            attack, opening = self._attack, self._opening
            is_open = bool(opening and opening.queries[-1][0].query.takes_gradient)
            self._returns.await_them(is_open or bool(attack and attack.value is None))

    def _begin(self, query: Query, floor: FrameType | None) -> None:
        """A query that belongs to no attack in progress."""
        scores = self._scorings.knows if query.takes_gradient else self._scorings.on_query
        is_scoring = self._claims(query) | scores(query)
        plain, self._plain = self._plain, None
        if plain and not query.takes_gradient and is_same(query.points, plain.points):
            self._plain, plain = plain, None  # a further model may score the same points
        is_search = plain and not is_scoring and plain.network.parts == query.network.parts
        is_search = is_search and plain and _is_changed_copy(query.points, plain.points)
        if self._attack or not (query.takes_gradient or is_search):
            if not is_scoring and not _is_training(query):
                self.gates.add(query, query.points, query.scores, origin.label_options(query))
                query.keep()
                self._plain = self._plain or query
            return
        self._end_opening()
        found = origin.locate(query, self._clean)
        if found and (seen := (opening := Opening(found, floor)).sight(query)):
            self._opening, self._weights = opening, weights_digest(state_of(query.network.parts))
            opening.add(seen)
            if not is_scoring:
                self._add_to_gates(opening, seen[0])
        elif query.takes_gradient:
            self.unaccounted.await_gradient(query)

    def _add_to_gates(self, opening: Opening, seen: Sighting) -> None:
        found = opening.origin
        options = [replace(each, values=seen.of_samples(each.values)) for each in found.labels]
        self.gates.add(seen.query, seen.of_samples(found.clean), seen.scores, options)

    def _opens(self, opening: Opening, query: Query) -> bool:
        """Whether the query is on the opening's samples. It may show that they are under attack."""
        if query.is_part_of(opening.first.query.network):
            return True
        if opening.first.query.is_part_of(query.network):
            opening.end()
            self._opening = None
            return False
        found, begun = opening.sight(query), opening.first.query
        if found and (followed := opening.follows(found[0])):
            attack = self._confirm(opening, followed, found[0])
            if attack.returned is not None:
                return self._follows_return(attack, query, found)
            self._take(attack, found)
            return True
        if (
            not found
            and query.points.shape[1:] != begun.points.shape[1:]
            and opening.is_within(query)
        ):
            return True  # a network that the loss uses, on features or at another size
        if not found or opening.is_preceded(found[0]) or opening.is_over(found[0]):
            self._end_opening()
            return bool(self._attack and self._continues(self._attack, query))
        opening.add(found)
        if not opening.differentiated and is_same(query.points, begun.points):
            self._add_to_gates(opening, found[0])
        if not query.takes_gradient:
            if opening.is_search() or (
                opening.is_full and query.place in self._depths and not opening.differentiated
            ):
                self._confirm(opening, found[0], found[0], opening.common_frame())
            elif not opening.differentiated or opening.is_aside(found[0]):
                self._scorings.on_query(query)
        return True

    def _confirm(
        self, opening: Opening, followed: Sighting, then: Sighting, frame: FrameType | None = None
    ) -> HandwrittenAttack:
        depth, self._opening = self._depths.get(followed.query.place), None
        if depth is not None and opening.floor is None:  # as on the earlier batches
            frame = followed.query.frames[depth][0]
        frame = frame or opening.attack_frame(followed, then)
        for each in opening.differentiated:
            if each.query.depth_of(frame) is None:
                self.unaccounted.add(each.query.frames, len(each.points), NOT_FOLLOWED)
        clean = opening.origin.clean
        self._clean.update(own := origin.marks(clean))
        self._scorings.note_clean(clean)
        self.unaccounted.strike_off(("floor", id(opening.floor)))
        first = followed.query
        self._depths[first.place] = first.depth_of(frame) or 0
        given = self._watching[0].stated
        self._attack = attack = HandwrittenAttack(
            opening, followed, then, frame, self._watching, given
        )
        for frames, rows, inside in opening.other_gradients:
            if any(each is frame for each, _ in frames):
                self.unaccounted.note_used(frames, inside)
            else:
                self.unaccounted.add_other(frames, rows, inside)
        if self.unaccounted.has_listed(first.place, own):
            attack.doubt = _INCOMPLETE
        if frame in opening.returns:
            attack.note_return(opening.returns[frame])
        return attack

    def _end_opening(self, is_training: bool = False) -> None:
        """No query has followed its gradient. A returned point may have, or earlier batches did."""
        opening, self._opening = self._opening, None
        if opening is None:
            return
        opening.end()
        first = opening.first
        if opening.differentiated:
            if found := opening.followed_by_return():
                self._confirm(opening, first, *found)
                return
        last = opening.sightings[-1]
        if opening.differentiated or opening.is_full:
            first = first if opening.differentiated else opening.sightings[-2]
            if (depth := self._depths.get(first.query.place)) is not None:
                self._confirm(opening, first, last, first.query.frames[depth][0])
                return
            self.unaccounted.note_missed(first.query.place, origin.marks(opening.origin.clean))
        for each in opening.sightings:  # a result may be scored with its graph
            if each.query.takes_gradient and not each.query.backward.happened:
                self._scorings.on_query(each.query)
        if is_training or self._weights != weights_digest(state_of(first.query.network.parts)):
            return
        for each in opening.other_gradients:
            self.unaccounted.add_other(*each)
        for query in {each.query.place: each.query for each in opening.differentiated}.values():
            is_idle = any(
                opening.is_aside(it) for it in opening.sightings if not it.query.backward.happened
            )
            self.unaccounted.add_opening(query, len(opening.origin.clean), is_idle)

    def _outer_attack(self, query: Query) -> FrameType | None:
        """What was taken for an attack may be a part of one. Returns the function of the whole.

        It is if the gradient of its result is taken in turn, or if it returns a mere gradient.
        """
        scoring, attack = self._scoring, self._attack
        if attack is None or not (scoring or attack.is_helper):
            return None
        is_used = scoring is None or scoring.backward.happened
        if is_used and query.takes_gradient and attack.loop.sight(query):
            outer, self._attack, self._scoring = scoring or query, None, None
            floor = next((it for it in attack.callers if outer.depth_of(it) is not None), None)
            self.unaccounted.add(
                outer.frames, len(outer.points), NOT_FOLLOWED, ("floor", id(floor))
            )
            return floor
        if scoring:
            self._end_attack()
        return None

    def _continues(self, attack: HandwrittenAttack, query: Query) -> bool:
        loop = attack.loop
        if query.is_part_of(loop.network) and not loop.is_ensemble:
            self.unaccounted.await_gradient(query)
            return True
        found = loop.sight(query)
        if attack.returned is not None:
            return self._follows_return(attack, query, found)
        is_calling = loop.is_calling(query)
        if not found and is_calling:
            return True
        if (
            not found
            or not (is_calling or loop.goes_on_with(found[0]))
            or loop.is_another_attack(found[0])
        ):
            self._end_attack()
            return False
        self._take(attack, found)
        return True

    def _take(self, attack: HandwrittenAttack, found: list[Sighting]) -> None:
        (query := found[0].query).keep()
        attack.loop.take(found)
        if attack.value is not None and not query.takes_gradient and attack.loop.scorings:
            self._end_attack()  # the program has made the result of what was returned

    def _follows_return(
        self, attack: HandwrittenAttack, query: Query, found: list[Sighting]
    ) -> bool:
        """The program scores the result, or the clean inputs first, or it has gone on."""
        loop, returned = attack.loop, attack.returned
        assert returned is not None
        if found and found[0].samples is None and len(found) == 1:
            points, result = found[0].points, returned.points
            if not is_same(points, result) and is_same(points, loop.clean):
                if not query.takes_gradient:
                    return True
            elif is_tidied(points, result, loop.clean) or attack.refit(query):
                if query.takes_gradient:
                    query.keep()
                    self._scoring = query
                    attack.scored_as(points.clone())
                    return True
                attack.scored_as(points.clone())
        self._end_attack()
        return False

    def _end_attack(self, error: Exception | None = None) -> None:
        attack, scoring, self._attack, self._scoring = self._attack, self._scoring, None, None
        if attack is None:
            return
        with queries.paused():
            loop = attack.loop
            if error and attack.value is None and loop.listening and not loop.scorings:
                attack.close(error=error)
            elif attack.returned is None and loop.listening and not attack.ending().is_scored:
                loop.rest()
                self._parked.append(attack)
                while len(self._parked) > max(
                    1, min(_MOST_PARKED, _PARKED_VALUES // loop.clean.numel())
                ):
                    self._close(self._parked.popleft())
            else:
                self._close(attack)
            if scoring:
                self._scorings.on_query(scoring)

    def _close(self, attack: HandwrittenAttack, ending: Ending | None = None) -> None:
        attack.close(ending, gates=self.gates)
        for each in (each for each in attack.loop.scorings if not each.backward.happened):
            self._scorings.on_query(each, exactly=not attack.is_changed_for_scoring)

    def _claims(self, query: Query) -> bool:
        """Close the parked attacks whose results the query scores."""
        claimed = False
        for end in (0, -1):
            while self._parked and (points := self._parked[end].loop.result_in(query)) is not None:
                attack, claimed = self._parked[end], True
                del self._parked[end]
                self._close(attack, Ending(points))
        return claimed

    def _on_return(self, frame: FrameType, value: Any) -> None:
        attack, opening = self._attack, self._opening
        if queries.thread.depth:
            return
        if attack and frame is attack.loop.frame and is_returning(frame):
            with self._guarded(), queries.paused():
                self._returned(attack, value)
        elif opening and value is not None and frame in opening.frames:
            opening.returns[frame] = [each for _, each in arrays_in(value)]  # without its graph

    def _returned(self, attack: HandwrittenAttack, value: Any) -> None:
        attack.note_return(() if value is None else value)
        if attack.is_helper:
            attack.returned = None
        elif (returned := attack.returned) is None:
            has_batch = any(each.ndim > 2 for _, each in arrays_in(value))
            if attack.loop.scorings and not has_batch:  # or else the program may make the result
                self._end_attack()
        elif self._watching[1].fix:
            self._attack = None
            if (values := attack.close(fixable=True, gates=self.gates)) is not None:
                returned.overwrite(values)


def _is_changed_copy(points: Tensor, earlier: Tensor) -> bool:
    return is_near(points, earlier) and not is_same(points, earlier)


def _is_training(query: Query) -> bool:
    model = query.network.parts[0]
    return isinstance(model, nn.Module) and model.training and torch.is_grad_enabled()
