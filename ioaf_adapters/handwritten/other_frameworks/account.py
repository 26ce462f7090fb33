"""Lists each line that takes an input gradient, as not checked or as part of a training.

A gradient in eager code is part of a training if the program's code goes on to train on what it
gives (see `evaluation/outlook`), and then takes a gradient for weights. We see a compiled function
only while it is traced, and not when it is called again. So a gradient there is part of a training
only if the same function also takes one for weights. An attack that is compiled by itself may serve
an evaluation too, and is listed as not checked.

We count neither calls nor samples, since compiled code hides them.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..._interruptions import raise_if_interruption
from ...evaluation.session import LOCK, Watching
from ...reporting import describe_error
from ...reporting.wording import TRAINING

if TYPE_CHECKING:  # These import torch.
    from ...evaluation.grouping import Source
    from ...evaluation.totals import Totals

_NOT_FOLLOWED = (
    "it takes input gradients in {}, where we check the libraries' attacks and follow no "
    "hand-written one. If that is an attack, give its results to ioaf.check_examples"
)
_IS_TRAINING = "a model is trained on what these input gradients give"

Trace = Hashable
"""This stands for one tracing of a compiled function. It is None in eager code."""

_FORESEEN = "foreseen"  # This is the trace of eager code that seems to be about to train.

_Line = tuple[str, int]


class _Thread(threading.local):
    is_explained = False  # The gradients that are taken now belong to something that is listed.
    training: tuple[Trace] | None = None  # A gradient for weights is being taken in this trace.


_thread = _Thread()


@contextmanager
def explained() -> Iterator[None]:
    """List no gradient of this thread for a block, such as the parts of a Jacobian."""
    before = _thread.is_explained
    _thread.is_explained = True
    try:
        yield
    finally:
        _thread.is_explained = before


def is_explained() -> bool:
    return _thread.is_explained


class Account:
    """The input gradients of one process. It lists none until `open` is called."""

    def __init__(self) -> None:
        self._watching: Watching | None = None
        self.clear()

    def open(self, watching: Watching | None) -> None:
        """List the gradients in this session from now on, or with None in no session."""
        self._watching = watching

    def clear(self) -> None:
        """Forget what has been listed, as a forked child does."""
        self._entries: dict[tuple[_Line, str], Totals] = {}
        self._sources: dict[_Line, Source] = {}
        # Each line has taken gradients in these traces, which were not seen to train.
        self._unexplained: defaultdict[_Line, set[Trace]] = defaultdict(set)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Keep an error of ours from the program, unless the user has asked for `strict`."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            if self._watching:
                session, options = self._watching
                if options.strict:
                    raise
                message = f"an attack may go unseen: reading it raised {describe_error(error)}"
                session.warn_once("gradient", message)

    def add_input_gradient(self, framework: str, trace: Trace, *, is_stepped: bool = False) -> None:
        """List the input gradient that this thread is about to take in the framework of this title.

        The array `is_stepped` if the attack updates it as a training would update a weight. The
        program's code then cannot show whether it trains.
        """
        if self._watching is None:
            return
        import_module("torch")  # Our hook on it must not run while our core is half loaded.
        from ...core import is_unwatched
        from .lines import programs_source

        if is_unwatched():  # It is a library's attack that we watch, or an attack of ours.
            return
        source = programs_source()
        line = source.site.path, source.site.line
        with LOCK:
            if None in self._unexplained[line]:  # No training can take this line off the list.
                return
            self._sources[line] = source
            is_training = _thread.training == (trace,)
            may_be_read = trace is None and not is_training and not is_stepped
            if may_be_read and self._is_trained_on(source):
                is_training = (line, TRAINING) in self._entries
                trace = _FORESEEN
            if is_training:
                self._list(line, TRAINING, _IS_TRAINING)
            else:
                self._unexplained[line].add(trace)
                self._list(line, "not-covered", _NOT_FOLLOWED.format(framework))

    def add_gradient_of_weights(self, trace: Trace) -> None:
        """Count the foreseen input gradients, and those of this trace, as training."""
        if self._watching is None:
            return
        session, _ = self._watching
        trained = {_FORESEEN, trace} - {None}
        with LOCK:
            for line, traces in self._unexplained.items():
                if traces & trained:
                    traces -= trained
                    if not traces:
                        session.hidden.add(self._entries.pop((line, "not-covered")))
                    self._list(line, TRAINING, _IS_TRAINING)

    def _is_trained_on(self, source: "Source") -> bool:
        from ...evaluation.outlook import outlook_for

        assert self._watching is not None
        session, _ = self._watching
        outlook = outlook_for(source.site, source.library, "", session.trainings.outlooks)
        return outlook.is_trained_on

    def _list(self, line: _Line, code: str, why: str) -> None:
        from ..unaccounted import list_unchecked

        assert self._watching is not None
        session, options = self._watching
        if (line, code) not in self._entries:
            totals = list_unchecked(self._sources[line], session, options, why, code)
            self._entries[line, code] = totals
            session.hidden.discard(totals)


ACCOUNT = Account()


def as_training(take_gradient: Callable[[], Any], trace: Trace) -> Any:
    """Take a gradient for weights whose loss has yet to be computed, and may hold an attack."""
    before = _thread.training
    _thread.training = (trace,)
    try:
        return take_gradient()
    finally:
        _thread.training = before


def callers() -> Iterator[FrameType]:
    """Yield the frames of this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
