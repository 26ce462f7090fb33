"""Finds the class scores of the networks inside a defence, before it votes on them or bends them.

A vote or a one-hot output has no useful gradient, but the scores that it was made from have one.
The tracer shows each operation to `InnerScores`, which looks for *tables*: tensors of shape
(rows, width) that depend on the input. It keeps the tracer's differentiable copies of them.

A table that comes from an earlier one of the same width by operations without weights, such as a
softmax, is not kept, since the earlier one is closer to the logits. If an operation with weights
keeps the width, such as a bias or a further layer, the earlier table was no output and is dropped.
At the end, the tables with one column for each class are taken for the inner networks' scores.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ...core import Goal, as_logits
from .calls import has_weights
from .shadows import Shadows, storage_of

_BELOW_ALL = 50  # A reject class that the inner networks lack gets a logit so far under theirs.


class _Origin(NamedTuple):
    """The width of a tensor, and the tables of that width that it was computed from."""

    width: int
    tables: set[StorageWeakRef]


class InnerScores:
    """Collects the tables of one pass through the model. Tensors are known by their storage."""

    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._tables: dict[StorageWeakRef, Tensor] = {}
        self._origins: dict[StorageWeakRef, _Origin] = {}
        self.padded_rows = 0  # A batch for JAX may have been filled up to this size.

    def follow(self, given: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """Note one operation, by the tensors that it took and those that it returned."""
        followed = [tensor for tensor in given if tensor in self._shadows]
        for tensor in followed:
            self._keep_if_new_table(tensor)
        origins = [self._origins[key] for key in map(storage_of, followed) if key in self._origins]
        for tensor in made:
            sources = [origin.tables for origin in origins if tensor.shape[-1:] == (origin.width,)]
            if not sources:
                continue
            tables = set[StorageWeakRef]().union(*sources)
            if has_weights(given):
                for table in tables:
                    self._tables.pop(table, None)
                self._origins.pop(storage_of(tensor), None)
            else:
                self._origins[storage_of(tensor)] = _Origin(tensor.shape[-1], tables)

    def _keep_if_new_table(self, tensor: Tensor) -> None:
        is_table = tensor.ndim == 2 and tensor.dtype != torch.bool and not tensor.is_complex()
        if is_table and storage_of(tensor) not in self._origins:
            key = storage_of(tensor)
            self._tables[key] = self._shadows[tensor]
            self._origins[key] = _Origin(tensor.shape[1], {key})

    def exclude(self, tensor: Tensor) -> None:
        """Note that this tensor holds no scores, though it may have their shape."""
        self._origins[storage_of(tensor)] = _Origin(tensor.shape[-1], set())

    def of(self, output: Tensor, reject: int | None) -> Tensor | None:
        """Return the log of the inner networks' mean probabilities, or None if there are none.

        The result has the shape of the model's `output`, whose reject class is `reject`.
        """
        self.follow([output], [])
        rows, classes = output.shape
        widths = {table.shape[1] for table in self._tables.values()}
        has_detector = classes > 2 and classes - 1 in widths  # A detector adds one column.
        width = classes - 1 if has_detector else classes
        tables = [as_logits(table) for table in self._tables.values() if table.shape[1] == width]
        given_rows = max(rows, self.padded_rows)
        if not tables or sum(map(len, tables)) % given_rows:
            return None
        draws = _by_sample([table.to(output.device) for table in tables], given_rows)[:, :rows]
        decisions = Goal.predicted(output.float())

        def agreement(scores: Tensor) -> int:
            return int((Goal.predicted(scores) == decisions).sum())

        # The tables may be distances, of which the model picks the lowest. So we try both signs.
        as_they_are = with_reject(_log_mean_probabilities(draws), classes, reject)
        negated = with_reject(_log_mean_probabilities(-draws), classes, reject)
        return max(as_they_are, negated, key=agreement)


def with_reject(scores: Tensor, classes: int, reject: int | None) -> Tensor:
    """Return an inner network's scores, with the column that a detector around it adds, if any.

    `classes` is the number of the whole model's outputs. The new column is `reject`, or the last.
    """
    if scores.shape[1] == classes:
        return scores
    if scores.shape[1] != classes - 1:
        raise ValueError(f"{scores.shape[1]} outputs are no scores for {classes} classes")
    scores = as_logits(scores)
    column = classes - 1 if reject is None else reject % classes
    rejected = scores.detach().amin(1, keepdim=True) - _BELOW_ALL
    return torch.cat([scores[:, :column], rejected, scores[:, column:]], 1)


def _log_mean_probabilities(draws: Tensor) -> Tensor:
    return draws.log_softmax(2).logsumexp(0) - math.log(len(draws))


def _by_sample(tables: list[Tensor], rows: int) -> Tensor:
    """Arrange the tables in the shape (draws, rows, classes).

    A defence may repeat the whole batch, or repeat each sample in neighbouring rows. We take the
    layout in which each sample's draws are most alike.
    """

    def from_neighbours(table: Tensor) -> Tensor:
        return table.unflatten(0, (rows, -1)).transpose(0, 1)

    def spread(draws: Tensor) -> float:
        return float((draws - draws.mean(0)).detach().square().sum())

    joined = torch.cat(tables)
    layouts = [joined.unflatten(0, (-1, rows)), from_neighbours(joined)]
    if all(len(table) % rows == 0 for table in tables):
        layouts.append(torch.cat([from_neighbours(table) for table in tables]))
    return min(layouts, key=spread)
