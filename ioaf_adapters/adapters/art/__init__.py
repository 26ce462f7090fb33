"""ART: hooked at each attack's `generate`, and tapped at its estimator."""

from types import ModuleType

from ..hooks import Attribute, Entry, Hook, Tap
from . import attacks, taps


def hooks(module: ModuleType) -> list[Hook]:
    from art.estimators.classification.pytorch import PyTorchClassifier

    return [
        Entry(module.EvasionAttack, "generate", attacks.describe, attacks.inputs),
        Tap(PyTorchClassifier, "predict", taps.predict),
        Tap(PyTorchClassifier, "loss_gradient", taps.loss_gradient),
        Tap(PyTorchClassifier, "compute_loss", taps.compute_loss),
        Attribute(PyTorchClassifier, "_model", taps.network),
    ]
