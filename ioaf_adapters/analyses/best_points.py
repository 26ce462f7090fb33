"""Turns the best points of an entered problem into what an evaluation keeps of them.

That is a copy of each adversarial example, for a proof, and on request pictures of a few.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from ..attacks import Problem
from ..core import Region
from ..core.judge import is_clear_gain
from ..core.sample_identity import ids_in
from ..evaluation.illustrations import MOST_PICTURES, can_be_pictured, picture_of
from ..evaluation.kept_examples import examples_at, needs_example, task_of
from ..reporting.data import Evaluation, Picture
from ..reporting.examples import Example, Examples


def examples_in(problem: Problem, robust: Tensor) -> Examples:
    """Return copies of the adversarial ones among the best points.

    `robust` has the share of passes that each point withstands, shape (n,).
    """
    keys = list(zip(ids_in(problem.threat), problem.goal.names, strict=True))
    robust = robust.cpu()
    correct = problem.correct.cpu()
    is_needed = needs_example(problem.goal, correct, robust, is_random=problem.random)
    if problem.goal.is_by_pixel:
        is_needed = torch.ones_like(is_needed)
    best: dict[Hashable, Example] = {}
    needed_rows = is_needed.nonzero()[:, 0]
    size = problem.model.batch_size or len(problem)
    for start in range(0, len(needed_rows), size):
        rows = needed_rows[start : start + size]
        threat = problem.threat.select(rows)
        points = problem.best.points[rows]
        found = examples_at(points, threat, robust[rows], Region(threat).distance(points))
        for row, example in zip(rows.tolist(), found, strict=True):
            if example.beats(best.get(keys[row])):
                best[keys[row]] = example
    records = {
        "id": [digest for digest, _ in keys],
        "label": problem.goal.names,
        "clean": correct.tolist(),
        "robust": robust.tolist(),
    }
    recovered = {key: example.point for key, example in best.items()}
    return replace(task_of(problem.threat), best=best, recovered=recovered, records=records)


def pictures_of_gains(problem: Problem, before: Evaluation, robust: Tensor) -> list[Picture]:
    """Picture the best points of a few samples that survived `before`, and are not `robust`."""
    threat = problem.threat
    if not can_be_pictured(threat, problem.goal):
        return []
    survived = torch.tensor(before.records["best_point"], device=robust.device)
    best = problem.best
    labels = problem.goal.names
    pictures = []
    for row in is_clear_gain(survived - robust).nonzero()[:MOST_PICTURES, 0].tolist():
        points = (threat.clean[row], best.points[row])
        pictures.append(picture_of(row, labels[row], best.predicted[row], *points, threat))
    return [picture for picture in pictures if picture]
