"""`ioaf doctor` says whether each installed library can be patched, and whether we tested it.

It imports each library inside an `audit`, and prints a line for each of its installed packages. For
a release that we have tested, the line quotes the results of the compatibility matrix. It names
the releases of TensorFlow, Keras and JAX too, which it reads without importing them.
"""

import argparse
import importlib
import importlib.metadata
import platform
import sys
import warnings
from typing import Any, NamedTuple

from .._version import __version__
from ..adapters.integration import Integration, Package
from ..adapters.registry import integrations
from ..patching.api import audit, status
from ..reporting.notices import encodable, printable

_FRAMEWORKS = ("tensorflow", "keras", "jax")
# A library's module imports one of those if a part of its name is among these.
_OF_OTHER_FRAMEWORKS = frozenset({"tf2", "utils_tf2", "jax"})


class _PackageState(NamedTuple):
    name: str
    state: str
    detail: str = ""


def add_command(commands: Any) -> None:
    """Declare the subcommand."""
    parser = commands.add_parser(
        "doctor",
        help="check that the installed attack libraries can be watched",
        description="Check that each installed attack library can be watched, and say whether its "
        "release was tested. The exit status is 1 if one cannot be watched.",
    )
    parser.set_defaults(command=run)


def run(_: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    python = platform.python_version()
    print(f"ioaf-adapters {__version__}, Python {python}, torch {torch.__version__}, {gpu}")
    print(f"other frameworks: {', '.join(_other_frameworks()) or 'none installed'}")

    rows = []
    with warnings.catch_warnings(), audit():
        warnings.simplefilter("ignore")
        for library in integrations().values():
            rows += _states_of(library)
    for row in rows:
        line = printable(f"{row.name:<20} {row.state:<17} {row.detail}").rstrip()
        print(encodable(line, sys.stdout))
    has_failure = any(row.state == "failed" for row in rows)
    return 1 if has_failure else 0


def _other_frameworks() -> list[str]:
    """Return each installed distribution of a framework, such as "tensorflow_cpu 2.22.1"."""
    by_package = importlib.metadata.packages_distributions()
    names = [name for package in _FRAMEWORKS for name in by_package.get(package, ())]
    return [f"{name} {importlib.metadata.version(name)}" for name in dict.fromkeys(names)]


def _states_of(library: Integration) -> list[_PackageState]:
    packages = [package for package in library.packages if package.installed()]
    if not packages:
        return [_PackageState(library.name, "absent")]
    return [_state_of(package, library) for package in packages]


def _state_of(package: Package, library: Integration) -> _PackageState:
    error = _try_to_import(package)
    name = f"{package.name} {package.version() or ''}"
    if error:
        return _PackageState(name, "failed", package.why_failed(error))
    patch_status = status()[library.name]
    if patch_status == "failed":
        return _PackageState(name, "failed", patch_status.detail)
    why_untested = package.why_untested()
    if why_untested:
        return _PackageState(name, "untested version", why_untested)
    return _PackageState(name, "patched", _test_results(package))


def _try_to_import(package: Package) -> str | None:
    """Import the modules for PyTorch that we patch, and return what went wrong, if anything did."""
    for module in package.modules:
        if not _OF_OTHER_FRAMEWORKS.isdisjoint(module.split(".")):
            continue
        try:
            importlib.import_module(module)
        except Exception as error:
            if not _says_release_lacks(module, error):
                return f"importing it raised {type(error).__name__}: {error}"
    if not any(module in sys.modules for module in package.modules):
        return "it has none of the modules that we patch"
    return None


def _says_release_lacks(module: str, error: Exception) -> bool:
    """Return whether only a submodule is missing. Releases differ in which of those they have."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return False
    return "." in error.name and module.startswith(error.name)


def _test_results(package: Package) -> str:
    """Return the matrix's results for this release, as in "CPU: 40 passed; CUDA: not run"."""
    counts_by_device = package.tested.get(package.version() or "", {})
    parts = []
    for device in ("cpu", "cuda"):
        counts = counts_by_device.get(device, {})
        results = [f"{count} {outcome}" for outcome, count in counts.items() if count]
        summary = ", ".join(results) or "not run"
        parts.append(f"{device.upper()}: {summary}")
    return "; ".join(parts)
