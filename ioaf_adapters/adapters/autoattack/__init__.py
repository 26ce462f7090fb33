"""How to recognise AutoAttack, which is published as `autoattack` and as `pyautoattack`.

Its ensemble runs three kinds of members, APGD, FAB and Square, which a program may also run alone.
"""

from types import ModuleType

from ..integration import Integration, Package, definition, parent

# Each class of member keeps the model in this attribute.
MODEL_ATTRIBUTES = {
    "APGDAttack": "model",
    "FABAttack_PT": "predict",
    "FABAttack_TF": "model",
    "SquareAttack": "predict",
}
_MODULES = ("autoattack", "autopgd_base", "fab_pt", "fab_tf", "square", "utils_tf2")


def _package(name: str) -> Package:
    modules = tuple(f"{name}.{module}" for module in _MODULES)
    return Package(name, distribution=name, modules=modules)


def _root_of_copy(module: ModuleType) -> str | None:
    members = [definition(module, name) for name in MODEL_ATTRIBUTES]
    has_member = any(hasattr(member, "attack_single_run") for member in members)
    has_ensemble = hasattr(definition(module, "AutoAttack"), "run_standard_evaluation")
    has_adapter = hasattr(definition(module, "ModelAdapter"), "get_logits_loss_grad_xent")
    if has_member or has_ensemble or has_adapter:
        return parent(module)
    return None


def _resembles(attack: object) -> bool:
    return hasattr(attack, "run_standard_evaluation") or hasattr(attack, "perturb")


INTEGRATION = Integration(
    name="autoattack",
    title="AutoAttack",
    packages=(_package("pyautoattack"), _package("autoattack")),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.autoattack",
    model_wrappers=("pyautoattack.utils_tf2.", "autoattack.utils_tf2."),
    root_of_copy=_root_of_copy,
    resembles=_resembles,
)
