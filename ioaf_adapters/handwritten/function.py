"""The function, or the stretch of a script, that an attack is: its name, site and settings."""

import math
from collections.abc import Iterable
from types import FrameType

import numpy as np
from torch import Tensor

from . import frame_variables
from .ball import Numbers
from .frame_variables import number
from .graphs import is_like
from .query import Query, site_of

_UNITS = (1, 100, 255, 1000)  # in which a script may give eps
_SAME = 1e-3
_LARGEST_BOUND = 2**22  # values of a tensor that may be eps


class Function:
    """It is `inline` if it was given no batch. Then its site is its own line, not its caller's."""

    def __init__(self, frame: FrameType, first: Query) -> None:
        self.frame, depth = frame, first.depth_of(frame) or 0
        # And not a few parameters, such as a patch's or a flow field's.
        self.moves_features = not first.leaves or any(
            is_like(it, first.points) for it in first.leaves
        )
        found = list(frame_variables.variables(first.frames[: depth + 1], fields=True))
        given = frame_variables.given_to(frame, found)
        self.inline = not any(
            issubclass(type(it.value), Tensor | np.ndarray)
            for it in given
            if not it.part or "[" in it.name
        )
        self.site = site_of(first.frames, depth + (not self.inline))
        name, owner = frame.f_code.co_name, frame_variables.instance_of(frame)
        if name in ("forward", "__call__", "perturb") and owner is not None:
            name = type(owner).__name__
        self.name = "inline loop" if name == "<module>" else name
        self.arguments = frame_variables.scalars([it for it in given if not it.part])
        self.fields = frame_variables.scalars([it for it in given if it.part])
        own = [it for it in found if it.frame is frame and not it.argument]
        self.values = frame_variables.scalars(own) | self.fields
        self._own = [(it, value) for it in own if not it.part and (value := number(it.value))]
        self._running: set[str] = set()
        constants = [it for each, _ in first.frames[: depth + 1] for it in each.f_code.co_consts]
        # A number that the function has computed as an array is a measurement, and no setting.
        settings = [it.value for it in found if it in given or type(it.value) in (int, float)]
        self.numbers = Numbers(
            _numbers(it.value for it in given if not it.part),
            _numbers(settings),
            _numbers(constants),
            [it.value.detach() for it in found if _may_be_bound(it.value)],
            frozenset(it for it in (*settings, *constants) if type(it) is int),
        )
        self.held = frozenset(_numbers(it.value for it in found if not it.part))

    def stating(self, *measures: float) -> set[str]:
        """The names of the values that are one of these."""
        pairs = ((name, number(value)) for name, value in self.values.items())
        return {
            name for name, it in pairs if it and _states(it, measures, (1, 255))
        } - self._running

    def forget_running_values(self) -> None:
        """What has changed while the attack ran is none of its settings."""
        self._running |= {each.name for each, value in self._own if number(each.now()) != value}
        self._own = [pair for pair in self._own if pair[0].name not in self._running]

    def is_reconfigured(self, *measures: float) -> bool:
        """Whether a variable that stated one of these has changed."""
        stating = (pair for pair in self._own if _states(pair[1], measures))
        return any(number(each.now()) != value for each, value in stating)


def _may_be_bound(value: object) -> bool:
    """Whether it may hold an eps for each channel, sample or feature."""
    if not issubclass(type(value), Tensor) or not isinstance(value, Tensor):
        return False
    is_fixed = value.is_floating_point() and not value.requires_grad
    return is_fixed and 1 < value.numel() <= _LARGEST_BOUND


def _numbers(values: Iterable[object]) -> list[float]:
    return [it for it in map(number, values) if it is not None and 0 < it < math.inf]


def _states(value: float, measures: Iterable[float], units: tuple[int, ...] = _UNITS) -> bool:
    return any(math.isclose(value, it * unit, rel_tol=_SAME) for it in measures for unit in units)
