"""Words what the counter-attack's survey has found out about a model."""

from ...attacks.branch import Branch
from ...attacks.estimated_head import EstimatedHead
from ...attacks.shortcut import Shortcut
from ...reporting import Finding
from .survey import Survey

_CLAMPED = Finding(
    "dead-gradients",
    "Features at the edge of the box have no gradient, and have one just inside it, so the attack "
    "leaves them there. A clamp at the start of the model does that: remove it.",
)
_NO_GRADIENT = Finding(
    "no-gradient",
    "The counter-attack found no gradient to follow, and its random search is short. What it did "
    "not find says little.",
)
SATURATED = Finding(
    "saturated-scores",
    "The scores hardly move until a point is almost at the decision boundary, so they show an "
    "attack neither its direction nor which samples are close.",
    "not_checked",
)


def of_survey(survey: Survey, obstacles: str) -> list[Finding]:
    """Return the survey's findings. `obstacles` lists its obstacles in words, and may be empty."""
    where = f" ({obstacles})" if obstacles else ""
    kinds = {method.kind for method in survey.inline_methods}
    findings = []
    if survey.strongest.inset:
        findings.append(_CLAMPED)
    if not survey.strongest.has_gradients:
        findings.append(_NO_GRADIENT)
    if Branch.kind in kinds:
        message = (
            f"The model takes a hard decision for each sample, such as a gate or a vote{where}. No "
            "gradient shows what happens if it goes another way, so an attack has to try each."
        )
        findings.append(Finding("hard-decision", message, "not_checked"))
    if EstimatedHead.kind in kinds:
        message = (
            f"The model's features go into a head that has no gradient{where}. An attack on the "
            "network before it misses the head's own errors."
        )
        findings.append(Finding("opaque-head", message, "not_checked"))
    if Shortcut.kind in kinds:
        findings.append(SATURATED)
    return findings


def obstacle(obstacles: str, framework: str | None) -> Finding:
    """Return the finding that the counter-attack got past these lines of the model."""
    remedy = "a repair" if framework else "an attack on mitigations.Differentiable(model)"
    return Finding(
        "obstacle",
        f"The model's gradient stops or bends at {obstacles}. The "
        f"counter-attack went past that. So does {remedy}.",
    )
