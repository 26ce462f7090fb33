"""The search for an adaptive attack, after Yao et al. (2021)."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from .. import Bounds, Norm, Reject

if TYPE_CHECKING:
    from .algorithm import Searched


def search(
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
    budget: Literal["default", "paper"] | str | Mapping[str, float] = "default",
    steer: bool = True,
    storage: Any = None,
    batch_size: int = 256,
    progress: bool = True,
) -> "Searched":
    """Search for the sequence of attacks, and the surrogate, that break the most samples.

    `budget` is "default", "paper", or a dict of changes to the default, such as
    `{"queries": 5000}`: the model's queries per sample, in all. With `steer`, it starts
    from what `repair` finds, and skips what the indicators rule out. `storage` is a file or an
    Optuna storage: through it a search resumes, and several processes share one.
    docs/tasks.md explains the arguments from `eps` to `shape`.
    """
    from ..arguments import problem_of  # these import torch
    from ..evaluations import joined
    from ..progress import bar
    from .algorithm import find
    from .budget import as_once_stored, budget_of

    limits = budget_of(budget)
    problem = problem_of(locals())
    with bar("searching", progress) as show, problem.entered():
        found = find(problem, limits, steer, storage, show, as_once_stored(budget))
    return joined(found)
