"""Lists what makes a model the one that it is: its modules, code, tensors and settings.

We follow attributes, closures and the globals that a function names, breadth first. Each object
gets a path, which says how we came to it. For `lambda x: network(squeeze(x, BITS))` the outline has
the modules of `network`, the functions `<lambda>` and `squeeze`, and the setting `.BITS`.

This runs at every call of an attack, so it reads no bytecode and goes only a few steps beyond a
module. Stored digests hash what it finds, and in which order, so these rules must not change:

- A number or a string is a setting. So is a list, a set or a dictionary of them, as a whole.
- In a list or a dictionary, tensors, arrays and further collections do not count, unless they are
  parameters. Such containers often are logs, which change with each call.
- A layer of Keras or TensorFlow is treated as a module is. Their arrays, and JAX's, count in any
  container, since JAX keeps its parameters in nested dictionaries.
- We do not look inside classes, nor into the objects of a few packages, which are listed below.
"""

import functools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
from torch import Tensor, nn

from ..frameworks import Bridge, objects, variables
from ..origins import framework_of
from .kinds import Kind, Plain, kind_of
from .parts import attributes_of, closure_variables

_MOST_STEPS = 5  # We follow so many attributes and closures, which is enough for each library.
_LARGEST_CONTAINER = 256  # A longer one is taken for data.
_OPAQUE_PACKAGES = frozenset({"builtins", "logging", "numpy", "threading", "torch", "_pytest"})
# A LightningModule holds its trainer, and through it the loops, the data and the logs.
_OPAQUE_PACKAGES |= {"lightning", "lightning_fabric", "pytorch_lightning"}
_OF_FRAMEWORKS = frozenset(get_args(objects.FrameworkKind))

_Step = tuple[str, Any, int]
"""An object that waits for its visit: its path, the object, and the number of steps to it."""


class ArrayScalar(float):
    """A setting that is a single float of NumPy, TensorFlow or JAX. No stored digest has it."""


@dataclass
class Outline:
    """What a model consists of. All lists are in the order in which we met their items."""

    source: Any = None
    """The object that the user gave as the model, or a tuple of several."""
    modules: list[nn.Module] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    """The tensors that are no parameter or buffer of a module."""
    arrays: list[np.ndarray] = field(default_factory=list)
    """The arrays of floats, such as the weights of a scikit-learn model."""
    layers: list[Any] = field(default_factory=list)
    """The layers and models of Keras, and the modules of TensorFlow."""
    variables: list[Any] = field(default_factory=list)
    """The variables and arrays of TensorFlow, Keras and JAX that hold floats."""
    layout: list[str] = field(default_factory=list)
    """The full name of each module's class, function and other callable."""
    code: list[Any] = field(default_factory=list)
    """The functions, and the classes of all other objects."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings by path. A collection is a tuple of its plain values, each with its key."""
    attributes: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    """The module and the name of each attribute of a module, by path."""

    def forward_hooks(self) -> list[Any]:
        """Return the hooks that run before or after the forward pass of each module."""
        hooks: list[Any] = []
        for module in self.modules:
            hooks += module._forward_pre_hooks.values()
            hooks += module._forward_hooks.values()
        return hooks


def fill_in(outline: Outline) -> None:
    """Add to an empty outline all that its `source` leads to."""
    met: set[int] = set()
    queue: list[_Step] = [("", outline.source, 0)]
    for path, item, steps in queue:
        if item is None or id(item) in met:
            continue
        if type(item) is Bridge:  # It is ours, and no part of the model.
            item = item.__wrapped__
        kind = kind_of(type(item))
        if kind in ("wrapper", "instance"):
            kind = _claimed_kind(item)
        is_in_container = path.endswith("]")
        if kind == "plain":
            if not is_in_container:
                outline.settings[path] = item
            continue
        if _is_scalar_array(item, kind):
            if not is_in_container:
                outline.settings[path] = ArrayScalar(item)
            continue
        met.add(id(item))
        if isinstance(item, (list, dict, set, frozenset)) and not is_in_container:
            outline.settings[path] = _plain_items(item)
        if kind == "module":
            queue += _add_module(outline, path, item, steps)
        elif kind == "tensor":
            if not is_in_container or isinstance(item, nn.Parameter):
                outline.tensors.append(item)
        elif kind == "array":
            if not is_in_container and item.dtype.kind == "f":
                outline.arrays.append(item)
        elif kind in _OF_FRAMEWORKS:
            queue += _add_part_of_framework(outline, (path, item, steps), kind)
        elif kind != "generator":
            if steps < _MOST_STEPS:
                _add_code(outline, item)
                queue += [(path + suffix, part, steps + 1) for suffix, part in _parts(item)]
            if kind == "instance" or steps >= _MOST_STEPS:
                queue += [(path, array, steps) for array in objects.arrays_in_tree(item)]


def _is_scalar_array(item: Any, kind: Kind) -> bool:
    is_constant = kind == "constant" and not len(item.shape) and variables.holds_floats(item)
    return is_constant or issubclass(type(item), np.floating)


def _claimed_kind(item: object) -> Kind:
    """Return the kind that the object claims to have. A proxy claims that of what it wraps."""
    claimed = getattr(item, "__class__", None)
    return kind_of(claimed if isinstance(claimed, type) else type(item))


def _add_module(outline: Outline, path: str, module: nn.Module, steps: int) -> list[_Step]:
    """Add a module, and return its parts. Going to a submodule does not count as a step."""
    outline.modules.append(module)
    outline.code.append(type(module))
    outline.layout.append(_full_name(type(module)))
    parts: list[_Step] = []
    for name, child in list(module._modules.items()):
        parts.append((f"{path}.{name}", child, steps))
    if not _keeps_records(module):
        for name, value in attributes_of(module):
            attribute_path = f"{path}.{name}"
            parts.append((attribute_path, value, steps + 1))
            outline.attributes[attribute_path] = module, name
    return parts


def _add_part_of_framework(outline: Outline, step: _Step, kind: Kind) -> list[_Step]:
    """Add an object of another framework, and return its parts, to which it is no further step."""
    path, item, steps = step
    if kind in ("variable", "constant"):
        if variables.has_values(item) and variables.holds_floats(item):
            outline.variables.append(item)
        return []
    if kind == "layer":
        outline.layers.append(item)
        outline.code.append(type(item))
        outline.layout.append(_full_name(type(item)))
    parts: list[_Step] = []
    for name, part in objects.parts_of(item, is_layer=kind == "layer"):
        if isinstance(part, list | tuple) and _are_of_frameworks(part):
            parts += [(f"{path}.{name}.{index}", child, steps) for index, child in enumerate(part)]
        else:
            parts.append((f"{path}.{name}", part, steps))
    return parts


def _are_of_frameworks(items: Iterable[Any]) -> bool:
    return all(kind_of(type(item)) in _OF_FRAMEWORKS for item in items)


def _add_code(outline: Outline, item: object) -> None:
    if isinstance(item, types.FunctionType):
        outline.code.append(item)
        outline.layout.append(f"{_full_name(item)}:{item.__code__.co_firstlineno}")
        return
    outline.code.append(type(item))
    if callable(item):
        named = item if hasattr(item, "__name__") else type(item)
        outline.layout.append(_full_name(named))


def _keeps_records(module: nn.Module) -> bool:
    """Return whether the module's attributes are tallies, which are no settings of the model."""
    is_metric = type(module).__module__.startswith("torchmetrics.")
    return is_metric or isinstance(module, nn.parallel.DistributedDataParallel)


def _full_name(item: Any) -> str:
    """Stored model digests hash these, so `zoo` and `mitigations` must keep their module paths."""
    module = str(getattr(item, "__module__", "")).replace("__mp_main__", "__main__")
    return f"{module}.{getattr(item, '__qualname__', item.__name__)}"


def _plain_items(collection: Any) -> tuple[tuple[Any, Any], ...]:
    """Return the pairs of a key and a value in which both are plain. A set's keys are all 0."""
    if len(collection) > _LARGEST_CONTAINER:
        return ()
    if isinstance(collection, dict):
        items = list(collection.items())
    elif isinstance(collection, list):
        items = list(enumerate(collection))
    else:
        items = [(0, value) for value in sorted(collection, key=_plain_text)]
    return tuple(item for item in items if all(isinstance(part, Plain) for part in item))


def _plain_text(value: object) -> str:
    return repr(value) if isinstance(value, Plain) else ""


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    """Yield each object that this one holds, after the text by which its path is longer."""
    if isinstance(item, (tuple, list, dict)):
        if len(item) <= _LARGEST_CONTAINER:
            values = item.values() if isinstance(item, dict) else item
            suffix = ".{}" if isinstance(item, tuple) else "[{}]"
            for index, value in enumerate(list(values)):
                yield suffix.format(index), value
    elif isinstance(item, types.MethodType):
        yield ".self", item.__self__
        yield ".function", item.__func__
    elif isinstance(item, functools.partial):
        yield ".function", item.func
        yield ".args", item.args
        for name, value in item.keywords.items():
            yield f".{name}", value
    elif isinstance(item, types.FunctionType):
        yield from _parts_of_function(item)
    elif not isinstance(item, type) and not _is_opaque(type(item).__module__):
        for name, value in attributes_of(item):
            yield f".{name}", value


def _parts_of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield its closure, its defaults, and the globals that it names, as `_parts` does."""
    for name, value in closure_variables(function).items():
        yield f".{name}", value
    yield ".defaults", function.__defaults__
    if _is_opaque(function.__module__):
        return
    names = function.__code__.co_names
    for name in names:
        value = function.__globals__.get(name)
        if not isinstance(value, types.ModuleType):
            yield f".{name}", value
        elif not _is_opaque(value.__name__):  # The function may read `config.BITS`.
            for attribute in names:
                yield f".{name}.{attribute}", vars(value).get(attribute)


def _is_opaque(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _OPAQUE_PACKAGES or bool(framework_of(package))
