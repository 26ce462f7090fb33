"""Gives our queries random numbers of their own, and leaves the program's streams as they were.

A random defence draws noise in each pass. If our passes drew from the program's streams, the
program's next random start would be another one than without us. A *stream* here is a global
generator of Python, NumPy or PyTorch, or a generator that the model holds.

While no other thread runs, we *borrow* the global streams: we seed them, and later put them back.
Beside other threads we leave them alone, and send our thread's draws to generators of our own.
Both ways give us the same numbers.
"""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..frameworks import streams as of_frameworks
from ..walker.kinds import Generator
from .threads import ByThread, Threads, substitute

_STREAM_STRIDE = 1009  # It is a prime, so that the streams of two seeds differ.
_STREAMS_ON_CPU = 3  # Python, NumPy and PyTorch have one each.


class _Mps:
    """The stream of Apple's GPU, which PyTorch offers through functions alone."""

    def get_state(self) -> Any:
        return torch.mps.get_rng_state()

    def set_state(self, state: Any) -> None:
        torch.mps.set_rng_state(state)

    def manual_seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)


def _cuda_streams() -> list[Any]:
    """Return the GPUs' streams. A child that was forked after CUDA started must touch none."""
    return list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []


def _mps_streams() -> list[Any]:
    return [_Mps()] if torch.backends.mps.is_available() else []


def _global_streams() -> list[Any]:
    """Return the global streams as the calling thread finds them, those on the CPU first."""
    on_cpu = vars(torch.random)["default_generator"]
    return [random, np.random, on_cpu, *_cuda_streams(), *_mps_streams()]


def _get_state(stream: Any) -> Any:
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    if hasattr(stream, "getstate"):
        return stream.getstate()
    if hasattr(stream, "manual_seed"):
        return stream.get_state()
    state = stream.get_state(legacy=False)
    if "key" in state["state"]:  # NumPy reads a list twenty times as fast as an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    elif hasattr(stream, "setstate"):
        stream.setstate(state)
    else:
        stream.set_state(state)


def _seed(stream: Any, seed: int) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = type(stream.bit_generator)(seed).state
    elif hasattr(stream, "manual_seed"):
        stream.manual_seed(seed)
    else:
        stream.seed(seed)


def _position(stream: Any) -> bytes:
    state = _get_state(stream)
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return pickle.dumps(state)


def stream_positions() -> tuple[Any, ...]:
    """Return a value that stays equal over some code only if that drew from no global stream."""
    _, key, position, *_ = np.random.get_state()
    _, _, *torch_streams = _global_streams()
    of_torch = (stream.get_state().numpy().tobytes() for stream in torch_streams)
    return random.getstate(), np.asarray(key).tobytes(), position, *of_torch


class RandomStreams:
    """The streams that the queries of one block draw from, until `undo` closes."""

    def __init__(self, undo: ExitStack, threads: Threads, is_outermost: bool) -> None:
        self._generators: list[Any] = []
        self._keys: list[of_frameworks.KeyStream] = []
        self._has_framework = False
        self._program_states: list[tuple[Any, Any]] = []
        undo.callback(self._give_back)
        if not torch.cuda.is_initialized():
            # Until CUDA starts, PyTorch keeps the latest seed for it aside, and attacks reseed.
            tracker = vars(torch.cuda._lazy_seed_tracker)
            undo.callback(tracker.update, dict(tracker))
        if is_outermost and not threads.is_alone:
            _route_by_thread(undo, threads)
            self._borrow(_mps_streams())
        else:
            self._borrow(_global_streams())

    def add(self, generators: Sequence[Any], keys: Sequence[of_frameworks.KeyStream]) -> None:
        """Borrow these generators of the model's too, and these keys of JAX."""
        self._generators += [*generators, *keys]
        self._keys += keys
        self._borrow([*generators, *keys])

    def add_those_of_frameworks(self, undo: ExitStack) -> None:
        """Borrow the global generators of Keras and TensorFlow too."""
        self._has_framework = True
        of_frameworks.forget_new_generator(undo)
        self._borrow(of_frameworks.global_streams())

    def seed_moved_keys(self) -> None:
        """Seed the keys of JAX that the latest query has shown to be random streams."""
        for key in self._keys:
            key.seed_once_moved()

    @contextmanager
    def keys_kept(self) -> Iterator[None]:
        """Leave the keys of JAX where they are, although this block rewinds what holds them."""
        states = [key.get_state() for key in self._keys]
        yield
        for key, state in zip(self._keys, states, strict=True):
            key.set_state(state)

    def _further_streams(self) -> list[Any]:
        """Return the model's generators, and the frameworks', which a query may have just made."""
        if self._has_framework:
            return [*self._generators, *of_frameworks.global_streams()]
        return self._generators

    def seed(self, seed: int) -> None:
        """Seed every stream, or the program's next draws would repeat those that we chose on."""
        streams = _global_streams()
        # The model's generators come before the GPUs', to get the same seeds on any machine.
        streams[_STREAMS_ON_CPU:_STREAMS_ON_CPU] = self._further_streams()
        for number, stream in enumerate(streams):
            _seed(stream, (seed * _STREAM_STRIDE + number) % 2**32)

    def positions(self) -> tuple[Any, ...]:
        """Return `stream_positions`, followed by the positions of the model's own generators."""
        return *stream_positions(), *map(_position, self._further_streams())

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Let our streams go on after this block from where they were before it."""
        with ExitStack() as undo:
            for stream in (*_global_streams(), *self._further_streams()):
                undo.callback(_set_state, stream, _get_state(stream))
            yield

    @contextmanager
    def given_back(self) -> Iterator[None]:
        """Give the borrowed streams back to the program for a block, and keep its draws there."""
        ours = [(stream, _get_state(stream)) for stream, _ in self._program_states]
        self._give_back()
        try:
            yield
        finally:
            self._program_states = [(stream, _get_state(stream)) for stream, _ in ours]
            for stream, state in ours:
                _set_state(stream, state)

    def _borrow(self, streams: Sequence[Any]) -> None:
        self._program_states += [(stream, _get_state(stream)) for stream in streams]

    def _give_back(self) -> None:
        for stream, state in reversed(self._program_states):
            _set_state(stream, state)


def _route_by_thread(undo: ExitStack, threads: Threads) -> None:
    """Send our thread's use of the global streams to new generators."""
    _route_functions(undo, threads, random, random.Random())
    _route_functions(undo, threads, np.random, np.random.RandomState())
    theirs = {torch.device("cpu"): torch.default_generator}
    theirs |= {generator.device: generator for generator in _cuda_streams()}
    ours = {device: torch.Generator(device) for device in theirs}
    on_cpu, *on_gpus = (ByThread(threads, ours[device], theirs[device]) for device in theirs)
    # PyTorch's functions that seed, save and restore the streams look them up under these names.
    substitute(undo, vars(torch.random), "default_generator", on_cpu)
    if on_gpus:
        substitute(undo, vars(torch.cuda), "default_generators", tuple(on_gpus))
    undo.enter_context(_DrawsFromOurGenerators(threads, ours, theirs))


def _route_functions(undo: ExitStack, threads: Threads, module: Any, generator: Generator) -> None:
    """Make functions such as `random.uniform` call this generator's methods in our thread."""
    for name in module.__all__:
        if hasattr(generator, name):
            routed = ByThread(threads, getattr(generator, name), getattr(module, name))
            substitute(undo, vars(module), name, routed)


class _DrawsFromOurGenerators(TorchDispatchMode):
    """Hands our generator to each random operation of this thread that has been given none.

    `ours` and `theirs` have our generator and PyTorch's global one for each device.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        threads: Threads,
        ours: dict[torch.device, torch.Generator],
        theirs: dict[torch.device, torch.Generator],
    ) -> None:
        super().__init__()
        self._threads = threads
        self._ours = ours
        self._theirs = theirs

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, or PyTorch would import its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(operation, "tags", ()):
            return operation(*args, **kwargs)
        device = _device_of(args, kwargs)
        has_generator = any(
            isinstance(given, torch.Generator) for given in (*args, *kwargs.values())
        )
        if has_generator or device.type == "mps" or not self._threads.is_ours():
            return operation(*args, **kwargs)
        if device not in self._ours:  # A back end with no generator of its own draws on the CPU.
            return self._draw_borrowing(operation, torch.device("cpu"), args, kwargs)
        return self._draw(operation, device, args, kwargs)

    def _draw(self, operation: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
        """Run the operation on our generator, through an overload that takes one if it can."""
        generator = self._ours[device]
        name, _, overload = operation.__name__.partition(".")
        if name == "rand_like":
            return torch.empty_like(*args, **kwargs).uniform_(generator=generator)
        if name == "randn_like":
            return torch.empty_like(*args, **kwargs).normal_(generator=generator)
        overload_with_generator = f"{overload}_generator".removeprefix("default_")
        operation = getattr(operation.overloadpacket, overload_with_generator, operation)
        if any(argument.name == "generator" for argument in operation._schema.arguments):
            return operation(*args, **kwargs | {"generator": generator})
        if _has_no_dropout(operation, args, kwargs):
            return operation(*args, **kwargs)
        return self._draw_borrowing(operation, device, args, kwargs)

    def _draw_borrowing(self, operation: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
        """Lend our state to the global generator for one operation, such as a GPU's fused one."""
        generator = self._ours[device]
        shared = self._theirs[device]
        before = shared.get_state()
        shared.set_state(generator.get_state())
        try:
            return operation(*args, **kwargs)
        finally:
            generator.set_state(shared.get_state())
            shared.set_state(before)


def _device_of(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    devices = (given.device for given in args if isinstance(given, torch.Tensor))
    device = torch.device(kwargs.get("device") or next(devices, "cpu"))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _has_no_dropout(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether it is an attention or recurrent kernel that is random only in name."""
    names = [argument.name for argument in operation._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    rates = [given.get(name, 0.0) for name in names if name in ("dropout_p", "dropout")]
    return bool(rates) and not any(rates)
