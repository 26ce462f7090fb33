"""Who wants which library watched, and the lazy patching that follows from it."""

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
    """A session's options for each library that it watches. An audit's scope has a thread."""

    session: Session = field(default_factory=Session)
    options: dict[str, Options] = field(default_factory=dict)
    thread: int | None = None


@dataclass
class Installation:
    replacements: Replacements = field(default_factory=Replacements)
    modules: dict[ModuleType, Package] = field(default_factory=dict)
    failure: str | None = None


class Registry:
    def __init__(self) -> None:
        self.process = Scope()  # that of `patch_all`
        self.audits: list[Scope] = []  # the open ones
        self.under_ioaf_run = False
        self.installations: dict[str, Installation] = {}
        self._awaited: set[str] = set()
        self._untested: set[Package] = set()  # that the user was warned of
        self._lock = threading.RLock()

    def watch(self, options: dict[str, Options]) -> None:
        self.process.options = self.process.options | options
        self._reconcile()

    def open_audit(self, scope: Scope) -> None:
        with self._lock:
            self.audits = [*self.audits, scope]
        self._reconcile()

    def close_audit(self, scope: Scope) -> None:
        with self._lock:
            self.audits = [each for each in self.audits if each is not scope]
        self._reconcile()

    def release_all(self) -> None:
        with self._lock:
            self.process.options, self.audits = {}, []
        self._reconcile()

    def watcher(self, library: str) -> Watching | None:
        """This thread's innermost audit; else the latest one, whose worker this may be."""
        audits = self.audits
        own = [scope for scope in audits if scope.thread == threading.get_ident()]
        for scope in reversed([self.process, *audits, *own]):
            if options := scope.options.get(library):
                return scope.session, options
        return None

    def innermost(self) -> Watching | None:
        """For what belongs to no library."""
        return next(filter(None, map(self.watcher, integrations())), None)

    def _reconcile(self) -> None:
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
            self._awaited.discard(name)
            patch(module)

        if module := sys.modules.get(name):
            patch(module)
        elif name not in self._awaited:  # wrapt's hooks fire once and cannot be withdrawn
            self._awaited.add(name)
            wrapt.register_post_import_hook(imported, name)

    def patch(self, integration: Integration, package: Package, module: ModuleType) -> None:
        """Runs inside the user's import statement, which must not fail because of us."""
        name, installation = integration.name, self.installations.get(integration.name)
        if installation is None or installation.failure or module in installation.modules:
            return
        try:
            # First, since `ioaf run` answers that import with some of the modules below.
            importlib.import_module("torch")
            from .library_call import Patched
            from .wrapper import install

            hooks, library = integration.function("hooks")(module), Patched(integration, package)
            with self._lock:
                is_current = self.installations.get(name) is installation
                if not is_current or module in installation.modules:
                    return
                installation.modules[module] = package
                for hook in hooks:
                    install(installation.replacements, hook, library, partial(self.watcher, name))
        except Exception as error:
            installation.replacements.restore()
            installation.failure = package.why_failed(f"{type(error).__name__}: {error}")
            if (watching := self.watcher(name)) and watching[1].strict:
                raise
            warn(f"{name} could not be patched and runs unchecked: {installation.failure}")
            raise_if_interruption(error)
        else:
            if (why := package.why_untested()) and package not in self._untested:
                self._untested.add(package)
                version = package.version() or "of an unknown release"
                warn(f"{package.name} {version} is patched, but {why}")


REGISTRY = Registry()
