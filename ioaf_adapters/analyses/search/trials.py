"""Scores the search's candidate attacks on a few samples, and keeps the examples that they find."""

import time
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...attacks import Problem
from ...core import BestPoints, current_isolation, is_gain_beyond_chance, is_out_of_memory
from ...reporting import describe_error
from .attack import robust_error
from .stage import Runner, Stage
from .stored import decode_stage
from .surrogates import Surrogates

Trial = dict[str, Any]
"""A trial's result, as JSON. Its "stage", "rows" and "seed" are all that it takes to run it again.

It also has a "score", a "state", "seconds", "queries" and "passes". One whose state is "crashed"
has an "error", and any other has the rows that it "broke".
"""

TIE_BREAK = 0.05  # the weight of the margin beside the error: less than one sample in twelve
_SCORE_OF_CRASH = -1.0


class Trials:
    """Runs trials on a problem, none of which goes beyond the model's `last_query`.

    Their examples are set aside until `merge` is called. So the problem's best points are those of
    the sequence of attacks alone, and the next round meets what the sequence really leaves.
    """

    def __init__(self, problem: Problem, last_query: float) -> None:
        self._problem = problem
        self._last_query = last_query
        self._examples: dict[int, tuple[Tensor, BestPoints]] = {}  # rows and points, by the seed

    def score(self, stage: Stage, surrogates: Surrogates, rows: Tensor, seed: int) -> Trial:
        """Run the stage on these rows. The score is the robust error; the margin breaks ties."""
        problem = self._problem
        began = time.monotonic()
        cost_before = problem.model.cost
        result: Trial
        try:
            runner = Runner(stage, surrogates, self._last_query)
            current_isolation().reseed(seed)
            verified = problem.attempt(runner, rows)
        except Exception as error:
            if is_out_of_memory(error):  # Even one sample is too large, whatever the attack.
                raise
            result = {"score": _SCORE_OF_CRASH, "state": "crashed", "error": describe_error(error)}
        else:
            score = robust_error(problem, rows, verified.points, verified.robust)
            score -= TIE_BREAK * self._margin_left(rows, verified)
            is_gain = self._is_gain(rows, verified)
            self._examples[seed] = (rows[is_gain], verified.select(is_gain))
            result = {"score": score, "state": runner.state, "broke": rows[is_gain].tolist()}
        cost = problem.model.cost - cost_before
        return result | {
            "seconds": round(time.monotonic() - began, 2),
            "stage": asdict(stage),
            "queries": cost.queries,
            "passes": cost.passes,
            "rows": rows.tolist(),
            "seed": seed,
        }

    def _margin_left(self, rows: Tensor, verified: BestPoints) -> float:
        """Return a number from 0 to 1, which is 0.5 if the trial did as well as the sequence."""
        before = self._problem.best.rank[rows].clamp(min=0)
        after = verified.rank.clamp(min=0)
        return float((after / (before + after)).nan_to_num(0.5).mean())

    def _is_gain(self, rows: Tensor, verified: BestPoints) -> Tensor:
        gain = self._problem.best.robust[rows] - verified.robust
        return is_gain_beyond_chance(gain, is_random=self._problem.random).cpu()

    def has_run(self, trial: Trial) -> bool:
        """Return whether this process ran the trial, and so has its examples."""
        return trial["seed"] in self._examples

    def merge(self, trials: list[Trial], surrogates: Surrogates) -> int:
        """Give the problem the trials' examples that the sequence lacks, and return how many.

        A trial that another process ran is run again, if it has any such examples.
        """
        problem = self._problem
        count = 0
        for trial in trials:
            broken_rows = problem.all_rows[trial.get("broke", [])]
            if not torch.isin(problem.unbroken, broken_rows).any():
                continue
            if not self.has_run(trial):
                stage = decode_stage(trial["stage"])
                self.score(stage, surrogates, problem.all_rows[trial["rows"]], trial["seed"])
            if not self.has_run(trial):  # It crashed this time.
                continue
            rows, examples = self._examples[trial["seed"]]
            is_gain = self._is_gain(rows, examples)
            if is_gain.any():
                problem.keep(rows[is_gain], examples.select(is_gain))
            count += int(is_gain.sum())
        return count
