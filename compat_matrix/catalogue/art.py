"""Every attack class that `art.attacks.evasion` exports."""

import importlib
import math
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ioaf_adapters.adapters.art.kinds import why_not_covered

from .. import frameworks
from . import EPS, Entry, accepted

_BRIEF = {
    "eps": EPS[math.inf],
    "eps_step": EPS[math.inf] / 4,
    "max_iter": 10,
    "batch_size": 20,
    "nb_random_init": 2,
    "binary_search_steps": 2,
    "initial_const": 1.0,
    "targeted": False,
    "verbose": False,
}
# These go one sample at a time.
_SLOW: dict[str, dict[str, Any]] = {
    "BoundaryAttack": {"max_iter": 3, "num_trial": 3, "sample_size": 3},
    "BrendelBethgeAttack": {"steps": 3, "norm": 2},
    "CarliniL0Method": {"max_iter": 3, "binary_search_steps": 1, "learning_rate": 0.3},
    "CarliniL2Method": {"max_iter": 4, "learning_rate": 0.3, "batch_size": 2},
    "CarliniLInfMethod": {"max_iter": 3, "decrease_factor": 0.3, "largest_const": 2.0},
    "ElasticNet": {"batch_size": 2},
    "GeoDA": {"max_iter": 600, "sub_dim": 4},
    "HopSkipJump": {"max_iter": 2, "max_eval": 10, "init_eval": 3},
    "NewtonFool": {"batch_size": 2},
    "PixelAttack": {"th": 2, "max_iter": 1},
    "SaliencyMapMethod": {"theta": 1.0, "gamma": 0.05, "batch_size": 2},
    "SignOPTAttack": {"max_iter": 1, "num_trial": 10, "k": 3, "query_limit": 100},
    "SimBA": {"attack": "px", "max_iter": 30, "epsilon": 0.5, "batch_size": 1},
    "ThresholdAttack": {"th": 20, "max_iter": 1, "es": 1},
    "VirtualAdversarialMethod": {"eps": EPS[2], "max_iter": 1, "finite_diff": 1e-2},
    "ZooAttack": {"use_resize": False, "use_importance": False, "nb_parallel": 8, "batch_size": 1},
}
_ON_PROBABILITIES = ("SimBA", "VirtualAdversarialMethod", "ZooAttack", "NewtonFool")
_OF_ONE_FRAMEWORK = {
    "ProjectedGradientDescentPyTorch": "torch",
    "ProjectedGradientDescentTensorFlowV2": "tensorflow",
}


def _classifier(framework: str, model: nn.Module, x: Tensor) -> Any:
    from art.estimators.classification import PyTorchClassifier, TensorFlowV2Classifier

    native = frameworks.native(framework, model, x)
    options = {"input_shape": tuple(x.shape[1:]), "nb_classes": 10, "clip_values": (0, 1)}
    if framework == "torch":
        device_type = "gpu" if x.is_cuda else "cpu"
        return PyTorchClassifier(native, nn.CrossEntropyLoss(), device_type=device_type, **options)
    if framework == "tensorflow":
        import keras

        cross_entropy = keras.losses.CategoricalCrossentropy(from_logits=True)
        return TensorFlowV2Classifier(
            native, loss_object=cross_entropy, channels_first=True, **options
        )
    import jax
    from art.experimental.estimators.classification import JaxClassifier

    def loss(_: Any, inputs: Any, labels: Any) -> Any:
        return -(jax.nn.log_softmax(native(inputs)) * labels).sum(1).mean()

    return JaxClassifier(
        [], lambda _, inputs: native(inputs), loss, None, channels_first=True, **options
    )


def _run(
    evasion: ModuleType, framework: str, kind: type, model: nn.Module, x: Tensor, y: Tensor
) -> Any:
    name = kind.__name__
    inputs = x.cpu().numpy()
    labels = nn.functional.one_hot(y, 10).float().cpu().numpy()
    if why_not_covered(
        kind
    ):  # most need estimators that we cannot build; it is enough to be let by
        return object.__new__(kind).generate(inputs, labels)
    if name in _ON_PROBABILITIES:
        model = nn.Sequential(model, nn.Softmax(1))
    classifier = _classifier(framework, model, x)

    def build(kind: type, **changes: Any) -> Any:
        options = _BRIEF | _SLOW.get(kind.__name__, {}) | changes
        return kind(classifier, **accepted(kind, options))

    if name == "AutoAttack":
        members = [
            build(evasion.AutoProjectedGradientDescent, loss_type="difference_logits_ratio"),
            build(evasion.DeepFool, max_iter=3),
            build(evasion.SquareAttack),
        ]
        return build(kind, attacks=members).generate(inputs, labels)
    return build(kind).generate(inputs, labels)


def inventory(art: ModuleType, framework: str = "torch") -> dict[str, Entry]:
    evasion = importlib.import_module("art.attacks.evasion")
    return {
        name: Entry(
            partial(_run, evasion, framework, kind),
            samples=3 if name in _SLOW else 48,
            targeted=name == "SaliencyMapMethod",
            is_for_another_framework=_OF_ONE_FRAMEWORK.get(name, framework) != framework,
        )
        for name, kind in vars(evasion).items()
        if isinstance(kind, type) and issubclass(kind, art.attacks.EvasionAttack)
    }
