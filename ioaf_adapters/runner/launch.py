"""Runs the user's program in this process as Python would, and then ends the run.

The program gets the `sys.argv`, `sys.path`, `__main__`, traceback and exit status that it would get
without us. Its threads and its `atexit` functions may still run attacks, so Python's own last steps
are taken here, before the report is made.
"""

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
from .ending import Ending, EnoughSamples
from .plan import Plan
from .process import WatchedProcess, flush_streams, start_first_process
from .signals import die_of

_SUFFIXES_FOR_RUNPY = (".pyz", ".zip", ".pyc")


def launch(plan: Plan, command: list[str], *, is_module: bool) -> int:
    """Run `command`, which is a script or a module with its arguments. Return the exit status."""
    process = start_first_process(plan)
    first_pid = os.getpid()
    error = _execute(command, is_module=is_module)
    ending = Ending.by_error(_print_as_python_does(error))

    if os.getpid() == first_pid:
        ending = _shut_down(process, ending)
    else:  # A fork of the program has reached its end.
        process.close(ending)
    flush_streams()
    status = process.end(ending)
    if status < 0:
        die_of(-status)
    return status


def _execute(command: list[str], *, is_module: bool) -> BaseException | None:
    """Run the program, and return what it raised."""
    sys.argv[:] = command
    target = command[0]
    main = types.ModuleType("__main__")
    try:
        if is_module:
            sys.path[0] = os.getcwd()
            sys.modules["__main__"] = main
            run_as_main: Any = vars(runpy)["_run_module_as_main"]  # `python -m` calls this.
            run_as_main(target)
        elif os.path.isdir(target) or target.endswith(_SUFFIXES_FOR_RUNPY):
            del sys.path[0]
            runpy.run_path(target, run_name="__main__")
        else:
            path = os.path.abspath(target)
            sys.path[0] = os.path.dirname(os.path.realpath(path))
            main.__file__ = path
            main.__loader__ = SourceFileLoader("__main__", path)
            sys.modules["__main__"] = main
            exec(imports.compiled(path), vars(main))
    except BaseException as error:
        return error
    return None


def _print_as_python_does(error: BaseException | None) -> BaseException | None:
    """Print the error. Return the one that ends the program, which its excepthook may change."""
    if error is None or isinstance(error, EnoughSamples):
        return error
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            Stderr(sys.stderr).write(f"{error.code}\n")
        return error

    trace = _without_our_frames(error.__traceback__)
    try:
        sys.excepthook(type(error), error.with_traceback(trace), trace)
    except SystemExit as exit_request:
        return _print_as_python_does(exit_request)
    except Exception:
        sys.__excepthook__(type(error), error, trace)
    return error


def _without_our_frames(trace: types.TracebackType | None) -> types.TracebackType | None:
    while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
        trace = trace.tb_next
    return trace


def _shut_down(process: WatchedProcess, ending: Ending) -> Ending:
    """Let the program finish, and measure what it leaves. Ctrl-C meanwhile changes the ending."""
    try:
        if ending.error is None:
            _join_threads()
        process.close(ending)
        _take_pythons_last_steps()
        process.close(ending)  # Those steps may have run further attacks.
    except KeyboardInterrupt as interrupt:
        ending = Ending.by_error(interrupt)
        process.close(ending)
    return ending


def _join_threads() -> None:
    """Wait for the program's threads, except those of an executor.

    An executor's threads wait for the shutdown, and a model may need them until then.
    """
    for thread in threading.enumerate():
        is_pool = type(thread).__module__.startswith("concurrent") or "PoolExecutor" in thread.name
        if thread is not threading.current_thread() and not thread.daemon and not is_pool:
            thread.join()


def _take_pythons_last_steps() -> None:
    """Take them early, since they end the workers, which then write their parts of the report."""
    with suppress(Exception):  # An open executor can raise. Python tries again, and only prints it.
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
