"""Runs the user's program as Python would, and then sums up."""

import contextlib
import os
import runpy
import signal
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from ..reporting import Report, ReportError, examples
from . import imports, journal
from .plan import Plan
from .process import Enough, Process, start

NOTHING_SEEN = 3

_HINT = (
    "ioaf: if the program does attack a PyTorch classifier, name the attack with --watch "
    "FILE:FUNC. A loop that takes no gradients is not found by itself."
)


class _Terminated(BaseException):
    """SIGTERM, as an exception that unwinds the program."""


def launch(plan: Plan, is_module: bool, check: bool) -> int:
    process, owner = start(plan), os.getpid()
    process.journal.update()
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda *_: _terminate(owner))
    error = _execute(plan.command, is_module)
    if os.getpid() != owner:  # a fork of the program has reached its end
        return _status(error)
    if error is None or isinstance(error, SystemExit):
        _join_threads_and_workers()
    status = _status(error)
    report = _final_report(process, error, status)
    if plan.examples:
        report.save_examples(plan.examples)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    report.show(sys.stderr)
    if isinstance(error, _Terminated | KeyboardInterrupt):  # die of it, as the program would have
        number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
        signal.signal(number, signal.SIG_DFL)
        os.kill(owner, number)
    if status == 0 and not report.evaluations:
        print(_HINT, file=sys.stderr)
        return NOTHING_SEEN
    passed = all(each.verdict == "no_known_failure" for each in report.evaluations)
    return status or int(check and not passed)


def _terminate(owner: int) -> None:
    if os.getpid() == owner:
        raise _Terminated
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherited this handler
    os.kill(os.getpid(), signal.SIGTERM)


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


def _join_threads_and_workers() -> None:
    for thread in threading.enumerate():
        is_pool = type(thread).__module__.startswith("concurrent") or "PoolExecutor" in thread.name
        if thread is not threading.current_thread() and not thread.daemon and not is_pool:
            thread.join()
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            # An executor's workers wait for the interpreter's exit, and have written their calls.
            pools = sys.modules.get("concurrent.futures.process")
            executors = getattr(pools, "_threads_wakeups", ())
            if not child.daemon and not executors:
                child.join()


def _status(error: BaseException | None) -> int:
    if error is None or isinstance(error, Enough | _Terminated):
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    return 1


def _cause(error: BaseException | None, status: int) -> str | None:
    if isinstance(error, Enough):
        return "it was ended by --max-samples"
    if isinstance(error, _Terminated):
        return "the program was terminated"
    if isinstance(error, SystemExit) or error is None:
        return f"the program exited with status {status}" if status else None
    return f"the program raised {type(error).__name__}"


def _final_report(process: Process, error: BaseException | None, status: int) -> Report:
    """This process's evaluations and its children's, whose files are then not needed."""
    own, path = process.finish(_cause(error, status), error), process.journal.path
    parts = {}
    for child in journal.child_paths(path, process.run):
        try:
            parts[child] = _part(child)
        except (ReportError, OSError) as failure:
            print(f"ioaf: a child's part is left out: {failure}", file=sys.stderr)
    report = Report.combine([own, *parts.values()])
    try:
        report.save(path)
    except OSError as failure:
        print(f"ioaf: the report was not saved: {failure}", file=sys.stderr)
    else:
        for child in parts:
            child.unlink(missing_ok=True)
            journal.examples_path(child).unlink(missing_ok=True)
    return report


def _part(path: Path) -> Report:
    part, kept = Report.load(path), journal.examples_path(path)
    count = len(part.evaluations)
    found = examples.read(kept, count) if kept.exists() else [{}] * count
    return Report(part.evaluations, part.run, found)
