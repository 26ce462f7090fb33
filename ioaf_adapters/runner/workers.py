"""`multiprocessing` dismisses its workers with SIGTERM, even when all has gone well."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from ..patching.summary import is_worker

_WAITING = ("multiprocessing.queues", "multiprocessing.connection", "multiprocessing.synchronize")
_LEAVING = ("multiprocessing.util", "_exit_function")
_POLL_SECONDS, _POLLS = 0.2, 50


def awaits_work(frame: FrameType | None) -> bool:
    """Whether this process is a worker, and was in none of its tasks at this frame."""
    if frame is None or not is_worker():
        return False
    stack = [each for each, _ in traceback.walk_stack(frame)]
    modules = [str(each.f_globals.get("__name__")) for each in stack]
    if _LEAVING in zip(modules, (each.f_code.co_name for each in stack), strict=True):
        return True
    theirs = (name for name in modules if not name.startswith(("ioaf_adapters.", "weakref")))
    return next(theirs, "").startswith("multiprocessing.") or any(it in _WAITING for it in modules)


def is_in_pool() -> bool:
    """Whether a `Pool` would wait for ever for the task that this thread is in."""
    stack = (frame for frame, _ in traceback.walk_stack(None))
    return is_worker() and any(
        it.f_globals.get("__name__") == "multiprocessing.pool" for it in stack
    )


def insist_on_sigterm(is_unanswered: Callable[[], bool]) -> None:
    """The parent waits for a worker that it has terminated, so ours must be sure to end.

    Python runs no handler while the main thread is stuck in C, or if the signal came just before
    it blocked on a lock. Nor is a worker's last work of use once its parent has gone.
    """
    if not is_worker() or not hasattr(signal, "pthread_kill"):
        return
    (signals, wakeup), main, parent = os.pipe(), threading.get_ident(), os.getppid()
    os.set_blocking(wakeup, False)
    if (theirs := signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(theirs)
        return

    def in_child() -> None:
        if (current := signal.set_wakeup_fd(-1)) != wakeup:
            signal.set_wakeup_fd(current)

    def insist() -> None:
        while os.read(signals, 1)[0] != signal.SIGTERM:
            pass
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return  # the program has a handler of its own
        unanswered = 0
        while unanswered < _POLLS and os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
            if is_unanswered():
                unanswered += 1
                signal.pthread_kill(main, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGKILL)

    os.register_at_fork(after_in_child=in_child)
    threading.Thread(target=insist, name="ioaf-sigterm", daemon=True).start()
