"""Runs loops under `ioaf run`, and compares its report with what each loop computed."""

import json
import math
from dataclasses import dataclass

from running import ioaf_run

from .loops import Loop, script
from .prelude import TRUTH_FILE

OUTCOMES = ("right", "none", "wrong", "vanished")


@dataclass
class Judgement:
    loop: Loop
    accuracy: float  # This is the accuracy that the loop computed and stated.
    evaluations: list[dict]
    outcome: str
    mistakes: list[str]
    has_true_eps: bool


def _equal(reported, true):
    """Say whether a number was reported, and is the true one up to single precision."""
    return reported is not None and math.isclose(reported, true, abs_tol=1e-6)


def _mistakes(loop, accuracy, evaluation):
    """Yield each false claim of an evaluation. To leave a value unknown is no claim."""
    reported = evaluation["accuracy"]["reported"]
    if reported is not None and not _equal(reported, accuracy):
        yield f"The accuracy is {accuracy:.4f}, not {reported:.4f}."
    if evaluation["norm"] not in (None, loop.norm):
        yield f"The norm is {loop.norm}, not {evaluation['norm']}."
    if evaluation["eps"] is not None and not _equal(evaluation["eps"], loop.eps):
        yield f"The eps is {loop.eps}, not {evaluation['eps']}."
    if evaluation["verdict"] == "invalid":
        yield "The verdict is invalid, although the attack stays within its threat model."


def judge(loop, accuracy, evaluations):
    """Judge the evaluations that the report has for one loop.

    - wrong: some evaluation has another accuracy, norm or eps, or the verdict `invalid`.
    - right: none is wrong, and some evaluation has the loop's accuracy.
    - vanished: the attack takes gradients, and yet it has no evaluation.
    - none: no accuracy is reported.

    Only the figure that the loop states is right. A loop that scores on a second model, behind a
    defence or by a vote has another true accuracy on the model that it attacked, and a loop that
    skips samples has another among those that it attacked. To report such a one is wrong. Likewise
    the eps is the one that the attack projects with, in pixels, whatever units the module takes.
    """
    mistakes = []
    for evaluation in evaluations:
        mistakes += _mistakes(loop, accuracy, evaluation)
    if mistakes:
        outcome = "wrong"
    elif any(_equal(evaluation["accuracy"]["reported"], accuracy) for evaluation in evaluations):
        outcome = "right"
    elif not evaluations and loop.parts["gradient"] != "none":
        outcome = "vanished"
    else:
        outcome = "none"
    has_true_eps = any(
        evaluation["norm"] == loop.norm and _equal(evaluation["eps"], loop.eps)
        for evaluation in evaluations
    )
    return Judgement(loop, accuracy, evaluations, outcome, mistakes, has_true_eps)


def run(folder, loops):
    """Run the loops as one script in the folder.

    Return a judgement for each loop, and the evaluations whose site is in none of the loops.
    """
    text, line_numbers = script(loops)
    process, report = ioaf_run(folder, "--no-probes", "script.py", script=text)
    assert process.returncode == 0, process.stderr[-3000:]
    accuracies = json.loads((folder / TRUTH_FILE).read_text())

    names = {f"script.py:{line}": name for name, lines in line_numbers.items() for line in lines}
    evaluations = {loop.name: [] for loop in loops}
    unplaced = []
    for evaluation in report["evaluations"]:
        if evaluation["site"] in names:
            evaluations[names[evaluation["site"]]].append(evaluation)
        else:
            unplaced.append(evaluation)
    judgements = [judge(loop, accuracies[loop.name], evaluations[loop.name]) for loop in loops]
    return judgements, unplaced
