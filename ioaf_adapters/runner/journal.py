"""Keeps a process's part of the report on disk while it runs."""

import time
from collections.abc import Callable
from dataclasses import replace

from ..evaluation.session import Session, report_of
from ..reporting import Report
from .plan import Plan

# Writing earns this share of the time that passes, and may save up or overdraw what it earns.
# So a run's first calls, and all slow ones, are each written, and quick ones in groups.
_SHARE_OF_TIME = 0.02
_SAVED_SECONDS = 0.25


class Journal:
    """Until the run ends and says otherwise, what `save` gets says that it is partial."""

    def __init__(self, session: Session, plan: Plan, save: Callable[[Report], None]) -> None:
        self._session, self._plan, self._save = session, plan, save
        self.latest = self.labelled(Report(), None)
        self._is_behind = False
        self._credit, self._counted = _SAVED_SECONDS, time.monotonic()

    def labelled(self, report: Report, ended_by: str | None, partial: bool = True) -> Report:
        command, options = self._plan.command, self._plan.options()
        run = replace(report.run, command=command, options=options)
        report.run = replace(run, partial=partial, ended_by=ended_by)
        return report

    def update(self) -> None:
        """The session has changed. Write it, if there is time to spare."""
        now, self._is_behind = time.monotonic(), True
        earned, self._counted = (now - self._counted) * _SHARE_OF_TIME, now
        self._credit = min(_SAVED_SECONDS, self._credit + earned)
        if self._credit > 0:
            self.catch_up()

    def catch_up(self) -> None:
        if self._is_behind:
            start, self._is_behind = time.monotonic(), False
            try:
                self.latest = self.labelled(report_of(self._session), None)
                self._save(self.latest)
            finally:
                self._credit -= time.monotonic() - start
