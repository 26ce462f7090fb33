"""Several models that one attack differentiates, as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import precise
from .matching import cosine, is_same
from .query import Network, Query

_PARALLEL = 0.9999


@dataclass(frozen=True)
class Ensemble(Network):
    """The weighted sum of its members' scores, or the log of that of their probabilities.

    `lines` are where the attack calls them. If its loss does not show how they are combined, it
    has none, and their mean stands in.
    """

    members: tuple[Network, ...] = ()
    weights: tuple[float, ...] = ()
    on_probabilities: bool = False
    lines: frozenset[tuple[object, int]] = frozenset()

    @classmethod
    def of(cls, queries: Sequence[Query]) -> "Ensemble":
        """From a query of each on the same points, whose gradient has been taken."""
        members = tuple(each.network for each in queries)
        parts = tuple(part for each in members for part in each.parts)
        mean = cls(parts, (), {}, None, None, members, (round(1 / len(members), 3),) * len(members))
        lines = frozenset(each.caller[:2] for each in queries)
        sent = [precise(it.backward.sent) for it in queries if it.backward.sent is not None]
        if len(sent) < len(queries) or not all(each.any() for each in sent):
            return mean
        if all(cosine(each, sent[0]) > _PARALLEL for each in sent):
            sizes = [float(each.norm()) for each in sent]
            return replace(
                mean, weights=tuple(round(it / sum(sizes), 3) for it in sizes), lines=lines
            )
        # Cross-entropy on mean probabilities sends each member its own, times its label's.
        shares = [precise(each.scores).softmax(1) for each in queries]
        classes = torch.stack(sent).abs().sum(0).argmax(1, keepdim=True)
        own = [
            it.gather(1, classes) * (it - torch.zeros_like(it).scatter(1, classes, 1))
            for it in shares
        ]
        total = torch.stack(shares).sum(0).gather(1, classes).clamp(min=1e-30)
        if abs(cosine(torch.stack(own) / total, torch.stack(sent))) > _PARALLEL:
            return replace(mean, on_probabilities=True, lines=lines)
        return mean

    def __call__(self, points: Tensor) -> Tensor:
        return self._combined([each.model()(points) for each in self.members])

    def _combined(self, scores: Sequence[Tensor]) -> Tensor:
        terms = [each.softmax(1) if self.on_probabilities else each for each in scores]
        total = torch.stack(
            [it * weight for it, weight in zip(terms, self.weights, strict=True)]
        ).sum(0)
        return total.clamp(min=1e-37).log() if self.on_probabilities else total

    def has(self, query: Query) -> bool:
        return any(each.parts == query.network.parts for each in self.members)

    def joined(self, queries: Sequence[Query]) -> Query | None:
        """The ensemble's query, if the latest of these are its members' on the same points."""
        latest = {each.network.parts: each for each in queries[-len(self.members) :]}
        found = [latest[each.parts] for each in self.members if each.parts in latest]
        if len(found) < len(self.members):
            return None
        if not all(is_same(each.points, found[0].points) for each in found):
            return None
        return replace(found[0], network=self, scores=self._combined([it.scores for it in found]))

    def is_called_by(self, queries: Sequence[Query]) -> bool | None:
        """Whether the program combines these scores as the attack did. None if it may."""
        callers = {each.caller for each in queries[-len(self.members) :]}
        lines, frames = {each[:2] for each in callers}, {each[3] for each in callers}
        if self.lines and (lines == self.lines or (len(lines) == 1 and len(callers) > len(frames))):
            return True
        is_helper = len({each.place for each in queries}) > 1 and len(lines) == 1
        return False if is_helper else None


def attacked_in(first: Query, queries: Sequence[Query]) -> Network:
    """The one model that an attack consults on its first points, or the ensemble of several."""
    if not first.backward.happened:  # a search, whose first query may be cut off from its fellows
        first = queries[len(queries) // 2]
    members: dict[object, Query] = {}
    for each in (each for each in queries if each.backward.happened == first.backward.happened):
        if each.scores.shape == first.scores.shape and is_same(each.points, first.points):
            members.setdefault(each.network.parts, each)
    return Ensemble.of(list(members.values())) if len(members) > 1 else first.network
