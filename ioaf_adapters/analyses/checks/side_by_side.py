"""Puts several runs on the same few samples into one batch.

On a GPU, a pass over five rows takes as long as one over fifty. So the restarts, radii and rivals
of a check share their passes, as far as the user's batch size has room. A batch holds the samples
of the first run, then those of the second, and so on.
"""

import math

from ...attacks import Batch, Problem
from ...core import row_numbers


def runs_per_batch(problem: Problem, samples: int, runs: int) -> int:
    """Return how many of these runs go into one batch, so that all batches are about as large.

    Where a row's scores depend on its batch, further rows would change them, so the answer is 1.
    """
    if problem.mixes_rows or not samples or not runs:
        return 1
    room = max(1, (problem.model.batch_size or samples) // samples)
    return math.ceil(runs / math.ceil(runs / room))


def repeated(batch: Batch, runs: int) -> Batch:
    """Return the batch with its samples once for each of so many runs."""
    return batch.select(row_numbers(len(batch.rows)).repeat(runs))
