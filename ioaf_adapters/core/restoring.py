"""Provides blocks that make a change, and undo it wherever an exception arrives.

The exception of a signal handler, or Ctrl-C, can arrive inside `__enter__` or `__exit__`. An
ordinary `with` block then keeps its change for good, and we would miss the program's later attacks.
So each thread lists its open blocks, and a block that ends also ends any that are open inside it.
A hook through which the program enters our code is wrapped in a plain `restoring()` for this.

These are classes because they run at each operation of the program, and generators are slower.
"""

import threading
from typing import Any


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open_blocks: list[restoring] = []


_thread = _Thread()


class restoring:
    """A subclass notes the present state, calls this `__enter__`, and then makes its change."""

    def __enter__(self) -> None:
        _thread.open_blocks.append(self)

    def __exit__(self, *_: object) -> None:
        open_blocks = _thread.open_blocks
        while self in open_blocks:
            open_blocks[-1].restore()
            open_blocks.pop()

    def restore(self) -> None:
        """Put the noted state back. This may run twice, or before the change was made."""


class assigned(restoring):
    """Sets an attribute for the length of a block."""

    def __init__(self, owner: object, name: str, value: Any) -> None:
        self._owner = owner
        self._name = name
        self._value = value

    def __enter__(self) -> None:
        self._before = getattr(self._owner, self._name)
        super().__enter__()
        setattr(self._owner, self._name, self._value)

    def restore(self) -> None:
        setattr(self._owner, self._name, self._before)
