"""Names a model whose queries change it."""

from torch import Tensor

from ..core import Model, current_isolation, precise, rounding_noise
from ..reporting import Finding

CODE = "stateful-model"

_ROWS = 8
_DRIFT = 100  # rounding errors in single precision
_NAMED = 4
# BatchNorm in training mode has a finding of its own, and computes with none of these.
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})

_MATTERS = (
    "The model changes as it is queried ({names}). Each query of ours met it as the attack left "
    "it, and was undone. Your own passes go on changing it, so they may give another accuracy, and "
    "an attack that uses the order of its queries was not tried."
)
_RECORDS = "The model keeps a record of its queries ({names}). Ours were taken out of it."


def finding(model: Model, clean: Tensor) -> Finding | None:
    """Call it after some queries in `isolated()`. It makes two more if those changed anything."""
    block = current_isolation()
    if not block.has_changed():
        return None
    first, second, changes = block.twice(lambda: model.scores(clean[:_ROWS]))
    changes = {name: kind for name, kind in changes.items() if name not in _STATISTICS}
    drifts = (precise(second) - first).abs().amax(1) > rounding_noise(first, single=_DRIFT)
    used = [name for name, kind in changes.items() if kind == "weight" or block.consults(name)]
    if used or (changes and drifts.any()):
        return Finding(CODE, _MATTERS.format(names=_listed(used or list(changes))), "not_checked")
    records = [name for name, kind in changes.items() if kind == "record"]
    return Finding(CODE, _RECORDS.format(names=_listed(records))) if records else None


def _listed(names: list[str]) -> str:
    shown, more = [f"`{each}`" for each in sorted(names)[:_NAMED]], len(names) - _NAMED
    return ", ".join(shown) + f" and {more} more" * (more > 0)
