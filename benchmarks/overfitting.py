"""Is catastrophic overfitting reported at its epoch? `python benchmarks/overfitting.py`.

The truth comes from an unwatched run of the same training. Its onset is the first epoch from which
on APGD, under both its losses, leaves a third of what FGSM leaves or less, and ten points less.
"""

import torch
import torchattacks
from tables import show
from torch import nn
from torch.nn.functional import cross_entropy

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

EPS, EPOCHS, SEEDS = 0.3, 10, range(3)
TRAINING, HELD_OUT = zoo.mnist("train"), [part[:200] for part in zoo.mnist("test")]
TRAINED_ON = {"FGSM": 1, "PGD-5": 5, "clean inputs": 0}
FGSM = [lambda model: torchattacks.FGSM(model, EPS)]
PGD = [lambda model: torchattacks.PGD(model, EPS, EPS / 4, 10)]
APGD = [
    lambda model, loss=loss: torchattacks.APGD(model, eps=EPS, steps=50, loss=loss)
    for loss in ("ce", "dlr")
]


def attacked(model, x, y, steps, eps):
    point = x
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (slope,) = torch.autograd.grad(cross_entropy(model(point), y), point)
        moved = point + min(1, 2.5 / steps) * eps * slope.sign()
        point = moved.clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()


def epochs(steps, seed):
    """Yields the model after each. eps reaches its full size in the third."""
    order = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    features = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)
    model = nn.Sequential(*features, *head)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(len(TRAINING[1]), generator=order).split(25):
            x, y = (part[batch] for part in TRAINING)
            x = attacked(model, x, y, steps, EPS * min(1, epoch / 3))
            optimiser.zero_grad()
            cross_entropy(model(x), y).backward()
            optimiser.step()
        yield model


def accuracy(model, attacks):
    x, y = HELD_OUT
    for attack in attacks:
        if len(y):
            survives = model(attack(model)(x, y)).argmax(1) == y
            x, y = x[survives], y[survives]
    return len(y) / len(HELD_OUT[1])


def true_onset(steps, seed):
    onset = None
    for epoch, model in enumerate(epochs(steps, seed), 1):
        single = accuracy(model, FGSM)
        is_open = accuracy(model, APGD) <= min(single / 3, single - 0.1)
        onset = (onset or epoch) if is_open else None
    return onset or "none"


def reported_onset(steps, seed, attacks):
    with ioaf.audit() as run:
        for model in epochs(steps, seed):
            accuracy(model, attacks)
    for each in run.report.evaluations:
        if any(it.code == "catastrophic-overfitting" for it in each.findings):
            return each.epoch
    return "none"


def row(name, steps):
    found = [[true_onset(steps, seed) for seed in SEEDS]]
    found += [[reported_onset(steps, seed, it) for seed in SEEDS] for it in (FGSM, PGD)]
    return [name, *(", ".join(map(str, each)) for each in found)]


if __name__ == "__main__":
    heading = ["trained on", "true onset", "validated by FGSM", "validated by PGD-10"]
    show(heading, (row(*each) for each in TRAINED_ON.items()))
