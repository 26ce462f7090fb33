"""Finds state that both the model and another running thread write to.

Suppose that `forward` appends to a global list, and that a logging thread empties this list every
second. Putting the list back after our queries would undo that thread's work, and leaving it would
leave a trace of ours. So `Selection` leaves such state out, and the block makes no query unless
the user has asked for one.

We tell what a thread writes from the bytecode of the user's functions on its stack.
"""

from ..origins import is_of_the_user
from ..walker.reachable import Reachable
from ..walker.writable import Writable
from .threads import Threads


class SharedState:
    """The objects and attributes that the model and another thread both write, and their names."""

    def __init__(self, model: Reachable, written_by_model: Writable, threads: Threads) -> None:
        self.names: list[str] = []
        self._items: set[int] = set()
        self._attributes: set[tuple[int, str]] = set()
        items = written_by_model.named_objects()
        attributes = _assigned_attributes(model, written_by_model)
        if not items and not attributes:
            return
        of_threads = _reachable_from(threads)
        written_by_threads = Writable(of_threads)
        for name, item in items:
            if written_by_threads.is_named(item):
                self._items.add(id(item))
                self.names.append(name)
        self._attributes = attributes & _assigned_attributes(of_threads, written_by_threads)
        self.names += sorted(name for _, name in self._attributes)

    def has(self, item: object) -> bool:
        return id(item) in self._items

    def has_attribute(self, owner: object, name: str) -> bool:
        return (id(owner), name) in self._attributes


def _reachable_from(threads: Threads) -> Reachable:
    """Return all that the user's code in the other threads can reach."""
    running = (frame for stack in threads.stacks for frame in stack)
    frames = [frame for frame in running if is_of_the_user(frame.f_code, frame.f_globals)]
    # A thread that merely holds the model does not run its `forward`.
    return Reachable(entries=frozenset()).walk_frames(frames)


def _assigned_attributes(reachable: Reachable, writable: Writable) -> set[tuple[int, str]]:
    """Return each attribute or variable that the code assigns to, after the id of its owner."""
    attributes = {
        (id(slot.owner), name) for name, slot in reachable.slots if name in writable.assigned
    }
    for owner in reachable.namespaces:
        names = owner if isinstance(owner, dict) else vars(owner)
        attributes |= {(id(owner), name) for name in writable.assigned if name in names}
    return attributes
