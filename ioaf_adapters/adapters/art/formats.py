"""Converts labels to the form that ART's estimators take, and scores from the form they give."""

from typing import Any

import numpy as np
from torch import Tensor, nn


def first_draws(scores: Any, rows: int) -> Any:
    """Return one row of scores per input. EOT preprocessors make several consecutive rows of it."""
    is_tiled = len(scores) > rows and len(scores) % rows == 0
    if is_tiled:
        return scores[:: len(scores) // rows]
    return scores


def as_art_labels(estimator: Any, labels: Tensor) -> np.ndarray:
    """Return labels as ART takes them: as one-hot rows, unless they are already rows of tags."""
    if labels.ndim != 2:
        labels = nn.functional.one_hot(labels, estimator.nb_classes)
    return labels.float().cpu().numpy()
