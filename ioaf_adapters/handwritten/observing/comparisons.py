"""Follows a model's scores to the program's predictions, and those to its comparison with labels.

This is how we observe the accuracy that a program computes. In `(model(x).argmax(1) == y).sum()`,
the scores become predictions, those become flags, and the flags are added up. `tap` passes on each
operation on such a tensor, and its result gets a note of the *queries*, or forward passes, that it
comes from. Here each query is represented by its `Uses`.

A comparison, or predictions that *escape* from PyTorch into NumPy or plain numbers, become a
`Decision` on each of those queries. `handwritten.scoring` turns decisions into flags of robustness.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...evaluation.counting import Comparison
from . import class_uses, graphs
from .notes import TensorNotes
from .operations import TorchOperation
from .query import Decision, Uses, moment_of, route_of, user_frames

_MOST_QUERIES = 20_000  # The predictions of so many batches may be concatenated.
_REDUCTIONS = {"any", "count_nonzero", "max", "mean", "nonzero", "sum", *class_uses.ESCAPES}
_USUAL_TOPS = (1, 2, 3, 5)  # Outside PyTorch, a program may count so many of the top classes.
_COMPARISONS: defaultdict[int, Comparison] = defaultdict(Comparison)  # They are keyed by route.


@dataclass(frozen=True)
class _Values:
    """Notes that a tensor holds scores or predictions that come from these queries.

    Scores are a residual once they have met other values of their own shape, as a regression's
    outputs meet its targets.
    """

    queries: tuple[Uses, ...]
    kind: Literal["scores", "residual", "predictions", "top predictions"]
    has_escaped: bool = False

    @property
    def are_predictions(self) -> bool:
        return self.kind in ("predictions", "top predictions")


@dataclass(frozen=True)
class _Flags:
    """Notes that a tensor holds the outcome of a comparison.

    With the top k predictions, how many of them count shows only when the flags are added up.
    """

    comparison: Comparison
    queries: tuple[Uses, ...] = ()
    predictions: np.ndarray | None = None
    labels: np.ndarray | None = None


class Comparisons:
    """Keeps the notes on one thread's tensors, and carries them through each operation."""

    def __init__(self) -> None:
        self.notes: TensorNotes[_Values | _Flags] = TensorNotes()

    def add_scores(self, tensors: Iterable[Tensor], uses: Uses) -> None:
        """Begin to follow these tensors, which are a query's scores or were computed with them."""
        note = _Values((uses,), "scores")
        for tensor in tensors:
            self.notes.set(tensor, note)

    def is_scores(self, tensor: Tensor) -> bool:
        note = self.notes.get(tensor)
        return isinstance(note, _Values) and not note.are_predictions

    def follows(self, uses: Uses) -> bool:
        """Return whether a tensor that comes from this query's scores is still alive."""
        notes = list(self.notes.by_id.values())
        return any(uses in note.queries for note in reversed(notes))

    def _is_prediction(self, tensor: Tensor) -> bool:
        note = self.notes.get(tensor)
        return isinstance(note, _Values) and note.are_predictions

    def after(self, operation: TorchOperation, result: Any) -> None:
        """Take an operation that has run, and give its result the note that follows."""
        noted = []
        for tensor in operation.tensors:
            note = self.notes.get(tensor)
            if note:
                noted.append((tensor, note))
        if not noted or class_uses.takes_only_the_shape(operation):
            return
        if operation.is_in_place:
            result = operation.args[0]
        for tensor, note in noted:
            if isinstance(note, _Flags):
                self._after_flags(operation, tensor, note, result)
        values = [(tensor, note) for tensor, note in noted if isinstance(note, _Values)]
        scores = [(tensor, note) for tensor, note in values if not note.are_predictions]
        if scores:
            self._after_scores(operation, scores, result)
        elif values:
            self._after_predictions(operation, values, result)

    def _after_scores(
        self, operation: TorchOperation, operands: Sequence[tuple[Tensor, _Values]], result: Any
    ) -> None:
        tensor, note = operands[0]
        queries = _joined(operands)
        width = queries[0].shape[1:]
        is_single = width in ((), (1,))
        if not all(uses.as_classes and uses.are_read for uses in queries):
            use = class_uses.use_of(operation, tensor)
            has_all_classes = is_single or tensor.shape[-1:] == width
            if use and (note.kind == "residual" or not has_all_classes):
                use = "read"  # These are no longer class scores.
            for uses in queries:
                uses.as_classes |= use == "classes"
                uses.are_read |= use == "read"
        if len(queries) == 1 and queries[0].labels is None:
            are_predicted = any(map(self._is_prediction, operation.tensors))
            labels = class_uses.labels_of(operation, tensor, queries[0].shape)
            if not are_predicted:
                queries[0].labels = labels
        is_row_by_row = operation.name == "unbind" or class_uses.takes_one_row(operation)
        if (operation.name in class_uses.ESCAPES or is_row_by_row) and not is_single:
            self._decide_on_escaped_scores(tensor, note)
        is_ranking = operation.name in class_uses.RANKINGS or class_uses.picks_the_lowest(operation)
        if is_ranking and len(operation.tensors) == 1:
            indices = result
            if isinstance(result, tuple):
                indices = getattr(result, "indices", None)
            if isinstance(indices, Tensor) and not indices.is_floating_point():
                if operation.name in ("topk", "sort", "argsort"):
                    self._note(indices, _Values(queries, "top predictions"))
                else:
                    self._note(indices, _Values(queries, "predictions"))
        elif is_single and operation.name in class_uses.THRESHOLDS:
            self._note(result, _Values(queries, "predictions"))
        else:
            has_reference = any(
                other.is_floating_point()
                and other.shape == tensor.shape
                and not self.notes.get(other)
                for other in operation.tensors
            )
            kind = "residual" if has_reference else note.kind
            note = _Values(queries, kind)
            for part in _parts(result):
                if isinstance(part, Tensor) and (is_single or width[0] in part.shape):
                    self._note(part, note)

    def _decide_on_escaped_scores(self, scores: Tensor, note: _Values) -> None:
        """Record the usual predictions for scores that we cannot follow any further."""
        if (
            note.has_escaped
            or note.kind == "residual"
            or scores.ndim != 2
            or graphs.is_transformed(scores)
        ):
            return
        self.notes.set(scores, replace(note, has_escaped=True))
        ranking = scores.detach().argsort(dim=1, descending=True, stable=True)
        predictions = ranking[:, : max(_USUAL_TOPS)].cpu().numpy()
        comparison = _comparison_of(len(predictions))
        for top in _USUAL_TOPS:
            if top < scores.shape[1]:
                _decide(comparison, note.queries, predictions[:, :top], None)

    def _after_predictions(
        self, operation: TorchOperation, operands: Sequence[tuple[Tensor, _Values]], result: Any
    ) -> None:
        if operation.name in ("eq", "ne") and operation.is_in_place:
            self.notes.remove(operation.args[0])  # The predictions are overwritten by now.
        elif operation.name in ("eq", "ne"):
            self._compare(operation, operands, result)
        elif operation.name in class_uses.ESCAPES or (
            operation.name == "unbind" and operands[0][0].ndim == 1
        ):
            _decide_on_escaped_predictions(*operands[0])
        elif operation.name == "one_hot":  # Summed, these are the votes for each class.
            self._note(result, replace(operands[0][1], kind="scores"))
        else:
            note = replace(operands[0][1], queries=_joined(operands))
            for part in _parts(result):
                self._note(part, note)

    def _compare(
        self, operation: TorchOperation, operands: Sequence[tuple[Tensor, _Values]], flags: Any
    ) -> None:
        """Record a test of predictions for equality with labels, which has given these flags.

        Where both sides are predictions, each may be the other's labels.
        """
        left = operation.argument(0, "input")
        right = operation.argument(1, "other")
        for tensor, note in operands:
            is_aligned = isinstance(flags, Tensor) and flags.shape == tensor.shape
            other = right if tensor is left else left
            if not is_aligned and (flags is NotImplemented or flags.numel() != tensor.numel()):
                continue
            device = getattr(other, "device", tensor.device)
            labels = _table(torch.as_tensor(other, device=device).expand(flags.shape), note)
            predictions = _table(tensor, note)
            if predictions is None or labels is None:
                continue
            if (labels != labels[:, :1]).any() and len(labels) == labels.shape[1]:
                # With as many rows as top classes, only the labels show which axis is which.
                labels = labels.T
                predictions = predictions.T
            comparison = _comparison_of(len(labels))
            comparison.labels.update(labels[:, 0].tolist())
            if predictions.shape[1] == 1:
                self.notes.set(flags, _Flags(comparison))
                _decide(comparison, note.queries, predictions, labels[:, 0])
            else:
                self.notes.set(flags, _Flags(comparison, note.queries, predictions, labels[:, 0]))

    def _after_flags(
        self, operation: TorchOperation, flags: Tensor, note: _Flags, result: Any
    ) -> None:
        """Follow flags until they are added up, which shows how many top classes count."""
        if len(operation.tensors) > 1:
            note.comparison.is_combined |= operation.name not in ("cat", "concat", "stack")
        elif operation.name not in _REDUCTIONS:
            if isinstance(result, Tensor):
                self.notes.set(result, note)
        elif note.predictions is not None:
            depth, rest = divmod(flags.numel(), len(note.predictions))
            if depth and not rest:
                _decide(note.comparison, note.queries, note.predictions[:, :depth], note.labels)

    def _note(self, result: Any, note: _Values) -> None:
        is_small = isinstance(result, Tensor) and result.ndim <= 3
        if is_small and len(note.queries) <= _MOST_QUERIES:
            self.notes.set(result, note)


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _comparison_of(rows: int) -> Comparison:
    """Return the comparison at the program's current line, and count so many rows for it."""
    comparison = _COMPARISONS[route_of(user_frames())]
    comparison.rows += rows
    return comparison


def _decide_on_escaped_predictions(tensor: Tensor, note: _Values) -> None:
    """Record predictions that leave PyTorch.

    If they are those of several passes on the same samples, we assume that a majority vote follows.
    """
    table = _table(tensor, note)
    if table is None:
        return
    passes = len(note.queries)
    if passes > 1 and tensor.ndim == 2 and passes in tensor.shape and table.shape[1] == 1:
        votes = table.reshape(tensor.shape)
        if len(votes) == passes:
            votes = votes.T
        comparison = _comparison_of(len(votes))
        majority = [[Counter(row).most_common(1)[0][0]] for row in votes.tolist()]
        _decide(comparison, note.queries, np.array(majority), None)
        return
    comparison = _comparison_of(len(table))
    for top in {1, table.shape[1]}:
        _decide(comparison, note.queries, table[:, :top], None)


def _joined(operands: Sequence[tuple[Tensor, _Values]]) -> tuple[Uses, ...]:
    """Return the queries that the operands come from, each of them once."""
    if len(operands) == 1:
        return operands[0][1].queries
    return tuple(dict.fromkeys(uses for _, note in operands for uses in note.queries))


def _table(tensor: Tensor, note: _Values) -> np.ndarray | None:
    """Return the classes in shape (rows, top k), or None if the rows cannot be the queries'."""
    if graphs.is_transformed(tensor) or not tensor.numel():
        return None
    total = sum(uses.shape[0] for uses in note.queries)
    if note.kind == "predictions" or tensor.numel() == total:
        is_aligned = tensor.numel() == total or note.queries[0].shape[0] % tensor.numel() == 0
        if not is_aligned:
            return None
        return tensor.detach().long().cpu().numpy().reshape(-1, 1).copy()
    values = tensor.detach().long().cpu().numpy().copy()
    for rows in (total, note.queries[0].shape[0]):
        if values.shape[:1] == (rows,) or rows == 1:
            return values.reshape(rows, -1)
        if values.shape[-1:] == (rows,):
            return values.reshape(-1, rows).T
    return None


def _decide(
    comparison: Comparison,
    queries: Sequence[Uses],
    predictions: np.ndarray,
    labels: np.ndarray | None,
) -> None:
    """Give each query its part of these predictions, and of the labels if we saw any.

    The rows are those of the queries in turn, or else each row combines several queries.
    """
    moment = moment_of(user_frames())
    if len(predictions) != sum(uses.shape[0] for uses in queries):
        for uses in queries:
            uses.add(Decision(comparison, predictions, labels, is_combined=True, moment=moment))
        return
    start = 0
    for uses in queries:
        rows = slice(start, start + uses.shape[0])
        query_labels = None if labels is None else labels[rows]
        uses.add(
            Decision(comparison, predictions[rows], query_labels, is_combined=False, moment=moment)
        )
        start = rows.stop
