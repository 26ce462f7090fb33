"""The outermost call of a library's attack that a thread is in."""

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
class Patched:
    integration: Integration
    package: Package


class _Thread(threading.local):
    call: "LibraryCall | None" = None

    def listening_to(self, library: Patched) -> Interceptor | None:
        call = self.call
        mine = call and call.library.integration is library.integration
        return call.interceptor if call and mine and call.interceptor.listening else None


current = _Thread()


class LibraryCall:
    """Joins the adapter, which reads the call, and the patch, which changes its result."""

    def __init__(
        self, library: Patched, entry: Entry, invocation: Invocation, by: Watching
    ) -> None:
        self.library, self._entry, self._invocation = library, entry, invocation
        self.interceptor = Interceptor()  # it listens to nothing until `open` succeeds
        self._closing, self._is_empty = False, False
        package, is_method = library.package, isinstance(entry.owner, type) and invocation.args
        attack = type(invocation.args[0]).__name__ if is_method else entry.name
        name, site = library.integration.name, call_site(package.name)
        source = Source(name, package.version(), site, model_wrappers(), attack)
        with ignoring(Exception):  # `describe` will say what is wrong with the inputs
            source = replace(source, samples=len(invocation.argument(*entry.inputs)))
            self._is_empty = not source.samples
        self.watched = WatchedCall(source, *by)

    @contextmanager
    def entered(self) -> Iterator[None]:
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
        """Describe the call and start recording, unless it is to run untouched."""
        if self._is_empty:
            return
        given = replace(self._invocation)  # before the adapter replaces any argument
        try:
            interceptor = self._entry.describe(self._invocation)
        except NotCovered as reason:
            self.watched.skip("not-covered", str(reason))
            return
        self.watched.attack = partial(_copy_of_attack, self.library.integration, given)
        if interceptor.calls:
            interceptor.start(self.watched)
        if interceptor.recorders:
            self._patch.examine(self._invocation, self.watched.defects)
            self.interceptor = interceptor

    def examine(self, nested: Invocation) -> None:
        """Look for known defects in a nested attack, or in our rerun, and maybe fix them."""
        if self.interceptor.listening or self._closing:
            with self.interceptor.guarded():
                self._patch.examine(nested, self.watched.defects)

    def close(self, result: Any) -> Any:
        """Measure the call, and return what the program is to get."""
        self._closing, interceptor = True, self.interceptor
        with self.watched.guarded():
            return interceptor.finish(self.watched, result, self._patch.write_back, self.entered)
        if interceptor.early_stops:  # even after an error, the stopped rows need their points
            with self.watched.guarded():
                return self._patch.write_back(result, [it.fix() for it in interceptor.early_stops])
        return result


def _copy_of_attack(integration: Integration, invocation: Invocation) -> Any:
    """None for one that we cannot run by ourselves."""
    if not integration.function("run"):
        return None
    own = integration.function("copy_of")
    attack = own(invocation) if own else shallow_copy(invocation.args[0])
    return attack if owner_of(attack) is integration else None
