"""Lists as unchecked the input gradients that belong to no evaluation and to no training.

We promise to account for every input gradient that a watched program takes, so that an attack which
we fail to recognise does not vanish from the report. `discovery` adds each gradient that it cannot
explain, with a reason that tells the user what to do.

A gradient waits for a few backward passes, since an optimiser's step may show it to be training. It
is withdrawn, even after it was listed, if an attack turns out to use the same *part* of the
program, such as its line or its module.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ..adapters.registry import model_wrappers
from ..evaluation.grouping import Source
from ..evaluation.identity import Site
from ..evaluation.options import Options
from ..evaluation.session import Session
from ..evaluation.totals import Totals
from ..evaluation.watched_call import WatchedCall
from .observing.query import Frames, Query, route_of, site_of
from .observing.threads import thread

_BEFORE_A_STEP = 3  # An optimiser's step claims the gradients of this many backward passes.

_NAME_IT = "If that is an attack, name it with --watch FILE:FUNC"
NOT_FOLLOWED = (
    f"it takes input gradients, and no query or result was seen to follow them. {_NAME_IT}"
)
NO_CLEAN = f"it takes input gradients, and their clean inputs are nowhere around it. {_NAME_IT}"
NO_MODULE = (
    "it takes input gradients through no nn.Module that is called on these inputs. "
    "If that is an attack, put its whole model in one"
)
CAPTURED = "it takes input gradients while a CUDA graph is captured, where we can read nothing"
IN_A_MODULE = f"a module that no evaluation attacks takes gradients inside its call. {_NAME_IT}"


def source_at(site: Site, attack: str = "unknown", samples: int = 0) -> Source:
    """Return how the report names a hand-written attack at this line of the program."""
    return Source("handwritten", None, site, model_wrappers(), attack, samples)


def list_unchecked(
    source: Source, session: Session, options: Options, why: str, code: str = "not-covered"
) -> Totals:
    """Add an entry to the report that says `why` this attack was not checked, and return it."""
    watched = WatchedCall(source, session, options)
    totals = watched.skip(code, why)
    watched.conclude()
    return totals


@dataclass(frozen=True)
class _Gradient:
    source: Source
    why: str
    passes_before: int
    part: Hashable


class Unaccounted:
    """Holds one thread's unexplained gradients, until they are explained or listed."""

    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._options = options
        self._waiting: deque[_Gradient] = deque()
        self._passes = 0
        self._listed: defaultdict[Hashable, set[Totals]] = defaultdict(set)
        self._claimed: set[Hashable] = set()  # Attacks use these parts.
        self._latest_step: object = None
        self._untraced: deque[Query] = deque()

    def add(self, frames: Frames, rows: int, why: str, part: Hashable = None) -> None:
        """Add a gradient of so many rows, which these running functions have taken."""
        if part not in self._claimed:
            name = frames[0][0].f_code.co_name if frames else "unknown"
            source = source_at(site_of(frames), name.replace("<module>", "input gradient"), rows)
            self._waiting.append(_Gradient(source, why, self._passes, part))

    def add_other(self, frames: Frames, rows: int, inside: object) -> None:
        """Add a gradient that belongs to no query. It may be `inside` a module."""
        if inside is None:
            # Further gradients by the same lines of one call, on one batch, are further steps.
            step = (frames[:1], route_of(frames), rows, id(thread.loaded))
            new_samples = 0 if step == self._latest_step else rows
            self._latest_step = step
            self.add(frames, new_samples, NO_MODULE, _line(frames))
        else:
            self.add(frames, rows, IN_A_MODULE, _module(inside))

    def withdraw(self, part: Hashable) -> None:
        """Drop the gradients that this part has taken so far, but not its later ones."""
        self._claim(part)
        self._claimed.discard(part)

    def add_unfollowed(self, query: Query, rows: int, *, is_idle: bool) -> None:
        """Add a gradient that nothing followed. It `is_idle` if no sample moved, as at eps 0."""
        part = ("idle", query.route) if is_idle else None
        self.add(query.frames, rows, NOT_FOLLOWED, part)

    def await_gradient(self, query: Query) -> None:
        """Keep a query whose clean inputs are unknown, to be listed if its gradient is taken."""
        self._untraced.append(query)
        if len(self._untraced) > _BEFORE_A_STEP:
            self._untraced.popleft()

    def count_pass(self) -> None:
        """Count a backward pass, and list the gradients that have now waited long enough."""
        self._passes += 1
        while self._untraced:
            query = self._untraced.popleft()
            if query.backward.happened:
                self.add(query.frames, len(query.points), NO_CLEAN)
        while self._waiting and self._waiting[0].passes_before < self._passes - _BEFORE_A_STEP:
            self._list(self._waiting.popleft())

    def note_used(self, frames: Frames, inside: object) -> None:
        """Note that an attack takes the gradient at this line, or `inside` this module."""
        if inside is None:
            self._claim(_line(frames))
        else:
            self._claim(_module(inside))

    def note_attacked(self, modules: Iterable[object]) -> None:
        """Note that an evaluation attacks these modules, which explains gradients inside them."""
        for module in modules:
            self._claim(_module(module))

    def note_trained(self) -> None:
        """Note an optimiser's step, which shows the waiting gradients to be training."""
        self._waiting.clear()
        self._latest_step = None

    def flush(self) -> None:
        """List all waiting gradients now."""
        self._latest_step = None
        while self._waiting:
            self._list(self._waiting.popleft())

    def _claim(self, part: Hashable) -> None:
        """Withdraw the gradients of this part of the program, and accept no further ones."""
        if part not in self._claimed:
            self._claimed.add(part)
            self._waiting = deque(gradient for gradient in self._waiting if gradient.part != part)
            self._session.hidden |= self._listed.pop(part, set())

    def _list(self, gradient: _Gradient) -> None:
        totals = list_unchecked(gradient.source, self._session, self._options, gradient.why)
        self._session.hidden.discard(totals)
        self._listed[gradient.part].add(totals)


def _module(module: object) -> Hashable:
    return type(module).__qualname__, id(module)


def _line(frames: Frames) -> Hashable:
    return "line", route_of(frames[:1])
