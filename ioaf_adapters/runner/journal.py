"""Keeps a process's report on disk while the program runs, so that a crash loses little.

To write the report after every attack call would slow down a program with many quick calls. So
writing has a credit of time, which grows by a share of the time that passes, and which each write
uses up or even overdraws. A run's first calls, and all slow ones, are then each written, and quick
ones in groups.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from ..evaluation.session import Session, report_of
from ..reporting import Report
from .plan import Plan

_SHARE_OF_TIME = 0.02
_MOST_CREDIT_SECONDS = 0.25


class Journal:
    """Passes the session's report to `save` now and then, marked as partial."""

    def __init__(self, session: Session, plan: Plan, save: Callable[[Report], None]) -> None:
        self._session = session
        self._plan = plan
        self._save = save
        self.latest = self.labelled(Report())  # This is the report as it was last written.
        self._is_behind = False
        self._credit_seconds = _MOST_CREDIT_SECONDS
        self._credited_until = time.monotonic()

    def labelled(
        self, report: Report, *, partial: bool = True, ended_by: str | None = None
    ) -> Report:
        """Give the report the run's command and options, and say how far the run has come."""
        report.run = replace(
            report.run,
            command=self._plan.command,
            options=self._plan.options(),
            partial=partial,
            ended_by=ended_by,
        )
        return report

    def update(self) -> None:
        """Note that the session has changed, and write it if there is credit left."""
        now = time.monotonic()
        self._is_behind = True
        earned = (now - self._credited_until) * _SHARE_OF_TIME
        self._credited_until = now
        self._credit_seconds = min(_MOST_CREDIT_SECONDS, self._credit_seconds + earned)
        if self._credit_seconds > 0:
            self.catch_up()

    def catch_up(self) -> None:
        """Write the session now, if it has changed since the last write."""
        if not self._is_behind:
            return
        start = time.monotonic()
        self._is_behind = False
        try:
            self.latest = self.labelled(report_of(self._session))
            self._save(self.latest)
        finally:
            self._credit_seconds -= time.monotonic() - start
