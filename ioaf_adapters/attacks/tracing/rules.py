"""Smooth stand-ins for the operations whose gradient is zero or missing.

A rule takes the operation, with shadows for its arguments. It returns a tensor whose gradient is to
be used, or None if this call needs none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bpda import secant

_WIDTH = 0.25  # of a smooth step, as a share of its inputs' mean distance from it
_SATURATED = 6  # a sigmoid whose inputs are this large on average is a step


@dataclass(frozen=True)
class Operation:
    """The model's own arguments are `real`, and `output` is what it got."""

    args: list[Any]
    kwargs: dict[str, Any]
    real: tuple[Any, ...]
    output: Tensor

    def argument(self, place: int, name: str) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs[name]


Rule = Callable[[Operation], Tensor | None]


def _size(values: Tensor) -> Tensor:
    return values.detach().float().nan_to_num(0, 0, 0).abs().mean().clamp(min=1e-30)


def _step(lead: Tensor) -> Tensor:
    return torch.sigmoid(lead / (_WIDTH * _size(lead)))


def _varies(values: Any) -> bool:
    return isinstance(values, Tensor) and values.requires_grad


def _is_mask(values: Any) -> bool:
    return isinstance(values, Tensor) and values.dtype == torch.bool


def _number(values: Any) -> Any:
    return values.float() if _is_mask(values) else values


def _identity(call: Operation) -> Tensor:
    return call.args[0]


def _cast(call: Operation) -> Tensor | None:
    is_plain = call.output.is_floating_point() and call.real[0].is_floating_point()
    return None if is_plain or call.output.is_complex() else call.args[0].to(call.output.device)


def _compare(sign: int, call: Operation) -> Tensor:
    return _step(sign * (call.args[0] - call.argument(1, "other")))


def _match(sign: int, call: Operation) -> Tensor | None:
    """Finite differences between neighbouring levels: of bits, of signs or of whole numbers."""
    pair = call.args[0], call.argument(1, "other")
    first, second = (torch.as_tensor(it, device=call.output.device).float() for it in pair)
    values = torch.cat([first.flatten(), second.flatten()]).detach()
    low, high = values.aminmax()
    is_binary = bool(((values == low) | (values == high)).all())
    if low == high or (not is_binary and values.frac().any()):
        return None
    width = math.inf if is_binary else 1

    def linear(own: Tensor, other: Tensor) -> Tensor:
        above, below = ((own.detach() + each).clamp(low, high) for each in (width, -width))
        return own * ((above == other).float() - (below == other).float()) / (above - below)

    return sign * (linear(first, second) + linear(second, first))


def _count(call: Operation) -> Tensor | None:
    return call.args[0].sum(*call.args[1:], **call.kwargs) if _is_mask(call.real[0]) else None


def _squash(height: int, call: Operation) -> Tensor | None:
    return height * _step(call.args[0]) if _size(call.args[0]) > _SATURATED else None


def _quotient(call: Operation) -> Tensor:
    return call.args[0] / call.argument(1, "other")


def _logic(combine: Callable[..., Tensor], call: Operation) -> Tensor:
    """On integers other than 0 and 1, these clear or set low bits."""
    tensors = [each for each in call.args if isinstance(each, Tensor)]
    are_bits = len(tensors) == 2 and all(((it == 0) | (it == 1)).all() for it in tensors)
    return combine(*map(_number, call.args)) if are_bits or _is_mask(call.output) else call.args[0]


def _choice(mask: Any, chosen: Any, other: Any) -> Tensor | None:
    """Filling with an infinity leaves nothing to weigh."""
    if not _varies(mask):
        return None
    jump = torch.as_tensor(_number(chosen) - _number(other), device=mask.device).detach()
    return torch.where(mask > 0.5, chosen, other) + mask * jump.nan_to_num(0, 0, 0)


def _where(call: Operation) -> Tensor | None:
    mask, chosen, other = call.args
    is_method = not _is_mask(call.real[0])
    return _choice(chosen, mask, other) if is_method else _choice(mask, chosen, other)


def _assignment(call: Operation) -> Tensor | None:
    values, mask, filler = call.args
    is_fill = _is_mask(call.real[1]) and mask.shape == values.shape
    return _choice(mask, filler, values) if is_fill and not getattr(filler, "ndim", 0) else None


def _lookup(table: Tensor, places: Any, real: Any, output: Tensor) -> Tensor | None:
    if not _varies(places) or _varies(table) or _is_mask(real):
        return None

    def entries(at: Tensor) -> Tensor:
        return table[at.round().clamp(0, len(table) - 1).long()].float()

    return secant(entries, places, output, 1)


def _one_hot(call: Operation) -> Tensor | None:
    table = torch.eye(call.output.shape[-1], device=call.output.device)
    return _lookup(table, call.args[0], call.real[0], call.output)


CASTS = "to type type_as float double half long int short byte char bool"
_GROUPS: dict[str, Rule] = {
    "round floor ceil trunc fix bernoulli": _identity,
    CASTS: _cast,
    "sign sgn": lambda call: 2 * _step(call.args[0]),
    "heaviside": lambda call: _step(call.args[0]),
    "gt ge greater greater_equal": partial(_compare, 1),
    "lt le less less_equal": partial(_compare, -1),
    "eq": partial(_match, 1),
    "ne not_equal": partial(_match, -1),
    "count_nonzero": _count,
    "sigmoid": partial(_squash, 1),
    "tanh": partial(_squash, 2),
    "floordiv floor_divide": _quotient,
    "div divide": lambda call: _quotient(call) if call.kwargs.get("rounding_mode") else None,
    "remainder mod fmod frac": lambda call: 0 * call.args[0],  # as in x - x % step
    "rshift bitwise_right_shift": lambda call: call.args[0] / 2 ** call.args[1],
    "lshift bitwise_left_shift": lambda call: call.args[0] * 2 ** call.args[1],
    "and logical_and bitwise_and": partial(_logic, lambda a, b: a * b),
    "or logical_or bitwise_or": partial(_logic, lambda a, b: a + b - a * b),
    "xor logical_xor bitwise_xor": partial(_logic, lambda a, b: a + b - 2 * a * b),
    "invert logical_not bitwise_not": lambda call: -call.args[0],
    "where": _where,
    "masked_fill": lambda it: _choice(it.argument(1, "mask"), it.argument(2, "value"), it.args[0]),
    "setitem": _assignment,
    "getitem": lambda it: _lookup(it.args[0], it.args[1], it.real[1], it.output),
    "embedding": lambda it: _lookup(it.args[1], it.args[0], it.real[0], it.output),
    "one_hot": _one_hot,
}
RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
