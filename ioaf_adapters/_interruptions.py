"""Keeps our guards from catching the exceptions of the program's signal handlers.

Python runs a handler between any two statements, ours included. Its exception, often a timeout,
then looks like an error of the code that it interrupted. So a guard that catches `Exception`,
`OSError` or `RuntimeError` while the program runs needs this module. A guard in an isolation block
does not, since that block defers signals.
"""

import _signal  # type: ignore[import-not-found]  # `ioaf run` wraps the functions of `signal`.
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType

SIGNAL_NUMBERS = sorted(_signal.valid_signals())


def _is_interruption(error: BaseException) -> bool:
    """Return whether a signal handler raised this error."""
    handlers = map(_signal.getsignal, SIGNAL_NUMBERS)
    handler_codes = {getattr(handler, "__code__", None) for handler in handlers}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        callee.f_code in handler_codes or _has_arguments_of_handler(callee, caller)
        for caller, callee in pairwise(frames)
    )


def _has_arguments_of_handler(callee: FrameType, caller: FrameType) -> bool:
    """Return whether the callee was given a signal's number and then its caller's frame.

    This shows a handler that is no plain function, or that has uninstalled itself.
    """
    names, rest_name, _, values = inspect.getargvalues(callee)
    arguments = [values.get(name) for name in names]
    rest = values.get(rest_name or "")
    if isinstance(rest, tuple):
        arguments += rest
    return any(frame is caller and isinstance(number, int) for number, frame in pairwise(arguments))


def raise_if_interruption(error: BaseException) -> None:
    """Raise an error that we have caught again, if a signal handler raised it."""
    if _is_interruption(error):
        raise error


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these kinds of errors, unless a signal handler raised them."""
    try:
        yield
    except kinds as error:
        raise_if_interruption(error)
