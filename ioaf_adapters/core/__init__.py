"""Defines the types that the rest of the package is built on, and knows no attack library.

A `Threat` says how an input may be changed, and its `Region` tests whether a point keeps to that.
A `Goal` says what counts as a success, and a `Model` gives outputs and gradients. `BestPoints`
keeps each sample's best point, and a `Judge` decides whether a point is really better than another.
Our own queries run inside `isolated`, so that the user's program cannot tell that they were made.
"""

from .best_points import BestPoints, closeness
from .cost import Cost
from .errors import NoGradient, is_out_of_memory
from .feed import Bound, Feed
from .frameworks import Backend, Bridge, backend_named, backend_of_array
from .goals import BadMargin, Goal, Segmentation, StatedMargin
from .isolation import (
    Unrestorable,
    before_query,
    current_isolation,
    is_unwatched,
    isolated,
    stream_positions,
    unwatched,
)
from .judge import (
    Judge,
    is_broken,
    is_clear_gain,
    is_gain_beyond_chance,
    is_safe_success,
    is_worth_attacking,
)
from .losses import Loss, LossFunction
from .model import Model, input_gradient, is_usable
from .model_framework import backend_for
from .model_state import BatchNorm, ModelState, in_modes, state_of
from .obstacle import Obstacle
from .precision import precise, resolution, rounding, rounding_noise
from .references import References
from .region import RESULT_TOLERANCE, Region
from .scores import Criterion, Detector, Readout, as_logits
from .tensors import (
    CPU,
    as_tensor,
    beside,
    finite_rows,
    flat,
    is_same,
    on_host,
    per_row,
    row_numbers,
    rowwise,
)
from .threat import Threat
