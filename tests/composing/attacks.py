"""Writes a loop's attack, which queries `$call` and stays within `$bound` of the clean pixels."""

from .text import indented

# The loss is summed over these inputs.
QUERIES = {
    "plain": ["$leaf"],
    "noisy": ["$leaf + 0.05 * torch.randn_like($leaf)"] * 2,
    "scaled": ["$leaf", "$leaf / 2"],
    "tiled": ["torch.cat([$leaf, $leaf / 2, $leaf / 4])"],
    "purified": ["$leaf"],
    "shifted": ["$leaf.roll(random.choice((-1, 0, 1)), -1)"],
    "inner attack": ["$leaf", "$leaf + $probe($leaf)"],
}
INNER_ATTACK = [
    "def $probe($z):",
    "    $z = $z.detach().clone().requires_grad_()",
    "    return 0.01 * torch.autograd.grad($call($z).amax(1).sum(), $z)[0].sign()",
]


def _gradient(parts):
    """Return lines that set `$slope` from `$point` and `$ys`."""
    labels = "$ys.repeat(3)" if parts["query"] == "tiled" else "$ys"
    terms = [f"F.cross_entropy($call({query}), {labels})" for query in QUERIES[parts["query"]]]
    loss = " + ".join(terms)
    point = "blur($point)" if parts["query"] == "purified" else "$point"
    leaf = f"$leaf = {point}.detach().clone().requires_grad_()"
    return {
        "backward": [leaf, f"({loss}).backward()", "$slope = $leaf.grad"],
        "grad": [leaf, f"$slope = torch.autograd.grad({loss}, $leaf)[0]"],
        "helper": [
            "def $helper($leaf, $ys):",
            "    $leaf = $leaf.detach().clone().requires_grad_()",
            f"    return torch.autograd.grad({loss}, $leaf)[0]",
            f"$slope = $helper({point}, $ys)",
        ],
        "func": [f"$slope = torch.func.grad(lambda $leaf: {loss})({point}).detach()"],
        "per class": [
            leaf,
            "$out = $call($leaf)",
            "$own = $out.gather(1, $ys[:, None]).sum()",
            "$rival = $out.scatter(1, $ys[:, None], -1e9).amax(1).sum()",
            "$slope = -torch.autograd.grad($own, $leaf, retain_graph=True)[0]",
            "$slope = $slope + torch.autograd.grad($rival, $leaf)[0]",
        ],
    }[parts["gradient"]]


def _start(parts, clean):
    if parts["start"] == "clean":
        return f"$point = {clean}.clone()"
    noise = f"$bound * (2 * torch.rand_like({clean}) - 1)"
    if parts["step"] == "L2":
        noise += " / 28"
    return f"$point = ({clean} + {noise}).clamp(0, 1)"


def _clip(clean):
    return f".clamp({clean} - $bound, {clean} + $bound).clamp(0, 1)"


def _random_search(clean):
    losses = "F.cross_entropy($call({}), $ys, reduction='none').detach()"
    change = "2 * $bound * $mask * torch.randn_like($point).sign()"
    return [
        f"$own = {losses.format('$point')}",
        "for $i in range(30):",
        "    $mask = torch.rand_like($point) < 0.1",
        f"    $leaf = ($point + {change}){_clip(clean)}",
        f"    $out = {losses.format('$leaf')}",
        "    $point[$out > $own] = $leaf[$out > $own]",
        "    $own = $own.maximum($out)",
    ]


def _descent(parts, clean):
    clip = _clip(clean)
    direction = "F.normalize($slope.flatten(1), eps=1e-30).view_as($slope)"
    projected = f"($point + $bound / 2 * {direction} - {clean}).renorm(2, 0, $bound)"
    step = {
        "Linf": f"($point + $bound / 3 * $slope.sign()){clip}",
        "single": f"($point + $bound * $slope.sign()){clip}",
        "numpy": f"torch.from_numpy($point.numpy() + $bound / 3 * np.sign($slope.numpy())){clip}",
        "L2": f"({clean} + {projected}).clamp(0, 1)",
    }[parts["step"]]
    steps = 1 if parts["step"] == "single" else 5
    return [f"for $i in range({steps}):", *indented([*_gradient(parts), f"$point = {step}"])]


def _body(parts):
    """Return lines that set `$point` from `$xs`, `$ys` and `$bound`."""
    is_normalised = parts["space"] == "normalised by the loader"
    clean = "$pixels" if is_normalised else "$xs"
    lines = [_start(parts, clean)]
    if parts["gradient"] == "none":
        lines += _random_search(clean)
    else:
        lines += _descent(parts, clean)
    if is_normalised:
        return ["$pixels = $xs * 0.3 + 0.1", *lines, "$point = ($point - 0.1) / 0.3"]
    return lines


def define_attack(parts):
    """Return the lines that come before the attack's first use."""
    lines = []
    if parts["query"] == "inner attack":
        lines += INNER_ATTACK
    if parts["form"] == "inline":
        return lines
    result = {"point": "$point", "perturbation": "$point - $xs", "tuple": "$point, $i"}
    body = indented([*_body(parts), f"return {result[parts['result']]}"])
    if parts["form"] == "function":
        return [*lines, "def $attack($xs, $ys, $bound):", *body]
    return [
        *lines,
        "class $Attack:",
        "    def __call__(self, $xs, $ys):",
        *indented(line.replace("$bound", "self.$field") for line in body),
        "$attack = $Attack()",
        "$attack.$field = $bound",
    ]


def use_attack(parts, inputs, labels):
    """Return lines that attack the two expressions, and set `$adv` to the results."""
    if parts["form"] == "inline":
        return [f"$xs, $ys = {inputs}, {labels}", *_body(parts), "$adv = $point"]
    if parts["form"] == "function":
        call = f"$attack({inputs}, {labels}, $bound)"
    else:
        call = f"$attack({inputs}, {labels})"
    result = {"point": call, "perturbation": f"{inputs} + {call}", "tuple": f"{call}[0]"}
    return [f"$adv = {result[parts['result']]}"]
