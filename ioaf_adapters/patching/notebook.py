"""Ends an IPython cell that ran an attack with a summary of the evaluations that changed.

A notebook's process does not exit, so its user would never see the summary that a script gets at
its end. `patch_all` calls `arrange` for this.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._interruptions import raise_if_interruption
from ..evaluation.session import LOCK, Session, report_and_numbers
from ..reporting import Report, Result, describe_error, tell
from ..reporting.notices import Stderr, ipython
from ..reporting.table import Overview

_EVENT = "post_run_cell"
_Sessions = Callable[[], Sequence[Session]]


def arrange(sessions: _Sessions) -> None:
    """Have IPython sum up these sessions after each cell, unless it does so already.

    Outside IPython this does nothing.
    """
    shell = ipython()
    if shell is None:
        return
    if not any(isinstance(callback, _CellSummary) for callback in shell.events.callbacks[_EVENT]):
        shell.events.register(_EVENT, _CellSummary(shell, sessions))


class _CellSummary:
    """The callback that IPython runs after each cell."""

    def __init__(self, shell: Any, sessions: _Sessions) -> None:
        self._shell = shell
        self._sessions = sessions
        self._known_calls = self._count_calls()

    def _count_calls(self) -> dict[int, int]:
        """Return how many calls each evaluation has, by the evaluation's number."""
        counts = {}
        with LOCK:
            for session in self._sessions():
                for number, totals in session.shown():
                    counts[number] = totals.calls
        return counts

    def __call__(self, outcome: Any) -> None:
        before = self._known_calls
        now = self._count_calls()
        self._known_calls = now
        changed = {number for number, calls in now.items() if calls != before.get(number)}
        shows_itself = isinstance(getattr(outcome, "result", None), Report | Result)
        if not changed or shows_itself:
            return
        try:
            self._show(changed)
        except Exception as error:
            raise_if_interruption(error)
            tell(f"this cell's summary could not be made: {describe_error(error)}")

    def _show(self, changed: set[int]) -> None:
        from ..reporting import html, terminal

        report, numbers = report_and_numbers(*self._sessions())
        numbered = zip(numbers, report.evaluations, strict=True)
        evaluations = [evaluation for number, evaluation in numbered if number in changed]
        overview = Overview(report.evaluations).part(evaluations)
        words = terminal.plain(overview, report.run, brief=True)
        if hasattr(self._shell, "kernel"):
            self._shell.display_pub.publish(
                {"text/plain": words, "text/html": html.compact(overview, report.run)}
            )
        else:  # IPython in a terminal would publish it on the program's stdout.
            Stderr(sys.stderr).write(f"{words}\n")
