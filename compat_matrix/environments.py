"""Reads the pins from pins.toml, and installs each into a cached folder of its own.

A pin is one set of releases on which the matrix runs every attack.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).parent
ROOT = HERE.parent


class Unavailable(Exception):
    """A pin or a wheel cannot be installed on this machine."""


@dataclass(frozen=True)
class Pin:
    name: str
    libraries: list[str]  # the packages whose attacks are run
    install: list[str]  # pip's requirements
    python: str | None = None  # With a version, the pin gets a whole environment, torch included.
    digest: str | None = None  # of the first library's files, where no release number names them
    stand_ins: list[str] = field(default_factory=list)  # modules that are mocked
    framework: str = "torch"  # The model is in this one, which is shared as torch is.

    @property
    def repository(self) -> str | None:
        """The address of the git repository that it is installed from, if it is on no index."""
        requirement = self.install[0]
        if not requirement.startswith("git+"):
            return None
        return requirement.removeprefix("git+").rpartition("@")[0]


def pins() -> dict[str, Pin]:
    tables = tomllib.loads((HERE / "pins.toml").read_text())
    return {name: Pin(name, **table) for name, table in tables.items()}


def default_cache() -> Path:
    return Path(os.environ.get("IOAF_MATRIX_CACHE") or HERE / ".cache")


def prepare(pin: Pin, cache: Path, sources: Mapping[str, str] | None = None) -> Path:
    """Install the pin unless it is cached, and return its folder.

    `sources` maps a pin's name to a local folder to install it from, or to its interpreter.
    """
    python = pin.python or "{}.{}".format(*sys.version_info)
    key = hashlib.sha256(repr((pin.install, python)).encode()).hexdigest()[:8]
    folder = cache.resolve() / f"{pin.name}-{key}"
    if (folder / "ready").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    source = (sources or {}).get(pin.name)
    if pin.python:
        run_installer([source or f"python{pin.python}", "-m", "venv", str(folder)])
        run_installer([str(interpreter(pin, folder)), "-m", "pip", "install", *pin.install])
    else:
        wanted = [str(Path(source).resolve())] if source else pin.install
        run_installer(
            [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(folder), *wanted]
        )
    if pin.digest and _digest(folder / pin.libraries[0]) != pin.digest:
        raise Unavailable("its files are not those of the pinned commit")
    (folder / "ready").touch()
    return folder


def interpreter(pin: Pin, folder: Path) -> Path:
    if pin.python:
        return folder / "bin" / "python"
    return Path(sys.executable)


@contextlib.contextmanager
def checkout(before: Sequence[Path] = (), after: Sequence[Path] = ()) -> Iterator[dict[str, str]]:
    """Yield the variables for a process on one thread that imports this checkout, installed or not.

    Other packages are sought in the folders `before` and `after` it.
    """
    with tempfile.TemporaryDirectory() as links:
        Path(links, "ioaf_patches").symlink_to(ROOT / "patches")
        search_path = os.pathsep.join(map(str, [*before, ROOT, links, *after]))
        yield os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"}


def _digest(package: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(package.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def run_installer(command: Sequence[str]) -> None:
    """Raise `Unavailable` with the cause if the command fails."""
    quiet = os.environ | {"GIT_TERMINAL_PROMPT": "0", "PIP_NO_COMPILE": "0"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    except OSError as error:
        raise Unavailable(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
        causes = [line for line in lines if line.lower().startswith(("fatal", "error"))]
        raise Unavailable((causes or lines or ["the installer failed"])[0])


def commit_of_checkout() -> str | None:
    """Return the commit's short name, with "-dirty" after uncommitted changes, if git knows it."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
