"""Deals with the workers of `multiprocessing`, which it dismisses with SIGTERM even if all is well.

`signals.py` catches that signal to save the worker's part of the report. This module tells it
whether the worker was cut short, and makes sure that the worker does end.
"""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from ..patching.summary import is_worker

# A worker waits for its next task in one of these modules.
_WAITING_MODULES = frozenset(
    {"multiprocessing.queues", "multiprocessing.connection", "multiprocessing.synchronize"}
)
# A worker that has no more tasks runs this function of this module.
_EXIT_FUNCTION = ("multiprocessing.util", "_exit_function")

# A worker is reminded of SIGTERM this often, and is killed after this many reminders.
_REMINDER_SECONDS = 0.2
_MOST_REMINDERS = 50


def is_idle_worker(frame: FrameType | None) -> bool:
    """Return whether this process is a worker, and was in none of its tasks at this frame."""
    if frame is None or not is_worker():
        return False
    stack = [caller for caller, _ in traceback.walk_stack(frame)]
    if any((_module_of(caller), caller.f_code.co_name) == _EXIT_FUNCTION for caller in stack):
        return True
    modules = [_module_of(caller) for caller in stack]
    if not _WAITING_MODULES.isdisjoint(modules):
        return True
    return _innermost_of_program(modules).startswith("multiprocessing.")


def is_in_pool() -> bool:
    """Return whether a `Pool` would wait for ever, should this thread's task never return."""
    if not is_worker():
        return False
    stack = traceback.walk_stack(None)
    return any(_module_of(caller) == "multiprocessing.pool" for caller, _ in stack)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _innermost_of_program(modules: Iterable[str]) -> str:
    """Return the first module that is neither ours nor running a finaliser."""
    for module in modules:
        if not module.startswith(("ioaf_adapters.", "weakref")):
            return module
    return ""


def insist_on_sigterm(has_handler_yet_to_run: Callable[[], bool]) -> None:
    """In a worker, start a thread that makes sure that SIGTERM ends the process.

    The parent waits for a worker that it has terminated. But Python runs no handler while the main
    thread is stuck in C, or if the signal came just before that thread blocked on a lock. So our
    thread learns of signals through Python's wake-up pipe, sends SIGTERM again, and finally kills
    the process. It does so at once if the parent has gone, since the worker's part is then useless.
    """
    if not is_worker() or not hasattr(signal, "pthread_kill"):
        return
    read_end, write_end = os.pipe()
    main_thread = threading.get_ident()
    parent = os.getppid()
    os.set_blocking(write_end, False)
    programs_pipe = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    if programs_pipe != -1:  # There can be only one, and the program needs its own.
        signal.set_wakeup_fd(programs_pipe)
        return

    def detach_in_child() -> None:
        current_pipe = signal.set_wakeup_fd(-1)
        if current_pipe != write_end:
            signal.set_wakeup_fd(current_pipe)

    def insist() -> None:
        while os.read(read_end, 1)[0] != signal.SIGTERM:
            pass
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return  # The program has a handler of its own. Ours is disguised as `SIG_DFL`.
        reminders = 0
        while reminders < _MOST_REMINDERS and os.getppid() == parent:
            time.sleep(_REMINDER_SECONDS)
            if has_handler_yet_to_run():
                reminders += 1
                signal.pthread_kill(main_thread, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGKILL)

    os.register_at_fork(after_in_child=detach_in_child)
    threading.Thread(target=insist, name="ioaf-sigterm", daemon=True).start()
