"""Random streams and standard streams, which are ours for a while."""

import logging
import random
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ..model_state import Generator


def _random_streams(generators: Sequence[Generator]) -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [random, np.random, torch.default_generator, *generators, *on_gpus]


def keep_random_streams(undo: ExitStack, generators: Sequence[Generator]) -> None:
    if not torch.cuda.is_initialized():
        # Until CUDA starts, torch keeps the latest seed for it aside, and attacks reseed.
        tracker = vars(torch.cuda._lazy_seed_tracker)
        undo.callback(tracker.update, dict(tracker))
    if torch.backends.mps.is_available():
        undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
    for stream in _random_streams(generators):
        if isinstance(stream, torch.Generator):
            undo.callback(stream.set_state, stream.get_state())
        elif isinstance(stream, np.random.Generator):
            undo.callback(setattr, stream.bit_generator, "state", stream.bit_generator.state)
        elif hasattr(stream, "getstate"):
            undo.callback(stream.setstate, stream.getstate())
        else:
            state = stream.get_state(legacy=False)
            if "key" in state["state"]:  # NumPy reads a list twenty times as fast
                state["state"]["key"] = state["state"]["key"].tolist()
            undo.callback(stream.set_state, state)


def seed_random_streams(generators: Sequence[Generator], seed: int) -> None:
    """Or the program's next draws would repeat the ones that we chose on."""
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    for number, stream in enumerate(_random_streams(generators)):
        own = (seed * 1009 + number) % 2**32
        if isinstance(stream, np.random.Generator):
            stream.bit_generator.state = type(stream.bit_generator)(own).state
        else:
            (stream.manual_seed if isinstance(stream, torch.Generator) else stream.seed)(own)


def stream_positions() -> tuple[Any, ...]:
    """Equal before and after some code only if it drew from no global random stream."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    _, key, position, *_ = np.random.get_state()
    states = [generator.get_state() for generator in generators]
    states += [torch.mps.get_rng_state()] if torch.backends.mps.is_available() else []
    drawn = (each.numpy().tobytes() for each in states)
    return random.getstate(), np.asarray(key).tobytes(), position, *drawn


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any, audible: Callable[[], bool]) -> None:
        self._stream = stream
        self._audible = audible

    def write(self, text: str) -> int:
        return self._stream.write(text) if self._audible() else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def silence(undo: ExitStack) -> None:
    """Drop what this thread prints or logs."""
    muted = [threading.get_ident()]
    undo.callback(muted.clear)  # a handler made meanwhile may keep the stream for good

    def audible() -> bool:
        return threading.get_ident() not in muted

    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            undo.callback(setattr, sys, name, stream)
            setattr(sys, name, _Muted(stream, audible))
    emit = logging.Logger.callHandlers

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        if audible():
            emit(logger, record)

    undo.callback(setattr, logging.Logger, "callHandlers", emit)
    setattr(logging.Logger, "callHandlers", call_handlers)  # noqa: B010
