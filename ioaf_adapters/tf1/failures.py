"""Keeps our errors from a program that imports TensorFlow or builds its graph."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._interruptions import raise_if_interruption
from ..evaluation.session import Watching
from ..reporting import describe_error


@contextmanager
def reported(watching: Watching) -> Iterator[None]:
    """Warn the user of an error in this block, and let the program go on."""
    session, options = watching
    try:
        yield
    except Exception as error:
        raise_if_interruption(error)
        if options.strict:
            raise
        message = f"an attack in a graph may go unseen: watching it raised {describe_error(error)}"
        session.warn_once("graph", message)
