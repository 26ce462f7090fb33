"""Sees a hand-written attack project its perturbation, and so learns its norm and its eps.

While the program runs, `Projections` keeps the first rows of its latest clamps, norms and
divisions. When the attack has ended, `read` compares them with its last iterates. An operation
counts only if its values are those of the attack's own points, which leaves out the clipping of a
gradient, say. These forms are recognised:

- `delta.clamp(-eps, eps)`, or a clamp of the points to `x - eps` and `x + eps`, shows an Linf ball.
- `delta.renorm(p, 0, eps)`, or scaling by `eps / length`, shows a ball in that length's norm.
- Merely measuring the perturbation's length shows its norm, but no eps.
- A clamp of the points between two plain numbers shows the box of valid inputs.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..._interruptions import raise_if_interruption
from ...core import CPU, flat, precise, rounding
from ...core.pixels import as_channels, by_channel
from ...core.tensors import first_rows, largest_gap, norms
from . import graphs
from .operations import TorchOperation

_KEPT = 10  # So many of the latest operations of each kind are kept.
_KEPT_ROWS = 8  # So many rows of each batch are copied.
_ERROR = 1e-3  # Two lengths or radii are the same within this share.
_MEASURED = 1e-4  # A program measures a length within this share of ours.
_UNITS = (1, 255)  # A program may step in the levels of an 8-bit image.

_BOUNDS = {"clamp", "clamp_max", "clamp_min", "clip", "max", "maximum", "min", "minimum"}
_LENGTHS = {"amax", "dist", "linalg_norm", "linalg_vector_norm", "max", "mse_loss", "norm", "sum"}


@dataclass(frozen=True, eq=False)
class _Clamp:
    """Says that the `values` were kept within the `bounds`, which gave the `result`.

    For a finite `p`, they were cut to a length of `bounds[0]` in that norm.
    """

    number: int  # This is its position among the thread's operations.
    values: Tensor
    result: Tensor
    bounds: list[Tensor]
    p: float = math.inf


@dataclass(frozen=True, eq=False)
class _Lengths:
    """Holds one value for each row, which may be its length. A `radius` was compared with them."""

    number: int  # This is its position among the thread's operations.
    values: Tensor
    radius: Tensor | None = None


KeptOperation = _Clamp | _Lengths


class Projections:
    """Keeps one thread's latest operations that may be part of a projection.

    Each gets a `number` from the running `count`, which tells the ones that came after some query.
    """

    NAMES = frozenset({*_BOUNDS, *_LENGTHS, "div", "rdiv", "renorm", "true_divide"})

    def __init__(self) -> None:
        self.features = 0  # The latest query had so many in each row.
        self.count = 0
        self._clamps: deque[KeptOperation] = deque(maxlen=_KEPT)
        self._lengths: deque[KeptOperation] = deque(maxlen=_KEPT)
        self._ratios: deque[KeptOperation] = deque(maxlen=_KEPT)

    def since(self, count: int) -> list[KeptOperation]:
        """Return the kept operations that came after the first `count`."""
        kept = (*self._clamps, *self._lengths, *self._ratios)
        return [operation for operation in kept if operation.number > count]

    def note(self, operation: TorchOperation, result: Any) -> None:
        """Keep an operation that has run, if it works on a batch like the latest query's."""
        if isinstance(result, tuple):
            result = result[0]
        if not self.features or not operation.args or not isinstance(result, Tensor):
            return
        if not result.is_floating_point() or graphs.is_transformed(result):
            return
        if result.layout != torch.strided or result.is_nested or result.is_meta:
            return
        self.count += 1
        name = operation.name
        values = operation.args[0]
        others = [*operation.args[1:], *operation.kwargs.values()]
        bounds = [other for other in others if isinstance(other, Tensor | Real)]
        is_bound = name in _BOUNDS and (name.startswith("cl") or len(operation.tensors) == 2)
        if self._is_batch(result):
            rows = self._rows(values), self._rows(result)
            if is_bound:
                self._clamps.append(_Clamp(self.count, *rows, list(map(self._rows, bounds))))
            elif name == "renorm" and operation.argument(2, "dim") == 0:
                radius = self._rows(operation.argument(3, "maxnorm"))
                p = float(operation.argument(1, "p"))
                self._clamps.append(_Clamp(self.count, *rows, [radius], p))
        elif name in _LENGTHS and self._is_batch(values):
            self._lengths.append(_Lengths(self.count, result.detach().flatten()))
        elif bounds and result.shape[1:].numel() == 1 and (is_bound or "div" in name):
            if name in ("div", "true_divide"):  # This may be `eps / length`.
                limit = values
                lengths = bounds[0]
            else:
                lengths = values
                limit = bounds[-1]
            if isinstance(lengths, Tensor) and isinstance(limit, Tensor | Real):
                pair = (self._rows(part).flatten() for part in (lengths, limit))
                self._ratios.append(_Lengths(self.count, *pair))

    def _is_batch(self, tensor: Tensor) -> bool:
        return tensor.numel() >= self.features and tensor.numel() % self.features == 0

    def _rows(self, value: Any) -> Tensor:
        """Return an operand as a tensor, with only the first rows of a long batch."""
        if not isinstance(value, Tensor):
            return torch.scalar_tensor(float(value), dtype=torch.float64, device=CPU)
        is_by_row = value.ndim > 0 and value.shape[1:].numel() in (1, self.features)
        is_long = is_by_row and len(value) > _KEPT_ROWS and value.shape != (self.features,)
        if is_long:
            return value.detach()[:_KEPT_ROWS].clone()
        return value.detach()


@dataclass(frozen=True)
class Iterate:
    """Holds some `points` of the attack, and their `clean` inputs."""

    clean: Tensor
    points: Tensor


@dataclass(frozen=True)
class ObservedBounds:
    """Holds what the operations show of the threat model.

    `radii` has the norm and the radius of each iterate's projection. `measured_norms` are the norms
    in which the program has measured its perturbation. `unclipped` are the perturbations before
    they were clipped to the `box`.
    """

    radii: list[tuple[float, Tensor]]
    measured_norms: set[float]
    unclipped: list[Tensor]
    box: tuple[float, float] | None

    @property
    def varies(self) -> bool:
        """This is true if the radius changes from step to step, as in a search for the smallest."""
        return not all(_is_same_ball(self.radii[0], other) for other in self.radii[1:])


class _ShapedClamp:
    """Holds a clamp in the shape of the first rows of some `clean` inputs.

    What it shows of those inputs alone is worked out once, for all the iterates that have them.
    """

    def __init__(self, clamp: _Clamp, clean: Tensor, noise: float) -> None:
        self.p = clamp.p
        self.values = _shaped(clamp.values, clean)
        self.result = None
        if clamp.result.numel() == clean.numel():
            self.result = _shaped(clamp.result, clean)
        self._given_bounds = clamp.bounds
        self._clean = clean
        self._noise = noise

    @cached_property
    def _bounds(self) -> list[Tensor | None]:
        """These are the bounds in that shape. There are none unless the first and the last fit."""
        bounds = [_shaped(bound, self._clean) for bound in self._given_bounds]
        if not bounds or bounds[0] is None or bounds[-1] is None:
            return []
        return bounds

    @cached_property
    def box(self) -> tuple[float, float] | None:
        """These are its bounds, if they are two plain numbers."""
        if len(self._given_bounds) != 2 or any(bound.ndim for bound in self._given_bounds):
            return None
        edges = [float(bound) for bound in self._given_bounds]
        return min(edges), max(edges)

    @cached_property
    def radius(self) -> Tensor | None:
        """This is its bound, if that may limit a perturbation alike on both sides."""
        match self._bounds:
            case [Tensor() as first, Tensor() as last]:
                is_radius = torch.equal(first, -last)
            case [Tensor() as first]:
                is_short = self._given_bounds[0].numel() < self._clean.shape[1:].numel()
                is_radius = is_short and bool(first.all())
            case _:
                return None
        if not is_radius:
            return None
        # A plain number stays one, which tells it from a radius for each feature.
        limit = first if self._given_bounds[0].ndim else self._given_bounds[0]
        return limit.abs()

    @cached_property
    def results_by_unit(self) -> Tensor:
        """This is its result divided by each of the `_UNITS`, of shape (units, rows, features)."""
        assert self.result is not None
        rows = flat(self.result)
        return torch.stack([rows / unit for unit in _UNITS])

    @cached_property
    def distances(self) -> list[Tensor]:
        """These are the values of eps for which one of its bounds lies that far from the inputs."""
        clean = self._clean
        distances = []
        for bound, given in zip(self._bounds, self._given_bounds, strict=False):
            if bound is not None and given.numel() == bound.numel():
                for limit in (bound, clean + bound):  # It limits the points, or the change.
                    distances.append(_distance_from_inputs(limit, clean, self._noise))
        return [distance for distance in distances if distance is not None]


class _Reading:
    """Collects what the clamps have done to the first rows of one iterate.

    `unclipped` has its perturbation as it was before each clamp that led to it. `balls` has the
    norm and the radius of each clamp that projects it.
    """

    def __init__(self, iterate: Iterate, noise: float) -> None:
        self.iterate = iterate
        self.clean = precise(first_rows(iterate.clean, _KEPT_ROWS))
        self._points = precise(first_rows(iterate.points, _KEPT_ROWS))
        self.change = self._points - self.clean
        self.unclipped: list[Tensor] = []
        self.balls: list[tuple[float, Tensor]] = []
        self.box: tuple[float, float] | None = None
        self._noise = noise

    def add(self, clamp: _ShapedClamp) -> None:
        if clamp.values is None or clamp.result is None:
            return
        if largest_gap(clamp.result, self._points) <= self._noise:
            self.unclipped.append(clamp.values - self.clean)
            self.box = self.box or clamp.box
        elif largest_gap(clamp.result, self.change) <= self._noise:
            self.unclipped.append(clamp.values)
        if clamp.radius is not None:
            for unit, fits in zip(_UNITS, self._are_the_change(clamp.results_by_unit), strict=True):
                if fits:
                    self.balls.append((clamp.p, clamp.radius / unit))
                    return
        self.balls += [(math.inf, distance) for distance in clamp.distances]

    def _are_the_change(self, projected: Tensor) -> list[bool]:
        """Return for each of k batches, of shape (k, rows, features), whether it is the change.

        It is if some row that moved has this perturbation, apart from clipping to the box.
        """
        is_equal = (projected - self._flat_change).abs_() <= self._tolerance
        if self._has_moved is None:
            return is_equal.flatten(1).all(1).tolist()
        is_explained = (is_equal | self._may_be_clipped).all(2)
        return (is_explained & (is_equal & self._has_moved).any(2)).any(1).tolist()

    @cached_property
    def _flat_change(self) -> Tensor:
        return flat(self.change)

    @cached_property
    def _tolerance(self) -> Tensor:
        return self._noise + _ERROR * self._flat_change.abs()

    @cached_property
    def _has_moved(self) -> Tensor | None:
        """This flags the features that have moved, or is None if none has."""
        has_moved = self._flat_change.abs() > self._noise
        return has_moved if has_moved.any() else None

    @cached_property
    def _may_be_clipped(self) -> Tensor:
        return flat(_is_extreme(self._points, self._noise))


def read(
    kept: Sequence[KeptOperation], iterates: Sequence[Iterate], dtype: torch.dtype
) -> ObservedBounds:
    """Return what the kept operations did to these iterates, whose inputs have this type."""
    noise = 4 * rounding(dtype) * float(iterates[0].clean[:_KEPT_ROWS].abs().max())
    readings = [_Reading(iterate, noise) for iterate in iterates]
    for operation in kept:
        if isinstance(operation, _Clamp):
            _add_clamp(operation, readings, noise)
    lengths = [operation for operation in kept if isinstance(operation, _Lengths)]
    radii = []
    measurements: Counter[float] = Counter()
    for reading in readings:
        if lengths:
            measurements += _add_lengths(lengths, reading)
        if reading.balls:
            # A clamp to the box is wider than the ball, and a step is scaled to less than eps.
            choose = min if all(p == math.inf for p, _ in reading.balls) else max
            radii.append(choose(reading.balls, key=lambda ball: float(ball[1].max())))
    measured_norms = {p for p, count in measurements.items() if count > 1}  # One may be chance.
    unclipped = [change for reading in readings for change in reading.unclipped]
    box = next((reading.box for reading in readings if reading.box), None)
    return ObservedBounds(radii, measured_norms, unclipped, box)


def _add_clamp(clamp: _Clamp, readings: Sequence[_Reading], noise: float) -> None:
    shaped_by_inputs: dict[int, _ShapedClamp] = {}
    for reading in readings:
        inputs = id(reading.iterate.clean)
        if inputs not in shaped_by_inputs:
            shaped_by_inputs[inputs] = _ShapedClamp(clamp, reading.clean, noise)
        reading.add(shaped_by_inputs[inputs])


def _add_lengths(lengths: Sequence[_Lengths], reading: _Reading) -> Counter[float]:
    """Add the balls that the iterate was scaled to. Return the rows measured in each norm."""
    whole_change = flat(precise(reading.iterate.points - reading.iterate.clean))
    measured_rows: Counter[float] = Counter()
    for p in (math.inf, 2.0, 1.0):
        whole = norms(whole_change, p)
        if any(_measures(operation, whole, p) for operation in lengths):
            measured_rows[p] = len(whole)
        if p == math.inf:
            continue  # Only a clamp shows an Linf ball.
        if len(whole) == 1 and any(norm == math.inf for norm, _ in reading.balls):
            continue  # The length of a single row may equal some quotient by chance.
        sizes = [norms(flat(change), p) for change in (reading.change, *reading.unclipped)]
        for operation in lengths:
            if operation.radius is not None and _scales(operation, sizes):
                reading.balls.append((p, operation.radius))
    return measured_rows


def radii_around_the_iterate(kept: Sequence[KeptOperation]) -> list[tuple[float, Tensor]]:
    """Return the norm and the radius of each clamp whose bounds lie evenly around its own values.

    Such a clamp holds nothing back. It is the projection of an attack whose inputs are its iterate.
    """
    radii = []
    for clamp in kept:
        if not isinstance(clamp, _Clamp):
            continue
        for bound in clamp.bounds:
            if bound.shape != clamp.values.shape:
                continue
            distance = precise(bound - clamp.values).abs()
            if distance.min() > 0 and _are_close(distance.min(), distance.max()):
                radii.append((math.inf, distance.max()[None]))
    return radii


def _shaped(tensor: Tensor, like: Tensor) -> Tensor | None:
    """Return the tensor in the shape of a batch, if it has as many values or broadcasts."""
    tensor = tensor.to(like)
    if tensor.shape == like.shape:
        return tensor
    if tensor.numel() == like.numel():
        return tensor.reshape(like.shape)
    try:
        return tensor.expand_as(like)
    except RuntimeError as error:
        raise_if_interruption(error)
        return None


def _distance_from_inputs(bound: Tensor, clean: Tensor, noise: float) -> Tensor | None:
    """Return eps if the bound is `clean + eps` or `clean - eps`, maybe clipped to the box."""
    distance = (bound - clean).abs()
    is_clipped = _is_extreme(bound, noise)
    by_channel_and_row = as_channels(by_channel(distance).amax(1), distance).expand_as(distance)
    by_row = flat(distance).amax(1).reshape(-1, *[1] * (distance.ndim - 1)).expand_as(distance)
    for radius in (distance.max(), by_channel_and_row, by_row):
        is_exact = (distance - radius).abs() <= noise + _ERROR * radius
        is_sure = int((is_exact & ~is_clipped).sum()) > radius.unique().numel()
        if is_sure and radius.max() > noise and (is_exact | is_clipped).all():
            return radius
    return None


def _is_extreme(values: Tensor, noise: float) -> Tensor:
    """Flag the values that may have been clipped: each channel's lowest and highest."""
    if values.ndim < 3:
        return (values <= values.min() + noise) | (values >= values.max() - noise)
    low, high = (as_channels(end, values) for end in by_channel(values).aminmax(dim=1))
    return (values <= low + noise) | (values >= high - noise)


def _measures(operation: _Lengths, lengths: Tensor, p: float) -> bool:
    """Return whether the operation gave these lengths, or in L2 their squares, by row or in sum."""
    if operation.radius is not None or not lengths.any():
        return False
    values = operation.values.to(lengths)
    powers = [lengths]
    if p == 2:
        powers.append(lengths.square())
    totals = [lengths.norm(p)[None], *(power.sum()[None] for power in powers)]
    return any(_are_close(values, expected, _MEASURED) for expected in (*powers, *totals))


def _scales(operation: _Lengths, sizes: Sequence[Tensor]) -> bool:
    """Return whether the perturbations are as long as these lengths, cut to the radius."""
    if operation.radius is None or len(operation.radius) not in (1, len(operation.values)):
        return False
    values = operation.values.to(sizes[0])
    radius = operation.radius.to(values)
    cut = values.minimum(radius), radius.expand_as(values)
    return any(lengths.any() and _are_close(end, lengths) for lengths in sizes for end in cut)


def _is_same_ball(first: tuple[float, Tensor], second: tuple[float, Tensor]) -> bool:
    if first[0] == second[0] and torch.equal(first[1], second[1].to(first[1])):
        return True
    ends = [torch.stack(list(radius.cpu().float().aminmax())) for _, radius in (first, second)]
    return first[0] == second[0] and _are_close(ends[0], ends[1])


def _are_close(first: Tensor, second: Tensor, error: float = _ERROR) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=error, atol=1e-7)
