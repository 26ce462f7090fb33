"""What makes a model the one that it is, whether a module, a closure or a library's wrapper."""

import functools
import itertools
import random
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

BatchNorm = nn.modules.batchnorm._BatchNorm
_DEPTH = 5  # of attributes and closures, outside modules: enough for each library's wrapper
_LARGEST_CONTAINER = 256  # a longer one is taken for data
_HUGE_ARRAY = 2**22  # values
_SAMPLE_LENGTH = 4096
_PLAIN = (int, float, str)
_COLLECTIONS = (list, dict, set, frozenset)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_OPAQUE_PACKAGES = frozenset({"builtins", "logging", "numpy", "threading", "torch", "_pytest"})
# A LightningModule holds its trainer, and through it the loops, the data and the logs.
_OPAQUE_PACKAGES |= {"lightning", "lightning_fabric", "pytorch_lightning"}


@dataclass
class ModelState:
    """`layout` names the code that was met, and `settings` holds the plain values beside it.

    A list, a set or a dictionary is one setting: a tuple of its plain values, each with its key.
    """

    source: Any = None
    modules: list[nn.Module] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # those that are in no module
    arrays: list[np.ndarray] = field(default_factory=list)  # a scikit-learn model's weights
    layout: list[str] = field(default_factory=list)
    code: list[Any] = field(default_factory=list)  # the functions met, and the objects' classes
    settings: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)  # of the modules

    def parameters(self) -> list[Tensor]:
        held = (each for module in self.modules for each in module._parameters.values())
        return [each for each in held if each is not None]

    def weights(self) -> list[Tensor]:
        return [tensor for _, _, tensor in self.held_weights()]

    def held_weights(self) -> list[tuple[object, str, Tensor]]:
        """Each with its holder, and its name there.

        Buffers and loose tensors may be state, so they count only when there is nothing else.
        """

        def of_modules(table: str) -> list[tuple[object, str, Tensor]]:
            tables = ((it, vars(it)[table].items()) for it in self.modules)
            return [(it, key, one) for it, its in tables for key, one in its if one is not None]

        arrays = map(_as_weight, self.arrays)
        loose = ((each, "", each) for each in itertools.chain(self.tensors, arrays))
        return of_modules("_parameters") or [*of_modules("_buffers"), *loose]

    def forward_hooks(self) -> list[Any]:
        """Return the hooks that run before or after the forward pass of each module."""
        hooks: list[Any] = []
        for module in self.modules:
            hooks += module._forward_pre_hooks.values()
            hooks += module._forward_hooks.values()
        return hooks

    def modes(self) -> dict[nn.Module, bool]:
        return {module: module.training for module in self.modules}

    def mixes_rows(self) -> bool:
        """Whether BatchNorm makes a sample's scores depend on the rest of its batch."""
        return any(isinstance(each, BatchNorm) and each.training for each in self.modules)

    def drops_out(self) -> bool:
        dropout = nn.modules.dropout._DropoutNd
        return any(isinstance(each, dropout) and each.training and each.p for each in self.modules)


def _as_weight(array: np.ndarray) -> Tensor:
    """Return a copy of an array, or of evenly spaced values of a huge one."""
    if array.size > _HUGE_ARRAY:
        array = array.flat[:: array.size // _SAMPLE_LENGTH]
    return torch.from_numpy(array.astype(np.float64))


@contextmanager
def in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Meanwhile each of these modules is in training mode or not, as given."""
    with ExitStack() as undo:
        for module, training in modes.items():
            undo.callback(setattr, module, "training", module.training)
            module.training = training
        yield


def state_of(source: object) -> ModelState:
    """Follow attributes, closures and the globals that a function names, breadth first."""
    state = ModelState(source)
    met: set[int] = set()
    queue: list[tuple[str, Any, int]] = [("", source, 0)]
    for path, item, depth in queue:
        listed = path.endswith("]")  # lists and dicts often are logs, which change with each call
        if isinstance(item, _PLAIN):
            if not listed:
                state.settings[path] = item
        elif item is not None and id(item) not in met:
            met.add(id(item))
            if isinstance(item, _COLLECTIONS) and not listed:
                state.settings[path] = _plain_items(item)
            if isinstance(item, nn.Module):
                state.modules.append(item)
                state.code.append(type(item))
                state.layout.append(_name(type(item)))
                queue += [(f"{path}.{name}", child, depth) for name, child in item._modules.items()]
                if not _keeps_records(item):
                    for step, part in _attributes(item):
                        queue.append((path + step, part, depth + 1))
                        state.attributes[path + step] = item, step[1:]
            elif isinstance(item, Tensor):
                if not listed or isinstance(item, nn.Parameter):
                    state.tensors.append(item)
            elif isinstance(item, np.ndarray):
                if not listed and item.dtype.kind == "f":
                    state.arrays.append(item)
            elif depth < _DEPTH and not isinstance(item, Generator):
                state.code.append(item if isinstance(item, types.FunctionType) else type(item))
                if isinstance(item, types.FunctionType):
                    state.layout.append(f"{_name(item)}:{item.__code__.co_firstlineno}")
                elif callable(item):
                    state.layout.append(_name(item if hasattr(item, "__name__") else type(item)))
                queue += [(path + step, part, depth + 1) for step, part in _parts(item)]
    return state


def _plain_items(collection: Any) -> tuple[tuple[Any, Any], ...]:
    if len(collection) > _LARGEST_CONTAINER:
        return ()
    if isinstance(collection, dict):
        items = list(collection.items())
    elif isinstance(collection, list):
        items = list(enumerate(collection))
    else:
        items = [(0, value) for value in sorted(collection, key=_plain_text)]
    return tuple(item for item in items if all(isinstance(part, _PLAIN) for part in item))


def _plain_text(value: object) -> str:
    return repr(value) if isinstance(value, _PLAIN) else ""


def _keeps_records(module: nn.Module) -> bool:
    is_metric = type(module).__module__.startswith("torchmetrics.")
    return is_metric or isinstance(module, nn.parallel.DistributedDataParallel)


def _name(item: Any) -> str:
    """Stored model digests hash these, so `zoo` and `mitigations` must keep their module paths."""
    module = str(getattr(item, "__module__", "")).replace("__mp_main__", "__main__")
    return f"{module}.{getattr(item, '__qualname__', item.__name__)}"


def _attributes(item: object) -> list[tuple[str, Any]]:
    table = dict(getattr(item, "__dict__", ()))
    names = itertools.filterfalse(MODULE_INTERNALS.__contains__, table)
    return [(f".{name}", table[name]) for name in names]


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, types.MethodType):
        yield from ((".self", item.__self__), (".function", item.__func__))
    elif isinstance(item, functools.partial):
        yield from ((".function", item.func), (".args", item.args))
        yield from ((f".{name}", value) for name, value in item.keywords.items())
    elif isinstance(item, types.FunctionType):
        yield from _captured(item)
    elif isinstance(item, tuple | list | dict):
        if len(item) <= _LARGEST_CONTAINER:
            values = list(item.values() if isinstance(item, dict) else item)
            step = ".{}" if isinstance(item, tuple) else "[{}]"
            yield from ((step.format(i), value) for i, value in enumerate(values))
    elif not isinstance(item, type) and not _is_opaque(type(item).__module__):
        yield from _attributes(item)


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f".{name}", cell.cell_contents
        except ValueError:  # a variable that is not assigned yet
            continue
    yield ".defaults", function.__defaults__
    if _is_opaque(function.__module__):
        return
    for name in code.co_names:
        value = function.__globals__.get(name)
        if not isinstance(value, types.ModuleType):
            yield f".{name}", value
        elif not _is_opaque(value.__name__):
            yield from ((f".{name}.{key}", vars(value).get(key)) for key in code.co_names)


def _is_opaque(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _OPAQUE_PACKAGES
