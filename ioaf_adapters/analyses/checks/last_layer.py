"""A model's last layer: finding it, reading its inputs, and putting another readout there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...attacks import Batch, Problem
from ...attacks.layer_analysis import LayerCall, layer_calls
from ...attacks.overriding import Function, overriding
from ...attacks.surrogate import layers
from ...core import CPU, Goal, current_isolation, flat, precise

_SAMPLES = 8
_FOLLOWS = 0.75  # of the samples: so often must the model take the class that its last layer names
_LEAST_GAP = 1e-3


class NoLastLayer(ValueError):
    pass


@dataclass(frozen=True)
class Head:
    """A layer that gives class scores. `gap` is the median lead of its best class.

    A defence may send it several `copies` of each row: `side_by_side`, or one batch after another.
    """

    name: str
    layer: nn.Module
    gap: float
    copies: int = 1
    side_by_side: bool = True


@dataclass(frozen=True)
class Boundary:
    """The class `planted` wins where `weights` times the features exceeds `threshold`, else `own`.

    With `keeps_top`, the winner has the original top score, from which a detector may judge.
    """

    weights: Tensor
    threshold: float
    own: int
    planted: int
    gap: float
    keeps_top: bool = False

    def scores(self, original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # An attack that traces the model is to see one table of scores here: the one returned.
        with torch._C.DisableTorchFunction():
            given = original(x, *args, **kwargs)
            top = precise(flat(given)).amax(1).view(-1, 1, 1)
            shape, dtype, width = given.shape, given.dtype, flat(given).shape[1]
        features = precise(flat(x))
        lead = (features @ self.weights.to(features) - self.threshold).view(-1, 1, 1)
        if width == 1:
            return (lead if self.planted else -lead).to(dtype).view(shape)
        top = top if self.keeps_top else lead.abs() / 2
        classes = torch.arange(width, device=x.device)
        scores = top - lead.abs() - self.gap * (1 + classes / width)  # distinct, and never second
        planted = top - (lead.abs() - lead) / 2
        scores = scores.where(classes != self.planted, planted)
        return scores.where(classes != self.own, planted - lead).to(dtype).view(shape)


@contextmanager
def replaced(heads: Sequence[Head], around: Sequence[Function]) -> Iterator[None]:
    with ExitStack() as stack:
        for head, each in zip(heads, around, strict=True):
            stack.enter_context(overriding(head.layer, each))
        yield


def features_at(
    problem: Problem, heads: Sequence[Head], batch: Batch, points: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Each head's inputs, shape (n, features), and the model's scores. `batch` has n rows."""
    seen: list[list[Tensor]] = [[] for _ in heads]

    def take(kept: list[Tensor], original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        kept.append(precise(flat(x.detach())).to(points.device, copy=True))
        return original(x, *args, **kwargs)

    with replaced(heads, [partial(take, kept) for kept in seen]):
        scores = problem.model.under(batch.threat)(points.clone())

    def of_rows(head: Head, calls: list[Tensor]) -> Tensor:
        rows = torch.cat(calls)[: len(points) * head.copies]  # later calls are a detector's
        if head.side_by_side:
            return rows.view(len(points), head.copies, -1).mean(1)
        return rows.view(head.copies, len(points), -1).mean(0)

    return list(map(of_rows, heads, seen)), scores


def find_heads(problem: Problem, named: str | Sequence[str] | None) -> list[Head]:
    """The last layer, or that of each member of an ensemble. They decide the model's class."""
    rows = problem.all_rows[torch.arange(_SAMPLES, device=CPU) % len(problem)]
    problem = problem.fork(rows)
    batch = problem.on_one_batch(lambda batch: batch, problem.all_rows)
    calls = layer_calls(problem, len(batch.rows))
    widths = {problem.classes, problem.classes - (problem.goal.reject is not None)}
    widths |= {1} if problem.model.readout.is_single else set()
    scoring = {it.name: it for it in calls if flat(it.output).shape[1] in widths}
    if named is None:
        found = _innermost(list(scoring.values()))
        options = [found[-1:], found][: len(found)]
    else:
        options = [[_named(problem, scoring, it) for it in _listed(named)]]
    for option in options:
        heads = [_head(problem, batch, each) for each in option]
        if _decide(problem, batch, heads):
            return heads
    if named is None:
        raise NoLastLayer(
            "found no last layer whose scores decide the model's class. It must be a module, and "
            "no TorchScript. Name it with layer="
        )
    raise NoLastLayer(f"the model's class does not follow the scores of {named!r}")


def _listed(named: Any) -> list[str]:
    names = [named] if isinstance(named, str) else named
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise TypeError(f"layer must be a name from named_modules(), or several: not {named!r:.60}")
    return list(names)


def _named(problem: Problem, scoring: dict[str, LayerCall], name: str) -> LayerCall:
    if name not in scoring:
        known = name in layers(problem.state)
        fault = "is not called, or gives no class scores" if known else "is not in the model"
        raise NoLastLayer(f"the layer {name!r} {fault}. These give scores: {list(scoring)}")
    return scoring[name]


def _innermost(scoring: list[LayerCall]) -> list[LayerCall]:
    """Those that make scores of something else, as a softmax does not."""
    makers = [
        each
        for each in scoring
        if not each.weightless or flat(each.inputs).shape != flat(each.output).shape
    ]
    inside = {each.name: set(each.layer.modules()) - {each.layer} for each in makers}
    return [it for it in makers if inside[it.name].isdisjoint(other.layer for other in makers)]


def _head(problem: Problem, batch: Batch, call: LayerCall) -> Head:
    scores, rows = precise(flat(call.output)), len(batch.rows)
    gaps = scores.abs() if scores.shape[1] == 1 else -scores.topk(2).values.diff()
    head = Head(call.name, call.layer, max(float(gaps.median()), _LEAST_GAP))
    if (copies := len(scores) // rows) <= 1:
        return head
    head = Head(call.name, call.layer, head.gap, copies)
    moved = torch.cat([batch.threat.random_point()[:1], batch.threat.clean[1:]])

    def features(points: Tensor) -> Tensor:
        with current_isolation().same_draws():
            return features_at(problem, [head], batch, points)[0][0][1:]

    is_apart = torch.equal(features(moved), features(batch.threat.clean))
    return Head(call.name, call.layer, head.gap, copies, side_by_side=is_apart)


def _decide(problem: Problem, batch: Batch, heads: list[Head]) -> bool:
    """Whether the model takes first one class and then another, when the heads name it."""

    def naming(head: Head, wanted: int) -> Callable[..., Tensor]:
        def scores(original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            zero = torch.zeros_like(flat(x)[0])
            boundary = Boundary(zero, -head.gap, 1 - wanted, wanted, head.gap)
            return boundary.scores(original, x, *args, **kwargs)

        return scores

    for wanted in (0, 1):
        with replaced(heads, [naming(head, wanted) for head in heads]):
            scores = problem.model.under(batch.threat).scores(batch.threat.clean)
        if (Goal.predicted(batch.goal.without_reject(scores)) == wanted).float().mean() < _FOLLOWS:
            return False
    return True
