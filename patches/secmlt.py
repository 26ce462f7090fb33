"""The patch for SecML-Torch: it writes the best points back, and notes known defects.

An attack's `_run` returns the points and their perturbation. If it hands its work to Foolbox, it
has Foolbox's defects too.
"""

from torch import Tensor

from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.adapters.secmlt.attacks import bypasses_processing
from ioaf_adapters.indicators.defects import Defect, DefectLog
from ioaf_adapters.recording import Fix

from . import _tensors

_BARE_NETWORK = Defect(
    "SecML-Torch hands Foolbox the network without the model's preprocessing and postprocessing, "
    "so the attack ran on another model than the one that is scored.",
    cure="Use the native backend, or move the processing into the network.",
    releases=("1.5", "1.5"),
)


def examine(invocation: Invocation, defects: DefectLog) -> None:
    """Note the known defects of this call of `_run`. Only its Foolbox back end has any."""
    attack = getattr(invocation.args[0], "foolbox_attack", None)
    if not attack:
        return
    from . import foolbox  # This needs Foolbox's own dependencies.

    if hasattr(attack, "times"):  # This is `Repeated`, which holds the real attack.
        attack = attack.attack
    foolbox.examine(Invocation(type(attack).run, (attack,), {}), defects)
    if bypasses_processing(invocation.argument(1)):
        defects.note(_BARE_NETWORK)


def write_back(result: tuple[Tensor, Tensor], fixes: list[Fix]) -> tuple[Tensor, Tensor]:
    """Return the points with the fixed rows replaced, and the perturbation moved along."""
    points, perturbation = result
    (fix,) = fixes
    fixed = _tensors.write_back(points, fixes)
    moved = (perturbation + (fixed - points).to(perturbation)).detach()
    return fixed, _tensors.replace_rows(perturbation, moved, fix.changed)
