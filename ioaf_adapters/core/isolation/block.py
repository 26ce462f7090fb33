"""The block in which all our queries are made."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...reporting import warn
from ..model_state import ModelState, state_of
from ..restoring import assigned
from . import stand_ins
from .hooks import mute_or_follow_hooks
from .modules import prepare, refuse_sharded, run_eagerly
from .random_streams import RandomStreams
from .reachable import Reachable
from .selection import Selection, copy_from_now_on
from .signals import DeferredSignals, HandlerRaised
from .silence import silence
from .slots import Slot
from .snapshot import Changes, Snapshot
from .stand_ins import StandIn, Unrestorable
from .threads import Threads
from .writable import survey

T = TypeVar("T")

# Random streams and shared models are process-wide: two of our blocks must not interleave.
_LOCK = threading.RLock()
_SEED_STRIDE = 1_000_003  # a prime, so that the runs of two seeds share no draws


class _Thread(threading.local):
    is_unwatched = False
    blocks: tuple["Isolation", ...] = ()


_thread = _Thread()


def is_unwatched() -> bool:
    return _thread.is_unwatched


def unwatched() -> assigned:
    """Meanwhile this thread starts no evaluation: it is inside one, or runs an attack of ours."""
    return assigned(_thread, "is_unwatched", value=True)


class Isolation:
    """Once a query has changed the model, each further one meets it as the block found it."""

    def __init__(self, undo: ExitStack, seed: int, insist: bool) -> None:
        self._undo = undo
        self._seed = seed
        self._insist = insist
        self._stand_ins: dict[str, list[StandIn]] = {}
        self._snapshots: list[Snapshot] = []
        self._leftovers: list[str] = []  # what `insist` has let through
        self._queries = 0
        self._has_changed = False
        self._rewinds = True
        is_outermost = not _thread.blocks
        self._signals: DeferredSignals
        self._threads: Threads
        if is_outermost:
            self._signals = DeferredSignals(undo)
            self._threads = Threads()
            undo.callback(self._threads.end)
            _prepare_process(undo, self._threads)
        else:
            self._signals = current_isolation()._signals
            self._threads = current_isolation()._threads
        self._streams = RandomStreams(undo, self._threads, is_outermost)

    def _enter(self, state: ModelState, companions: Iterable[object]) -> None:
        self._reachable = self._survey([state.source])
        of_others = set[nn.Module]()
        if not self._threads.is_alone:  # Another thread may be training one of these.
            of_others.update(state_of(self._reachable.passed_over()).modules)
        survey((module for module in state.modules if module not in of_others), self._reachable)
        hides_modules = not self._reachable.modules
        self._shield(self._reachable, None if hides_modules else Reachable().walk(companions))
        self._reseed()
        if hides_modules:
            self._shield_on_sight()

    def _survey(self, roots: Iterable[object]) -> Reachable:
        return survey(roots, Reachable(only_named=not self._threads.is_alone))

    @property
    def has_generators(self) -> bool:
        return bool(self._reachable.generators)

    @property
    def written(self) -> list[Tensor]:
        """The tensors that the queries wrote to. It is complete once the block has ended."""
        return self._snapshots[0].written

    def has_changed(self) -> bool:
        """Whether any query so far has changed the model."""
        is_advanced = any(map(stand_ins.is_advanced, self._all_stand_ins()))
        self._has_changed = self._has_changed or is_advanced or self._snapshots[0].has_changed()
        return self._has_changed

    def shields(self, module: nn.Module) -> bool:
        """Return whether this module is put back when the block ends."""
        return self._reachable.has(module)

    def consults(self, name: str) -> bool:
        """Whether the model's code computes with what goes by this name."""
        return name in self._reachable.consulted

    def twice(self, query: Callable[[], T]) -> tuple[T, T, Changes]:
        """Two results in a row on the same random draws, and what the second query changed."""
        self._rewind()
        self._rewinds = False
        try:
            self._reseed()
            first = query()
            between = Snapshot(Selection(self._survey(self._reachable.roots), self._threads))
            self._reseed()
            second = query()
            changes = between.changes()
        finally:
            self._rewinds = True
        for name, same_name in self._stand_ins.items():
            if any(map(stand_ins.is_advanced, same_name)):
                changes[name] = "number"
        return first, second, changes

    def reseed(self, number: int) -> None:
        """From here on, the draws depend on the block's seed and this number alone."""
        self._streams.seed(self._seed + _SEED_STRIDE * number)

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        """Each such block draws the same numbers. Afterwards the streams go on where they were."""
        with self._streams.kept():
            self._reseed()
            yield

    def _before_query(self) -> None:
        if not self._insist and (refusal := self._refusal()):  # the model has swallowed it
            raise refusal
        # A model that is unchanged so far is looked at ever more seldom.
        is_due = self._queries and not self._queries & (self._queries - 1)
        self._queries += 1
        if self._rewinds and (self._has_changed or (is_due and self.has_changed())):
            self._rewind()

    def _rewind(self) -> None:
        self._snapshots[0].rewind()
        for stand_in in self._all_stand_ins():
            stand_ins.rewind(stand_in)

    def _reseed(self) -> None:
        self._streams.seed(self._seed)

    @contextmanager
    def _handed_back(self) -> Iterator[None]:
        """Meanwhile the program finds its state as it left it, and what it changes will stay."""
        for snapshot in self._snapshots:
            snapshot.rewind(thoroughly=True)
        try:
            with self._streams.given_back():
                yield
        finally:
            for snapshot in self._snapshots:
                snapshot.retake()

    def _all_stand_ins(self) -> Iterator[StandIn]:
        return (stand_in for same_name in self._stand_ins.values() for stand_in in same_name)

    def _refusal(self) -> Unrestorable | None:
        return next(filter(None, map(stand_ins.refusal, self._all_stand_ins())), None)

    def _shield(self, reachable: Reachable, readers: Reachable | None) -> None:
        """Arrange for all that `reachable` holds to be as it is now when the block ends."""
        undo = self._undo
        refuse_sharded(reachable.modules)
        mute_or_follow_hooks(undo, reachable, self._threads, readers)
        for module in reachable.modules:
            prepare(undo, module)
        for name, item, slot in reachable.outside:
            if slot and slot.get() is item:
                self._stand_in_for(name, slot)
            elif not slot and not self._insist:
                raise Unrestorable.for_using(name, item)
        selection = Selection(reachable, self._threads)
        for name in selection.shared:
            self._note_shared(name)
        self._streams.add(selection.generators)
        snapshot = Snapshot(selection)
        self._snapshots.append(snapshot)
        undo.callback(snapshot.restore)
        snapshot.drop_gradients()

    def _stand_in_for(self, name: str, slot: Slot) -> None:
        item = slot.get()
        stand_in = StandIn(name, item, self._insist, self._threads)
        self._stand_ins.setdefault(name, []).append(stand_in)

        def put_back() -> None:
            stand_ins.retire(stand_in)
            if slot.get() is stand_in:
                slot.set(item)

        self._undo.callback(put_back)
        slot.set(stand_in)

    def _note_shared(self, name: str) -> None:
        message = f"a query of the model would change {name!r}, which another thread changes too"
        if not self._insist:
            raise Unrestorable(message)
        self._leftovers.append(message)

    def _shield_on_sight(self) -> None:
        """For a callable that hides its modules: shield those that its first query calls."""
        thread = threading.get_ident()
        met: list[Reachable] = []

        def before_forward(module: nn.Module, _: Any) -> None:
            is_first = threading.get_ident() == thread and self._queries <= 1
            if is_first and not any(reachable.has(module) for reachable in met):
                met.append(self._survey([module]))
                self._shield(met[-1], readers=None)

        hook = nn.modules.module.register_module_forward_pre_hook(before_forward)
        self._undo.callback(hook.remove)

    def _conclude(self) -> None:
        """Say what our queries have left behind."""
        refusal = self._refusal()
        if refusal and not self._insist:
            raise refusal
        for message in filter(None, [refusal, *self._leftovers]):
            warn(f"{message}. It was queried all the same, as asked")
        for snapshot in self._snapshots:
            for name, item in snapshot.missed():
                copy_from_now_on(name)
                warn(
                    f"our queries made the model write to {name!r} ({type(item).__name__}), which "
                    "its code did not show and we had not copied. That write was not undone"
                )


@contextmanager
def isolated(
    state: ModelState, seed: int, insist: bool = False, companions: Iterable[object] = ()
) -> Iterator[Isolation]:
    """Run on random streams seeded with `seed`, in silence, then put all state back.

    A query that could not be undone raises `Unrestorable` before it leaves a trace. With `insist`,
    for a user who has asked for the queries, it is made, with a warning. `companions` are the
    user's other functions that run in the block, such as a detector. A hook that they need runs.
    """
    try:
        with _LOCK, ExitStack() as undo:
            block = Isolation(undo, seed, insist)
            undo.enter_context(torch.inference_mode(False))
            undo.callback(setattr, _thread, "blocks", _thread.blocks)
            block._enter(state, companions)
            _thread.blocks += (block,)
            yield block
    except HandlerRaised as carrier:
        if _thread.blocks or carrier.__cause__ is None:
            raise
        raise carrier.__cause__ from None
    block._conclude()


def _prepare_process(undo: ExitStack, threads: Threads) -> None:
    silence(undo, threads)
    run_eagerly(undo)
    # Weights cast without a graph must not stay in the cache of the user's autocast block.
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


def current_isolation() -> Isolation:
    return _thread.blocks[-1]


def before_query() -> None:
    blocks = _thread.blocks
    if blocks and blocks[0]._signals.is_overdue and all(block._rewinds for block in blocks):
        _deliver_signals(blocks)
    for block in blocks:
        block._before_query()


def _deliver_signals(blocks: tuple[Isolation, ...]) -> None:
    """Pause a long block, so that a handler runs on the program's own state."""
    with ExitStack() as resume:
        for block in reversed(blocks):
            resume.enter_context(block._handed_back())
        resume.enter_context(blocks[0]._threads.paused())
        try:
            blocks[0]._signals.deliver()
        except Exception as error:
            raise HandlerRaised from error
