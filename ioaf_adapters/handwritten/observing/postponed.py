"""Holds back the queries, or forward passes, whose scores the program has not used yet.

Looking at a query reads its tensors, which makes the program wait for its GPU. A warm-up or a
timing loop should not pay for that. So `tap` keeps such queries here, and releases them only once
the program computes with some scores.
"""

from collections import deque
from collections.abc import Callable

from .comparisons import Comparisons
from .query import Query

_MOST_QUERIES = 6  # Each holds a copy of its inputs.


class PostponedQueries:
    """Keeps a few queries in order, and gives each to `pass_on` when it is released.

    `comparisons` knows whether a query's scores are still alive.
    """

    def __init__(self, comparisons: Comparisons, pass_on: Callable[[Query], None]) -> None:
        self._comparisons = comparisons
        self._pass_on = pass_on
        self._queries: deque[Query] = deque()

    def __bool__(self) -> bool:
        return bool(self._queries)

    def add(self, query: Query) -> None:
        """Drop the queries whose scores are gone. If too many remain, pass on the oldest."""
        follows = self._comparisons.follows
        self._queries = deque(earlier for earlier in self._queries if follows(earlier.uses))
        self._queries.append(query)
        if len(self._queries) > _MOST_QUERIES:
            self._pass_on(self._queries.popleft())

    def release(self) -> None:
        while self._queries:
            self._pass_on(self._queries.popleft())
