"""Reads and writes one item or attribute, whatever holds it."""

from dataclasses import dataclass
from typing import Any

ABSENT = object()


@dataclass(frozen=True)
class Slot:
    """An item of a dict or list, or of the tuple in another slot, or else an attribute."""

    holder: Any
    key: Any

    def get(self) -> Any:
        try:
            if isinstance(self.holder, Slot):
                return self.holder.get()[self.key]
            if isinstance(self.holder, dict | list):
                return self.holder[self.key]
            return getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):  # the last is for an empty cell
            return ABSENT

    def set(self, value: Any) -> None:
        is_item = isinstance(self.holder, dict | list)
        if isinstance(self.holder, Slot):
            items = self.holder.get()
            self.holder.set((*items[: self.key], value, *items[self.key + 1 :]))
        elif value is ABSENT:
            (type(self.holder).__delitem__ if is_item else delattr)(self.holder, self.key)
        else:
            (type(self.holder).__setitem__ if is_item else setattr)(self.holder, self.key, value)
