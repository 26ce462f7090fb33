"""Puts a surrogate into words for a repair's report: what was attacked, and how to do the same."""

import re

from ...attacks.branch import Branch
from ...attacks.estimated_head import EstimatedHead
from ...attacks.shortcut import Shortcut
from ...attacks.surrogates import Landscape
from ...evaluation.identity import listed
from ...reporting import Indicator
from .diagnosis import Diagnosis

_LEARNED_ADVICE = (
    "Train a small network to imitate the layer {layer!r}, and replace the layer with "
    "mitigations.BPDA(layer, substitute=network)."
)
_ADVICE_FOR_CHANGE = {
    "identity": "Replace the layer {layer!r} with mitigations.BPDA(layer).",
    "secant": "Replace the layer {layer!r} with mitigations.BPDA(layer, width={width:.3g}).",
    "conv1": _LEARNED_ADVICE,
    "conv2": _LEARNED_ADVICE,
    "logits": "Attack mitigations.Logits(model, {layer!r}).",
}
_MODEL_FOR_INLINE_METHOD = {
    "operations": "mitigations.Differentiable(model)",
    "unrolled": "mitigations.Differentiable(model, unroll=True)",
    "scores": "mitigations.Differentiable(model, inner=True), and judge the results on the model",
    "network": "that network, and judge the results on the model",
}
_ADVICE_FOR_SUPPLEMENT = {
    Branch.kind: "Attack each branch alone, and add to the loss how far its gates are from it.",
    EstimatedHead.kind: "Estimate the head's gradient by NES on its features.",
    Shortcut.kind: "Attack the model without the part between those layers.",
}


def describe_surrogate(diagnosis: Diagnosis, landscape: Landscape) -> tuple[str, str] | None:
    """Return a step's action and its advice, or None if the surrogate is the model as it is."""
    surrogate = landscape.surrogate
    actions = []
    advice = []
    for change in surrogate.changes:
        actions.append(str(change))
        advice.append(
            _ADVICE_FOR_CHANGE[change.kind].format(layer=change.layer, width=change.width)
        )
    if surrogate.inline:
        actions.append(str(surrogate.inline))
        kind = surrogate.inline.kind
        advice.append(
            _ADVICE_FOR_SUPPLEMENT.get(kind) or f"Attack {_MODEL_FOR_INLINE_METHOD[kind]}."
        )
    if actions and diagnosis.obstacles:
        actions[-1] += f", past {listed(diagnosis.obstacles)}"
    # If gradients were missing and we changed nothing, cross-entropy must have saturated.
    lacked_gradients = Indicator.UNAVAILABLE_GRADIENTS in diagnosis.triggered
    is_saturated = landscape.temperature > 1 or (lacked_gradients and not actions)
    if is_saturated and diagnosis.problem.goal.is_classification:
        actions.append("on logits rescaled so that cross-entropy cannot saturate")
        advice.append("Attack mitigations.Rescaled(model).")
    if surrogate.inset:
        actions.append("just inside the box, where a clamp passes gradients")
        advice.append("Remove the clamp at the start of the model.")
    if not actions:
        return None
    return "Attack " + ", ".join(actions), " ".join(advice)


def for_framework(how: str, framework: str | None) -> str:
    """Return the advice on how to repeat a step, without a mitigation that needs PyTorch."""
    if framework and re.search(r"mitigations\.[A-Z]", how):
        return f"Use the repair's own examples: our mitigations take no model of {framework}."
    return how
