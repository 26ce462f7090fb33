"""What tells one evaluation from another: the call site and the model."""

import hashlib
import os
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._interruptions import raise_if_interruption
from ..attacks.tracing import Obstacle
from ..core import CPU, ModelState
from ..core.isolation import refuse_sharded
from ..reporting.notices import ipython

_SKETCH_LENGTH = 64  # values of each tensor; stored model digests depend on it
_HUGE = 2**22  # values in a tensor, beyond which we remember its sum
_SAMPLE_LENGTH = 4096
_MOST_SUMS = 1024
_SUMS: dict[tuple[float, ...], Tensor] = {}
_OURS = f"{__name__.partition('.')[0]}."
_OUR_USER = f"{_OURS}cli.demo"  # it calls attacks as a user does
_LISTED_OBSTACLES = 3
_PLUMBING = (_OURS, "torch.utils._contextlib.", "torch.nn.modules.module.")
# They hold a model, and are no part of it. Each library adds its own.
_WRAPPERS = (
    *("torch.nn.parallel.", "torch.nn.modules.loss.", "torch.nn.modules.container."),
    *("builtins.", "typing."),
)
# By holder, the names of weights that a model writes as it is queried: a test-time adaptation's,
# or a Bayesian layer's draw. They neither tell two models apart nor show training.
_SELF_WRITTEN = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Site:
    """The user's line that called the attack, and a digest of the calls that led there."""

    path: str
    line: int
    route: int

    def __str__(self) -> str:
        if cell := _cell(self.path):
            return f"{cell}:{self.line}"
        try:
            return f"{_relative(self.path, os.getcwd())}:{self.line}"
        except OSError as error:
            raise_if_interruption(error)
            return f"{Path(self.path).name}:{self.line}"


def _cell(path: str) -> str | None:
    """As "In[3]", if this is the file name that IPython has made up for a cell."""
    namer = getattr(getattr(ipython(), "compile", None), "format_code_name", None)
    return found[1] if namer and (found := namer(path)) else None


@lru_cache(maxsize=256)
def _relative(name: str, folder: str) -> str:
    path = Path(name)
    home = Path(os.path.expanduser("~"))
    shows_home = path.is_relative_to(home) and not Path(folder).is_relative_to(home)
    if shows_home or not path.is_relative_to(folder):
        return path.name
    return str(path.relative_to(folder))


def named(obstacle: Obstacle) -> str:
    """As "round at defence.py:12"."""
    return f"{obstacle.kind} at {Site(obstacle.file, obstacle.line, 0)}"


def listed(obstacles: list[Obstacle]) -> str:
    """The first few, as "the round at defence.py:12 and the argmax at defence.py:15"."""
    return " and ".join(f"the {named(each)}" for each in obstacles[:_LISTED_OBSTACLES])


def is_go_between(frame: FrameType) -> bool:
    """Return whether the frame is ours, or one of PyTorch's that only passes a call on."""
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(_PLUMBING) and not module.startswith(_OUR_USER)


def call_site(*packages: str) -> Site:
    """The innermost frame that is neither ours nor one of these packages'."""
    frames = []
    skipped = tuple(f"{package}." for package in packages)
    frame: FrameType | None = sys._getframe()
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if not is_go_between(frame) and not module.startswith(skipped):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return Site(*(frames[0] if frames else ("<unknown>", 0)), route=hash(tuple(frames)))


@dataclass(frozen=True)
class Fingerprint:
    """Some values of some tensors. Version counters would miss a write through `.data`."""

    digest: int
    sketch: Tensor

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Fingerprint":
        dense = [each.detach().flatten() for each in tensors if _is_dense(each)]
        if not dense:
            return cls(0, torch.zeros(0, device=CPU))
        device = dense[0].device
        picks = (each[:: each.shape[0] // _SKETCH_LENGTH + 1] for each in dense)
        sketch = torch.cat([each.to(device, torch.float32) for each in picks]).cpu()
        sums = torch.stack([_sum_of(values).to(device) for values in dense]).cpu()
        return cls(hash(sketch.numpy().tobytes() + sums.numpy().tobytes()), sketch)

    @classmethod
    def of_weights(cls, state: ModelState) -> "Fingerprint":
        """One that the model writes itself counts by where it is held, and not by its values."""
        refuse_sharded(state.modules)
        steady, places = [], []
        for holder, name, weight in state.held_weights():
            if _SELF_WRITTEN and name in _SELF_WRITTEN.get(holder, ()):
                places.append(id(holder))
            else:
                steady.append(weight)
        found = cls.of(steady)
        return cls(hash((found.digest, *places)), found.sketch) if places else found

    def change_from(self, other: "Fingerprint") -> float:
        """The distance between the two, as a share of the other's size."""
        if self.sketch.shape != other.sketch.shape:
            return float("inf")
        return float((self.sketch - other.sketch).norm() / other.sketch.norm())


def _sum_of(values: Tensor) -> Tensor:
    """Return the sum. A huge tensor is added up anew only if it shows a sign of a change."""
    if len(values) <= _HUGE or values.is_inference():
        return values.sum(dtype=torch.float32)
    sample = values[:: len(values) // _SAMPLE_LENGTH]
    key = values.data_ptr(), len(values), values._version, sample.sum(dtype=torch.float32).item()
    if key not in _SUMS:
        if len(_SUMS) >= _MOST_SUMS:
            _SUMS.clear()
        _SUMS[key] = values.sum(dtype=torch.float32)
    return _SUMS[key]


def _is_dense(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided and tensor.is_floating_point() and not tensor.is_meta


def weights_digest(state: ModelState) -> int:
    return Fingerprint.of_weights(state).digest


def note_self_written(state: ModelState, written: list[Tensor]) -> bool:
    """Our queries made the model write these tensors. Returns whether that is news of a weight."""
    ids, is_news = set(map(id, written)), False
    for holder, name, weight in state.held_weights() if written else ():
        if id(weight) in ids and name not in (known := _SELF_WRITTEN.setdefault(holder, set())):
            known.add(name)
            is_news = True
    return is_news


def stored_digest(state: ModelState, wrappers: tuple[str, ...]) -> str:
    """The same for the same model in any library, process and release: files hold it."""
    refuse_sharded(state.modules)
    wrappers = (*_WRAPPERS, *wrappers)
    settings = (
        f"{name}={value}"
        for module in state.modules
        if not f"{type(module).__module__}.".startswith(wrappers)
        for name, value in vars(module).items()
        if type(value) in (float, str) and not name.startswith("_")  # integers often are counters
    )
    code = (name for name in state.layout if not name.startswith(wrappers))
    weights = sorted(Fingerprint.of([each]).sketch.numpy().tobytes() for each in state.weights())
    text = " ".join(sorted([*code, *settings])).encode()
    return hashlib.sha256(b"".join([text, *weights])).hexdigest()[:8]


def model_class(state: ModelState, wrappers: tuple[str, ...]) -> str:
    """The outermost class of the user's that holds most of the weights, or else any module's."""

    def size(module: torch.nn.Module) -> int:
        return sum(each.numel() for each in module.parameters() if _is_dense(each))

    wrappers = (*wrappers, "torch.nn.parallel.", "torch.nn.modules.loss.", "torch._dynamo.")
    modules = [it for it in state.modules if not f"{type(it).__module__}.".startswith(wrappers)]
    whole = sum(each.numel() for each in state.parameters() if _is_dense(each))
    own = (it for it in modules if not type(it).__module__.startswith("torch."))
    if (found := next((it for it in own if 2 * size(it) >= whole), None)) is None:
        found = modules[0] if modules else getattr(state.source, "model", state.source)
    return getattr(found, "original_name", getattr(found, "__name__", type(found).__name__))


def settings_digest(state: ModelState, volatile: set[str]) -> int:
    """A digest of a model's code, and of its settings but for the `volatile` ones."""
    steady = (item for item in state.settings.items() if item[0] not in volatile)
    return hash((*state.layout, *steady))
