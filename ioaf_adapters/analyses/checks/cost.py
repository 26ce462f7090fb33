"""Runs one check within the user's time limit, and notes what it took."""

import time
from collections.abc import Callable
from dataclasses import replace

from ...core import Model
from ...core.time_limit import TimeLimit, stop_if_late
from ...reporting import Check


def not_run(limit: TimeLimit) -> Check:
    """Return the outcome of a check that the limit has prevented, or has cut short."""
    return Check("not_measured", f"not run to its end, since {limit} ran out")


def with_cost(test: Callable[[], Check], model: Model, limit: TimeLimit) -> Check:
    """Return the test's outcome, with its time, its queries and its passes."""
    start = time.monotonic()
    cost_before = model.cost
    check = not_run(limit)
    with limit.enforced():
        stop_if_late()
        check = test()
    cost = model.cost - cost_before
    seconds = round(time.monotonic() - start, 2)
    return replace(check, seconds=seconds, queries=cost.queries, passes=cost.passes)
