"""Follows one thread's model queries, and cuts them into hand-written attacks."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from ..adapters.handwritten import surroundings
from ..adapters.handwritten.episode import Episode, Overrides
from ..adapters.handwritten.query import Query
from ..adapters.handwritten.space import is_near, optimised_leaves
from ..adapters.handwritten.suspect import Suspect, is_same
from ..indicators.count import describe_error
from . import queries
from .case import Case
from .identity import Site
from .notices import warn
from .options import Options
from .own_attack import HANDWRITTEN, NO_CLEAN, TRANSFORMED, Attack, write_back
from .session import Session


class Tracker:
    """`elsewhere` hears the queries that are no part of an attack."""

    def __init__(
        self,
        session: Session,
        options: Options,
        overrides: Overrides,
        elsewhere: Callable[[Query], None],
    ) -> None:
        self._session, self._options, self._overrides = session, options, overrides
        self._elsewhere = elsewhere
        self._suspect: Suspect | None = None
        self._attack: Attack | None = None
        self._is_result = False  # whether the current query scores an attack's result
        self._passed_over = False
        self._lost: tuple[Any, Any] | None = None  # the attack whose clean inputs were not found

    def hear(self, query: Query) -> None:
        self._is_result = False
        with self._guarded():
            if query.is_transformed:
                self._pass_over(query)
                return
            if self._passed_over:  # what is scored now may be that attack's result
                self._passed_over = False
                self.finish()
            if not self._continues(query) and not self._confirms(query):
                self._consider(query)
            self._profile()

    def before_weights_change(self, weights: Iterable[Tensor]) -> None:
        self.finish()
        self._session.observer.before_change(weights)

    def finish(self, error: Exception | None = None) -> None:
        """End the attack in progress. With `error`, the program has died."""
        with self._guarded(), queries.deaf():
            suspect = self._suspect
            if suspect and suspect.clean is not None and not self._attack:
                if error and suspect.sent is not None and suspect.gradient is None:
                    self._open(suspect, suspect.start, suspect.scores, suspect.holder)
                else:
                    self._confirm_by_return(suspect)
            self._suspect = None
            if attack := self._attack:
                self._attack = None
                points = attack.result()
                attack.close(points, error if points is None else None)
                if scoring := attack.scored_elsewhere():
                    self._elsewhere(scoring)
            self._profile()

    def forget(self) -> None:
        self._suspect = self._attack = None

    def interrupt(self) -> None:
        """The program was stopped. An attack that has not returned is no finished call."""
        self._suspect = None
        if self._attack and self._attack.returned is None:
            self._attack = None
        self.finish()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._suspect = self._attack = None
            if self._options.strict:
                raise
            case = Case(HANDWRITTEN, self._session, self._options)
            case.fail(error)
            if "discovery" not in self._session.warned:
                self._session.warned.add("discovery")
                warn(f"following a hand-written attack raised {describe_error(error)}")

    def _continues(self, query: Query) -> bool:
        if (attack := self._attack) is None:
            return False
        episode = attack.episode
        parts = episode.network.parts
        if query.network.parts == parts[: len(query.network.parts)] != parts:
            return True  # only the first part of the model so far
        points = episode.space.from_model(query.points)
        if points is None:
            return False
        in_call = not episode.inline and any(each is episode.frame for each, _ in query.frames)
        if not episode.claims(points, in_call) or episode.has_moved_on(query, points):
            self.finish()
            return False
        whole, own = points.shape == episode.clean.shape, attack.is_on(query)
        if attack.returned is not None or not own:
            is_clean = whole and is_same(points, episode.clean) and not _is_result(attack, points)
            if is_clean and not (own and query.takes_gradient):
                return True  # the script scores the clean inputs first
            if attack.returned is None and query.takes_gradient:
                # Its result, scored on a target, or else one of several models that it attacks.
                attack.elsewhere = query, episode.gradients
                query.scores.register_hook(episode.note_ally)
                return True
            # The script scores what it made of the result, unless this begins the next attack.
            if whole and (not query.takes_gradient or _is_result(attack, points)):
                if attack.returned is not None:
                    episode.note_scored(points, attack.returned)
                attack.returned, self._is_result = points.clone(), True
            self.finish()
            return False
        if query.takes_gradient and self._is_another_loop(episode, query):
            self.finish()
            return False
        episode.take(query, points)
        return True

    def _is_another_loop(self, episode: Episode, query: Query) -> bool:
        """After a scored result: an inline loop elsewhere, or the same one with another eps."""
        if not episode.has_scored:
            return False
        found = list(surroundings.variables([episode.frame]))
        stated = [each for each in surroundings.stated_eps(found, 0) if isinstance(each, float)]
        before = [each for each in episode.stated if isinstance(each, float)]
        return query.frames[0][1] != episode.line or any(each not in before for each in stated)

    def _confirms(self, query: Query) -> bool:
        if (suspect := self._suspect) is None:
            return False
        points = suspect.space.from_model(query.points)
        if points is None:
            return False
        if not suspect.is_followed_by(points, query.takes_gradient):
            if not query.takes_gradient and suspect.is_aside(points):
                return True
            self.finish()
            return False
        self._suspect = None
        live = [frame for frame, _ in query.frames]
        depth = next((i for i, (each, _) in enumerate(suspect.frames) if each in live), 0)
        if suspect.clean is None:
            return self._give_up(suspect, depth)
        ended = [pair for pair in suspect.returns if pair[0] is suspect.frames[suspect.holder][0]]
        if ended and not query.takes_gradient:  # a single step, in a function that has returned
            attack = self._open(suspect, points, query.scores, suspect.holder)
            found = attack.episode.find(ended[0][1])
            attack.returned = found[1].clone() if found else points
            attack.episode.fixable = False
            return self._continues(query)
        self._open(suspect, points, query.scores, depth)
        return self._continues(query)

    def _confirm_by_return(self, suspect: Suspect) -> None:
        """A single step whose result is returned as a point, and not scored next."""
        for frame, value in suspect.returns:
            fits = isinstance(value, Tensor) and value.shape == suspect.start.shape
            fits = fits and is_near(value.detach().to(suspect.start), suspect.start)
            if fits and suspect.is_followed_by(value.detach().to(suspect.start), False):
                points = value.detach().to(suspect.start, copy=True)
                depth = [each for each, _ in suspect.frames].index(frame)
                attack = self._open(suspect, points, suspect.scores, depth)
                attack.returned, attack.episode.fixable = points, False
                return

    def _consider(self, query: Query) -> None:
        leaves = optimised_leaves(query.points) if query.takes_gradient else []
        if not leaves or self._is_result:  # otherwise it may be the start of an attack
            self._elsewhere(query)
        if leaves and not self._attack:
            self._suspect = Suspect(query, leaves)

    def _pass_over(self, query: Query) -> None:
        """Under torch.func no tensor's values can be kept, so nothing is measured in there."""
        frame, line = query.frames[0]
        self._passed_over = True
        if query.takes_gradient and self._lost != (place := (frame.f_code, line)):
            self._lost = place
            site = Site(frame.f_code.co_filename, line, route=hash(place))
            case = Case(HANDWRITTEN, self._session, self._options, site)
            case.skip("not-covered", TRANSFORMED, frame.f_code.co_name, len(query.points))
            case.conclude()

    def _give_up(self, suspect: Suspect, depth: int) -> bool:
        if self._lost != (place := suspect.frames[depth]):
            self._lost = place
            case = self._case(suspect, depth)
            case.skip("ambiguous", NO_CLEAN, place[0].f_code.co_name, len(suspect.start))
            case.conclude()
        return True

    def _case(self, suspect: Suspect, depth: int) -> Case:
        """A function is known by the line that calls it, and an inline loop by its own."""
        lines = [(frame.f_code.co_filename, line) for frame, line in suspect.frames[depth:]]
        called = any(
            it.argument and it.depth == depth for it in surroundings.tensors(suspect.variables)
        )
        site = Site(*lines[min(called, len(lines) - 1)], route=hash(tuple(lines)))
        return Case(HANDWRITTEN, self._session, self._options, site)

    def _open(self, suspect: Suspect, second: Tensor, scores: Tensor, depth: int) -> Attack:
        episode = Episode(suspect, second, scores.detach(), depth, self._overrides)
        episode.fixable = False  # until it returns somewhere to put the points
        self._attack = Attack(episode, self._case(suspect, depth))
        return self._attack

    def _profile(self) -> None:
        """Return values show only to a profile function, which is set only while we need it."""
        attack = self._attack
        wanted = bool(self._suspect or (attack and attack.returned is None))
        if wanted and sys.getprofile() is None:
            sys.setprofile(self._on_event)
        elif not wanted and sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event != "return":
            return
        if (attack := self._attack) and frame is attack.episode.frame:
            if value is not None:  # an exception also ends a frame, with None
                with self._guarded(), queries.deaf():
                    self._on_return(attack, value)
            elif attack.result() is not None and _returns_normally(frame):
                self.finish()
        elif (suspect := self._suspect) and any(frame is each for each, _ in suspect.frames):
            suspect.returns.append((frame, value))

    def _on_return(self, attack: Attack, value: Any) -> None:
        found = attack.episode.find(value)
        if found is None:
            self.finish()
        elif self._options.fix:
            tensor, points, is_step = found
            self._attack, attack.episode.fixable = None, True
            if (fixed := attack.close(points.clone())) is not None:
                clean = attack.episode.clean if is_step else None
                tensor.data = write_back(tensor, points, fixed, clean)
        else:
            attack.returned = found[1].clone()
        self._profile()


def _is_result(attack: Attack, points: Tensor) -> bool:
    return attack.returned is not None and is_same(points, attack.returned)


def _returns_normally(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
