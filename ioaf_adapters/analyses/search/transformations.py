"""The first step of the search: which layers get BPDA, and which are removed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...attacks import Change, ChangeKind, Problem, layer_analysis
from ...core import CPU

_HIDDEN = 16
_TRAINING_SAMPLES, _TRAINING_STEPS = 64, 100
_TRAINING_BATCH, _LEARNING_RATE = 8, 0.03
_MOST_REMOVALS = 12
_REAL_GAIN = 1e-3  # in the score, beyond what breaks ties


def substitute_network(
    kind: str, channels_in: int, channels_out: int, dimensions: int
) -> nn.Module:
    def layer(given: int, made: int, size: int) -> nn.Module:
        if not dimensions:
            return nn.Linear(given, made)
        return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dimensions - 1](given, made, size, padding="same")

    if kind == "conv1":
        return nn.Sequential(layer(channels_in, channels_out, 1))
    return nn.Sequential(layer(channels_in, _HIDDEN, 3), nn.ReLU(), layer(_HIDDEN, channels_out, 3))


def _learned(kind: ChangeKind, name: str, inputs: Tensor, output: Tensor) -> Change:
    network = substitute_network(kind, inputs.shape[1], output.shape[1], inputs.ndim - 2).to(
        inputs.device
    )
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    with torch.enable_grad():
        for _ in range(_TRAINING_STEPS):
            rows = torch.randint(len(inputs), (_TRAINING_BATCH,), device=CPU)
            optimiser.zero_grad()
            nn.functional.mse_loss(network(inputs[rows].float()), output[rows].float()).backward()
            optimiser.step()
    return Change(name, kind, network=network.requires_grad_(False))


def choose(
    problem: Problem, score: Callable[[Sequence[Change]], float], start: Sequence[Change] = ()
) -> list[Change]:
    """Greedily: each place for BPDA in each form, and then each layer that can be removed."""
    rows = problem.all_rows[:_TRAINING_SAMPLES]
    options, removable = problem.on_one_batch(lambda it: _options(problem, len(it.rows)), rows)
    chosen = {name: forms[0] for name, forms in options.items()} | {it.layer: it for it in start}
    trials = [form for forms in options.values() for form in forms]
    trials += [Change(name, "remove") for name in removable[:_MOST_REMOVALS]]
    best = score(list(chosen.values())) if trials else 0
    for change in trials:
        if change != chosen.get(change.layer):
            candidate = chosen | {change.layer: change}
            if (result := score(list(candidate.values()))) > best + _REAL_GAIN:
                chosen, best = candidate, result
    return list(chosen.values())


def _options(problem: Problem, samples: int) -> tuple[dict[str, list[Change]], list[str]]:
    """The forms of BPDA for each layer that needs it, and the layers that can be removed."""
    found = [each for each in layer_analysis.layer_calls(problem, samples) if each.name]
    blocked: list[layer_analysis.LayerCall] = []
    for each in found:
        inner = any(other.name.startswith(f"{each.name}.") for other in blocked)
        alike = each.inputs.shape[2:] == each.output.shape[2:] and each.inputs.ndim <= 5
        if alike and not inner and layer_analysis.withholds_gradient(each):
            blocked.append(each)
    # Until every blocked layer has some substitute, no gradient gets through to judge one by.
    options = {
        each.name: [
            *([Change(each.name, "identity")] if each.keeps_shape else []),
            _learned("conv1", each.name, each.inputs, each.output),
            _learned("conv2", each.name, each.inputs, each.output),
        ]
        for each in blocked
    }
    # Removing a stock activation helps only if it squashes the output.
    kept, scores = (it for it in found if it.keeps_shape), found[-1].output.shape if found else None
    return options, [it.name for it in kept if it.output.shape == scores or not it.is_stock]
