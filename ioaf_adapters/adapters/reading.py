"""Helpers for reading an attack object."""

import importlib
import inspect
import math
import numbers
import weakref
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from ..core import Bound, Goal, as_tensor
from ..reporting import Scalar
from .hooks import RUNNING, NotCovered

T = TypeVar("T")

# They change from call to call, or do not change the attack.
_INCIDENTAL = frozenset({"seed", "verbose", "device", "batch_size", "sanity_checks"})
_MULTI_LABEL = weakref.WeakSet[nn.Module]()


def plain(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """The settings that are single values, as JSON can hold them."""
    found: dict[str, Scalar] = {}
    for name, value in values.items():
        if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
            value = value.item()
        if name not in _INCIDENTAL and isinstance(value, bool | int | float | str):
            finite = not isinstance(value, float) or math.isfinite(value)
            found[name] = value if finite else str(value)
    return found


def settings_of(attack: object) -> dict[str, Scalar]:
    """The current values of the attack's constructor arguments."""
    constructors = (vars(cls).get("__init__") for cls in type(attack).__mro__)
    codes = (each.__code__ for each in constructors if inspect.isfunction(each))
    arguments = (it.co_varnames[1 : it.co_argcount + it.co_kwonlyargcount] for it in codes)
    names = [name for each in arguments for name in each]
    return plain({name: vars(attack).get(name, vars(attack).get(f"_{name}")) for name in names})


def shallow_copy(original: T, **changes: Any) -> T:
    """A shallow copy made past `__getstate__` and `__setattr__`, which here have side effects."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


def module(package: str, name: str = "") -> Any:
    """A module of the library, under whatever name the running copy of it has."""
    return importlib.import_module(f"{_root(package)}.{name}".rstrip("."))


def _root(package: str) -> str:
    library, root = RUNNING.get()
    return root if library == package else package


def defined_in(source: ModuleType) -> set[str]:
    """The module's own classes and functions."""
    code = (it for it in list(vars(source).items()) if issubclass(type(it[1]), type | FunctionType))
    return {name for name, value in code if value.__module__ == source.__name__}


def _is_within(cls: type, package: str) -> bool:
    return f"{cls.__module__}.".startswith(f"{_root(package)}.")


def reach(steps: int | None, size: Any) -> float:
    """How far the steps go together, for an attack that has several of a known size."""
    if size is None or steps is None or steps < 2:
        return math.inf
    return steps * float(size if isinstance(size, float) else as_tensor(size).max())


def fixed_step(steps: int | None, size: Any) -> float:
    """The size, for an attack that takes several steps of it; and otherwise 0."""
    return far / (steps or 1) if math.isfinite(far := reach(steps, size)) else 0.0


def known_as(attack: object, package: str, table: Mapping[str, T]) -> T | None:
    """The table's row for the attack's class, or for its nearest ancestor in the library."""
    for cls in (attack if isinstance(attack, type) else type(attack)).__mro__:
        if _is_within(cls, package) and cls.__name__ in table:
            return table[cls.__name__]
    return None


def is_stock(item: object, method: str, package: str) -> bool:
    """Whether the library's own code, and not the user's, answers to this method."""
    owner = next(cls for cls in type(item).__mro__ if method in vars(cls))
    return method not in vars(item) and _is_within(owner, package)


def order(norm: Any) -> float:
    """The p of a norm, however a library spells it."""
    p = float(norm.removeprefix("L") if isinstance(norm, str) else norm)
    if p < 1 and p != 0:
        raise NotCovered(f"the norm L{p:g} is not covered")
    return p


def bound(value: Any, clean: Tensor, absent: float = math.nan) -> Bound:
    """A radius or an edge of the box, as a number or as a tensor that fits `clean`."""
    if value is None:
        return absent
    if isinstance(value, numbers.Real):
        return float(value)
    return as_tensor(value).to(clean).expand_as(clean)


def box(low: Any, high: Any, clean: Tensor) -> tuple[Bound, Bound]:
    return bound(low, clean, -math.inf), bound(high, clean, math.inf)


def inputs(values: Any, batch_size: int | None = None) -> Tensor:
    """A private copy of the clean inputs.

    A whole test set, which the attack only reads in batches, is copied only to get it to the host.
    """
    if not isinstance(values, Tensor) or not values.is_floating_point():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise NotCovered(f"only floating-point PyTorch inputs are covered, not {kind}")
    is_whole_set = batch_size is not None and len(values) > batch_size
    return values.detach().cpu() if is_whole_set else values.detach().clone()


def labels(values: Any, tags: bool = False) -> Tensor:
    """Class indices, from indices or from one row of weights per sample; shape (n,).

    Rows of zeros and ones stay tags if some row has not one 1, or if they are known to be `tags`.
    """
    found = as_tensor(values)
    if found.ndim != 2 or found.shape[1] == 1:
        return found.flatten().long()
    are_flags = ((found == 0) | (found == 1)).all()
    if are_flags and (tags or (found.sum(1) != 1).any()):
        return found.float()
    return Goal.predicted(found.float())


def labels_for(model: Any, values: Any) -> Tensor:
    """A small batch of a multi-label task may have one tag in each row, so its model is noted."""
    found = labels(values, tags=isinstance(model, nn.Module) and model in _MULTI_LABEL)
    if found.ndim == 2 and isinstance(model, nn.Module):
        _MULTI_LABEL.add(model)
    return found
