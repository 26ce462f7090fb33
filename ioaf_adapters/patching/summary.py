"""Prints the report of `patch_all` on stderr when a process ends.

Without `ioaf run`, nothing collects the evaluations of worker processes. So each worker that runs
an attack prints its own summary, and the parent says that its summary may be incomplete.
"""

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
_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process")


def is_worker() -> bool:
    """Return whether `multiprocessing` started this process."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def at_worker_exit(work: Callable[[], object]) -> None:
    """Run `work` when this worker ends. A forked one leaves through os._exit, past `atexit`."""
    from multiprocessing import util

    util.Finalize(None, work, exitpriority=100)


def arrange(session: Session, expects_attacks: Callable[[], bool]) -> None:
    """Have the session summed up at exit, unless that is arranged already.

    A session that has seen no attack says so only if `expects_attacks()` is true by then.
    """
    if isinstance(session.observer, _Summary):
        return
    summary = _Summary(session, expects_attacks)
    session.observer = summary
    atexit.register(summary.show)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=summary.forked)


class _Summary(Observer):
    def __init__(self, session: Session, expects_attacks: Callable[[], bool]) -> None:
        self._session = session
        self._expects_attacks = expects_attacks
        self._is_fork = False
        self._has_attacked = False
        self._is_shown = False

    @property
    def _is_child(self) -> bool:
        return self._is_fork or is_worker()

    def forked(self) -> None:
        """Start afresh in a forked child. The parent reports its own evaluations."""
        self._session.clear()
        self._is_fork = True
        self._has_attacked = False
        self._is_shown = False

    def after_call(self) -> None:
        if not self._has_attacked and self._is_child:
            tell(
                f"worker process {os.getpid()} runs attacks. It sums them up by itself, unless "
                f"it is terminated, as at the end of a `with Pool()` block. {_USE_RUN}"
            )
            if is_worker():
                at_worker_exit(self.show)
        self._has_attacked = True

    def show(self) -> None:
        """Print the summary, at most once."""
        # A data-loading worker may run the script's top level, and has nothing to tell.
        if self._is_shown or (self._is_child and not self._has_attacked):
            return
        self._is_shown = True
        report = report_of(self._session)
        if not report.evaluations and not self._expects_attacks():
            return
        # Nobody is left to read a stream in memory, so we then use the process's own.
        stream = None if isinstance(sys.stderr, io.StringIO) else sys.stderr
        stderr = Stderr(stream)
        report.show(stderr)
        if not report.evaluations:
            stderr.write(f"ioaf: {_FIND_LOOPS}\n")

        # Workers may only have loaded data. We suspect them if a pool ran or we saw no attack.
        had_workers = any(name.startswith("multiprocessing.popen_") for name in list(sys.modules))
        has_pool = any(name in sys.modules for name in _POOL_MODULES)
        if had_workers and (has_pool or not report.evaluations) and not self._is_child:
            stderr.write(f"ioaf: Attacks in worker processes are not counted here. {_USE_RUN}\n")
