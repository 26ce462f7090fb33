"""ART: hooked at each attack's `generate`, and tapped at its estimator."""

from importlib import import_module
from types import ModuleType

from ..hooks import Attribute, Entry, Hook, Tap
from . import attacks, taps


def hooks(module: ModuleType) -> list[Hook]:
    estimators = f"{module.__name__.removesuffix('.attacks')}.estimators.classification"
    pytorch = import_module(f"{estimators}.pytorch").PyTorchClassifier
    scikit = import_module(f"{estimators}.scikitlearn").ScikitlearnClassifier
    return [
        Entry(module.EvasionAttack, "generate", attacks.describe, attacks.inputs, taps.member),
        Tap(pytorch, "predict", taps.predict),
        Tap(pytorch, "loss_gradient", taps.gradient),
        Tap(pytorch, "class_gradient", taps.gradient),
        Tap(pytorch, "compute_loss", taps.compute_loss),
        Attribute(pytorch, "_model", taps.network),
        Tap(scikit, "predict", taps.predict),
        Tap(scikit, "loss_gradient", taps.closed_form_gradient),
        Tap(scikit, "class_gradient", taps.closed_form_gradient),
    ]
