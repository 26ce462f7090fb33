"""Mistakes in the set-up of an evaluation, each with its evidence and its cure."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import (
    RESULT_TOLERANCE,
    Model,
    ModelState,
    Region,
    Threat,
    beside,
    finite_rows,
    flat,
    precise,
    resolution,
    rounding,
)
from ..core.precision import is_coarse
from ..core.threat import lowest
from ..recording import Call, Outcome, Recording
from ..reporting import Finding, Verdict, names

_BARELY, _WELL_PAST = 0.1, 1.1  # of eps
_REACHED = 0.999  # of eps: steps that add up to it may fall short by rounding
_ON_LEVEL = 1e-3  # of one of an 8-bit image's levels
_SUM_ERROR = 1e-4  # of probabilities in single precision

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
        "{count} returned points lie beyond eps or the mask, at distances up to {high:.4g}. On "
        "valid points the accuracy is {valid}. Project the result onto the ball.",
    ),
    "outside-ball by rounding": (
        "invalid",
        "{count} returned points lie beyond eps, by up to {high:.2f} times, because {names} has "
        "too few levels for it. On valid points the accuracy is {valid}. Keep the inputs in "
        "float32, and run only the model in half precision, as autocast does.",
    ),
    "outside-box": (
        "invalid",
        "{count} returned points leave the range of valid inputs, with values from {low:.3g} to "
        "{high:.3g}. On valid points the accuracy is {valid}. Give the attack the box to clip to.",
    ),
    "outside-box that is inferred": (
        "not_checked",
        "{count} returned points have values from {low:.3g} to {high:.3g}, and the inputs seem to "
        "be images in [0, 1]. If they are, the accuracy on valid points is {valid}: clip the "
        "points. State the range with --bounds or ioaf.watch(bounds=...) to have it checked.",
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
    "step-exceeds-ball": (
        "unreliable",
        "Each step is {high:.4g} or more, and the ball is {low:.4g} wide, so the attack leaps from "
        "side to side and cannot settle. Take steps of a quarter of eps or less.",
    ),
    "probability-output": (
        "unreliable",
        "The model's outputs are probabilities, and the attack takes them for logits, which "
        "flattens its loss and inflates distances. Remove the final softmax.",
    ),
    "budget-unreachable": (
        "unreliable",
        "All steps together go {low:.4g}, less than eps={eps}, so a larger eps changes "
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
    """How many samples show it, and the extremes of its evidence."""

    count: int
    low: float = math.inf
    high: float = -math.inf
    names: str = ""

    def __add__(self, other: "Fault") -> "Fault":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Fault(self.count + other.count, low, high, self.names or other.names)


def finding(code: str, fault: Fault, samples: int, valid: float | None = None) -> Finding:
    """`code` may be followed by the words that tell one of its forms from another."""
    effect, message = _FINDINGS[code]
    words = {"count": f"{fault.count} of {samples}", "valid": f"{valid or 0:.1%}"}
    words["eps"] = names.distance(fault.high)
    return Finding(code.split()[0], message.format(**vars(fault) | words), effect)


def spare_score(model: Model) -> Finding | None:
    message = (
        "Beside the class scores, the model returns one more number for each input, which is not "
        "used here. If it is a detector's, say when it rejects, as with: "
        "`reject=lambda output: output[1] - threshold`"
    )
    return Finding("unused-score", message) if model.readout.has_spare else None


def with_evident_box(threat: Threat) -> Threat:
    """Images that fill [0, 1] have that box, even if the attack was not told."""
    clean = threat.clean
    if (
        threat.boxed
        or threat.is_manipulated
        or clean.ndim < 4
        or not 0 <= clean.min() <= clean.max() <= 1
    ):
        return threat
    levels = precise(clean) * 255
    is_8_bit = (levels - levels.round()).abs().max() < _ON_LEVEL
    evident = is_8_bit or ((clean == 0) | (clean == 1)).any()
    return replace(threat, low=0.0, high=1.0) if evident else threat


def _spread(flagged: Tensor, values: Tensor) -> Fault:
    if not flagged.any():
        return Fault(0)
    return Fault(int(flagged.sum()), float(values[flagged].min()), float(values[flagged].max()))


def before(call: Call, is_feasible: bool = False) -> dict[str, Fault]:
    """What shows without running anything. With `is_feasible`, the inputs are known to be."""
    threat, samples, found = call.threat, len(call.threat.clean), {}
    if not is_feasible and not (inside := Region(threat).in_box(threat.clean)).all():
        found["input-out-of-range"] = _spread(finite_rows(threat.clean) & ~inside, threat.clean)
    eps, boxed = threat.largest_eps, with_evident_box(threat)
    is_free = call.has_ball and threat.mask is None and not threat.is_manipulated
    is_free = is_free and not _has_inferred_box(call, boxed)
    if is_free and boxed.boxed and threat.p and boxed.diameter <= lowest(threat.eps) < math.inf:
        found["eps-covers-range"] = Fault(samples, boxed.diameter, eps)
    elif len(call.methods) == 1 and call.methods[0].reach < _REACHED * eps < math.inf:
        found["budget-unreachable"] = Fault(samples, call.methods[0].reach, eps)
    if call.has_ball and len(call.methods) == 1 and 0 < 2 * _REACHED * eps <= call.methods[0].step:
        found["step-exceeds-ball"] = Fault(samples, 2 * eps, call.methods[0].step)
    if call.idle_defences:
        found["defence-inactive"] = Fault(samples, names=" and ".join(call.idle_defences))
    found["labels-from-predictions"] = Fault(samples * call.labels_predicted)
    return {code: fault for code, fault in found.items() if fault.count}


def in_scores(call: Call, scores: Tensor) -> dict[str, Fault]:
    """What shows in the attacked model's scores, shape (n, classes)."""
    found, readout = {}, call.model.readout
    width = 1 if readout.is_single and not call.takes_one_output else scores.shape[1]
    needed = max([it.classes for it in call.methods] + [it.classes for it in call.losses])
    if width < needed:
        found["too-few-classes"] = Fault(len(scores), width, needed)
    on_logits = any(loss.wants_logits for loss in call.losses)
    if on_logits and not readout.tags and not call.model.closed_form and float(scores.min()) >= 0:
        error = (precise(scores).sum(1) - 1).abs().max()
        if error < max(_SUM_ERROR, rounding(scores.dtype)):
            found["probability-output"] = Fault(len(scores))
    return found


def after(
    recording: Recording, outcome: Outcome, state: ModelState, random: bool
) -> dict[str, Fault]:
    """What shows in the returned points, and in the model that they came from."""
    threat, samples = recording.call.threat, len(recording.returned)
    in_training, boxed = state.mixes_rows() or state.drops_out(), with_evident_box(threat)
    is_feasible = outcome.is_feasible and boxed is threat
    found = {
        **({} if is_feasible else _infeasible(boxed, recording.returned)),
        "non-finite-scores": Fault(outcome.unscored),
        "train-mode": Fault(samples * in_training),
        "budget-unused": _unused(recording, outcome),
        **in_scores(recording.call, outcome.returned_scores),
        "random-model": Fault(samples * (random and not in_training)),
    }
    if "outside-box" in found and recording.call.stage and "box" in recording.call.inferred:
        found["outside-box that is inferred"] = found.pop("outside-box")
    if not found.get("outside-ball", Fault(0)).count:
        found["outside-ball by rounding"] = _rounded_out(recording.call, recording.returned)
    return {code: fault for code, fault in found.items() if fault.count}


def _has_inferred_box(call: Call, boxed: Threat) -> bool:
    """Return whether only the look of a hand-written attack's inputs has told us their box."""
    return call.stage is not None and boxed is not call.threat


def _rounded_out(call: Call, returned: Tensor) -> Fault:
    """A region forgives any rounding, and that of half precision may be much of a small eps."""
    threat, dtype = call.threat, call.threat.clean.dtype
    is_ball = call.has_ball and threat.p > 0 and not threat.minimal and threat.largest_eps > 0
    if not is_ball or not is_coarse(resolution(dtype)):
        return Fault(0)
    region = Region(threat)
    used = region.distance(returned.to(threat.clean)) / flat(threat.radius).amax(1)
    fault = _spread(used.isfinite() & (used > _WELL_PAST) & region.in_box(threat.clean), used)
    return replace(fault, names=str(dtype).removeprefix("torch."))


def _infeasible(threat: Threat, returned: Tensor) -> dict[str, Fault]:
    region, returned = Region(threat, RESULT_TOLERANCE), returned.to(threat.clean)
    finite = finite_rows(returned)
    fair = finite & region.in_box(threat.clean)
    return {
        "non-finite": Fault(int((~finite).sum())),
        "outside-ball": _spread(fair & ~region.in_ball(returned), region.distance(returned)),
        "outside-box": _spread(fair & ~region.in_box(returned), returned),
    }


def _unused(recording: Recording, outcome: Outcome) -> Fault:
    threat, descends = recording.call.threat, recording.call.families & {"iterative", "single_step"}
    is_bounded = recording.call.has_ball and not threat.minimal
    is_bounded &= threat.is_direct and threat.p > 0  # or less may be all
    if not descends or not is_bounded or not 0 < threat.largest_eps < threat.diameter:
        return Fault(0)
    robust = outcome.robust
    if not (robust & (outcome.distance < _BARELY * threat.largest_eps)).any():
        return Fault(0)
    ball = Region(threat, RESULT_TOLERANCE)
    tried = (recording.returned.to(threat.clean), recording.last, recording.best.points)
    used = torch.stack([ball.distance(each) for each in tried]).amax(0) / ball.radius
    idle = beside(robust, used) & (used < _BARELY)
    return _spread(idle, used) if 2 * int(idle.sum()) > robust.sum() else Fault(0)


def valid_successes(recording: Recording, outcome: Outcome, judge: Model) -> float:
    """Best points are valid, but for rounding and for a box that the attack was not told of."""
    threat, points = recording.call.threat, outcome.fix.points
    boxed = with_evident_box(threat)
    if _rounded_out(recording.call, points).count:
        points = boxed.project(points)
    elif boxed is threat or Region(boxed).in_box(points).all():
        return float(outcome.broken_at_best.sum())
    scores = judge.under(threat).scores(boxed.confine(points))
    return float(recording.goal.is_adversarial(scores).sum())
