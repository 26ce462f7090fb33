"""This module names the likeliest cause of an accuracy that is proved too high.

The cause is the first row of `_CAUSES` that applies. The table reads only the evaluation's own
data, so the cause also holds after reports are combined, and whoever found the proof. Its order is:

1. What we have counted: successes that the attack found and lost.
2. Mistakes in the set-up, which defeat any attack.
3. Gradients that are missing or mislead, against which more steps would not help.
4. An attack that is too short, down to the last resort of one run with one loss.
"""

from collections.abc import Callable
from typing import NamedTuple

from . import advice, names, terms
from .data import Cause, Evaluation, Finding
from .indicators import Indicator
from .overstatement import mean_gain

SINGLE_STEP = "single-step"

# The indicator of incomplete optimisation gives these reasons where it does not apply. They tell
# the kind of attack.
_TAKES_ONE_STEP = "the attack takes a single step"
_FOLLOWS_NO_GRADIENT = "the attack follows no gradient"

_NO_GRADIENT = Indicator.UNAVAILABLE_GRADIENTS.code
_UNSTABLE = Indicator.UNSTABLE_PREDICTIONS.code
_NOT_CONVERGED = Indicator.INCOMPLETE_OPTIMISATION.code
_NO_TRANSFER = Indicator.TRANSFER_FAILURE.code
_FAILS_UNBOUNDED = Indicator.UNCONSTRAINED_FAILURE.code
_FEW_STEPS = 10  # So few steps are too few for most models, even if the loss seems to have settled.


class _Row(NamedTuple):
    """A cause applies where its `test` holds. Without one, the evaluation must have its `code`.

    `words` complete the sentence "The likeliest cause is that".
    """

    code: str
    words: str
    test: Callable[[Evaluation], bool] | None = None
    needs_gradients: bool = False  # It cannot hinder a black-box attack.
    needs_classes: bool = False  # It says nothing where the user states a margin.


def _is_of_kind(evaluation: Evaluation, reason: str) -> bool:
    result = evaluation.indicators.get(_NOT_CONVERGED)
    return result is not None and result.reason == reason


def _is_single_step(evaluation: Evaluation) -> bool:
    return _is_of_kind(evaluation, _TAKES_ONE_STEP)


def _is_black_box(evaluation: Evaluation) -> bool:
    return _is_of_kind(evaluation, _FOLLOWS_NO_GRADIENT)


def _lost_most_examples(evaluation: Evaluation) -> bool:
    """Return whether the attack's own path holds at least half of the error."""
    if evaluation.overstatement is None:
        return False
    error = evaluation.overstatement.interval[0]
    if evaluation.miou and error <= evaluation.tolerance:  # Only the mIoU is too high.
        on_path = (evaluation.received_miou or 0) - (evaluation.miou.best_point or 0)
        return 2 * on_path >= (evaluation.miou_overstatement or 0)
    return 2 * mean_gain(evaluation, ["best_point"]) >= error


def _has_harmful_defect(evaluation: Evaluation) -> bool:
    return "known-defect" in evaluation.weak_attack_codes


def _is_misled_by_draws(evaluation: Evaluation) -> bool:
    return bool(evaluation.random_model) and _UNSTABLE in evaluation.triggered


def _has_few_steps(evaluation: Evaluation) -> bool:
    steps = names.steps(evaluation)
    return steps is not None and steps <= _FEW_STEPS


def _has_not_converged(evaluation: Evaluation) -> bool:
    """A random model's loss curve is too noisy to show that."""
    return _NOT_CONVERGED in evaluation.triggered and not evaluation.random_model


def _of_gradients(code: str, words: str) -> _Row:
    return _Row(code, words, needs_gradients=True)


def _of_logits(code: str, words: str) -> _Row:
    return _Row(code, words, needs_gradients=True, needs_classes=True)


_CAUSES = [
    _Row(
        "I3",
        "the attack passed through stronger points than it returned",
        lambda evaluation: evaluation.is_segmentation and _lost_most_examples(evaluation),
    ),
    _Row("I3", "the attack found adversarial examples and returned others", _lost_most_examples),
    # These are mistakes in the set-up.
    _Row("inputs-overwritten", "the attack wrote into its clean inputs"),
    _Row("channel-axis", "the declared channel axis contradicts the inputs' shape"),
    _Row("wrong-direction", "the attack's steps lead away from its goal"),
    _Row("constant-model", "the model predicts one class for every input", needs_classes=True),
    _Row("known-defect", "this release of the library has a known defect", _has_harmful_defect),
    _Row(
        "transfer",
        "the attack ran on another model than the one that it was scored on",
        lambda evaluation: evaluation.on_target,
    ),
    # These are gradients that are missing or mislead.
    _of_gradients("hard-decision", "no gradient shows the other ways of a gate or a vote"),
    _of_gradients("opaque-head", "the head that decides gives the attack no gradient"),
    _of_gradients("obstacle", "a step inside the model stops or bends the attack's gradient"),
    _Row("saturated-scores", "the model's scores saturate, and so give the attack no direction"),
    _of_logits("probability-output", "the attack's loss takes probabilities for logits"),
    _of_logits("large-logits", "the logits are so large that cross-entropy has no slope"),
    _of_gradients("wrong-backward", "the model's backward pass disagrees with its forward pass"),
    _of_gradients(_NO_GRADIENT, "the attack had no gradient to follow"),
    _of_gradients("no-gradient", "the model gives no useful gradient"),
    _Row("batch-dependent", "a sample's scores depend on the others in its batch"),
    _of_gradients("dead-gradients", "some features have no gradient, so the attack leaves them"),
    _Row(_UNSTABLE, "the attack follows single draws of a random model", _is_misled_by_draws),
    _Row(_UNSTABLE, "the model's output jumps between nearby inputs, which misleads the attack"),
    _of_logits("small-logits", "the logits are so small that cross-entropy aims at no class"),
    # These are attacks that are too short.
    _Row("budget-unreachable", "the attack's steps add up to less than eps"),
    _Row("step-exceeds-ball", "the attack's steps are too long for the ball"),
    _Row("few-queries", "the black-box attack made too few queries", _is_black_box),
    _Row("inputs-returned", "the attack gave up on most samples, and returned their inputs"),
    _Row(SINGLE_STEP, "the attack takes a single step", _is_single_step),
    _Row("budget-unused", "the attack used only a small part of eps"),
    _Row(_NOT_CONVERGED, "the attack stopped while it was still improving", _has_not_converged),
    _Row(_FAILS_UNBOUNDED, "the attack's loss or steps fail on this model, even with no bound"),
    _Row("few-steps", "the attack takes too few steps", _has_few_steps),
    _Row(
        "minimum-norm",
        "the attack seeks the smallest perturbation, and stopped before it came within eps",
        lambda evaluation: evaluation.minimum_norm,
    ),
    _Row(
        "unseen-attack",
        "the attack behind these examples, which we did not see, had too few steps or restarts",
        lambda evaluation: evaluation.is_of_examples,
    ),
    _Row(
        "local-optimum",
        "the attack settled on local optima, and missed points that another loss or start finds",
        lambda evaluation: evaluation.has_other_goal,
    ),
    _Row(
        "local-optimum",
        "the attack settled on local optima, and missed examples that another loss, start or "
        "target class finds",
        lambda _: True,
    ),
]

# A repair has dealt with the findings on its first attack. Only what remains after it counts.
_CAUSES_AFTER_REPAIR = [
    _Row(
        _NO_GRADIENT,
        "we found no useful gradient of this model",
        lambda evaluation: _remains(evaluation, _NO_GRADIENT, _FAILS_UNBOUNDED),
    ),
    _Row(
        _NO_TRANSFER,
        "our gradient is that of a network inside the model, which does not decide alone",
        lambda evaluation: _remains(evaluation, _NO_TRANSFER),
    ),
    _Row(
        _UNSTABLE,
        "the model's output is too unstable for our attacks",
        lambda evaluation: _remains(evaluation, _UNSTABLE),
    ),
    _Row(
        _NOT_CONVERGED,
        "our attacks ran out of queries",
        lambda evaluation: bool(evaluation.repair_unfinished),
    ),
    _Row("local-optimum", "the other attack suits this model better than ours do", lambda _: True),
]


def _remains(evaluation: Evaluation, *codes: str) -> bool:
    return any(code in codes for code in evaluation.remaining or ())


def cause_of(evaluation: Evaluation) -> Cause:
    """Return the likeliest cause, for an evaluation whose accuracy is proved too high."""
    table = _CAUSES_AFTER_REPAIR if evaluation.received == "repaired" else _CAUSES
    row = next(row for row in table if _applies(row, evaluation))
    return Cause(row.code, f"The likeliest cause is that {row.words}.")


def words_for(code: str) -> str | None:
    """Return the clause that describes the cause with this code, if there is such a cause."""
    return next((row.words for row in _CAUSES if row.code == code), None)


def _applies(row: _Row, evaluation: Evaluation) -> bool:
    if row.needs_gradients and _is_black_box(evaluation):
        return False
    if row.needs_classes and not terms.has_classes(evaluation):
        return False
    if row.test:
        return row.test(evaluation)
    return row.code in evaluation.finding_codes or row.code in evaluation.triggered


def single_step_finding(evaluation: Evaluation) -> Finding:
    """Return the finding for an evaluation whose likeliest cause is its single step."""
    cure = advice.to_iterate(evaluation)
    message = f"The attack takes a single step, and missed examples that more steps found. {cure}"
    return Finding(SINGLE_STEP, message, "unreliable")
