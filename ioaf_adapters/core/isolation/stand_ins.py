"""Stands in for a model's iterator, file or connection while we query the model.

Such objects cannot be copied and put back. If `forward` calls `self.log_file.write(...)`, a query
of ours would leave a line in the user's file. If it calls `next(self.seeds)`, the program would
lose a seed. So `Isolation` puts a `StandIn` in the place of each, which does this for our queries:

- What is written to it goes nowhere.
- An iterator is replaced by a copy, if it can be copied.
- A native store, such as a search index, may be read.
- Any other use raises `Unrestorable`, before it has left a trace.

For the program's other threads, a stand-in behaves as the real thing.
"""

import copy
from collections.abc import Iterator
from typing import Any

from ..walker.kinds import ADDING_METHODS, OpaqueProxy, is_native_store
from .threads import Threads

_WRITING_METHODS = frozenset({"write", "writelines", "writerow", "writerows", "flush"})


class Unrestorable(Exception):
    """A query would change something that cannot be put back."""

    @classmethod
    def for_using(cls, name: str, item: object) -> "Unrestorable":
        """Return the error for a query that would use this object, which goes by this name."""
        return cls(
            f"a query of the model would use {name!r} ({type(item).__name__}), whose state can be "
            "neither copied nor put back"
        )


class StandIn(OpaqueProxy):
    """A proxy for one object. With `insist`, a use that would be refused reaches the real thing.

    Either way the error is kept for `refusal`, since the model may swallow it. The functions below
    are no methods, because a method would hide the wrapped object's attribute of the same name.
    wrapt keeps only the attributes that start with `_self_` on the proxy itself.
    """

    def __init__(self, name: str, item: Any, insist: bool, threads: Threads) -> None:
        super().__init__(item)
        self._self_name = name
        self._self_insist = insist
        self._self_threads: Threads | None = threads
        self._self_copy: Any = None
        self._self_refusal: Unrestorable | None = None

    def _is_ours(self) -> bool:
        return self._self_threads is not None and self._self_threads.is_ours()

    def _usable(self, to_add: bool = False) -> Any:
        """Return the object that the caller may use: the real one or a copy. Or else refuse."""
        item = self.__wrapped__
        if not self._is_ours() or (not to_add and is_native_store(type(item))):
            return item
        if self._self_copy is None and isinstance(getattr(item, "__self__", item), Iterator):
            try:
                self._self_copy = _copied(item)
            except Exception:  # A generator, a file or a loader's iterator cannot be copied.
                self._self_copy = None
        if self._self_copy is not None:
            return self._self_copy
        self._self_refusal = Unrestorable.for_using(self._self_name, item)
        if self._self_insist:
            return item
        raise self._self_refusal

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if not callable(value) or name.startswith("__") or not self._is_ours():
            return value
        if name in _WRITING_METHODS:
            return _discard
        return getattr(self._usable(to_add=name in ADDING_METHODS), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.__wrapped__, "__name__", None) in _WRITING_METHODS and self._is_ours():
            return None
        return self._usable()(*args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self._usable())

    def __next__(self) -> Any:
        return next(self._usable())

    def __enter__(self) -> Any:
        return self._usable().__enter__()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._usable(to_add=True)[key] = value


def _copied(item: Any) -> Any:
    """Return a copy of an iterator. For one of its methods, return that of a copy."""
    iterator = getattr(item, "__self__", None)
    if iterator is None:
        return copy.deepcopy(item)
    return getattr(copy.deepcopy(iterator), item.__name__)


def _discard(*_: Any, **__: Any) -> None:
    pass


def is_advanced(stand_in: StandIn) -> bool:
    """Return whether our queries have used a copy of its iterator since the last `rewind`."""
    return stand_in._self_copy is not None


def rewind(stand_in: StandIn) -> None:
    """Let the next query start from where the real iterator is."""
    stand_in._self_copy = None


def refusal(stand_in: StandIn) -> Unrestorable | None:
    """Return the error for the last use that could not be undone, if there was one."""
    return stand_in._self_refusal


def retire(stand_in: StandIn) -> None:
    """Let whoever has kept the stand-in reach the real thing through it from now on."""
    stand_in._self_threads = None
