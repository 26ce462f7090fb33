"""Recognises the PyTorch operations that treat a tensor as class scores.

A matrix that a module returns may be logits, embeddings or a regression's outputs, and only its use
tells which. A classification loss, a ranking along the last axis, and picking one entry of each row
by a label all treat it as class scores. `heads` asks here to find where a model ends, and
`comparisons` to learn whether the model is a classifier and what its labels are.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from ...core.goals.segmentation import NO_LABEL
from . import graphs
from .operations import TorchOperation
from .query import Uses

Use = Literal["classes", "read"]
"""The values are surely treated as class scores, or they are read in a way that may be so."""

RANKINGS = {"argmax", "argsort", "max", "sort", "topk"}
ESCAPES = {"array", "index", "int", "item", "numpy", "tolist"}  # They leave PyTorch.
THRESHOLDS = {"ge", "gt", "le", "lt", "round"}
_LOSSES = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "kl_div",
    "multi_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "soft_margin_loss",
}
_PIXEL_LOSSES = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "nll_loss",
}
_ALONG_CLASSES = {"argmax", "gather", "log_softmax", "logsumexp", "softmax"}
_BY_LABEL = {"gather", "scatter", "take_along_dim"}


def use_of(operation: TorchOperation, scores: Tensor) -> Use | None:
    """Say how the operation uses these values, which are among its operands."""
    name = operation.name
    if name in _LOSSES:
        return "classes"
    if name in ESCAPES or (name in THRESHOLDS and scores.ndim <= 2):
        return "read"
    if name in RANKINGS or name in ("amax", "softmax", "log_softmax"):
        is_pooling = scores.ndim > 2 and name != "argmax"
        if operation.is_along_last_axis and not is_pooling:
            return "classes"
        return None
    if scores.ndim > 2:
        return None
    if name == "index_select" and operation.argument(1, "dim") in (1, -1):
        return _use_of_columns(operation.argument(2, "index"), scores)
    if name in _BY_LABEL:
        return "classes"
    if name == "unbind":
        return "read"
    if name in ("getitem", "setitem") and scores is operation.args[0]:
        return _use_by_index(operation.args[1], scores)
    others = (tensor for tensor in operation.tensors if tensor is not scores)
    is_by_label = any(tensor.shape == scores.shape and _is_one_hot(tensor) for tensor in others)
    return "classes" if is_by_label else None


def note_use_by_pixel(operation: TorchOperation, scores: Tensor, uses: Uses) -> None:
    """Note if the operation treats these values, which come from a dense output, pixel by pixel.

    A loss may get them flattened to one row for each pixel.
    """
    name = operation.name
    if name in _PIXEL_LOSSES:
        uses.by_pixel = True
        labels = operation.argument(1, "target")
        if isinstance(labels, Tensor) and uses.pixel_labels is None:
            with graphs.outside_transforms():
                uses.pixel_labels = graphs.plain_values(labels).clone()
            ignore_index = operation.kwargs.get("ignore_index", NO_LABEL)
            uses.ignore_index = None if ignore_index == NO_LABEL else ignore_index
    elif name in _ALONG_CLASSES and scores.ndim > 2:
        axis = operation.argument(1, "dim", "axis")
        uses.by_pixel |= type(axis) is int and axis % scores.ndim == 1


def labels_of(operation: TorchOperation, scores: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Return a copy of the labels, if the operation is a loss on scores of this shape."""
    labels = operation.argument(1, "target")
    if operation.name not in _LOSSES or scores.shape != shape or not isinstance(labels, Tensor):
        return None
    is_class_numbers = labels.shape == shape[:1] and not labels.is_floating_point()
    if not is_class_numbers or graphs.is_batched(scores):
        return None
    with graphs.outside_transforms():
        return graphs.plain_values(labels).clone()


def _use_by_index(index: Any, scores: Tensor) -> Use | None:
    """Say how `scores[index]` uses the scores."""
    if isinstance(index, Tensor) and index.shape == scores.shape and _is_one_hot(index):
        return "classes"
    if scores.ndim == 1:
        return "read"
    if type(index) is not tuple or len(index) != 2 or scores.shape[1] == 1:
        return None
    rows, columns = index
    if columns is None or type(columns) is slice:
        return None
    if not _is_everything(rows):
        return "read" if type(columns) is int else "classes"
    return _use_of_columns(columns, scores)


def _use_of_columns(columns: Any, scores: Tensor) -> Use | None:
    """Say how taking these columns uses the scores.

    A subset of the classes is part of the model, unlike one class or a label for each row.
    """
    if type(columns) is int or getattr(columns, "shape", None) in ((), (1,)):
        return "read"
    if not isinstance(columns, Tensor) or columns.dtype == torch.bool:
        return None
    is_labels = columns.shape == scores.shape[:1] and not (columns.diff() > 0).all()
    return "classes" if is_labels else None


def _is_one_hot(tensor: Tensor) -> bool:
    """Return whether each row has one entry that differs from the rest, and one of them is zero."""
    if tensor.requires_grad or not tensor.ndim or tensor.shape[-1] < 2:
        return False
    counts = (tensor != 0).sum(-1)
    is_flat = tensor.shape[-1] == 2 or len(tensor.unique()) == 2
    return is_flat and bool((counts == 1).all() or (counts == tensor.shape[-1] - 1).all())


def _is_everything(index: Any) -> bool:
    return index is Ellipsis or (type(index) is slice and index == slice(None))


def picks_the_lowest(operation: TorchOperation) -> bool:
    """Return whether the operation finds each row's lowest entries, as among distances."""
    is_lowest = operation.name in ("argmin", "min") or operation.kwargs.get("largest") is False
    return is_lowest and operation.is_along_last_axis


def selects_rows(operation: TorchOperation) -> bool:
    """Return whether the operation picks or writes some rows of a batch, and not all."""
    if operation.name == "index_select":
        return operation.argument(1, "dim") == 0
    if operation.name not in ("getitem", "setitem"):
        return False
    index = operation.args[1]
    rows = index
    if type(index) is tuple and index:
        rows = index[0]
    return rows is not None and not _is_everything(rows)


def takes_one_row(operation: TorchOperation) -> bool:
    return operation.name == "getitem" and type(operation.args[1]) is int


def is_by_row(tensor: Tensor, values: Tensor) -> bool:
    """Return whether the tensor has something for each row, as labels have and a prior has not."""
    if tensor.ndim != values.ndim or len(tensor) != len(values):
        return False
    return len(values) > 1 or (values.ndim > 2 and tensor.shape == values.shape)


def takes_only_the_shape(operation: TorchOperation) -> bool:
    """Return whether the operation ignores its operand's values, as `zeros_like` does."""
    return operation.name.endswith("_like") or operation.name.startswith("new")
