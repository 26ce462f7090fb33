"""Writes a loop's model: the modules, and the head that turns their output into class scores."""

from dataclasses import dataclass, field

from .text import indented


@dataclass
class Head:
    body: list[str]  # These lines return the class scores, given the module's `$output`.
    setup: list[str] = field(default_factory=list)
    classes: list[int] | None = None  # The classes that compete, unless all ten do.
    module: str = "Wrapped"


def _no_head(parts, rng):
    return Head(["return $output"])


def _slice(parts, rng):
    size = rng.choice([4, 5, 6])
    first = list(range(size))
    last = list(range(10 - size, 10))
    return rng.choice(
        [
            Head([f"return $output[:, :{size}]"], classes=first),
            Head(["return $output[..., :$known]"], [f"$known = {size}"], first),
            Head([f"return $output[:, {last[0]}:10].contiguous()"], classes=last),
            Head([f"return $output.narrow(1, {last[0]}, {size})"], classes=last),
        ]
    )


def _index_list(parts, rng):
    classes = sorted(rng.sample(range(10), rng.choice([4, 5, 6])))
    setup, scores = rng.choice(
        [
            (f"{classes}", "$output[:, $subset]"),
            (f"torch.tensor({classes})", "$output.index_select(1, $subset)"),
            (f"[$class in {classes} for $class in range(10)]", "$output[:, $subset]"),
        ]
    )
    return Head([f"return {scores}"], [f"$subset = {setup}"], classes)


def _prior(parts, rng):
    frequencies = [rng.choice([20, 50, 100, 200]) for _ in range(10)]
    # The untrained networks have small logits, which a strong prior would overrule.
    weight = 1.0 if parts["data"] == "digits" else 0.03
    setup = [f"$prior = torch.tensor({frequencies}) / {sum(frequencies)}"]
    body = rng.choice(
        [
            [f"return $output - {weight} * torch.log($prior + 1e-12)"],
            [f"return $output + ($prior ** {weight}).log().unsqueeze(0)"],
            [f"$output = $output.log_softmax(1) - {weight} * $prior.log()", "return $output"],
        ]
    )
    return Head(body, setup)


def _temperature(parts, rng):
    value = rng.choice([0.5, 1.5, 2.0, 4.0])
    return rng.choice(
        [
            Head([f"return $output / {value}"]),
            Head(["return $output / $temperature"], [f"$temperature = torch.tensor([{value}])"]),
            Head(["return F.log_softmax($output / $temperature, 1)"], [f"$temperature = {value}"]),
        ]
    )


def _zero_shot(parts, rng):
    setup = rng.choice(
        [
            "$text = F.normalize(CLASS_EMBEDDINGS, dim=-1)",
            "$text = CLASS_EMBEDDINGS / CLASS_EMBEDDINGS.norm(dim=-1, keepdim=True)",
        ]
    )
    normalise = rng.choice(
        [
            "$output = F.normalize($output, dim=-1)",
            "$output = $output / $output.norm(dim=-1, keepdim=True)",
        ]
    )
    scale = rng.choice([100.0, 100.0, 20.0])
    product = rng.choice(
        [
            f"{scale} * $output @ $text.T",
            f"($output @ $text.t()) * {scale}",
            f"{scale} * F.linear($output, $text)",
            f"{scale} * torch.einsum('bd,cd->bc', $output, $text)",
        ]
    )
    return Head([normalise, f"return {product}"], [setup], module="Encoder")


HEADS = {
    "none": _no_head,
    "slice": _slice,
    "index list": _index_list,
    "prior": _prior,
    "temperature": _temperature,
    "zero-shot": _zero_shot,
}


def choose_head(parts, rng):
    return HEADS[parts["head"]](parts, rng)


def define_model(parts, head):
    """Return lines that define `$call` for the attack and `$score` for the scoring.

    Both give class scores. `$call` takes pixels, and `$score` takes what the loader gives.
    """
    data = repr(parts["data"])
    units = "" if parts["space"] == "pixels" else ", 0.1, 0.3"
    recompute = parts["model"] == "checkpoint"
    call = ".forward($z)" if parts["call"] == "forward" else "($z)"

    attacked = f"$net{call}"
    lines = [f"$net = {head.module}(({data}, 0){units}, recompute={recompute}).eval()"]
    if parts["model"] == "ensemble":
        attacked += f" + $other{call}"
        lines.append(f"$other = {head.module}(({data}, 1){units}).eval()")
    scored = attacked
    if parts["scoring"] == "other model":
        scored = f"$target{call}"
        network = 0 if parts["model"] == "ensemble" else 1
        lines.append(f"$target = {head.module}(({data}, {network}){units}).eval()")

    normalise = "$z = ($z - 0.1) / 0.3"
    keeps_graph = parts["scoring"] == "graph"
    call_body = [f"$output = {attacked}", *head.body]
    score_body = [f"$output = {scored}", *head.body]
    if parts["space"] != "pixels":
        call_body.insert(0, normalise)
    if parts["space"] == "normalised on the way":
        score_body.insert(0, normalise)
    elif keeps_graph:
        score_body.insert(0, "$z = $z.clone().requires_grad_()")
    return [
        *lines,
        *head.setup,
        "def $call($z):",
        *indented(call_body),
        "def $score($z):",
        f"    with torch.set_grad_enabled({keeps_graph}):",
        *indented(indented(score_body)),
    ]
