"""Passes the classifier calls and the gradients outside any library's attack to a listener."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core import Readout, is_unwatched, stream_positions
from ..core.scores import is_single, scores_in
from . import graphs
from .query import Backward, Network, Query, current_autocast, place_of, user_frames
from .returns import Returns

_LONGEST_CHAIN = 4  # of modules that are called in turn, as in head(backbone(x))


class Listener(Protocol):
    def on_query(self, query: Query) -> None: ...

    def on_backward(self, rows: int, inside: object = None) -> None:
        """It took the gradient of so many `rows` that no query had, maybe `inside` a module."""

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None: ...


class _Thread(threading.local):
    depth = 0  # above 0 inside a model, and in our own work
    listener: Listener | None = None
    latest: tuple[Network, Tensor, Any] | None = None  # a call whose output may feed another
    loaded: Any = None  # a data loader's latest batch
    streams: Any = None  # their positions when an attack was last at work
    inner_gradients = 0
    returns: Returns | None = None
    scored: tuple[Callable[[], Any], Readout] | None = None  # the latest query's input, weakly
    withheld: list[Query] | None = None  # inside a module that may be a classifier itself

    def __init__(self) -> None:
        self.reached: set[Backward] = set()  # by the backward pass in progress


thread = _Thread()
# For each model with a single output. One beside a classifier, as a detector is, has None.
_readouts: Any = WeakIdKeyDictionary()
_take_integers: Any = WeakIdKeyDictionary()  # the classifiers that were attacked with some
_default: list[Callable[[], Listener]] = []


def listen_always(make: Callable[[], Listener]) -> None:
    """Each thread that calls a model gets a listener of its own."""
    _default[:] = [make]


def is_always_listening() -> bool:
    return bool(_default)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """For this thread, in the place of any other listener."""
    saved = thread.listener, thread.depth
    thread.listener, thread.depth = listener, 0
    try:
        yield
    finally:
        (thread.listener, thread.depth), thread.latest = saved, None


@contextmanager
def paused() -> Iterator[None]:
    thread.depth += 1
    if thread.returns:
        thread.returns.pause(True)
    try:
        yield
    finally:
        thread.depth -= 1
        if thread.returns:
            thread.returns.pause(thread.depth > 0)


def current_listener() -> Listener | None:
    if thread.listener is None and _default:
        thread.listener = _default[0]()
    return thread.listener


def active_listener() -> Listener | None:
    is_hidden = thread.depth or is_unwatched() or graphs.is_in_backward()
    return None if is_hidden else current_listener()


def ignore(detector: Network) -> None:
    _readouts[detector.parts[-1]] = None


def note_streams() -> None:
    thread.streams = stream_positions()


def tap(
    model: Any, run: Callable[..., Any], args: Any, kwargs: Any, is_layer: Callable[[], bool] = bool
) -> Any:
    """Return `run(*args, **kwargs)`, which calls `model`. It is no query if `is_layer()`."""
    if (listener := active_listener()) is None:
        return run(*args, **kwargs)
    given = [*args, *kwargs.values()]
    inputs = next((each for each in given if isinstance(each, Tensor)), None)
    if inputs is None or not inputs.is_floating_point() or inputs.ndim < 2:
        return run(*args, **kwargs)
    if args and args[0] is not inputs:
        return run(*args, **kwargs)
    if inputs.layout != torch.strided or inputs.is_nested or inputs.is_meta:
        return run(*args, **kwargs)  # its gradients are listed all the same
    inner = thread.inner_gradients
    has_integers = any(isinstance(it, Tensor) and not it.is_floating_point() for it in given)
    if has_integers:
        output, is_query = _with_integers(listener, model, inputs, lambda: run(*args, **kwargs))
        if not is_query:
            return output
    with paused():
        if not has_integers:
            output = run(*args, **kwargs)
        if not getattr(model, "_is_replica", False) and not is_layer():
            keyword = None if args else next(key for key in kwargs if kwargs[key] is inputs)
            rest = {key: value for key, value in kwargs.items() if key != keyword}
            network = Network((model,), args[1:], rest, keyword, current_autocast(inputs.device))
            _announce(listener, network, inputs, output)
            if inner != thread.inner_gradients:
                with graphs.outside_transforms():
                    listener.on_backward(len(inputs), model)
    return output


def _with_integers(
    listener: Listener, model: Any, inputs: Tensor, run: Callable[[], Any]
) -> tuple[Any, bool]:
    """The output, and whether it is a classifier's.

    Integers may be a classifier's further input, such as lengths. Or they are labels, and this is
    an attack or a loss with the model inside it. So the queries within wait until it has returned.
    """
    is_attacked = inputs.requires_grad or graphs.is_transformed(inputs) or model in _take_integers
    is_part = thread.withheld is not None or _is_chained(inputs) or _is_weightless(model)
    if is_part or not is_attacked:
        return run(), False
    within: list[Query] = []
    thread.withheld = within
    try:
        output = run()
        if thread.withheld is not within or not _are_scores(output, inputs, within):
            return output, False
        _take_integers[model], thread.withheld, thread.latest = True, None, None
        return output, True
    finally:
        _release(listener)


def _is_chained(inputs: Tensor) -> bool:
    """Whether they are the latest call's output."""
    return thread.latest is not None and thread.latest[2] is inputs


def _is_weightless(model: Any) -> bool:
    return isinstance(model, nn.Module) and next(model.parameters(), None) is None


def _are_scores(output: Any, inputs: Tensor, within: list[Query]) -> bool:
    """One number for each row is a loss, unless the last layer has a single output."""
    try:
        scores = scores_in(output, len(inputs))
    except (TypeError, ValueError, IndexError):
        return False
    if is_single(scores):
        return bool(within) and within[-1].network.readout.is_single
    return scores.shape != inputs.shape


def _release(listener: Listener) -> None:
    withheld, thread.withheld = thread.withheld, None
    for query in withheld or ():
        with paused(), graphs.outside_transforms():
            listener.on_query(query)


def tap_backward(run: Callable[[], Any], outputs: Any, inputs: Any) -> Any:
    """Return `run()`, which takes the gradient of the `outputs`, by default of all their leaves."""
    if (listener := active_listener()) is None:
        thread.inner_gradients += not is_unwatched()
        return run()
    _release(listener)
    with paused():
        thread.reached.clear()
        result = run()
        penalty = graphs.penalty_in(_tensors(outputs)) if thread.reached else None
        for each in thread.reached:
            each.penalty = each.penalty or penalty
        leaves = _tensors(inputs) or (() if thread.reached else graphs.leaves_of(_tensors(outputs)))
        batches = (len(it) for it in leaves if it.ndim > 1 and not isinstance(it, nn.Parameter))
        with graphs.outside_transforms():
            listener.on_backward(0 if thread.reached else next(batches, 0))
            if thread.reached:
                note_streams()
    return result


def _tensors(given: Sequence[Any] | None) -> list[Tensor]:
    return [each for each in given or () if isinstance(each, Tensor)]


def _announce(listener: Listener, network: Network, inputs: Tensor, output: Any) -> None:
    owner, is_chained = network.parts[-1], _is_chained(inputs)
    latest, thread.latest = thread.latest, None
    if (
        _is_weightless(owner)
        and getattr(output, "shape", None) == inputs.shape
        and (inputs.ndim == 2 or not is_chained)
    ):
        return  # a normalisation, which the values will show, or the softmax of a loss
    if latest and is_chained:
        network, inputs = replace(latest[0], parts=(*latest[0].parts, *network.parts)), latest[1]
    del latest  # it holds a graph that the program may have dropped
    if len(network.parts) < _LONGEST_CHAIN:
        thread.latest = network, inputs, output
    try:
        scores = scores_in(output, len(inputs))
    except (TypeError, ValueError, IndexError):
        return
    if not len(inputs) or (readout := _readout(owner, inputs, scores)) is None:
        return
    network = replace(network, readout=readout)
    leaves = graphs.optimised_leaves(inputs) if torch.is_grad_enabled() else []
    frames, transformed = user_frames(), graphs.is_transformed(inputs)
    backward = Backward(place := place_of(frames))
    if leaves:
        _await_gradient(backward, inputs, scores)
    with graphs.outside_transforms() if transformed else nullcontext():
        # A further query from where a gradient was just taken is a step, and scores nothing.
        is_step = bool(leaves) and any(each.place == place for each in thread.reached)
        drawn = bool(_default) and not is_step and stream_positions() != thread.streams
        points, own = graphs.plain(inputs), graphs.plain(scores)
        if is_single(own):
            own = readout(own if transformed else scores, len(own)).detach()
        leaves = [points] if transformed and leaves else leaves
        query = Query(network, points, own, frames, leaves, drawn, backward)
        if thread.withheld is None:
            listener.on_query(query)
        else:
            thread.withheld.append(query)


def _readout(model: Any, inputs: Tensor, scores: Tensor) -> Readout | None:
    """None for a single output on the same inputs as a classifier's scores."""
    earlier = thread.scored[1] if thread.scored and thread.scored[0]() is inputs else None
    found: Readout | None
    if not is_single(scores):
        for each, readout in list(_readouts.items()) if earlier and earlier.is_single else ():
            _readouts[each] = None if readout is earlier else readout
        found = Readout()
    elif earlier and not earlier.is_single:
        _readouts[model] = found = None
    else:
        found = _readouts.setdefault(model, Readout(is_single=True))
    thread.scored = (weakref.ref(inputs), found) if found else thread.scored
    return found


def _await_gradient(backward: Backward, inputs: Tensor, scores: Tensor) -> None:
    for name, tensor in (("sent", scores), ("gradient", inputs)):
        for own in [each for each in graphs.layers(tensor) if each.requires_grad][:1]:
            backward.of_input = own.register_hook(partial(_note, backward, name, thread.reached))
            if tensor is scores:
                backward.has_graph = graphs.mark_scores(own)


def _note(backward: Backward, name: str, reached: set[Backward], gradient: Tensor | None) -> None:
    """On a GPU this runs in another thread."""
    backward.happened = True
    reached.add(backward)
    is_readable = gradient is not None and not torch._C._functorch.is_legacy_batchedtensor(gradient)
    if gradient is not None and is_readable and backward.keeps and getattr(backward, name) is None:
        with graphs.outside_transforms():
            values = graphs.plain(gradient).clone()
            if name == "sent" and is_single(values):  # as into the two classes that it stands for
                values = torch.stack([-values.flatten(), values.flatten()], 1)
            setattr(backward, name, values)
