"""Finds out whether queries change the model, and whether that matters for its accuracy.

`isolated()` undoes whatever our own queries change, and so knows what they changed. A change
matters if it is to a weight or to a value that the model's code reads, or if two passes on the same
inputs give other scores. The accuracy is then not checked. A mere record of queries, such as a
counter, is only mentioned.
"""

from torch import Tensor

from ..core import Model, current_isolation, precise, rounding_noise
from ..reporting import Finding

CODE = "stateful-model"

_TESTED_ROWS = 8
_DRIFT = 100  # Scores have drifted beyond so many rounding errors in single precision.
_MOST_NAMES = 4
# BatchNorm in training mode has a finding of its own, and computes with none of these.
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})
_STATISTICS |= {"moving_mean", "moving_variance"}  # These are their names in Keras.

_MATTERS = (
    "The model changes as it is queried ({names}). Each query of ours met it as the attack left "
    "it, and was undone. Your own passes go on changing it, so they may give another accuracy, and "
    "an attack that uses the order of its queries was not tried."
)
_RECORDS = "The model keeps a record of its queries ({names}). Ours were taken out of it."


def finding(model: Model, clean: Tensor) -> Finding | None:
    """Return a finding if the model is stateful.

    Call this after some queries in `isolated()`. It makes two more if those changed anything.
    """
    isolation = current_isolation()
    if not isolation.has_changed():
        return None
    first, second, changes = isolation.twice(lambda: model.scores(clean[:_TESTED_ROWS]))
    changes = {name: kind for name, kind in changes.items() if name not in _STATISTICS}
    has_drifted = (precise(second) - first).abs().amax(1) > rounding_noise(first, single=_DRIFT)
    used = [name for name, kind in changes.items() if kind == "weight" or isolation.consults(name)]
    if used:
        return Finding(CODE, _MATTERS.format(names=_listed(used)), "not_checked")
    if changes and has_drifted.any():
        return Finding(CODE, _MATTERS.format(names=_listed(list(changes))), "not_checked")
    records = [name for name, kind in changes.items() if kind == "record"]
    if records:
        return Finding(CODE, _RECORDS.format(names=_listed(records)))
    return None


def _listed(names: list[str]) -> str:
    text = ", ".join(f"`{name}`" for name in sorted(names)[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text
