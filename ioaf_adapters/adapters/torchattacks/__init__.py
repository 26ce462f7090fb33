"""How to recognise Torchattacks.

We enter an attack at `forward`, and see its queries at `get_logits`. At both, the inputs are in
[0, 1] as eps is, even if the user's inputs are normalised.
"""

from types import ModuleType

from ..integration import Integration, Package, definition, parent


def _resembles(attack: object) -> bool:
    return hasattr(attack, "set_mode_targeted_by_function")


def _root_of_copy(module: ModuleType) -> str | None:
    if _resembles(definition(module, "Attack")):
        return parent(module)
    return None


INTEGRATION = Integration(
    name="torchattacks",
    title="Torchattacks",
    packages=(Package("torchattacks", distribution="torchattacks", modules=("torchattacks",)),),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.torchattacks",
    root_of_copy=_root_of_copy,
    resembles=_resembles,
)
