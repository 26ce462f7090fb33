"""What takes the place of an iterator, a file or a connection while we query a model."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import wrapt

from .threads import Threads

_WRITES = frozenset({"write", "writelines", "writerow", "writerows", "flush"})
_ADDITIONS = frozenset({"add", "add_item", "add_items", "add_with_ids", "append", "insert"})
_ADDITIONS |= {"update"}


def is_native_store(kind: type) -> bool:
    """Whether it takes things into memory outside Python, as a hash or a search index does."""
    if kind.__module__.partition(".")[0] in ("torch", "numpy"):
        return False
    methods = [getattr(kind, name) for name in _ADDITIONS if hasattr(kind, name)]
    is_swig = hasattr(kind, "thisown")
    return any(is_swig or (inspect.isroutine(it) and not hasattr(it, "__code__")) for it in methods)


class Unrestorable(Exception):
    """A query would change something that cannot be put back."""

    @classmethod
    def for_using(cls, name: str, item: object) -> "Unrestorable":
        return cls(
            f"a query of the model would use {name!r} ({type(item).__name__}), whose state can be "
            "neither copied nor put back"
        )


class StandIn(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """For our queries, writes go nowhere and an iterator is a copy.

    A native store may be read. Any other use raises `Unrestorable`, or with `insist` reaches the
    real thing. Either way it is kept as `refusal`, since the model may swallow the error.
    """

    def __init__(self, name: str, item: Any, insist: bool, threads: Threads) -> None:
        super().__init__(item)
        self._self_name, self._self_insist = name, insist
        self._self_threads: Threads | None = threads
        self._self_copy: Any = None
        self._self_refusal: Unrestorable | None = None

    def _is_ours(self) -> bool:
        return self._self_threads is not None and self._self_threads.is_ours()

    def _usable(self, to_add: bool = False) -> Any:
        item = self.__wrapped__
        if not self._is_ours() or (not to_add and is_native_store(type(item))):
            return item
        if self._self_copy is None and isinstance(getattr(item, "__self__", item), Iterator):
            try:
                self._self_copy = _copied(item)
            except Exception:  # a generator, a file or a loader's iterator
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
        return _discard if name in _WRITES else getattr(self._usable(name in _ADDITIONS), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_write = getattr(self.__wrapped__, "__name__", None) in _WRITES and self._is_ours()
        return None if is_write else self._usable()(*args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self._usable())

    def __next__(self) -> Any:
        return next(self._usable())

    def __enter__(self) -> Any:
        return self._usable().__enter__()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._usable(to_add=True)[key] = value


def _copied(item: Any) -> Any:
    owner = getattr(item, "__self__", None)
    return copy.deepcopy(item) if owner is None else getattr(copy.deepcopy(owner), item.__name__)


def _discard(*_: Any, **__: Any) -> None:
    pass


def is_advanced(stand_in: StandIn) -> bool:
    return stand_in._self_copy is not None


def rewind(stand_in: StandIn) -> None:
    stand_in._self_copy = None


def refusal(stand_in: StandIn) -> Unrestorable | None:
    return stand_in._self_refusal


def retire(stand_in: StandIn) -> None:
    """Whoever has kept it now gets the real thing."""
    stand_in._self_threads = None
