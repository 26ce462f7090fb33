"""Which of a program's variables hold the samples that a query's rows are copies of."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import as_tensor, flat, precise
from ..core.pixels import by_channel
from .frame_variables import Variable
from .matching import correlations, cosine, in_order, is_near, is_same, match, shortlist, sketch
from .query import Query
from .space import Space, fitted

_OTHER_INPUTS = 0.6  # of the input range, in Linf
_SMOOTH = 0.4  # neighbours correlate more in the difference of two images, and less in noise
_EXACT, _COPY = 1e-5, 0.85  # an error, and a correlation
_SHRUNK = 0.75  # a start in tanh space lies inside the box, and keeps more of its width
_IMAGE = 64  # features, at the least
_COUNTED_VALUES, _LEVELS = 20_000, 256
_ENOUGH = 32  # rows, to tell what a batch is
_IN_ORDER = 3  # rows that each resemble their own sample most are no other inputs
_LARGEST_ARRAY = 2**22  # values. One is copied each time that it is looked at


@dataclass(frozen=True, eq=False)
class Reading:
    """Clean inputs as the program holds them, and the way from there to the model."""

    given: Tensor
    space: Space

    @classmethod
    def of(cls, clean: Tensor, space: Space) -> "Reading":
        """From the model's inputs. An 8-bit image gets its exact values back, and so its digest."""
        given = space.from_model(clean)
        levels = (given * 255).round() / 255
        is_8_bit = space.scale is not None and (levels - given).abs().max() < _EXACT
        return cls(levels if is_8_bit else given, space)

    @property
    def clean(self) -> Tensor:
        return self.space.to_model(self.given)


@dataclass(frozen=True)
class Holder:
    """A variable whose `rows` are the samples. `other` says that they are no mere noise away."""

    variable: Variable
    batch: Tensor
    rows: Tensor
    reading: Reading
    distance: float
    other: bool
    drowned: bool = False
    is_foreign: bool = False

    @property
    def is_handed_in(self) -> bool:
        return self.variable.argument and len(self.batch) == len(self.rows)


def marks(points: Tensor) -> list[int]:
    """A quick digest of each row, which holds within this process."""
    return [hash(row.tobytes()) for row in sketch(points, 256).cpu().numpy()]


def holders_of(
    query: Query, found: Sequence[Variable], known: Container[int], named: Variable | None
) -> list[Holder]:
    """The likeliest first."""
    points = query.points
    batches = list(batches_in(found, points))
    spaces = list(normalisations(query, [each for _, each in batches]))
    batches = (
        list(batches_in([named], points)) if named else _without_other_batches(points, batches)
    )
    held: dict[tuple[int, bool], Holder | None] = {}  # a batch often has several names
    for variable, batch in batches:
        if (key := (id(batch), variable.argument)) not in held:
            held[key] = _holder(variable, batch, points, spaces, named is not None)
    pairs = ((variable, held[id(batch), variable.argument]) for variable, batch in batches)
    holders = [replace(each, variable=variable) for variable, each in pairs if each]
    holders.sort(key=partial(_order, query, known))
    return [each for each in holders if len(each.rows) == len(holders[0].rows)]


def _without_other_batches(
    points: Tensor, batches: list[tuple[Variable, Tensor]]
) -> list[tuple[Variable, Tensor]]:
    """Where an argument plainly has the samples, further batches of its size need no search."""
    alike = (each for _, each in batches if len(each) == len(points))
    near = {id(each) for each in alike if in_order(points, each) is not None}
    if not any(variable.argument and id(each) in near for variable, each in batches):
        return batches
    return [
        (it, each)
        for it, each in batches
        if it.argument or id(each) in near or len(each) != len(points)
    ]


def _order(query: Query, known: Container[int], holder: Holder) -> tuple[Any, ...]:
    """A source of the query that was handed in comes first, from the outside in.

    The query itself may be a random start, which a wrapper of the model was handed. So after
    those comes what looks most like data.
    """
    variable, given, is_given = holder.variable, holder.reading.given, holder.is_handed_in
    is_in_order = len(given) >= _IN_ORDER and len(given) == len(holder.batch)
    is_other = holder.other and not (is_in_order and bool((holder.rows.diff() > 0).all()))
    is_source = is_given and not is_other and not holder.drowned and holder.batch.grad_fn is None
    is_source = is_source and (holder.distance > 0 or variable.frame is None)
    depth = len(query.frames) if variable.frame is None else query.depth_of(variable.frame) or 0
    values = by_channel(given[:_ENOUGH])[0, :_COUNTED_VALUES]
    is_8_bit = len(values.unique()) <= min(_LEVELS, len(values) // 2) and not holder.is_foreign
    is_old = marks(holder.reading.clean[:1])[0] in known
    is_optimised = holder.batch.grad_fn is not None or any(
        holder.batch is it for it in query.leaves
    )
    is_far = is_other and not holder.drowned
    nearest = (not is_given, holder.distance) if is_far else (not is_old, 0)
    looks = not is_8_bit, is_far, *nearest, is_optimised, holder.drowned, len(holder.rows)
    rest = holder.reading.space.scale is not None, -len(holder.batch), not holder.distance
    return not is_source, -depth * is_source, *looks, *rest


def batches_in(found: Sequence[Variable], points: Tensor) -> Iterator[tuple[Variable, Tensor]]:
    """Those whose rows have as many features as the points have."""
    features = points.shape[1:].numel()
    for each in found:
        value, kind = each.value, type(each.value)
        if kind is np.ndarray and value.dtype.kind == "f" and value.size <= _LARGEST_ARRAY:
            value = as_tensor(value) if not value.size % features else None
        elif not issubclass(kind, Tensor):
            continue
        if value is None or not value.is_floating_point():
            continue
        if value.ndim > 1 and len(value) and value.shape[1:].numel() == features:
            yield each, value
        elif value.numel() == features:
            yield each, value[None]


def normalisations(query: Query, batches: Sequence[Tensor]) -> Iterator[Space]:
    """From a batch that the query is made of, alone or with the perturbation that is optimised."""
    points = query.points
    for batch in (each for each in batches if not len(points) % len(each)):
        leaves = (each for each in query.leaves if each.shape == batch.shape)
        batch, *steps = (each.detach()[:_ENOUGH].to(points) for each in (batch, *leaves))
        sums = [
            batch + it
            for it in steps
            if not is_near(it, batch) and not fitted(it, points[: len(it)])
        ]
        for source in (batch, *sums, *(each.clamp(0, 1) for each in sums)):
            space = fitted(source, inputs := points[: len(batch)])
            if space is None or space.scale is None:
                continue
            is_inside = source.min() <= inputs.min() and inputs.max() <= source.max()
            if not is_inside or space.scale.min() < _SHRUNK:
                yield space
                return


def rows_of(points: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    if (rows := in_order(points, batch)) is not None:
        return rows, torch.zeros_like(rows)
    some = shortlist(points, batch)
    samples, costs = match(points, batch.detach()[some].to(points))
    return some.to(samples.device)[samples], costs


def _holder(
    variable: Variable, batch: Tensor, points: Tensor, spaces: list[Space], is_all: bool
) -> Holder | None:
    """None unless the query's rows are copies of some of the batch's."""
    is_image = len(batch) == 1 and batch.ndim < points.ndim
    plain = Space(points.shape[1:] if is_image else batch.shape[1:], points.shape[1:])
    everyone = torch.arange(len(batch), device=points.device)

    def taken(rows: Tensor, space: Space) -> Tensor:
        return batch.detach()[rows.to(batch.device)].to(points).reshape(-1, *space.shape)

    options = []
    for space in (plain, *spaces):
        rows, costs = rows_of(space.from_model(points), batch)
        if (costs <= 1).all():
            clean = space.to_model(taken(rows, space))
            own = _nearest_copies(points, clean, rows)
            options.append(
                (_unlikeness(points[own[:_ENOUGH]], clean[own[:_ENOUGH]]), space, rows, clean, own)
            )
    if not options:  # a start may drown the inputs
        is_passed = variable.argument and len(batch) == len(points) and bool(batch.any())
        if not is_passed or (batch.requires_grad and not is_all):
            return None
        return Holder(
            variable, batch, everyone, Reading(taken(everyone, plain), plain), 1, True, True
        )
    _, space, rows, clean, own = min(options, key=lambda each: each[0])
    is_foreign, points, rows = _are_foreign(points, clean, rows), points[own], rows[own]
    if space is plain and not is_same(points, clean[own]):
        space = fitted(taken(rows, plain), points, exact=False) or plain
    clean = space.to_model(taken(rows, space))
    distance = 0 if is_same(points, clean) else float((points - clean).nan_to_num(0, 0, 0).norm())
    other, rows = (
        is_foreign or _is_other(points[:_ENOUGH], clean[:_ENOUGH]),
        everyone if is_all else rows,
    )
    return Holder(
        variable,
        batch,
        rows,
        Reading(taken(rows, space), space),
        distance,
        other,
        False,
        is_foreign,
    )


def _nearest_copies(points: Tensor, clean: Tensor, samples: Tensor) -> Tensor:
    """The row that is nearest to each sample, in the order in which the samples come."""
    gaps, owners = flat(points - clean).nan_to_num(0, 0, 0).norm(dim=1), samples.tolist()
    nearest = {owners[row]: row for row in gaps.argsort(stable=True).flip(0).tolist()}
    return torch.tensor([nearest[each] for each in dict.fromkeys(owners)], device=samples.device)


def _unlikeness(points: Tensor, clean: Tensor) -> float:
    """How far the two differ in mean and deviation, which no perturbation changes by much."""
    ours, theirs = (torch.std_mean(precise(it).nan_to_num(0, 0, 0)) for it in (points, clean))
    return float((ours[0] - theirs[0]).abs() + (ours[1] - theirs[1]).abs())


def _are_foreign(points: Tensor, clean: Tensor, samples: Tensor) -> bool:
    """Several rows with one nearest sample may be its copies, or merely look alike."""
    copies = samples.unique(return_counts=True)[1]
    if copies.max() == 1 or copies.min() < copies.max():
        return bool(copies.max() > 1)
    if len(copies) >= _IN_ORDER:
        return False
    return bool(correlations(points, clean).min() < _COPY)


def _is_other(points: Tensor, clean: Tensor) -> bool:
    if is_same(points, clean):
        return False
    change = flat(precise(points - clean)).nan_to_num(0, 0, 0)
    if change.abs().max() > _OTHER_INPUTS * (clean.max() - clean.min()):
        return True
    change = change - change.mean(1, keepdim=True)
    return change.shape[1] >= _IMAGE and cosine(change[:, 1:], change[:, :-1]) > _SMOOTH
