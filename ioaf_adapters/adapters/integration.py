"""The description of an attack library: its names, its packages, and where our code for it is.

The patching layer, `ioaf doctor` and the checks know a library only through its `Integration`.
Nothing here imports the library or torch, so `import ioaf_adapters` stays quick. The releases that
we have tested come from tested.json, which the compatibility matrix writes.
"""

import functools
import importlib.util
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Package:
    """One importable form of a library.

    `name` is what a program imports, and `distribution` what pip installs. The latter is empty for
    a copy inside a repository. The adapter's `hooks` runs after each of `modules` is imported.
    """

    name: str
    distribution: str
    modules: tuple[str, ...]

    @property
    def tested(self) -> dict[str, dict[str, dict[str, int]]]:
        """For each tested release and device, the number of the matrix's cells by status."""
        return _matrix().get(self.name, {})

    def why_untested(self) -> str | None:
        """Return why the installed release is not known to work, or None if it is.

        An adapter from another package has no record in our matrix, and also gives None.
        """
        if not self.tested or self.version() in self.tested:
            return None
        reason = f"the tested releases are {', '.join(self.tested)}"
        misfit = self._too_old_or_new()
        if misfit:
            return f"it may be {misfit}: {reason}"
        return reason

    def why_failed(self, error: str) -> str:
        """Return the error, led by its likely cause if the release is outside the tested range."""
        misfit = self._too_old_or_new()
        if not misfit:
            return error
        oldest, *later = sorted(self.tested, key=_release_numbers)
        tested = f"{oldest} to {later[-1]}" if later else oldest
        return f"{self.name} {self.version()} is {misfit}: we have tested {tested} ({error})"

    def _too_old_or_new(self) -> str | None:
        """Return "too old" or "too new" if the release lies outside the tested range."""
        installed = _release_numbers(self.version() or "")
        tested = [_release_numbers(version) for version in self.tested]
        if not installed or not tested or min(tested) <= installed <= max(tested):
            return None
        return "too old" if installed < min(tested) else "too new"

    def installed(self) -> bool:
        """Return whether the package can be imported, without importing it."""
        if self.name in sys.modules:
            return sys.modules[self.name] is not None
        spec = importlib.util.find_spec(self.name)
        return spec is not None and spec.origin is not None  # A bare folder is no library.

    def version(self) -> str | None:
        """Return the release of the imported package, or else that of the installed one."""
        loaded = getattr(sys.modules.get(self.name), "__version__", None)
        if isinstance(loaded, str):
            # Some libraries append a hash of their files, or the end of a line.
            return loaded.partition("-")[0].strip()
        if self.distribution:
            return _distribution_version(self.distribution)
        return None


@dataclass(frozen=True)
class Integration:
    """All that we know about one library. docs/internals.md lists what its two modules define.

    Attributes:
        name: The short name, which reports store and `ioaf.patch` takes.
        packages: The forms in which the library can be imported.
        adapter: The name of the module that hooks the library, reads a call and reruns an attack.
        patch: The name of the module that changes what the library returns.
        model_wrappers: Prefixes of the library's modules whose classes hold a user's model, and
            are no part of that model.
        root_of_copy: Given a module, returns the name of its top package if the module belongs to
            a copy of the library under another name, as research repositories often have.
        resembles: Given an attack, returns whether it looks like one of the library's. It is asked
            only if the attack's class does not tell.
        title: The name as a paper spells it. Only our built-in libraries' titles are used, so that
            opening a report loads no other package.
    """

    name: str
    packages: tuple[Package, ...]
    adapter: str
    patch: str
    model_wrappers: tuple[str, ...] = ()
    root_of_copy: Callable[[ModuleType], str | None] = lambda _: None
    resembles: Callable[[Any], bool] = lambda _: False
    title: str = ""

    def defines(self, attack: object) -> bool:
        """Return whether the attack's class, or one of its ancestors, comes from this library."""
        top_packages = {cls.__module__.partition(".")[0] for cls in type(attack).__mro__}
        return any(package.name in top_packages for package in self.packages)

    def function(self, name: str) -> Any:
        """Return the adapter's function of this name, or None. This imports torch."""
        return getattr(importlib.import_module(self.adapter), name, None)


def definition(module: ModuleType, name: str) -> Any:
    """Return what the module defines under this name, or None if it lacks or only imports it."""
    value = vars(module).get(name)
    if getattr(value, "__module__", None) == module.__name__:
        return value
    return None


def parent(module: ModuleType) -> str:
    """Return the name of the package that holds the module, or its own name at the top level."""
    return module.__name__.rpartition(".")[0] or module.__name__


def _release_numbers(version: str) -> tuple[int, ...]:
    """Return (3, 1, 0) for "3.1" and for "3.1.0rc2", and () if there is no leading number."""
    release = re.match(r"\d+(\.\d+)*", version)
    if not release:
        return ()
    numbers = map(int, release[0].split("."))
    return (*numbers, 0, 0)[:3]


@functools.cache
def _matrix() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("tested.json").read_text())


@functools.cache
def _distribution_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
