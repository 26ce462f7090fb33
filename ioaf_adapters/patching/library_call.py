"""One call of a library's attack, from reading its arguments to returning its result.

`wrapper.py` makes a `LibraryCall` for the outermost attack of a thread. Attacks that run inside it
belong to that call. It joins three parts: the library's adapter, which reads the call; the
`WatchedCall`, which measures it; and the library's patch, which may change its result.
"""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._interruptions import ignoring
from ..adapters.hooks import RUNNING, Entry, Invocation, NotCovered
from ..adapters.integration import Integration, Package
from ..adapters.interceptor import Interceptor
from ..adapters.reading import shallow_copy
from ..adapters.registry import model_wrappers, owner_of
from ..core import unwatched
from ..core.restoring import assigned
from ..evaluation.grouping import Source
from ..evaluation.identity import call_site
from ..evaluation.session import Watching
from ..evaluation.watched_call import WatchedCall
from ..handwritten.observing.operations import suspended


@dataclass(frozen=True)
class PatchedLibrary:
    """A library, and the form of it that the program has imported."""

    integration: Integration
    package: Package


class _CurrentCall(threading.local):
    """Holds the call of a library's attack that this thread is in, if any."""

    call: "LibraryCall | None" = None

    def listening_to(self, library: PatchedLibrary) -> Interceptor | None:
        """Return the call's interceptor, if the call is this library's and is being recorded."""
        call = self.call
        if call is None or call.library.integration is not library.integration:
            return None
        return call.interceptor if call.interceptor.listening else None


current = _CurrentCall()


class LibraryCall:
    """The wrapper calls `open`, runs the attack and calls `close`, all inside `entered()`."""

    def __init__(
        self, library: PatchedLibrary, entry: Entry, invocation: Invocation, watching: Watching
    ) -> None:
        self.library = library
        self.interceptor = Interceptor()  # This one listens to nothing, until `open` replaces it.
        self._entry = entry
        self._invocation = invocation
        self._is_closing = False
        self._is_empty = False

        is_method = isinstance(entry.owner, type) and invocation.args
        attack = type(invocation.args[0]).__name__ if is_method else entry.name
        package = library.package
        site = call_site(package.name)
        source = Source(library.integration.name, package.version(), site, model_wrappers(), attack)
        with ignoring(Exception):  # The adapter will say what is wrong with the inputs.
            source = replace(source, samples=len(invocation.argument(*entry.inputs)))
            self._is_empty = not source.samples
        self.watched = WatchedCall(source, *watching)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's current call, and stop looking for other attacks meanwhile."""
        token = RUNNING.set((self.library.integration.name, self.library.package.name))
        try:
            with assigned(current, "call", self), unwatched(), suspended():
                yield
        finally:
            RUNNING.reset(token)

    @property
    def _patch(self) -> Any:
        return importlib.import_module(self.library.integration.patch)

    def open(self) -> None:
        """Read the call and start recording, unless it is to run untouched."""
        if self._is_empty:
            return
        as_given = replace(self._invocation)  # The adapter may replace arguments of the original.
        try:
            interceptor = self._entry.describe(self._invocation)
        except NotCovered as reason:
            self.watched.skip("not-covered", str(reason))
            return
        self.watched.attack = partial(_copy_of_attack, self.library.integration, as_given)
        if interceptor.calls:
            interceptor.start(self.watched)
        if interceptor.recorders:
            interceptor.given_inputs = as_given.argument(*self._entry.inputs)
            self._patch.examine(self._invocation, self.watched.defects)
            self.interceptor = interceptor

    def examine(self, nested: Invocation) -> None:
        """Look for known defects in a nested attack, or in our rerun, and maybe fix them."""
        if self.interceptor.listening or self._is_closing:
            with self.interceptor.guarded():
                self._patch.examine(nested, self.watched.defects)

    def close(self, result: Any) -> Any:
        """Measure the call, and return what the program is to get."""
        self._is_closing = True
        interceptor = self.interceptor
        with self.watched.checking(), self.watched.guarded():
            return interceptor.finish(self.watched, result, self._patch.write_back, self.entered)
        # We have failed, or were skipped. Rows that were stopped early still need points.
        if interceptor.early_stops:
            with self.watched.guarded():
                fixes = [early_stop.fix() for early_stop in interceptor.early_stops]
                return self._patch.write_back(result, fixes)
        return result


def _copy_of_attack(integration: Integration, invocation: Invocation) -> Any:
    """Return a copy of the called attack for the checks, or None if they could not run it."""
    if not integration.function("run"):
        return None
    copy_of = integration.function("copy_of")
    attack = copy_of(invocation) if copy_of else shallow_copy(invocation.args[0])
    return attack if owner_of(attack) is integration else None
