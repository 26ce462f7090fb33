"""A hand-written attack that the user has named, with `@watch`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ..adapters.interceptor import ModelProxy
from ..core import is_unwatched, isolated, state_of
from ..evaluation.grouping import Source
from ..evaluation.identity import call_site
from ..evaluation.options import StatedThreat
from ..evaluation.session import Watching
from ..evaluation.watched_call import WatchedCall
from . import following, origin, queries
from .attack import HandwrittenAttack
from .frame_variables import Variable
from .matching import Sighting, is_same
from .opening import Opening
from .query import Backward, Query, user_frames
from .results import find
from .space import Space
from .unaccounted import list_unchecked, source_at

_NO_INPUTS = "none of its arguments is a batch of floating-point inputs"
_NO_QUERY = "it made no query of a classifier near its inputs"


@dataclass(frozen=True)
class _Defended:
    """The user's model takes inputs as the attack was given them."""

    model: Any
    space: Space

    def __call__(self, inputs: Tensor) -> Any:
        return self.model(self.space.from_model(inputs))


class _Named:
    """All queries near the inputs are the attack's, so nothing has to be told apart."""

    def __init__(
        self, inputs: Tensor, source: Source, watching: Watching, given: StatedThreat, defended: Any
    ) -> None:
        self.opening: Opening | None = None
        self.attack: HandwrittenAttack | None = None
        self.watched = WatchedCall(source, *watching)  # for errors, until the attack has its own
        self.caller: FrameType | None = None
        self.tap = queries.Tap(self)
        self._inputs, self._site, self._watching = inputs.detach().clone(), source.site, watching
        self._given, self._defended = given, defended

    def on_query(self, query: Query) -> None:
        if not self.watched.errors:
            with self.watched.guarded():
                self._on_query(query)

    def on_backward(self, rows: int, inside: object = None) -> None:
        pass

    def on_return(self, frame: FrameType, value: Any) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        self.watched.fail(error)

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None:
        pass

    def _on_query(self, query: Query) -> None:
        if not self.attack:
            if not self.opening:
                found = origin.locate(
                    query, (), Variable("", self._inputs, self._frame(query), True)
                )
                self.opening = Opening(found) if found else None
            if (opening := self.opening) is None:
                return
            is_wild = query.takes_gradient or not opening.queries
            if not (seen := opening.sight(query) or opening.as_given(query) * is_wild):
                return
            step = following.followed(opening, seen[0]) if opening.queries else None
            if not step and not opening.is_full:
                opening.add(seen)
                return
            self.open(step or (opening.first if opening.differentiated else seen[0]), seen[0])
        assert self.attack is not None
        if seen := self.attack.loop.sight(query):
            self.attack.loop.take(seen)

    def _frame(self, query: Query) -> FrameType:
        """That of the named function."""
        depth = query.depth_of(self.caller)
        return query.frames[max(0, (len(query.frames) if depth is None else depth) - 1)][0]

    def open(self, followed: Sighting, then: Sighting) -> None:
        assert self.opening is not None
        (session, options), space = self._watching, self.opening.origin.readings[0].space
        if (target := self._defended) is not None:
            is_plain = space.scale is None and space.shape == space.model_shape
            options = replace(options, target=target if is_plain else _Defended(target, space))
        frame, watching = self._frame(self.opening.first.query), (session, options)
        self.attack = HandwrittenAttack(
            self.opening, (followed, then), frame, watching, self._given, self._site
        )
        self.watched = self.attack.watched

    def open_at_end(self, result: Any) -> None:
        """It took a single step, or few queries. Which way its labels moved tells its goal."""
        assert self.opening is not None
        opening, then = self.opening, self.opening.sightings[-1]
        first, clean = opening.first.query, opening.origin.clean
        returned = find(result, opening.origin, clean)
        if returned and opening.differentiated:
            with isolated(state_of(first.network.parts), 0):
                scores = first.network.model().scores(returned.points)
            then = Sighting(
                replace(first, points=returned.points, scores=scores, backward=Backward())
            )
        if opening.differentiated or not is_same(
            returned.points if returned else then.points, clean
        ):
            self.open(opening.first if opening.differentiated else then, then)


def run_watched(
    function: Any, args: Any, kwargs: Any, watching: Watching, given: StatedThreat, defended: Any
) -> Any:
    session = watching[0]
    if is_unwatched() or isinstance(queries.current_listener(), _Named):
        return function(*args, **kwargs)
    session.observer.before_attack()
    source = source_at(call_site(), getattr(function, "__name__", type(function).__name__))
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    inputs = next((each for each in tensors if each.is_floating_point() and each.ndim > 1), None)
    if inputs is None or not len(inputs):
        if inputs is None:
            list_unchecked(source, *watching, _NO_INPUTS)
        return function(*args, **kwargs)
    named = _Named(
        inputs, replace(source, samples=len(inputs)), watching, given.over(session.stated), defended
    )
    named.caller = next(iter(user_frames()), (None,))[0]
    args, kwargs = _with_model_tapped(args, kwargs)
    seen = session.calls
    try:
        with queries.listening(named):
            result = function(*args, **kwargs)
    except Exception as error:
        with queries.paused(), named.watched.guarded():
            if named.opening and named.opening.queries and not named.attack:
                named.open(named.opening.first, named.opening.first)
            if named.attack:
                named.attack.close(error=error)
        raise
    with queries.paused():
        if (
            named.opening
            and named.opening.queries
            and not named.attack
            and not named.watched.errors
        ):
            with named.watched.guarded():
                named.open_at_end(result)
        if named.attack and not named.watched.errors:
            return _finished(named.attack, result)
    if not named.watched.errors and session.calls == seen:  # unless it left the work to a library
        named.watched.skip("not-covered", _NO_QUERY)
    named.watched.conclude()
    return result


def _finished(attack: HandwrittenAttack, result: Any) -> Any:
    with attack.watched.guarded():
        attack.note_return(result)
    found, gates = attack.returned, getattr(queries.current_listener(), "clean_scores", None)
    values = attack.close(fixable=bool(found) and not isinstance(result, dict), clean_scores=gates)
    if found is None or values is None:
        return result
    old = found.value
    new = values.requires_grad_(old.requires_grad) if isinstance(old, Tensor) else values.numpy()
    if result is old:
        return new
    parts = [new if each is old else each for each in result]
    return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)


def _with_model_tapped(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Modules are hooked anyway. A model that is a plain function gets a proxy."""
    given = [*args, *kwargs.values()]
    model = next((each for each in given if callable(each)), None)
    if model is None or any(isinstance(each, nn.Module) for each in given[:2]):
        return args, kwargs
    proxy = ModelProxy(model, lambda it, *args, **kwargs: queries.tap(it, it, args, kwargs))
    args = tuple(proxy if each is model else each for each in args)
    return args, {key: proxy if value is model else value for key, value in kwargs.items()}
