"""The same kind of Linf attack in each library, written as a user would write it.

Each takes `(model, x, y, eps, steps)`. One step is FGSM and more are PGD, but AutoAttack has APGD.
"""

import importlib.util
import logging
from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from ..attacks import PGD_STEP


def _foolbox(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    from foolbox import PyTorchModel, attacks

    attack = attacks.FGSM() if steps == 1 else attacks.LinfPGD(rel_stepsize=PGD_STEP, steps=steps)
    attack(PyTorchModel(model, bounds=(0, 1), device="cpu"), x, y, epsilons=eps)


def _art(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu"
    )
    options = {"eps": eps, "eps_step": PGD_STEP * eps, "batch_size": len(x)}
    attack = FastGradientMethod(classifier, **options)
    if steps > 1:
        attack = ProjectedGradientDescent(classifier, max_iter=steps, verbose=False, **options)
    attack.generate(x.numpy(), y.numpy())


def _torchattacks(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    from torchattacks import FGSM, PGD

    attack = FGSM(model, eps) if steps == 1 else PGD(model, eps, PGD_STEP * eps, steps)
    attack(x, y)


def _cleverhans(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    from cleverhans.torch.attacks.fast_gradient_method import fast_gradient_method
    from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent

    if steps == 1:
        fast_gradient_method(model, x, eps, np.inf, 0, 1, y)
    else:
        projected_gradient_descent(model, x, eps, PGD_STEP * eps, steps, np.inf, 0, 1, y)


def _autoattack(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    package = "pyautoattack" if importlib.util.find_spec("pyautoattack") else "autoattack"
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    apgd = importlib.import_module(f"{package}.autopgd_base").APGDAttack
    apgd(model, n_iter=steps, eps=eps, seed=0, device="cpu").perturb(x, y)


ATTACKS: dict[str, Callable[[nn.Module, Tensor, Tensor, float, int], None]] = {
    "foolbox": _foolbox,
    "art": _art,
    "torchattacks": _torchattacks,
    "cleverhans": _cleverhans,
    "autoattack": _autoattack,
}
