"""The patch for Torchattacks: it writes the best points back, and fixes a known defect.

An attack returns one tensor. We change the one that its `forward` returns, which is still in
[0, 1]. The library then normalises it again if the user's inputs were normalised.
"""

from typing import Any

from torch import Tensor

from ioaf_adapters.adapters import reading
from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.indicators.defects import Defect, DefectLog

from ._tensors import write_back

__all__ = ["examine", "write_back"]

_FROZEN_PIXELS = Defect(
    "Torchattacks' CW cannot move a pixel that is exactly 0 or 1, and these inputs have some.",
    cure="Use another minimum-norm attack, such as FAB.",
    releases=("3.2.6", "3.5.1"),
)
_LOGIT_OFFSET = Defect(
    "Torchattacks' CW takes negative logits for zero, so its loss depends on their offset.",
    releases=("3.2.6", "3.5.1"),
)
_IGNORED_TARGETS = Defect(
    "Torchattacks' SPSA ignores the target function, and aims at the labels that it is given.",
    cure="Call set_mode_targeted_by_label() and pass the targets as labels.",
    voids=True,
    releases=("3.4.0", "3.5.1"),
)


def examine(invocation: Invocation, defects: DefectLog) -> None:
    """Note the known defects of this call of `forward`, and fix those that the log asks for."""
    attack = invocation.args[0]
    method = invocation.function.__qualname__
    if method == "CW.forward":
        images = invocation.argument(1)
        if ((images == 0) | (images == 1)).any():
            defects.note(_FROZEN_PIXELS)
        if reading.is_stock(attack, "f", "torchattacks") and defects.note(_LOGIT_OFFSET):
            invocation.replace(0, _with_shifted_logits(attack))
    elif method == "SPSA.forward" and attack.targeted and attack.attack_mode != "targeted(label)":
        defects.note(_IGNORED_TARGETS)


def _with_shifted_logits(attack: Any) -> Any:
    """Return a copy of CW whose loss, the method `f`, never sees a negative logit."""

    def shifted(scores: Tensor, labels: Tensor) -> Any:
        return attack.f(scores - scores.detach().amin(1, keepdim=True), labels)

    return reading.shallow_copy(attack, f=shifted)
