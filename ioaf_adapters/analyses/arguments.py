"""Makes a `Problem` of the model, the samples and the `Task` that a user passes to an analysis.

`repair`, `search`, `check_examples` and the checks all begin with `problem_of`. It checks and
copies the samples, so that nothing of the user's is written to. `examples_of` is the way back:
it turns the problem's points into the inputs that a result returns.
"""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters import reading
from ..attacks import Batch, Problem
from ..core import (
    Backend,
    Criterion,
    Model,
    Readout,
    References,
    Segmentation,
    StatedMargin,
    Threat,
    as_tensor,
    backend_for,
    finite_rows,
    isolated,
    state_of,
    unwatched,
)
from ..core.goals import goal_under
from ..core.tensors import as_array
from ..evaluation.criteria import masks_among
from ..evaluation.task import Task
from .task_on_samples import goal_on, threat_on

_SUM_ERROR = 0.01  # A row of class probabilities in half precision may miss a sum of 1 by this.


def problem_of(model: Any, x: Any, y: Any, task: Task, *, seed: Any, batch_size: Any) -> Problem:
    """Return the problem of attacking these samples. `x` may be a DataLoader, with no `y`."""
    _require_whole_number("seed", seed, least=0)
    _require_whole_number("batch_size", batch_size, least=1)
    queried = _model_of(model, x, int(batch_size))
    task = _on_tensors(task, queried)
    with torch.inference_mode(False):
        inputs, y = _samples(x, y, task)
        weight = _first_weight(model)
        dtype = torch.float32
        if queried.backend and isinstance(x, np.ndarray) and x.dtype == np.float64:
            inputs = inputs.to(_type_of_variables(model))
        if weight is not None:
            dtype = weight.dtype
            if inputs.is_floating_point() and not isinstance(x, Tensor):
                inputs = inputs.to(dtype)  # NumPy's default type is seldom the model's.
        threat = threat_on(task, inputs, dtype)
        queried.device = queried.device or inputs.device
        queried.readout = Readout.of(task.reject)
        criterion, references = _criterion_of(task, y, queried, threat)
        queried.readout.criterion = criterion
        threat = replace(threat, references=references)
        if criterion:
            goal = goal_under(criterion, inputs)
        else:
            goal = goal_on(task, _labels(y, len(inputs)), inputs)
    problem = Problem(queried, threat, goal, int(seed))
    problem.as_given = _conversion_to(x, queried.backend)
    return problem


def _on_tensors(task: Task, model: Model) -> Task:
    """Return the task with its functions, which are written in the model's framework, bridged."""
    functions = {name: getattr(task, name) for name in ("reject", "manipulation", "margin")}
    bridged: dict[str, Any] = {
        name: model.on_tensors(f) for name, f in functions.items() if callable(f)
    }
    return replace(task, **bridged)


def _conversion_to(x: Any, backend: Backend | None) -> Callable[[Tensor], Any]:
    """Return what turns a tensor into the kind of array in which a result gives it to the user.

    With a model of PyTorch that is always a tensor. Otherwise it is the kind that `x` is.
    """
    if backend is None or isinstance(x, Tensor):
        return lambda values: values
    if isinstance(x, np.ndarray):
        return as_array
    return backend.array


def on_model(problem: Problem, other: Any) -> Problem:
    """Return the problem with the same samples and task, for another model."""
    model = _model_of(other, problem.as_given(problem.threat.clean[:1]), problem.model.batch_size)
    model.device = model.device or problem.threat.clean.device
    model.readout = Readout(
        problem.model.readout.detector, criterion=problem.model.readout.criterion
    )
    threat = problem.threat
    if threat.feed is not None:  # The first model may have taken floats, and this one may not.
        threat = replace(threat, feed=replace(threat.feed, casts=True))
    return Problem(model, threat, problem.goal, problem.seed)


def examples_of(problem: Problem, points: Tensor) -> dict[str, Any]:
    """Return a result's `adversarials`, as the model takes them, and any `perturbations`."""
    feed = problem.threat.feed
    if feed is not None and feed.manipulation:
        examples = {"adversarials": _manipulated_inputs(problem, points), "perturbations": points}
    elif feed is not None and feed.dtype:
        examples = {"adversarials": points.to(feed.dtype)}
    else:
        examples = {"adversarials": points}
    return {name: problem.as_given(values) for name, values in examples.items()}


def _manipulated_inputs(problem: Problem, perturbations: Tensor) -> Tensor:
    def of_batch(batch: Batch) -> Tensor:
        deltas = perturbations[batch.rows].to(batch.threat.clean)
        inputs = batch.threat.arguments_at(deltas)[0]
        return inputs.detach().to(perturbations.device)

    with isolated(problem.state, problem.seed, insist=True), unwatched(), Model.without_gradients():
        return torch.cat(problem.in_batches(of_batch, problem.all_rows))


def require_budget(budget: Any) -> None:
    """Raise unless an analysis's argument `budget` is a number of queries for each sample."""
    if isinstance(budget, bool) or not isinstance(budget, int) or budget < 0:
        raise ValueError(f"budget must be a number of queries per sample, not {budget!r}")


def require_seconds(seconds: Any) -> None:
    """Raise unless an analysis's argument `seconds` is a limit on its time, or None for none."""
    is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and seconds > 0):
        raise ValueError(f"seconds must be a number above 0, or None, not {seconds!r:.60}")


def _require_whole_number(name: str, value: Any, *, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def _model_of(model: Any, x: Any, batch_size: int | None) -> Model:
    if not callable(model):
        message = f"model must map inputs to class scores, not be a {type(model).__name__}"
        if hasattr(model, "signatures"):
            message += ". Pass one of the SavedModel's functions, such as `model.serve`"
        raise TypeError(message)
    backend = backend_for(model, x)
    if backend:
        return Model.in_framework(backend, model, model, batch_size)
    weight = _first_weight(model)
    device = None if weight is None else weight.device
    return Model(model, model, device, batch_size)


def _type_of_variables(model: Any) -> torch.dtype:
    """Return the type in which a model of TensorFlow or JAX takes NumPy's double precision."""
    types = {str(variable.dtype) for variable in state_of(model).variables}
    is_double = bool(types) and all("float64" in name for name in types)
    return torch.float64 if is_double else torch.float32


def _first_weight(model: Any) -> Tensor | None:
    """Return the model's first floating-point parameter, which shows its device and its type."""
    for parameter in state_of(model).parameters():
        if parameter.is_floating_point():
            return parameter
    return None


def _criterion_of(
    task: Task, y: Any, model: Model, threat: Threat
) -> tuple[Criterion | None, References | None]:
    """Return what judges the model's output and against what, or None twice for a classifier."""
    inputs = threat.inputs
    if task.margin:
        return StatedMargin(task.margin), References.of(y, len(inputs))

    def first_output() -> Any:
        with isolated(state_of(model.source), 0, insist=True), unwatched():
            return model.apart().first_output(threat)

    masks = masks_among(y, inputs, first_output)
    if masks is None:
        if task.ignore_index is not None:
            raise ValueError(
                "ignore_index is for a segmentation, whose y has a label for each pixel"
            )
        return None, None
    if task.targets is not None or task.reject is not None:
        raise ValueError("a segmentation takes no targets or reject. State such a goal as margin=")
    return Segmentation(task.ignore_index), References.of(masks, len(inputs))


def _samples(x: Any, y: Any, task: Task) -> tuple[Tensor, Any]:
    """Return a checked copy of the inputs, and their `y`. Targets or a margin may need none."""
    is_array = hasattr(x, "shape")
    needs_y = task.targets is None and task.margin is None
    if y is not None or (is_array and not needs_y):
        inputs = as_tensor(x).clone()
    elif is_array or not hasattr(x, "__iter__"):
        raise TypeError("give the labels as y, or a DataLoader of (inputs, labels) as x")
    else:
        inputs, y = _read_loader(x)
    if inputs.is_complex() or inputs.ndim < 2:
        shape = tuple(inputs.shape)
        raise TypeError(f"x must be a batch of real numbers, not {inputs.dtype} of shape {shape}")
    if not len(inputs):
        raise ValueError("there are 0 inputs")
    if not finite_rows(inputs).all():
        raise ValueError("x holds NaN or infinity")
    return inputs, y


def _read_loader(loader: Any) -> tuple[Tensor, Any]:
    """Return all the inputs and all the labels of a DataLoader."""
    inputs = []
    labels = []
    for batch in loader:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise TypeError("the DataLoader must give (inputs, labels) pairs")
        # A loader may reuse its buffers, and each batch from its workers holds a file open.
        inputs.append(as_tensor(batch[0]).clone())
        labels.append(References.of(batch[1], len(inputs[-1])))
    if not inputs:
        raise ValueError("there are no samples")
    return torch.cat(inputs), References.joined(labels).y


def _labels(y: Any, samples: int) -> Tensor | None:
    """Return the labels. A regression's targets are refused, or they would pass for classes."""
    if y is None:
        return None
    values = as_tensor(y)
    has_fractions = values.is_floating_point() and (values != values.round()).any()
    if has_fractions and not _are_probabilities(values):
        raise ValueError(
            "y holds values that are no whole numbers. It must hold classes, or a row of "
            "flags or of class probabilities for each sample. For a regression or embeddings, say "
            "what a success is, as in `margin=lambda output, y: 0.5 - (output - y).abs()`."
        )
    labels = reading.labels(values).clone()
    if len(labels) != samples:
        raise ValueError(f"there are {samples} inputs and {len(labels)} labels")
    return labels


def _are_probabilities(values: Tensor) -> bool:
    if values.ndim != 2 or values.shape[1] <= 1:
        return False
    return bool(values.min() >= 0 and (values.sum(1) - 1).abs().max() < _SUM_ERROR)
