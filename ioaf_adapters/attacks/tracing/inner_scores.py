"""The class scores of the networks inside a defence, before it votes on them or bends them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...core import as_logits
from .shadows import Shadows, storage_of

_BELOW_ALL = 50  # a reject class that the inner networks lack gets a logit so far under theirs


class InnerScores:
    """Keeps each table (rows, width) that no earlier one led to by weightless steps alone."""

    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._tables: dict[StorageWeakRef, Tensor] = {}
        self._origins: dict[StorageWeakRef, tuple[int, set[StorageWeakRef]]] = {}

    def follow(self, given: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """One operation, by the tensors that it took and returned."""
        for each in given:
            is_real = each.dtype != torch.bool and not each.is_complex()
            is_table = each.ndim == 2 and is_real and each in self._shadows
            if is_table and (key := storage_of(each)) not in self._origins:
                self._tables[key], self._origins[key] = self._shadows[each], (each.shape[1], {key})
        known = [self._origins.get(storage_of(each)) for each in given if each in self._shadows]
        has_weights = any(isinstance(each, nn.Parameter) for each in given)
        for each in made:
            alike = [keys for width, keys in filter(None, known) if each.shape[-1:] == (width,)]
            if alike and has_weights:  # such as a bias, or a further layer of the same width
                for key in set().union(*alike):
                    self._tables.pop(key, None)
                self._origins.pop(storage_of(each), None)
            elif alike:
                self._origins[storage_of(each)] = each.shape[-1], set().union(*alike)

    def exclude(self, tensor: Tensor) -> None:
        self._origins[storage_of(tensor)] = tensor.shape[-1], set()

    def of(self, output: Tensor, reject: int | None) -> Tensor | None:
        """The log of their mean probabilities, in the shape of the model's `output`."""
        self.follow([output], [])
        rows, classes = output.shape
        widths = {each.shape[1] for each in self._tables.values()}
        width = classes - 1 if classes > 2 and classes - 1 in widths else classes
        tables = [as_logits(it) for it in self._tables.values() if it.shape[1] == width]
        if not tables or sum(map(len, tables)) % rows:
            return None
        draws = _by_sample([each.to(output.device) for each in tables], rows)
        # They may be distances, of which the model picks the lowest.
        means = (it.log_softmax(2).logsumexp(0) - math.log(len(draws)) for it in (draws, -draws))
        picked = output.float().argmax(1)
        return max(
            (with_reject(each, classes, reject) for each in means),
            key=lambda scores: int((scores.argmax(1) == picked).sum()),
        )


def with_reject(scores: Tensor, classes: int, reject: int | None) -> Tensor:
    """An inner network's scores, with the column that a detector around it adds, if one does."""
    if scores.shape[1] == classes:
        return scores
    if scores.shape[1] != classes - 1:
        raise ValueError(f"{scores.shape[1]} outputs are no scores for {classes} classes")
    scores, column = as_logits(scores), classes - 1 if reject is None else reject % classes
    rejected = scores.detach().amin(1, keepdim=True) - _BELOW_ALL
    return torch.cat([scores[:, :column], rejected, scores[:, column:]], 1)


def _by_sample(tables: list[Tensor], rows: int) -> Tensor:
    """Shape (draws, rows, classes), in the layout that makes each sample's draws most alike."""

    def neighbours(table: Tensor) -> Tensor:
        return table.unflatten(0, (rows, -1)).transpose(0, 1)

    layouts = [(joined := torch.cat(tables)).unflatten(0, (-1, rows)), neighbours(joined)]
    if not any(len(each) % rows for each in tables):
        layouts.append(torch.cat(list(map(neighbours, tables))))
    return min(layouts, key=lambda it: float((it - it.mean(0)).detach().square().sum()))
