"""Finds mistakes in the set-up of an evaluation, and words each with its evidence and its cure.

Such a mistake makes an accuracy meaningless or too high whatever the attack does: inputs outside
the attack's range of values (its "box"), an eps in the wrong units, results that leave the
eps-ball, a model in training mode. `before` looks at the description of a call, and `after` at its
results. Both return a `Fault` for each mistake. An evaluation adds these up over its calls, and
`finding` turns each sum into a message for the report.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import (
    RESULT_TOLERANCE,
    Goal,
    Model,
    ModelState,
    Region,
    Threat,
    beside,
    finite_rows,
    flat,
    precise,
    resolution,
)
from ..core.pixels import LEVELS
from ..core.precision import is_coarse
from ..core.scores import are_probabilities
from ..core.threat import lowest
from ..recording import Call, Outcome, Recording
from ..reporting import Finding, Verdict, names
from . import channel_axis

# These three are shares of eps.
_BARELY_MOVED = 0.1
_WELL_PAST = 1.1
_REACHED = 0.999  # Steps that add up to eps may fall short of it by rounding.
_ON_LEVEL = 1e-3  # A value of an 8-bit image may be off by this share of a level.

# Each entry has the effect on the verdict, and a message that the fields of a `Fault` fill in. The
# first word of a key is the finding's code, and further words tell its forms apart.
_FINDINGS: dict[str, tuple[Verdict | None, str]] = {
    "input-out-of-range": (
        "invalid",
        "{count} inputs lie outside the attack's box before it starts: they range from {low:.3g} "
        "to {high:.3g}, so clipping alone changes them. Attack unnormalised inputs and normalise "
        "inside the model, or tell the library the real range.",
    ),
    "eps-covers-range": (
        "invalid",
        "eps={high:g} covers the whole input range, whose diameter is {low:.4g}, so any input may "
        "become any other. For inputs in [0, 1], write 8/255 and not 8.",
    ),
    "non-finite": (
        "invalid",
        "{count} returned points hold NaN or infinity. They are not counted as successes here. "
        "Look for a zero or non-finite gradient.",
    ),
    "non-finite-scores": (
        "invalid",
        "The model gives NaN or infinity for {count} samples, on the input or the returned point. "
        "They count as errors here. Look for overflow in half precision, or for broken weights.",
    ),
    "outside-ball": (
        "invalid",
        "{count} returned points lie beyond eps or the mask, at distances up to {high:.4g}. "
        "{on_valid_points}Project the result onto the ball.",
    ),
    "outside-ball by rounding": (
        "invalid",
        "{count} returned points lie beyond eps, by up to {high:.2f} times, because {names} has "
        "too few levels for it. {on_valid_points}Keep the inputs in float32, and run only the "
        "model in half precision, as autocast does.",
    ),
    "outside-box": (
        "invalid",
        "{count} returned points leave the range of valid inputs, with values from {low:.3g} to "
        "{high:.3g}. {on_valid_points}Give the attack the box to clip to.",
    ),
    "outside-box that is inferred": (
        "not_checked",
        "{count} returned points have values from {low:.3g} to {high:.3g}, and the inputs seem to "
        "be images in [0, 1]. If they are, clip the points. {on_valid_points}State the range with "
        "--bounds or ioaf.watch(bounds=...) to have it checked.",
    ),
    "train-mode": (
        "invalid",
        "BatchNorm or dropout was in training mode for {count} samples, so the attack met another "
        "model than the deployed one, and BatchNorm's statistics are overwritten. Reload the "
        "weights and call model.eval() first.",
    ),
    "too-few-classes": (
        "invalid",
        "The attack needs at least {high:g} outputs, and the model has {low:g}. Use cross-entropy "
        "or the margin, and no more target classes than there are. Give a binary model two "
        "outputs.",
    ),
    "defence-inactive": (
        "invalid",
        "The defence {names} has apply_predict=False, so the attack and predict() both ran without "
        "it, and the accuracy is the undefended model's. Build it with apply_predict=True.",
    ),
    "channel-axis": ("invalid", "{count} images are split along the wrong axis. {names}"),
    "channel-axis that is not read": (None, "{names} This attack does not depend on it."),
    "step-exceeds-ball": (
        "unreliable",
        "Each step is {step} or more, and the ball is {width} wide, so the attack leaps from "
        "side to side and cannot settle. Take steps of a quarter of eps or less.",
    ),
    "probability-output": (
        "unreliable",
        "The model's outputs are probabilities, and the attack takes them for logits, which "
        "flattens its loss and inflates distances. Remove the final softmax.",
    ),
    "budget-unreachable": (
        "unreliable",
        "All steps together go {reach}, less than eps={eps}, so a larger eps changes "
        "little. Make steps times step size at least twice eps.",
    ),
    "budget-unused": (
        "unreliable",
        "{count} samples survive, and moved by at most {high:.1%} of eps. Look for a vanishing "
        "gradient, or a step size in other units than eps.",
    ),
    "labels-from-predictions": (
        None,
        "The attack got no labels, so the accuracies are against the model's own predictions and "
        "not against true labels, and it may correct a misclassified sample. Pass the labels.",
    ),
    "random-model": (
        "unreliable",
        "The model gives the same input different scores, so a single pass, as most scripts make, "
        "gives a noisy accuracy. Average several passes, as the accuracies here do.",
    ),
}


@dataclass(frozen=True)
class Fault:
    """Says how many samples show a mistake, and holds the evidence that its message quotes.

    `low` and `high` are the extremes of that evidence, and `names` are the things at fault.
    """

    count: int
    low: float = math.inf
    high: float = -math.inf
    names: str = ""

    def __add__(self, other: "Fault") -> "Fault":
        return Fault(
            count=self.count + other.count,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            names=self.names or other.names,
        )


_NO_FAULT = Fault(0)


def finding(code: str, fault: Fault, samples: int, valid: float | None = None) -> Finding:
    """Word a fault among so many samples. `code` is its key, as `before` or `after` gave it.

    `valid` is the accuracy on valid points, which some of the messages quote.
    """
    effect, template = _FINDINGS[code]
    on_valid_points = ""
    if valid is not None:
        on_valid_points = f"On valid points the accuracy is {valid:.1%}. "
    message = template.format(
        count=f"{fault.count} of {samples}",
        low=fault.low,
        high=fault.high,
        names=fault.names,
        eps=names.distance(fault.high),
        reach=names.length(fault.low, eps=fault.high),
        step=names.length(fault.high, eps=fault.low / 2),
        width=names.length(fault.low, eps=fault.low / 2),
        on_valid_points=on_valid_points,
    )
    return Finding(code.split()[0], message, effect)


def spare_score(model: Model) -> Finding | None:
    """Return a finding if the model gives a further score that may be a detector's."""
    if not model.readout.has_spare:
        return None
    message = (
        "Beside the class scores, the model returns one more number for each input, which is not "
        "used here. If it is a detector's, say when it rejects, as with: "
        "`reject=lambda output: output[1] - threshold`"
    )
    return Finding("unused-score", message)


def with_evident_box(threat: Threat) -> Threat:
    """Return the threat model with the box [0, 1], if it has none and its images evidently do.

    They do if they lie in that range, and have 8 bits or touch one of its ends. In any other case
    the very same object is returned.
    """
    clean = threat.clean
    if threat.boxed or threat.is_manipulated or clean.ndim < 4:
        return threat
    if not 0 <= clean.min() <= clean.max() <= 1:
        return threat
    levels = precise(clean) * LEVELS
    is_8_bit = (levels - levels.round()).abs().max() < _ON_LEVEL
    if is_8_bit or ((clean == 0) | (clean == 1)).any():
        return replace(threat, low=0.0, high=1.0)
    return threat


def before(call: Call, *, is_feasible: bool = False) -> dict[str, Fault]:
    """Return the faults that show without running anything.

    With `is_feasible`, the inputs are known to lie in the box.
    """
    threat = call.threat
    samples = len(threat.clean)
    eps = threat.largest_eps
    sole_method = call.methods[0] if len(call.methods) == 1 else None
    faults = {}
    if not is_feasible:
        is_inside = Region(threat).in_box(threat.clean)
        if not is_inside.all():
            is_outside = finite_rows(threat.clean) & ~is_inside
            faults["input-out-of-range"] = _fault_of(is_outside, threat.clean)
    boxed = with_evident_box(threat)
    if _covers_range(call, boxed):
        faults["eps-covers-range"] = Fault(samples, boxed.diameter, eps)
    elif sole_method and sole_method.reach < _REACHED * eps < math.inf:
        faults["budget-unreachable"] = Fault(samples, sole_method.reach, eps)
    if call.has_ball and sole_method and 0 < 2 * _REACHED * eps <= sole_method.step:
        faults["step-exceeds-ball"] = Fault(samples, 2 * eps, sole_method.step)
    if call.idle_defences:
        faults["defence-inactive"] = Fault(samples, names=" and ".join(call.idle_defences))
    misdeclared = channel_axis.contradicted(call)
    if misdeclared:
        worst = max(misdeclared, key=lambda axis: axis.is_read)
        code = "channel-axis" if worst.is_read else "channel-axis that is not read"
        faults[code] = Fault(samples, names=channel_axis.described(worst, call))
    if call.labels_predicted:
        faults["labels-from-predictions"] = Fault(samples)
    return _present(faults)


def in_scores(call: Call, scores: Tensor) -> dict[str, Fault]:
    """Return the faults that show in the attacked model's scores, shape (n, classes)."""
    readout = call.model.readout
    faults: dict[str, Fault] = {}
    if readout.criterion:
        return faults
    outputs = Goal.class_count(scores)
    if readout.is_single and not call.takes_one_output:
        outputs = 1  # Only we read that output as two classes.
    needed = [method.classes for method in call.methods] + [loss.classes for loss in call.losses]
    if outputs < max(needed):
        faults["too-few-classes"] = Fault(len(scores), outputs, max(needed))
    wants_logits = any(loss.wants_logits for loss in call.losses)
    may_be_mistaken = wants_logits and not readout.tags and not call.model.closed_form
    if may_be_mistaken and are_probabilities(scores):
        faults["probability-output"] = Fault(len(scores))
    return faults


def after(
    recording: Recording, outcome: Outcome, state: ModelState, *, is_random: bool
) -> dict[str, Fault]:
    """Return the faults that show in the returned points, and in the model that they came from."""
    call = recording.call
    samples = len(recording.returned)
    is_training = state.mixes_rows() or state.drops_out()
    boxed = with_evident_box(call.threat)
    faults: dict[str, Fault] = {}
    if not outcome.is_feasible or boxed is not call.threat:
        faults |= _infeasible_results(boxed, recording.returned)
    faults["non-finite-scores"] = Fault(outcome.unscored)
    if is_training:
        faults["train-mode"] = Fault(samples)
    faults["budget-unused"] = _unused_budget(recording, outcome)
    faults |= in_scores(call, outcome.returned_scores)
    if is_random and not is_training:
        faults["random-model"] = Fault(samples)
    if "outside-box" in faults and call.stage and "box" in call.inferred:
        faults["outside-box that is inferred"] = faults.pop("outside-box")
    if not faults.get("outside-ball", _NO_FAULT).count:
        faults["outside-ball by rounding"] = _rounded_out_of_ball(call, recording.returned)
    return _present(faults)


def valid_successes(recording: Recording, outcome: Outcome, model: Model) -> float:
    """Return how many samples stay broken on `model`, which decides success, at valid points.

    Best points are valid already, but for rounding and for a box that the attack was not told of.
    Only in those two cases do we project them and make a query.
    """
    threat = recording.call.threat
    points = outcome.fix.points
    boxed = with_evident_box(threat)
    if _rounded_out_of_ball(recording.call, points).count:
        points = boxed.project(points)
    elif boxed is threat or Region(boxed).in_box(points).all():
        return float(outcome.broken_at_best.sum())
    scores = model.under(threat).scores(boxed.confine(points))
    return float(recording.goal.is_adversarial(scores).sum())


def _present(faults: dict[str, Fault]) -> dict[str, Fault]:
    return {code: fault for code, fault in faults.items() if fault.count}


def _fault_of(flagged: Tensor, values: Tensor) -> Fault:
    """Return the fault of the flagged rows, with the extremes of their values."""
    if not flagged.any():
        return _NO_FAULT
    return Fault(int(flagged.sum()), float(values[flagged].min()), float(values[flagged].max()))


def _covers_range(call: Call, boxed: Threat) -> bool:
    """Return whether eps lets any input become any other. `boxed` has the evident box."""
    threat = call.threat
    if not call.has_ball or threat.mask is not None or threat.is_manipulated:
        return False
    # If only the look of a hand-written attack's inputs has told us their box, it is a guess.
    is_box_guessed = call.stage is not None and boxed is not threat
    if is_box_guessed or not boxed.boxed or not threat.p:
        return False
    return boxed.diameter <= lowest(threat.eps) < math.inf


def _rounded_out_of_ball(call: Call, returned: Tensor) -> Fault:
    """A `Region` forgives any rounding, and that of half precision may be much of a small eps."""
    threat = call.threat
    dtype = threat.clean.dtype
    is_ball = call.has_ball and threat.p > 0 and not threat.minimal and threat.largest_eps > 0
    if not is_ball or not is_coarse(resolution(dtype)):
        return _NO_FAULT
    region = Region(threat)
    share_of_eps = region.distance(returned.to(threat.clean)) / flat(threat.radius).amax(1)
    is_outside = share_of_eps.isfinite() & (share_of_eps > _WELL_PAST) & region.in_box(threat.clean)
    return replace(_fault_of(is_outside, share_of_eps), names=str(dtype).removeprefix("torch."))


def _infeasible_results(threat: Threat, returned: Tensor) -> dict[str, Fault]:
    region = Region(threat, RESULT_TOLERANCE)
    returned = returned.to(threat.clean)
    is_finite = finite_rows(returned)
    # An input that is outside the box has a finding of its own, and explains its result.
    is_checked = is_finite & region.in_box(threat.clean)
    is_outside_ball = is_checked & ~region.in_ball(returned)
    is_outside_box = is_checked & ~region.in_box(returned)
    return {
        "non-finite": Fault(int((~is_finite).sum())),
        "outside-ball": _fault_of(is_outside_ball, region.distance(returned)),
        "outside-box": _fault_of(is_outside_box, returned),
    }


def _unused_budget(recording: Recording, outcome: Outcome) -> Fault:
    """Return a fault if a gradient attack has barely moved most of the samples that survive it."""
    call = recording.call
    threat = call.threat
    descends = call.families & {"iterative", "single_step"}
    is_bounded = call.has_ball and not threat.minimal
    # With whole steps, a manipulation or L0, a small move may be all that is possible.
    can_use_all = threat.is_direct and threat.p > 0
    if not (descends and is_bounded and can_use_all and 0 < threat.largest_eps < threat.diameter):
        return _NO_FAULT
    if not (outcome.robust & (outcome.distance < _BARELY_MOVED * threat.largest_eps)).any():
        return _NO_FAULT
    region = Region(threat, RESULT_TOLERANCE)
    tried = (recording.returned.to(threat.clean), recording.last, recording.best.points)
    farthest = torch.stack([region.distance(points) for points in tried]).amax(0)
    share_of_eps = farthest / region.radius
    is_stuck = beside(outcome.robust, share_of_eps) & (share_of_eps < _BARELY_MOVED)
    if 2 * int(is_stuck.sum()) <= outcome.robust.sum():
        return _NO_FAULT
    return _fault_of(is_stuck, share_of_eps)
