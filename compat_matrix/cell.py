"""Tests one cell of the compatibility matrix: one attack on one release of its library.

The attack runs three times from the same seeds: bare, watched with `fix=False`, and watched with
the fix on. The cell passes if all of `CHECKS` hold:

- `intercepted`: the call became exactly one evaluation.
- `identical`: without the fix, the result and the random streams equal the bare run's.
- `indicators`: each indicator that applies was measured, unless the catalogue expects otherwise.
- `best_point`: with the fix, the result is valid and as good as the best query of the attack.

An `Observer` around the model keeps the queries, so the last check does not rely on our recorder.
"""

import contextlib
import io
import math
import random
import sys
import warnings
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import ioaf_adapters as ioaf

from . import frameworks
from .catalogue import Entry
from .subject import Threshold

Cell = dict[str, Any]
CHECKS = ("intercepted", "identical", "indicators", "best_point")

# A query counts as adversarial only if its class leads by more than rounding could explain.
_CLEAR_LEAD = 1e-3


class Observer(nn.Module):
    """Wraps a model, and keeps the points and the scores of every query."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.queries: list[tuple[Tensor, Tensor]] = []
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.model(x)
        self.queries.append((x.detach().clone(), scores.detach().clone()))
        return scores

    def forget_blank_rows(self) -> None:
        """Drop rows of zeros. Some libraries mark a failure with one, and then query it."""
        kept = []
        for points, scores in self.queries:
            has_content = points.flatten(1).any(1)
            kept.append((points[has_content], scores[has_content]))
        self.queries = kept

    def closest(self, x: Tensor, y: Tensor, p: float, entry: Entry) -> Tensor:
        """Return each sample's Lp distance to its closest adversarial query in the box [0, 1].

        The distance is infinite if there is no such query, or if the closest one is adversarial
        only in the batch that it came in.
        """
        shortest = torch.full((len(x),), math.inf, dtype=torch.float64, device=x.device)
        best_points = x.flatten(1).double()
        for points, scores in self.queries:
            if points.shape[1:] != x.shape[1:] or not len(points):
                continue
            points = points.flatten(1).double()
            distances = _lengths(points[:, None] - x.flatten(1), p)  # shape (rows, samples)
            counts = _belongs_to_sample(points, x, distances, entry)
            counts &= ((points >= 0) & (points <= 1)).all(1, keepdim=True)
            counts &= _is_clearly_adversarial(scores, y, entry)
            lowest, rows = distances.where(counts, math.inf).min(0)
            best_points = points[rows].where((lowest < shortest)[:, None], best_points)
            shortest = shortest.minimum(lowest)
        is_confirmed = _fools(self.model, best_points.view_as(x).to(x.dtype), y, entry)
        return shortest.where(is_confirmed, math.inf)


def _belongs_to_sample(points: Tensor, x: Tensor, distances: Tensor, entry: Entry) -> Tensor:
    """Return whether each row of a query is a point of each sample, shape (rows, samples)."""
    if entry.in_order and len(points) == len(x):
        return torch.eye(len(x), dtype=torch.bool, device=x.device)
    euclidean = torch.cdist(points, x.flatten(1).double())
    is_nearest = distances <= distances.amin(1, keepdim=True)
    return is_nearest & (euclidean <= euclidean.amin(1, keepdim=True))


def _is_clearly_adversarial(scores: Tensor, y: Tensor, entry: Entry) -> Tensor:
    """Return whether each row would be a success for each sample, shape (rows, samples)."""
    if entry.targeted:
        return scores[:, y] - scores.topk(2).values[:, 1:] > _CLEAR_LEAD
    return scores.amax(1, keepdim=True) - scores[:, y] > _CLEAR_LEAD


def _fools(model: nn.Module, points: Tensor, y: Tensor, entry: Entry) -> Tensor:
    is_labelled_y: Tensor = model(points).argmax(1) == y
    return is_labelled_y == entry.targeted


def _lengths(perturbations: Tensor, p: float) -> Tensor:
    if p == 0:
        return (perturbations.abs() > 1e-6).sum(-1).double()
    return torch.linalg.vector_norm(perturbations, p, dim=-1)


class _SeededRandomState(np.random.RandomState):
    """Some of ART's attacks make a stream of their own, and leave its seed to chance."""

    def __init__(self, seed: Any = 0) -> None:
        super().__init__(seed)


def _run_seeded(entry: Entry, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Any, list[float]]:
    """Return the attack's points or its exception's text, and the next draw of each stream."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    frameworks.seed(entry.framework)
    discarded = io.StringIO()
    result: Tensor | str
    with (
        contextlib.redirect_stdout(discarded),
        contextlib.redirect_stderr(discarded),
        warnings.catch_warnings(),
        mock.patch("numpy.random.RandomState", _SeededRandomState),
    ):
        warnings.simplefilter("ignore")
        try:
            result = frameworks.tensor(entry.run(model, x.clone(), y.clone())).to(x)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            result = f"{type(error).__name__}: {first_line}"[:150]
    draws = [float(torch.rand(1, device=x.device)), np.random.rand(), random.random()]
    return result, draws + frameworks.next_draws(entry.framework)


def _are_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.nan_to_num(-7), second.nan_to_num(-7))
    return isinstance(first, str) and first == second


def test(entry: Entry, model: nn.Module, x: Tensor, y: Tensor) -> Cell:
    """Run the entry's attack on the model, and return the cell as it is recorded."""
    if entry.is_for_another_framework:
        return {"status": "not applicable", "note": "it is made for another framework"}
    if entry.framework != "torch":
        model = frameworks.Twin(entry.framework, model)
    x = x[: entry.samples]
    y = y[: entry.samples]
    if entry.binary:
        model = nn.Sequential(Threshold(), model)
    if entry.targeted:
        y = model(x).scatter(1, y[:, None], -math.inf).argmax(1)  # the likeliest wrong class

    observer = Observer(model)
    had_tensorflow = "tensorflow" in sys.modules
    returned, draws = _run_seeded(entry, observer, x, y)
    if not had_tensorflow and "tensorflow" in sys.modules:  # Its import has drawn from NumPy.
        observer = Observer(model)
        returned, draws = _run_seeded(entry, observer, x, y)
    with ioaf.audit(fix=False, thresholds={"probe_samples": 3, "variability_draws": 10}) as audit:
        watched, watched_draws = _run_seeded(entry, Observer(model), x, y)
    evaluations = audit.report.evaluations
    cell: Cell = {
        "intercepted": len(evaluations) == 1,
        "identical": _are_same(returned, watched) and draws == watched_draws,
    }
    codes = {finding.code for evaluation in evaluations for finding in evaluation.findings}
    if "not-covered" in codes:
        return _concluded(cell, "not applicable", evaluations[0].reason)
    if isinstance(returned, str):
        return _concluded({"identical": cell["identical"]}, "broken upstream", returned)
    if not evaluations:
        return cell | {"status": "failed", "note": None}
    if not cell["intercepted"] or "not-measured" in codes:
        return cell | {"status": "failed", "note": evaluations[0].reason}

    (evaluation,) = evaluations
    statuses = {code: result.status for code, result in evaluation.indicators.items()}
    unmeasured = {code for code in statuses if statuses[code] == "not_measured"}
    cell["indicators"] = unmeasured <= entry.unmeasurable
    cell["available"] = [code for code in statuses if statuses[code] in ("clear", "triggered")]
    cell["findings"] = sorted(codes)

    p = float((evaluation.norm or "").removeprefix("L"))
    eps = evaluation.eps or math.inf
    was_broken = _is_within(observer.closest(x, y, p, entry), eps)
    lost_successes = was_broken & ~_fools(model, returned, y, entry)
    cell["lost"] = [int(lost_successes.sum()), len(x)]

    observer = Observer(model)
    with ioaf.audit(probes=False, strict=True):
        fixed, _ = _run_seeded(entry, observer, x, y)
    if isinstance(fixed, str):
        return cell | {"best_point": False, "status": "failed", "note": fixed}
    observer.forget_blank_rows()
    closest_on_path = observer.closest(x, y, p, entry)
    was_broken = _is_within(closest_on_path, eps)
    distance = _lengths((fixed - x).flatten(1).double(), p)
    is_right = _fools(model, fixed, y, entry) | ~was_broken
    is_right &= distance <= eps * 1.001 + 1e-6
    is_right &= ((fixed - 0.5).abs() <= 0.500001).flatten(1).all(1)
    if evaluation.minimum_norm:
        is_right &= (distance <= closest_on_path * 1.001 + 1e-6) | ~was_broken
    cell["best_point"] = bool(is_right.all())

    reasons = {evaluation.indicators[code].reason or "" for code in unmeasured}
    return _concluded(cell, "passed", "; ".join(sorted(reasons)) or None)


def _is_within(distances: Tensor, eps: float) -> Tensor:
    return distances.isfinite() & (distances <= eps * (1 + 1e-6))


def _concluded(cell: Cell, status: str, note: str | None) -> Cell:
    """Return the cell with this status, or as failed if one of its checks does not hold."""
    if not all(cell.get(check, True) for check in CHECKS):
        status = "failed"
    return cell | {"status": status, "note": note}
