"""Finds where a model hands its features to a head without a gradient, and adds noise there.

Such a head may be a forest or an SVM outside PyTorch, or a search for nearest neighbours. A *cut*
is the table of features that it works on. The tracer has a gradient from the input up to the cut.
What the head makes of noisy features shows the rest (`attacks/estimated_head.py`).
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ...core.errors import on_our_graph
from .calls import Function, TorchCall, has_weights, mapped, tensors_in
from .shadows import storage_of
from .tracer import Trace, Tracer

_SELECTIONS = ("getitem", "gather", "take_along_dim", "index_select", "scatter")


@dataclass(frozen=True)
class Cut:
    """The features that the `occurrence`-th call of this operation gives, counted from 0.

    Only the calls that give each sample features of this `shape` are counted. If the operation
    hands a tensor to other code, as `numpy` does, the features are that tensor.
    """

    operation: str
    shape: torch.Size
    occurrence: int


Replacement = Callable[[Cut, Tensor], Tensor]
"""Such a function takes the features at a cut, and returns those that the head is to get."""


def find_cuts(model: Function, points: Tensor, reject: int | None) -> dict[Cut, Tensor]:
    """Return each cut of a model that maps points (n, ...) to scores, with its features.

    `reject` is the model's reject class, if it has one.
    """
    with torch.no_grad():
        finder = _CutFinder(points)
        traced = finder.run(model, points.detach().clone(), None)
    return finder.cuts(traced, reject)


def trace_with_cuts(
    model: Function, points: Tensor, cuts: Collection[Cut], replacement: Replacement
) -> tuple[Trace, dict[Cut, Tensor]]:
    """Trace the model with other features at its cuts. Return the real ones too, with gradients."""
    with torch.no_grad():
        tracer = _Replacer(points, cuts, replacement)
        traced = tracer.run(model, points.detach().clone(), None)
    return traced, tracer.features


@contextmanager
def seeming_larger(inputs: Tensor, copies: int) -> Iterator[Tensor]:
    """Yield a tensor with `copies` times as many rows, for which all operations get `inputs`.

    A model that makes its table of scores with `len(x)` rows then has room for the copies of its
    features, and its network still runs on each input once.
    """
    larger = inputs[:1].expand(copies * len(inputs), *inputs.shape[1:])
    with _Substitution(larger, inputs):
        yield larger


class _Substitution(TorchFunctionMode):
    def __init__(self, given: Tensor, real: Tensor) -> None:
        super().__init__()
        self._given = given
        self._real = real

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = TorchCall(func, args, kwargs or {})
        if not call.computes or call.name in ("len", "size"):
            return func(*args, **call.kwargs)
        substituted = partial(mapped, lambda given: self._real if given is self._given else given)
        return func(*substituted(args), **substituted(call.kwargs))


class _CutTracer(Tracer):
    """Names each operation's features, so that a later pass can find them again."""

    def __init__(self, points: Tensor) -> None:
        super().__init__(points)
        self._occurrences: Counter[tuple[str, torch.Size]] = Counter()

    def _cut_at(self, call: TorchCall, features: Any) -> Cut | None:
        """Count the call, and return its cut if it has features that depend on the input."""
        if not isinstance(features, Tensor) or not features.is_floating_point():
            return None
        if features.ndim < 2 or len(features) != len(self.points) or features not in self.shadows:
            return None
        key = (call.name, features.shape[1:])
        self._occurrences[key] += 1
        return Cut(*key, occurrence=self._occurrences[key] - 1)


@dataclass(frozen=True, eq=False)
class _Source:
    """Features that a tensor was computed from, and at which noise could be added."""

    cut: Cut
    features: Tensor

    @property
    def width(self) -> int:
        return self.cut.shape.numel()


class _CutFinder(_CutTracer):
    """Finds the features behind each place where a gradient is lost.

    A search for neighbours loses it on thousands of distances, and noise on the 64 features behind
    those tells far more. So each tensor has a *source*. A layer with weights makes a new one. Any
    other operation passes its argument's source on, unless its own result has no more features.
    """

    def __init__(self, points: Tensor) -> None:
        super().__init__(points)
        self._sources: dict[StorageWeakRef, _Source] = {}
        self._escaped: list[_Source] = []  # These left PyTorch, and have not come back.
        # For each tensor, these sources reach it through a step with no gradient, as indices do.
        self._lost_behind: dict[StorageWeakRef, list[_Source]] = {}
        self._just_lost: list[_Source] = []

    def cuts(self, traced: Trace, reject: int | None) -> dict[Cut, Tensor]:
        lost = self._lost_behind.get(storage_of(traced.output), [])
        outputs = traced.output.shape[1]
        classes = outputs if reject is None else outputs - 1
        # Class scores need no estimate, since an attack can descend them as they are.
        sources = [
            source for source in self._escaped + lost if source.width not in (1, classes, outputs)
        ]
        return {source.cut: source.features for source in sources}

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = TorchCall(func, args, kwargs or {})
        result = super().__torch_function__(func, types, args, kwargs)
        with on_our_graph():
            if call.escapes:
                self._note_escape(call)
            else:
                self._note_result(call, result)
                self._note_losses(call, result)
        return result

    def _source_of(self, tensors: list[Tensor]) -> _Source | None:
        """Return the source with the most features. In `features / norm`, that is not the norm."""
        sources = [self._sources.get(storage_of(tensor)) for tensor in tensors]
        return max(filter(None, sources), key=lambda source: source.width, default=None)

    def _note_result(self, call: TorchCall, result: Any) -> None:
        cut = self._cut_at(call, result)
        source = self._source_of(call.given)
        if cut and (has_weights(call.given) or (source and cut.shape.numel() <= source.width)):
            source = _Source(cut, result.detach().clone())
        if source and isinstance(result, Tensor) and result in self.shadows:
            self._sources[storage_of(result)] = source

    def _note_losses(self, call: TorchCall, result: Any) -> None:
        just_lost = self._just_lost
        self._just_lost = []
        given_tensors = call.given
        if call.name in _SELECTIONS and call.args[0] in self.shadows:
            given_tensors = given_tensors[:1]  # The selected values keep their gradient.
        inherited = [
            source
            for given in given_tensors
            for source in self._lost_behind.get(storage_of(given), [])
        ]
        for tensor in tensors_in([result, call.written]):
            has_gradient = tensor in self.shadows
            if has_gradient and has_weights(call.given):
                continue  # A hidden layer has used indices, as k-WTA does.
            sources = inherited if has_gradient else inherited + just_lost
            if sources:
                self._lost_behind[storage_of(tensor)] = list(dict.fromkeys(sources))

    def _note_escape(self, call: TorchCall) -> None:
        tensor = call.given[0]
        cut = self._cut_at(call, tensor)
        source = self._source_of([tensor])
        if source and cut and cut.shape.numel() <= source.width:
            source = _Source(cut, tensor.detach().clone())
        if source and call.name not in ("backward", "grad"):
            self._escaped.append(source)

    def lose(self, call: TorchCall, followed: list[Tensor]) -> None:
        super().lose(call, followed)
        source = self._source_of(followed)
        if source and not call.escapes:
            self._just_lost.append(source)

    def stand_in(self, name: str | None, tensor: Tensor, shadow: Tensor) -> None:
        super().stand_in(name, tensor, shadow)
        if name is None:  # Values have come back into PyTorch, so those that left fed no head.
            self._escaped = [
                source for source in self._escaped if source.width != tensor[0].numel()
            ]


class _Replacer(_CutTracer):
    def __init__(self, points: Tensor, cuts: Collection[Cut], replacement: Replacement) -> None:
        super().__init__(points)
        self.features: dict[Cut, Tensor] = {}
        self._cuts = cuts
        self._replacement = replacement

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = TorchCall(func, args, kwargs or {})
        if call.escapes:
            return func(self._replaced(call, args[0]), *args[1:], **call.kwargs)
        return self._replaced(call, super().__torch_function__(func, types, args, kwargs))

    def _replaced(self, call: TorchCall, features: Any) -> Any:
        cut = self._cut_at(call, features)
        if cut is None or cut not in self._cuts:
            return features
        with on_our_graph():
            self.features[cut] = self.shadows[features]
        return self._replacement(cut, features.detach())
