"""From whatever a model returns to a table of scores, shape (n, classes)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .precision import precise, resolution
from .tensors import as_tensor

Detector = Callable[[Any], Any]
"""From a model's whole output to a score for each row. Above 0, the row is rejected."""

EXCLUDED = -1e30  # a score that no class falls below, and that leaves sums finite

_SUM_TOLERANCE = 1e-3  # of probabilities, which half precision sums to one only so closely
_TINY = 1e-37
_MANY = 16  # logits, which do not all lie in [0, 1]
_SQUASHES = ("Sigmoid", "Softmax")
_MIXES = ("Addmm", "Mm", "Mv", "Bmm", "Dot", "Convolution")


def _parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def scores_in(output: Any, rows: int) -> Tensor:
    """The very tensor, of shape (rows, width) or (rows,), or an error that says what came."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", _parts(output))
    if isinstance(output, tuple | list):  # scores beside features, which are wider
        tables = [each for each in output if getattr(each, "ndim", 0) == 2 and each.shape[1] > 1]
        tables.sort(key=lambda table: (len(table) != rows, table.shape[1]))
        output = tables[0] if tables else output[0]
    if not isinstance(output, Tensor | np.ndarray):
        raise TypeError(f"the model returned a {type(output).__name__}, not class scores")
    scores = output if isinstance(output, Tensor) else as_tensor(output)
    is_table = scores.ndim == 2 and scores.shape[0] == rows and scores.shape[1] > 0
    if not is_table and scores.numel() != rows:
        raise ValueError(
            f"the model returned shape {tuple(scores.shape)} for {rows} inputs, "
            "not a row of scores for each"
        )
    return scores if scores.is_floating_point() else scores.float()


def is_single(scores: Tensor) -> bool:
    return scores.ndim != 2 or scores.shape[1] == 1


def as_logits(scores: Tensor) -> Tensor:
    """Probabilities go back through the log. Minus infinity becomes merely low."""
    scores = precise(scores)
    sums_to_one = (scores.sum(1, True) - 1).abs() < _SUM_TOLERANCE
    is_probability = (scores >= 0).all(1, True) & sums_to_one
    return torch.where(is_probability, scores.clamp(min=_TINY).log(), scores).clamp(min=EXCLUDED)


def two_classes(logit: Tensor) -> Tensor:
    """One logit for each row, as the log-probabilities of classes 0 and 1."""
    logit = precise(logit).reshape(-1, 1)
    return functional.logsigmoid(torch.cat([-logit, logit], 1))


@dataclass
class Readout:
    """Reads one model. A single output becomes two classes, and `tags` become logits.

    A `detector` adds a last column, which is the highest where it rejects. The other fields are
    what the outputs have shown so far: `has_spare` is a further score per row that nobody reads.
    """

    detector: Detector | None = None
    tags: bool = False
    is_single: bool = False
    is_probability: bool | None = None  # of a single output or of tags
    has_spare: bool = False

    @classmethod
    def of(cls, reject: int | Detector | None) -> "Readout":
        return cls(reject if callable(reject) else None)

    def __call__(self, output: Any, rows: int) -> Tensor:
        scores = given = scores_in(output, rows)
        if is_single(given):
            self.is_single, scores = True, two_classes(self._logits(given))
        elif self.tags:
            scores = self._logits(given)
        if self.detector:
            return _with_reject(as_logits(scores), self.detector(output))
        if given is not output and not self.has_spare:
            spare = (it for it in _parts(output) if isinstance(it, Tensor) and it is not given)
            self.has_spare = any(it.shape in ((rows,), (rows, 1)) for it in spare)
        return scores

    @property
    def is_undecided(self) -> bool:
        """Then the outputs count as probabilities, until more of them or their graph are seen."""
        return (self.is_single or self.tags) and self.is_probability is None

    def _logits(self, values: Tensor) -> Tensor:
        if self.is_probability is not False:
            if ((values < 0) | (values > 1)).any():
                self.is_probability = False
            elif self.is_probability is None and values.numel() >= _MANY:
                self.is_probability = True
            elif self.is_probability is None and values.grad_fn:
                self.is_probability = _is_squashed(values)
        if self.is_probability is False:
            return values
        values = precise(values)
        return values.clamp(min=_TINY).log() - (1 - values).clamp(min=_TINY).log()


def _is_squashed(values: Tensor) -> bool:
    """Whether a sigmoid or a softmax follows the last layer with weights."""
    nodes: list[Any] = [values.grad_fn]
    for node in nodes:
        if node.name().startswith(_SQUASHES):
            return True
        if not node.name().startswith(_MIXES):
            nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    return False


def _with_reject(logits: Tensor, score: Any) -> Tensor:
    if not isinstance(score, Tensor | np.ndarray) or np.prod(score.shape) != len(logits):
        found = f"shape {tuple(score.shape)}" if hasattr(score, "shape") else f"{score!r:.60}"
        raise ValueError(f"reject must give one score for each of {len(logits)} rows, not {found}")
    score = (score if isinstance(score, Tensor) else as_tensor(score)).to(logits).reshape(-1, 1)
    score = score - (score == 0).to(score)  # False is as far from the threshold as True
    top = logits.amax(1, keepdim=True)
    past_rounding = 2 * resolution(top.dtype) * (top.abs() * score.sign()).detach()
    return torch.cat([logits, top + (score + past_rounding)], 1)
