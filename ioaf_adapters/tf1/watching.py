"""Makes one run of a session for the program, and sees what it computes.

The run is made exactly once, and its exceptions pass unchanged. We only add to what it fetches:
tensors that it computes anyway, so that no random operation draws more often than without us.
An error of ours lists the run as not checked, and does not reach the program.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from ..core.restoring import restoring
from ..evaluation.session import Watching
from ..evaluation.steps import STEPS
from ..handwritten.discovery import Discovery
from ..handwritten.observing import threads
from ..handwritten.observing.queries import active_listener
from ..handwritten.observing.query import user_frames
from ..handwritten.observing.tap import Listener
from . import cleverhans_runs, queries, roles
from .links import EarlierRun, may_be_defence
from .passes import Pass, RunContents, computes_weight_gradient
from .replay import Unsupported
from .run import Run
from .session_models import SessionModels
from .wiring import GraphTensor, Wiring

_MOST_KINDS = 256  # We remember so many kinds of run. A program may add operations for each batch.
_OTHER_ROWS = "it takes input gradients of scores that have other rows than the inputs"


@dataclass
class _Kind:
    """Holds what we need of the runs that fetch and are fed the same tensors."""

    contents: RunContents
    fetched_before: list[GraphTensor]  # These depend on a variable that the run updates.
    fetched_with: list[GraphTensor]
    defences: list[GraphTensor]  # The next run may be fed these outputs.


@dataclass
class _WatchedSession:
    models: SessionModels = field(default_factory=SessionModels)
    kinds: dict[Hashable, _Kind] = field(default_factory=dict)
    earlier_by_thread: dict[int, EarlierRun] = field(default_factory=dict)


_sessions: WeakKeyDictionary[Any, _WatchedSession] = WeakKeyDictionary()


def watched(run: Run, watching: Watching) -> list[Any]:
    """Make the run, and return the values of its fetches."""
    listener = None if cleverhans_runs.is_within_attack() else active_listener()
    if listener is None:
        return run.execute([])
    with restoring(), threads.paused():
        watched_run = _WatchedRun(run, listener, watching)
        with _guarded(listener):
            watched_run.prepare()
        outputs = watched_run.execute()
        with _guarded(listener):
            watched_run.observe()
    return outputs


@contextmanager
def _guarded(listener: Listener) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        listener.on_error(error)


class _WatchedRun:
    """Takes one run through `prepare`, `execute` and `observe`."""

    def __init__(self, run: Run, listener: Listener, watching: Watching) -> None:
        self._run = run
        self._listener = listener
        self._watching = watching
        self._session = _sessions.setdefault(run.session, _WatchedSession())
        self._feeds = run.feeds
        self._values: dict[GraphTensor, Any] = {}
        self._kind: _Kind | None = None  # This is set once the run is prepared.

    def prepare(self) -> None:
        """Find out what the run does, and end what must be measured before it."""
        run = self._run
        kind = self._kind_of(Wiring(frozenset(run.feeds)))
        earlier = self._session.earlier_by_thread.pop(threading.get_ident(), None)
        if earlier and not kind.contents.is_training and not kind.contents.attacks:
            links = earlier.links_into(run, takes_gradient=kind.contents.takes_gradient)
            if links:
                self._feeds = earlier.feeds | run.feeds
                kind = self._kind_of(Wiring(frozenset(self._feeds), links))

        contents = kind.contents
        changing = self._session.models.parameters(contents.written)
        if contents.is_training or (changing and not contents.passes and not contents.attacks):
            self._listener.before_weights_change(changing, stepped=contents.is_training)
        elif contents.attacks:
            self._listener.before_weights_change(())
        if kind.fetched_before:
            values = run.session.run(kind.fetched_before, run.feeds)
            self._values.update(zip(kind.fetched_before, values, strict=True))
        self._kind = kind

    def execute(self) -> list[Any]:
        run = self._run
        if self._kind is None:
            return run.execute([])
        further = self._kind.fetched_with
        with cleverhans_runs.during(self._kind.contents.attacks):
            values = run.execute(further)
        self._values = dict(zip([*run.fetches, *further], values, strict=True)) | self._values
        return values[: len(run.fetches)]

    def observe(self) -> None:
        """Report the attacks and the passes of the run, and its other input gradients."""
        if self._kind is None:
            return
        run = self._run
        contents = self._kind.contents
        self._session.models.note_written(contents.written)
        if contents.is_training:
            STEPS.note_step()
        value_of = self._value_of
        for attack in contents.attacks:
            cleverhans_runs.measure(
                attack, run, contents, self._session.models, value_of, self._watching
            )
        for projection in contents.projections:
            projection.offer_centre(value_of)
        for found in contents.passes:
            self._report(found, contents.wiring)
        for projection in contents.projections:
            projection.note(value_of)
        for reason in contents.unfollowed:
            self._list_gradient(reason)
        if self._kind.defences:
            outputs = {tensor: np.array(self._values[tensor]) for tensor in self._kind.defences}
            feeds = {tensor: np.array(value) for tensor, value in run.feeds.items()}
            self._session.earlier_by_thread[threading.get_ident()] = EarlierRun(outputs, feeds)

    def _value_of(self, tensor: GraphTensor) -> np.ndarray:
        value = self._feeds[tensor] if tensor in self._feeds else self._values[tensor]
        return cleverhans_runs.without_padding(value)

    def _kind_of(self, wiring: Wiring) -> _Kind:
        run = self._run
        kinds = self._session.kinds
        roots = *run.fetches, *run.targets
        key = roots, wiring.fed, frozenset(wiring.links.items()), run.is_followed
        if key not in kinds:
            if len(kinds) >= _MOST_KINDS:
                kinds.clear()
            kinds[key] = _new_kind(run, wiring)
        return kinds[key]

    def _report(self, found: Pass, wiring: Wiring) -> None:
        rows = len(self._value_of(found.scores))
        is_single = len(self._value_of(found.points)) != rows
        try:
            if is_single and rows > 1:
                raise Unsupported(_OTHER_ROWS)
            ends = found.points, found.scores
            model = self._session.models.model(
                self._run.session, ends, wiring, self._feeds, is_single=is_single
            )
        except Unsupported as reason:
            if found.gradient is not None:
                self._list_gradient(str(reason))
            return
        if rows:
            queries.report(found, model, self._value_of, self._listener)

    def _list_gradient(self, reason: str) -> None:
        """List an input gradient as not checked. The largest array that is fed gives its rows."""
        batch = max(self._feeds.values(), key=np.size, default=())
        rows = len(batch) if np.ndim(batch) else 0
        if isinstance(self._listener, Discovery):
            self._listener.unaccounted.add(user_frames(), rows, reason)
            self._listener.on_backward(0)
        else:
            self._listener.on_backward(rows)


def _new_kind(run: Run, wiring: Wiring) -> _Kind:
    contents = RunContents(run, wiring)
    needed = [tensor for found in contents.passes for tensor in found.tensors()]
    needed += [tensor for projection in contents.projections for tensor in projection.tensors()]
    if not contents.is_training:
        for attack in contents.attacks:
            needed += cleverhans_runs.needed_tensors(attack, run, contents)
    fetched_before = []
    for found in contents.passes:
        upstream = wiring.upstream(found.points)
        is_updated = not contents.written.isdisjoint(upstream)
        if is_updated and not any(roles.has_effect(tensor.op) for tensor in upstream):
            fetched_before.append(found.points)
    known = {*wiring.fed, *run.fetches, *fetched_before}
    fetched_with = [tensor for tensor in dict.fromkeys(needed) if tensor not in known]
    is_plain = not (contents.passes or contents.attacks or contents.takes_gradient)
    defences = []
    if is_plain and not contents.written and not wiring.links:
        defences = [tensor for tensor in run.fetches if may_be_defence(tensor, wiring)]
    return _Kind(contents, fetched_before, fetched_with, defences)


def _is_training_operation(value: object) -> bool:
    """Return whether running this operation or tensor, or a list of them, trains a model."""
    items: Any = value if type(value) in (list, tuple) else [value]
    for item in items[:_MOST_KINDS]:
        if issubclass(type(item), tf.__internal__.SymbolicTensor):
            item = item.op
        if not issubclass(type(item), tf.Operation):
            continue
        if computes_weight_gradient(item.graph, Wiring().executed([item])):
            return True
    return False


STEPS.is_training_operation = _is_training_operation
