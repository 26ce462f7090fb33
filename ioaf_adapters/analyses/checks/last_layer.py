"""Finds a model's last layer, reads its inputs, and replaces its scores, for the binarization test.

A head is a layer whose output decides the model's class. A plain classifier has one, and an
ensemble has one for each member. We take the innermost layers that turn something else into as
many values as there are classes, and try the last of them alone, and then all of them together.
They are the heads if the model takes whichever class we make them give.

A head's inputs are its features. A `Boundary` replaces its scores by those of a linear classifier
of two classes on these features. The replacement lasts for one block, and changes no weight.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...attacks import Batch, Problem
from ...attacks.layer_analysis import LayerCall, layer_calls
from ...attacks.overriding import Function, overriding
from ...attacks.surrogate import layers
from ...core import CPU, Goal, current_isolation, flat, precise
from ...core.scores import is_single

_SAMPLES = 8  # The heads are looked for on so many samples.
_FOLLOWS = 0.75  # On this share of them, the model must take the class that its heads give.
_LEAST_GAP = 1e-3


class NoLastLayer(ValueError):
    """No layer was found whose scores decide the model's class, or the named one does not."""


@dataclass(frozen=True)
class Head:
    """A layer that gives class scores. `gap` is the median lead of its best class.

    A defence may send it several `copies` of each row. They come `side_by_side`, or else as one
    whole batch after another.
    """

    name: str
    layer: nn.Module
    gap: float
    copies: int = 1
    side_by_side: bool = True


@dataclass(frozen=True)
class Boundary:
    """A linear classifier of two classes on a head's features.

    `planted_class` wins where `weights` times the features exceeds `threshold`, and `clean_class`
    elsewhere. All other classes stay at least `gap` below both. With `keeps_top`, the winner has
    the original top score, from which a detector may judge.
    """

    weights: Tensor
    threshold: float
    clean_class: int
    planted_class: int
    gap: float
    keeps_top: bool = False

    def scores(self, original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return new scores, in the shape and the type of those that the `original` head gives."""
        # An attack that traces the model is to see one table of scores here: the one returned.
        with torch._C.DisableTorchFunction():
            real_scores = original(x, *args, **kwargs)
            real_top = precise(flat(real_scores)).amax(1).view(-1, 1, 1)
            shape = real_scores.shape
            dtype = real_scores.dtype
            class_count = flat(real_scores).shape[1]
        features = precise(flat(x))
        lead = (features @ self.weights.to(features) - self.threshold).view(-1, 1, 1)
        if class_count == 1:
            logit = lead if self.planted_class == 1 else -lead
            return logit.to(dtype).view(shape)
        top = real_top if self.keeps_top else lead.abs() / 2
        classes = torch.arange(class_count, device=x.device)
        # The other classes get distinct scores, and none of them comes second.
        scores = top - lead.abs() - self.gap * (1 + classes / class_count)
        planted_score = top - (lead.abs() - lead) / 2
        scores = scores.where(classes != self.planted_class, planted_score)
        scores = scores.where(classes != self.clean_class, planted_score - lead)
        return scores.to(dtype).view(shape)


@contextmanager
def replaced(heads: Sequence[Head], replacements: Sequence[Function]) -> Iterator[None]:
    """Replace each head by a function of its original `forward` and its arguments, for a block."""
    with ExitStack() as stack:
        for head, replacement in zip(heads, replacements, strict=True):
            stack.enter_context(overriding(head.layer, replacement))
        yield


def features_at(
    problem: Problem, heads: Sequence[Head], batch: Batch, points: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return each head's features, shape (n, features), and the model's scores, for n points."""
    inputs_by_head: list[list[Tensor]] = [[] for _ in heads]

    def record(kept: list[Tensor], original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        kept.append(precise(flat(x.detach())).to(points.device, copy=True))
        return original(x, *args, **kwargs)

    with replaced(heads, [partial(record, inputs) for inputs in inputs_by_head]):
        scores = problem.model.under(batch.threat)(points.clone())
    features = [
        _mean_over_copies(head, inputs, len(points))
        for head, inputs in zip(heads, inputs_by_head, strict=True)
    ]
    return features, scores


def _mean_over_copies(head: Head, inputs: list[Tensor], count: int) -> Tensor:
    rows = torch.cat(inputs)[: count * head.copies]  # Any later rows are a detector's.
    if head.side_by_side:
        return rows.view(count, head.copies, -1).mean(1)
    return rows.view(head.copies, count, -1).mean(0)


def find_heads(problem: Problem, named: str | Sequence[str] | None) -> list[Head]:
    """Return the heads that are `named`, or look for them. Raise `NoLastLayer` if they fail."""
    rows = problem.all_rows[torch.arange(_SAMPLES, device=CPU) % len(problem)]
    problem = problem.fork(rows)
    batch = problem.on_one_batch(lambda batch: batch, problem.all_rows)
    scoring = _scoring_layers(problem, len(batch.rows))
    if named is None:
        candidates = _candidates(list(scoring.values()))
    else:
        candidates = [[_named_layer(problem, scoring, name) for name in _as_names(named)]]
    for calls in candidates:
        heads = [_head_of(problem, batch, call) for call in calls]
        if _model_follows(problem, batch, heads):
            return heads
    if named is None:
        raise NoLastLayer(
            "found no last layer whose scores decide the model's class. It must be a module, and "
            "no TorchScript. Name it with layer="
        )
    raise NoLastLayer(f"the model's class does not follow the scores of {named!r}")


def _scoring_layers(problem: Problem, rows: int) -> dict[str, LayerCall]:
    """Return the call of each layer whose output is as wide as the class scores, by its name."""
    calls = layer_calls(problem, rows)
    widths = {problem.classes}
    if problem.goal.reject is not None:  # The reject class may be added after the last layer.
        widths.add(problem.classes - 1)
    if problem.model.readout.is_single:
        widths.add(1)
    return {call.name: call for call in calls if flat(call.output).shape[1] in widths}


def _candidates(scoring: list[LayerCall]) -> list[list[LayerCall]]:
    """Return the sets of layers that may be the heads, in the order in which to try them."""
    # A softmax gives scores, but makes none: it has no weights, and keeps its input's shape.
    makers = [
        call
        for call in scoring
        if not call.weightless or flat(call.inputs).shape != flat(call.output).shape
    ]
    maker_layers = {call.layer for call in makers}
    innermost = []
    for call in makers:
        sublayers = set(call.layer.modules()) - {call.layer}
        if sublayers.isdisjoint(maker_layers):
            innermost.append(call)
    if not innermost:
        return []
    if len(innermost) == 1:
        return [innermost]
    return [innermost[-1:], innermost]


def _as_names(named: Any) -> list[str]:
    if isinstance(named, str):
        return [named]
    is_list = isinstance(named, list | tuple) and len(named) > 0
    if not is_list or not all(isinstance(name, str) for name in named):
        raise TypeError(f"layer must be a name from named_modules(), or several: not {named!r:.60}")
    return list(named)


def _named_layer(problem: Problem, scoring: dict[str, LayerCall], name: str) -> LayerCall:
    if name in scoring:
        return scoring[name]
    fault = "is not in the model"
    if name in layers(problem.state):
        fault = "is not called, or gives no class scores"
    raise NoLastLayer(f"the layer {name!r} {fault}. These give scores: {list(scoring)}")


def _head_of(problem: Problem, batch: Batch, call: LayerCall) -> Head:
    scores = precise(flat(call.output))
    gaps = scores.abs() if is_single(scores) else Goal.top_gap(scores)
    head = Head(call.name, call.layer, max(float(gaps.median()), _LEAST_GAP))
    copies = len(scores) // len(batch.rows)
    if copies <= 1:
        return head

    # We take the copies to be side by side, and move the first sample. If that is right, the
    # features of the other samples stay as they were.
    head = replace(head, copies=copies, side_by_side=True)
    clean = batch.threat.clean
    moved = torch.cat([batch.threat.random_point()[:1], clean[1:]])

    def features_of_others(points: Tensor) -> Tensor:
        with current_isolation().same_draws():
            (features,), _ = features_at(problem, [head], batch, points)
        return features[1:]

    is_side_by_side = torch.equal(features_of_others(moved), features_of_others(clean))
    return replace(head, side_by_side=is_side_by_side)


def _model_follows(problem: Problem, batch: Batch, heads: list[Head]) -> bool:
    """Return whether the model takes class 0, and then class 1, when the heads give that class."""
    for wanted in (0, 1):
        with replaced(heads, [partial(_scores_of_class, wanted, head.gap) for head in heads]):
            scores = problem.model.under(batch.threat).scores(batch.threat.clean)
        predicted = Goal.predicted(batch.goal.without_reject(scores))
        if (predicted == wanted).float().mean() < _FOLLOWS:
            return False
    return True


def _scores_of_class(
    wanted: int, gap: float, original: Function, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Stand in for a head, and let the class `wanted` lead by `gap` whatever the features are."""
    no_weights = torch.zeros_like(flat(x)[0])
    boundary = Boundary(no_weights, -gap, clean_class=1 - wanted, planted_class=wanted, gap=gap)
    return boundary.scores(original, x, *args, **kwargs)
