"""Hears the calls of classifiers that are made outside any library's attack."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..adapters.handwritten.query import Network, Query, current_autocast, user_frames
from ..adapters.handwritten.surroundings import instance_of
from ..tracing.model import as_scores
from .current import is_busy
from .ledger import Ledger


class Listener(Protocol):
    def hear(self, query: Query) -> None: ...

    def before_weights_change(self, weights: Iterable[Tensor]) -> None: ...


class _Thread(threading.local):
    depth = 0
    listener: Listener | None = None
    latest: tuple[Network, Tensor, Any] | None = None  # a call whose output may feed another


_thread = _Thread()
_lock = threading.Lock()
_ledger = Ledger()
_default: list[Callable[[], Listener]] = []
_users = 0
_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


def listen_always(make: Callable[[], Listener]) -> None:
    """Each thread that calls a model gets a listener of its own."""
    _default[:] = [make]
    _acquire()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """For this thread, in the place of any other listener."""
    saved = _thread.listener, _thread.depth
    _acquire()
    _thread.listener, _thread.depth = listener, 0
    try:
        yield
    finally:
        _thread.listener, _thread.depth = saved
        _thread.latest = None
        _release()


@contextmanager
def deaf() -> Iterator[None]:
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1


def current() -> Listener | None:
    if _thread.listener is None and _default:
        _thread.listener = _default[0]()
    return _thread.listener


def _acquire() -> None:
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _install()


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _ledger.restore()


def _install() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    call, load = nn.Module.__call__, nn.Module.load_state_dict

    def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _compiling() or _thread.depth:
            return call(module, *args, **kwargs)
        return tap(module, call, (module, *args), kwargs, sys._getframe(1))

    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _thread.depth and not is_busy() and (listener := current()):
            listener.before_weights_change(module.parameters())
        return load(module, *args, **kwargs)

    def before_step(optimiser: Any, *_: Any) -> None:
        weights = optimiser.param_groups[0]["params"]
        # An attack's optimiser has the one perturbation.
        if len(weights) > 1 and not _thread.depth and not is_busy() and (listener := current()):
            listener.before_weights_change(weights)

    _ledger.set(nn.Module, "__call__", __call__)
    _ledger.set(nn.Module, "load_state_dict", load_state_dict)
    _ledger.on_restore(register_optimizer_step_pre_hook(before_step).remove)


def tap(
    model: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: Any
) -> Any:
    """Return `run(*args, **kwargs)`, which calls `model`. The first of `args` is not for it."""
    if _thread.depth or is_busy() or (listener := current()) is None:
        return run(*args, **kwargs)
    given = [*args[1:], *kwargs.values()]
    inputs = next((each for each in given if isinstance(each, Tensor)), None)
    # A module that is given labels is an attack or a loss, and the model may be inside it.
    labelled = any(isinstance(each, Tensor) and not each.is_floating_point() for each in given)
    if inputs is None or labelled or inputs.ndim < 2 or (args[1:] and args[1] is not inputs):
        return run(*args, **kwargs)
    with deaf():
        output = run(*args, **kwargs)
        if not getattr(model, "_is_replica", False) and not _is_inside_a_model(caller):
            keyword = None if args[1:] else next(key for key in kwargs if kwargs[key] is inputs)
            rest = {key: value for key, value in kwargs.items() if key != keyword}
            network = Network((model,), args[2:], rest, keyword, current_autocast(inputs.device))
            _announce(listener, network, inputs, output)
    return output


def _announce(listener: Listener, network: Network, inputs: Tensor, output: Any) -> None:
    latest, _thread.latest = _thread.latest, None
    if latest and latest[2] is inputs:  # as in head(backbone(x))
        earlier, inputs = latest[:2]
        parts = (*earlier.parts, *network.parts)
        network = Network(parts, earlier.args, earlier.kwargs, earlier.keyword, earlier.autocast)
    owner = network.parts[-1]
    weightless = isinstance(owner, nn.Module) and next(owner.parameters(), None) is None
    if weightless and len(network.parts) == 1 and getattr(output, "shape", None) == inputs.shape:
        return  # a normalisation, which the graph will show
    if len(network.parts) < 4:
        _thread.latest = network, inputs, output
    try:
        scores = as_scores(output, len(inputs))
    except (TypeError, ValueError, IndexError):
        return
    if len(inputs):
        listener.hear(Query(network, inputs, scores, user_frames()))


def _is_inside_a_model(caller: Any) -> bool:
    """`model.forward(x)` gets past us, and its layers do not. We tap that method from now on."""
    owner = instance_of(caller) if caller and caller.f_code.co_name == "forward" else None
    if not isinstance(owner, nn.Module) or caller.f_code.co_argcount != 2:
        return False
    kind = next(each for each in type(owner).__mro__ if "forward" in vars(each))
    original = vars(kind)["forward"]
    if inspect.isfunction(original) and original.__code__ is caller.f_code:

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if _compiling() or _thread.depth:
                return original(module, *args, **kwargs)
            return tap(module, original, (module, *args), kwargs, None)

        forward.__wrapped__ = original  # type: ignore[attr-defined]
        _ledger.set(kind, "forward", forward)
    return True
