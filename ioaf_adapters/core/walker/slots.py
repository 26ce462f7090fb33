"""Reads and writes one item or attribute, whatever object it is in.

The model walker notes in which slot it has met an object. Isolation can then put something else
there for the length of our queries, or put the old value back after them.
"""

from dataclasses import dataclass
from typing import Any

ABSENT = object()
"""The value of a slot that does not exist. Setting a slot to it deletes the slot."""


@dataclass(frozen=True)
class Slot:
    """The item `key` of a dict or list, or else the attribute `key` of any other `owner`.

    A tuple cannot be changed. So the slot of one of its items has the tuple's own slot as its
    `owner`, and setting the item replaces the whole tuple.
    """

    owner: Any
    key: Any

    def get(self) -> Any:
        try:
            if isinstance(self.owner, Slot):
                return self.owner.get()[self.key]
            if isinstance(self.owner, dict | list):
                return self.owner[self.key]
            return getattr(self.owner, self.key)
        except (LookupError, AttributeError, ValueError):  # An empty cell raises the last.
            return ABSENT

    def set(self, value: Any) -> None:
        if isinstance(self.owner, Slot):
            items = self.owner.get()
            self.owner.set((*items[: self.key], value, *items[self.key + 1 :]))
        elif isinstance(self.owner, dict | list):
            if value is ABSENT:
                del self.owner[self.key]
            else:
                self.owner[self.key] = value
        elif value is ABSENT:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)
