"""Turns what a thread does outside any library's attack into queries, for that thread's listener.

The hooks in `patching` call `tap` for each module call and `tap_backward` for each backward pass.
A `Tap` also observes the operations in between, which show the rest of the model, the comparison
with the labels, and the attack's projection.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...core import Readout, is_same, is_unwatched, stream_positions
from ...core.scores import is_single
from . import direct_calls, graphs, operations
from .comparisons import Comparisons
from .gradients import await_gradient
from .heads import Call, Heads, Node
from .module_kinds import (
    are_scores,
    inputs_among,
    is_encoder,
    is_weightless,
    only_normalises,
    tensors_among,
)
from .network import Network, current_autocast
from .operations import Operation
from .projections import Projections
from .query import Backward, Query, Uses, moment_of, route_of, user_frames
from .returns import Returns

_TENSOR_PROPERTIES = ("data", "T", "mT")  # A tensor's other properties tell us nothing.


class Listener(Protocol):
    """Receives a thread's queries. It looks for attacks, or follows one that the user has named."""

    tap: "Tap"

    def on_query(self, query: Query) -> None: ...

    def on_backward(self, rows: int, inside: object = None) -> None:
        """Note a backward pass. `rows` counts its inputs if it has reached no query, or else is 0.

        `inside` is the module that has run it within its own call, if one has.
        """

    def on_return(self, frame: FrameType, value: Any) -> None: ...

    def on_error(self, error: Exception) -> None: ...

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None: ...


class _Thread(threading.local):
    depth = 0  # It is above 0 inside a model, and in our own work.
    listener: Listener | None = None
    loaded: Any = None  # This is a data loader's latest batch.
    streams: Any = None  # The random streams stood here when an attack was last at work.
    inner_gradients = 0  # So many backward passes ran inside a module.

    def __init__(self) -> None:
        self.reached: set[Backward] = set()  # The backward pass in progress has reached these.
        self.projections = Projections()


thread = _Thread()
_single_readouts: Any = WeakIdKeyDictionary()  # These are of models with one output.
_take_integers: Any = WeakIdKeyDictionary()  # These classifiers also take integers.
_make_listener: list[Callable[[], Listener]] = []


def listen_always(make: Callable[[], Listener]) -> None:
    """Give each thread that calls a model a listener of its own."""
    _make_listener[:] = [make]
    operations.observe_for_good(_observe)


def is_always_listening() -> bool:
    """Return whether we follow the whole program, as under `ioaf run`, and not one function."""
    return bool(_make_listener)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's queries to this listener for a block, and not to its usual one."""
    with paused():
        outer, depth = thread.listener, thread.depth
        thread.listener, thread.depth = listener, 0
        try:
            with operations.observed(_observe):
                yield
            listener.tap.flush()
        finally:
            listener.tap.returns.pause(is_paused=True)
            thread.listener, thread.depth = outer, depth


class paused(operations.suspended):
    """Nothing is observed in this block."""

    def __enter__(self) -> None:
        thread.depth += 1
        if thread.listener:
            thread.listener.tap.returns.pause(is_paused=True)
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        thread.depth -= 1
        if thread.listener:
            thread.listener.tap.returns.pause(is_paused=thread.depth > 0)


def current_listener() -> Listener | None:
    if thread.listener is None and _make_listener:
        thread.listener = _make_listener[0]()
    return thread.listener


def active_listener() -> Listener | None:
    is_hidden = thread.depth or is_unwatched() or graphs.is_in_backward()
    return None if is_hidden else current_listener()


def note_streams() -> None:
    thread.streams = stream_positions()


def tap(model: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return `run(*args, **kwargs)`, which calls the model."""
    listener = active_listener()
    if listener is None or listener.tap.is_inside_a_direct_call():
        with paused():
            return run(*args, **kwargs)
    if _make_listener:
        operations.observe_for_good(_observe)
    return listener.tap.call(model, partial(run, *args, **kwargs), args, kwargs)


def tap_backward(run: Callable[[], Any], outputs: Any, inputs: Any) -> Any:
    """Return `run()`, which takes the gradient of the `outputs`, by default of all their leaves."""
    listener = active_listener()
    if listener is None or listener.tap.direct_call:
        thread.inner_gradients += not is_unwatched()
        return run()
    listener.tap.flush()
    with paused():
        thread.reached.clear()
        result = run()
        try:
            _after_backward(listener, outputs, inputs)
        except Exception as error:
            listener.on_error(error)
    return result


def _after_backward(listener: Listener, outputs: Any, inputs: Any) -> None:
    rows = 0
    if thread.reached:
        penalty = graphs.penalty_in(tensors_among(outputs))
        for backward in thread.reached:
            backward.penalty = backward.penalty or penalty
    else:
        leaves = tensors_among(inputs) or graphs.leaves_of(tensors_among(outputs))
        batches = (leaf for leaf in leaves if leaf.ndim > 1)
        rows = next((len(leaf) for leaf in batches if not isinstance(leaf, nn.Parameter)), 0)
    with graphs.outside_transforms():
        listener.on_backward(rows)
        if thread.reached:
            note_streams()


def _observe(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        if name not in _TENSOR_PROPERTIES:
            return function(*args)
    listener = active_listener()
    if listener is None or listener.tap.is_inside_a_direct_call():
        return function(*args, **kwargs)
    if name in ("backward", "grad"):
        listener.tap.flush()
        return function(*args, **kwargs)
    return listener.tap.run(Operation(function, name, args, kwargs))


class Tap:
    """Takes one thread's module calls and operations, and gives its listener whole queries."""

    def __init__(self, listener: Listener) -> None:
        self.returns = Returns(self._on_return)
        self.direct_call: direct_calls.DirectCall | None = None
        self._listener = listener
        self._heads = Heads(self._announce)
        self._comparisons = Comparisons()
        self._direct_start: Call | None = None
        self._withheld: list[Query] | None = None  # See `_with_integers`.
        self._classified: Tensor | None = None  # These inputs got class scores most recently.

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        with paused():
            try:
                yield
            except Exception as error:
                self._heads.forget()
                self._listener.on_error(error)

    def flush(self) -> None:
        """Pass on the calls that are still pending."""
        if self._heads.nodes or self._withheld is not None:
            with self._own_work():
                self._heads.flush()
                self._release()

    def run(self, operation: Operation) -> Any:
        heads = self._heads
        pending = []
        if heads.follows(operation.tensors):
            with self._own_work():
                pending = heads.before(operation, self._comparisons.is_scores)
        result = operation.function(*operation.args, **operation.kwargs)
        noted = self._comparisons.notes.by_id
        if pending:
            with self._own_work():
                heads.after(operation, pending, result)
        elif operation.name == "interpolate" and operation.args[0].ndim == 4:
            self._begin_resizing(operation, result)
        if any(id(tensor) in noted for tensor in operation.tensors):
            with self._own_work():
                self._comparisons.after(operation, result)
        if operation.name in Projections.NAMES:
            with self._own_work():
                thread.projections.note(operation, result)
        return result

    def _begin_resizing(self, operation: Operation, result: Any) -> None:
        """A model may begin outside its modules, by bringing the images to their size."""
        with self._own_work():
            inputs = inputs_among(operation.tensors, operation.args)
            if inputs is not None:
                call = replace(_call_of(operation.function, inputs), has_module=False)
                self._heads.begin(call, operation.args, operation.kwargs, result)

    def call(self, model: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        with paused():
            tensors = tensors_among([*args, *kwargs.values()])
            inputs = inputs_among(tensors, args)
            has_integers = not all(tensor.is_floating_point() for tensor in tensors)
            is_of_scores = any(map(self._is_traced, tensors[:1]))
            # A loss or a softmax is such a module. We observe the operations inside it.
            is_transparent = is_of_scores and (has_integers or is_weightless(model))
            if inputs is None and not is_transparent and is_encoder(model, tensors):
                return run()
        if inputs is None or is_transparent:
            return run()
        if has_integers:
            return self._with_integers(model, inputs, run, args, kwargs)
        with paused():
            start = self._start(model, inputs)
            gradients = thread.inner_gradients
            output = run()
        self._finish(model, inputs, start, args, kwargs, output)
        if gradients != thread.inner_gradients:
            with self._own_work(), graphs.outside_transforms():
                self._listener.on_backward(len(inputs), model)
        return output

    def _is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._heads.nodes or self._comparisons.is_scores(tensor)

    def _start(self, model: Any, inputs: Tensor, caller: FrameType | None = None) -> Call | None:
        """Return None for a module that goes on from another's output."""
        if self._heads.continues(inputs):
            return None
        with self._own_work():
            return _call_of(model, inputs, caller)
        return None

    def _finish(
        self, model: Any, inputs: Tensor, start: Call | None, args: Any, kwargs: Any, output: Any
    ) -> None:
        with self._own_work():
            if start is None:
                if self._heads.continues(inputs):
                    self._heads.add_module(model, inputs, args, kwargs, output)
            elif not only_normalises(model, inputs, output) and not vars(model).get("_is_replica"):
                query = start.query
                # A query from where a gradient was just taken is a further step, and no scoring.
                differentiated = {backward.route for backward in thread.reached}
                is_step = query.takes_gradient and query.route in differentiated
                if _make_listener and not is_step:
                    with graphs.outside_transforms():
                        query.drawn = stream_positions() != thread.streams
                self._heads.begin(start, args, kwargs, output)
                if graphs.is_transformed(inputs) and not inputs.requires_grad:
                    self._heads.flush()  # Its tensors die when `vmap` returns.

    def _with_integers(
        self, model: Any, inputs: Tensor, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        """Integers may be a classifier's further input, such as lengths or the tokens of texts.

        Or they are labels, and this is an attack or a loss with the model inside it. So the
        queries within are withheld until the module returns, or takes a gradient.
        """
        with paused():
            is_attacked = inputs.requires_grad or graphs.is_transformed(inputs)
            is_attacked = is_attacked or model in _take_integers
            may_classify = is_attacked and self._withheld is None and not is_weightless(model)
        if not may_classify:
            return run()
        self.flush()
        start = self._start(model, inputs)
        within: list[Query] = []
        self._withheld = within
        try:
            output = run()
            with self._own_work():
                if self._withheld is within and are_scores(output, inputs, self._heads):
                    self._heads.forget()
                    _take_integers[model] = True
                    self._withheld = None
                    self._finish(model, inputs, start, args, kwargs, output)
            return output
        finally:
            with self._own_work():
                self._release()

    def _release(self) -> None:
        withheld, self._withheld = self._withheld, None
        for query in withheld or ():
            with graphs.outside_transforms():
                self._listener.on_query(query)

    def is_inside_a_direct_call(self) -> bool:
        if self.direct_call is None:
            call = direct_calls.around(sys._getframe(3))  # This skips our own three frames.
            if call and self.returns.is_available:
                with paused():
                    if inputs_among(tensors_among(call.args), call.args) is not None:
                        self._direct_start = self._start(
                            call.module, call.args[0], call.frame.f_back
                        )
                        self.direct_call = call
                        self.returns.await_them("direct call", is_wanted=True)
        return self.direct_call is not None

    def _on_return(self, frame: FrameType, value: Any) -> None:
        call = self.direct_call
        if call is None:
            self._listener.on_return(frame, value)
        elif frame is call.frame:
            start, self._direct_start, self.direct_call = self._direct_start, None, None
            self.returns.await_them("direct call", is_wanted=False)
            self._finish(call.module, call.args[0], start, call.args, {}, value)

    def _announce(self, node: Node, values: Sequence[Tensor]) -> None:
        call, scores = node.calls[0], node.value
        query = call.query
        if query.takes_gradient:
            outputs = [output for member in node.calls for output in member.outputs]
            await_gradient(query.backward, call.inputs, scores, outputs, thread.reached)
        query.uses.as_classes = any(member.query.uses.as_classes for member in node.calls)
        query.uses.shape = tuple(scores.shape) or (1,)
        self._comparisons.add_scores(values, query.uses)
        with graphs.outside_transforms():
            query.network = Network(node.step.history(), query.network.autocast)
            query.scores = graphs.plain(scores).clone()
            if not is_single(query.scores):
                self._classified = query.points if query.uses.as_classes else self._classified
            elif self._classified is not None and is_same(query.points, self._classified):
                return  # This is a detector beside the classifier.
            else:
                readout = _single_readouts.setdefault(
                    query.network.parts[-1], Readout(is_single=True)
                )
                query.network = Network(query.network.steps, query.network.autocast, readout)
                logit = query.scores if graphs.is_transformed(scores) else scores
                query.scores = readout(logit, len(query.points)).detach()
            if self._withheld is None:
                self._listener.on_query(query)
            else:
                self._withheld.append(query)


def _call_of(model: Any, inputs: Tensor, caller: FrameType | None = None) -> Call:
    frames = user_frames(caller)
    leaves = graphs.optimised_leaves(inputs) if torch.is_grad_enabled() else []
    with graphs.outside_transforms():
        points = graphs.plain(inputs).clone()  # The program may overwrite its own.
    if leaves and graphs.is_transformed(inputs):
        leaves = [points]
    thread.projections.features = points.shape[1:].numel()
    query = Query(
        network=Network([], current_autocast(inputs.device)),
        points=points,
        scores=points[:0],
        frames=frames,
        leaves=leaves,
        is_grad_enabled=torch.is_grad_enabled(),
        drawn=False,
        moment=moment_of(frames),
        operations=thread.projections.count,
        uses=Uses(),
        backward=Backward(route_of(frames)),
    )
    return Call(model, inputs, query)
