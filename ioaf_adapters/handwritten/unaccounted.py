"""Input gradients that belong to no evaluation and to no training. They are listed as unchecked."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

from ..adapters.registry import model_wrappers
from ..evaluation.grouping import Source
from ..evaluation.identity import Site
from ..evaluation.options import Options
from ..evaluation.session import Session
from ..evaluation.totals import Totals
from ..evaluation.watched_call import WatchedCall
from .query import Frames, Query, site_of

_BEFORE_A_STEP = 3  # backward passes. A gradient among the last so many was trained on

_NAME_IT = "If that is an attack, name it with --watch FILE:FUNC"
NOT_FOLLOWED = (
    f"it takes input gradients, and no query or result was seen to follow them. {_NAME_IT}"
)
NO_CLEAN = f"it takes input gradients, and their clean inputs are nowhere around it. {_NAME_IT}"
NO_CLASSIFIER = (
    "it takes input gradients through no nn.Module that maps these inputs to two or more class "
    "scores. If that is an attack, put its whole model in one"
)
IN_A_MODULE = f"a module that no evaluation attacks takes gradients inside its call. {_NAME_IT}"


def source_at(site: Site, attack: str = "unknown", samples: int = 0) -> Source:
    return Source("handwritten", None, site, model_wrappers(), attack, samples)


def list_unchecked(source: Source, session: Session, options: Options, why: str) -> Totals:
    watched = WatchedCall(source, session, options)
    totals = watched.skip("not-covered", why)
    watched.conclude()
    return totals


@dataclass(frozen=True)
class _Gradient:
    source: Source
    why: str
    passes: int  # before it
    inside: int | None
    caller: tuple[FrameType, ...] | None


class Unaccounted:
    """A gradient waits for a few backward passes, since an optimiser's step may yet claim it."""

    def __init__(self, session: Session, options: Options) -> None:
        self._session, self._options = session, options
        self._waiting: deque[_Gradient] = deque()
        self._passes = 0
        self._inside: dict[int, set[Totals]] = {}
        self._attacked, self._places = set[int](), set[int]()
        self._unplaced: Query | None = None

    def add(self, frames: Frames, rows: int, why: str, inside: object = None) -> None:
        if id(inside) not in self._attacked:
            name = (
                frames[0][0].f_code.co_name.replace("<module>", "input gradient")
                if frames
                else "unknown"
            )
            source, module = (
                source_at(site_of(frames), name, rows),
                None if inside is None else id(inside),
            )
            callers = None if why == NOT_FOLLOWED else tuple(frame for frame, _ in frames)
            self._waiting.append(_Gradient(source, why, self._passes, module, callers))

    def await_gradient(self, query: Query) -> None:
        """Its samples are not known."""
        self._unplaced = query

    def has_listed(self, place: int) -> bool:
        return place in self._places

    def count_pass(self) -> None:
        query, self._unplaced, self._passes = self._unplaced, None, self._passes + 1
        if query and query.backward.happened:
            self.add(query.frames, len(query.points), NO_CLEAN)
        while self._waiting and self._waiting[0].passes < self._passes - _BEFORE_A_STEP:
            self._list(self._waiting.popleft())

    def note_attack(self, frame: FrameType) -> None:
        """The gradients that its function has just taken are a part of it."""
        self._waiting = deque(
            it for it in self._waiting if it.caller is None or frame not in it.caller
        )

    def note_attacked(self, modules: Iterable[object]) -> None:
        """So are those inside an attacked model."""
        for module in set(map(id, modules)) - self._attacked:
            self._attacked.add(module)
            self._session.hidden |= self._inside.pop(module, set())

    def note_trained(self) -> None:
        self._waiting.clear()

    def flush(self) -> None:
        while self._waiting:
            self._list(self._waiting.popleft())

    def _list(self, gradient: _Gradient) -> None:
        if gradient.inside not in self._attacked:
            totals = list_unchecked(gradient.source, self._session, self._options, gradient.why)
            self._places.add(gradient.source.site.route)
            if gradient.inside:
                self._inside.setdefault(gradient.inside, set()).add(totals)
