"""Keeps track of who wants which library watched, and patches the libraries to match.

`patch_all` watches for the whole process, and each `audit` for its block. A library is patched
while at least one of them watches it, and restored afterwards. We never import a library
ourselves: its hooks are installed when the program imports it, or at once if it already has.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType

import wrapt

from .._interruptions import raise_if_interruption
from ..adapters.integration import Integration, Package
from ..adapters.registry import integrations
from ..evaluation.options import Options
from ..evaluation.session import Session, Watching
from ..evaluation.steps import STEPS
from ..reporting import warn
from .replacements import Replacements


@dataclass(eq=False)
class Scope:
    """A session that collects evaluations, with its options for each library that it watches.

    The scope of an audit also has the thread that opened it.
    """

    session: Session = field(default_factory=Session)
    options: dict[str, Options] = field(default_factory=dict)
    thread: int | None = None


@dataclass
class Installation:
    """Our hooks in one library: what they replaced, in which modules, and why they failed if so."""

    replacements: Replacements = field(default_factory=Replacements)
    modules: dict[ModuleType, Package] = field(default_factory=dict)
    hooks: set[object] = field(default_factory=set)  # Two modules may ask for the same one.
    failure: str | None = None


class Registry:
    """The process has one, `REGISTRY`.

    Its lists of audits and options are replaced and never changed, so reading needs no lock.
    """

    def __init__(self) -> None:
        self.process = Scope()  # This is the scope of `patch_all`.
        self.audits: list[Scope] = []  # These are the open ones, the latest last.
        self.under_ioaf_run = False
        self.installations: dict[str, Installation] = {}
        self._awaited_modules: set[str] = set()
        self._warned_untested: set[Package] = set()
        self._lock = threading.RLock()

    def watch(self, options: dict[str, Options]) -> None:
        """Watch these libraries for the whole process, each with its options."""
        self.process.options = self.process.options | options
        self._reconcile()

    def open_audit(self, scope: Scope) -> None:
        with self._lock:
            self.audits = [*self.audits, scope]
        self._reconcile()

    def close_audit(self, scope: Scope) -> None:
        with self._lock:
            self.audits = [audit for audit in self.audits if audit is not scope]
        self._reconcile()

    def release_all(self) -> None:
        """End all watching, that of open audits too, and restore every library."""
        with self._lock:
            self.process.options = {}
            self.audits = []
        self._reconcile()

    def watcher(self, library: str) -> Watching | None:
        """Return the session and the options for a call of this library in this thread.

        The thread's innermost audit comes first. Next is the latest audit of another thread, whose
        worker this thread may be, and last is `patch_all`.
        """
        audits = self.audits
        of_this_thread = [scope for scope in audits if scope.thread == threading.get_ident()]
        for scope in reversed([self.process, *audits, *of_this_thread]):
            options = scope.options.get(library)
            if options:
                return scope.session, options
        return None

    def innermost(self) -> Watching | None:
        """Return the session and the options for work of no library, such as a repair."""
        for library in integrations():
            watching = self.watcher(library)
            if watching:
                return watching
        return None

    def _reconcile(self) -> None:
        """Patch each library that someone watches, and restore the others."""
        if not self.innermost():
            STEPS.stop()
        for integration in integrations().values():
            with self._lock:
                if not self.watcher(integration.name):
                    self.installations.pop(integration.name, Installation()).replacements.restore()
                    continue
                self.installations.setdefault(integration.name, Installation())
            for package in integration.packages:
                for name in package.modules:
                    self._when_imported(name, partial(self.patch, integration, package))

    def _when_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        def imported(module: ModuleType) -> None:
            self._awaited_modules.discard(name)
            patch(module)

        module = sys.modules.get(name)
        if module:
            patch(module)
        elif name not in self._awaited_modules:  # wrapt's hooks fire once and cannot be withdrawn.
            self._awaited_modules.add(name)
            wrapt.register_post_import_hook(imported, name)

    def patch(self, integration: Integration, package: Package, module: ModuleType) -> None:
        """Install the library's hooks in one of its modules, if the library is being watched.

        This runs inside the user's import statement, which must not fail because of us. So an error
        only warns, and leaves the whole library unpatched, unless the user asked for `strict`.
        """
        name = integration.name
        installation = self.installations.get(name)
        if installation is None or installation.failure or module in installation.modules:
            return
        try:
            # This comes first, since `ioaf run` answers it by importing some of the modules below.
            importlib.import_module("torch")
            from .library_call import PatchedLibrary
            from .wrapper import install

            hooks = integration.function("hooks")(module)
            library = PatchedLibrary(integration, package)
            watcher = partial(self.watcher, name)
            with self._lock:
                # Meanwhile, those imports or another thread may have patched or restored it.
                is_current = self.installations.get(name) is installation
                if not is_current or module in installation.modules:
                    return
                installation.modules[module] = package
                for hook in hooks:
                    if hook not in installation.hooks:
                        installation.hooks.add(hook)
                        install(installation.replacements, hook, library, watcher)
        except Exception as error:
            installation.replacements.restore()
            installation.failure = package.why_failed(f"{type(error).__name__}: {error}")
            if self._is_strict(name):
                raise
            warn(f"{name} could not be patched and runs unchecked: {installation.failure}")
            raise_if_interruption(error)
        else:
            self._warn_if_untested(package)

    def _is_strict(self, library: str) -> bool:
        watching = self.watcher(library)
        if watching is None:
            return False
        _, options = watching
        return options.strict

    def _warn_if_untested(self, package: Package) -> None:
        reason = package.why_untested()
        if reason and package not in self._warned_untested:
            self._warned_untested.add(package)
            version = package.version() or "of an unknown release"
            warn(f"{package.name} {version} is patched, but {reason}")


REGISTRY = Registry()
