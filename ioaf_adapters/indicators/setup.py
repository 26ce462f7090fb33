"""Faults of the set-up, under which a figure does not describe the stated threat model."""

import math
from dataclasses import replace

from torch import Tensor

from ..tracing.anatomy import Anatomy
from ..tracing.best_point import RESULT_TOLERANCE
from ..tracing.threat import Region, Threat, flat

MESSAGES = {
    "input-out-of-range": "{count} of {samples} inputs lie outside the attack's box before it "
    "starts, so clipping alone changes them. Attack unnormalised inputs and normalise inside "
    "the model, or tell the library the real range.",
    "non-finite": "{count} of {samples} returned points hold NaN or infinity. They are not "
    "counted as successes here. Look for a zero or non-finite gradient.",
    "outside-ball": "{count} of {samples} returned points lie farther than eps from their "
    "inputs. The best-point accuracy uses valid points only.",
    "outside-box": "{count} of {samples} returned points lie outside the box. The best-point "
    "accuracy uses valid points only.",
    "train-mode": "BatchNorm was in training mode on {count} of {samples} samples, so each score "
    "depends on the rest of its batch and the model's statistics were overwritten. The "
    "library's points were left as they are. Call model.eval() first.",
}


def faults(threat: Threat, returned: Tensor, anatomy: Anatomy) -> dict[str, int]:
    """How many samples show each fault in `MESSAGES`."""
    returned = returned.to(threat.clean)
    box = Region(replace(threat, p=math.inf, eps=math.inf, mask=None), RESULT_TOLERANCE)
    ball = Region(replace(threat, low=-math.inf, high=math.inf), RESULT_TOLERANCE)
    in_range, finite = box.contains(threat.clean), flat(returned).isfinite().all(1)
    flagged = {
        "input-out-of-range": ~in_range,
        "non-finite": ~finite,
        "outside-ball": in_range & finite & ~ball.contains(returned),
        "outside-box": in_range & finite & ~box.contains(returned),
    }
    counts = {code: int(samples.sum()) for code, samples in flagged.items()}
    return counts | {"train-mode": len(returned) * anatomy.mixes_rows()}
