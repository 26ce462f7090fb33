"""A hand-written attack's result, in what its function returns."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..core import as_tensor, per_row
from .frame_variables import is_readable
from .matching import is_near, is_same, match
from .origin import Origin
from .space import Space

_LEVEL = 0.2  # of the largest change: most features of a sign step exceed it


@dataclass(frozen=True)
class Returned:
    """`value` holds these `points`, or their perturbation, in this `space` and at these `rows`."""

    value: Any
    points: Tensor  # in the model's space
    space: Space
    is_perturbation: bool
    rows: Tensor | None

    def written(self, fixed: Tensor, changed: Tensor, clean: Tensor) -> Tensor:
        """The values that mean the `fixed` points, which are in the model's space."""
        new, old = (
            self.space.from_model(fixed),
            as_tensor(self.value).reshape(-1, *self.space.shape),
        )
        values = (new - self.space.from_model(clean) if self.is_perturbation else new).to(old)
        changed = per_row(changed, old)
        if self.rows is None:
            return values.where(changed, old).reshape(self.value.shape)
        rows = self.rows.to(old.device)
        return old.index_put((rows,), values.where(changed, old[rows])).reshape(self.value.shape)

    def is_step_from(self, clean: Tensor) -> bool:
        """After a single gradient: whether it is a result, and not that gradient."""
        sizes = (self.points - clean).abs()
        is_level = 2 * (sizes > _LEVEL * sizes.max()).sum() > (sizes > 0).sum()
        return not self.is_perturbation or bool(is_level)

    def overwrite(self, values: Tensor) -> None:
        if isinstance(self.value, Tensor):
            self.value.data = values
        else:
            self.value[...] = values.numpy()


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, tuple | list) else [value]


def arrays_in(value: Any) -> list[tuple[Any, Tensor]]:
    kinds = [(each, type(each)) for each in parts_of(value)]
    found = [it for it, kind in kinds if issubclass(kind, Tensor) and is_readable(it)]
    found += [it for it, kind in kinds if kind is np.ndarray and it.dtype.kind in "fb"]
    return [(each, as_tensor(each)) for each in found]


def find(value: Any, origin: Origin, near: Tensor) -> Returned | None:
    """In a return value, the attack's result: what comes nearest to its latest points."""
    clean, options = origin.clean, []
    features, plain = clean[0].numel(), Space.of(clean)
    # Steps as long as the box leave nothing near the inputs.
    is_wild = not is_near(near, clean)
    own = [it.space for it in origin.readings if it.space.is_exact or it is origin.readings[0]]
    spaces = [*(each for each in own if each.scale is not None), plain]
    for (given, values), space, is_step in itertools.product(
        arrays_in(value), spaces, (False, True)
    ):
        count, rest = divmod(values.numel(), features)
        if rest or count < len(clean) or not values.is_floating_point():
            continue
        values, rows = values.to(clean, copy=True).reshape(-1, *space.shape), None
        if count > len(clean):  # it was given further samples, and left them alone
            if is_step:
                continue
            rows = match(near, space.to_model(values))[0]
            values = values[rows]
        points = space.to_model(values + space.from_model(clean) if is_step else values)
        if is_wild or is_near(points, clean) or is_near(points, near):
            options.append(Returned(given, points, space, is_step, rows))

    def order(each: Returned) -> tuple[bool, float]:  # the inputs may be returned beside the result
        is_input = (
            not each.is_perturbation and is_same(each.points, clean) and len(arrays_in(value)) > 1
        )
        return is_input, float((each.points - near).nan_to_num(0, 0, 0).norm())

    return min(options, key=order, default=None)
