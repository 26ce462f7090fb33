"""Finds the changes to whole layers that give a model a useful gradient, for the chooser.

A layer that gives no gradient gets BPDA (Athalye et al., 2018): it keeps its values, and takes the
gradient of the identity or of finite differences. Whatever squashes the scores after the last layer
with weights is skipped. A layer whose gradient only misleads cannot be told by looking at it, so
the other functions propose changes for trials to decide on.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...core import NoGradient, flat, input_gradient, is_out_of_memory, precise
from ..layer_analysis import SAMPLES, LayerCall
from ..overriding import Function, overriding, taking_output
from ..problem import Batch, Problem
from ..surrogate import LayerChange, Surrogate, as_table
from . import trials
from .landscape import has_gradients

_SMALL_BLOCK = 3  # modules; one with more is bypassed only if nothing else gives a gradient
_DEFAULT_WIDTH = 1e-2  # of a secant, where the attack did not move the layer's inputs
_ZERO_GRADIENT = 1e-12
_MOST_CLASSES_OF_LAYER = 6  # set on the zoo's nine defences (benchmarks/tables.py)
_MOST_BYPASSES = 12

IDENTITY_TRIAL_QUERIES = (_MOST_CLASSES_OF_LAYER + 1) * (trials.STEPS + 3)
"""The most queries that `with_best_identities` makes for each sample."""


def needed_changes(
    problem: Problem, calls: list[LayerCall], *, whole_blocks: bool
) -> list[LayerChange]:
    """Return BPDA for each innermost layer that gives no gradient, and the logits before a squash.

    Blocks with weights and more than a few modules are included only with `whole_blocks`.
    """
    logits = _logits_before_squash(problem, calls)
    changes: list[LayerChange] = []
    for call in calls_before(logits, calls):
        is_innermost = not any(call.contains(change.layer) for change in changes)
        has_substitute = call.keeps_shape or call.expands
        if not call.name or not is_innermost or not has_substitute:
            continue
        is_small = call.weightless or len(list(call.layer.modules())) <= _SMALL_BLOCK
        if (is_small or whole_blocks) and withholds_gradient(call):
            if call.keeps_shape:
                changes.append(LayerChange(call.name, "identity"))
            else:
                changes.append(LayerChange(call.name, "secant", call.spread or _DEFAULT_WIDTH))
    if logits:
        changes.append(logits)
    return changes


def calls_before(logits: LayerChange | None, calls: list[LayerCall]) -> list[LayerCall]:
    """Return the calls that finish before the layer whose logits are taken, or else all."""
    names = [call.name for call in calls]
    if logits is None or logits.layer not in names:
        return calls
    return calls[: names.index(logits.layer)]


def withholds_gradient(call: LayerCall) -> bool:
    """Return whether the layer, called on its own, gives most samples no usable gradient."""

    def randomly_weighted(inputs: Tensor) -> Tensor:
        output = call.function(inputs)
        return output * torch.randn_like(output)

    try:
        gradient = input_gradient(randomly_weighted, call.inputs)
    except NoGradient:  # The layer cuts the graph, or hands the tensor to NumPy or PIL.
        return True
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False  # The layer cannot be called on its own.
    rows = flat(precise(gradient))
    is_useless = (rows.abs().amax(1) < _ZERO_GRADIENT) | ~rows.isfinite().all(1)
    return bool(is_useless.float().mean() > 0.5)


def _logits_before_squash(problem: Problem, calls: list[LayerCall]) -> LayerChange | None:
    """Return the last layer with weights, if what follows changes its scores but not its decision.

    To find out, we make that layer name other winners, and see whether the model follows.
    """
    batch = problem.on_one_batch(lambda batch: batch, problem.all_rows[:SAMPLES])
    weighted_leaves = [call for call in calls if call.is_leaf and not call.weightless]
    if not weighted_leaves or not problem.goal.is_classification:
        return None
    last = weighted_leaves[-1]
    if last.output.ndim != 2 or last.calls != 1:
        return None

    def plant(original: Function, *args: Any, **kwargs: Any) -> Tensor:
        return batch.goal.with_other_decisions(original(*args, **kwargs))

    with overriding(last.layer, plant), taking_output(last.layer) as output_for:
        scores = problem.model.under(batch.threat)(batch.threat.clean.clone())
    planted = as_table(output_for(scores))
    if planted.shape != scores.shape or torch.equal(scores, planted.to(scores)):
        return None
    if not batch.goal.decides_alike(scores, planted):
        return None
    return LayerChange(last.name, "logits")


def with_best_identities(
    surrogate: Surrogate, calls: list[LayerCall], batch: Batch, *, is_usable: bool
) -> Surrogate:
    """Give each class of layer the identity's gradient in turn, and keep the best if it is clear.

    PyTorch's own layers are suspected only if the surrogate has no gradient that `is_usable`.
    """
    changed_layers = {change.layer for change in surrogate.changes}
    by_class: defaultdict[type, list[LayerChange]] = defaultdict(list)
    for call in calls:
        is_trusted = call.is_stock and is_usable
        is_eligible = call.keeps_shape and call.weightless and call.name not in changed_layers
        if is_eligible and not is_trusted:
            by_class[type(call.layer)].append(LayerChange(call.name, "identity"))
    if not by_class:
        return surrogate

    def result_of(candidate: Surrogate) -> trials.TrialResult:
        if not has_gradients(candidate, batch):
            return trials.FAILED
        return trials.run_trial(candidate, trials.STEPS, batch)

    results = {surrogate: result_of(surrogate)}
    for identities in list(by_class.values())[:_MOST_CLASSES_OF_LAYER]:
        candidate = Surrogate(surrogate.problem, [*identities, *surrogate.changes])
        results[candidate] = result_of(candidate)
    best = min(results, key=results.__getitem__)
    if results[best].survivors + 1 < results[surrogate].survivors:
        return best
    return surrogate


def bypasses(calls: list[LayerCall]) -> list[list[LayerChange]]:
    """Return groups of changes that leave layers out, the likeliest obstacles first.

    The layers of one class are first tried together, since a network has many dropouts or
    activations. A custom layer without weights is also tried with the identity's gradient.
    """
    calls = [call for call in calls if call.name]
    active = [
        call for call in calls if call.keeps_shape and not torch.equal(call.inputs, call.output)
    ]
    by_class: defaultdict[type, list[LayerCall]] = defaultdict(list)
    for call in active:
        by_class[type(call.layer)].append(call)
    groups = [group for group in by_class.values() if len(group) > 1 and group[0].weightless]
    groups += [[call] for call in active]
    groups.sort(key=lambda group: not _is_suspect(group[0], calls[-1]))
    options = []
    for group in groups:
        options.append([LayerChange(call.name, "remove") for call in group])
        if group[0].weightless and not group[0].is_stock:
            options.append([LayerChange(call.name, "identity") for call in group])
    return options[:_MOST_BYPASSES]


def _is_suspect(call: LayerCall, last_call: LayerCall) -> bool:
    """Return whether the layer is custom, acts on the scores, or is random."""
    if not call.is_stock or call.output.shape == last_call.output.shape:
        return True
    # Only a leaf can surely be called on its own.
    return call.is_leaf and not torch.equal(call.function(call.inputs.clone()), call.output)
