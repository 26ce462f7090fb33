"""Receives a program's module calls, operations and backward passes outside any library's attack.

The hooks in `patching` call `tap` for each module call and `tap_backward` for each backward pass,
and `operations` reports what lies between. Each event goes to the `QueryTap` of the thread's
*listener*, which assembles them into whole passes of a model. The listener is a `Discovery` under
`ioaf run`, or that of one function under `ioaf.watch`.

Nothing is passed on from inside a model, from our own work, from a backward pass, or while a CUDA
graph is captured. `QueryTap.is_inside_a_direct_call` counts the stack frames above it, so `tap` and
`_observe` must call it directly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from ...core import is_unwatched
from ...core.cuda import is_capturing
from ...core.restoring import assigned, restoring
from . import graphs, operations
from .module_kinds import tensors_among
from .operations import TorchOperation
from .tap import Listener
from .threads import listener_factories, note_streams, paused, thread

_TENSOR_PROPERTIES = ("data", "T", "mT")  # A tensor's other properties tell us nothing.


def listen_always(make: Callable[[], Listener]) -> None:
    """Give each thread that calls a model a listener of its own."""
    listener_factories[:] = [make]
    operations.observe_for_good(_observe)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's queries to this listener for a block, and not to its usual one."""
    # Each pause keeps one listener from watching for returns: the usual one, and later this one.
    with paused(), assigned(thread, "listener", listener), paused(), assigned(thread, "depth", 0):
        with operations.observed(_observe):
            yield
        listener.tap.flush()


def current_listener() -> Listener | None:
    """Return this thread's listener. Under `ioaf run`, a thread gets one when it first needs it."""
    if thread.listener is None and listener_factories:
        thread.listener = listener_factories[0]()
    return thread.listener


def active_listener() -> Listener | None:
    """Return this thread's listener, or None where the program is not to be observed."""
    is_hidden = thread.depth or is_unwatched() or graphs.is_in_backward() or is_capturing()
    return None if is_hidden else current_listener()


def tap(model: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return `run(*args, **kwargs)`, which calls the model."""
    listener = active_listener()
    with restoring():
        if listener is None or listener.tap.is_inside_a_direct_call():
            with paused():
                return run(*args, **kwargs)
        if listener_factories:
            operations.observe_for_good(_observe)
        return listener.tap.call(model, partial(run, *args, **kwargs), args, kwargs)


def tap_backward(run: Callable[[], Any], outputs: Any, inputs: Any) -> Any:
    """Return `run()`, which takes the gradient of the `outputs`, by default of all their leaves."""
    listener = active_listener()
    if listener is None or listener.tap.direct_call:
        if not is_unwatched():
            thread.inner_gradients += 1
            if is_capturing() and not thread.depth and thread.listener:
                thread.listener.on_captured_backward(_input_rows(outputs, inputs))
        return run()
    listener.tap.before_backward(outputs)
    with restoring(), paused():
        thread.reached.clear()
        result = run()
        try:
            _after_backward(listener, outputs, inputs)
        except Exception as error:
            listener.on_error(error)
    return result


def _after_backward(listener: Listener, outputs: Any, inputs: Any) -> None:
    """Tell the listener of a backward pass, and each query that it reached of its loss's terms."""
    rows = 0
    if thread.reached:
        penalty = graphs.penalty_in(tensors_among(outputs))
        for backward in thread.reached:
            backward.penalty = backward.penalty or penalty
    else:
        rows = _input_rows(outputs, inputs)
    with graphs.outside_transforms():
        listener.on_backward(rows)
        if thread.reached:
            note_streams()


def _input_rows(outputs: Any, inputs: Any) -> int:
    """Return the size of the batch whose gradient a backward pass takes, or 0 if it takes none."""
    leaves = tensors_among(inputs) or graphs.leaves_of(tensors_among(outputs))
    batches = (leaf for leaf in leaves if leaf.ndim > 1)
    return next((len(leaf) for leaf in batches if not isinstance(leaf, nn.Parameter)), 0)


def _observe(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one PyTorch operation of the program, through the listener's tap if it is observed."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        if name not in _TENSOR_PROPERTIES:
            return function(*args)
    listener = active_listener()
    if listener is None:
        return function(*args, **kwargs)
    with restoring():
        if listener.tap.is_inside_a_direct_call():
            return function(*args, **kwargs)
        if name in ("backward", "grad"):
            listener.tap.before_backward(args[0] if args else None)
            return function(*args, **kwargs)
        return listener.tap.run(TorchOperation(function, name, args, kwargs))
