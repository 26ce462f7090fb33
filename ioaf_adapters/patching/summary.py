"""The summary that `patch_all` prints when a process ends."""

import atexit
import io
import os
import sys
from collections.abc import Callable

from ..evaluation.session import Observer, Session, report_of
from ..reporting import tell
from ..reporting.notices import Stderr

_USE_RUN = "For one report of all processes, start the program with `ioaf run`."
_FIND_LOOPS = "To find hand-written attacks, start the program with `ioaf run SCRIPT`."
_POOLS = ("multiprocessing.pool", "concurrent.futures.process")


def is_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def at_worker_exit(work: Callable[[], object]) -> None:
    """A forked worker leaves through os._exit, past atexit, but runs these first."""
    from multiprocessing import util

    util.Finalize(None, work, exitpriority=100)


def arrange(session: Session, expects_attacks: Callable[[], bool]) -> None:
    """Once for a session. If it stays empty, the summary needs `expects_attacks()`."""
    if not isinstance(session.observer, _Summary):
        session.observer = summary = _Summary(session, expects_attacks)
        atexit.register(summary.show)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=summary.forked)


class _Summary(Observer):
    def __init__(self, session: Session, expects_attacks: Callable[[], bool]) -> None:
        self._session, self._expects_attacks = session, expects_attacks
        self._is_fork = self._has_attacked = self._is_shown = False

    def forked(self) -> None:
        """The parent's evaluations are the parent's to report."""
        self._session.clear()
        self._is_fork, self._has_attacked, self._is_shown = True, False, False

    def after_call(self) -> None:
        if not self._has_attacked and (self._is_fork or is_worker()):
            tell(
                f"worker process {os.getpid()} runs attacks. It sums them up by itself, unless "
                f"it is terminated, as at the end of a `with Pool()` block. {_USE_RUN}"
            )
            if is_worker():
                at_worker_exit(self.show)
        self._has_attacked = True

    def show(self) -> None:
        # A data-loading worker may run the script's top level, and has nothing to tell.
        is_child = self._is_fork or is_worker()
        if self._is_shown or (is_child and not self._has_attacked):
            return
        self._is_shown, report = True, report_of(self._session)
        if not report.evaluations and not self._expects_attacks():
            return
        # Nobody is left to read a stream in memory.
        stderr = Stderr(None if isinstance(sys.stderr, io.StringIO) else sys.stderr)
        report.show(stderr)
        if not report.evaluations:
            stderr.write(f"ioaf: {_FIND_LOOPS}\n")
        had_workers = any(name.startswith("multiprocessing.popen_") for name in list(sys.modules))
        may_attack = not report.evaluations or any(name in sys.modules for name in _POOLS)
        if had_workers and may_attack and not is_child:
            stderr.write(f"ioaf: Attacks in worker processes are not counted here. {_USE_RUN}\n")
