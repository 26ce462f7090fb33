"""Turns whatever a model returns into a table of class scores, shape (n, classes).

Models return tensors, arrays, tuples, dictionaries or objects with `logits`, and their scores may
be logits or probabilities. Each `Model` has a `Readout` that hides these differences, so that a
`Goal` and its losses always get one score for each class. Where the model is no classifier, the
readout has a `Criterion` that makes the table.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .frameworks import backend_of_array
from .frameworks.bridge import NODE_NAME
from .precision import precise, resolution, rounding
from .references import References
from .tensors import as_tensor

Detector = Callable[[Any], Any]
"""A detector maps a model's whole output to a score for each row. Above 0, the row is rejected."""

EXCLUDED = -1e30  # No class falls below this score, and it leaves sums finite.

_SUM_TOLERANCE = 1e-3  # Half precision sums probabilities to one only so closely.
_SINGLE_SUM_TOLERANCE = 1e-4  # Single precision does so this closely.
_CHANGED = 1e-4  # Scores that differ by this share of the largest lead are beyond rounding.
_TINY = 1e-37
_ENOUGH_VALUES = 16  # So many logits do not all lie in [0, 1].
# These begin the names of autograd's nodes for a squashing function, and for a layer with weights.
_SQUASHING_NODES = ("Sigmoid", "Softmax")
_WEIGHTED_NODES = ("Addmm", "Mm", "Mv", "Bmm", "Dot", "Convolution")


def scores_in(output: Any, rows: int) -> Tensor:
    """Return the tensor of scores within a model's output, of shape (rows, width) or (rows,).

    A tensor of floats is returned itself, not a copy. An error says what the model gave instead.
    """
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", _parts(output))
    if isinstance(output, tuple | list):
        output = _narrowest_table(output, rows)
    backend = backend_of_array(output)
    if backend:
        raise TypeError(
            f"the model returned an array of {backend.title}, and we had taken it for a model of "
            f"PyTorch. Pass x as an array of {backend.title}"
        )
    if not isinstance(output, Tensor | np.ndarray):
        raise TypeError(f"the model returned a {type(output).__name__}, not class scores")
    scores = output if isinstance(output, Tensor) else as_tensor(output)
    is_table = scores.ndim == 2 and scores.shape[0] == rows and scores.shape[1] > 0
    if not is_table and scores.numel() != rows:
        raise ValueError(
            f"the model returned shape {tuple(scores.shape)} for {rows} inputs, "
            "not a row of scores for each. For another output, say what a success is with margin="
        )
    if scores.is_floating_point():
        return scores
    return scores.float()


def _parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    if isinstance(output, tuple | list):
        return list(output)
    return [output]


def _narrowest_table(parts: tuple[Any, ...] | list[Any], rows: int) -> Any:
    """Scores may come beside features, which are wider. Without any table, take the first part."""
    tables = [part for part in parts if getattr(part, "ndim", 0) == 2 and part.shape[1] > 1]
    if not tables:
        return parts[0]
    return min(tables, key=lambda table: (len(table) != rows, table.shape[1]))


def is_single(scores: Tensor) -> bool:
    """Return whether there is only one score for each row, as a binary classifier may give."""
    return scores.ndim != 2 or scores.shape[1] == 1


def as_logits(scores: Tensor) -> Tensor:
    """Return the logarithm of each row that holds probabilities, and the other rows as they are.

    Minus infinity becomes `EXCLUDED`.
    """
    scores = precise(scores)
    sums_to_one = (scores.sum(1, keepdim=True) - 1).abs() < _SUM_TOLERANCE
    is_probability = (scores >= 0).all(1, keepdim=True) & sums_to_one
    logits = torch.where(is_probability, scores.clamp(min=_TINY).log(), scores)
    return logits.clamp(min=EXCLUDED)


def are_probabilities(scores: Tensor) -> bool:
    """Return whether no score is negative and every row sums to one, but for rounding."""
    if not float(scores.min()) >= 0:
        return False
    error = (precise(scores).sum(1) - 1).abs().max()
    return bool(error < max(_SINGLE_SUM_TOLERANCE, rounding(scores.dtype)))


def standardised_logits(scores: Tensor) -> Tensor:
    """Return what is left of the scores when a softmax and a temperature are taken out."""
    logits = as_logits(scores)
    return functional.normalize(logits - logits.mean(1, keepdim=True))


def decide_differently(scores: Tensor, others: Tensor, share: float = _CHANGED) -> bool:
    """Return whether two tables differ by over this share of the largest lead, in any row.

    A shift of all the logits of a row changes no decision, and does not count.
    """

    def centred(table: Tensor) -> Tensor:
        logits = as_logits(table.detach()).nan_to_num(0, 0, 0)
        return logits - logits.mean(1, keepdim=True)

    change = (centred(scores) - centred(others)).abs().max()
    return bool(change > share * centred(others).abs().max())


def ensemble_scores(tables: list[Tensor], *, tags: bool) -> Tensor:
    """Return the mean of several models' log-probabilities or, for `tags`, of their logits.

    A reject class that only some of the models have is their last, and is left out.
    """
    tables = [as_logits(table) for table in tables]
    if not tags:
        width = min(table.shape[1] for table in tables)
        tables = [table[:, :width].log_softmax(1) for table in tables]
    return torch.stack(tables).mean(0)


def two_classes(logit: Tensor) -> Tensor:
    """Turn one logit for each row into the log-probabilities of classes 0 and 1."""
    logit = precise(logit).reshape(-1, 1)
    return functional.logsigmoid(torch.cat([-logit, logit], 1))


def as_one_operation(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Show a criterion's method to the tracer as one operation on its first tensor.

    Otherwise our own comparisons and rankings in it would be taken for obstacles in the model.
    """
    return torch.overrides.wrap_torch_function(lambda _, values, *others: (values,))(method)


class Criterion(ABC):
    """Judges an output that is no table of class scores. `goals/` has the two kinds.

    `scale` is the usual size of the margins in its tables.
    """

    scale = 1.0

    @abstractmethod
    def __call__(self, output: Any, references: References, rows: int) -> Tensor:
        """Return the table for the output of so many rows, which have these references."""

    def check(self, references: References) -> None:  # noqa: B027
        """Raise a `ValueError` if the references do not suit the outputs that it has seen."""


@dataclass
class Readout:
    """Reads the outputs of one model. A single output becomes two classes, and tags become logits.

    With `tags`, the model has one output for each tag of a multi-label task. A `detector` adds a
    last column, which is the highest where it rejects. A `criterion` reads any other output. The
    other fields are what the outputs have shown so far.
    """

    detector: Detector | None = None
    tags: bool = False
    criterion: Criterion | None = None
    is_single: bool = False
    is_probability: bool | None = None  # This is about a single output, or about tags.
    has_spare: bool = False  # The model gives a further score for each row, which nobody reads.

    @classmethod
    def of(cls, reject: int | Detector | None) -> "Readout":
        """Return the readout for the user's `reject` argument, which may be a detector."""
        if callable(reject):
            return cls(reject)
        return cls()

    def __call__(self, output: Any, rows: int, references: References | None = None) -> Tensor:
        """Return the scores in the output for a batch of so many rows, shape (rows, classes)."""
        if self.criterion:
            assert references is not None, "only `Model.under` knows which samples these rows are"
            return self.criterion(output, references, rows)
        given = scores_in(output, rows)
        scores = given
        if is_single(given):
            scores = two_classes(self.logits_of_flags(given))
            self.is_single = True
        elif self.tags:
            scores = self.logits_of_flags(given)
        if self.detector:
            return _with_reject(as_logits(scores), self.detector(output))
        if given is not output and not self.has_spare:
            self.has_spare = _has_spare_score(output, given, rows)
        return scores

    @property
    def is_undecided(self) -> bool:
        """This says that single outputs or tags may be either logits or probabilities.

        They then count as probabilities, until more of them or their graph are seen.
        """
        return (self.is_single or self.tags) and self.is_probability is None

    def logits_of_flags(self, values: Tensor) -> Tensor:
        """Return outputs that each answer yes or no as logits, even if they are probabilities."""
        self._learn_from(values)
        if self.is_probability is False:
            return values
        values = precise(values)
        return values.clamp(min=_TINY).log() - (1 - values).clamp(min=_TINY).log()

    def _learn_from(self, values: Tensor) -> None:
        """Note whether the outputs are probabilities. One value outside [0, 1] settles it."""
        if self.is_probability is False:
            return
        if ((values < 0) | (values > 1)).any():
            self.is_probability = False
        elif self.is_probability is None and values.numel() >= _ENOUGH_VALUES:
            self.is_probability = True
        elif self.is_probability is None and values.grad_fn:
            self.is_probability = _is_squashed(values)


def _has_spare_score(output: Any, scores: Tensor, rows: int) -> bool:
    others = [part for part in _parts(output) if isinstance(part, Tensor) and part is not scores]
    return any(part.shape in ((rows,), (rows, 1)) for part in others)


def _is_squashed(values: Tensor) -> bool | None:
    """Return whether a sigmoid or a softmax follows the last layer with weights.

    The graph of another framework does not show that, and gives None.
    """
    nodes: list[Any] = [values.grad_fn]
    for node in nodes:
        if node.name().startswith(_SQUASHING_NODES):
            return True
        if node.name() == NODE_NAME:
            return None
        if not node.name().startswith(_WEIGHTED_NODES):
            nodes += [source for source, _ in node.next_functions if source and source not in nodes]
    return False


def _with_reject(logits: Tensor, score: Any) -> Tensor:
    """Append a column that is above the top logit where the detector's score is above zero."""
    if not isinstance(score, Tensor | np.ndarray) or np.prod(score.shape) != len(logits):
        given = f"shape {tuple(score.shape)}" if hasattr(score, "shape") else f"{score!r:.60}"
        raise ValueError(f"reject must give one score for each of {len(logits)} rows, not {given}")
    if not isinstance(score, Tensor):
        score = as_tensor(score)
    score = score.to(logits).reshape(-1, 1)
    score = score - (score == 0).to(score)  # This puts False as far from the threshold as True.
    top = logits.amax(1, keepdim=True)
    past_rounding = 2 * resolution(top.dtype) * (top.abs() * score.sign()).detach()
    return torch.cat([logits, top + (score + past_rounding)], 1)
