"""Shows how far long work of ours has come, and how much time it still needs.

    with bar("repairing", shown=True) as show:
        show("PGD", 0.25)

Nothing appears in the first few seconds, so quick work stays silent. The bar has no thread: it is
redrawn when `show` is called, and before each pass through a model, which `before_pass` reports to
`note_pass`. Work that knows its number of passes calls `expect_passes`, and the share that is done
then follows those. `reporting/status_line.py` does the writing.
"""

import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from ..reporting.status_line import StatusLine
from .restoring import assigned, restoring

Show = Callable[[str, float], None]
"""A function that updates the bar. It takes what is being done, and the share that is done."""

_SILENT_SECONDS = 3.0
_MOST_OF_EXPECTED = 0.9  # Work that outlasts its expected passes stays at this share of them.


class _Thread(threading.local):
    bars: tuple["bar", ...] = ()
    outer_show: Show | None = None


_thread = _Thread()


@dataclass
class _ExpectedPasses:
    """So many `passes` are to take the work from the share `start` to the share `end`."""

    passes: float
    start: float
    end: float
    made: int = 0

    @property
    def share_done(self) -> float:
        part = min(self.made / max(1, self.passes), _MOST_OF_EXPECTED)
        return self.start + part * (self.end - self.start)


class bar(restoring):
    """A block that shows its progress on stderr, if it is to be `shown`. It yields a `Show`.

    Open it before `isolated`, which mutes the stream. If the work ends after so many `seconds` at
    the latest, the time left is never more than what remains of those. A bar inside another one is
    not shown.
    """

    def __init__(self, title: str, shown: bool, *, seconds: float | None = None) -> None:
        self._title = title
        self._outer_bars = _thread.bars
        self._outer_show = _thread.outer_show
        self._is_shown = shown and not self._outer_bars
        self._line = StatusLine(sys.stderr)
        self._began = monotonic()
        self._deadline = self._began + (math.inf if seconds is None else seconds)
        self._activity = ""
        self._share_done = 0.0
        self._latest_advance = self._began
        self._expected: _ExpectedPasses | None = None

    def __enter__(self) -> Show:  # type: ignore[override]
        super().__enter__()
        _thread.bars = (*self._outer_bars, self)
        return self._show

    def restore(self) -> None:
        _thread.bars = self._outer_bars
        self._line.erase()

    def _show(self, activity: str, share_done: float) -> None:
        self._activity = activity
        self._expected = None
        self._advance_to(share_done)
        self._draw()

    def _note_pass(self) -> None:
        if self._expected:
            self._advance_to(self._expected.share_done)
            self._expected.made += 1
        self._draw()

    def _advance_to(self, share_done: float) -> None:
        share_done = min(1.0, max(0.0, share_done))
        if share_done != self._share_done:
            self._share_done = share_done
            self._latest_advance = monotonic()

    def _draw(self) -> None:
        if self._outer_show:
            self._outer_show(self._activity, self._share_done)
        now = monotonic()
        if self._is_shown and now - self._began >= _SILENT_SECONDS and self._line.is_due(now):
            self._line.draw(self._text(now), now)

    def _text(self, now: float) -> str:
        """Return the line. The activity comes last, since a narrow terminal cuts off the end."""
        times = f"{_duration(now - self._began)} so far"
        seconds_left = self._seconds_left(now)
        if math.isfinite(seconds_left):
            times += f", about {_duration(seconds_left)} left"
        activity = f" ({self._activity})" if self._activity else ""
        return f"{self._title}: {self._share_done:.0%}, {times}{activity}"

    def _seconds_left(self, now: float) -> float:
        """Count down from the estimate at the latest advance, and make a new one if it is past."""
        to_deadline = max(0.0, self._deadline - now)
        if not self._share_done:
            return to_deadline
        end = self._began + (self._latest_advance - self._began) / self._share_done
        if end <= now:
            end = self._began + (now - self._began) / self._share_done
        return min(end - now, to_deadline)


def part_of(show: Show, start: float, end: float) -> Show:
    """Return the `Show` for a part of the work, which takes the whole from `start` to `end`."""
    return lambda activity, share_done: show(activity, start + share_done * (end - start))


def follow_inner_bar(show: Show, activity: str, start: float, end: float) -> assigned:
    """Return a block whose own bar, such as a repair's, takes `show` from `start` to `end`."""
    show_part = part_of(show, start, end)
    show_part(activity, 0)

    def show_inner(inner_activity: str, share_done: float) -> None:
        show_part(": ".join(filter(None, [activity, inner_activity])), share_done)

    return assigned(_thread, "outer_show", show_inner)


def note_pass() -> None:
    """Note that a pass through a model is about to be made."""
    for open_bar in _thread.bars:
        open_bar._note_pass()


def expect_passes(passes: float, until: float = 1.0) -> None:
    """Let about so many further passes take the innermost bar to the share `until`.

    This holds until the bar's `show` is next called.
    """
    if _thread.bars:
        innermost = _thread.bars[-1]
        innermost._expected = _ExpectedPasses(passes, innermost._share_done, until)


def name_activity(activity: str, passes_left: float | None = None) -> None:
    """Tell the innermost bar what is being done, and leave its share as it is.

    If the bar follows expected passes, `passes_left` is a better estimate of those that remain.
    """
    if not _thread.bars:
        return
    innermost = _thread.bars[-1]
    innermost._activity = activity
    if innermost._expected and passes_left:
        expect_passes(passes_left, until=innermost._expected.end)


def end_with(message: str) -> None:
    """Replace the open bar with a message, which is printed even if the bar is not shown."""
    outermost = _thread.bars[0]
    outermost._is_shown = False
    outermost._line.tell(message)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    minutes = round(seconds / 60)
    if minutes < 100:
        return f"{minutes} min"
    return f"{minutes / 60:.1f} h"
