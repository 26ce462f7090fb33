"""Tells one evaluation from another, by the line that called the attack and by the model.

A program attacks its test set in batches, and all those calls belong to one evaluation. A call from
another line, or on other weights, starts a new one. This module has the means to compare calls:

- A `Site` is the user's line that made a call.
- `weights_digest` and `settings_digest` identify a model within this process. They are taken at
  every call, and show even a small change.
- `stored_digest` identifies a model across libraries, processes and releases. Reports hold it, so
  its value for a model must never change.
"""

import hashlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._interruptions import raise_if_interruption
from ..core import CPU, ModelState, Obstacle
from ..core.bytecode.frames import stack_from
from ..core.isolation import refuse_sharded
from ..core.origins import is_of_the_user
from ..reporting.notices import ipython

_SKETCH_LENGTH = 64  # We pick so many values of each tensor. Stored model digests depend on it.
_HUGE = 2**22  # We remember the sum of a tensor with more values than this.
_SAMPLE_LENGTH = 4096  # So many values of a huge tensor show whether its sum is still right.
_MOST_SUMS = 1024
_LISTED_OBSTACLES = 3
_OURS = f"{__name__.partition('.')[0]}."
_OUR_DEMO = f"{_OURS}cli.demo"  # It calls attacks as a user does.
_GO_BETWEENS = (_OURS, "torch.utils._contextlib.", "torch.nn.modules.module.")
# The classes of these Python modules hold a model, and are no part of it. Each library adds more.
_WRAPPERS = ("torch.nn.parallel.", "torch.nn.modules.loss.")
_NOT_IN_DIGEST = (*_WRAPPERS, "torch.nn.modules.container.", "builtins.", "typing.")

_known_sums: dict[tuple[float, ...], Tensor] = {}
# For each module, these are the names of the weights that it writes as it is queried: a test-time
# adaptation's, or a Bayesian layer's draw. They neither tell two models apart nor show training.
_self_written = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Site:
    """The user's line that called the attack. `route` is a hash of the calls that led there."""

    path: str
    line: int
    route: int

    def __str__(self) -> str:
        cell = _cell_name(self.path)
        if cell:
            return f"{cell}:{self.line}"
        try:
            return f"{_shown_path(self.path, os.getcwd())}:{self.line}"
        except OSError as error:
            raise_if_interruption(error)
            return f"{Path(self.path).name}:{self.line}"


def _cell_name(path: str) -> str | None:
    """Return a name such as "In[3]" if IPython has made up this file name for a cell."""
    describe = getattr(getattr(ipython(), "compile", None), "format_code_name", None)
    description = describe(path) if describe else None
    return description[1] if description else None


@lru_cache(maxsize=256)
def _shown_path(name: str, folder: str) -> str:
    """Return a file's path from the working folder, unless that would show the user's name."""
    path = Path(name)
    home = Path(os.path.expanduser("~"))
    shows_home = path.is_relative_to(home) and not Path(folder).is_relative_to(home)
    if shows_home or not path.is_relative_to(folder):
        return path.name
    return str(path.relative_to(folder))


def named(obstacle: Obstacle) -> str:
    """Describe an operation that blocks the gradient, as in "round at defence.py:12"."""
    return f"{obstacle.kind} at {Site(obstacle.file, obstacle.line, route=0)}"


def listed(obstacles: list[Obstacle]) -> str:
    """Describe the first few, as in "the round at defence.py:12 and the sign at defence.py:15"."""
    return " and ".join(f"the {named(obstacle)}" for obstacle in obstacles[:_LISTED_OBSTACLES])


def is_go_between(frame: FrameType) -> bool:
    """Return whether the frame is ours, or one of PyTorch's that only passes a call on."""
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(_GO_BETWEENS) and not module.startswith(_OUR_DEMO)


def call_site(*packages: str) -> Site:
    """Return the site of the innermost frame that is neither ours nor one of these packages'."""
    skipped = tuple(f"{package}." for package in packages)
    lines = []
    for frame in stack_from(sys._getframe(1)):
        module = f"{frame.f_globals.get('__name__')}."
        if not is_go_between(frame) and not module.startswith(skipped):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
    path, line = lines[0] if lines else ("<unknown>", 0)
    return Site(path, line, route=hash(tuple(lines)))


@dataclass(frozen=True)
class Fingerprint:
    """A summary of some tensors' values, since version counters miss a write through `.data`.

    `sketch` has evenly spaced values of each tensor. `digest` is a hash of those, and of each
    tensor's sum. It is comparable only within this process.
    """

    digest: int
    sketch: Tensor

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Fingerprint":
        """Return the fingerprint of those of the tensors that are dense and hold floats."""
        dense = [tensor.detach().flatten() for tensor in tensors if _is_dense(tensor)]
        if not dense:
            return cls(0, torch.zeros(0, device=CPU))
        device = dense[0].device
        picks = (values[:: values.shape[0] // _SKETCH_LENGTH + 1] for values in dense)
        sketch = torch.cat([_as_float32(picked, device) for picked in picks]).cpu()
        sums = torch.stack([_as_float32(_sum_of(values), device) for values in dense]).cpu()
        return cls(hash(sketch.numpy().tobytes() + sums.numpy().tobytes()), sketch)

    @classmethod
    def of_weights(cls, state: ModelState) -> "Fingerprint":
        """Return the fingerprint of a model's weights.

        A weight that the model writes itself counts by the module that has it, not by its values.
        """
        refuse_sharded(state.modules)
        steady_weights = []
        self_writing_modules = []
        for owner, name, weight in state.named_weights():
            if _self_written and name in _self_written.get(owner, ()):
                self_writing_modules.append(id(owner))
            else:
                steady_weights.append(weight)
        steady = cls.of(steady_weights)
        if not self_writing_modules:
            return steady
        return cls(hash((steady.digest, *self_writing_modules)), steady.sketch)

    def change_from(self, other: "Fingerprint") -> float:
        """Return the distance between the two sketches, as a share of the other's norm."""
        if self.sketch.shape != other.sketch.shape:
            return float("inf")
        return float((self.sketch - other.sketch).norm() / other.sketch.norm())


def _as_float32(values: Tensor, device: torch.device) -> Tensor:
    """Convert the values. Even a call of `to` that changes nothing takes time, for each weight."""
    if values.dtype is torch.float32 and values.device == device:
        return values
    return values.to(device, torch.float32)


def _sum_of(values: Tensor) -> Tensor:
    """Return the sum. A huge tensor is added up anew only if it shows a sign of a change."""
    if values.numel() <= _HUGE or values.is_inference():
        return values.sum(dtype=torch.float32)
    sample = values[:: len(values) // _SAMPLE_LENGTH]
    key = values.data_ptr(), len(values), values._version, sample.sum(dtype=torch.float32).item()
    if key not in _known_sums:
        if len(_known_sums) >= _MOST_SUMS:
            _known_sums.clear()
        _known_sums[key] = values.sum(dtype=torch.float32)
    return _known_sums[key]


def _is_dense(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided and tensor.is_floating_point() and not tensor.is_meta


def weights_digest(state: ModelState) -> int:
    """Return a hash of the model's weights, which is comparable within this process."""
    return Fingerprint.of_weights(state).digest


def settings_digest(state: ModelState, volatile: set[str]) -> int:
    """Return a hash of the model's code and settings, without those at the `volatile` paths."""
    steady = ((path, value) for path, value in state.settings.items() if path not in volatile)
    return hash((*state.layout, *steady))


def note_self_written(state: ModelState, written: list[Tensor]) -> bool:
    """Note that our queries made the model write these tensors.

    Return whether one of them is a weight of which we did not know that, so that the model's
    fingerprint is another one from now on.
    """
    if not written:
        return False
    written_ids = set(map(id, written))
    is_news = False
    for owner, name, weight in state.named_weights():
        if id(weight) in written_ids:
            known_names = _self_written.setdefault(owner, set())
            is_news |= name not in known_names
            known_names.add(name)
    return is_news


def stored_digest(state: ModelState, wrappers: tuple[str, ...]) -> str:
    """Return a digest that is the same for the same model in any library, process and release.

    `wrappers` are the prefixes of the Python modules in which the libraries wrap a model.
    """
    refuse_sharded(state.modules)
    wrappers = (*_NOT_IN_DIGEST, *wrappers)
    words = [name for name in state.layout if not name.startswith(wrappers)]
    for module in _without_wrappers(state.modules, wrappers):
        for name, value in vars(module).items():
            # Integers are left out, since they often are counters.
            if type(value) in (float, str) and not name.startswith("_"):
                words.append(f"{name}={value}")
    sketches = (Fingerprint.of([weight]).sketch for weight in state.weights())
    weights = sorted(sketch.numpy().tobytes() for sketch in sketches)
    text = " ".join(sorted(words)).encode()
    return hashlib.sha256(b"".join([text, *weights])).hexdigest()[:8]


def model_class(state: ModelState, wrappers: tuple[str, ...]) -> str:
    """Return the name under which a report shows the model, such as "ResNet"."""
    part = _main_part(state, wrappers)
    name = getattr(part, "__name__", type(part).__name__)
    return getattr(part, "original_name", name)  # A scripted module remembers its class.


def _main_part(state: ModelState, wrappers: tuple[str, ...]) -> Any:
    """Return the outermost module that is not PyTorch's and has at least half of the weights.

    If there is none, return the outermost module of all, or another framework's outermost layer,
    or else the function that is the model.
    """
    modules = _without_wrappers(state.modules, (*wrappers, *_WRAPPERS, "torch._dynamo."))
    total = _count_values(state.parameters())
    for module in modules:
        is_of_pytorch = type(module).__module__.startswith("torch.")
        if not is_of_pytorch and 2 * _count_values(module.parameters()) >= total:
            return module
    if modules:
        return modules[0]
    if state.layers:
        return state.layers[0]
    if state.variables:  # A model of JAX is a function, which a library's object may hold.
        functions = (part for part in state.code if isinstance(part, FunctionType))
        for function in functions:
            if is_of_the_user(function.__code__, function.__globals__):
                return function
    return getattr(state.source, "model", state.source)


def _without_wrappers(modules: list[nn.Module], wrappers: tuple[str, ...]) -> list[nn.Module]:
    return [module for module in modules if not f"{type(module).__module__}.".startswith(wrappers)]


def _count_values(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if _is_dense(tensor))
