"""How to recognise Foolbox, whose top package imports all of its attacks."""

import sys
from types import ModuleType

from ..integration import Integration, Package


def _root_of_copy(module: ModuleType) -> str | None:
    is_copy = "PyTorchModel" in vars(module) and f"{module.__name__}.attacks.base" in sys.modules
    return module.__name__ if is_copy else None


INTEGRATION = Integration(
    name="foolbox",
    title="Foolbox",
    packages=(Package("foolbox", distribution="foolbox", modules=("foolbox",)),),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.foolbox",
    model_wrappers=("foolbox.", "eagerpy."),
    root_of_copy=_root_of_copy,
)
