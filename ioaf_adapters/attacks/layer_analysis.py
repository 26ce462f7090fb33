"""Finds the layers of an unknown model that withhold a gradient, and its real logits."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import Goal, NoGradient, Threat, flat, input_gradient, is_out_of_memory, precise
from .overriding import Function, overriding, taking_output
from .problem import Batch, Problem
from .surrogate import Change, as_table, layers

_SAMPLES = 8
_MOST_CHANNELS = 4  # of an image
_SMALL_BLOCK = 3  # modules; one with more is bypassed only if nothing else gives a gradient
_DEFAULT_WIDTH = 1e-2  # of a secant, where the attack did not move the layer's inputs
_ZERO = 1e-12
_UNSATURATED = 4  # a logit


@dataclass(frozen=True)
class LayerCall:
    """One layer's first call. `spread` is how far an attack moves its inputs."""

    name: str
    layer: nn.Module
    inputs: Tensor
    output: Tensor
    function: Function
    calls: int
    spread: float

    @property
    def keeps_shape(self) -> bool:
        return self.inputs.shape == self.output.shape

    @property
    def is_stock(self) -> bool:
        return type(self.layer).__module__.startswith("torch.nn")

    @property
    def weightless(self) -> bool:
        return next(self.layer.parameters(), None) is None

    @property
    def expands(self) -> bool:
        """Whether it turns each feature, or each pixel of a few channels, into several."""
        given, got = self.inputs.shape, self.output.shape
        by_pixel = len(given) > 2 and given[2:] == got[2:] and given[1] <= _MOST_CHANNELS
        return got[: len(given)] == given or by_pixel


def _record(
    problem: Problem, threat: Threat, points: Tensor
) -> tuple[dict[str, Any], Counter[str]]:
    seen: dict[str, Any] = {}
    calls: Counter[str] = Counter()

    def for_replica(name: str, number: int) -> Function | None:
        return None if number else partial(around, name)

    def around(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        calls[name] += 1
        first = args[0].clone() if args and isinstance(args[0], Tensor) else None
        output = original(*args, **kwargs)
        fits = first is not None and first.is_floating_point() and first.ndim > 1
        if fits and isinstance(output, Tensor) and output.is_floating_point() and output.ndim > 1:
            call = first, output.clone(), lambda x: original(x, *args[1:], **kwargs)
            seen.setdefault(name, call)
        return output

    with ExitStack() as stack:
        for name, layer in layers(problem.state).items():
            own = partial(around, name), partial(for_replica, name)
            stack.enter_context(overriding(layer, *own))
        problem.model.under(threat)(points.to(problem.model.device, copy=True))
    return seen, calls


def layer_calls(problem: Problem, samples: int = _SAMPLES) -> list[LayerCall]:
    """In the order in which the layers finish, so each comes after its parts."""
    return problem.on_one_batch(partial(_layer_calls, problem), problem.all_rows[:samples])


def _layer_calls(problem: Problem, batch: Batch) -> list[LayerCall]:
    threat = batch.threat
    seen, calls = _record(problem, threat, threat.random_point())
    clean, named = _record(problem, threat, threat.clean)[0], layers(problem.state)
    found = []
    for name, (inputs, output, call) in seen.items():
        before = clean.get(name, [inputs])[0]
        spread = float((inputs - before).abs().max()) if before.shape == inputs.shape else 0
        found.append(LayerCall(name, named[name], inputs, output, call, calls[name], spread))
    return found


def withholds_gradient(call: LayerCall) -> bool:
    def random_sum(inputs: Tensor) -> Tensor:
        output = call.function(inputs)
        return output * torch.randn_like(output)

    try:
        gradient = input_gradient(random_sum, call.inputs)
    except NoGradient:  # it cuts the graph, or hands the tensor to NumPy or PIL
        return True
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False  # it cannot be called on its own
    rows = flat(precise(gradient))
    return bool(((rows.abs().amax(1) < _ZERO) | ~rows.isfinite().all(1)).float().mean() > 0.5)


def logits(problem: Problem, found: list[LayerCall]) -> Change | None:
    """The last layer with weights, if what follows only reshapes its scores."""
    batch = problem.on_one_batch(lambda batch: batch, problem.all_rows[:_SAMPLES])
    leaves = [it for it in found if not it.weightless and next(it.layer.children(), None) is None]
    if not leaves or (last := leaves[-1]).output.ndim != 2 or last.calls != 1:
        return None

    def plant(original: Function, *args: Any, **kwargs: Any) -> Tensor:
        """Name another winner there, class by class, to see whether the model follows."""
        scores = original(*args, **kwargs)
        shifts = torch.arange(len(scores), device=scores.device) + 1
        if scores.shape[1] == 1 or batch.goal.has_tags:  # each output decides for itself
            turns = shifts[:, None] + torch.arange(scores.shape[1], device=scores.device)
            return ((turns % 2 * 2 - 1) * (1 + scores.abs().clamp(max=_UNSATURATED))).to(scores)
        wanted = (Goal.predicted(scores) + shifts) % scores.shape[1]
        return (nn.functional.one_hot(wanted, scores.shape[1]) * scores.abs().max()).to(scores)

    with overriding(last.layer, plant), taking_output(last.layer) as taken:
        result = problem.model.under(batch.threat)(batch.threat.clean.clone())
    planted = as_table(taken(result))
    if planted.shape != result.shape or torch.equal(result, planted.to(result)):
        return None
    decided = batch.goal.agreeing_tags if batch.goal.has_tags else Goal.predicted
    follows = torch.equal(decided(result), decided(planted))
    return Change(last.name, "logits") if follows else None


def changes_needed(problem: Problem, found: list[LayerCall], whole_blocks: bool) -> list[Change]:
    """BPDA around each innermost layer that gives no gradient, and the logits before any squash."""
    tail = logits(problem, found)
    end = [it.name for it in found].index(tail.layer) if tail else len(found)
    changes: list[Change] = []
    for call in found[:end]:
        inner = any(each.layer.startswith(f"{call.name}.") for each in changes)
        small = call.weightless or len(list(call.layer.modules())) <= _SMALL_BLOCK
        usable = call.name and not inner and (call.keeps_shape or call.expands)
        if usable and (small or whole_blocks) and withholds_gradient(call):
            secant = Change(call.name, "secant", call.spread or _DEFAULT_WIDTH)
            changes.append(Change(call.name, "identity", 0) if call.keeps_shape else secant)
    return [*changes, *filter(None, [tail])]
