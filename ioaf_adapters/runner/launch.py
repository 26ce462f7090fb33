"""Runs the user's program as Python would, and then sums up."""

import atexit
import os
import runpy
import sys
import threading
import types
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any

from ..reporting.notices import Stderr
from . import imports
from .ending import Ending, Enough
from .plan import Plan
from .process import flush_streams, start
from .signals import die_of


def launch(plan: Plan, command: list[str], *, is_module: bool) -> int:
    """Run `command`, which is a script or a module with its arguments. Return the exit status."""
    process, owner = start(plan), os.getpid()
    ending = Ending.by_error(_shown(_execute(command, is_module)))
    if os.getpid() == owner:
        try:
            if ending.error is None:
                _join_threads()
            process.close(ending)
            _shut_down()
            process.close(ending)
        except KeyboardInterrupt as interrupt:
            process.close(ending := Ending.by_error(interrupt))
    else:  # a fork of the program has reached its end
        process.close(ending)
    flush_streams()
    if (status := process.end(ending)) < 0:
        die_of(-status)
    return status


def _execute(command: list[str], is_module: bool) -> BaseException | None:
    sys.argv[:] = command
    target, main = command[0], types.ModuleType("__main__")
    try:
        if is_module:
            sys.path[0] = os.getcwd()
            sys.modules["__main__"] = main
            run_as_main: Any = vars(runpy)["_run_module_as_main"]  # what `python -m` calls
            run_as_main(target)
        elif os.path.isdir(target) or target.endswith((".pyz", ".zip", ".pyc")):
            del sys.path[0]
            runpy.run_path(target, run_name="__main__")
        else:
            path = os.path.abspath(target)
            sys.path[0] = os.path.dirname(os.path.realpath(path))
            main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
            sys.modules["__main__"] = main
            exec(imports.compiled(path), vars(main))
    except BaseException as error:
        return error
    return None


def _shown(error: BaseException | None) -> BaseException | None:
    """Print what Python prints. Returns what ends the program, which its excepthook may change."""
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            Stderr(sys.stderr).write(f"{error.code}\n")
    elif error is not None and not isinstance(error, Enough):
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
            trace = trace.tb_next
        try:
            sys.excepthook(type(error), error.with_traceback(trace), trace)
        except SystemExit as instead:
            return _shown(instead)
        except Exception:
            sys.__excepthook__(type(error), error, trace)
    return error


def _join_threads() -> None:
    """An executor's threads wait for the shutdown, and a model may need them until then."""
    for thread in threading.enumerate():
        is_pool = type(thread).__module__.startswith("concurrent") or "PoolExecutor" in thread.name
        if thread is not threading.current_thread() and not thread.daemon and not is_pool:
            thread.join()


def _shut_down() -> None:
    """Python's own last steps, early. They end the workers, which then write their parts."""
    with suppress(Exception):  # an open executor can raise. Python tries again, and only prints it.
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
