"""Opens and closes the block in which all our queries of the user's model are made.

`isolated` *shields* the model: it arranges for all that the model can reach to be as before when
the block ends. Each arrangement is pushed on one `ExitStack`, which is called `undo` throughout
this package. Blocks may be nested, and the code inside one finds it with `current_isolation`.

Some models change as they are queried, for example by test-time adaptation. Our figures must not
depend on the order of our queries, so such a model is *rewound* before each of them to the state in
which the block found it. `Model` calls `before_query` for that.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...reporting import warn
from ..frameworks import backend_named
from ..model_state import ModelState, state_of
from ..pacing import before_pass
from ..restoring import assigned
from ..walker.reachable import Reachable
from ..walker.slots import Slot
from ..walker.writable import survey
from . import stand_ins
from .hooks import mute_or_follow_hooks
from .modules import prepare, refuse_sharded, run_eagerly
from .random_streams import RandomStreams
from .selection import Selection, copy_from_now_on
from .signals import DeferredSignals, HandlerRaised
from .silence import silence
from .snapshot import Changes, Snapshot
from .stand_ins import StandIn, Unrestorable
from .threads import Threads

T = TypeVar("T")

# Random streams and shared models are process-wide: two of our blocks must not interleave.
_LOCK = threading.RLock()
_SEED_STRIDE = 1_000_003  # It is a prime, so that the runs of two seeds share no draws.


class _Thread(threading.local):
    is_unwatched = False
    blocks: tuple["Isolation", ...] = ()


_thread = _Thread()


def is_unwatched() -> bool:
    """Return whether this thread is inside an `unwatched` block."""
    return _thread.is_unwatched


def unwatched() -> assigned:
    """Return a block in which this thread starts no evaluation.

    It is for code that is inside an evaluation already, or that runs an attack of ours.
    """
    return assigned(_thread, "is_unwatched", value=True)


class Isolation:
    """One open block of `isolated`, which also tells what our queries have done to the model."""

    def __init__(self, undo: ExitStack, seed: int, insist: bool) -> None:
        self._undo = undo
        self._seed = seed
        self._insist = insist
        self._stand_ins: dict[str, list[StandIn]] = {}
        self._snapshots: list[Snapshot] = []  # The first is of all that we could reach at once.
        self._warnings: list[str] = []  # These are about what `insist` has let through.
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
        """Find the model's state and shield it, and seed the random streams."""
        self._reachable = self._survey([state.source])
        unused_modules: set[nn.Module] = set()
        if not self._threads.is_alone:  # Another thread may be training one of these.
            unused_modules.update(state_of(self._reachable.passed_over()).modules)
        used_modules = (module for module in state.modules if module not in unused_modules)
        survey(used_modules, self._reachable)
        hides_modules = not self._reachable.modules
        of_companions = None if hides_modules else Reachable().walk(companions)
        self._shield(self._reachable, of_companions)
        self._isolate_frameworks()
        self._reseed()
        if hides_modules:
            self._shield_modules_when_called()

    def _isolate_frameworks(self) -> None:
        """Shield what the other frameworks hold themselves, unless an outer block has done so."""
        frameworks = self._reachable.frameworks
        if frameworks:
            self._streams.add_those_of_frameworks(self._undo)
        isolated_already = [block._reachable.frameworks for block in _thread.blocks]
        for framework in frameworks.difference(*isolated_already):
            backend_named(framework).isolate(self._undo, self._threads.is_ours)

    def _survey(self, roots: Iterable[object]) -> Reachable:
        return survey(roots, Reachable(only_named=not self._threads.is_alone))

    @property
    def has_generators(self) -> bool:
        """Whether the model can reach a random generator of its own, or another framework's."""
        return bool(self._reachable.generators or self._reachable.frameworks)

    @property
    def written(self) -> list[Tensor]:
        """The tensors that the queries wrote to. It is complete once the block has ended."""
        return self._snapshots[0].written

    def has_changed(self) -> bool:
        """Return whether any query so far has changed the model."""
        if not self._has_changed:
            is_advanced = any(map(stand_ins.is_advanced, self._all_stand_ins()))
            self._has_changed = is_advanced or self._snapshots[0].has_changed()
        return self._has_changed

    def shields(self, module: nn.Module) -> bool:
        """Return whether this module is put back when the block ends."""
        return self._reachable.has(module)

    def consults(self, name: str) -> bool:
        """Return whether the model computes with what goes by this name, unlike with a log."""
        return name in self._reachable.consulted

    def twice(self, query: Callable[[], T]) -> tuple[T, T, Changes]:
        """Run a query twice on the same random draws, without rewinding the model in between.

        Return both results, and what the second run changed. What only the first changes, such as
        a cache that is filled once, is left out.
        """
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
        """Make the further draws depend on the block's seed and this number alone."""
        self._streams.seed(self._seed + _SEED_STRIDE * number)

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        """Draw the same numbers in each such block. The streams then go on where they were."""
        with self._streams.kept():
            self._reseed()
            yield

    @contextmanager
    def other_draws(self, number: int) -> Iterator[None]:
        """Draw as after `reseed(number)` in this block. The streams then go on where they were."""
        with self._streams.kept():
            self.reseed(number)
            yield

    def positions(self) -> tuple[Any, ...]:
        """Return a value that stays equal over some queries only if they drew no random number."""
        return self._streams.positions()

    def _before_query(self) -> None:
        if not self._insist:
            refusal = self._refusal()
            if refusal:  # The model has swallowed this error in an earlier query.
                raise refusal
        self._streams.seed_moved_keys()
        # A model that is unchanged so far is looked at only after 1, 2, 4, 8, ... queries.
        is_due = self._queries.bit_count() == 1
        self._queries += 1
        if self._rewinds and (self._has_changed or (is_due and self.has_changed())):
            self._rewind()

    def _rewind(self) -> None:
        with self._streams.keys_kept():
            self._snapshots[0].rewind()
        for stand_in in self._all_stand_ins():
            stand_ins.rewind(stand_in)

    def _reseed(self) -> None:
        self._streams.seed(self._seed)

    @contextmanager
    def _handed_back(self) -> Iterator[None]:
        """Let the program find its state as it left it, and keep what it changes meanwhile."""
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

    def _shield(self, reachable: Reachable, companions: Reachable | None) -> None:
        """Arrange for all that `reachable` holds to be as it is now when the block ends."""
        undo = self._undo
        refuse_sharded(reachable.modules)
        mute_or_follow_hooks(undo, reachable, self._threads, companions)
        for module in reachable.modules:
            prepare(undo, module)
        for name, item, slot in reachable.unrestorable:
            if slot and slot.get() is item:
                self._stand_in_for(name, slot)
            elif not slot and not self._insist:
                raise Unrestorable.for_using(name, item)
        selection = Selection(reachable, self._threads)
        for name in selection.shared_names:
            self._note_shared(name)
        generators = [*selection.generators, *selection.variable_streams]
        self._streams.add(generators, selection.key_streams)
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
        self._warnings.append(message)

    def _shield_modules_when_called(self) -> None:
        """Shield the modules that the first query calls, since the walker could reach none."""
        thread = threading.get_ident()
        shielded: list[Reachable] = []

        def before_forward(module: nn.Module, _: Any) -> None:
            is_first = threading.get_ident() == thread and self._queries <= 1
            if is_first and not any(reachable.has(module) for reachable in shielded):
                shielded.append(self._survey([module]))
                self._shield(shielded[-1], companions=None)

        hook = nn.modules.module.register_module_forward_pre_hook(before_forward)
        self._undo.callback(hook.remove)

    def _conclude(self) -> None:
        """Raise or warn about any trace that our queries have left."""
        refusal = self._refusal()
        if refusal and not self._insist:
            raise refusal
        for message in filter(None, [refusal, *self._warnings]):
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
    """Run a block of our queries in silence, and then put the model's whole state back.

    `state` is the model's, and `seed` decides the random numbers that are drawn in the block.

    A query that could not be undone raises `Unrestorable` before it leaves a trace. With `insist`,
    for a user who has asked for the queries, it is made all the same, with a warning.

    `companions` are the user's other functions that run in the block, such as a detector. A hook
    whose records they read is not muted.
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
    """Change the settings of the whole process, which only the outermost block has to do."""
    silence(undo, threads)
    run_eagerly(undo)
    # Weights cast without a graph must not stay in the cache of the user's autocast block.
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


def current_isolation() -> Isolation:
    """Return the innermost block that is open in this thread."""
    return _thread.blocks[-1]


def repeated_draws() -> AbstractContextManager[None]:
    """Return a block whose random numbers are drawn again by the queries that follow it.

    Outside `isolated` the streams are not ours to rewind, and the block does nothing.
    """
    if not _thread.blocks:
        return nullcontext()
    return current_isolation()._streams.kept()


def before_query() -> None:
    """Rewind a model that has changed, and run the signal handlers that have waited too long.

    First, `before_pass` may end our work.
    """
    before_pass()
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
