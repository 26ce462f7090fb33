"""Threat models, goals, models, losses and best points. Knows no attack library."""

from .best_points import BestPoints, closeness, is_clearly_better, is_safe_success
from .errors import NoGradient, is_out_of_memory
from .feed import Bound, Feed
from .goal import Goal
from .isolation import (
    Unrestorable,
    before_query,
    current_isolation,
    is_unwatched,
    isolated,
    stream_positions,
    unwatched,
)
from .losses import Loss, LossFunction
from .model import Model, input_gradient, is_usable
from .model_state import BatchNorm, ModelState, in_modes, state_of
from .precision import precise, resolution, rounding, rounding_noise
from .region import RESULT_TOLERANCE, Region
from .scores import Detector, Readout, as_logits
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
