"""All that we know about a library. Nothing here imports the library, or torch."""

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
    """One importable form of a library. Its adapter runs after each of `modules` is imported."""

    name: str
    distribution: str
    modules: tuple[str, ...]

    @property
    def tested(self) -> dict[str, dict[str, dict[str, int]]]:
        """From the compatibility matrix: for each release and device, its cells by status."""
        return _matrix().get(self.name, {})

    def why_untested(self) -> str | None:
        """Why this release is not known to work. Another package's adapter has no record here."""
        if not self.tested or self.version() in self.tested:
            return None
        doubt = f"it may be {misfit}: " if (misfit := self._misfit()) else ""
        return f"{doubt}the tested releases are {', '.join(self.tested)}"

    def why_failed(self, error: str) -> str:
        """The error, led by its likely cause if this release lies outside the tested range."""
        if not (misfit := self._misfit()):
            return error
        oldest, *later = sorted(self.tested, key=_numbers)
        tested = " to ".join([oldest, *later[-1:]])
        return f"{self.name} {self.version()} is {misfit}: we have tested {tested} ({error})"

    def _misfit(self) -> str | None:
        own, tested = _numbers(self.version() or ""), list(map(_numbers, self.tested))
        if not own or not tested or min(tested) <= own <= max(tested):
            return None
        return "too old" if own < min(tested) else "too new"

    def installed(self) -> bool:
        if self.name in sys.modules:
            return sys.modules[self.name] is not None
        spec = importlib.util.find_spec(self.name)
        return spec is not None and spec.origin is not None  # a bare folder is no library

    def version(self) -> str | None:
        loaded = getattr(sys.modules.get(self.name), "__version__", None)
        if isinstance(loaded, str):
            return loaded.partition("-")[0].strip()  # without a hash of its files, or a line's end
        return _distribution_version(self.distribution) if self.distribution else None


@dataclass(frozen=True)
class Integration:
    """docs/internals.md lists what the modules named by `adapter` and `patch` define.

    `model_wrappers` begin the names of its modules that hold a model and are no part of it.
    `root_of_copy(module)` names the top package, if the module is the library's by another name.
    `resembles(attack)` recognises its attacks where their class does not tell.
    """

    name: str
    packages: tuple[Package, ...]
    adapter: str
    patch: str
    model_wrappers: tuple[str, ...] = ()
    root_of_copy: Callable[[ModuleType], str | None] = lambda _: None
    resembles: Callable[[Any], bool] = lambda _: False

    def defines(self, attack: object) -> bool:
        roots = {cls.__module__.partition(".")[0] for cls in type(attack).__mro__}
        return any(package.name in roots for package in self.packages)

    def function(self, name: str) -> Any:
        """That of the adapter's module, or None. This imports torch."""
        return getattr(importlib.import_module(self.adapter), name, None)


def own(module: ModuleType, name: str) -> Any:
    """What the module itself defines under this name, or None."""
    value = vars(module).get(name)
    return value if getattr(value, "__module__", None) == module.__name__ else None


def parent(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[0] or module.__name__


def _numbers(version: str) -> tuple[int, ...]:
    """(3, 1, 0) for "3.1" and for "3.1.0rc2". Empty if it begins with no number."""
    release = re.match(r"\d+(\.\d+)*", version)
    return (*map(int, release[0].split(".")), 0, 0)[:3] if release else ()


@functools.cache
def _matrix() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("tested.json").read_text())


@functools.cache
def _distribution_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
