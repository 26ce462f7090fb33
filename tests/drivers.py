"""Runs an attack in each library as a user would, taking and giving tensors."""

import math
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf

LIBRARIES = ["foolbox", "art", "torchattacks", "cleverhans", "autoattack"]
INTEGRATIONS = [*LIBRARIES, "secmlt"]
LAST_ITERATE = LIBRARIES[:4]  # their PGD returns its last point


def seed(value=0):
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def foolbox_model(model, x, bounds=(0, 1), **options):
    import foolbox

    return foolbox.PyTorchModel(model, bounds=bounds, device=x.device, **options)


def art_classifier(model, x, classes=10, clip_values=(0, 1), **options):
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(
        model,
        options.pop("loss", nn.CrossEntropyLoss()),
        tuple(x.shape[1:]),
        classes,
        clip_values=clip_values,
        device_type="gpu" if x.is_cuda else "cpu",
        **options,
    )


def generate(attack, x, y=None, **options):
    labels = None if y is None else y.cpu().numpy()
    return torch.from_numpy(attack.generate(x.cpu().numpy(), labels, **options)).to(x.device)


def secmlt_loader(x, y, batch_size=None):
    """SecML-Torch's own attacks need their samples on the CPU, wherever the model is."""
    return DataLoader(TensorDataset(x.cpu(), y.cpu()), batch_size or len(x))


def secmlt_run(attack, model, x, y, batch_size=None):
    loader = secmlt_loader(x, y, batch_size)
    return torch.cat([points for points, _ in attack(model, loader)]).to(x.device)


def ensemble(model, x, attacks, eps=0.1, norm="Linf", steps=10, package=None):
    import pyautoattack

    attack = (package or pyautoattack).AutoAttack(
        model, norm=norm, eps=eps, seed=0, version="custom", device=x.device
    )
    attack.attacks_to_run = list(attacks)
    attack.apgd.n_restarts = 1
    attack.apgd = resized(attack.apgd, steps)
    attack.apgd_targeted = resized(attack.apgd_targeted, steps)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 2
    attack.fab.n_iter, attack.fab.n_restarts, attack.square.n_queries = steps, 1, 5 * steps
    return attack


def resized(apgd, steps):
    apgd.n_iter = apgd.n_iter_orig = steps
    apgd.n_iter_2, apgd.n_iter_min, apgd.size_decr = (
        max(int(share * steps), 1) for share in (0.22, 0.06, 0.03)
    )
    return apgd


def pgd(library, model, x, y, eps=0.1, steps=20, step=None, classes=10, art_batch=32):
    """Linf PGD in [0, 1] from a random start. In AutoAttack, APGD with cross-entropy."""
    step = step or eps / 4
    if library == "foolbox":
        import foolbox

        attack = foolbox.attacks.LinfPGD(abs_stepsize=step, steps=steps)
        return attack(foolbox_model(model, x), x, y, epsilons=eps)[1]
    if library == "art":
        from art.attacks.evasion import ProjectedGradientDescent

        classifier = art_classifier(model, x, classes)
        options = {"max_iter": steps, "num_random_init": 1, "batch_size": art_batch}
        attack = ProjectedGradientDescent(classifier, math.inf, eps, step, verbose=False, **options)
        return generate(attack, x, y)
    if library == "torchattacks":
        import torchattacks

        return torchattacks.PGD(model, eps=eps, alpha=step, steps=steps)(x, y)
    if library == "secmlt":
        from secmlt.adv.evasion.pgd import PGD

        return secmlt_run(PGD("linf", eps, steps, step, True, backend="native"), model, x, y)
    if library == "cleverhans":
        from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent

        return projected_gradient_descent(
            model, x, eps, step, steps, np.inf, 0, 1, y, sanity_checks=False
        )
    return ensemble(model, x, ["apgd-ce"], eps, steps=steps).run_standard_evaluation(x, y)[0]


def audited(attack, **options):
    """The result of `attack()` and its one evaluation. Our own errors fail the test."""
    seed()
    with ioaf.audit(**{"strict": True} | options) as run:
        result = attack()
    (evaluation,) = run.report.to_dict()["evaluations"]
    return result, evaluation


def bare(attack):
    seed()
    return attack()


def triggered(evaluation):
    return {
        code for code, each in evaluation["indicators"].items() if each["status"] == "triggered"
    }


def findings(evaluation):
    return {finding["code"] for finding in evaluation["findings"]}


def the_finding(evaluation, code):
    (finding,) = (finding for finding in evaluation["findings"] if finding["code"] == code)
    return finding


def message(evaluation, code):
    return the_finding(evaluation, code)["message"]
