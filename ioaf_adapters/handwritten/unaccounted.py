"""Input gradients that belong to no evaluation and to no training. They are listed as unchecked."""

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
from .query import Frames, Query, place_of, site_of

_BEFORE_A_STEP = 3  # backward passes. A gradient among the last so many was trained on

_NAME_IT = "If that is an attack, name it with --watch FILE:FUNC"
NOT_FOLLOWED = (
    f"it takes input gradients, and no query or result was seen to follow them. {_NAME_IT}"
)
NO_CLEAN = f"it takes input gradients, and their clean inputs are nowhere around it. {_NAME_IT}"
NO_CLASSIFIER = (
    "it takes input gradients through no nn.Module that maps these inputs to class "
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
    """`passes` is the number of backward passes before it, and `part` what may own it."""

    source: Source
    why: str
    passes: int
    part: Hashable


class Unaccounted:
    """A gradient waits for a few backward passes, since an optimiser's step may yet claim it.

    It is struck off when an attack turns out to use the same line, or the same module.
    """

    def __init__(self, session: Session, options: Options) -> None:
        self._session, self._options = session, options
        self._waiting: deque[_Gradient] = deque()
        self._passes = 0
        self._listed: defaultdict[Hashable, set[Totals]] = defaultdict(set)
        self._owned: set[Hashable] = set()
        self._samples: defaultdict[int, set[int]] = defaultdict(set)  # their marks, by place
        self._unplaced: deque[Query] = deque()

    def add(self, frames: Frames, rows: int, why: str, part: Hashable = None) -> None:
        if part not in self._owned:
            name = frames[0][0].f_code.co_name if frames else "unknown"
            source = source_at(site_of(frames), name.replace("<module>", "input gradient"), rows)
            self._waiting.append(_Gradient(source, why, self._passes, part))

    def add_other(self, frames: Frames, rows: int, inside: object) -> None:
        """One that no classifier's query had, maybe `inside` a module."""
        if inside is None:
            self.add(frames, rows, NO_CLASSIFIER, _line(frames))
        else:
            self.add(frames, rows, IN_A_MODULE, _module(inside))

    def note_missed(self, place: int, marks: list[int]) -> None:
        self._samples[place].update(marks)

    def strike_off(self, part: Hashable) -> None:
        self._own(part)
        self._owned.discard(part)

    def add_opening(self, query: Query, rows: int, is_idle: bool) -> None:
        """It `is_idle` if the samples were scored again unchanged, as they are at eps 0."""
        self.add(query.frames, rows, NOT_FOLLOWED, ("idle", query.place) if is_idle else None)

    def await_gradient(self, query: Query) -> None:
        """Its samples are not known."""
        self._unplaced.append(query)
        if len(self._unplaced) > _BEFORE_A_STEP:
            self._unplaced.popleft()

    def note_query(self, query: Query) -> None:
        """It may be the rest of the latest one."""
        if self._unplaced and self._unplaced[-1].is_part_of(query.network):
            self._unplaced.pop()

    def has_missed(self, place: int, marks: list[int]) -> bool:
        """Whether other samples of the attack that begins here were missed.

        If the same ones come back, that was an earlier stage of a sweep.
        """
        if not self._samples[place].isdisjoint(marks):
            self._samples[place].clear()
            self.strike_off(("idle", place))
        return bool(self._samples[place])

    def count_pass(self) -> None:
        self._passes += 1
        while self._unplaced:
            if (query := self._unplaced.popleft()).backward.happened:
                self.add(query.frames, len(query.points), NO_CLEAN)
        while self._waiting and self._waiting[0].passes < self._passes - _BEFORE_A_STEP:
            self._list(self._waiting.popleft())

    def note_used(self, frames: Frames, inside: object) -> None:
        """An attack takes this gradient."""
        self._own(_line(frames) if inside is None else _module(inside))

    def note_attacked(self, modules: Iterable[object]) -> None:
        for module in modules:
            self._own(_module(module))

    def note_trained(self) -> None:
        self._waiting.clear()

    def flush(self) -> None:
        while self._waiting:
            self._list(self._waiting.popleft())

    def _own(self, part: Hashable) -> None:
        if part not in self._owned:
            self._owned.add(part)
            self._waiting = deque(each for each in self._waiting if each.part != part)
            self._session.hidden |= self._listed.pop(part, set())

    def _list(self, gradient: _Gradient) -> None:
        totals = list_unchecked(gradient.source, self._session, self._options, gradient.why)
        self._session.hidden.discard(totals)
        self._listed[gradient.part].add(totals)


def _module(module: object) -> Hashable:
    return type(module).__qualname__, id(module)


def _line(frames: Frames) -> Hashable:
    return "line", place_of(frames[:1])
