"""What to do about each cause. Code to paste stands in backticks, and ends the advice."""

from .data import Evaluation, Finding
from .indicators import Indicator
from .names import distance

_RESCALE = "model = ioaf.mitigations.Rescaled(model)"
_AVERAGE = "Average the gradient over the model's randomness: `model = ioaf.mitigations.EOT(model)`"
_NO_CURE = {
    Indicator.UNAVAILABLE_GRADIENTS: "No loss helps where a layer passes no gradient.",
    Indicator.UNSTABLE_PREDICTIONS: "Passes of a deterministic model are alike, so EOT is no cure.",
    Indicator.TRANSFER_FAILURE: "Attack the target itself.",
}
_REPAIR_TASK = (
    "Repair the evaluation, where task holds the keyword arguments that check_examples got: "
    "`ioaf.repair(model, x, y, **task)`"
)
CHECK_EXAMPLES = (
    "If the model is a classifier and the threat model an Lp ball, state them and pass the "
    "results: `ioaf.check_examples(model, x, y, adversarials, eps=...)`"
)
_FOR_REPAIR = frozenset({"dead-gradients", "wrong-backward", "budget-unused"})


def split(words: str) -> tuple[str, str]:
    """A message's prose, and the code that ends it, if any."""
    prose, _, code = words.removesuffix("`").rpartition(" `")
    return (prose, code) if prose and words.endswith("`") else (words, "")


def _has_plain_task(evaluation: Evaluation) -> bool:
    """Whether eps, the norm, the box and a reject class are all that the repair must be told."""
    if evaluation.task or evaluation.targeted or isinstance(evaluation.reject, str):
        return False
    return evaluation.bounds is not None and evaluation.norm != "L0"


def _repair(evaluation: Evaluation, lead: str = "") -> str | None:
    """None where there is no ball to repair in."""
    norm, eps = evaluation.norm, evaluation.eps
    if norm not in ("Linf", "L2", "L1", "L0") or not eps:
        return None
    if evaluation.is_of_examples and not _has_plain_task(evaluation):
        return f"{lead} {_REPAIR_TASK}".lstrip()
    words = f"{lead} Repair the evaluation:".lstrip()
    # Under L0, the attack may count pixels, and `repair` counts values.
    if evaluation.targeted or evaluation.bounds is None or norm == "L0":
        if evaluation.is_ours:
            return None
        return f"{words} `ioaf run --repair SCRIPT`"
    arguments = ["target" if evaluation.on_target else "model", "x", "y", f"eps={distance(eps, 7)}"]
    arguments += [f'norm="{norm}"'] * (norm != "Linf")
    if evaluation.bounds != [0, 1]:
        edges = ", ".join("None" if it is None else f"{it:.7g}" for it in evaluation.bounds)
        arguments.append(f"bounds=({edges})")
    reject = "..." if evaluation.reject == "<lambda>" else evaluation.reject
    arguments += [f"reject={reject}"] * (reject is not None)
    return f"{words} `ioaf.repair({', '.join(arguments)})`"


def _longer(evaluation: Evaluation, more_steps: str | None) -> str | None:
    return f"Give the attack these arguments: `{more_steps}`" if more_steps else _repair(evaluation)


def for_overstatement(evaluation: Evaluation) -> str | None:
    return _repair(evaluation)


def for_indicator(
    indicator: Indicator, evaluation: Evaluation, more_steps: str | None
) -> str | None:
    """`more_steps` has the arguments for a longer run of the attack, in its library's terms."""
    causes = {finding.code for finding in evaluation.findings}
    unstable = Indicator.UNSTABLE_PREDICTIONS.code in evaluation.triggered
    if indicator is Indicator.SILENT_SUCCESS:
        if evaluation.fixed:
            return "Done: your program received the best points."
        if evaluation.epoch:
            return "Nothing is fixed during training. Evaluate the weights in their own audit()."
        return "Get the best points with --fix under ioaf run, or with: `ioaf.patch_all(fix=True)`"
    if indicator is Indicator.TRANSFER_FAILURE:
        return _repair(evaluation, _NO_CURE[indicator])
    if unstable and indicator is not Indicator.UNAVAILABLE_GRADIENTS:
        if evaluation.random_model:
            return _AVERAGE
        return _repair(evaluation, _NO_CURE.get(indicator, ""))
    if indicator is Indicator.INCOMPLETE_OPTIMISATION:
        return _longer(evaluation, more_steps)
    if "large-logits" in causes:
        return f"Shrink the logits: `{_RESCALE}`"
    if indicator is Indicator.UNCONSTRAINED_FAILURE and "budget-unreachable" in causes:
        return _longer(evaluation, more_steps)
    return _repair(evaluation, _NO_CURE.get(indicator, ""))


def completed(finding: Finding, evaluation: Evaluation, more_steps: str | None) -> Finding:
    """With the code that answers it, where that depends on the evaluation."""
    words = None
    if finding.code in _FOR_REPAIR:
        words = _repair(evaluation)
    elif finding.code in ("budget-unreachable", "step-exceeds-ball"):
        words = _longer(evaluation, more_steps)
    elif finding.code in ("large-logits", "probability-output"):
        words = f"Attack logits on which the loss has a slope: `{_RESCALE}`"
    return Finding(finding.code, f"{finding.message} {words}", finding.effect) if words else finding
