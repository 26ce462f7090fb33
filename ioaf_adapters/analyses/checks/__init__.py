"""Carlini's sanity checks, and five metrics of gradient masking."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import Bounds, Norm, Reject
from .results import Checked, Measured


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
    seed: int = 0,
    attack: Any = None,
    sources: Sequence[Any] = (),
    thorough: bool = False,
    batch_size: int = 256,
    progress: bool = True,
) -> Checked:
    """Put an attack, by default PGD, through the nine checks that reviewers ask for.

    `attack` is an attack object of a supported library, or a function of
    `(model, x, y, eps)`. `sources` are models to transfer examples from.
    docs/tasks.md explains the arguments from `eps` to `shape`.
    """
    from ..arguments import problem_of  # these import torch
    from ..evaluations import joined
    from ..progress import bar
    from .attack_under_test import AttackUnderTest
    from .sanity import Checklist

    problem = problem_of(locals())
    tested = AttackUnderTest(attack, problem.threat.largest_eps)
    tested.fit(problem)
    with bar("checking", progress) as show, problem.entered():
        checked = Checklist(problem, tested, sources, thorough).run(show)
    return joined(checked)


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
    seed: int = 0,
    reference: Any = None,
    batch_size: int = 256,
) -> Measured:
    """The five metrics, which are read against a `reference` model of the same architecture."""
    from ..arguments import on_model, problem_of
    from ..evaluations import joined
    from .metrics import beside, measure

    problem = problem_of(locals())
    with problem.entered():
        own = measure(problem)
    if reference is not None:
        with (other := on_model(problem, reference)).entered():
            own = beside(own, measure(other))
    return joined(own)
