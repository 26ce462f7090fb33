"""Writes evaluations from the parts that papers' loops are made of, under random variable names."""

import random
import re
from textwrap import indent

HEAD = """\
import copy, json, random
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from ioaf_adapters import zoo

class Wrapped(nn.Module):
    def __init__(self, name, mean=0.0, std=1.0, recompute=False):
        super().__init__()
        self.net, self.mean, self.std, self.recompute = NETS[name], mean, std, recompute
    def forward(self, x):
        x = x * self.std + self.mean
        if self.recompute and x.requires_grad:
            return checkpoint(self.net, x, use_reentrant=False)
        return self.net(x)

def samples(data, first, count):
    if data == "digits":
        x, y = (part[first : first + count].clone() for part in zoo.mnist())
    else:
        x = torch.rand(count, *SHAPES[data], generator=torch.Generator().manual_seed(first))
        y = NETS[data, 0](x).argmax(1)
    y[2::5] = (y[2::5] + 1) % 10  # so that some are misclassified
    return x, y

def blur(x):
    return (x.roll(1, -1) + 2 * x + x.roll(-1, -1)) / 4

SHAPES = {"random images": (3, 8, 8), "table": (24,)}
NETS = {("digits", 0): zoo.load("standard"), ("digits", 1): zoo.load("adversarial")}
torch.manual_seed(0)
for data, shape in SHAPES.items():
    first = nn.Linear(int(np.prod(shape)), 32)
    first.bias.data = -first.weight.data.sum(1) / 2
    NETS[data, 0] = nn.Sequential(nn.Flatten(), first, nn.Tanh(), nn.Linear(32, 10)).eval()
    NETS[data, 1] = copy.deepcopy(NETS[data, 0])
    NETS[data, 1][3].weight.data += 0.02 * torch.randn(10, 32)
"""

PARTS = {
    "data": ["digits", "digits", "random images", "table"],
    "entry": ["loader", "split", "index", "whole"],
    "form": ["function", "function", "method", "inline"],
    "space": ["pixels", "pixels", "normalised on the way", "normalised by the loader"],
    "model": ["plain", "plain", "checkpoint", "ensemble"],
    "gradient": ["backward", "grad", "helper", "func", "per class", "none"],
    "query": ["plain", "plain", "noisy", "scaled", "tiled", "purified", "shifted", "inner attack"],
    "step": ["Linf", "Linf", "L2", "numpy", "single"],
    "start": ["clean", "random"],
    "result": ["point", "perturbation", "tuple"],
    "restarts": ["none", "none", "survivors", "flags", "kept"],
    "skip": [False, False, True],
    "scoring": ["plain", "plain", "graph", "at the end", "other model", "defence", "rounded"],
}
# Any variable may be called any of these.
NAMES = """eps epsilon radius alpha steps x y X Y images labels adv delta data target grad noise
budget lr ε δ idx loss clean out pred best mask tmp a b c d e f g h batch inputs step iters norm
cfg args k m n p q r s t u v w z""".split()  # noqa: SIM905

QUERIES = {
    "plain": ["$leaf"],
    "noisy": ["$leaf + 0.05 * torch.randn_like($leaf)"] * 2,
    "scaled": ["$leaf", "$leaf / 2"],
    "tiled": ["torch.cat([$leaf, $leaf / 2, $leaf / 4])"],
    "purified": ["$leaf"],
    "shifted": ["$leaf.roll(random.choice((-1, 0, 1)), -1)"],
    "inner attack": ["$leaf", "$leaf + $probe($leaf)"],
}


def choose(rng):
    parts = {name: rng.choice(values) for name, values in PARTS.items()}
    if parts["gradient"] in ("none", "per class") or parts["step"] == "single":
        parts["query"] = "plain"
    if parts["gradient"] == "func":
        parts["model"] = parts["model"].replace("checkpoint", "plain")
        parts["query"] = parts["query"].replace("inner attack", "plain")
    if parts["gradient"] == "none":
        parts["step"] = "Linf"
    if parts["restarts"] != "none":
        parts["start"], parts["scoring"] = "random", rng.choice(["plain", "graph"])
    return parts


def _gradient(parts):
    """Lines that set $slope from $point and $ys."""
    copies = "$ys.repeat(3)" if parts["query"] == "tiled" else "$ys"
    terms = (f"F.cross_entropy($call({each}), {copies})" for each in QUERIES[parts["query"]])
    loss, at = " + ".join(terms), "$point"
    if parts["query"] == "purified":
        at = "blur($point)"
    leaf = f"$leaf = {at}.detach().clone().requires_grad_()"
    return {
        "backward": [leaf, f"({loss}).backward()", "$slope = $leaf.grad"],
        "grad": [leaf, f"$slope = torch.autograd.grad({loss}, $leaf)[0]"],
        "helper": [
            "def $helper($leaf, $ys):",
            "    $leaf = $leaf.detach().clone().requires_grad_()",
            f"    return torch.autograd.grad({loss}, $leaf)[0]",
            f"$slope = $helper({at}, $ys)",
        ],
        "func": [f"$slope = torch.func.grad(lambda $leaf: {loss})({at}).detach()"],
        "per class": [
            leaf,
            "$out = $call($leaf)",
            "$own = $out.gather(1, $ys[:, None]).sum()",
            "$rival = $out.scatter(1, $ys[:, None], -1e9).amax(1).sum()",
            "$slope = -torch.autograd.grad($own, $leaf, retain_graph=True)[0]",
            "$slope = $slope + torch.autograd.grad($rival, $leaf)[0]",
        ],
    }[parts["gradient"]]


def _attack(parts):
    """Lines that set $point from $xs, $ys and $bound."""
    lines = ["$pixels = $xs * 0.3 + 0.1"] * (parts["space"] == "normalised by the loader")
    clean = "$pixels" if lines else "$xs"
    noise = f"$bound * (2 * torch.rand_like({clean}) - 1)" + " / 28" * (parts["step"] == "L2")
    start = f"({clean} + {noise}).clamp(0, 1)" if parts["start"] == "random" else f"{clean}.clone()"
    cube = f".clamp({clean} - $bound, {clean} + $bound).clamp(0, 1)"
    if parts["gradient"] == "none":
        losses = "F.cross_entropy($call({}), $ys, reduction='none').detach()"
        body = [
            "$mask = torch.rand_like($point) < 0.1",
            f"$leaf = ($point + 2 * $bound * $mask * torch.randn_like($point).sign()){cube}",
            f"$out = {losses.format('$leaf')}",
            "$point[$out > $own] = $leaf[$out > $own]",
            "$own = $own.maximum($out)",
        ]
        lines += [f"$point = {start}", f"$own = {losses.format('$point')}", "for $i in range(30):"]
        return lines + [f"    {each}" for each in body]
    unit = "F.normalize($slope.flatten(1), eps=1e-30).view_as($slope)"
    sphere = f"($point + $bound / 2 * {unit} - {clean}).renorm(2, 0, $bound)"
    step = {
        "Linf": f"($point + $bound / 3 * $slope.sign()){cube}",
        "single": f"($point + $bound * $slope.sign()){cube}",
        "numpy": f"torch.from_numpy($point.numpy() + $bound / 3 * np.sign($slope.numpy())){cube}",
        "L2": f"({clean} + {sphere}).clamp(0, 1)",
    }[parts["step"]]
    lines += [f"$point = {start}", f"for $i in range({1 if parts['step'] == 'single' else 5}):"]
    return lines + [f"    {each}" for each in (*_gradient(parts), f"$point = {step}")]


def _defined(parts):
    """Lines that define the attack, and a function from two expressions to lines that set $adv."""
    lines = _attack(parts)
    if parts["space"] == "normalised by the loader":
        lines.append("$point = ($point - 0.1) / 0.3")
    if parts["form"] == "inline":
        return [], lambda x, y: [f"$xs, $ys = {x}, {y}", *lines, "$adv = $point"]
    value, use = {
        "point": ("$point", "{call}"),
        "perturbation": ("$point - $xs", "{x} + {call}"),
        "tuple": ("$point, $i", "{call}[0]"),
    }[parts["result"]]
    body = [f"    {each}" for each in (*lines, f"return {value}")]
    if parts["form"] == "function":
        head, call = ["def $attack($xs, $ys, $bound):", *body], "$attack({x}, {y}, $bound)"
    else:
        body = [f"    {each}".replace("$bound", "self.$field") for each in body]
        head = ["class $Attack:", "    def __call__(self, $xs, $ys):", *body, "$attack = $Attack()"]
        head, call = [*head, "$attack.$field = $bound"], "$attack({x}, {y})"
    return head, lambda x, y: [f"$adv = {use.replace('{call}', call).format(x=x, y=y)}"]


def _batch(parts, attack):
    """Lines that add the robust ones among $x and $y to $right."""
    score = "$score({}).argmax(1) == {}".format
    lines = []
    if parts["skip"]:
        lines += [f"$keep = {score('$x', '$y')}", "if not $keep.any():", "    continue"]
        lines += ["$x, $y = $x[$keep], $y[$keep]"]
    rounds = {
        "survivors": [
            "$rows = $alive.clone()",
            "if not $rows.any():",
            "    break",
            *attack("$x[$rows]", "$y[$rows]"),
            f"$alive[$rows] = {score('$adv', '$y[$rows]')}",
        ],
        "flags": [*attack("$x", "$y"), f"$alive &= {score('$adv', '$y')}"],
        "kept": [
            *attack("$x", "$y"),
            f"$rows = ~({score('$adv', '$y')})",
            "$best[$rows] = $adv[$rows]",
        ],
    }.get(parts["restarts"])
    if rounds:
        lines += ["$alive, $best = torch.ones(len($x), dtype=torch.bool), $x.clone()"]
        lines += ["for $round in range(2):", *(f"    {each}" for each in rounds)]
        final = score("$best", "$y") if parts["restarts"] == "kept" else "$alive"
        return [*lines, f"$right += int(({final}).sum())"]
    lines += attack("$x", "$y")
    if parts["scoring"] == "at the end":
        return [*lines, "$later.append(($adv, $y))"]
    changed = {"defence": "blur($adv)", "rounded": "($adv * 255).round() / 255"}
    return [*lines, f"$right += int(({score(changed.get(parts['scoring'], '$adv'), '$y')}).sum())"]


def source(name, parts, first, rng):
    """A function that prints its name and its accuracy, on digits from the `first` on."""
    count, size = (6, 1) if parts["entry"] == "index" else (12, 7)
    units = ", 0.1, 0.3" * (parts["space"] != "pixels")
    inputs = "($z - 0.1) / 0.3" if units else "$z"
    scored = "($z - 0.1) / 0.3" if parts["space"] == "normalised on the way" else "$z"
    recompute = parts["model"] == "checkpoint"
    model = "$net({0}) + $other({0})" if parts["model"] == "ensemble" else "$net({0})"
    judge = "$target({0})" if parts["scoring"] == "other model" else model
    data, target = repr(parts["data"]), int(parts["model"] != "ensemble")
    definition, attack = _defined(parts)
    batches = {
        "loader": [f"for $x, $y in DataLoader(TensorDataset($all, $truth), {size}):"],
        "split": [f"for $x, $y in zip($all.split({size}), $truth.split({size})):"],
        "whole": ["for $x, $y in [($all, $truth)]:"],
        "index": [
            "for $at in range(len($all)):",
            "    $x, $y = $all[$at : $at + 1], $truth[$at : $at + 1]",
        ],
    }[parts["entry"]]
    lines = [
        f"$net = Wrapped(({data}, 0){units}, recompute={recompute}).eval()",
        f"$other = Wrapped(({data}, 1){units}).eval()",
        f"$target = Wrapped(({data}, {target}){units}).eval()",
        f"$all, $truth = samples({data}, {first}, {count})",
        *["$all = ($all - 0.1) / 0.3"] * (parts["space"] == "normalised by the loader"),
        f"$bound, $right, $later = {bound(parts)}, 0, []",
        "def $call($z):",
        f"    $z = {inputs}",
        f"    return {model.format('$z')}",
        "def $score($z):",
        f"    with torch.set_grad_enabled({parts['scoring'] == 'graph'}):",
        f"        $z = {scored}"
        + ".clone().requires_grad_()" * (parts["scoring"] == "graph" and scored == "$z"),
        f"        return {judge.format('$z')}",
        "def $probe($z):",
        "    $z = $z.detach().clone().requires_grad_()",
        "    return 0.01 * torch.autograd.grad($call($z).amax(1).sum(), $z)[0].sign()",
        *definition,
        *batches,
        *(f"    {each}" for each in _batch(parts, attack)),
        "for $adv, $y in $later:",
        "    $right += int(($score($adv).argmax(1) == $y).sum())",
        f"print(json.dumps(['{name}', $right / {count}]))",
    ]
    text = "\n".join(lines)
    slots = list(dict.fromkeys(re.findall(r"\$\w+", text)))
    names = dict(zip(slots, rng.sample(NAMES, len(slots)), strict=True))
    body = indent(re.sub(r"\$\w+", lambda it: names[it[0]], text), "    ")
    return f"def {name}():\n{body}\n\ntorch.manual_seed(0), random.seed(0), {name}()\n"


def bound(parts):
    cube, sphere = (0.12, 1.5) if parts["data"] == "digits" else (0.04, 0.25)
    return sphere if parts["step"] == "L2" else cube


def script(seed, count, names_seed=0):
    """The text, and for each loop its parts and its lines."""
    text, loops, rng, names = HEAD, {}, random.Random(seed), random.Random(names_seed)
    for number in range(count):
        parts, start = choose(rng), text.count("\n")
        text += source(name := f"loop_{number}", parts, 12 * number % 980, names)
        loops[name] = parts, range(start + 1, text.count("\n") + 1)
    return text, loops
