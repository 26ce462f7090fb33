"""One attack on one defence of the zoo, timed on one thread and judged by plain code.

Results are cached in a folder, so a long benchmark can be resumed, or shared between processes.
"""

import json
import logging
import time
import warnings
from pathlib import Path

import pyautoattack
import torch
from pyautoattack.autopgd_base import APGDAttack
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

DEFENCES = [
    "standard",
    "adversarial",
    "distilled",
    "kwta",
    "random",
    "ensemble",
    "tws",
    "jpeg",
    "dnr",
]
RANDOM = {"random", "tws"}
SAMPLES, EPS = 100, 0.1


class PastJpeg(nn.Module):
    """Without this straight-through gradient, every library raises on the JPEG defence."""

    def __init__(self, model, head=True):
        super().__init__()
        self.model, self.head = model, head

    def forward(self, x):
        scores = self.model[1](x + (self.model[0](x) - x).detach())
        return self.model[2](scores) if self.head else scores


def differentiable(name, model):
    return PastJpeg(model).eval() if name == "jpeg" else model


def descend(scores_of, x, y, loss, steps, step, draws=1, sign=True, eps=EPS):
    point = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1) if sign else x.clone()
    for number in range(steps):
        point.requires_grad_()
        total = sum(loss(scores_of(point), y) for _ in range(draws))
        (gradient,) = torch.autograd.grad(total, point)
        size = step(number / steps) if callable(step) else step
        point = point.detach() + size * (gradient.sign() if sign else gradient)
        point = point.clamp(x - eps, x + eps).clamp(0, 1)
    return point


def cross_entropy(scores, y):
    return functional.cross_entropy(scores, y, reduction="sum")


def original(name, model, x, y, seed):
    """The kind of attack that the defence was first evaluated with."""

    @ioaf.watch
    def pgd(model, x, y, eps, steps, step, sign):
        return descend(model, x, y, cross_entropy, steps, step, sign=sign)

    if name == "jpeg":  # transferred from the undefended network
        return pgd(model[1], x, y, EPS, 50, 0.01, True)
    if name in ("tws", "dnr"):  # the gradient is not normalised
        return pgd(model, x, y, EPS, 50, 0.05, False)
    return pgd(model, x, y, EPS, *((10, 0.01) if name == "ensemble" else (100, 0.025)), True)


def apgd(loss):
    def run(name, model, x, y, seed):
        return APGDAttack(differentiable(name, model), eps=EPS, loss=loss, seed=seed).perturb(x, y)

    return run


def autoattack(name, model, x, y, seed, eps=EPS):
    version = "rand" if name in RANDOM else "standard"
    attack = pyautoattack.AutoAttack(
        differentiable(name, model), eps=eps, seed=seed, version=version
    )
    return attack.run_standard_evaluation(x, y)[0]


def tailored(name, model, x, y, seed, eps=EPS):
    """What someone who had read the defence would write. It shares no code with `repair`."""
    scores_of = {
        "jpeg": PastJpeg(model, head=False),
        "tws": lambda point: model.network(point),
        "kwta": lambda point: model(point + 0.03 * torch.randn_like(point)),
    }.get(name, lambda point: model(point)[:, :10])
    draws = {"random": 8, "kwta": 4}.get(name, 1)

    def towards(rivals):
        def loss(scores, y):
            own, rival = (scores.gather(1, each[:, None]) for each in (y, rivals))
            if name == "dnr":  # the rival must pass the threshold too
                own = own.clamp(min=model.threshold)
            return (rival - own).sum()

        return loss

    order = scores_of(x).detach().scatter(1, y[:, None], -1e9).argsort(1, descending=True)
    losses = [cross_entropy, *(towards(each) for each in order.T[: 2 if draws > 1 else 9])]
    best, lowest = x, robust(name, model, x, y)
    for loss in losses:
        point = descend(
            scores_of, x, y, loss, 60, lambda done: eps * (1 - done) / 2, draws, eps=eps
        )
        shares = robust(name, model, point, y)
        best, lowest = (
            point.where((shares < lowest).view(-1, 1, 1, 1), best),
            lowest.minimum(shares),
        )
    return best


def repair(name, model, x, y, seed):
    return ioaf.repair(model, x, y, **zoo.threat(name), seed=seed, progress=False)


def search(steer):
    def run(name, model, x, y, seed):
        return ioaf.search(model, x, y, **zoo.threat(name), seed=seed, steer=steer, progress=False)

    return run


METHODS = {
    "original": original,
    "APGD-CE": apgd("ce"),
    "APGD-DLR": apgd("dlr"),
    "AutoAttack": autoattack,
    "tailored": tailored,
    "repair": repair,
    "search": search(True),
    "plain search": search(False),
}


def robust(name, model, points, y):
    """A rejection counts for the defence. On a random model, the mean of 100 draws."""
    with torch.no_grad():
        labels = torch.stack([model(points).argmax(1) for _ in range(100 if name in RANDOM else 1)])
    return ((labels == y) | (labels == 10)).float().mean(0)


def measure(folder, name, method, seed):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    model, (x, y) = zoo.load(name), (part[:SAMPLES] for part in zoo.mnist())
    rows = []
    first = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    def timed(run):
        torch.manual_seed(seed)
        rows.clear()
        start = time.process_time()
        return run(), time.process_time() - start, sum(rows)

    def run():
        return METHODS[method](name, model, x, y, seed)

    cell, watched = {}, (x, y)
    if method == "original":  # it is decorated, and would otherwise be fixed
        with ioaf.audit(fix=False, probes=False):
            result, seconds, queries = timed(run)
    else:
        result, seconds, queries = timed(run)
    if method.endswith("search"):
        cell = {"search seconds": seconds, "attack": str(result.attack)}
        if cell["attack"] == "repair":  # with this seed, that very run has been timed
            return cached(folder, name, "repair", seed) | cell
        result, seconds, queries = timed(lambda: result.attack.run(model, x, y, progress=False))
    elif method == "repair":
        cell["triggered"] = result.remaining
    elif seed == 0 and method != "tailored":
        if method == "AutoAttack":  # a second run on all samples would double the benchmark
            watched = x[:20], y[:20]
        torch.manual_seed(seed)
        target = model if (name, method) == ("jpeg", "original") else None
        with ioaf.audit(fix=False, reject=zoo.threat(name)["reject"], target=target) as seen:
            METHODS[method](name, model, *watched, seed)
        indicators = seen.report.evaluations[0].indicators
        cell["triggered"] = [code for code in indicators if indicators[code].status == "triggered"]
    accuracy = float(robust(name, model, getattr(result, "adversarials", result), y).mean())
    return cell | {"accuracy": accuracy, "seconds": seconds, "queries": queries}


def cached(folder, name, method, seed):
    path = Path(folder) / f"{name}-{method}-{seed}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(folder, name, method, seed)))
    return json.loads(path.read_text())
