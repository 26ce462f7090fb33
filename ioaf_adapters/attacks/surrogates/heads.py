"""Proposes the surrogate for a head that has no gradient, for the chooser.

A head counts only if noise on its features changes the model's scores. So a sound model gets no
surrogate, and finding that out usually takes one pass over a few samples.
"""

from functools import partial

import torch
from torch import Tensor

from ...core import current_isolation, precise
from ...core.scores import decide_differently
from ..estimated_head import EstimatedHead
from ..problem import Batch, Problem
from ..surrogate import Surrogate
from ..tracing import Cut, find_cuts, trace_with_cuts
from .branches import MOST_ROUTES
from .landscape import unless_refused

_LOUD = 5  # Noise of so many times the features' spread changes the output of any head.
# A head may round otherwise when it gets more rows, by this share of the largest score.
_ROUNDING = 1e-2


def estimated_head(problem: Problem, batch: Batch, *, has_gates: bool) -> Surrogate | None:
    """Return the surrogate for a head that takes the model's features and has no gradient.

    If the model `has_gates`, the few numbers that choose a route are no features of a head.
    """
    model = problem.model.under(batch.threat)
    points = batch.threat.random_point()
    features = unless_refused(partial(find_cuts, model, points, batch.goal.reject))
    if not features:
        return None

    def output_with_noise(cut: Cut, spread: Tensor) -> Tensor:
        noise = _LOUD * torch.randn_like(features[cut]) * spread
        with current_isolation().same_draws():
            traced, _ = trace_with_cuts(model, points, [cut], lambda _, real: real + noise)
        return traced.output

    with current_isolation().same_draws():
        output = model.scores(points)
    spreads = {}
    for cut, values in features.items():  # A model may hand its features to a mere log.
        if has_gates and cut.shape.numel() <= MOST_ROUTES:
            continue
        spread = _spread(values).to(values)
        noisy_output = unless_refused(partial(output_with_noise, cut, spread))
        if noisy_output is not None and decide_differently(noisy_output, output):
            spreads[cut] = spread
    if not spreads:
        return None
    cheapest_first = (
        EstimatedHead(spreads, takes_copies=True),
        EstimatedHead(spreads, takes_copies=True, counts_inputs=True),
        EstimatedHead(spreads, takes_copies=False),
    )
    for head in cheapest_first:
        result = unless_refused(partial(head.scores, model, points, batch))
        if result is not None and (
            problem.random or not decide_differently(result[1], output, _ROUNDING)
        ):
            return Surrogate(problem, inline=head)
    return None


def _spread(features: Tensor) -> Tensor:
    """Return how much each feature varies. A few samples leave many at zero, so we add the mean."""
    features = precise(features)
    deviations = features.std(0) if len(features) > 1 else features[0].abs()
    return ((deviations + deviations.mean()) / 2).clamp(min=1e-12)
