"""Helpers that the adapters share to read an attack's settings, class, inputs and labels.

They turn the many ways in which libraries spell a norm, a bound or a label into our own, and
raise `NotCovered` for what we cannot measure. A `package` is a library's usual import name. If the
running attack comes from a copy of that library under another name, the copy is meant.
"""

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
from ..core.frameworks import Backend, backend_of_array
from ..recording import ChannelAxis
from ..reporting import Scalar
from .arrays import is_symbolic, transformation
from .hooks import RUNNING, NotCovered

T = TypeVar("T")

# These settings change from call to call, or do not change the attack.
_INCIDENTAL = frozenset({"seed", "verbose", "device", "batch_size", "sanity_checks"})
_MULTI_LABEL_MODELS = weakref.WeakSet[nn.Module]()


def plain(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """Return the settings that are single values, in a form that JSON can hold."""
    settings: dict[str, Scalar] = {}
    for name, value in values.items():
        if backend_of_array(value) and not is_symbolic(value) and len(value.shape) == 0:
            value = as_tensor(value)
        if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            value = str(value)
        if name not in _INCIDENTAL and isinstance(value, bool | int | float | str):
            settings[name] = value
    return settings


def settings_of(attack: object) -> dict[str, Scalar]:
    """Return the present values of the arguments of the attack's constructors.

    Each is looked for in an attribute of the same name, with or without a leading underscore.
    """
    names: list[str] = []
    for cls in type(attack).__mro__:
        constructor = vars(cls).get("__init__")
        if inspect.isfunction(constructor):
            code = constructor.__code__
            names += code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    attributes = vars(attack)
    return plain({name: attributes.get(name, attributes.get(f"_{name}")) for name in names})


def shallow_copy(original: T, **changes: Any) -> T:
    """Return a shallow copy with these attributes changed.

    It bypasses `__getstate__` and `__setattr__`, which have side effects in some libraries.
    """
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


def module(package: str, name: str = "") -> Any:
    """Import a module of the library, or without a `name` its top package."""
    return importlib.import_module(f"{_import_name(package)}.{name}".rstrip("."))


def _import_name(package: str) -> str:
    running_library, import_name = RUNNING.get()
    if running_library == package:
        return import_name
    return package


def defined_in(source: ModuleType) -> set[str]:
    """Return the names of the classes and functions that the module defines and does not import."""
    names = set()
    for name, value in list(vars(source).items()):
        # `isinstance` would ask for `__class__`, which a lazy object may answer by loading.
        if issubclass(type(value), type | FunctionType) and value.__module__ == source.__name__:
            names.add(name)
    return names


def _is_within(cls: type, package: str) -> bool:
    return f"{cls.__module__}.".startswith(f"{_import_name(package)}.")


def reach(steps: int | None, size: Any) -> float:
    """Return how far the steps go together, or infinity unless several have a known size."""
    if size is None or steps is None or steps < 2:
        return math.inf
    if not isinstance(size, float):
        size = as_tensor(size).max()
    return steps * float(size)


def fixed_step(steps: int | None, size: Any) -> float:
    """Return the step size as a number, or 0 unless several steps have a known size."""
    distance = reach(steps, size)
    if steps is None or not math.isfinite(distance):
        return 0.0
    return distance / steps


def known_as(attack: object, package: str, table: Mapping[str, T]) -> T | None:
    """Return the table's row for the attack's class, or for its nearest ancestor in the library.

    The table is by class name. `attack` may also be the class itself.
    """
    attack_class = attack if isinstance(attack, type) else type(attack)
    for cls in attack_class.__mro__:
        if _is_within(cls, package) and cls.__name__ in table:
            return table[cls.__name__]
    return None


def is_a(item: object, package: str, class_name: str) -> bool:
    """Return whether the item is an instance of the library's class of this name."""
    return bool(known_as(item, package, {class_name: True}))


def is_stock(item: object, method: str, package: str) -> bool:
    """Return whether this method of the item is the library's own, and not a user's override."""
    defining_class = next(cls for cls in type(item).__mro__ if method in vars(cls))
    return method not in vars(item) and _is_within(defining_class, package)


def is_plain_cross_entropy(criterion: Any) -> bool:
    """Return whether this is PyTorch's cross-entropy, with no class weights and no smoothing."""
    if type(criterion) is not nn.CrossEntropyLoss:
        return False
    return criterion.weight is None and not criterion.label_smoothing


def order(norm: Any) -> float:
    """Return the p of a norm that is spelled as 2, "2", "L2", "inf" or "Linf"."""
    if isinstance(norm, str):
        norm = norm.removeprefix("L")
    p = float(norm)
    if p < 1 and p != 0:
        raise NotCovered(f"the norm L{p:g} is not covered")
    return p


def bound(value: Any, clean: Tensor, absent: float = math.nan) -> Bound:
    """Return a radius or an edge of the box, as a number or as a tensor in the shape of `clean`."""
    if value is None:
        return absent
    if isinstance(value, numbers.Real):
        return float(value)
    return as_tensor(value).to(clean).expand_as(clean)


def box(low: Any, high: Any, clean: Tensor) -> tuple[Bound, Bound]:
    """Return the lowest and highest values of the inputs. An edge that is None is infinite."""
    return bound(low, clean, absent=-math.inf), bound(high, clean, absent=math.inf)


def channels_first(attack_name: str) -> ChannelAxis:
    """Return the channel axis of an attack that works only on images with their channels first."""
    cure = "Pass images of shape (n, channels, height, width), and permute them inside the model."
    return ChannelAxis(True, f"{attack_name} expects the channels first", cure)


def refuse_tracing(backend: Backend | None) -> None:
    """Raise `NotCovered` if the attack is being traced, and so will return symbolic results."""
    tracer = backend and transformation(backend)
    if tracer:
        raise NotCovered(
            f"it was called inside {tracer}, where its results have no values that we could read. "
            "Pass the examples that come out of that to ioaf.check_examples, or call the attack "
            "outside it"
        )


def inputs(values: Any, batch_size: int | None = None) -> Tensor:
    """Return a private copy of the clean inputs.

    A whole test set, which the attack only reads in batches, is copied only to get it to the host.
    """
    backend = backend_of_array(values)
    if backend:
        refuse_tracing(backend)
        values = as_tensor(values)
    if not isinstance(values, Tensor) or not values.is_floating_point():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise NotCovered(
            f"only floating-point inputs of PyTorch, TensorFlow and JAX are covered, not {kind}"
        )
    is_whole_set = batch_size is not None and len(values) > batch_size
    if is_whole_set:
        return values.detach().cpu()
    return values.detach().clone()


def labels(values: Any, tags: bool = False) -> Tensor:
    """Return class indices, shape (n,), from indices or from one row of weights per sample.

    Rows of zeros and ones may instead be the tags of a multi-label task. They keep their shape
    (n, tags) if some row does not have exactly one 1, or if `tags` says that they are tags.
    """
    table = as_tensor(values)
    if table.ndim != 2 or table.shape[1] == 1:
        return table.flatten().long()
    are_flags = ((table == 0) | (table == 1)).all()
    if are_flags and (tags or (table.sum(1) != 1).any()):
        return table.float()
    return Goal.predicted(table.float())


def labels_for(model: Any, values: Any) -> Tensor:
    """Return `labels(values)`, and remember a model whose labels are tags.

    A later, small batch of that task may have one tag in each row, and so look one-hot.
    """
    if not isinstance(model, nn.Module):
        return labels(values)
    result = labels(values, tags=model in _MULTI_LABEL_MODELS)
    if result.ndim == 2:
        _MULTI_LABEL_MODELS.add(model)
    return result
