"""The ways out of a process that skip Python's own ending: `os._exit` and `os.exec*`."""

import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

Command = tuple[str, list[str], Mapping[Any, Any]]  # a program, its arguments, its environment

leave, _execv, _execve = os._exit, os.execv, os.execve


def intercept(end: Callable[[int], int], before_exec: Callable[[Command], Command]) -> None:
    """`end` turns the program's status into the process's. The other exec functions call these."""

    def _exit(status: int) -> NoReturn:
        status = operator.index(status)
        try:
            status = end(status)
        finally:
            leave(status)

    def execve(path: Any, argv: Any, env: Any) -> NoReturn:
        # Else it raises, as it does for each folder that execvp tries in vain.
        if not isinstance(path, int) and os.path.isfile(path) and os.access(path, os.X_OK) and argv:
            path, argv, env = before_exec((os.fsdecode(path), [*map(os.fsdecode, argv)], env))
        if env is os.environ:  # which lacks what putenv has set
            _execv(path, argv)
        _execve(path, argv, env)

    def execv(path: Any, argv: Any, /) -> NoReturn:
        execve(path, argv, os.environ)

    ours: dict[Any, Any] = {leave: _exit, _execv: execv, _execve: execve}
    for original, function in ours.items():
        functools.update_wrapper(function, original).__module__ = "os"  # where pickle finds it
        setattr(os, original.__name__, function)
