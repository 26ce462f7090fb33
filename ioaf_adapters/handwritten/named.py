"""Runs a hand-written attack that the user has named, with `@watch` or `--watch`.

`run_watched` calls the function, and listens to its *queries*, which are its forward passes of a
model. This is simpler than what `discovery` does for a whole program. We know the function, and
take its first batch as the clean inputs, so every query near those inputs is the attack's.

The first queries are still kept as `EarlyQueries`, since only a step shows the labels and whether
the attack is targeted. From then on a `HandwrittenAttack` records the call, and measures it when
the function returns.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.autograph import as_without_us, never_rewritten
from ..adapters.interceptor import ModelProxy
from ..core import backend_for, is_same, is_unwatched, isolated, state_of
from ..core.cuda import is_capturing
from ..core.frameworks import Backend, backend_named
from ..core.frameworks.objects import framework_of_object
from ..evaluation.grouping import Source
from ..evaluation.identity import call_site
from ..evaluation.options import StatedThreat
from ..evaluation.session import Watching
from ..evaluation.watched_call import WatchedCall
from ..indicators.unjudged import TOKENS
from ..reporting.data import NOT_JUDGED
from . import following
from .attack import HandwrittenAttack
from .early_queries import EarlyQueries
from .frame_variables import Variable
from .matching import MatchedRows, is_near
from .observing import queries, threads
from .observing.module_kinds import tensors_among
from .observing.query import Backward, Query, user_frames
from .observing.tap import QueryTap
from .origin import find_origin
from .other_frameworks.account import explained
from .other_frameworks.lines import programs_source
from .results import find_result
from .space import InputSpace
from .unaccounted import list_unchecked, source_at

_NO_INPUTS = "none of its arguments is a batch of floating-point inputs"
_NO_QUERY = "it made no query of a model near its inputs"
_OTHER_FRAMEWORK = (
    "watch follows only attacks in PyTorch, and this one works in {}. It runs as it would without "
    "us. Give its results to ioaf.check_examples"
)


@dataclass(frozen=True)
class _Defended:
    """Wraps the user's defended model, which takes inputs as the attack was given them."""

    model: Any
    space: InputSpace

    def __call__(self, inputs: Tensor) -> Any:
        return self.model(self.space.from_model(inputs))


class _NamedListener:
    """Listens to one call of the named function, as an `observing.tap.Listener`.

    It needs only the queries. `defended` is the user's model that decides success, or None.
    """

    is_idle = False

    def __init__(
        self,
        inputs: Tensor,
        source: Source,
        watching: Watching,
        stated: StatedThreat,
        defended: Any,
    ) -> None:
        self.attack: HandwrittenAttack | None = None
        self.watched = WatchedCall(source, *watching)  # It takes errors until there is an attack.
        self.tap = QueryTap(self)
        self._early: EarlyQueries | None = None
        self._caller = next((frame for frame, _ in user_frames()), None)
        self._given_inputs = inputs
        self._inputs = inputs.detach().clone()
        self._site = source.site
        self._watching = watching
        self._stated = stated
        self._defended = defended

    @property
    def has_margin(self) -> bool:
        _, options = self._watching
        return options.margin is not None

    @property
    def takes_unjudged(self) -> bool:
        early = self._early
        return not (early and early.queries and early.first.query.of_classes)

    def on_query(self, query: Query) -> None:
        if self.watched.errors:
            return
        with self.watched.guarded():
            if not self._is_on_inputs(query):
                return
            if not self.attack:
                self._on_early_query(query)
            if self.attack:
                copies = self.attack.loop.match_rows(query)
                if copies:
                    self.attack.loop.take(copies)

    def _is_on_inputs(self, query: Query) -> bool:
        """Return False for a query of no class scores that is no step, and may be of references."""
        if query.of_classes or query.takes_gradient:
            return True
        if self.attack:
            return self.attack.loop.reaches(query)
        return self.has_margin and is_near(query.points, self._inputs)

    def on_backward(self, rows: int, inside: object = None) -> None:
        pass

    def on_captured_backward(self, rows: int) -> None:
        pass

    def on_return(self, frame: FrameType, value: Any) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        self.watched.fail(error)

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None:
        pass

    def on_raised(self, error: Exception) -> None:
        """Measure what there is of a call that has raised this error."""
        with self.watched.guarded():
            early = self._early
            if early and early.queries and not self.attack:
                self._begin_attack(early, early.first, early.first)
            if self.attack:
                self.attack.close(error=error)

    def on_returned(self, value: Any) -> None:
        """Begin an attack that took a single step, or few queries. Its result shows its goal."""
        early = self._early
        if not early or not early.queries or self.attack or self.watched.errors:
            return
        with self.watched.guarded():
            first = early.first.query
            then = early.matches[-1]
            returned = find_result(value, early.origin, early.origin.clean)
            if not early.differentiated:
                result = returned.points if returned else then.points
                if not is_same(result, early.origin.clean):
                    self._begin_attack(early, then, then)
                return
            if returned and not first.of_classes:
                then = MatchedRows(replace(first, points=returned.points, backward=Backward()))
            elif returned:
                protected = threads.thread.latest_passes.protected()
                with protected, isolated(state_of(first.network.parts), 0):
                    scores = first.network.model().scores(returned.points)
                scoring = replace(first, points=returned.points, scores=scores, backward=Backward())
                then = MatchedRows(scoring)
            self._begin_attack(early, early.first, then)

    def _on_early_query(self, query: Query) -> None:
        if not self._early:
            inputs = Variable("", self._inputs, self._function_frame(query), argument=True)
            origin = find_origin(query, known=(), named=inputs)
            if origin is None:
                return
            # We have searched our copy of the inputs, and the attack can write only into its own.
            origin.clean_variables = [
                replace(held, variable=replace(inputs, value=self._given_inputs, frame=frame))
                for held in origin.clean_variables
                for frame in (inputs.frame, self._caller)
            ]
            self._early = EarlyQueries(origin)
        early = self._early
        copies = early.match_rows(query)
        if not copies and (query.takes_gradient or not early.queries):
            copies = early.as_given(query)
        if not copies:
            return
        step = None
        if early.queries:
            step = following.followed_query(early, copies[0])
        if step is None and early.is_full:
            step = early.first if early.differentiated else copies[0]
        if step:
            self._begin_attack(early, step, copies[0])
        else:
            early.add(copies)

    def _function_frame(self, query: Query) -> FrameType:
        """Return the frame of the named function, which is the next one in from its caller's."""
        depth = query.depth_of(self._caller)
        if depth is None:
            depth = len(query.frames)
        return query.frames[max(0, depth - 1)][0]

    def _begin_attack(self, early: EarlyQueries, step: MatchedRows, then: MatchedRows) -> None:
        session, options = self._watching
        if self._defended is not None:
            space = early.origin.guesses[0].space
            target = self._defended
            if space.scale is not None or space.shape != space.model_shape:
                target = _Defended(self._defended, space)
            options = replace(options, target=target)
        frame = self._function_frame(early.first.query)
        self.attack = HandwrittenAttack(
            early, (step, then), frame, (session, options), self._stated, self._site
        )
        self.watched = self.attack.watched


@never_rewritten
def run_watched(
    function: Any, args: Any, kwargs: Any, watching: Watching, stated: StatedThreat, defended: Any
) -> Any:
    """Return `function(*args, **kwargs)`, with the best points in it if they are to be fixed.

    `stated` is what the user has stated of the threat model. `defended` is the model that decides
    success, if that is not the one which the function queries.
    """
    session, _ = watching
    if is_unwatched() or is_capturing() or isinstance(queries.current_listener(), _NamedListener):
        return as_without_us(function)(*args, **kwargs)
    session.observer.before_attack()
    source = source_at(call_site(), getattr(function, "__name__", type(function).__name__))
    tensors = tensors_among([*args, *kwargs.values()])
    batches = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 1]
    tokens = [tensor for tensor in tensors if tensor.dtype == torch.long and tensor.ndim == 2]
    if not batches and tokens:
        source = replace(source, samples=len(tokens[0]))
        attack = partial(function, *args, **kwargs)
        return _run_unfollowed(attack, source, watching, NOT_JUDGED, TOKENS)
    backend = None if batches else _other_framework(function, [*args, *kwargs.values()])
    if backend:
        attack = partial(as_without_us(function), *args, **kwargs)
        source = replace(source, site=programs_source().site)
        why = _OTHER_FRAMEWORK.format(backend.title)
        with explained():
            return _run_unfollowed(attack, source, watching, "not-covered", why)
    if not batches:
        list_unchecked(source, *watching, _NO_INPUTS)
    if not batches or not len(batches[0]):
        return function(*args, **kwargs)
    source = replace(source, samples=len(batches[0]))
    listener = _NamedListener(batches[0], source, watching, stated.over(session.stated), defended)
    args, kwargs = _with_model_tapped(args, kwargs)
    calls_before = session.calls
    try:
        with queries.listening(listener):
            value = function(*args, **kwargs)
    except Exception as error:
        with threads.paused():
            listener.on_raised(error)
        raise
    with threads.paused():
        listener.on_returned(value)
        if listener.attack and not listener.watched.errors:
            return _measured(listener.attack, value)
    has_used_a_library = session.calls != calls_before
    if not listener.watched.errors and not has_used_a_library:
        listener.watched.skip("not-covered", _NO_QUERY)
    listener.watched.conclude()
    return value


def _other_framework(function: Any, arguments: list[Any]) -> Backend | None:
    """Return the back end of an attack that is given, holds or names another framework's things."""
    framework = next(filter(None, map(framework_of_object, arguments)), None)
    return backend_named(framework) if framework else backend_for(partial(function, *arguments))


def _run_unfollowed(
    attack: Callable[[], Any], source: Source, watching: Watching, code: str, why: str
) -> Any:
    """Run an attack that we cannot follow. List it, unless a call within it has been listed."""
    session, _ = watching
    calls_before = session.calls
    value = attack()
    session.observer.before_attack()
    if session.calls == calls_before:
        list_unchecked(source, *watching, why, code)
    return value


def _measured(attack: HandwrittenAttack, value: Any) -> Any:
    """Measure the attack, and return its function's value with the fixed result in it."""
    with attack.watched.guarded():
        attack.note_return(value)
    returned = attack.returned
    clean_scores = getattr(queries.current_listener(), "clean_scores", None)
    is_fixable = returned is not None and not isinstance(value, dict)
    fixed = attack.close(fixable=is_fixable, clean_scores=clean_scores)
    if returned is None or fixed is None:
        return value
    old = returned.value
    new: Any
    if isinstance(old, Tensor):
        fixed.requires_grad_(old.requires_grad)
        new = fixed
    else:
        new = fixed.numpy()
    if value is old:
        return new
    parts = _with_replaced(value, old, new)
    if hasattr(value, "_fields"):  # It is a named tuple.
        return type(value)(*parts)
    return type(value)(parts)


def _with_replaced(values: Iterable[Any], old: Any, new: Any) -> list[Any]:
    return [new if value is old else value for value in values]


def _with_model_tapped(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Give a model that is a plain function a proxy. Modules are hooked anyway."""
    values = [*args, *kwargs.values()]
    model = next(filter(callable, values), None)
    if model is None or any(isinstance(value, nn.Module) for value in values[:2]):
        return args, kwargs

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return queries.tap(function, function, args, kwargs)

    proxy = ModelProxy(model, call)
    keyword_values = _with_replaced(kwargs.values(), model, proxy)
    return tuple(_with_replaced(args, model, proxy)), dict(zip(kwargs, keyword_values, strict=True))
