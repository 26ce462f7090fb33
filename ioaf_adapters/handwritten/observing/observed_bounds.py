"""Reads a hand-written attack's norm and eps from the operations that `projections` has kept.

`read` compares them with the attack's last iterates. An operation counts only if its values are
those of the attack's own points, which leaves out the clipping of a gradient, say. These forms are
recognised:

- `delta.clamp(-eps, eps)`, or a clamp of the points to `x - eps` and `x + eps`, shows an Linf ball.
- `delta.renorm(p, 0, eps)`, or scaling by `eps / length`, shows a ball in that length's norm.
- Merely measuring the perturbation's length shows its norm, but no eps.
- A clamp of the points between two plain numbers shows the box of valid inputs.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..._interruptions import raise_if_interruption
from ...core import flat, precise, rounding
from ...core.pixels import as_channels, by_channel
from ...core.tensors import first_rows, largest_gap, norms
from .projections import KEPT_ROWS, Clamp, KeptOperation, Lengths

_ERROR = 1e-3  # Two lengths or radii are the same within this share.
_MEASURED = 1e-4  # A program measures a length within this share of ours.
_UNITS = (1, 255)  # A program may step in the levels of an 8-bit image.
_UNLIKE = 0.5  # A perturbation has a lower cosine than this with the inputs.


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

    def __init__(self, clamp: Clamp, clean: Tensor, noise: float) -> None:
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
        self.clean = precise(first_rows(iterate.clean, KEPT_ROWS))
        self._points = precise(first_rows(iterate.points, KEPT_ROWS))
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
    noise = 4 * rounding(dtype) * float(iterates[0].clean[:KEPT_ROWS].abs().max())
    readings = [_Reading(iterate, noise) for iterate in iterates]
    for operation in kept:
        if isinstance(operation, Clamp):
            _add_clamp(operation, readings, noise)
    lengths = [operation for operation in kept if isinstance(operation, Lengths)]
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


def _add_clamp(clamp: Clamp, readings: Sequence[_Reading], noise: float) -> None:
    shaped_by_inputs: dict[int, _ShapedClamp] = {}
    for reading in readings:
        inputs = id(reading.iterate.clean)
        if inputs not in shaped_by_inputs:
            shaped_by_inputs[inputs] = _ShapedClamp(clamp, reading.clean, noise)
        reading.add(shaped_by_inputs[inputs])


def _add_lengths(lengths: Sequence[Lengths], reading: _Reading) -> Counter[float]:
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
        if not isinstance(clamp, Clamp):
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


def _measures(operation: Lengths, lengths: Tensor, p: float) -> bool:
    """Return whether the operation gave these lengths, or in L2 their squares, by row or in sum."""
    if operation.radius is not None or not lengths.any():
        return False
    values = operation.values.to(lengths)
    powers = [lengths]
    if p == 2:
        powers.append(lengths.square())
    totals = [lengths.norm(p)[None], *(power.sum()[None] for power in powers)]
    return any(_are_close(values, expected, _MEASURED) for expected in (*powers, *totals))


def _scales(operation: Lengths, sizes: Sequence[Tensor]) -> bool:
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


def clamped_radius(
    operations: Sequence[KeptOperation], points: Tensor, step: float
) -> float | None:
    """Return r if a perturbation of these points was clamped to [-r, r], and nothing else was.

    This serves where the model gets its `points` in units that we cannot convert. The perturbation
    must have grown by at least one `step`, which a gradient that is clipped need not have.
    """
    radii = set()
    for clamp in operations:
        if not isinstance(clamp, Clamp) or clamp.p != math.inf:
            continue
        edges = [float(bound) for bound in clamp.bounds if not bound.ndim]
        values = flat(precise(clamp.result))
        rows = flat(precise(points))[: len(values)].to(values)
        if len(edges) != 2 or edges[0] != -edges[1] or values.shape != rows.shape:
            continue
        likeness = torch.cosine_similarity(values.flatten(), rows.flatten(), dim=0)
        if likeness.abs() < _UNLIKE and values.abs().max() >= (1 - _ERROR) * step:
            radii.add(abs(edges[0]))
    return radii.pop() if len(radii) == 1 else None
