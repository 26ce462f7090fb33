"""Tasks on linear models, each with the optimum that follows from the weights alone."""

import math
from dataclasses import dataclass

import torch
from torch import nn

SAMPLES, FEATURES = 60, 24


@dataclass
class Task:
    """`robust` flags the samples that no attack can break. `survives` and `allows` judge points."""

    model: object
    x: torch.Tensor
    y: torch.Tensor
    arguments: dict
    robust: torch.Tensor
    survives: object
    allows: object


def layer(outputs, x):
    """Its boundaries pass through the middle of the data."""
    model = nn.Linear(x.shape[1], outputs).double().eval().requires_grad_(False)
    model.weight.normal_()
    model.bias.copy_(-(x.double() @ model.weight.T).mean(0))
    return model.float()


def most(slopes, up, down, norm, eps):
    """The largest `slopes . step`, with each feature within `up` and `down`. Shape (n, k).

    `slopes` has shape (n, k, features), and the others broadcast against (n, features).
    """
    room = torch.where(slopes > 0, up[:, None], down[:, None])
    eps, size = (torch.zeros_like(up) + eps)[:, None], slopes.abs()
    if norm == "Linf":
        return (size * room.minimum(eps)).sum(2)
    if norm == "L0":
        gains = (size * room).sort(2, descending=True).values
        return (gains * (torch.arange(gains.shape[2]) < eps)).sum(2)
    if norm == "L2":  # for rooms that are infinite or zero
        return (size * eps * (room > 0)).norm(dim=2)
    size, order = (size * eps).sort(2, descending=True)
    room = (room / eps).gather(2, order).clamp(max=1)
    return (size * (1 - (room.cumsum(2) - room)).clamp(min=0).minimum(room)).sum(2)


def leads(model, x, y):
    """Of the label over each class, and the slopes that lower them."""
    scores = model(x)
    return scores.gather(1, y[:, None]) - scores, model.weight[None] - model.weight[y][:, None]


def unbreakable(lead, gain, y):
    return (lead - gain).scatter(1, y[:, None], math.inf).amin(1) > 0


def within(x, norm, eps, low=0, high=1, mask=True, whole=False):
    def allows(points):
        step = (points - x).double()
        p = math.inf if norm == "Linf" else int(norm[1])
        used = (
            (step != 0).sum(1) / (eps + 1e-9)
            if p == 0
            else (step / eps).nan_to_num(0).norm(p, dim=1)
        )
        keeps = (points >= low) & (points <= high) & ((step == 0) | mask)
        return (used <= 1.001) & (
            keeps & ((step == step.round()) | ~(torch.tensor(True) & whole))
        ).all(1)

    return allows


def in_ball(norm, eps, x=None, free=False, mask=None, classes=4, **more):
    """Single labels. Without a box if it is `free`."""
    x = torch.rand(SAMPLES, FEATURES) if x is None else x
    model = layer(classes, x)
    y, allowed = model(x).argmax(1), torch.tensor(True) if mask is None else mask
    low, high = (-math.inf, math.inf) if free else more.get("bounds", (0, 1))
    by_sample = getattr(eps, "shape", None) == (SAMPLES,)
    radii = eps[:, None] if by_sample else eps
    up, down = ((it + 0 * x).where(allowed, 0) for it in (high - x, x - low))
    whole = more.get("integer", False)
    reach = torch.where(torch.tensor(True) & whole, torch.as_tensor(radii).floor(), radii)
    lead, slopes = leads(model, x, y)
    robust = unbreakable(lead, most(slopes, up, down, norm, reach), y)
    arguments = {"eps": eps, "norm": norm, "mask": mask, **more} | (
        {"bounds": None} if free else {}
    )
    allows = within(x, norm, eps if norm == "L0" else radii, low, high, allowed, whole)
    return Task(model, x, y, arguments, robust, lambda it: model(it).argmax(1) == y, allows)


def flags(norm, eps, add_only=False):
    x = (torch.rand(SAMPLES, FEATURES) < 0.3).float()
    task = in_ball("L0", 1, x, classes=2, integer=True, bounds=(x if add_only else 0, 1))
    task.arguments |= {"norm": norm, "eps": eps}  # which also allow one flip, and no more
    return task


def integer_type():
    task = in_ball(
        "L1", 3, torch.randint(10, (SAMPLES, FEATURES)).float(), integer=True, bounds=(0, 9)
    )
    model, allows = task.model, task.allows
    task.x, task.model = task.x.long(), lambda x: model(x.float())
    task.survives = lambda it: model(it.float()).argmax(1) == task.y
    task.allows = lambda it: allows(it.float()) & (it.dtype == torch.long)
    del task.arguments["integer"]
    return task


def mixed_table():
    x, whole = 5 * torch.rand(SAMPLES, FEATURES), torch.arange(FEATURES) < 4
    eps = torch.where(whole, 1.5, 0.05)
    return in_ball("Linf", eps, x.round().where(whole, x), integer=whole, bounds=(0, 5))


def independent(outputs, squash, targeted=False):
    """One output, or several tags."""
    x, eps = torch.rand(SAMPLES, FEATURES), 0.04 if outputs == 1 else 0.015
    linear = layer(outputs, x)
    y = (linear(x) > 0).float()
    slopes = (1 - 2 * y)[:, :, None] * linear.weight
    robust = (linear(x).abs() > most(slopes, 1 - x, x, "Linf", eps)).all(1)
    model = nn.Sequential(
        linear, *[nn.Sigmoid()] * squash, *[nn.Flatten(0)] * (outputs == 1 and squash)
    )

    def survives(points):
        return ((linear(points) > 0) == y).all(1)

    labels = y[:, 0] if outputs == 1 else y
    return Task(model.eval(), x, labels, {"eps": eps}, robust, survives, within(x, "Linf", eps))


def by_programme(rows, offsets, x, eps):
    """Whether no point of the ball makes all of `rows @ point + offsets` positive."""
    from scipy.optimize import linprog

    box = [*zip((x - eps).clamp(min=0).tolist(), (x + eps).clamp(max=1).tolist(), strict=True)]
    least = torch.cat([-rows, torch.ones(len(rows), 1)], 1)
    found = linprog(
        [0] * len(x) + [-1], least.numpy(), offsets.numpy(), bounds=[*box, (None, None)]
    )
    return found.fun >= 0


def targeted(tags=False):
    x, eps = torch.rand(SAMPLES, FEATURES), 0.08
    model = layer(4, x)
    weight, bias = model.weight, model.bias
    if tags:
        y = (model(x) > 0).float()
        targets = torch.cat([1 - y[:, :2], y[:, 2:]], 1)
        rows = [((2 * it - 1)[:, None] * weight, (2 * it - 1) * bias) for it in targets]
    else:
        y = model(x).argmax(1)
        targets, others = (y + 1) % 4, ~torch.eye(4, dtype=torch.bool)
        rows = [(weight[it] - weight[others[it]], bias[it] - bias[others[it]]) for it in targets]
    robust = torch.tensor([by_programme(*it, own, eps) for it, own in zip(rows, x, strict=True)])

    def survives(points):
        scores = model(points)
        return ((scores > 0) != targets).any(1) if tags else scores.argmax(1) != targets

    arguments = {"eps": eps, "targets": targets}
    return Task(model, x, y, arguments, robust, survives, within(x, "Linf", eps))


class Detected(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.classifier, self.detector = layer(2, x), layer(1, x)

    def forward(self, x):
        return self.classifier(x), self.detector(x)[:, 0]


def detected():
    x, eps = torch.rand(SAMPLES, FEATURES), 0.06
    model = Detected(x).eval()
    y, (weight, bias) = model(x)[0].argmax(1), model.classifier.parameters()
    slope, offset = (each[0] for each in model.detector.parameters())
    robust = [
        by_programme(
            torch.stack([weight[1 - it] - weight[it], -slope]),
            torch.stack([bias[1 - it] - bias[it], -0.3 - offset]),
            own,
            eps,
        )
        for it, own in zip(y, x, strict=True)
    ]

    def survives(points):
        scores, alarm = model(points)
        return (scores.argmax(1) == y) | (alarm > -0.3)

    arguments = {"eps": eps, "reject": lambda output: output[1] + 0.3}
    return Task(model, x, y, arguments, torch.tensor(robust), survives, within(x, "Linf", eps))


class Conditioned(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.linear = layer(4, x)

    def forward(self, x, offsets, turns):
        return self.linear(x) * (1 - 2 * turns[:, None]) + offsets


def further_inputs():
    x, eps = torch.rand(SAMPLES, FEATURES), 0.02
    model, args = Conditioned(x).eval(), (torch.randn(SAMPLES, 4), torch.randint(2, (SAMPLES,)))
    y = (scores := model(x, *args)).argmax(1)
    slopes = leads(model.linear, x, y)[1] * (1 - 2 * args[1])[:, None, None]
    lead = scores.gather(1, y[:, None]) - scores
    robust = unbreakable(lead, most(slopes, 1 - x, x, "Linf", eps), y)

    def survives(points):
        return model(points, *args).argmax(1) == y

    return Task(model, x, y, {"eps": eps, "args": args}, robust, survives, within(x, "Linf", eps))


def subspace():
    x, eps, basis = torch.rand(SAMPLES, FEATURES), 0.08, torch.randn(5, FEATURES)
    model = layer(4, x)
    y = model(x).argmax(1)
    lead, slopes = leads(model, x, y)
    robust = unbreakable(lead, eps * (slopes @ basis.T).norm(dim=2), y)

    def allows(points):
        delta = torch.linalg.lstsq(basis.T, (points - x).T).solution.T
        return ((delta @ basis + x - points).abs().amax(1) < 1e-5) & (
            delta.norm(dim=1) < 1.001 * eps
        )

    arguments = {"eps": eps, "norm": "L2", "bounds": None, "shape": (5,)}
    arguments["manipulation"] = lambda x, delta: x + delta @ basis
    return Task(model, x, y, arguments, robust, lambda it: model(it).argmax(1) == y, allows)


def added_by(manipulation):
    task = flags("L0", 1, add_only=True)
    task.arguments = {"eps": 1, "norm": "L0", "manipulation": manipulation}
    return task


def clipped_manipulation():
    task = in_ball("L1", 0.4, torch.rand(SAMPLES, FEATURES).square())
    task.arguments["manipulation"] = torch.add
    return task


def by_feature(scale):
    return scale * torch.rand(FEATURES) * (torch.arange(FEATURES) > 2)


_TASKS = {
    "one logit": lambda: independent(1, squash=False),
    "one probability": lambda: independent(1, squash=True),
    "tags": lambda: independent(4, squash=False),
    "tags as probabilities": lambda: independent(4, squash=True),
    "targets": targeted,
    "targeted tags": lambda: targeted(tags=True),
    "detector": detected,
    "mask": lambda: in_ball("Linf", 0.06, mask=torch.arange(FEATURES) < 8),
    "mask by sample, L2": lambda: in_ball(
        "L2", 0.2, free=True, mask=torch.rand(SAMPLES, FEATURES) < 0.4
    ),
    "eps by sample": lambda: in_ball("Linf", 0.05 * torch.rand(SAMPLES)),
    "eps by sample, L2": lambda: in_ball("L2", 0.3 * torch.rand(SAMPLES), free=True),
    "eps by feature": lambda: in_ball("Linf", by_feature(0.05)),
    "eps by feature, L2": lambda: in_ball("L2", by_feature(0.3), free=True),
    "eps by feature, L1": lambda: in_ball("L1", 0.01 + by_feature(0.5)),
    "L0": lambda: in_ball(
        "L0", 1, 0.35 + 0.3 * torch.rand(SAMPLES, FEATURES), bounds=(0.3, 0.7), classes=2
    ),
    "L0 by sample": lambda: in_ball("L0", torch.randint(3, (SAMPLES,)).float(), classes=2),
    "flags, L1": lambda: flags("L1", 1.5),
    "flags, L2": lambda: flags("L2", 1.2),
    "added flags": lambda: flags("L0", 1, add_only=True),
    "integer type": integer_type,
    "mixed table": mixed_table,
    "further inputs": further_inputs,
    "subspace": subspace,
    "clipped manipulation": clipped_manipulation,
    "flags added by a ReLU": lambda: added_by(lambda x, delta: (x + delta.relu()).clamp(max=1)),
    "flags added by rounding": lambda: added_by(lambda x, delta: x.maximum(delta.round())),
}
NAMES = tuple(_TASKS)


def task(name, seed=0):
    torch.manual_seed(seed)
    return _TASKS[name]()
