"""Gives the model of an attack call a key, which stays the same while it is the same model.

`grouping.py` puts calls into one evaluation only if their models have the same key. The key is made
of two digests: one of the weights, and one of the code and the settings, which are the model's
plain attributes.

Some models change by themselves: they count their queries, keep a log, or write into a buffer. Such
a volatile part must not start a new evaluation at each call. We learn of it only when we see it
change, and leaving it out then changes the digests. So the new digests become an alias of the old
ones, and the key stays what it was.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..core import state_of
from ..core.isolation.unread_settings import unread_settings
from .identity import Fingerprint, model_class, note_self_written, settings_digest, stored_digest
from .model_settings import logs_among, stored_settings_digest
from .session import KnownModels


class AttackedModel:
    """The attacked model of one call, together with its `target` if there is one.

    Make it before the attack starts, since that may change the model's state. `wrappers` name the
    libraries' modules that only hold a model.
    """

    def __init__(
        self, source: Any, target: Any, wrappers: tuple[str, ...], known: KnownModels
    ) -> None:
        self._source = source
        self._target = target
        self._wrappers = wrappers
        self._known = known
        self.key: Hashable = None
        self.read()

    def read(self) -> None:
        """Read the model's `state` and `weights` as they are now, and find its `key`."""
        self.state = state_of((self._source, self._target))
        self.weights = Fingerprint.of_weights(self.state)
        self.was_lazy = any(map(nn.parameter.is_lazy, self.state.parameters()))
        layout = tuple(self.state.layout)
        self._volatile = self._known.volatile_by_layout.setdefault(layout, set())
        self._note_changes_between_calls(layout)
        digests = self._digests()
        self.key = self._known.aliases.get(digests, digests)

    def note_changes_since(self, earlier_settings: dict[str, Any]) -> None:
        """Take the attributes that the attack has changed for volatile."""
        settings = state_of((self._source, self._target)).settings
        if settings == earlier_settings:
            return
        changed = _changed_names(earlier_settings, settings)
        if not changed <= self._volatile:
            self._volatile |= changed
            self._keep_key()

    def note_written(self, tensors: list[Tensor]) -> bool:
        """Take these tensors for volatile, and return whether that has changed `weights`."""
        if not note_self_written(self.state, tensors):
            return False
        self.weights = Fingerprint.of_weights(self.state)
        self._keep_key()
        return True

    def report_fields(self) -> dict[str, Any]:
        """Return the fields of an `Evaluation` that name the model which decides success."""
        on_target = self._target is not None
        judged = state_of(self._target if on_target else self._source)
        digest = stored_digest(judged, self._wrappers)
        settings = stored_settings_digest(self.state, self._volatile, self._wrappers)
        first_digests = self._known.stored_digests
        return {
            "model": first_digests.setdefault((self.key, on_target), digest),
            "model_settings": first_digests.setdefault((self.key, "settings"), settings),
            "model_class": model_class(judged, self._wrappers),
        }

    def _digests(self) -> Hashable:
        return settings_digest(self.state, self._volatile), self.weights.digest

    def _keep_key(self) -> None:
        """Make the present digests an alias of the key, now that we know more of what changes."""
        self.key = self._known.aliases.setdefault(self._digests(), self.key)

    def _note_changes_between_calls(self, layout: Hashable) -> None:
        """Take a changed attribute for volatile if it is a log, or if the model never reads it."""
        settings = self.state.settings
        earlier_settings = self._known.latest_settings_by_layout.get(layout, settings)
        self._known.latest_settings_by_layout[layout] = settings
        changed = _changed_names(earlier_settings, settings) - self._volatile
        if not changed:
            return

        earlier_state = replace(self.state, settings=earlier_settings)
        old_digests = settings_digest(earlier_state, self._volatile), self.weights.digest
        self._volatile |= unread_settings(self.state, changed)
        self._volatile |= logs_among(changed, self.state, earlier_settings, self._wrappers)
        new_digests = settings_digest(earlier_state, self._volatile), self.weights.digest
        if new_digests != old_digests:
            aliases = self._known.aliases
            aliases.setdefault(new_digests, aliases.get(old_digests, old_digests))


def _changed_names(earlier: dict[str, Any], later: dict[str, Any]) -> set[str]:
    return {name for name, _ in later.items() ^ earlier.items()}
