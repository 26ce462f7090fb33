"""One cell: an attack run bare, watched and fixed, and judged by an observer of its queries."""

import contextlib
import io
import math
import random
import warnings
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import ioaf_adapters as ioaf

from .catalogue import Entry

Cell = dict[str, Any]
CHECKS = ("intercepted", "identical", "indicators", "best_point")


class Observer(nn.Module):
    """Keeps every query, with its label and how far that led. Shares no code with the recorder."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.queries: list[tuple[Tensor, Tensor]] = []
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.model(x)
        self.queries.append((x.detach().clone(), scores.detach().clone()))
        return scores

    def closest(self, x: Tensor, y: Tensor, p: float, entry: Entry) -> Tensor:
        """For each sample, the distance to the closest adversarial query near it, in the box.

        Infinite if there is none, or if that one is adversarial only in the batch that it came in.
        """
        same = [
            query for query in self.queries if query[0].shape[1:] == x.shape[1:] and len(query[0])
        ]
        found = torch.full((len(x),), math.inf, dtype=torch.float64, device=x.device)
        best = x.flatten(1).double()
        for points, scores in same:
            points = points.flatten(1).double()
            distances = _lengths(points[:, None] - x.flatten(1), p)
            nearest = distances <= distances.amin(1, keepdim=True)
            euclidean = torch.cdist(points, x.flatten(1).double())
            nearest &= euclidean <= euclidean.amin(1, keepdim=True)
            if entry.in_order and len(points) == len(x):
                nearest = torch.eye(len(x), dtype=torch.bool, device=x.device)
            in_box = ((points >= 0) & (points <= 1)).all(1, keepdim=True)
            wrong = scores.amax(1, keepdim=True) - scores[:, y] > 1e-3
            if entry.targeted:
                wrong = scores[:, y] - scores.topk(2).values[:, 1:] > 1e-3
            lowest, rows = distances.where(nearest & in_box & wrong, math.inf).min(0)
            best = points[rows].where((lowest < found)[:, None], best)
            found = found.minimum(lowest)
        labels = self.model(best.view_as(x).to(x.dtype)).argmax(1)
        return found.where((labels == y) == entry.targeted, math.inf)


class _Threshold(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x >= 0.5).to(x.dtype)


def _lengths(steps: Tensor, p: float) -> Tensor:
    if p == 0:
        return (steps.abs() > 1e-6).sum(-1).double()
    return torch.linalg.vector_norm(steps, p, dim=-1)


class _Seeded(np.random.RandomState):
    """Some of ART's attacks make a stream of their own, and leave its seed to chance."""

    def __init__(self, seed: Any = 0) -> None:
        super().__init__(seed)


def _seeded(entry: Entry, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Any, list[float]]:
    """The attack's result or exception, and the next draw from each random stream."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    quiet = io.StringIO()
    result: Tensor | str
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        try:
            with warnings.catch_warnings(), mock.patch("numpy.random.RandomState", _Seeded):
                warnings.simplefilter("ignore")
                result = torch.as_tensor(entry.run(model, x.clone(), y.clone())).detach().to(x)
        except Exception as error:
            result = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:150]
    return result, [float(torch.rand(1, device=x.device)), np.random.rand(), random.random()]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.nan_to_num(-7), second.nan_to_num(-7))
    return isinstance(first, str) and first == second


def test(entry: Entry, model: nn.Module, x: Tensor, y: Tensor) -> Cell:
    x, y = x[: entry.samples], y[: entry.samples]
    if entry.binary:
        model = nn.Sequential(_Threshold(), model)
    if entry.targeted:
        y = model(x).scatter(1, y[:, None], -math.inf).argmax(1)
    observer = Observer(model)
    returned, draws = _seeded(entry, observer, x, y)
    with ioaf.audit(fix=False, thresholds={"probe_samples": 3, "variability_draws": 10}) as run:
        watched, watched_draws = _seeded(entry, Observer(model), x, y)
    evaluations = run.report.evaluations
    cell: Cell = {
        "intercepted": len(evaluations) == 1,
        "identical": _same(returned, watched) and draws == watched_draws,
    }
    codes = {finding.code for each in evaluations for finding in each.findings}
    if "not-covered" in codes:
        return _concluded(cell, "not applicable", evaluations[0].reason)
    if isinstance(returned, str):
        return _concluded({"identical": cell["identical"]}, "broken upstream", returned)
    if not cell["intercepted"] or "not-measured" in codes:
        return cell | {"status": "failed", "note": evaluations[0].reason if evaluations else None}

    (evaluation,) = evaluations
    states = {code: each.status for code, each in evaluation.indicators.items()}
    unmeasured = {code for code in states if states[code] == "not_measured"}
    cell["indicators"] = unmeasured <= entry.unmeasurable
    cell["available"] = [code for code in states if states[code] in ("clear", "triggered")]
    cell["findings"] = sorted(codes)
    p, eps = float((evaluation.norm or "").removeprefix("L")), evaluation.eps or math.inf
    reach = eps * (1 + 1e-6)
    fooled = (model(returned).argmax(1) == y) == entry.targeted
    on_path = observer.closest(x, y, p, entry)
    cell["lost"] = [int((on_path.isfinite() & (on_path <= reach) & ~fooled).sum()), len(x)]

    observer = Observer(model)
    with ioaf.audit(probes=False, strict=True):
        fixed, _ = _seeded(entry, observer, x, y)
    if isinstance(fixed, str):
        return cell | {"best_point": False, "status": "failed", "note": fixed}
    # A library's marks of failure are queried too, and are no successes.
    observer.queries = [
        (q[q.flatten(1).any(1)], s[q.flatten(1).any(1)]) for q, s in observer.queries
    ]
    on_path = observer.closest(x, y, p, entry)
    distance = _lengths((fixed - x).flatten(1).double(), p)
    due = on_path.isfinite() & (on_path <= reach)
    right = ((model(fixed).argmax(1) == y) == entry.targeted) | ~due
    right &= (distance <= eps * 1.001 + 1e-6) & ((fixed - 0.5).abs() <= 0.500001).flatten(1).all(1)
    if evaluation.minimum_norm:
        right &= (distance <= on_path * 1.001 + 1e-6) | ~due
    cell["best_point"] = bool(right.all())
    reasons = {evaluation.indicators[code].reason or "" for code in unmeasured}
    return _concluded(cell, "passed", "; ".join(sorted(reasons)) or None)


def _concluded(cell: Cell, status: str, note: str | None) -> Cell:
    failed = not all(cell.get(check, True) for check in CHECKS)
    return cell | {"status": "failed" if failed else status, "note": note}
