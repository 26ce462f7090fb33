"""Words the finding on an attack that has written into the program's clean inputs.

That happens if the iterate shares its memory with the inputs, as after `x.detach()`. Whoever
follows the call compares the program's array with our copy, and notes the result in the
`Recording`.

If the attack projects onto a ball around the overwritten inputs, the ball moves with it, and the
results leave the true one. Otherwise the accuracy holds, and only later uses of the inputs suffer.
"""

from dataclasses import dataclass

from ..core import RESULT_TOLERANCE, Region, finite_rows
from ..recording import Recording
from ..reporting import Finding, names

CODE = "inputs-overwritten"

_CURE = (
    "Start from `x.clone()`, since `x.detach()`, `x.data` and `x.to(device)` may share their "
    "memory with x, and let the model change no input in place."
)


@dataclass
class OverwrittenInputs:
    """Counts one evaluation's overwritten inputs, and the results that have left their ball."""

    _overwritten: int = 0
    _strayed: int = 0
    _farthest: float = 0.0
    _eps: float = 0.0
    _has_ball: bool = True

    def add(self, recording: Recording) -> None:
        """Add one call."""
        if not recording.overwritten:
            return
        self._overwritten += recording.overwritten
        call = recording.call
        self._has_ball = call.has_ball
        if not call.has_ball:
            return
        region = Region(call.threat, RESULT_TOLERANCE)
        returned = recording.returned.to(call.threat.clean)
        is_checked = finite_rows(returned) & region.in_box(call.threat.clean)
        has_strayed = is_checked & ~region.in_ball(returned)
        if has_strayed.any():
            self._strayed += int(has_strayed.sum())
            farthest = float(region.distance(returned)[has_strayed].max())
            self._farthest = max(self._farthest, farthest)
            self._eps = call.threat.largest_eps

    def finding(self, samples: int) -> Finding | None:
        """Return the finding for an evaluation of so many samples, if any was overwritten."""
        if not self._overwritten:
            return None
        fact = f"The attack wrote into {self._overwritten} of its {samples} clean inputs"
        if not self._strayed and not self._has_ball:
            message = f"{fact}. If it projects around them, its ball moves with its steps. {_CURE}"
            return Finding(CODE, message)
        if not self._strayed:
            message = f"{fact}, so any later use of them gets perturbed inputs. {_CURE}"
            return Finding(CODE, message)
        message = (
            f"{fact}, so a ball around them moves with its steps. {self._strayed} results lie "
            f"beyond eps={names.distance(self._eps)} from the true inputs, at distances up to "
            f"{names.length(self._farthest, self._eps)}. {_CURE}"
        )
        return Finding(CODE, message, "invalid")
