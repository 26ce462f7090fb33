"""How to recognise the Adversarial Robustness Toolbox (ART).

We enter each attack at its `generate`, and see its queries at the methods of its estimator, which
is ART's wrapper around a model.
"""

from types import ModuleType

from ..integration import Integration, Package, definition, parent


def _root_of_copy(module: ModuleType) -> str | None:
    if definition(module, "JaxClassifier") and ".experimental." in module.__name__:
        return module.__name__.partition(".experimental.")[0]
    is_copy = "EvasionAttack" in vars(module) and module.__name__.endswith(".attacks")
    return parent(module) if is_copy else None


# ART does not import its estimator for JAX by itself.
_MODULES = ("art.attacks", "art.experimental.estimators.classification.jax")

INTEGRATION = Integration(
    name="art",
    title="ART",
    packages=(Package("art", "adversarial-robustness-toolbox", modules=_MODULES),),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.art",
    model_wrappers=(
        "art.estimators.",
        "art.experimental.estimators.",
        "art.preprocessing.standardisation",
    ),
    root_of_copy=_root_of_copy,
    resembles=lambda attack: hasattr(attack, "generate"),
)
