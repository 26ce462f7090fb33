"""Carries out `ioaf run --legacy`, which restores names that old research code still uses.

Python, NumPy, PyTorch and Pillow have since removed these names. A package gets them back when the
program imports it, and a name that it still has is left alone. `tf1/old_api` does the same for
TensorFlow 1.
"""

import collections
import collections.abc
import inspect
import math
import sys
import time
from types import ModuleType
from typing import Any

import wrapt

from ..tf1 import old_api

_NUMPY_NEW_NAMES = {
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


def restore_old_names() -> None:
    """Restore the standard library's names now, and each package's when it is imported."""
    moved_to_abc = set(collections.abc.__all__) - {"ByteString"}
    _add_missing(collections, **{name: getattr(collections.abc, name) for name in moved_to_abc})
    _add_missing(time, clock=time.perf_counter)
    _add_missing(inspect, getargspec=lambda function: inspect.getfullargspec(function)[:4])
    wrapt.register_post_import_hook(_restore_numpy, "numpy")
    wrapt.register_post_import_hook(_restore_torch, "torch")
    wrapt.register_post_import_hook(_restore_pillow, "PIL.Image")
    old_api.restore_when_needed()


def _add_missing(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        if name not in vars(owner):
            setattr(owner, name, value)


def _restore_numpy(numpy: ModuleType) -> None:
    _add_missing(numpy, int=int, float=float, bool=bool, object=object, str=str, complex=complex)
    _add_missing(numpy, asscalar=lambda array: array.item())
    _add_missing(numpy, **{old: getattr(numpy, new) for old, new in _NUMPY_NEW_NAMES.items()})


def _restore_torch(torch: Any) -> None:
    def zero_gradients(values: Any) -> None:
        if not isinstance(values, torch.Tensor):
            for value in values:
                zero_gradients(value)
        elif values.grad is not None:
            values.grad.detach_().zero_()

    _add_missing(sys.modules["torch.autograd.gradcheck"], zero_gradients=zero_gradients)
    _add_missing(torch.utils.data.dataloader._BaseDataLoaderIter, next=lambda self: next(self))

    six = sys.modules.setdefault("torch._six", ModuleType("torch._six"))
    _add_missing(six, inf=math.inf, string_classes=(str, bytes), int_classes=int)
    _add_missing(six, container_abcs=collections.abc)
    _add_missing(torch, _six=six)


def _restore_pillow(image: Any) -> None:
    _add_missing(image, ANTIALIAS=image.LANCZOS)
