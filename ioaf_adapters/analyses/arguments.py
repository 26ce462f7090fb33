"""Checks what users pass to `repair`, `search` and the checks, and makes a `Problem` of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..adapters import reading
from ..attacks import Batch, Problem
from ..core import Goal, Model, Readout, as_tensor, finite_rows, isolated, state_of, unwatched
from ..evaluation.options import parse_reject
from .threat_arguments import threat_of

TASK = (
    "eps",
    "norm",
    "bounds",
    "reject",
    "targets",
    "mask",
    "integer",
    "args",
    "manipulation",
    "shape",
)
"""The arguments that describe a task, as docs/tasks.md has them."""

_SUM_ERROR = 0.01  # of a row of class probabilities, which may be in half precision


def problem_of(given: Mapping[str, Any]) -> Problem:
    """From a public function's `locals()`."""
    for name, least in (("seed", 0), ("batch_size", 1)):
        value = given[name]
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    x, task = given["x"], {name: given.get(name) for name in TASK}
    model = model_of(given["model"], int(given["batch_size"]))
    with torch.inference_mode(False):
        inputs, labels = _samples(x, given["y"], task["targets"] is not None)
        weights = (it for it in state_of(model.source).parameters() if it.is_floating_point())
        dtype = next((each.dtype for each in weights), None)
        if inputs.is_floating_point() and not isinstance(x, Tensor):
            inputs = inputs.to(dtype or inputs.dtype)
        reject, targets = parse_reject(task.pop("reject")), task.pop("targets")
        threat = threat_of(inputs, dtype or torch.float32, **task)
        goal = _goal(labels, targets, inputs).with_reject(reject)
    model.device, model.readout = model.device or inputs.device, Readout.of(reject)
    return Problem(model, threat, goal, int(given["seed"]))


def model_of(model: Any, batch_size: int | None) -> Model:
    if not callable(model):
        raise TypeError(f"model must map inputs to class scores, not be a {type(model).__name__}")
    weights = (it for it in state_of(model).parameters() if it.is_floating_point())
    return Model(model, model, next((each.device for each in weights), None), batch_size)


def on_model(problem: Problem, other: Any) -> Problem:
    """The same task for another model."""
    model = model_of(other, problem.model.batch_size)
    model.device = model.device or problem.threat.clean.device
    model.readout, feed = Readout(problem.model.readout.detector), problem.threat.feed
    threat = replace(problem.threat, feed=feed and replace(feed, casts=True))
    return Problem(model, threat, problem.goal, problem.seed)


def examples_of(problem: Problem, points: Tensor) -> dict[str, Any]:
    """A result's `adversarials`, as the model takes them, and a manipulation's `perturbations`."""
    if (feed := problem.threat.feed) is None or not feed.manipulation:
        return {"adversarials": points.to(feed.dtype) if feed and feed.dtype else points}

    def made(batch: Batch) -> Tensor:
        inputs = batch.threat.arguments_at(points[batch.rows].to(batch.threat.clean))[0]
        return inputs.detach().to(points.device)

    with isolated(problem.state, problem.seed, insist=True), unwatched(), torch.no_grad():
        inputs = torch.cat(problem.in_batches(made, problem.all_rows))
    return {"adversarials": inputs, "perturbations": points}


def _samples(x: Any, y: Any, has_targets: bool) -> tuple[Tensor, Tensor | None]:
    if y is None and not (has_targets and hasattr(x, "shape")):
        if hasattr(x, "shape") or not hasattr(x, "__iter__"):
            raise TypeError("give the labels as y, or a DataLoader of (inputs, labels) as x")
        if not (batches := list(map(_copied, x))):
            raise ValueError("there are no samples")
        inputs, y = map(torch.cat, zip(*batches, strict=True))
    else:
        inputs = as_tensor(x).clone()
    labels = None if y is None else _labels(y)
    if inputs.is_complex() or inputs.ndim < 2:
        shape = tuple(inputs.shape)
        raise TypeError(f"x must be a batch of real numbers, not {inputs.dtype} of shape {shape}")
    if (count := len(inputs if labels is None else labels)) != len(inputs) or not count:
        raise ValueError(f"there are {len(inputs)} inputs and {count} labels")
    if not finite_rows(inputs).all():
        raise ValueError("x holds NaN or infinity")
    return inputs, labels


def _labels(y: Any) -> Tensor:
    """Return the labels. A regression's targets are refused, or they would pass for classes."""
    values = as_tensor(y)
    if values.is_floating_point() and (values != values.round()).any():
        has_rows = values.ndim == 2 and values.shape[1] > 1
        are_weights = (
            has_rows and values.min() >= 0 and (values.sum(1) - 1).abs().max() < _SUM_ERROR
        )
        if not are_weights:
            raise ValueError(
                "y holds values that are no whole numbers. It must hold classes, or a row of "
                "flags or of class probabilities for each sample. A regression is not covered."
            )
    return reading.labels(values).clone()


def _copied(batch: Any) -> tuple[Tensor, Tensor]:
    """A loader may reuse its buffers, and each batch from its workers holds a file open."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError("the DataLoader must give (inputs, labels) pairs")
    return as_tensor(batch[0]).clone(), as_tensor(batch[1]).clone()


def _goal(labels: Tensor | None, targets: Any, inputs: Tensor) -> Goal:
    if targets is None:
        assert labels is not None
        return Goal(labels.to(inputs.device))
    if isinstance(targets, bool | str) or callable(targets):
        raise TypeError(f"targets must be a class, or one for each sample, not {targets!r:.60}")
    wanted = as_tensor(targets).to(inputs.device)
    wanted = wanted.expand(len(inputs)) if not wanted.ndim else wanted
    wanted = reading.labels(wanted, tags=labels is not None and labels.ndim == 2).clone()
    if wanted.shape != (
        shape := (len(inputs), *wanted.shape[1:]) if labels is None else labels.shape
    ):
        raise ValueError(f"targets has shape {tuple(wanted.shape)}, and needs {tuple(shape)}")
    if labels is not None and torch.equal(wanted, labels.to(wanted)):
        raise ValueError(
            "targets are the true labels: give the classes that the attack is to reach"
        )
    return Goal(wanted, targeted=True)
