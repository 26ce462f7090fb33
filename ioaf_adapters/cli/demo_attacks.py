"""Runs the same kind of Linf attack in each library, as a user would write it, for `ioaf demo`.

Each function takes `(model, x, y, eps, steps)`. One step is FGSM and more are PGD, except in
AutoAttack, which has only APGD. The results are dropped, since the demo shows what `audit` saw.
Each library is imported where it is used, since it may not be installed.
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
        model,
        loss=nn.CrossEntropyLoss(),
        input_shape=x.shape[1:],
        nb_classes=10,
        clip_values=(0, 1),
        device_type="cpu",
    )
    options = {"eps": eps, "eps_step": PGD_STEP * eps, "batch_size": len(x)}
    if steps == 1:
        attack = FastGradientMethod(classifier, **options)
    else:
        attack = ProjectedGradientDescent(classifier, max_iter=steps, verbose=False, **options)
    attack.generate(x.numpy(), y.numpy())


def _torchattacks(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    from torchattacks import FGSM, PGD

    if steps == 1:
        attack = FGSM(model, eps=eps)
    else:
        attack = PGD(model, eps=eps, alpha=PGD_STEP * eps, steps=steps)
    attack(x, y)


def _cleverhans(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    from cleverhans.torch.attacks.fast_gradient_method import fast_gradient_method
    from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent

    if steps == 1:
        fast_gradient_method(model, x, eps, np.inf, clip_min=0, clip_max=1, y=y)
    else:
        projected_gradient_descent(
            model, x, eps, PGD_STEP * eps, steps, np.inf, clip_min=0, clip_max=1, y=y
        )


def _autoattack(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> None:
    package = "pyautoattack" if importlib.util.find_spec("pyautoattack") else "autoattack"
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    autopgd = importlib.import_module(f"{package}.autopgd_base")
    attack = autopgd.APGDAttack(model, n_iter=steps, eps=eps, seed=0, device="cpu")
    attack.perturb(x, y)


ATTACKS: dict[str, Callable[[nn.Module, Tensor, Tensor, float, int], None]] = {
    "foolbox": _foolbox,
    "art": _art,
    "torchattacks": _torchattacks,
    "cleverhans": _cleverhans,
    "autoattack": _autoattack,
}
