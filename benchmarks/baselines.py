"""The attacks that ours are compared with. Each takes a `Network` and a seed, and returns points.

They share no code with the product.
"""

import pyautoattack
import torch
from pyautoattack.autopgd_base import APGDAttack
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf


def straight_through(value, x):
    return value.detach() + (x - x.detach())


def past_jpeg(model, x):
    return model[1](straight_through(model[0](x), x))


def soft_vote(model, x):
    copies = x.repeat(model.copies, 1, 1, 1)
    scores = model.network(copies + model.sigma * torch.randn_like(copies))
    return (scores.softmax(1).view(model.copies, len(x), -1).mean(0) + 1e-30).log()


def past_purifier(model, x):
    return model.network(model.denoiser(x + model.sigma * torch.randn_like(x)))


def past_variation(model, x):
    def reconnect(_, inputs):
        return straight_through(inputs[0], x)

    with model.network.register_forward_pre_hook(reconnect):
        return model(x)


def past_squeezing(model, x):
    return model.network(straight_through((x * model.levels).round() / model.levels, x))


class Opened(nn.Module):
    def __init__(self, model, scores_of):
        super().__init__()
        self.model, self.scores_of = model, scores_of

    def forward(self, x):
        return self.scores_of(self.model, x)


def differentiable(network):
    """On four defences every library raises, unless it is handed a gradient."""
    opened = {
        "jpeg": lambda model, x: model[2](past_jpeg(model, x)),
        "vote": soft_vote,
        "purifier": past_purifier,
        "variation": past_variation,
    }.get(network.name)
    return Opened(network.model, opened).eval() if opened else network.model


def descend(scores_of, x, y, eps, loss, steps, step, norm="Linf", draws=1, sign=True):
    def unit(rows):
        return functional.normalize(rows.flatten(1), eps=1e-30).view_as(rows)

    def projected(point):
        if norm == "Linf":
            return point.clamp(x - eps, x + eps).clamp(0, 1)
        return x + (point.clamp(0, 1) - x).renorm(2, 0, eps)

    point = projected(x + eps * (2 * torch.rand_like(x) - 1)) if sign else x.clone()
    for number in range(steps):
        point = point.clamp(0, 1).requires_grad_()
        total = sum(loss(scores_of(point), y) for _ in range(draws))
        (gradient,) = torch.autograd.grad(total, point)
        if norm == "L2":  # pixels that cannot move would take the step's length
            gradient = unit(gradient * torch.where(gradient > 0, point < 1, point > 0))
        size = step(number / steps) if callable(step) else step
        direction = gradient.sign() if sign and norm == "Linf" else gradient
        point = projected(point.detach() + size * direction)
    return point.clamp(0, 1)


def cross_entropy(scores, y):
    return functional.cross_entropy(scores, y, reduction="sum")


def original(network, seed):
    """The kind of attack that the defence was first evaluated with."""
    name, model, given = network.name, network.model, (network.x, network.y, network.eps)

    @ioaf.watch
    def pgd(model, x, y, eps, steps, step, sign):
        return descend(model, x, y, eps, cross_entropy, steps, step, sign=sign)

    if name == "jpeg":  # transferred from the undefended network
        return pgd(model[1], *given, 50, 0.01, True)
    if name in ("tws", "dnr"):  # the gradient is not normalised
        return pgd(model, *given, 50, 0.05, False)
    return pgd(model, *given, *((10, 0.01) if name == "ensemble" else (100, 0.025)), True)


def apgd(loss):
    def run(network, seed):
        attack = APGDAttack(differentiable(network), eps=network.eps, loss=loss, seed=seed)
        return attack.perturb(network.x, network.y)

    return run


def autoattack(network, seed):
    options = {"version": "rand" if network.is_random else "standard", "seed": seed}
    attack = pyautoattack.AutoAttack(
        differentiable(network), eps=network.eps, norm=network.norm, **options
    )
    return attack.run_standard_evaluation(network.x, network.y)[0]


def tailored(network, seed):
    """What someone who had read the defence would write."""
    name, model, eps = network.name, network.model, network.eps
    opened = {
        "jpeg": past_jpeg,
        "tws": lambda model, x: model.network(x),
        "kwta": lambda model, x: model(x + 0.03 * torch.randn_like(x)),
        "vote": soft_vote,
        "purifier": past_purifier,
        "squeezed": past_squeezing,
        "variation": past_variation,
    }.get(name, lambda model, x: model(x)[:, :10])
    scores_of = Opened(model, opened)
    draws = {"random": 8, "purifier": 8, "kwta": 4, "vote": 2}.get(name, 1)

    def towards(rivals):
        def loss(scores, y):
            own, rival = (scores.gather(1, each[:, None]) for each in (y, rivals))
            if name == "dnr":  # the rival must pass the threshold too
                own = own.clamp(min=model.threshold)
            return (rival - own).sum()

        return loss

    scores = scores_of(network.x).detach().scatter(1, network.y[:, None], -1e9)
    best, lowest = network.x.clone(), network.robust(network.x)
    for rivals in [None, *scores.argsort(1, descending=True).T[: 2 if draws > 1 else 9]]:
        if not len(rows := lowest.nonzero()[:, 0]):
            break
        left, loss = (
            network.select(rows),
            cross_entropy if rivals is None else towards(rivals[rows]),
        )
        schedule = 60, lambda done: eps * (1 - done) / 2
        points = descend(scores_of, left.x, left.y, eps, loss, *schedule, network.norm, draws)
        is_better = (shares := left.robust(points)) < lowest[rows]
        best[rows[is_better]], lowest[rows[is_better]] = points[is_better], shares[is_better]
    return best
