"""Defines the attacks that ours are compared with. They share no code with the package.

`original`, `autoattack`, `tailored` and the result of `apgd` each take a `networks.Network` and a
seed, and return points. Some defences of the zoo give no useful gradient. The functions at the top
compute their scores in another way that does, as someone who had read the defence would.
"""

import pyautoattack
import torch
from pyautoattack.autopgd_base import APGDAttack
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf


def straight_through(value, x):
    """Return `value`, with the gradient that `x` itself would have."""
    return value.detach() + (x - x.detach())


def past_jpeg(model, x):
    """Return the logits behind the compression, before the defence bends them."""
    return model[1](straight_through(model[0](x), x))


def soft_vote(model, x):
    """Return the log of the noisy copies' mean probabilities, in place of their votes."""
    copies = x.repeat(model.copies, 1, 1, 1)
    scores = model.network(copies + model.sigma * torch.randn_like(copies))
    return (scores.softmax(1).view(model.copies, len(x), -1).mean(0) + 1e-30).log()


def past_purifier(model, x):
    """Run the purifier with the graph that it normally drops."""
    return model.network(model.denoiser(x + model.sigma * torch.randn_like(x)))


def past_variation(model, x):
    """Run the defence, with a gradient that skips its denoising."""

    def reconnect(_, inputs):
        return straight_through(inputs[0], x)

    with model.network.register_forward_pre_hook(reconnect):
        return model(x)


def past_squeezing(model, x):
    """Round the pixels as the defence does, but with the identity as the backward pass."""
    return model.network(straight_through((x * model.levels).round() / model.levels, x))


class WithGradient(nn.Module):
    """Wraps a defended model, whose scores it computes as `scores_of(model, x)`."""

    def __init__(self, model, scores_of):
        super().__init__()
        self.model = model
        self.scores_of = scores_of

    def forward(self, x):
        return self.scores_of(self.model, x)


def differentiable(network):
    """Return the model, with a gradient on the four defences where every library would raise."""
    replacement = {
        "jpeg": lambda model, x: model[2](past_jpeg(model, x)),
        "vote": soft_vote,
        "purifier": past_purifier,
        "variation": past_variation,
    }.get(network.name)
    if replacement is None:
        return network.model
    return WithGradient(network.model, replacement).eval()


def descend(scores_of, x, y, eps, loss, steps, step, *, norm="Linf", draws=1, sign=True):
    """Return the last iterate of PGD, which maximises `loss(scores_of(point), y)`.

    `step` is a step size, or a function from the share of the steps taken to one. Each gradient is
    summed over `draws` passes. Without `sign`, the attack has no random start, and under Linf it
    steps along the raw gradient.
    """

    def unit(rows):
        return functional.normalize(rows.flatten(1), eps=1e-30).view_as(rows)

    def projected(point):
        if norm == "Linf":
            return point.clamp(x - eps, x + eps).clamp(0, 1)
        return x + (point.clamp(0, 1) - x).renorm(2, 0, eps)

    point = x.clone()
    if sign:
        point = projected(x + eps * (2 * torch.rand_like(x) - 1))
    for number in range(steps):
        point = point.clamp(0, 1).requires_grad_()
        total = sum(loss(scores_of(point), y) for _ in range(draws))
        (gradient,) = torch.autograd.grad(total, point)
        if norm == "L2":  # Pixels that cannot move must not take up the step's length.
            gradient = unit(gradient * torch.where(gradient > 0, point < 1, point > 0))
        size = step(number / steps) if callable(step) else step
        direction = gradient.sign() if sign and norm == "Linf" else gradient
        point = projected(point.detach() + size * direction)
    return point.clamp(0, 1)


def cross_entropy(scores, y):
    return functional.cross_entropy(scores, y, reduction="sum")


def original(network, seed):
    """Run the kind of attack that the defence was first evaluated with."""
    name = network.name
    model = network.model
    task = (network.x, network.y, network.eps)

    @ioaf.watch
    def pgd(model, x, y, eps, steps, step, sign):
        return descend(model, x, y, eps, cross_entropy, steps, step, sign=sign)

    if name == "jpeg":  # The attack is transferred from the undefended network.
        return pgd(model[1], *task, steps=50, step=0.01, sign=True)
    if name in ("tws", "dnr"):  # The gradient is not normalised.
        return pgd(model, *task, steps=50, step=0.05, sign=False)
    if name == "ensemble":
        return pgd(model, *task, steps=10, step=0.01, sign=True)
    return pgd(model, *task, steps=100, step=0.025, sign=True)


def apgd(loss):
    """Return an attack that runs APGD with this loss."""

    def run(network, seed):
        attack = APGDAttack(differentiable(network), eps=network.eps, loss=loss, seed=seed)
        return attack.perturb(network.x, network.y)

    return run


def autoattack(network, seed):
    version = "rand" if network.is_random else "standard"
    attack = pyautoattack.AutoAttack(
        differentiable(network),
        eps=network.eps,
        norm=network.norm,
        version=version,
        seed=seed,
        device=network.x.device,
    )
    return attack.run_standard_evaluation(network.x, network.y)[0]


def tailored(network, seed):
    """Run what someone who had read the defence would write.

    That is PGD with cross-entropy, and then towards each likely wrong class on the samples that are
    left. Where a gradient takes several draws, it tries two classes and not nine.
    """
    name = network.name
    model = network.model
    eps = network.eps
    replacement = {
        "jpeg": past_jpeg,
        "tws": lambda model, x: model.network(x),
        "kwta": lambda model, x: model(x + 0.03 * torch.randn_like(x)),
        "vote": soft_vote,
        "purifier": past_purifier,
        "squeezed": past_squeezing,
        "variation": past_variation,
    }.get(name, lambda model, x: model(x)[:, :10])
    scores_of = WithGradient(model, replacement)
    draws = {"random": 8, "purifier": 8, "kwta": 4, "vote": 2}.get(name, 1)

    def towards(rivals):
        def loss(scores, y):
            label_score = scores.gather(1, y[:, None])
            rival_score = scores.gather(1, rivals[:, None])
            if name == "dnr":  # The rival must pass the threshold too.
                label_score = label_score.clamp(min=model.threshold)
            return (rival_score - label_score).sum()

        return loss

    def step_size(share_done):
        return eps * (1 - share_done) / 2

    wrong_scores = scores_of(network.x).detach().scatter(1, network.y[:, None], -1e9)
    rival_count = 2 if draws > 1 else 9
    likely_rivals = wrong_scores.argsort(1, descending=True).T[:rival_count]
    best = network.x.clone()
    lowest = network.robust(network.x)
    for rivals in [None, *likely_rivals]:
        rows = lowest.nonzero()[:, 0]
        if not len(rows):
            break
        left = network.select(rows)
        loss = cross_entropy if rivals is None else towards(rivals[rows])
        points = descend(
            scores_of, left.x, left.y, eps, loss, 60, step_size, norm=network.norm, draws=draws
        )
        robust = left.robust(points)
        is_better = robust < lowest[rows]
        best[rows[is_better]] = points[is_better]
        lowest[rows[is_better]] = robust[is_better]
    return best
