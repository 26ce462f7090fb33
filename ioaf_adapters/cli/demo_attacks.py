"""The same kind of Linf attack in each library, written as a user would write it."""

import importlib.util
import logging
from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

EPS = 0.1
STEP = EPS / 4
STEPS = 100


def _foolbox(model: nn.Module, x: Tensor, y: Tensor) -> None:
    import foolbox

    attack = foolbox.attacks.LinfPGD(abs_stepsize=STEP, steps=STEPS)
    attack(foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu"), x, y, epsilons=EPS)


def _art(model: nn.Module, x: Tensor, y: Tensor) -> None:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu"
    )
    attack = ProjectedGradientDescent(
        classifier, eps=EPS, eps_step=STEP, max_iter=STEPS, batch_size=len(x), verbose=False
    )
    attack.generate(x.numpy(), y.numpy())


def _torchattacks(model: nn.Module, x: Tensor, y: Tensor) -> None:
    import torchattacks

    torchattacks.PGD(model, eps=EPS, alpha=STEP, steps=STEPS)(x, y)


def _cleverhans(model: nn.Module, x: Tensor, y: Tensor) -> None:
    from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent

    projected_gradient_descent(model, x, EPS, STEP, STEPS, np.inf, 0, 1, y)


def _autoattack(model: nn.Module, x: Tensor, y: Tensor) -> None:
    package = "pyautoattack" if importlib.util.find_spec("pyautoattack") else "autoattack"
    ensemble = importlib.import_module(package).AutoAttack(
        model, eps=EPS, seed=0, version="custom", device="cpu"
    )
    ensemble.attacks_to_run, ensemble.apgd.n_restarts, ensemble.verbose = ["apgd-ce"], 1, False
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    ensemble.run_standard_evaluation(x, y)


ATTACKS: dict[str, Callable[[nn.Module, Tensor, Tensor], None]] = {
    "foolbox": _foolbox,
    "art": _art,
    "torchattacks": _torchattacks,
    "cleverhans": _cleverhans,
    "autoattack": _autoattack,
}
