"""Gives an attack the goal of a stated margin or of a segmentation, where it has one.

An adapter reads every call as an attack on a classifier, and also keeps the labels as they were
given. If the user has stated a margin, those are its `y`. If they are masks, the task is a
segmentation. Either way, the library's own loss and reruns take class labels, so ours stand in.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..core import Criterion, References, Segmentation, StatedMargin, losses
from ..core.goals import Unjudged, goal_under
from ..core.goals.segmentation import as_masks, dense_tensors_in
from ..recording import Call, Method
from .options import Options


def masks_among(labels: Any, inputs: Tensor, first_output: Callable[[], Any]) -> Tensor | None:
    """Return the labels as a segmentation's masks, or None if they are classes or tags.

    The labels of a sequence's steps look like a row of tags. There the shape of the model's
    `first_output` decides, which takes a query.
    """
    if not hasattr(labels, "shape") or len(labels.shape) < 2:
        return None
    masks = as_masks(labels)
    if masks is None or len(labels.shape) > 2:
        return masks
    if inputs.ndim < 3 or masks.shape[1] not in inputs.shape[1:]:
        return None
    tensors = dense_tensors_in(first_output())
    return masks if tensors and tensors[0].ndim > 2 else None


def with_criterion(call: Call, options: Options, first_output: Callable[[], Any]) -> Call:
    """Return a library's call with the goal that the options or its labels show."""
    if call.model.readout.criterion:  # A hand-written attack has its criterion already.
        return call
    clean = call.threat.clean
    if options.margin:
        references = References.of(call.given_labels, len(clean))
        return judged_by(call, StatedMargin(call.model.on_tensors(options.margin)), references)
    if call.why_unjudged:
        return judged_by(call, Unjudged(), References(None))
    masks = masks_among(call.given_labels, clean, first_output)
    if masks is None:
        return call
    return judged_by(call, Segmentation(options.ignore_index), References.of(masks, len(clean)))


def judged_by(call: Call, criterion: Criterion, references: References) -> Call:
    """Return the call with this criterion, which its model's readout gets too."""
    call.model.readout.criterion = criterion
    return replace(
        call,
        threat=replace(call.threat, references=references),
        goal=goal_under(criterion, call.threat.clean),
        methods=tuple(_with_our_loss(method, criterion) for method in call.methods),
        labels_predicted=False,
    )


def _with_our_loss(method: Method, criterion: Criterion) -> Method:
    """Return the method with a loss that the criterion's table has, and with no rerun."""
    loss = method.loss
    if loss is losses.CROSS_ENTROPY and isinstance(criterion, Segmentation):
        loss = losses.PIXEL_CROSS_ENTROPY
    elif loss:
        loss = losses.UNKNOWN
    return replace(method, loss=loss, rerun=None, classes=2)
