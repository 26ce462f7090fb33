"""The space that an attack works in, and its clean inputs there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import flat, precise, resolution
from ..core.tensors import lower_median
from .frame_variables import Variable

_LARGEST_GRAPH = 40  # nodes between the optimised tensor and the model's input
_ROUND_TRIP = 2e-6  # the error of a normalisation and its inverse
_EQUAL, _EQUAL_EVERYWHERE = 1e-5, 1e-4  # of the inputs' largest value
_UNCLIPPED = 0.4  # the least share of a channel
_NEARER = 0.85  # than to a flat image, or to another sample
_FEW_FEATURES = 8
_OTHER_INPUTS = 0.6  # of the input range, in Linf
_LEVEL = 1.01 / 255  # one of an 8-bit image's, with room for rounding
_COUNTED_VALUES = 100_000


@dataclass(frozen=True)
class Space:
    """The model's input is `scale * point + shift`, reshaped. Both have one value per channel."""

    shape: torch.Size
    model_shape: torch.Size
    scale: Tensor | None = None
    shift: Tensor | None = None

    def to_model(self, points: Tensor) -> Tensor:
        if self.scale is not None and self.shift is not None:
            points = (points * self.scale + self.shift).to(points.dtype)
        return points.reshape(-1, *self.model_shape)

    def from_model(self, inputs: Tensor) -> Tensor | None:
        if inputs.shape[1:] != self.model_shape:
            return None
        points = inputs.detach().reshape(-1, *self.shape)
        if self.scale is None or self.shift is None:
            return points
        points = ((points - self.shift) / self.scale).to(points.dtype)
        # Undoing the normalisation must not put a clipped value outside the box.
        return points.round().where((points - points.round()).abs() < _ROUND_TRIP, points)


def optimised_leaves(inputs: Tensor) -> list[Tensor]:
    """The tensors of the inputs' size that their gradient flows to. Weights are of other sizes."""
    if inputs.grad_fn is None:
        return [inputs]
    nodes: list[Any] = [inputs.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
        if len(nodes) > _LARGEST_GRAPH:
            return []
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    return [it for it in leaves if it.ndim > 1 and it.shape[1:].numel() == inputs[0].numel()]


def by_channel(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1)


def as_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(1, -1, *[1] * (like.ndim - 2))


def _constant(values: Tensor, size: float) -> Tensor | None:
    """Each channel's value, if much of the channel has it. The rest may have been clipped."""
    rows = by_channel(precise(values))
    middle = lower_median(rows, 1)[:, None]
    equal = (rows - middle).abs() <= _EQUAL * size
    agreeing = equal.sum(1) >= _UNCLIPPED * rows.isfinite().sum(1)
    return as_channels(middle, values) if agreeing.all() and middle.isfinite().all() else None


def _scale(inputs: Tensor, leaf: Tensor) -> Tensor | None:
    # Not backward(): this leaves the graph and every .grad as they are.
    (slope,) = torch.autograd.grad(inputs, leaf, torch.ones_like(inputs), retain_graph=True)
    return _constant(slope.where(slope != 0, torch.nan), float(slope.abs().max()))


def is_near(points: Tensor, clean: Tensor) -> bool:
    """Whether the rows are perturbed copies of these inputs, and not other inputs."""
    if points.shape != clean.shape:
        return False
    clean = flat(precise(clean)).to(points.device)
    points = flat(precise(points)).where(flat(points).isfinite(), clean)
    is_wide = points.shape[1] > _FEW_FEATURES
    spread = (points - points.mean(1, keepdim=True)).norm() if is_wide else torch.inf
    # Normalised inputs that the attack clamps are still that attack's inputs.
    for centre in (clean, clean.clamp(0, 1)):
        others = (points - centre.roll(1, 0)).norm() if len(points) > 1 else torch.inf
        if (points - centre).norm() <= _NEARER * min(spread, others or torch.inf):
            return True
    return False


def is_tidied(points: Tensor, result: Tensor, clean: Tensor) -> bool:
    """Whether the points are an attack's result, at most clipped, projected or rounded."""
    result = result.to(points)
    level = _LEVEL * max(float(clean.max() - clean.min()), 1)
    level += resolution(points.dtype) * float(clean.abs().max())
    low, high = result.minimum(clean) - level, result.maximum(clean) + level
    beyond = (points < low) | (points > high)  # a NaN is for the findings to name
    return not (beyond & (points != result.clamp(0, 1))).any()


def locate(
    inputs: Tensor, leaves: Sequence[Tensor], found: Sequence[Variable]
) -> tuple[Space, Tensor | None]:
    """The space, and the clean inputs if they are among the variables."""
    size, model_shape = float(inputs.detach().abs().max()) or 1.0, inputs.shape[1:]
    leaves = [each for each in leaves if len(each) == len(inputs)]
    shape = leaves[0].shape if leaves else inputs.shape
    values = inputs.detach().reshape(shape)
    options = [it for it in found if it.value.shape == shape and it.value.is_floating_point()]
    space = Space(shape[1:], model_shape)
    for leaf in leaves[::-1]:
        scale = torch.ones(1, device=inputs.device) if leaf is inputs else _scale(inputs, leaf)
        if scale is None:
            continue
        rest = values - scale * leaf.detach()
        # The optimised tensor is the point itself, or a perturbation of one of the variables.
        bases = (it.value.detach().to(values) for it in options if it.value is not leaf)
        for base in (None, *bases):
            shift = _constant(rest if base is None else rest - scale * base, size)
            if shift is None or (base is None and not _is_everywhere(rest, shift, size)):
                continue
            normalises = (scale != 1).any() or (shift.abs() > _EQUAL * size).any()
            found_space = Space(shape[1:], model_shape, scale, shift) if normalises else space
            start = found_space.from_model(inputs)
            if start is not None and (clean := _clean(start, options)) is not None:
                return found_space, clean
    if (clean := _clean(values, options)) is None:
        # A start that drowns the inputs is near nothing. Take the only batch that was passed in.
        given = (it.value for it in options if it.argument)
        passed = {id(each): each for each in given if not each.requires_grad}
        if len(passed) == 1:
            clean = passed.popitem()[1].detach().to(values, copy=True)
    return space, clean


def _is_everywhere(rest: Tensor, shift: Tensor, size: float) -> bool:
    return bool(((rest - shift).abs() <= _EQUAL_EVERYWHERE * size).all())


def _clean(start: Tensor, options: Sequence[Variable]) -> Tensor | None:
    """Arguments come before other variables, and what is left of an earlier round comes last.

    Then data has fewer values than its noisy copies.
    """
    near = [it for it in options if is_near(start, it.value.detach())]
    if not near:
        return None

    def order(it: Variable) -> tuple[Any, ...]:
        values = it.value.detach().to(start)
        distinct = len(values.flatten()[:_COUNTED_VALUES].unique())
        is_other = bool((values - start).abs().max() > _OTHER_INPUTS * (start.max() - start.min()))
        return not it.argument, is_other, distinct, -it.depth, float((values - start).norm())

    clean: Tensor = min(near, key=order).value
    return clean.detach().to(start, copy=True)
