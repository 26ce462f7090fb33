"""Smooth stand-ins for the operations whose gradient is zero or missing.

The tracer in `attacks/tracing` and the back ends of the other frameworks share these rules. A rule
gets an operation's arguments as *shadows*, which are differentiable copies of the model's tensors.
Shadows are always floats, even those of masks and indices. It returns a tensor whose gradient is to
be used, or None if this call needs no stand-in. The values always stay those of the model.

Rounding becomes the identity, a comparison a sigmoid, logic becomes arithmetic on the bits, and a
lookup in a table gets the slope between neighbouring entries.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

_STEP_WIDTH = 0.25  # A smooth step is as wide as this share of its inputs' mean distance from it.
_SATURATED = 6  # A sigmoid whose inputs are this large on average is in effect a step.


@dataclass(frozen=True)
class Operation:
    """One call as a rule sees it.

    `args` and `kwargs` hold the shadows. `real` holds the model's own positional arguments, and
    `output` is what the model got.
    """

    args: list[Any]
    kwargs: dict[str, Any]
    real: tuple[Any, ...]
    output: Tensor

    def argument(self, position: int, name: str) -> Any:
        """Return an argument, whether it was given by position or by keyword."""
        if position < len(self.args):
            return self.args[position]
        return self.kwargs[name]


Rule = Callable[[Operation], Tensor | None]


def secant(function: Callable[[Tensor], Tensor], x: Tensor, value: Tensor, width: float) -> Tensor:
    """Return a linear function of `x` with the slopes of `function` from x - width to x + width.

    `value` is `function(x)`. The function has to map each feature by itself to one or several
    values in trailing dimensions, or else each pixel's channels to any number of channels.
    """
    centre = x.detach()

    def slope(nudge: Tensor | float) -> Tensor:
        return (function(centre + nudge) - function(centre - nudge)).detach() / (2 * width)

    if value.shape[: x.ndim] == x.shape:
        trailing = (1,) * (value.ndim - x.ndim)
        return slope(width) * x.reshape(*x.shape, *trailing)
    terms = []
    for channel in range(x.shape[1]):
        nudge = torch.zeros_like(centre)
        nudge[:, channel] = width
        terms.append(slope(nudge) * x[:, channel, None])
    return torch.stack(terms).sum(0)


def _mean_size(values: Tensor) -> Tensor:
    return values.detach().float().nan_to_num(0, 0, 0).abs().mean().clamp(min=1e-30)


def _smooth_step(values: Tensor) -> Tensor:
    """Return a smooth form of `values > 0`."""
    return torch.sigmoid(values / (_STEP_WIDTH * _mean_size(values)))


def _depends_on_input(values: Any) -> bool:
    return isinstance(values, Tensor) and values.requires_grad


def _is_mask(values: Any) -> bool:
    return isinstance(values, Tensor) and values.dtype == torch.bool


def _as_number(values: Any) -> Any:
    return values.float() if _is_mask(values) else values


def _identity(call: Operation) -> Tensor:
    return call.args[0]


def _cast(call: Operation) -> Tensor | None:
    """Treat a cast to or from integers as the identity. One between floats has its own gradient."""
    is_between_floats = call.output.is_floating_point() and call.real[0].is_floating_point()
    if is_between_floats or call.output.is_complex():
        return None
    return call.args[0].to(call.output.device)


def _compare(sign: int, call: Operation) -> Tensor:
    """Smooth `a > b` if the sign is 1, and `a < b` if it is -1."""
    return _smooth_step(sign * (call.args[0] - call.argument(1, "other")))


def _match(sign: int, call: Operation) -> Tensor | None:
    """Give `a == b` (sign 1) or `a != b` (sign -1) finite differences between neighbouring levels.

    That needs operands that have levels: two values such as bits or signs, or whole numbers.
    """
    first = torch.as_tensor(call.args[0], device=call.output.device).float()
    second = torch.as_tensor(call.argument(1, "other"), device=call.output.device).float()
    values = torch.cat([first.flatten(), second.flatten()]).detach()
    low, high = values.aminmax()
    is_binary = bool(((values == low) | (values == high)).all())
    if low == high or (not is_binary and values.frac().any()):
        return None
    to_next_level = math.inf if is_binary else 1

    def linear(moving: Tensor, fixed: Tensor) -> Tensor:
        above = (moving.detach() + to_next_level).clamp(low, high)
        below = (moving.detach() - to_next_level).clamp(low, high)
        return moving * ((above == fixed).float() - (below == fixed).float()) / (above - below)

    return sign * (linear(first, second) + linear(second, first))


def _count(call: Operation) -> Tensor | None:
    """Treat `count_nonzero` of a mask as its sum."""
    if _is_mask(call.real[0]):
        return call.args[0].sum(*call.args[1:], **call.kwargs)
    return None


def _squash(height: int, call: Operation) -> Tensor | None:
    """Widen a saturated sigmoid (height 1) or tanh (height 2)."""
    if _mean_size(call.args[0]) > _SATURATED:
        return height * _smooth_step(call.args[0])
    return None


def _quotient(call: Operation) -> Tensor:
    return call.args[0] / call.argument(1, "other")


def _division(call: Operation) -> Tensor | None:
    if call.kwargs.get("rounding_mode"):
        return _quotient(call)
    return None


def _logic(combine: Callable[..., Tensor], call: Operation) -> Tensor:
    """Treat and, or and xor on bits as arithmetic.

    On other integers they usually clear or set the low bits, so there they are the identity.
    """
    tensors = [argument for argument in call.args if isinstance(argument, Tensor)]
    are_bits = len(tensors) == 2 and all(((bits == 0) | (bits == 1)).all() for bits in tensors)
    if are_bits or _is_mask(call.output):
        return combine(*map(_as_number, call.args))
    return call.args[0]


def _choice(mask: Any, chosen: Any, other: Any) -> Tensor | None:
    """Return `where(mask, chosen, other)` with a gradient for the mask: the jump between the two.

    An infinite jump, as from filling with an infinity, gives the mask no gradient.
    """
    if not _depends_on_input(mask):
        return None
    jump = torch.as_tensor(_as_number(chosen) - _as_number(other), device=mask.device).detach()
    return torch.where(mask > 0.5, chosen, other) + mask * jump.nan_to_num(0, 0, 0)


def _where(call: Operation) -> Tensor | None:
    if _is_mask(call.real[0]):
        mask, chosen, other = call.args
    else:  # This is the method, `chosen.where(mask, other)`.
        chosen, mask, other = call.args
    return _choice(mask, chosen, other)


def _masked_fill(call: Operation) -> Tensor | None:
    return _choice(call.argument(1, "mask"), call.argument(2, "value"), call.args[0])


def _assignment(call: Operation) -> Tensor | None:
    """Treat `values[mask] = number` as a choice."""
    values, mask, filler = call.args
    is_fill = _is_mask(call.real[1]) and mask.shape == values.shape
    if is_fill and not getattr(filler, "ndim", 0):
        return _choice(mask, filler, values)
    return None


def _lookup(table: Tensor, indices: Any, real_indices: Any, output: Tensor) -> Tensor | None:
    """Give the indices into a constant table the slope between the neighbouring entries."""
    if not _depends_on_input(indices) or _depends_on_input(table) or _is_mask(real_indices):
        return None

    def entries(positions: Tensor) -> Tensor:
        return table[positions.round().clamp(0, len(table) - 1).long()].float()

    return secant(entries, indices, output, width=1)


def _indexing(call: Operation) -> Tensor | None:
    return _lookup(call.args[0], call.args[1], call.real[1], call.output)


def _embedding(call: Operation) -> Tensor | None:
    return _lookup(call.args[1], call.args[0], call.real[0], call.output)


def _one_hot(call: Operation) -> Tensor | None:
    table = torch.eye(call.output.shape[-1], device=call.output.device)
    return _lookup(table, call.args[0], call.real[0], call.output)


CASTS = "to type type_as float double half long int short byte char bool"
# Each key lists the names of the operations that share a rule.
_GROUPS: dict[str, Rule] = {
    "round floor ceil trunc fix bernoulli": _identity,
    CASTS: _cast,
    "sign sgn": lambda call: 2 * _smooth_step(call.args[0]),
    "heaviside": lambda call: _smooth_step(call.args[0]),
    "gt ge greater greater_equal": partial(_compare, 1),
    "lt le less less_equal": partial(_compare, -1),
    "eq": partial(_match, 1),
    "ne not_equal": partial(_match, -1),
    "count_nonzero": _count,
    "sigmoid": partial(_squash, 1),
    "tanh": partial(_squash, 2),
    "floordiv floor_divide": _quotient,
    "div divide": _division,
    # With no gradient here, the rounding `x - x % step` has that of the identity.
    "remainder mod fmod frac": lambda call: 0 * call.args[0],
    "rshift bitwise_right_shift": lambda call: call.args[0] / 2 ** call.args[1],
    "lshift bitwise_left_shift": lambda call: call.args[0] * 2 ** call.args[1],
    "and logical_and bitwise_and": partial(_logic, lambda a, b: a * b),
    "or logical_or bitwise_or": partial(_logic, lambda a, b: a + b - a * b),
    "xor logical_xor bitwise_xor": partial(_logic, lambda a, b: a + b - 2 * a * b),
    "invert logical_not bitwise_not": lambda call: -call.args[0],
    "where": _where,
    "masked_fill": _masked_fill,
    "setitem": _assignment,
    "getitem": _indexing,
    "embedding": _embedding,
    "one_hot": _one_hot,
}
RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
