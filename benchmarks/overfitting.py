"""Checks the epoch at which we report catastrophic overfitting: `python benchmarks/overfitting.py`.

A model has overfitted catastrophically if it resists FGSM and no stronger attack. Each training
runs three times from the same seed: once unwatched, to find the true onset, and then watched with
each of two validation attacks.
"""

import argparse

import published
import record
import torch
import torchattacks
from networks import first_digits
from torch import nn
from torch.nn.functional import cross_entropy

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

EPS = 0.3
EPOCHS = 10
WARM_UP_EPOCHS = 3  # The training's eps reaches its full size in this epoch.
BATCH_SIZE = 25
VALIDATION_SAMPLES = 200
SEEDS = (0, 1, 2)
TRAINING_STEPS = {"FGSM": 1, "PGD-5": 5, "clean inputs": 0}

TABLE = record.Table(
    "The reported onset of catastrophic overfitting",
    f"A small CNN is trained on 4,000 digits for {EPOCHS} epochs at Linf {EPS}, and validated on "
    f"{VALIDATION_SAMPLES}. Each cell has an epoch for each of three seeds. The true onset is the "
    "first epoch from which on APGD, under both its losses, leaves a third of what FGSM leaves or "
    "less, and ten points less. The other columns have the epoch that we report.",
    ["trained on", "true onset", "validated by FGSM", "validated by PGD-10"],
)


def fgsm(model):
    return torchattacks.FGSM(model, EPS)


def pgd(model):
    return torchattacks.PGD(model, EPS, EPS / 4, 10)


def apgd_ce(model):
    return torchattacks.APGD(model, eps=EPS, steps=50, loss="ce")


def apgd_dlr(model):
    return torchattacks.APGD(model, eps=EPS, steps=50, loss="dlr")


def training_points(model, x, y, steps, eps):
    """Return the result of PGD with no random start."""
    point = x
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(model(point), y), point)
        moved = point + min(1, 2.5 / steps) * eps * gradient.sign()
        point = moved.clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()


def train(steps, seed):
    """Train a model against an attack with so many steps, and yield it after each epoch."""
    images, labels = zoo.mnist("train")
    order = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*published.strided_layers(channels=1, side=28))
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    for epoch in range(1, EPOCHS + 1):
        eps = EPS * min(1, epoch / WARM_UP_EPOCHS)
        for batch in torch.randperm(len(labels), generator=order).split(BATCH_SIZE):
            y = labels[batch]
            x = training_points(model, images[batch], y, steps, eps)
            optimiser.zero_grad()
            cross_entropy(model(x), y).backward()
            optimiser.step()
        yield model


def accuracy(model, attacks):
    """Return the share of the validation digits that survive all of these attacks."""
    x, y = first_digits(VALIDATION_SAMPLES)
    for make_attack in attacks:
        if len(y):
            survives = model(make_attack(model)(x, y)).argmax(1) == y
            x = x[survives]
            y = y[survives]
    return len(y) / VALIDATION_SAMPLES


def true_onset(steps, seed):
    onset = None
    for epoch, model in enumerate(train(steps, seed), start=1):
        single_step = accuracy(model, [fgsm])
        multi_step = accuracy(model, [apgd_ce, apgd_dlr])
        if multi_step > min(single_step / 3, single_step - 0.1):
            onset = None
        elif onset is None:
            onset = epoch
    return onset


def reported_onset(steps, seed, make_attack):
    with ioaf.audit() as audit:
        for model in train(steps, seed):
            accuracy(model, [make_attack])
    for evaluation in audit.report.evaluations:
        if any(finding.code == "catastrophic-overfitting" for finding in evaluation.findings):
            return evaluation.epoch
    return None


def describe(onsets):
    return ", ".join(str(onset).lower() for onset in onsets)


def main():
    options = record.parse_options(argparse.ArgumentParser(description=__doc__))
    results = record.Results("overfitting", "Training", options)
    for name, steps in TRAINING_STEPS.items():
        row = [name, describe(true_onset(steps, seed) for seed in SEEDS)]
        for make_attack in (fgsm, pgd):
            row.append(describe(reported_onset(steps, seed, make_attack) for seed in SEEDS))
        results.add_row(TABLE, row)
    results.finish()


if __name__ == "__main__":
    main()
