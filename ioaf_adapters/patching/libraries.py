"""The libraries that we can patch. Nothing here imports one."""

import functools
import importlib.util
import json
import sys
import warnings
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

ENTRY_POINT_GROUP = "ioaf_adapters.libraries"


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

    def doubt(self) -> str | None:
        """Why this release is not known to work. Another package's adapter has no record here."""
        if not self.tested or self.version() in self.tested:
            return None
        return f"the tested releases are {', '.join(self.tested)}"

    def installed(self) -> bool:
        if self.name in sys.modules:
            return sys.modules[self.name] is not None
        spec = importlib.util.find_spec(self.name)
        return spec is not None and spec.origin is not None  # a bare folder is no library

    def version(self) -> str | None:
        loaded = getattr(sys.modules.get(self.name), "__version__", None)
        if isinstance(loaded, str):
            return loaded.partition("-")[0]  # CleverHans appends a hash of its files
        return _distribution_version(self.distribution) if self.distribution else None


@dataclass(frozen=True)
class Library:
    """`adapter` and `patch` name the modules that read a call and that change its result."""

    name: str
    adapter: str
    patch: str
    packages: tuple[Package, ...]


@dataclass(frozen=True)
class Origin:
    library: Library
    package: Package


@functools.cache
def _matrix() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("tested.json").read_text())


@functools.cache
def _distribution_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _ours(name: str, *packages: Package) -> Library:
    return Library(name, f"ioaf_adapters.adapters.{name}", f"ioaf_patches.{name}", packages)


def _autoattack(name: str) -> Package:
    parts = ("autoattack", "autopgd_base", "fab_pt", "square")
    return Package(name, name, tuple(f"{name}.{part}" for part in parts))


_CLEVERHANS_MODULES = tuple(
    f"cleverhans.{folder}.attacks.{name}"
    for folder in ("torch", "future.torch")
    for name in (
        "carlini_wagner_l2",
        "fast_gradient_method",
        "hop_skip_jump_attack",
        "noise",
        "projected_gradient_descent",
        "semantic",
        "sparse_l1_descent",
        "spsa",
    )
)

_BUILT_IN = (
    _ours("foolbox", Package("foolbox", "foolbox", ("foolbox",))),
    _ours("art", Package("art", "adversarial-robustness-toolbox", ("art.attacks",))),
    _ours("torchattacks", Package("torchattacks", "torchattacks", ("torchattacks",))),
    _ours("cleverhans", Package("cleverhans", "cleverhans", _CLEVERHANS_MODULES)),
    _ours("autoattack", _autoattack("pyautoattack"), _autoattack("autoattack")),
)


@functools.cache
def known() -> dict[str, Library]:
    libraries = {library.name: library for library in _BUILT_IN}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            library = entry.load()
            libraries.setdefault(library.name, library)
        except Exception as error:
            warnings.warn(f"ioaf: the adapter {entry.name!r} did not load: {error!r}", stacklevel=2)
    return libraries
