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
    "operations": "mitigations.Differentiable(model)",
    "unrolled": "mitigations.Differentiable(model, unroll=True)",
    "scores": "mitigations.Differentiable(model, inner=True), and judge the results on the model",
    "network": "that network, and judge the results on the model",
}


def of_landscape(diagnosis: Diagnosis, landscape: Landscape) -> tuple[str, str] | None:
    """A step's action and its advice, unless it is the model as it is."""
    surrogate = landscape.surrogate
    actions = [str(each) for each in surrogate.changes]
    advice = [_CHANGES[each.kind].format(**vars(each)) for each in surrogate.changes]
    if opening := surrogate.opening:
        actions.append(str(opening))
        advice.append(f"Attack {_OPENINGS[opening.kind]}.")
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
