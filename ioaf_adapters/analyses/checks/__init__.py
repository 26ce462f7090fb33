"""Carlini's sanity checks, the binarization test, and five metrics of gradient masking."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from .. import Bounds, Norm, Reject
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
    seed: int = 0,
    attack: Any = None,
    sources: Sequence[Any] = (),
    thorough: bool = False,
    batch_size: int = 256,
    progress: bool = True,
) -> Checked:
    """Put an attack, by default PGD, through the checks that reviewers ask for.

    `attack` is an attack object of a supported library, or a function of
    `(model, x, y, eps)`. `sources` are models to transfer examples from. `thorough` spends
    more on each check, and adds the `binarization_test`.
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
        checked = Checklist(problem, tested, sources, thorough).run(
            show, planted=tested if thorough else None
        )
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
    seed: int = 0,
    attack: Any = None,
    layer: str | Sequence[str] | None = None,
    batch_size: int = 256,
    progress: bool = True,
) -> Binarized:
    """Plant an adversarial example in each sample's ball, and see whether the attack finds it.

    `attack` is as in `sanity_checks`. Meanwhile the model's last layer gives other scores. `layer`
    names it as `model.named_modules()` does; an ensemble has several.
    docs/tasks.md explains the arguments from `eps` to `shape`.
    """
    from ..arguments import problem_of  # these import torch
    from ..evaluations import joined
    from ..progress import bar
    from .attack_under_test import AttackUnderTest
    from .binarization import on_its_own

    problem = problem_of(locals())
    tested = AttackUnderTest(attack, problem.threat.largest_eps)
    tested.fit(problem)
    with bar("testing", progress) as show, problem.entered():
        result = on_its_own(problem, tested, layer, show)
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
    seed: int = 0,
    reference: Any = None,
    definitions: Literal["default", "author"] = "default",
    batch_size: int = 256,
) -> Measured:
    """The five metrics, which are read against a `reference` model of the same architecture.

    With `definitions="author"`, three of them are measured as for their paper.
    """
    from ..arguments import on_model, problem_of
    from ..evaluations import joined
    from .metrics import beside, measure

    if definitions not in ("default", "author"):
        raise ValueError(f"definitions must be 'default' or 'author', not {definitions!r:.60}")
    problem, as_author = problem_of(locals()), definitions == "author"
    with problem.entered():
        own = measure(problem, as_author)
    if reference is not None:
        with (other := on_model(problem, reference)).entered():
            own = beside(own, measure(other, as_author))
    return joined(own)
