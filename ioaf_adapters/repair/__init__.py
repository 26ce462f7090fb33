"""Repairs an evaluation with the mitigations M1 to M6."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..report import Report
from ..report.data import Step

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, repr=False)
class Repaired:
    """`remaining` has the indicators that still trigger on the repaired attack."""

    adversarials: "Tensor"
    robust_accuracy: float
    steps: list[Step]
    remaining: list[str]
    report: Report

    def __repr__(self) -> str:
        return f"<Repaired: {self.robust_accuracy:.1%} after {len(self.steps)} steps>"

    def __str__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def repair(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: float,
    norm: str | float = "Linf",
    bounds: tuple[Any, Any] | None = (0, 1),
    reject: int | None = None,
    seed: int = 0,
    budget: int = 10_000,
    batch_size: int = 256,
    progress: bool = True,
) -> Repaired:
    """Attack the model, mending what the indicators show, until they are clear.

    `x` and `y` are inputs and labels, or `x` is a DataLoader of both. `budget` is in model queries
    per sample. Every success is verified on the untouched model, which is never altered.
    """
    from ..engine.arena import share  # these import torch
    from ..engine.arguments import arena_of
    from ..engine.baseline import diagnosed
    from ..engine.progress import bar
    from .protocol import Protocol, with_repair

    if isinstance(budget, bool) or not isinstance(budget, int) or budget < 0:
        raise ValueError(f"budget must be a number of queries per sample, not {budget!r}")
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
    with bar("repairing", progress) as tell, arena.entered():
        tell("plain PGD", 0)
        before = diagnosed(arena, "repair").evaluation()
        protocol = Protocol(arena, before, budget, tell).run()
        standing = arena.verified()
    report = Report([with_repair(before, protocol.steps, standing)])
    return Repaired(arena.points, share(standing), protocol.steps, protocol.remaining, report)
