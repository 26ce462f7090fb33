"""Gathers the packages of the GPU run as wheels, and installs them where there is no network."""

import sys
from pathlib import Path

from ..environments import Unavailable, run_installer

LIST = Path(__file__).with_name("wheels.txt")
_PIP = (sys.executable, "-m", "pip")
_GLIBC_RELEASES = range(17, 29)  # torch's own wheels need glibc 2.28, and pip matches each exactly.


def gather(folder: Path, python: str, processor: str) -> list[Path]:
    """Download the wheels for a Linux machine with this Python and processor, and return them."""
    if _wheels_in(folder):
        raise Unavailable(f"{folder} has wheels already, and two releases of one would conflict")
    tags = [f"manylinux_2_{minor}" for minor in _GLIBC_RELEASES] + ["manylinux2014"]
    platforms = [f"--platform={tag}_{processor}" for tag in tags]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    run_installer([*_PIP, "download", *options, f"--dest={folder}", f"--requirement={LIST}"])
    return _wheels_in(folder)


def install(folder: Path, target: Path) -> None:
    """Install the folder's wheels into `target`, and not into the environment."""
    wheels = _wheels_in(folder)
    if not wheels:
        raise Unavailable(f"{folder} has no wheels: fill it with --gather")
    options = ["--no-index", "--no-deps", "--no-compile", f"--target={target}"]
    run_installer([*_PIP, "install", *options, *map(str, wheels)])


def _wheels_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.whl"))
