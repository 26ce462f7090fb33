"""Who wants which library watched, and the lazy patching that follows from it."""

import importlib
import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType

import wrapt

from .ledger import Ledger
from .libraries import Library, Origin, Package, known
from .notices import warn
from .options import Options
from .session import Session


@dataclass(eq=False)
class Claim:
    """A session's options for each library that it watches. An audit's claim has a thread."""

    session: Session = field(default_factory=Session)
    options: dict[str, Options] = field(default_factory=dict)
    thread: int | None = None


@dataclass
class Installation:
    ledger: Ledger = field(default_factory=Ledger)
    modules: dict[ModuleType, Package] = field(default_factory=dict)
    failure: str | None = None


class Switchboard:
    def __init__(self) -> None:
        self.standing = Claim()
        self.commanded = False  # by `ioaf run`, which prints the summary itself
        self.installations: dict[str, Installation] = {}
        self._audits: list[Claim] = []
        self._awaited: set[str] = set()
        self._doubted: set[Package] = set()
        self._lock = threading.RLock()

    def claim(self, options: dict[str, Options]) -> None:
        self.standing.options = self.standing.options | options
        self._reconcile()

    def open_audit(self, claim: Claim) -> None:
        with self._lock:
            self._audits = [*self._audits, claim]
        self._reconcile()

    def close_audit(self, claim: Claim) -> None:
        with self._lock:
            self._audits = [each for each in self._audits if each is not claim]
        self._reconcile()

    def release_all(self) -> None:
        with self._lock:
            self.standing.options, self._audits = {}, []
        self._reconcile()

    def listener(self, library: str) -> tuple[Session, Options] | None:
        """This thread's innermost audit; else the latest one, whose worker this may be."""
        audits = self._audits
        own = [claim for claim in audits if claim.thread == threading.get_ident()]
        for claim in reversed([self.standing, *audits, *own]):
            if options := claim.options.get(library):
                return claim.session, options
        return None

    def any_listener(self) -> tuple[Session, Options] | None:
        return next(filter(None, map(self.listener, known())), None)

    def _reconcile(self) -> None:
        for library in known().values():
            with self._lock:
                if not self.listener(library.name):
                    self.installations.pop(library.name, Installation()).ledger.restore()
                    continue
                self.installations.setdefault(library.name, Installation())
            for package in library.packages:
                for name in package.modules:
                    self._when_imported(name, library, package)

    def _when_imported(self, name: str, library: Library, package: Package) -> None:
        if module := sys.modules.get(name):
            self.patch(library, package, module)
        elif name not in self._awaited:  # wrapt's hooks fire once and cannot be withdrawn
            self._awaited.add(name)
            wrapt.register_post_import_hook(partial(self._imported, name, library, package), name)

    def _imported(self, name: str, library: Library, package: Package, module: ModuleType) -> None:
        self._awaited.discard(name)
        self.patch(library, package, module)

    def patch(self, library: Library, package: Package, module: ModuleType) -> None:
        """Runs inside the user's import statement, which must not fail because of us."""
        installation = self.installations.get(library.name)
        if installation is None or installation.failure or module in installation.modules:
            return
        try:
            from .wrapper import install  # with the adapter, this imports torch

            hooks = importlib.import_module(library.adapter).hooks(module)
            with self._lock:
                if (
                    self.installations.get(library.name) is not installation
                    or module in installation.modules
                ):
                    return
                installation.modules[module] = package
                listener = partial(self.listener, library.name)
                for hook in hooks:
                    install(installation.ledger, hook, Origin(library, package), listener)
        except Exception as error:
            installation.ledger.restore()
            installation.failure = f"{type(error).__name__}: {error}"
            audience = self.listener(library.name)
            if audience and audience[1].strict:
                raise
            warn(f"{library.name} could not be patched and runs unchecked ({installation.failure})")
        else:
            if (doubt := package.doubt()) and package not in self._doubted:
                self._doubted.add(package)
                version = package.version() or "of an unknown release"
                warn(f"{package.name} {version} is patched, but {doubt}")


SWITCHBOARD = Switchboard()
