"""This module says what to do about each triggered indicator and each finding.

The advice depends on the evaluation: EOT helps on a random model and not on a deterministic one,
and a call of `ioaf.repair` needs the evaluation's own eps and norm. Code to paste stands in
backticks at the end of a piece of advice, so that a view can `split` it off and set it apart.
"""

import re
from dataclasses import replace

from . import terms
from .data import MARGIN, SEGMENTATION, TENSORFLOW_1, Evaluation, Finding, ThreatFields
from .indicators import Indicator
from .names import distance, setting
from .overstatement import BATCH_DEPENDENT, HARD_PARTS

CHECK_EXAMPLES = (
    "If the model is a classifier and the threat model an Lp ball, state them and pass the "
    "results: `ioaf.check_examples(model, x, y, adversarials, eps=...)`"
)
_CHECK_EXAMPLES_OF_TASK = "If the threat model is an Lp ball, state it and pass the results:"
_RESCALE = "model = ioaf.mitigations.Rescaled(model)"
_EOT = "model = ioaf.mitigations.EOT(model)"
_REPAIR_WITH_TASK = (
    "Repair the evaluation, where task holds the keyword arguments that check_examples got: "
    "`ioaf.repair(model, x, y, **task)`"
)
_ADVICE_TO_REPAIR = re.compile(r" ?(State a margin, and r|R)epair the evaluation[^`]*`[^`]*`$")
_DECIMAL_ARGUMENT = re.compile(r"(\w+)=(\d+\.\d+(?:e-\d+)?|\d+e-\d+)")
# These sentences come before the advice to repair, and say why no change of the attack will do.
_WHY_REPAIR = {
    Indicator.UNAVAILABLE_GRADIENTS: "No loss helps where a layer passes no gradient.",
    Indicator.UNSTABLE_PREDICTIONS: "EOT cannot help, since the model is deterministic.",
    Indicator.TRANSFER_FAILURE: "Attack the target itself.",
}


def split(message: str) -> tuple[str, str]:
    """Return a message's prose, and the code that ends it, which may be empty."""
    prose, _, code = message.removesuffix("`").rpartition(" `")
    if prose and message.endswith("`"):
        return prose, code
    return message, ""


def without_repair(message: str) -> str:
    """Return the message without any advice to repair, for an evaluation that needs none."""
    return _ADVICE_TO_REPAIR.sub("", message)


def for_indicator(indicator: Indicator, evaluation: Evaluation) -> str | None:
    """Return the advice for a triggered indicator, or None if its general mitigation must do."""
    if indicator is Indicator.SILENT_SUCCESS:
        return _to_keep_best_points(evaluation)
    repair = to_repair(evaluation, _WHY_REPAIR.get(indicator, ""))
    if indicator is Indicator.TRANSFER_FAILURE:
        return repair
    is_unstable = Indicator.UNSTABLE_PREDICTIONS.code in evaluation.triggered
    if is_unstable and indicator is not Indicator.UNAVAILABLE_GRADIENTS:
        if not evaluation.random_model:
            return repair
        return _to_wrap(evaluation, "Average the gradient over the model's randomness", _EOT)
    if indicator is Indicator.INCOMPLETE_OPTIMISATION:
        return _to_run_longer(evaluation)
    causes = evaluation.finding_codes
    if "large-logits" in causes and terms.has_classes(evaluation):
        return _to_wrap(evaluation, "Shrink the logits", _RESCALE)
    if indicator is Indicator.UNCONSTRAINED_FAILURE and "budget-unreachable" in causes:
        return _to_run_longer(evaluation)
    return repair


def completed(finding: Finding, evaluation: Evaluation) -> Finding:
    """Return the finding with advice after its message, where that depends on the evaluation."""
    advice = None
    if finding.code in ("dead-gradients", "wrong-backward", "budget-unused", *HARD_PARTS):
        advice = to_repair(evaluation)
    elif finding.code in ("budget-unreachable", "step-exceeds-ball"):
        advice = _to_run_longer(evaluation)
    elif finding.code in ("large-logits", "probability-output"):
        advice = _to_wrap(
            evaluation, "Rescale the outputs, so that the loss does not saturate", _RESCALE
        )
    if advice is None:
        return finding
    return replace(finding, message=f"{finding.message} {advice}")


def _to_wrap(evaluation: Evaluation, action: str, code: str) -> str:
    """Return the advice to use one of our mitigations, which take only models of PyTorch."""
    if evaluation.framework is None:
        return f"{action}: `{code}`"
    return to_repair(evaluation, f"{action}.") or f"{action}."


def to_repair(evaluation: Evaluation, why: str = "") -> str | None:
    """Return the advice to run a repair, after the sentence `why`, or None if none can run."""
    if evaluation.accuracy.repaired is not None:  # One has run.
        return None
    if evaluation.norm not in ("Linf", "L2", "L1", "L0") or not evaluation.eps:
        return None
    if evaluation.is_of_examples and not _has_plain_task(evaluation):
        return f"{why} {_REPAIR_WITH_TASK}".lstrip()
    # Under L0, the attack may count pixels, and `repair` counts values.
    can_state_task = (
        not evaluation.targeted and evaluation.bounds is not None and evaluation.norm != "L0"
    )
    if evaluation.framework == TENSORFLOW_1:
        code = "ioaf run --legacy --repair SCRIPT"
    elif can_state_task:
        code = _call_of_repair(evaluation, evaluation.eps)
    elif evaluation.is_ours:
        return None
    else:
        margin = "" if terms.has_classes(evaluation) else " --margin FILE:FUNC"
        code = f"ioaf run --repair{margin} SCRIPT"
    action = "Repair the evaluation"
    if not evaluation.is_judged:
        action = "State a margin, and repair the evaluation"
    return f"{why} {action}: `{code}`".lstrip()


def to_check_examples(evaluation: Evaluation) -> str:
    """Return the advice for an attack that we could not read."""
    if not evaluation.has_other_goal:
        return CHECK_EXAMPLES
    arguments = ["model", "x", "y", "adversarials", "eps=...", *_goal_arguments(evaluation)]
    return f"{_CHECK_EXAMPLES_OF_TASK} `ioaf.check_examples({', '.join(arguments)})`"


def to_iterate(evaluation: Evaluation) -> str:
    """Return the advice for an attack that takes a single step."""
    in_general = "Use an iterative attack, such as PGD with 100 steps of eps/10."
    return _with_more_steps(evaluation) or in_general


def _has_plain_task(threat: ThreatFields) -> bool:
    """Return whether `_call_of_repair` can state all that a repair must know."""
    further_traits = set(threat.task) - {MARGIN, SEGMENTATION}
    if further_traits or threat.targeted or isinstance(threat.reject, str):
        return False
    return threat.bounds is not None and threat.norm != "L0"


def _call_of_repair(evaluation: Evaluation, eps: float) -> str:
    """Return the call as code, without the arguments that have their defaults."""
    model = "target" if evaluation.on_target else "model"
    arguments = [model, "x", "y", f"eps={distance(eps, digits=7)}"]
    if evaluation.norm != "Linf":
        arguments.append(f'norm="{evaluation.norm}"')
    if evaluation.bounds and evaluation.bounds != [0, 1]:
        edges = ", ".join(map(_edge_as_code, evaluation.bounds))
        arguments.append(f"bounds=({edges})")
    if evaluation.reject == "<lambda>":
        arguments.append("reject=...")
    elif evaluation.reject is not None:
        arguments.append(f"reject={evaluation.reject}")
    arguments += _goal_arguments(evaluation)
    if BATCH_DEPENDENT in evaluation.finding_codes:
        arguments.append("batch_size=...")
    return f"ioaf.repair({', '.join(arguments)})"


def _goal_arguments(evaluation: Evaluation) -> list[str]:
    """Return the arguments that say what a success is, where the labels alone do not."""
    if not terms.has_classes(evaluation):
        name = evaluation.margin or ""
        return [f"margin={name}" if name.isidentifier() else "margin=..."]
    if evaluation.ignore_index is not None:
        return [f"ignore_index={evaluation.ignore_index}"]
    return []


def _edge_as_code(edge: float | None) -> str:
    return "None" if edge is None else f"{edge:.7g}"


def _to_run_longer(evaluation: Evaluation) -> str | None:
    if not evaluation.is_judged:  # More steps need no margin, while a repair does.
        return _with_more_steps(evaluation)
    return _with_more_steps(evaluation) or to_repair(evaluation)


def _with_more_steps(evaluation: Evaluation) -> str | None:
    if not evaluation.more_steps:
        return None

    def as_eps_reads(argument: re.Match[str]) -> str:
        name, value = argument.groups()
        return f"{name}={setting(name, float(value), evaluation.eps)}"

    arguments = _DECIMAL_ARGUMENT.sub(as_eps_reads, evaluation.more_steps)
    return f"Give the attack these arguments: `{arguments}`"


def _to_keep_best_points(evaluation: Evaluation) -> str:
    if evaluation.fixed:
        return "Nothing is left to do, since your program received the best points."
    if evaluation.epoch:
        return "Nothing is fixed during training. Evaluate the weights in their own audit()."
    return "Get the best points with --fix under ioaf run, or with: `ioaf.patch_all(fix=True)`"
