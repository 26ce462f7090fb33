"""Scores attacks on a few samples, and keeps the examples that they find on the way."""

import time
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...attacks import Problem
from ...core import BestPoints, current_isolation, is_out_of_memory
from ...reporting import describe_error
from .attack import robust_error
from .stage import Runner, Stage
from .stored import decode_stage
from .surrogates import Surrogates

Trial = dict[str, Any]

TIE_BREAK = 0.05  # the weight of the margin beside the error: less than one sample in twelve
_FAILED = -1.0
_BY_CHANCE = 0.3  # of the draws on a random model


class Trials:
    """The problem's best points are those of the sequence alone, until `merge` is called."""

    def __init__(self, problem: Problem, last_query: float) -> None:
        self._problem, self._last_query = problem, last_query
        self._found: dict[int, tuple[Tensor, BestPoints]] = {}  # by the trial's seed

    def score(self, stage: Stage, surrogates: Surrogates, rows: Tensor, seed: int) -> Trial:
        """The robust test error, with the margin to break ties. A crash is a result too.

        The result has all that it takes to run the trial again.
        """
        problem, start, queries = self._problem, time.monotonic(), self._problem.model.queries
        try:
            runner = Runner(stage, surrogates, self._last_query)
            current_isolation().reseed(seed)
            found = problem.attempt(runner, rows)
        except Exception as error:
            if is_out_of_memory(error):  # even on one sample: that says nothing of this attack
                raise
            result: Trial = {"score": _FAILED, "state": "crashed", "error": describe_error(error)}
        else:
            score = robust_error(problem, rows, found.points, found.robust)
            score -= TIE_BREAK * self._margin_left(rows, found)
            broke = self._gains(rows, found)
            self._found[seed] = rows[broke], found.select(broke)
            result = {"score": score, "state": runner.state, "broke": rows[broke].tolist()}
        result |= {"seconds": round(time.monotonic() - start, 2), "stage": asdict(stage)}
        result |= {"queries": problem.model.queries - queries}
        return result | {"rows": rows.tolist(), "seed": seed}

    def _margin_left(self, rows: Tensor, found: BestPoints) -> float:
        """The mean share of the margin that the sequence so far leaves, from 0 to 1."""
        before, after = (it.clamp(min=0) for it in (self._problem.best.rank[rows], found.rank))
        return float((after / (before + after)).nan_to_num(0.5).mean())

    def _gains(self, rows: Tensor, found: BestPoints) -> Tensor:
        problem = self._problem
        return (problem.best.robust[rows] - found.robust > _BY_CHANCE * problem.random).cpu()

    def has_run(self, trial: Trial) -> bool:
        return trial.get("seed") in self._found

    def merge(self, trials: list[Trial], surrogates: Surrogates) -> int:
        """Give the problem the examples that the sequence lacks. Returns how many.

        A trial that another process ran is run again, if it has any.
        """
        problem, count = self._problem, 0
        for each in trials:
            lacks = torch.isin(problem.unbroken, problem.all_rows[each.get("broke", [])]).any()
            if lacks and not self.has_run(each):
                stage, rows = decode_stage(each["stage"]), problem.all_rows[each["rows"]]
                self.score(stage, surrogates, rows, each["seed"])
            if lacks and self.has_run(each):
                rows, found = self._found[each["seed"]]
                gains = self._gains(rows, found)
                if gains.any():
                    problem.keep(rows[gains], found.select(gains))
                count += int(gains.sum())
        return count
