"""How to recognise the Adversarial Robustness Toolbox (ART).

We enter each attack at its `generate`, and see its queries at the methods of its estimator, which
is ART's wrapper around a model.
"""

from types import ModuleType

from ..integration import Integration, Package, parent


def _root_of_copy(module: ModuleType) -> str | None:
    is_copy = "EvasionAttack" in vars(module) and module.__name__.endswith(".attacks")
    return parent(module) if is_copy else None


INTEGRATION = Integration(
    name="art",
    title="ART",
    packages=(Package("art", "adversarial-robustness-toolbox", modules=("art.attacks",)),),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.art",
    model_wrappers=("art.estimators.", "art.preprocessing.standardisation"),
    root_of_copy=_root_of_copy,
    resembles=lambda attack: hasattr(attack, "generate"),
)
