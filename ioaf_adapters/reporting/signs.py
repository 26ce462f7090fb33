"""This module puts the codes of indicators and findings into plain words.

The details of an evaluation show a code with its explanation. The paragraph and the headline have
no room for that, and their readers know no codes.
"""

import re
from collections.abc import Iterable

from . import likeliest_cause
from .indicators import INDICATORS

# "It" is the attack. `likeliest_cause` has the words for those codes that are missing here.
_CLAUSES = {
    "I1": "it had no gradient to follow",
    "I2": "the model's output was too unstable to guide it",
    "I3": "it found adversarial examples and returned other points",
    "I4": "it had not converged",
    "I5": "its examples did not transfer to the target",
    "I6": "it failed even with no bound on the perturbation",
    # These make an accuracy invalid.
    "defence-inactive": "the defence was switched off",
    "eps-covers-range": "eps spans the whole range of the inputs",
    "input-out-of-range": "the inputs lie outside the range to which it clips",
    "inputs-overwritten": "it wrote into its clean inputs",
    "labels-mismatch": "the clean accuracy is no better than chance",
    "non-finite": "its results hold NaN or infinity",
    "non-finite-scores": "the model returned NaN or infinity",
    "normalised-units": "eps seems to be applied in the wrong units",
    "outside-ball": "its results lie beyond eps",
    "outside-box": "its results leave the range of valid inputs",
    "targets-are-labels": "it aimed at the true classes",
    "too-few-classes": "it needs more classes than the model has",
    "train-mode": "the model was in training mode",
    "wrong-direction": "its steps led away from its goal",
    # These suggest a weak attack.
    "accuracy-rises-with-eps": "it left a higher accuracy than at a smaller eps",
    "budget-unreachable": "its steps could not reach eps",
    "budget-unused": "it used only a small part of eps",
    "inputs-returned": "it returned most of its inputs unchanged",
    "known-defect": "this release of its library has a known defect",
    "probability-output": "its loss took probabilities for logits",
    "random-model": "the model is random",
    "sanity-check": "it did not pass every sanity check",
    "single-step": "it took a single step",
    "step-exceeds-ball": "its steps were too long for the ball",
    # These leave an accuracy unchecked.
    "ambiguous": "its threat model is not known",
    "attack-raised": "it raised an exception",
    "bad-margin": "the stated margin could not be computed",
    "interrupted": "the run was interrupted",
    "not-covered": "its steps could not be observed",
    "not-measured": "some of the measurements are missing",
    "partial": "some of its batches went unmeasured",
    "scored-otherwise": "the program's own accuracy could not be confirmed",
    "stateful-model": "queries change the model",
}
# A repair mitigates these, so they mean something else if they remain after it.
_CLAUSES_OF_REPAIR = {
    "I2": "we could not confirm that it overcame the model's unstable output",
    "I4": "some of its losses were still falling",
    "I5": "it followed the gradient of a network inside the model, which does not decide alone",
}
# These say no more than the size of the error does, or get a sentence of their own.
_LEFT_OUT = frozenset({"repaired", "lucky-draws", "not-judged", "contradicts-records"})
_UNKNOWN = "a further test failed"  # A later release may have further codes.

_BARE_INDICATOR = re.compile(rf"(?<![(\w])({'|'.join(INDICATORS)})\b")
_SEE_THE_FINDING = re.compile(r"see the finding ([a-z-]+)")


def in_words(codes: Iterable[str], attack: str = "the attack", *, is_repair: bool = False) -> str:
    """Return what the codes say of the `attack`, without a full stop, or "" if they say nothing.

    An example is "PGD had not converged, and its steps could not reach eps".
    """
    known = _CLAUSES | _CLAUSES_OF_REPAIR if is_repair else _CLAUSES
    clauses = [
        known.get(code) or likeliest_cause.words_for(code) or _UNKNOWN
        for code in codes
        if code not in _LEFT_OUT
    ]
    clauses = list(dict.fromkeys(clauses))
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    words = ", ".join(clauses)
    if attack == "it":
        return words
    return re.sub(
        r"\bit(s?)\b", lambda match: f"{attack}'s" if match[1] else attack, words, count=1
    )


def with_name(code: str) -> str:
    """Return "I4" as "incomplete optimisation (I4)". A finding's code is its own name."""
    return f"{INDICATORS[code]} ({code})" if code in INDICATORS else code


def spelled_out(reason: str) -> str:
    """Return the reason for a verdict, with words for each code that it has."""

    def explained(match: re.Match[str]) -> str:
        words = in_words([match[1]])
        return f"{words} ({match[0]})" if words else match[0]

    reason = _SEE_THE_FINDING.sub(explained, reason)
    return _BARE_INDICATOR.sub(lambda match: with_name(match[1]), reason)
