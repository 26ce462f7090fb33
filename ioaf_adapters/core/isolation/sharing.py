"""Finds state that both the model and another running thread write to.

Putting it back would undo that thread's work, and leaving it would leave a trace of ours.
"""

from typing import Any

from .origins import is_of_the_user
from .reachable import Reachable
from .threads import Threads
from .writable import Writable


class Shared:
    """The objects and attributes that the model shares in this way."""

    def __init__(self, reachable: Reachable, writable: Writable, threads: Threads) -> None:
        self.names: list[str] = []
        self._items: set[int] = set()
        self._attributes: set[tuple[int, str]] = set()
        state = (*reachable.containers, *reachable.tensors, *reachable.buffers)
        items = [(name, item) for name, item in state if writable.is_named(item)]
        attributes = _assigned_attributes(reachable, writable)
        if items or attributes:
            self._compare(items, attributes, threads)

    def holds(self, item: object) -> bool:
        return id(item) in self._items

    def holds_attribute(self, holder: object, name: str) -> bool:
        return (id(holder), name) in self._attributes

    def _compare(
        self, items: list[tuple[str, Any]], attributes: set[tuple[int, str]], threads: Threads
    ) -> None:
        running = (frame for stack in threads.stacks for frame in stack)
        frames = [frame for frame in running if is_of_the_user(frame.f_code, frame.f_globals)]
        # A thread that merely holds the model does not run its `forward`.
        of_threads = Reachable(entries=frozenset()).walk_frames(frames)
        written_by_threads = Writable(of_threads)
        for name, item in items:
            if written_by_threads.is_named(item):
                self._items.add(id(item))
                self.names.append(name)
        self._attributes = attributes & _assigned_attributes(of_threads, written_by_threads)
        self.names += sorted(name for _, name in self._attributes)


def _assigned_attributes(reachable: Reachable, writable: Writable) -> set[tuple[int, str]]:
    """Return each attribute or variable that the code assigns to, with the id of its holder."""
    attributes = {
        (id(slot.holder), name) for name, slot in reachable.slots if name in writable.assigned
    }
    for table in reachable.tables:
        names = table if isinstance(table, dict) else vars(table)
        attributes |= {(id(table), name) for name in writable.assigned if name in names}
    return attributes
