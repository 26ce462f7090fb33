"""Intercepts the ways out of a process that skip Python's own ending: `os._exit` and `os.exec*`.

Neither runs `atexit` functions, so the report would be lost. `process.py` therefore has this module
replace them by functions that let it save the report first.
"""

import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

Command = tuple[str, list[str], Mapping[Any, Any]]
"""This has the path of a program, its arguments and its environment."""

exit_at_once = os._exit
_original_execv = os.execv
_original_execve = os.execve


def intercept(before_exit: Callable[[int], int], before_exec: Callable[[Command], Command]) -> None:
    """Replace `os._exit`, `os.execv` and `os.execve`, which all other exec functions call.

    `before_exit` is given the program's exit status, and returns the one to exit with.
    `before_exec` is given the command that the program asks for, and returns the one to execute.
    """

    def _exit(status: int) -> NoReturn:
        status = operator.index(status)
        try:
            status = before_exit(status)
        finally:
            exit_at_once(status)

    def execve(path: Any, argv: Any, env: Any) -> NoReturn:
        # Any other call raises, as it does for each folder that `execvp` tries in vain.
        if _is_executable(path) and argv:
            command = os.fsdecode(path), list(map(os.fsdecode, argv)), env
            path, argv, env = before_exec(command)
        if env is os.environ:  # That mapping lacks what `putenv` has set, which `execv` passes on.
            _original_execv(path, argv)
        _original_execve(path, argv, env)

    def execv(path: Any, argv: Any, /) -> NoReturn:
        execve(path, argv, os.environ)

    _replace(exit_at_once, _exit)
    _replace(_original_execv, execv)
    _replace(_original_execve, execve)


def _is_executable(path: Any) -> bool:
    is_descriptor = isinstance(path, int)
    return not is_descriptor and os.path.isfile(path) and os.access(path, os.X_OK)


def _replace(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    functools.update_wrapper(replacement, original)
    replacement.__module__ = "os"  # Pickle looks for the function there.
    setattr(os, original.__name__, replacement)
