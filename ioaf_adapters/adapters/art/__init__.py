"""ART: hooked at each attack's `generate`, and tapped at its estimator."""

from types import ModuleType

from ..hooks import Attribute, Entry, Hook, Tap
from . import attacks, taps


def hooks(module: ModuleType) -> list[Hook]:
    from art.estimators.classification.pytorch import PyTorchClassifier
    from art.estimators.classification.scikitlearn import ScikitlearnClassifier

    return [
        Entry(module.EvasionAttack, "generate", attacks.describe, attacks.inputs, taps.member),
        Tap(PyTorchClassifier, "predict", taps.predict),
        Tap(PyTorchClassifier, "loss_gradient", taps.gradient),
        Tap(PyTorchClassifier, "class_gradient", taps.gradient),
        Tap(PyTorchClassifier, "compute_loss", taps.compute_loss),
        Attribute(PyTorchClassifier, "_model", taps.network),
        Tap(ScikitlearnClassifier, "predict", taps.predict),
        Tap(ScikitlearnClassifier, "loss_gradient", taps.closed_form_gradient),
        Tap(ScikitlearnClassifier, "class_gradient", taps.closed_form_gradient),
    ]
