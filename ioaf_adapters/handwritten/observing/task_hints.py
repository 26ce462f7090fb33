"""Guesses the task of a model that is no classifier, so that a report can name it.

A hint is a phrase such as "a detector". It comes from the loss that the program takes, or from the
names in the model's output. It changes only the words of a reason, and never a figure.
"""

from collections.abc import Mapping
from typing import Any

from ...indicators.unjudged import DETECTOR, EMBEDDINGS, REGRESSION, SPEECH

BY_OPERATION = {
    "ctc_loss": SPEECH,
    "cdist": EMBEDDINGS,
    "cosine_embedding_loss": EMBEDDINGS,
    "cosine_similarity": EMBEDDINGS,
    "pairwise_distance": EMBEDDINGS,
    "triplet_margin_loss": EMBEDDINGS,
    "huber_loss": REGRESSION,
    "l1_loss": REGRESSION,
    "mse_loss": REGRESSION,
    "smooth_l1_loss": REGRESSION,
}


def of_output(output: Any) -> str | None:
    """Return the task that the keys of a model's output show, or those of its first image."""
    if isinstance(output, list) and output:
        output = output[0]
    if isinstance(output, Mapping) and any("box" in str(key) for key in output):
        return DETECTOR
    return None
