"""The block in which all our queries are made."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...reporting import warn
from ..model_state import ModelState
from . import stand_ins, streams
from .reachable import Reachable
from .snapshot import Changes, Snapshot
from .stand_ins import StandIn, Unrestorable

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


@contextmanager
def unwatched() -> Iterator[None]:
    """Meanwhile this thread starts no evaluation: it is inside one, or runs an attack of ours."""
    before, _thread.is_unwatched = _thread.is_unwatched, True
    try:
        yield
    finally:
        _thread.is_unwatched = before


class Isolation:
    """Once a query has changed the model, each further one meets it as the block found it."""

    def __init__(self, undo: ExitStack, state: ModelState, seed: int, insist: bool) -> None:
        self._undo, self._seed, self._insist = undo, seed, insist
        self._stand_ins: dict[str, list[StandIn]] = {}
        self._queries, self._has_changed, self._rewinds = 0, False, True
        self._found = Reachable().walk([state.source, *state.modules])
        self._snapshot = self._shield(self._found)
        streams.keep_random_streams(undo, self._found.generators)
        self._reseed()
        if not self._found.modules:
            self._shield_on_sight()

    @property
    def has_generators(self) -> bool:
        return bool(self._found.generators)

    @property
    def written(self) -> list[Tensor]:
        """The tensors that the queries wrote to. It is complete once the block has ended."""
        return self._snapshot.written

    def has_changed(self) -> bool:
        """Whether any query so far has changed the model."""
        is_advanced = any(map(stand_ins.is_advanced, self._all_stand_ins()))
        self._has_changed = self._has_changed or is_advanced or self._snapshot.has_changed()
        return self._has_changed

    def consults(self, name: str) -> bool:
        """Whether the model's code computes with what goes by this name."""
        return name in self._found.consulted

    def twice(self, query: Callable[[], T]) -> tuple[T, T, Changes]:
        """Two results in a row on the same random draws, and what the second query changed."""
        self._rewind()
        self._rewinds = False
        try:
            self._reseed()
            first, between = query(), Snapshot(Reachable().walk(self._found.roots))
            self._reseed()
            second, changes = query(), between.changes()
        finally:
            self._rewinds = True
        used = (
            name for name, its in self._stand_ins.items() if any(map(stand_ins.is_advanced, its))
        )
        return first, second, changes | dict.fromkeys(used, "number")

    def reseed(self, number: int) -> None:
        """From here on, the draws depend on the block's seed and this number alone."""
        streams.seed_random_streams(self._found.generators, self._seed + _SEED_STRIDE * number)

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        """Each such block draws the same numbers. Afterwards the streams go on where they were."""
        with ExitStack() as undo:
            streams.keep_random_streams(undo, self._found.generators)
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
        self._snapshot.rewind()
        for each in self._all_stand_ins():
            stand_ins.rewind(each)

    def _reseed(self) -> None:
        streams.seed_random_streams(self._found.generators, self._seed)

    def _all_stand_ins(self) -> Iterator[StandIn]:
        return (each for same_name in self._stand_ins.values() for each in same_name)

    def _refusal(self) -> Unrestorable | None:
        return next(filter(None, map(stand_ins.refusal, self._all_stand_ins())), None)

    def _shield(self, found: Reachable) -> Snapshot:
        undo = self._undo
        for module in found.modules:
            _prepare(undo, module)
        for name, item, slot in found.outside:
            if slot and slot.get() is item:
                stand_in = StandIn(name, item, self._insist)
                self._stand_ins.setdefault(name, []).append(stand_in)
                undo.callback(stand_ins.retire, stand_in)
                undo.callback(slot.set, item)
                slot.set(stand_in)
            elif not slot and not self._insist:
                raise Unrestorable(name, item)
        snapshot = Snapshot(found)
        undo.callback(snapshot.restore)
        snapshot.drop_gradients()
        return snapshot

    def _shield_on_sight(self) -> None:
        """For a callable that hides its modules: shield those that its first query calls."""
        thread, met = threading.get_ident(), list[Reachable]()

        def before_forward(module: nn.Module, _: Any) -> None:
            is_first = threading.get_ident() == thread and self._queries <= 1
            if is_first and not any(each.has(module) for each in met):
                met.append(Reachable().walk([module]))
                self._shield(met[-1])
                streams.keep_random_streams(self._undo, met[-1].generators)

        hook = nn.modules.module.register_module_forward_pre_hook(before_forward)
        self._undo.callback(hook.remove)


@contextmanager
def isolated(state: ModelState, seed: int, insist: bool = False) -> Iterator[Isolation]:
    """Run on random streams seeded with `seed`, in silence, then put all state back.

    A query that could not be undone raises `Unrestorable` before it leaves a trace. With `insist`,
    for a user who has asked for the queries, it is made, with a warning.
    """
    with _LOCK, ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        streams.silence(undo)
        # Weights cast without a graph must not stay in the cache of the user's autocast block.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        undo.callback(setattr, _thread, "blocks", _thread.blocks)
        block = Isolation(undo, state, seed, insist)
        _thread.blocks += (block,)
        yield block
    if (refusal := block._refusal()) and not insist:
        raise refusal
    if refusal:
        warn(f"{refusal}. It was queried all the same, as asked")


def current_isolation() -> Isolation:
    return _thread.blocks[-1]


def before_query() -> None:
    for block in _thread.blocks:
        block._before_query()


def _prepare(undo: ExitStack, module: nn.Module) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        # The other ranks make no such pass, so ours must start no collective.
        undo.callback(_restore_attributes, vars(module), dict(vars(module)))
        vars(module)["forward"] = module.module.__call__
        for weight in module.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
    for name, buffer in list(module._buffers.items()):
        if buffer is not None and buffer.is_inference():  # which no graph may hold
            undo.callback(module._buffers.__setitem__, name, buffer)
            module._buffers[name] = buffer.clone()


def _restore_attributes(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)
