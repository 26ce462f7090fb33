"""What old or GPU-only code needs in order to run here: --legacy and --cpu."""

import collections
import collections.abc
import functools
import inspect
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import wrapt

_NUMPY_RENAMED = {
    "product": "prod",
    "cumproduct": "cumprod",
    "alltrue": "all",
    "sometrue": "any",
    "mat": "asmatrix",
    "float_": "float64",
    "round_": "round",
    "unicode_": "str_",
    "Inf": "inf",
    "Infinity": "inf",
    "infty": "inf",
    "NaN": "nan",
    "in1d": "isin",
}
_WITHOUT_EFFECT = (
    *("set_device", "set_stream", "set_rng_state", "synchronize"),
    *("empty_cache", "reset_peak_memory_stats"),
)
_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def _supply(module: Any, **names: Any) -> None:
    for name, value in names.items():
        if name not in vars(module):
            setattr(module, name, value)


def restore_old_names() -> None:
    moved = set(collections.abc.__all__) - {"ByteString"}
    _supply(collections, **{name: getattr(collections.abc, name) for name in moved})
    _supply(time, clock=time.perf_counter)
    _supply(inspect, getargspec=lambda function: inspect.getfullargspec(function)[:4])
    wrapt.register_post_import_hook(_old_numpy, "numpy")
    wrapt.register_post_import_hook(_old_torch, "torch")
    wrapt.register_post_import_hook(lambda it: _supply(it, ANTIALIAS=it.LANCZOS), "PIL.Image")


def _old_numpy(numpy: ModuleType) -> None:
    _supply(numpy, int=int, float=float, bool=bool, object=object, str=str, complex=complex)
    _supply(numpy, asscalar=lambda array: array.item())
    _supply(numpy, **{old: getattr(numpy, new) for old, new in _NUMPY_RENAMED.items()})


def _old_torch(torch: Any) -> None:
    def zero_gradients(values: Any) -> None:
        if not isinstance(values, torch.Tensor):
            for each in values:
                zero_gradients(each)
        elif values.grad is not None:
            values.grad.detach_().zero_()

    _supply(sys.modules["torch.autograd.gradcheck"], zero_gradients=zero_gradients)
    _supply(torch.utils.data.dataloader._BaseDataLoaderIter, next=lambda self: next(self))
    six = sys.modules.setdefault("torch._six", ModuleType("torch._six"))
    _supply(six, inf=math.inf, string_classes=(str, bytes), int_classes=int)
    _supply(six, container_abcs=collections.abc)
    _supply(torch, _six=six)


def hide_gpus() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    wrapt.register_post_import_hook(_cuda_means_cpu, "torch")


def _cuda_means_cpu(torch: Any) -> None:
    def on_cpu(value: Any, is_device: bool = False) -> Any:
        is_name = isinstance(value, str | torch.device)
        named = is_name and str(value).startswith(("cuda", "torch.cuda"))
        if named and str(value).startswith("torch."):  # a tensor type
            return value.replace(".cuda", "")
        return "cpu" if named or (is_device and type(value) is int) else value

    from ..handwritten.observing.operations import PermanentMode

    class Factories(PermanentMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if kwargs and ("device" in kwargs or "pin_memory" in kwargs):
                kwargs = {key: on_cpu(it, key == "device") for key, it in kwargs.items()}
                kwargs.pop("pin_memory", None)
            return function(*args, **kwargs or {})

    def redirected(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(first: Any, *args: Any, **kwargs: Any) -> Any:
            kwargs = {key: on_cpu(it, key == "device") for key, it in kwargs.items()}
            return original(first, *(on_cpu(each, True) for each in args), **kwargs)

        setattr(owner, name, call)

    load = torch.load

    @functools.wraps(load)
    def load_on_cpu(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(file, "cpu", *args, **kwargs)

    Factories().__enter__()
    redirected(torch.Tensor, "to")
    redirected(torch.Tensor, "type")
    redirected(torch.nn.Module, "to")
    torch.load = load_on_cpu
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *_, **__: self
    torch.Tensor.record_stream = _constant(None)
    _one_device(torch)
    for kind in ("Float", "Double", "Half", "Long", "Int", "Short", "Byte", "Char", "Bool"):
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _one_device(torch: Any) -> None:
    """Its streams run each operation at once, and its events read the clock."""

    class Event:
        query, wait, synchronize = _constant(True), _constant(None), _constant(None)

        def __init__(self, *_: Any, **__: Any) -> None:
            self.record()

        def record(self, stream: Any = None) -> None:
            self.seconds = time.perf_counter()

        def elapsed_time(self, end: "Event") -> float:
            return 1000 * (end.seconds - self.seconds)

    class Stream:
        device, query, synchronize = torch.device("cpu"), _constant(True), _constant(None)
        __init__ = wait_stream = wait_event = __exit__ = _constant(None)

        def __enter__(self) -> "Stream":
            return self

        def record_event(self, event: Event | None = None) -> Event:
            (event := event or Event()).record()
            return event

    class Device(nullcontext[None]):
        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__()

    answers: dict[str, Any] = {"device_count": 1, "current_device": 0, "get_device_name": "cpu"}
    answers |= dict.fromkeys(("current_stream", "default_stream"), Stream())
    answers |= dict.fromkeys(_WITHOUT_EFFECT) | dict.fromkeys(_MEMORY, 0)
    answers["get_rng_state"] = torch.zeros(0, dtype=torch.uint8, device="cpu")
    vars(torch.cuda).update({name: _constant(value) for name, value in answers.items()})
    vars(torch.cuda).update(Event=Event, Stream=Stream, stream=Device, device=Device)
