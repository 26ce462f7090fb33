"""Carlini's sanity checks, and five metrics of gradient masking."""

from collections.abc import Sequence
from typing import Any

from .results import Checked, Measured


def sanity_checks(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: float,
    norm: str | float = "Linf",
    bounds: tuple[Any, Any] | None = (0, 1),
    reject: int | None = None,
    seed: int = 0,
    attack: Any = None,
    sources: Sequence[Any] = (),
    thorough: bool = False,
    batch_size: int = 256,
    progress: bool = True,
) -> Checked:
    """Put an attack, by default PGD, through the nine checks that reviewers ask for.

    `attack` is an attack object of one of the five libraries, or a function of
    `(model, x, y, eps)`. `sources` are models to transfer examples from.
    """
    from ..engine.arguments import arena_of  # these import torch
    from ..engine.progress import bar
    from .sanity import Checklist
    from .subject import Subject

    arena = arena_of(
        model,
        x,
        y,
        eps=eps,
        norm=norm,
        bounds=bounds,
        reject=reject,
        seed=seed,
        batch_size=batch_size,
    )
    subject = Subject(attack, arena.threat.largest_eps)
    with bar("checking", progress) as tell, arena.entered():
        return Checklist(arena, subject, sources, thorough).run(tell)


def masking_metrics(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: float,
    norm: str | float = "Linf",
    bounds: tuple[Any, Any] | None = (0, 1),
    reject: int | None = None,
    seed: int = 0,
    reference: Any = None,
    batch_size: int = 256,
) -> Measured:
    """The five metrics, which are read against a `reference` model of the same architecture."""
    from ..engine.arguments import arena_of
    from .metrics import beside, measure

    threat = {"eps": eps, "norm": norm, "bounds": bounds, "reject": reject}
    arena = arena_of(model, x, y, **threat, seed=seed, batch_size=batch_size)
    with arena.entered():
        own = measure(arena)
    if reference is None:
        return own
    other = arena_of(
        reference, arena.threat.clean, arena.goal.labels, **threat, seed=seed, batch_size=batch_size
    )
    with other.entered():
        return beside(own, measure(other))
