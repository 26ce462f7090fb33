"""Tells our queries from the rest of the program, which may go on running in other threads.

Isolation changes things that all threads share, such as `sys.stdout` and the global random streams.
A thread that loads data or trains another model meanwhile must not notice. So each substitute of
ours asks `Threads.is_ours` who is calling it, and `ByThread` is the general form of one.

Isolation is simpler and quicker if we are *alone*, which means that no other thread may run the
program's code. A *service* thread, such as that of a progress bar, does not count for this.
"""

import operator
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from ..bytecode.frames import stack_from
from ..origins import is_of_the_user, is_ours

# Their threads only show progress, keep logs or move data. They touch no model and draw nothing.
_SERVICES = (
    *("tqdm.", "rich.", "ipykernel.", "IPython.", "zmq.", "debugpy.", "pydevd.", "_pydevd_bundle."),
    *("execnet.", "wandb.", "tensorboard.", "tensorboardX.", "torch.", "multiprocessing.queues."),
)


class Threads:
    """The threads of the process when a block of our queries begins.

    `stacks` holds the frames of each other thread that may run the program's code, outermost first.
    """

    def __init__(self) -> None:
        self._querying = threading.get_ident()
        self._is_paused = False
        innermost = sys._current_frames()
        del innermost[self._querying]
        self._others = set(innermost)
        main = threading.main_thread().ident
        stacks = {ident: stack_from(frame)[::-1] for ident, frame in innermost.items()}
        self.stacks = [
            stack for ident, stack in stacks.items() if ident == main or not _is_service(stack)
        ]
        self.is_alone = not self.stacks

    def is_ours(self) -> bool:
        """Return whether the calling thread works for our queries, and not for the program.

        If nothing else ran when the block began, a new thread is the model's, as in `DataParallel`.
        """
        if self._is_paused:
            return False
        if self.is_alone:
            return threading.get_ident() not in self._others
        return threading.get_ident() == self._querying

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count all threads as the program's for a block, in which ours runs a signal handler."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def end(self) -> None:
        """Let whoever has kept a substitute of ours reach the real thing through it from now on."""
        self._is_paused = True
        self.stacks = []


def _is_service(stack: list[FrameType]) -> bool:
    """Return whether we or a service started this thread, and it runs no code of the user's."""
    if any(is_of_the_user(frame.f_code, frame.f_globals) for frame in stack):
        return False
    modules = (str(frame.f_globals.get("__name__")) for frame in stack)
    module = next((name for name in modules if name != "threading"), "")
    return is_ours(module) or f"{module}.".startswith(_SERVICES)


class ByThread:
    """Stands for the object `ours` in our queries, and for `theirs` in the rest of the program."""

    def __init__(self, threads: Threads, ours: Any, theirs: Any) -> None:
        self.__threads = threads
        self.__ours = ours
        self.__theirs = theirs

    def __chosen(self) -> Any:
        return self.__ours if self.__threads.is_ours() else self.__theirs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__chosen(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__chosen()(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Let a copy or a pickle hold the program's object, and nothing of ours."""
        return pickled_as(self.__theirs)


def pickled_as(replacement: object) -> Any:
    """Return the result of a `__reduce__` by which this object takes the pickled one's place."""
    return operator.getitem, ([replacement], 0)


def substitute(undo: ExitStack, table: dict[Any, Any], key: Any, value: Any) -> None:
    """Put `value` into the table until `undo` closes, unless the program replaces it meanwhile."""
    original = table[key]

    def put_back() -> None:
        if table.get(key) is value:
            table[key] = original

    undo.callback(put_back)
    table[key] = value
