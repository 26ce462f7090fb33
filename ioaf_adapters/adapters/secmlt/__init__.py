"""How to recognise SecML-Torch.

Its attacks are called with a whole data loader. We enter them at `_run`, which takes one batch.
"""

from ..integration import Integration, Package

_MODULES = ("secmlt.adv.evasion.base_evasion_attack",)

INTEGRATION = Integration(
    name="secmlt",
    title="SecML-Torch",
    packages=(Package("secmlt", distribution="secml-torch", modules=_MODULES),),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.secmlt",
    model_wrappers=("secmlt.models.pytorch.", "secmlt.models.data_processing.identity"),
)
