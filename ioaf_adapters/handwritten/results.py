"""Finds a hand-written attack's result in what its function returns, and writes a fix into it.

The function may return points or a perturbation, alone or beside other values, and normalised or
not. So each returned array is read both ways, in each *space* that the attack may work in. A space
relates the attack's units to the model's. The result is the reading that comes nearest to the
attack's latest points.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..core import as_tensor, is_same, per_row
from .frame_variables import is_readable
from .matching import is_near, match, resemble
from .origin import Origin
from .space import InputSpace

_SIGN_STEP = 0.2  # Most features of a sign step exceed this share of its largest change.
# An array that resembles the inputs is read as a perturbation only if that comes so many times
# nearer. Behind a defence, neither reading is near the points that the model got.
_CLEARLY_NEARER = 4


@dataclass(frozen=True)
class Returned:
    """Says that the returned array `value` holds these `points`, or their perturbation.

    The array is in this `space`.
    """

    value: Any
    points: Tensor  # These are in the model's space.
    space: InputSpace
    is_perturbation: bool
    rows: Tensor | None  # The samples are at these rows, if the array has others too.

    def written(self, fixed: Tensor, changed: Tensor, clean: Tensor) -> Tensor:
        """Return the array's values, with the `fixed` model inputs in the `changed` rows."""
        old = as_tensor(self.value).reshape(-1, *self.space.shape)
        new = self.space.from_model(fixed)
        if self.is_perturbation:
            new = new - self.space.from_model(clean)
        new = new.to(old)
        changed = per_row(changed, old)
        if self.rows is None:
            return new.where(changed, old).reshape(self.value.shape)
        rows = self.rows.to(old.device)
        return old.index_put((rows,), new.where(changed, old[rows])).reshape(self.value.shape)

    def is_step_from(self, clean: Tensor) -> bool:
        """Return whether the array is the result of a single step, and not just its gradient."""
        if not self.is_perturbation:
            return True
        sizes = (self.points - clean).abs()
        return bool(2 * (sizes > _SIGN_STEP * sizes.max()).sum() > (sizes > 0).sum())

    def overwrite(self, values: Tensor) -> None:
        """Put these values into the program's own array."""
        if isinstance(self.value, Tensor):
            self.value.data = values
        else:
            self.value[...] = values.numpy()


def parts_of(value: Any) -> list[Any]:
    """Return the items of a returned tuple, list or dictionary, or else the value alone."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    return [value]


def arrays_in(value: Any) -> list[tuple[Any, Tensor]]:
    """Return each tensor or NumPy array in a return value, paired with its detached values."""
    parts = parts_of(value)
    arrays = [part for part in parts if issubclass(type(part), Tensor) and is_readable(part)]
    arrays += [part for part in parts if type(part) is np.ndarray and part.dtype.kind in "fb"]
    return [(array, as_tensor(array)) for array in arrays]


def find_result(value: Any, origin: Origin, near: Tensor) -> Returned | None:
    """Return the result in a return value, if it has one. `near` has the attack's latest points."""
    clean = origin.clean
    arrays = arrays_in(value)
    has_left_inputs = not is_near(near, clean)  # Steps as long as the box leave nothing near them.
    likeliest, *others = (guess.space for guess in origin.guesses)
    spaces = [likeliest, *(space for space in others if space.is_exact)]
    spaces = [*(space for space in spaces if space.scale is not None), InputSpace.of(clean)]
    options = []
    for (array, values), space, is_perturbation in itertools.product(arrays, spaces, (False, True)):
        count, remainder = divmod(values.numel(), clean[0].numel())
        if remainder or count < len(clean) or not values.is_floating_point():
            continue
        values = values.to(clean, copy=True).reshape(-1, *space.shape)
        rows = None
        if count > len(clean):  # The function was given further samples, and left them alone.
            if is_perturbation:
                continue
            rows = match(near, space.to_model(values))[0]
            values = values[rows]
        if is_perturbation:
            values = values + space.from_model(clean)
        points = space.to_model(values)
        is_near_either = is_near(points, clean) or is_near(points, near)
        if has_left_inputs or is_near_either or resemble(points, clean):
            options.append(Returned(array, points, space, is_perturbation, rows))

    def rank(option: Returned) -> tuple[bool, float]:
        # The clean inputs may be returned beside the result.
        is_input = len(arrays) > 1 and not option.is_perturbation and is_same(option.points, clean)
        distance = float((option.points - near).nan_to_num(0, 0, 0).norm())
        if option.is_perturbation and resemble(option.points - clean, clean):
            distance *= _CLEARLY_NEARER
        return is_input, distance

    return min(options, key=rank, default=None)
