"""This module lists the six Indicators of Attack Failure (Pintor et al., 2022).

It holds only their codes and words, so that a report can be shown without torch. Each indicator is
computed by the module of its name in the package `ioaf_adapters.indicators`.
"""

from collections.abc import Mapping
from enum import Enum


class Indicator(Enum):
    """Each member gives its code, what it means when it triggers, and its mitigation.

    A fourth value names the threshold that holds the share of flagged samples which still passes.
    Without one, a single flagged sample triggers the indicator.
    """

    UNAVAILABLE_GRADIENTS = (
        "I1",
        "The gradient of the attack's loss is zero, not finite or cannot be computed, so the "
        "attack has no direction to follow.",
        "Attack the logits with a loss that does not saturate, and give each layer that has no "
        "gradient an approximate one (BPDA).",
    )
    UNSTABLE_PREDICTIONS = (
        "I2",
        "The model's output jumps between nearby inputs or from pass to pass, so its gradient "
        "misleads the attack.",
        "Average the gradient over the model's randomness, or over input noise (EOT).",
    )
    SILENT_SUCCESS = (
        "I3",
        "The attack found an adversarial example on its way, then returned a point that is not "
        "one.",
        "Keep the best point on the path.",
    )
    INCOMPLETE_OPTIMISATION = (
        "I4",
        "On samples that it did not break, the attack was still making progress when it stopped.",
        "Run more steps, or tune the step size.",
        "convergence_share",
    )
    TRANSFER_FAILURE = (
        "I5",
        "The result fools the model that was attacked, but no point fools the target.",
        "Attack the target itself, or a surrogate that includes its defence.",
    )
    UNCONSTRAINED_FAILURE = (
        "I6",
        "The attack fails even when it may change the input without limit, where it should "
        "always succeed.",
        "Change the loss or the attack, and check that the steps can cross the ball.",
    )

    def __init__(self, code: str, meaning: str, mitigation: str, threshold: str = "") -> None:
        self.code = code
        self.meaning = meaning
        self.mitigation = mitigation
        self._threshold = threshold

    def triggers(self, count: int, of: int, thresholds: Mapping[str, object]) -> bool:
        """Return whether `count` flagged samples, out `of` those examined, are too many."""
        tolerated_share = thresholds.get(self._threshold)
        if isinstance(tolerated_share, int | float):
            return count > of * tolerated_share
        return count > 0


BY_CODE = {indicator.code: indicator for indicator in Indicator}

# This gives each code's name in words, such as "silent success" for "I3".
INDICATORS = {indicator.code: indicator.name.lower().replace("_", " ") for indicator in Indicator}
