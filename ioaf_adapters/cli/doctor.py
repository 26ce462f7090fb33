"""`ioaf doctor`: can each installed library be patched, and was its release tested?"""

import importlib
import importlib.util
import platform
import sys
import warnings
from collections.abc import Iterator

from .._version import __version__
from ..adapters.integration import Integration, Package
from ..adapters.registry import integrations
from ..patching.api import audit, status
from ..reporting.notices import encodable, printable


def run() -> int:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    python = platform.python_version()
    print(f"ioaf-adapters {__version__}, Python {python}, torch {torch.__version__}, {gpu}")
    with warnings.catch_warnings(), audit():
        warnings.simplefilter("ignore")
        rows = [row for library in integrations().values() for row in _rows(library)]
    for name, state, detail in rows:
        print(encodable(printable(f"{name:<20} {state:<17} {detail}").rstrip(), sys.stdout))
    return int(any(state == "failed" for _, state, _ in rows))


def _rows(library: Integration) -> Iterator[tuple[str, str, str]]:
    packages = [package for package in library.packages if package.installed()]
    if not packages:
        yield library.name, "absent", ""
    for package in packages:
        error = _import(package)
        name, state = f"{package.name} {package.version() or ''}", status()[library.name]
        if error:
            yield name, "failed", package.why_failed(error)
        elif state == "failed":
            yield name, "failed", state.detail
        elif why := package.why_untested():
            yield name, "untested version", why
        else:
            yield name, "patched", _matrix(package)


def _import(package: Package) -> str | None:
    for module in package.modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            # Releases differ in which of these modules they have.
            missing = getattr(error, "name", None) if isinstance(error, ModuleNotFoundError) else ""
            if not (missing and "." in missing and module.startswith(missing)):
                return f"importing it raised {type(error).__name__}: {error}"
    is_hooked = any(module in sys.modules for module in package.modules)
    return None if is_hooked else "it has none of the modules that we patch"


def _matrix(package: Package) -> str:
    devices = package.tested.get(package.version() or "", {})
    return "; ".join(
        f"{device.upper()}: "
        + (", ".join(f"{n} {s}" for s, n in devices.get(device, {}).items() if n) or "not run")
        for device in ("cpu", "cuda")
    )
