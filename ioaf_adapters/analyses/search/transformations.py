"""The first step of the search: which surrogates to attack."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ...attacks import Change, ChangeKind, Problem, layer_analysis, openings
from ...attacks.landscape import landscape_of
from ...attacks.layer_analysis import LayerCall
from ...core import CPU
from .losses import LossChoice
from .stage import Stage, closing_queries
from .surrogates import SurrogateChoice, Surrogates

_HIDDEN = 16
_TRAINING_SAMPLES, _TRAINING_STEPS = 64, 300
_TRAINING_BATCH, _LEARNING_RATE = 8, 0.02
_BYPASSES: tuple[ChangeKind, ...] = "remove", "identity"
_MOST_BYPASSES, _KEPT = 12, 3
_TEST_STEPS, _TEST_DRAWS = 25, 2
_REAL_GAIN = 1e-3  # in the score: a margin that is about a tenth lower

Score = Callable[[Sequence[Change], SurrogateChoice], float | None]
"""Of a surrogate, or None once the queries for that are spent."""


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


def test_of(problem: Problem, choice: SurrogateChoice, seconds: float | None) -> Stage:
    """The attack by which surrogates are compared."""
    draws, loss = _TEST_DRAWS if problem.random else 1, LossChoice("hinge")
    queries = _TEST_STEPS * draws + 4 * (closing_queries(problem) + 1)
    parameters = {"steps": _TEST_STEPS, "first": 2.0}
    return Stage(
        "Descent", parameters, loss, draws, seconds=seconds, queries=queries, surrogate=choice
    )


def choose(
    problem: Problem, score: Score, start: Sequence[Change], rows: Tensor
) -> tuple[tuple[Change, ...], list[SurrogateChoice], bool]:
    """The best changes to layers, the surrogates to search over, and whether they have gradients.

    The best surrogate comes first. A short test can rank them wrongly, so the runners-up stay.
    """
    changes = _best_changes(problem, score, start)
    choices, own = dict[SurrogateChoice, bool](), Surrogates(problem, changes)
    for removes in (True, False)[: 1 + any(each.kind == "remove" for each in changes)]:
        surrogate = own.of(SurrogateChoice(removes=removes))
        landscape = problem.on_one_batch(partial(landscape_of, surrogate), rows)
        choice = SurrogateChoice(removes=removes, inset=landscape.surrogate.inset)
        choices[choice] = landscape.has_gradients
    for each in openings.candidates(landscape, rows):
        assert each.opening is not None
        choices[SurrogateChoice(each.opening.kind, each.opening.layer, inset=each.inset)] = True
    usable = [each for each in choices if choices[each]]
    if len(usable) > 1:
        scores = {each: score(changes, each) for each in usable}
        usable.sort(key=lambda each: math.inf if (it := scores[each]) is None else -it)
    return changes, usable[:_KEPT] or list(choices)[:1], bool(usable)


def _best_changes(problem: Problem, score: Score, start: Sequence[Change]) -> tuple[Change, ...]:
    """Greedily: each place for BPDA in each form, and then each layer that can be removed."""
    rows = problem.all_rows[:_TRAINING_SAMPLES]
    calls = problem.on_one_batch(lambda it: layer_analysis.layer_calls(problem, len(it.rows)), rows)
    calls = [each for each in calls if each.name]
    forms, needed = _substitutes(calls), layer_analysis.changes_needed(problem, calls, False)
    # Until every blocked layer has some substitute, no gradient gets through to judge one by.
    first = [each[0] for each in forms.values()]
    chosen = {each.layer: each for each in (*needed, *first, *start)}
    trials = [[form] for each in forms.values() for form in each]
    trials += [[each] for each in needed] + _bypasses(calls)
    trials = [each for each in trials if any(it != chosen.get(it.layer) for it in each)]
    best = score(list(chosen.values()), SurrogateChoice()) if trials else None
    for changes in trials:
        candidate = chosen | {each.layer: each for each in changes}
        if best is None or (result := score(list(candidate.values()), SurrogateChoice())) is None:
            break
        if result > best + _REAL_GAIN:
            chosen, best = candidate, result
    return tuple(chosen.values())


def _substitutes(calls: list[LayerCall]) -> dict[str, list[Change]]:
    """The forms of BPDA for each innermost layer that gives no gradient."""
    blocked: list[LayerCall] = []
    for each in calls:
        inner = any(other.name.startswith(f"{each.name}.") for other in blocked)
        alike = each.inputs.shape[2:] == each.output.shape[2:] and each.inputs.ndim <= 5
        if alike and not inner and layer_analysis.withholds_gradient(each):
            blocked.append(each)
    return {
        each.name: [
            *([Change(each.name, "identity")] if each.keeps_shape else []),
            _learned("conv1", each.name, each.inputs, each.output),
            _learned("conv2", each.name, each.inputs, each.output),
        ]
        for each in blocked
    }


def _bypasses(calls: list[LayerCall]) -> list[list[Change]]:
    """For the layers that keep their shape, the likeliest obstacles first.

    Those of one class are first tried together, as a network has many dropouts or activations.
    """
    last = calls[-1].output.shape if calls else None

    def is_suspect(call: LayerCall) -> bool:
        """Custom, random, or on the scores."""
        if not call.is_stock or call.output.shape == last:
            return True
        is_leaf = next(call.layer.children(), None) is None  # which can be called on its own
        return is_leaf and not torch.equal(call.function(call.inputs.clone()), call.output)

    active = [it for it in calls if it.keeps_shape and not torch.equal(it.inputs, it.output)]
    kinds: dict[type, list[LayerCall]] = {}
    for each in active:
        kinds.setdefault(type(each.layer), []).append(each)
    groups = [each for each in kinds.values() if len(each) > 1 and each[0].weightless]
    groups = sorted(groups + [[each] for each in active], key=lambda it: not is_suspect(it[0]))
    found = [
        [Change(each.name, kind) for each in group]
        for group in groups
        for kind in _BYPASSES[: 1 + (group[0].weightless and not group[0].is_stock)]
    ]
    return found[:_MOST_BYPASSES]
