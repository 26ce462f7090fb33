"""A surrogate in words: what was attacked, and how to do the same in one's own script."""

from ...attacks.landscape import Landscape
from ...evaluation.identity import listed
from ...reporting import Indicator
from .diagnosis import Diagnosis

_CHANGES = {
    "identity": "Replace the layer {layer!r} with mitigations.BPDA(layer).",
    "secant": "Replace the layer {layer!r} with mitigations.BPDA(layer, width={width:.3g}).",
    "logits": "Attack mitigations.Logits(model, {layer!r}).",
}
_OPENINGS = {
    "operations": (
        "with a smooth gradient for each operation",
        "mitigations.Differentiable(model)",
    ),
    "unrolled": (
        "with a smooth gradient for each operation, and the inner optimisation unrolled",
        "mitigations.Differentiable(model, unroll=True)",
    ),
    "scores": (
        "the mean scores of the networks inside",
        "mitigations.Differentiable(model, inner=True), and judge the results on the model",
    ),
    "network": (
        "the inner network{layer} alone",
        "that network, and judge the results on the model",
    ),
}


def of_landscape(diagnosis: Diagnosis, landscape: Landscape) -> tuple[str, str] | None:
    """A step's action and its advice, unless it is the model as it is."""
    surrogate = landscape.surrogate
    actions = [str(each) for each in surrogate.changes]
    advice = [_CHANGES[each.kind].format(**vars(each)) for each in surrogate.changes]
    if opening := surrogate.opening:
        action, wrapper = _OPENINGS[opening.kind]
        actions.append(action.format(layer=opening.layer and f" {opening.layer!r}"))
        advice.append(f"Attack {wrapper}.")
    if actions and diagnosis.obstacles:
        actions[-1] += f", past {listed(diagnosis.obstacles)}"
    has_none = Indicator.UNAVAILABLE_GRADIENTS in diagnosis.triggered
    if landscape.temperature > 1 or (has_none and not actions):
        actions.append("on logits rescaled so that cross-entropy cannot saturate")
        advice.append("Attack mitigations.Rescaled(model).")
    if surrogate.inset:
        actions.append("just inside the box, where a clamp passes gradients")
        advice.append("Remove the clamp at the start of the model.")
    return ("Attack " + ", ".join(actions), " ".join(advice)) if actions else None
