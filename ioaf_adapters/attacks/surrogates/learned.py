"""Trains small networks to imitate the layers that give no gradient, for the chooser.

The identity is a poor substitute for a layer that changes the representation, such as an edge
detector in SciPy. As in Yao et al. (2021), a 1x1 convolution ("conv1") and a two-layer network
("conv2") are fitted to the layer's inputs and outputs, and BPDA then takes their gradient.

A substitute that fits badly would still give some gradient, and so keep an attack from searching
without one. It is therefore offered only if it predicts how the layer responds to a perturbation
that it was not trained on. A random layer's noise may hide so small a response, so there it has to
predict how the layer's output differs between samples. That suffices in a search too.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ...core import CPU, current_isolation, flat
from ..layer_analysis import LayerCall, layer_calls
from ..surrogate import ChangeKind, LayerChange, Surrogate
from .by_layers import calls_before, withholds_gradient
from .landscape import cosines, unless_refused

_KINDS: tuple[ChangeKind, ...] = ("conv1", "conv2")
_HIDDEN_CHANNELS = 16
_MOST_DIMENSIONS = 3  # of a convolution
_TRAINING_SAMPLES = 64
_TRAINING_STEPS = 300
_TRAINING_BATCH = 8
_LEARNING_RATE = 0.02
_LEAST_AGREEMENT = 0.3  # a cosine between the layer's response and the substitute's
_NEAR_IDENTITY = 0.1  # the share of the output's variance that the identity may leave unexplained


def substitute_network(
    kind: str, channels_in: int, channels_out: int, dimensions: int
) -> nn.Module:
    """Return an untrained substitute. Inputs with no spatial `dimensions` get linear layers."""

    def layer(inputs: int, outputs: int, kernel_size: int) -> nn.Module:
        if not dimensions:
            return nn.Linear(inputs, outputs)
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dimensions - 1]
        return convolution(inputs, outputs, kernel_size, padding="same")

    if kind == "conv1":
        return nn.Sequential(layer(channels_in, channels_out, 1))
    return nn.Sequential(
        layer(channels_in, _HIDDEN_CHANNELS, 3), nn.ReLU(), layer(_HIDDEN_CHANNELS, channels_out, 3)
    )


def substitutes(
    surrogate: Surrogate, calls: list[LayerCall], *, is_exhaustive: bool
) -> dict[str, list[LayerChange]]:
    """Return the learned changes for each layer that needs one, by its name, the best fit first.

    A layer whose output is close to its input, such as JPEG compression, is served well by the
    identity. It gets a substitute only if the choice `is_exhaustive`, as in a search.
    """
    logits = next((change for change in surrogate.changes if change.kind == "logits"), None)
    learned: dict[str, list[LayerChange]] = {}
    accepts_rough_fit = is_exhaustive or surrogate.problem.random
    with current_isolation().same_draws():  # Later draws do not depend on whether we trained.
        blocked = {
            call.name: call
            for call in _blocked_layers(calls_before(logits, calls))
            if is_exhaustive or not _is_near_identity(call)
        }
        if not blocked:
            return learned
        for training in layer_calls(surrogate.problem, _TRAINING_SAMPLES, only=blocked.keys()):
            held_out = blocked[training.name]
            fit = partial(_fitting_changes, training, held_out, accepts_rough_fit=accepts_rough_fit)
            changes = unless_refused(fit)
            if changes:
                learned[training.name] = changes
    return learned


def _blocked_layers(calls: list[LayerCall]) -> list[LayerCall]:
    """Return the innermost layers that give no gradient, and that a convolution can imitate."""
    blocked: list[LayerCall] = []
    for call in calls:
        is_innermost = not any(call.contains(inner.name) for inner in blocked)
        extent = call.inputs.shape[2:]
        keeps_extent = extent == call.output.shape[2:] and len(extent) <= _MOST_DIMENSIONS
        if call.name and keeps_extent and is_innermost and withholds_gradient(call):
            blocked.append(call)
    return blocked


def _is_near_identity(call: LayerCall) -> bool:
    if not call.keeps_shape:
        return False
    output = call.output.float()
    unexplained = (output - call.inputs.float()).square().mean()
    return bool(unexplained <= _NEAR_IDENTITY * output.var())


def _fitting_changes(
    training: LayerCall, held_out: LayerCall, *, accepts_rough_fit: bool
) -> list[LayerChange]:
    """Train each kind of substitute, and return those that fit, the best first."""
    agreements = {}
    for kind in _KINDS:
        network = _trained(kind, training)
        agreement = _agreement(network, training, held_out)
        fits = agreement >= _LEAST_AGREEMENT
        if not fits and accepts_rough_fit:
            fits = (
                _agreement(network, held_out, _with_samples_shifted(held_out)) >= _LEAST_AGREEMENT
            )
        if fits:
            agreements[LayerChange(training.name, kind, network=network)] = agreement
    return sorted(agreements, key=agreements.__getitem__, reverse=True)


def _trained(kind: ChangeKind, call: LayerCall) -> nn.Module:
    inputs = call.inputs.float()
    output = call.output.float()
    network = substitute_network(kind, inputs.shape[1], output.shape[1], inputs.ndim - 2)
    network.to(inputs)
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    with torch.enable_grad():
        for _ in range(_TRAINING_STEPS):
            rows = torch.randint(len(inputs), (_TRAINING_BATCH,), device=CPU)
            optimiser.zero_grad()
            nn.functional.mse_loss(network(inputs[rows]), output[rows]).backward()
            optimiser.step()
    return network.requires_grad_(False)


def _agreement(network: nn.Module, before: LayerCall, after: LayerCall) -> float:
    """Return the cosine between the real and the predicted change from one call to the other.

    Two calls of `layer_calls` begin with the same samples, each at a random point of its ball.
    """
    count = min(len(before.inputs), len(after.inputs))
    real = after.output[:count].float() - before.output[:count].float()
    predicted = network(after.inputs[:count].float()) - network(before.inputs[:count].float())
    return float(cosines(flat(real), flat(predicted)).nan_to_num(0).mean())


def _with_samples_shifted(call: LayerCall) -> LayerCall:
    return replace(call, inputs=call.inputs.roll(1, 0), output=call.output.roll(1, 0))
