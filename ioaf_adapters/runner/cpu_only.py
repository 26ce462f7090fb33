"""Carries out `ioaf run --cpu`, under which code and checkpoints that need CUDA run on the CPU.

The real GPUs are hidden, so `torch.cuda.is_available()` is false. Once torch is imported, each
request for a CUDA device gets the CPU instead. `torch.cuda` then acts as if there were one device,
whose streams run each operation at once and whose events read the clock.

This module is imported before torch is, so its functions are given torch as an argument.
"""

import functools
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import wrapt

_TENSOR_KINDS = ("Float", "Double", "Half", "Long", "Int", "Short", "Byte", "Char", "Bool")

# These functions of `torch.cuda` are replaced by ones that always give this answer.
_CUDA_ANSWERS = {
    "device_count": 1,
    "current_device": 0,
    "get_device_name": "cpu",
    "set_device": None,
    "set_stream": None,
    "set_rng_state": None,
    "synchronize": None,
    "empty_cache": None,
    "reset_peak_memory_stats": None,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
    "memory_reserved": 0,
    "max_memory_reserved": 0,
}


def hide_gpus() -> None:
    """Hide the GPUs now, and redirect CUDA to the CPU when the program imports torch."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    wrapt.register_post_import_hook(_redirect_cuda, "torch")


def _redirect_cuda(torch: Any) -> None:
    _redirect_factories(torch)
    _redirect_method(torch, torch.Tensor, "to")
    _redirect_method(torch, torch.Tensor, "type")
    _redirect_method(torch, torch.nn.Module, "to")
    _redirect_load(torch)
    torch.Tensor.cuda = _return_self
    torch.Tensor.pin_memory = _return_self
    torch.Tensor.record_stream = _returning(None)
    _pretend_one_device(torch)
    for kind in _TENSOR_KINDS:
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))


def _on_cpu(torch: Any, value: Any, *, may_be_device_number: bool) -> Any:
    """Return the CPU form of a CUDA device or tensor type, and any other value as it is."""
    if isinstance(value, str | torch.device):
        if str(value).startswith("torch.cuda"):
            return value.replace(".cuda", "")
        if str(value).startswith("cuda"):
            return "cpu"
    if may_be_device_number and type(value) is int:
        return "cpu"
    return value


def _keywords_on_cpu(torch: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _on_cpu(torch, value, may_be_device_number=name == "device")
        for name, value in kwargs.items()
    }


def _redirect_factories(torch: Any) -> None:
    """Redirect the keywords `device` and `pin_memory` of all functions, such as `torch.zeros`."""
    from ..handwritten.observing.operations import PermanentMode

    class FactoriesOnCpu(PermanentMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if "device" in kwargs or "pin_memory" in kwargs:
                kwargs = _keywords_on_cpu(torch, kwargs)
                kwargs.pop("pin_memory", None)
            return function(*args, **kwargs)

    FactoriesOnCpu().__enter__()


def _redirect_method(torch: Any, owner: type, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(first: Any, *args: Any, **kwargs: Any) -> Any:
        cpu_args = [_on_cpu(torch, value, may_be_device_number=True) for value in args]
        return original(first, *cpu_args, **_keywords_on_cpu(torch, kwargs))

    setattr(owner, name, redirected)


def _redirect_load(torch: Any) -> None:
    original_load = torch.load

    @functools.wraps(original_load)
    def load_on_cpu(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original_load(file, "cpu", *args, **kwargs)

    torch.load = load_on_cpu


def _return_self(self: Any, *_: Any, **__: Any) -> Any:
    return self


def _returning(value: Any) -> Callable[..., Any]:
    """Return a function that takes any arguments and returns this value."""
    return lambda *_, **__: value


def _pretend_one_device(torch: Any) -> None:
    class Event:
        query = _returning(True)
        wait = _returning(None)
        synchronize = _returning(None)

        def __init__(self, *_: Any, **__: Any) -> None:
            self.record()

        def record(self, stream: Any = None) -> None:
            self.seconds = time.perf_counter()

        def elapsed_time(self, end: "Event") -> float:
            """Return the time in milliseconds, as CUDA's events do."""
            return 1000 * (end.seconds - self.seconds)

    class Stream:
        device = torch.device("cpu")
        query = _returning(True)
        synchronize = _returning(None)
        wait_stream = _returning(None)
        wait_event = _returning(None)
        __init__ = _returning(None)
        __exit__ = _returning(None)

        def __enter__(self) -> "Stream":
            return self

        def record_event(self, event: Event | None = None) -> Event:
            if event is None:
                event = Event()
            event.record()
            return event

    class Device(nullcontext[None]):
        """Stands in for the blocks that select a device or a stream."""

        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__()

    only_stream = Stream()
    answers: dict[str, Any] = dict(_CUDA_ANSWERS)
    answers["current_stream"] = only_stream
    answers["default_stream"] = only_stream
    answers["get_rng_state"] = torch.zeros(0, dtype=torch.uint8, device="cpu")
    vars(torch.cuda).update({name: _returning(answer) for name, answer in answers.items()})
    vars(torch.cuda).update(Event=Event, Stream=Stream, stream=Device, device=Device)
