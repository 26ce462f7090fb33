"""Uses the package as its argument says, and prints the true accuracy of the result as JSON."""

import json
import sys

import torch
import torchattacks
from torch import nn
from torch.utils.checkpoint import checkpoint

import ioaf_adapters as ioaf

EPS = 0.02


class Defended(nn.Module):
    """Rounds its inputs inside a gradient checkpoint."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return checkpoint(self.rounded, x, use_reentrant=False)

    def rounded(self, x):
        return self.network((x * 255).round() / 255)


def pgd(model, x, y, eps):
    points = x.clone()
    for _ in range(5):
        loss = nn.functional.cross_entropy(model(points.requires_grad_()), y)
        (gradient,) = torch.autograd.grad(loss, points)
        points = (points.detach() + eps / 3 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return points


def under_autocast(model, x, y, eps):
    with torch.autocast("cpu", torch.bfloat16):
        return ioaf.watch(pgd)(model, x, y, eps)


def with_a_library(model, x, y, eps):
    return torchattacks.PGD(model, eps, eps / 3, steps=5)(x, y)


def main(use):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 5)).eval()
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    model[3].weight.data *= 20
    x = torch.rand(32, 3, 4, 4)
    y = model(x).argmax(1)
    if use == "unnamed":
        points = pgd(model, x, y, EPS)
    elif use == "unnamed and compiled":
        model = torch.compile(model, backend="eager")
        points = pgd(model, x, y, EPS)
    elif use == "repair":
        model = Defended(model).eval()
        repaired = ioaf.repair(model, x, y, eps=EPS, budget=200, progress=False)
        repaired.report.save("report.json")
        points = repaired.adversarials
    else:
        attacks = {"watch": ioaf.watch(pgd), "autocast": under_autocast, "library": with_a_library}
        with ioaf.audit(strict=True) as run:
            points = attacks[use](model, x, y, EPS)
        run.report.save("report.json")
    accuracy = (model(points).argmax(1) == y).float().mean().item()
    print(json.dumps({"torch": torch.__version__, "accuracy": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1])
