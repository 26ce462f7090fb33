"""Turns the parts of an attack into plain data and back, for saved attacks and stored searches.

An attack has a task, some changes to the model's layers, and a sequence of stages. A stage is one
attack algorithm (its backbone) with its parameters, its loss and the surrogate that it
differentiates. A file may have been damaged or edited, so each `decode_` function raises a
ValueError that names any value that makes no sense, before anything runs.
"""

import math
from collections.abc import Mapping
from typing import Any, get_args

import torch
from torch import Tensor

from ...attacks import ChangeKind, LayerChange, Problem
from ...attacks.surrogate import InlineKind
from ...attacks.surrogates import substitute_network
from ...core import CPU, Bound, StatedMargin
from ...core.sample_identity import varies_by_sample
from ...evaluation.task import Task
from ...reporting.notices import printable
from .backbones import BACKBONES, Range
from .losses import AIMS, FORMULAS, STATED_MARGIN, LossChoice
from .stage import Stage
from .surrogates import SurrogateChoice

# These parameters of the built-in backbones are shares, so they are at most 1.
_SHARES = (("APGD", "rho"), ("FAB", "beta"), ("Square", "p_init"), ("RandomSearch", "first"))
_LEAST = {("NES", "n_samples"): 2}  # NES draws its samples in pairs.
_LEARNED_KINDS = ("conv1", "conv2")


def require(holds: bool, name: str, wanted: str, value: Any) -> None:
    """Raise a ValueError that says what the named value must be, unless the condition holds."""
    if not holds:
        raise ValueError(printable(f"{name} must be {wanted}, not {value!r:.60}"))


def require_number(
    value: Any,
    name: str,
    least: float = -math.inf,
    most: float = math.inf,
    *,
    whole: bool = False,
    above: bool = False,
) -> None:
    """Raise unless the value is a finite number in this range. With `above`, `least` is too low."""
    wanted = "a whole number" if whole else "a finite number"
    if above:
        wanted += f", above {least:g}"
    elif math.isfinite(least):
        wanted += f", {least:g} or more"
    if math.isfinite(most):
        wanted += f", at most {most:g}"
    is_number = type(value) is int or (type(value) is float and math.isfinite(value) and not whole)
    holds = is_number and least <= value <= most and not (above and value == least)
    require(holds, name, wanted, value)


def task_of(problem: Problem) -> Task:
    """Return the problem's task, to run an attack on other samples.

    What belongs to these very samples is left out, and named in the task's `needs`.
    """
    threat = problem.threat
    feed = threat.feed
    stated: dict[str, Any] = {
        "eps": threat.largest_eps,
        "reject": problem.model.readout.detector or problem.goal.reject,
    }
    criterion = problem.model.readout.criterion
    if isinstance(criterion, StatedMargin):
        stated["margin"] = criterion.function
    edges = (threat.low, threat.high)
    if feed and feed.manipulation:
        edges = (feed.low, feed.high)
        stated["manipulation"] = feed.manipulation
        stated["shape"] = list(threat.clean.shape[1:])
    stated["bounds"] = [_edge_of_first_sample(edge) for edge in edges]

    needs = []
    if problem.goal.targeted:
        needs.append("targets")
    if any(map(varies_by_sample, edges)):
        needs.append("bounds")
    for name in ("eps", "mask", "integer"):
        values = getattr(threat, name)
        if varies_by_sample(values):
            needs.append(name)
        elif isinstance(values, Tensor):
            stated[name] = values[:1].tolist()
    if feed and feed.args:
        needs.append("args")
    return Task(**stated, needs=tuple(needs))


def _edge_of_first_sample(edge: Bound) -> Any:
    if isinstance(edge, Tensor):
        return edge[0].tolist()
    return edge if math.isfinite(edge) else None


def encode_threat(problem: Problem, *, keep_functions: bool = False) -> dict[str, Any]:
    """Return the problem's task as `Task.to_dict` does, with the seed."""
    task = task_of(problem).to_dict(keep_functions=keep_functions)
    task["norm"] = problem.threat.norm  # A watched attack may have one that no user can state.
    return with_seed(task, problem.seed)


def with_seed(task: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return a task's dictionary with the seed. A stored search's name depends on its position."""
    before_seed = {name: task[name] for name in ("eps", "norm", "bounds", "reject")}
    return {**before_seed, "seed": seed, **task}


def decode_threat(encoded: Any) -> dict[str, Any]:
    """Return the task and the seed of a saved attack, as `encode_threat` gives them."""
    require_number(encoded["seed"], "seed", 0, whole=True)
    return with_seed(Task.from_dict(encoded).to_dict(), encoded["seed"])


def decode_stage(encoded: Any) -> Stage:
    """Return the stage that `dataclasses.asdict` has encoded."""
    parts = {
        "loss": LossChoice(**encoded["loss"]),
        "surrogate": decode_surrogate(encoded["surrogate"]),
    }
    stage = Stage(**{**encoded, **parts})
    name = stage.backbone
    require(isinstance(name, str), "a backbone", "a name", name)
    _check_loss(stage.loss, name)
    require_number(stage.draws, f"{name}'s draws", 1, whole=True)
    require_number(stage.repeat, f"{name}'s repeat", 1, whole=True)
    if stage.seconds is not None:
        require_number(stage.seconds, f"{name}'s seconds", 0, above=True)
    if stage.queries is not None:
        require_number(stage.queries, f"{name}'s queries", 1, whole=True)
    require_number(stage.softness, f"{name}'s softness", 0)
    require_number(stage.noise, f"{name}'s noise", 0)
    _check_parameters(stage.parameters, name)
    return stage


def _check_loss(loss: LossChoice, name: str) -> None:
    if loss == STATED_MARGIN:
        return
    require(loss.formula in FORMULAS, f"{name}'s formula", f"one of {FORMULAS}", loss.formula)
    require(loss.aim in AIMS, f"{name}'s aim", f"one of {AIMS}", loss.aim)
    _require_flag(loss.probabilities, f"{name}'s probabilities")
    require_number(loss.targets, f"{name}'s targets", 1, whole=True)


def _check_parameters(parameters: Any, name: str) -> None:
    require(isinstance(parameters, dict), f"{name}'s parameters", "an object", parameters)
    for key, value in parameters.items():
        require_number(value, f"{name}'s {key}")
    if name not in BACKBONES:  # The user's own backbone may be registered later.
        return
    ranges = BACKBONES[name].parameters
    given = sorted(parameters)
    require(given == sorted(ranges), f"{name}'s parameters", str(sorted(ranges)), given)
    for key, search_range in ranges.items():
        _check_parameter(name, key, parameters[key], search_range)


def _check_parameter(name: str, key: str, value: Any, search_range: Range) -> None:
    """A parameter may lie outside the search's range, if it has that range's sign and type."""
    low, high = search_range[:2]
    least = 0 if low >= 0 else -math.inf
    least = _LEAST.get((name, key), least)
    most = 1 if (name, key) in _SHARES else math.inf
    is_whole = type(low) is int and type(high) is int
    excludes_zero = low > 0 and least == 0
    require_number(value, f"{name}'s {key}", least, most, whole=is_whole, above=excludes_zero)


def _require_flag(value: Any, name: str) -> None:
    require(isinstance(value, bool), name, "true or false", value)


def decode_surrogate(encoded: Any) -> SurrogateChoice:
    """Return the choice of surrogate that `dataclasses.asdict` has encoded."""
    choice = SurrogateChoice(**encoded)
    kinds = (None, *get_args(InlineKind))
    require(choice.opening in kinds, "a surrogate's opening", f"one of {kinds}", choice.opening)
    require(isinstance(choice.layer, str), "a surrogate's layer", "a name", choice.layer)
    _require_flag(choice.removes, "a surrogate's removes")
    _require_flag(choice.inset, "a surrogate's inset")
    return choice


def encode_changes(changes: tuple[LayerChange, ...]) -> list[dict[str, Any]]:
    """Return the changes to the model's layers, without the weights of their learned networks."""
    return [
        {
            "layer": change.layer,
            "kind": change.kind,
            "width": change.width,
            "shape": _network_shape(change),
        }
        for change in changes
    ]


def _network_shape(change: LayerChange) -> list[int] | None:
    """Return a learned network's input channels, output channels and spatial dimensions."""
    if change.network is None:
        return None
    kernels = [weight for weight in change.network.parameters() if weight.ndim > 1]
    if not kernels:
        return None
    return [kernels[0].shape[1], kernels[-1].shape[0], kernels[0].ndim - 2]


def encode_weights(changes: tuple[LayerChange, ...]) -> dict[str, Tensor]:
    """Return the weights of the learned networks, each named "<number of the change>.<key>"."""
    weights = {}
    for number, change in enumerate(changes):
        if change.network is not None:
            for key, values in change.network.state_dict().items():
                weights[f"{number}.{key}"] = values.float().cpu().contiguous()
    return weights


def decode_changes(
    encoded: list[dict[str, Any]], weights: dict[str, Any]
) -> tuple[LayerChange, ...]:
    """Return the changes, from what `encode_changes` and `encode_weights` gave."""
    changes = []
    for number, change in enumerate(encoded):
        kind = change["kind"]
        if kind not in get_args(ChangeKind):
            raise ValueError(f"unknown change {kind!r}")
        require_number(change["width"], f"the {kind} change's width", 0, above=kind == "secant")
        network = None
        if kind in _LEARNED_KINDS:
            network = _decode_network(kind, change["shape"], _weights_of_change(weights, number))
        changes.append(LayerChange(str(change["layer"]), kind, float(change["width"]), network))
    return tuple(changes)


def _weights_of_change(weights: dict[str, Any], number: int) -> dict[str, Tensor]:
    prefix = f"{number}."
    return {
        key.removeprefix(prefix): torch.as_tensor(values, device=CPU)
        for key, values in weights.items()
        if key.startswith(prefix)
    }


def _decode_network(kind: Any, shape: Any, weights: dict[str, Tensor]) -> torch.nn.Module:
    name = f"the {kind} change's"
    if not weights or not all(values.isfinite().all() for values in weights.values()):
        raise ValueError(f"{name} weights are missing, or hold NaN or infinity")
    # The shape is checked before a network of that size is built.
    *channels, dimensions = shape
    most_channels = max(values.numel() for values in weights.values())
    for count in channels:
        require_number(count, f"{name} channels", 1, most_channels, whole=True)
    require_number(dimensions, f"{name} dimensions", 0, 3, whole=True)
    with torch.random.fork_rng(devices=[]), CPU:
        network = substitute_network(kind, *shape).requires_grad_(False)
    network.load_state_dict({key: weights[key] for key in network.state_dict()})
    return network
