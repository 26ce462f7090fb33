"""Ends an IPython cell that ran an attack with a summary of what is new."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._interruptions import raise_if_interruption
from ..evaluation.session import LOCK, Session, report_and_sources
from ..reporting import Report, Result, describe_error, tell
from ..reporting.notices import Stderr, ipython
from ..reporting.table import Overview

_EVENT = "post_run_cell"
_Sessions = Callable[[], Sequence[Session]]


def arrange(sessions: _Sessions) -> None:
    """Once. Outside IPython it does nothing."""
    if (shell := ipython()) is None:
        return
    if not any(isinstance(each, _CellSummary) for each in shell.events.callbacks[_EVENT]):
        shell.events.register(_EVENT, _CellSummary(shell, sessions))


class _CellSummary:
    def __init__(self, shell: Any, sessions: _Sessions) -> None:
        self._shell, self._sessions = shell, sessions
        self._seen = self._calls()

    def _calls(self) -> dict[int, int]:
        """Of each evaluation, by its number."""
        with LOCK:
            return {it: its.calls for each in self._sessions() for it, its in each.shown()}

    def __call__(self, outcome: Any) -> None:
        before, self._seen = self._seen, self._calls()
        new = {number for number, calls in self._seen.items() if calls != before.get(number)}
        if new and not isinstance(getattr(outcome, "result", None), Report | Result):  # it shows
            try:
                self._show(new)
            except Exception as error:
                raise_if_interruption(error)
                tell(f"this cell's summary could not be made: {describe_error(error)}")

    def _show(self, new: set[int]) -> None:
        from ..reporting import html, terminal

        report, numbers = report_and_sources(*self._sessions())
        fresh = [
            it for it, number in zip(report.evaluations, numbers, strict=True) if number in new
        ]
        overview = Overview(report.evaluations).part(fresh)
        words = terminal.plain(overview, report.run, brief=True)
        if hasattr(self._shell, "kernel"):
            self._shell.display_pub.publish(
                {"text/plain": words, "text/html": html.compact(overview, report.run)}
            )
        else:  # a terminal would show it on the program's stdout
            Stderr(sys.stderr).write(f"{words}\n")
