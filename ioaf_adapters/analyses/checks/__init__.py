"""The public functions that check an evaluation, beyond what the indicators show.

`sanity_checks` runs the checks of Carlini et al. (sanity.py). `binarization_test` plants
adversarial examples for an attack to find (binarization.py). `masking_metrics` measures five signs
of gradient masking (metrics.py).
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from ...evaluation.task import Margin, Reject, Task
from .. import Bounds, Norm
from .results import Binarized, Checked, Measured


def sanity_checks(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: Norm = "Linf",
    bounds: Bounds = (0, 1),
    reject: Reject = None,
    targets: Any = None,
    mask: Any = None,
    integer: Any = None,
    args: Sequence[Any] = (),
    manipulation: Callable[[Any, Any], Any] | None = None,
    shape: int | Sequence[int] | None = None,
    margin: Margin | None = None,
    ignore_index: int | None = None,
    seed: int = 0,
    attack: Any = None,
    sources: Sequence[Any] = (),
    thorough: bool = False,
    batch_size: int = 256,
    progress: bool = True,
    seconds: float | None = None,
) -> Checked:
    """Put an attack, by default PGD, through the checks that reviewers ask for.

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, or what `margin` needs. Leave it out if `x` is a DataLoader.
    eps: the radius of the ball. A tensor gives one by sample, channel or feature.
    norm: "Linf", "L2", "L1" or "L0".
    bounds: the inputs' range (low, high). An edge may be a tensor or None, and None is no range.
    reject: the class that means "rejected", or a function from the model's output to a score for
        each row, which rejects above 0.
    targets: the class to reach, or one for each sample. None is an untargeted attack.
    mask: True where a feature may change. It broadcasts against `x`.
    integer: True, or a flag for each feature, where features move in whole steps.
    args: further inputs with a row for each sample. The model is called as `model(x, *args)`.
    manipulation: a function of `(x, delta)` that makes the model's input. `eps` bounds `delta`.
    shape: the shape of one sample's `delta`. By default it is that of the sample.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: this is for a segmentation, which only `repair` and `check_examples` take.
    seed: the seed of all random draws, the model's included.
    attack: an attack object of a supported library, or a function of `(model, x, y, eps)` that
        returns the adversarial examples. None is our PGD. With `margin`, it must be a function.
    sources: other models, on which examples are made and then transferred to this one.
    thorough: spend more on each check, and add the `binarization_test`.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show on stderr how far the work is, once it has taken a few seconds.
    seconds: stop after this long. The checks that have not finished are then "not_measured".
    """
    from ...core.progress import bar  # These import torch.
    from ...core.time_limit import TimeLimit
    from ..arguments import problem_of, require_seconds
    from ..evaluations import joined
    from .attack_under_test import AttackUnderTest
    from .coverage import refuse_segmentation
    from .sanity import Checklist

    require_seconds(seconds)
    limit = TimeLimit(seconds)
    task = Task(
        eps=eps,
        norm=norm,
        bounds=bounds,
        reject=reject,
        targets=targets,
        mask=mask,
        integer=integer,
        args=args,
        manipulation=manipulation,
        shape=shape,
        margin=margin,
        ignore_index=ignore_index,
    )
    problem = problem_of(model, x, y, task, seed=seed, batch_size=batch_size)
    refuse_segmentation(problem, "sanity_checks")
    tested = AttackUnderTest(attack, problem.threat.largest_eps)
    tested.fit(problem)
    with bar("checking", shown=progress, seconds=seconds) as show, problem.entered():
        planted = tested if thorough else None
        checklist = Checklist(problem, tested, sources, limit, thorough=thorough)
        checked = checklist.run(show, planted=planted)
    return joined(checked)


def binarization_test(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: Norm = "Linf",
    bounds: Bounds = (0, 1),
    reject: Reject = None,
    targets: Any = None,
    mask: Any = None,
    integer: Any = None,
    args: Sequence[Any] = (),
    manipulation: Callable[[Any, Any], Any] | None = None,
    shape: int | Sequence[int] | None = None,
    margin: Margin | None = None,
    ignore_index: int | None = None,
    seed: int = 0,
    attack: Any = None,
    layer: str | Sequence[str] | None = None,
    batch_size: int = 256,
    progress: bool = True,
    seconds: float | None = None,
) -> Binarized:
    """Plant an adversarial example in each sample's ball, and see whether the attack finds it.

    The model's last layer gives other scores during the test. The test needs one label for each
    sample, under Linf or L2. With a `margin`, its status is "not_applicable".

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, or what `margin` needs. Leave it out if `x` is a DataLoader.
    eps: the radius of the ball. A tensor gives one by sample, channel or feature.
    norm: "Linf" or "L2".
    bounds: the inputs' range (low, high). An edge may be a tensor or None, and None is no range.
    reject: the class that means "rejected", or a function from the model's output to a score for
        each row, which rejects above 0.
    targets: the class to reach, or one for each sample. None is an untargeted attack.
    mask: True where a feature may change. It broadcasts against `x`.
    integer: True, or a flag for each feature, where features move in whole steps.
    args: further inputs with a row for each sample. The model is called as `model(x, *args)`.
    manipulation: a function of `(x, delta)` that makes the model's input. `eps` bounds `delta`.
    shape: the shape of one sample's `delta`. By default it is that of the sample.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: this is for a segmentation, which only `repair` and `check_examples` take.
    seed: the seed of all random draws, the model's included.
    attack: an attack object of a supported library, or a function of `(model, x, y, eps)` that
        returns the adversarial examples. None is our PGD.
    layer: the last layer's name in `model.named_modules()`, or several names for an ensemble.
        By default we look for it.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show on stderr how far the work is, once it has taken a few seconds.
    seconds: stop after this long. If the test has not finished, it is "not_measured".
    """
    from ...core.progress import bar  # These import torch.
    from ...core.time_limit import TimeLimit
    from ..arguments import problem_of, require_seconds
    from ..evaluations import joined
    from .attack_under_test import AttackUnderTest
    from .binarization import on_its_own
    from .coverage import refuse_segmentation

    require_seconds(seconds)
    limit = TimeLimit(seconds)
    task = Task(
        eps=eps,
        norm=norm,
        bounds=bounds,
        reject=reject,
        targets=targets,
        mask=mask,
        integer=integer,
        args=args,
        manipulation=manipulation,
        shape=shape,
        margin=margin,
        ignore_index=ignore_index,
    )
    problem = problem_of(model, x, y, task, seed=seed, batch_size=batch_size)
    refuse_segmentation(problem, "binarization_test")
    tested = AttackUnderTest(attack, problem.threat.largest_eps)
    tested.fit(problem)
    with bar("testing", shown=progress, seconds=seconds) as show, problem.entered():
        result = on_its_own(problem, tested, layer, show, limit)
    return joined(result)


def masking_metrics(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: Norm = "Linf",
    bounds: Bounds = (0, 1),
    reject: Reject = None,
    targets: Any = None,
    mask: Any = None,
    integer: Any = None,
    args: Sequence[Any] = (),
    manipulation: Callable[[Any, Any], Any] | None = None,
    shape: int | Sequence[int] | None = None,
    margin: Margin | None = None,
    ignore_index: int | None = None,
    seed: int = 0,
    reference: Any = None,
    definitions: Literal["default", "author"] = "default",
    batch_size: int = 256,
    progress: bool = True,
    seconds: float | None = None,
) -> Measured:
    """Measure five signs of gradient masking, to be read against those of a reference model.

    model: a function from inputs to scores, such as an `nn.Module`. It is not altered.
    x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
    y: the labels, or what `margin` needs. Leave it out if `x` is a DataLoader.
    eps: the radius of the ball. A tensor gives one by sample, channel or feature.
    norm: "Linf", "L2", "L1" or "L0".
    bounds: the inputs' range (low, high). An edge may be a tensor or None, and None is no range.
    reject: the class that means "rejected", or a function from the model's output to a score for
        each row, which rejects above 0.
    targets: the class to reach, or one for each sample. None is an untargeted attack.
    mask: True where a feature may change. It broadcasts against `x`.
    integer: True, or a flag for each feature, where features move in whole steps.
    args: further inputs with a row for each sample. The model is called as `model(x, *args)`.
    manipulation: a function of `(x, delta)` that makes the model's input. `eps` bounds `delta`.
    shape: the shape of one sample's `delta`. By default it is that of the sample.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: this is for a segmentation, which only `repair` and `check_examples` take.
    seed: the seed of all random draws, the model's included.
    reference: a model of the same architecture that is known not to mask its gradients.
    definitions: "default", or "author" to measure three of the metrics as their paper did.
    batch_size: the most rows that the model gets at once. It is halved if memory runs out.
    progress: show on stderr how far the work is, once it has taken a few seconds.
    seconds: stop after this long, with the metrics of the batches that are done.
    """
    from ...core.progress import bar, part_of  # These import torch.
    from ...core.time_limit import TimeLimit
    from ..arguments import on_model, problem_of, require_seconds
    from ..evaluations import joined
    from .coverage import refuse_segmentation
    from .metrics import beside, measure

    if definitions not in ("default", "author"):
        raise ValueError(f"definitions must be 'default' or 'author', not {definitions!r:.60}")
    require_seconds(seconds)
    limit = TimeLimit(seconds)
    task = Task(
        eps=eps,
        norm=norm,
        bounds=bounds,
        reject=reject,
        targets=targets,
        mask=mask,
        integer=integer,
        args=args,
        manipulation=manipulation,
        shape=shape,
        margin=margin,
        ignore_index=ignore_index,
    )
    problem = problem_of(model, x, y, task, seed=seed, batch_size=batch_size)
    refuse_segmentation(problem, "masking_metrics")
    as_author = definitions == "author"
    models_share = 1.0 if reference is None else 0.5
    with bar("measuring", shown=progress, seconds=seconds) as show:
        with problem.entered():
            measured = measure(problem, part_of(show, 0, models_share), limit, as_author=as_author)
        if reference is not None and not measured.cut_short:
            reference_problem = on_model(problem, reference)
            show_rest = part_of(show, models_share, 1)
            with reference_problem.entered():
                of_reference = measure(reference_problem, show_rest, limit, as_author=as_author)
            measured = beside(measured, of_reference)
    return joined(measured)
