"""Reads and sets autocast, which PyTorch keeps for each type of device on its own.

We may query a model long after the program's own pass, outside its `torch.autocast` block. To get
the scores that the program got, we note the setting at its pass and run ours under the same one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

Autocast = dict[str, torch.dtype]
"""This has the precision of each device type on which autocast is on."""

_TAKES_DEVICE_TYPE = hasattr(torch, "get_autocast_dtype")  # It came with torch 2.4.
_DEVICE_TYPES = ["cpu", "cuda"]
if _TAKES_DEVICE_TYPE:
    _DEVICE_TYPES += filter(torch.amp.autocast_mode.is_autocast_available, ["mps", "xpu"])


def current_autocast() -> Autocast:
    """Return this thread's setting, in the form that `under_autocast` takes."""
    return {device: _dtype_on(device) for device in _DEVICE_TYPES if _is_enabled(device)}


@contextmanager
def under_autocast(autocast: Autocast) -> Iterator[None]:
    """Run a block with autocast on for exactly these device types, whatever the program has set.

    Unlike `torch.autocast`, this neither asks the CUDA runtime nor touches the cache of weights.
    """
    with ExitStack() as undo:
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for device in {*autocast, *current_autocast()}:
            dtype = _dtype_on(device)
            undo.callback(_set, device, dtype, is_enabled=_is_enabled(device))
            _set(device, autocast.get(device, dtype), is_enabled=device in autocast)
        yield


def _is_enabled(device: str) -> bool:
    if _TAKES_DEVICE_TYPE:
        return torch.is_autocast_enabled(device)
    if device == "cuda":
        return torch.is_autocast_enabled()
    return torch.is_autocast_cpu_enabled()


def _dtype_on(device: str) -> torch.dtype:
    if _TAKES_DEVICE_TYPE:
        return torch.get_autocast_dtype(device)
    if device == "cuda":
        return torch.get_autocast_gpu_dtype()
    return torch.get_autocast_cpu_dtype()


def _set(device: str, dtype: torch.dtype, *, is_enabled: bool) -> None:
    if _TAKES_DEVICE_TYPE:
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_enabled(device, is_enabled)
    elif device == "cuda":
        torch.set_autocast_gpu_dtype(dtype)
        torch.set_autocast_enabled(is_enabled)
    else:
        torch.set_autocast_cpu_dtype(dtype)
        torch.set_autocast_cpu_enabled(is_enabled)
