"""`python -m compat_matrix.gpu` runs the matrix, the benchmarks and the tests on a GPU.

It is made for a machine that is lent for ten minutes and has no network. So each part has a
deadline, and what is finished is saved after each part. docs/hardware.md has the options.
"""

import argparse
import datetime
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import environments, render
from ..environments import ROOT, Unavailable, commit_of_checkout
from ..machine import installed_version
from . import parts, record, wheels
from .processes import Launcher

# When each must have ended, in seconds from the start. What one leaves goes to the next.
DEADLINES = {"machine": 45, "matrix": 130, "speed": 300, "tests": 570}

# By the name that is imported, and the name that is installed.
_NEEDED = {name: name for name in ("torch", "numpy", "rich", "wrapt", "mlxtend", "pytest")}
_NEEDED["xdist"] = "pytest-xdist"
_NARROWING = ("libraries", "benchmarks", "tests")
# Foolbox imports GitPython, which otherwise refuses to load on a machine without git.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "GIT_PYTHON_REFRESH": "quiet"}


class Refusal(Exception):
    """Nothing can be run or recorded."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m compat_matrix.gpu",
        description="Runs a slice of the matrix, the speed benchmarks and the tests on a GPU, "
        "with the installed packages and no network, and records them.",
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is only a rehearsal")
    add("--output", type=Path, default=ROOT / "build" / "gpu", help="for run.json and log.txt")
    add("--seconds", type=float, default=DEADLINES["tests"], help="the time for all parts")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="libraries or tests at once")
    add("--commit", help="what to record as the commit, in a copy that has no .git")
    add("--libraries", nargs="+", choices=parts.PACKAGES, help="for the matrix and the benchmarks")
    add("--benchmarks", nargs="+", choices=parts.BENCHMARKS)
    add("--tests", nargs="+", metavar="TEST", help="files or test ids, from the checkout's root")
    add("--record", type=Path, metavar="RUN.JSON", help="only record a run from another machine")
    add("--wheels", type=Path, metavar="DIR", help="also use the packages that --gather put there")
    add("--gather", type=Path, metavar="DIR", help="only download wheels for an offline machine")
    this_python = "{}.{}".format(*sys.version_info)
    add("--python", default=this_python, metavar="X.Y", help="that machine's, for --gather")
    add("--processor", default="x86_64", help="that machine's, for --gather")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.jobs < 1 or not options.seconds > 0:
        parser.error("--jobs and --seconds must be above 0")
    try:
        if options.gather:
            _gather(options)
            return 0
        if options.record:
            run = json.loads(options.record.read_text())
        else:
            start = time.monotonic()
            with _installed(options.wheels) as packages:
                run = _run(options, packages, start)
        if options.record or options.device == "cuda":
            record.keep(run)
            render.write()
            print("It is recorded in this checkout.")
    except (Refusal, Unavailable, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return 0 if record.is_sound(run) else 1


def _gather(options: argparse.Namespace) -> None:
    gathered = wheels.gather(options.gather, options.python, options.processor)
    size = sum(wheel.stat().st_size for wheel in gathered) / 2**20
    print(f"{options.gather} has {len(gathered)} wheels, {size:.0f} MiB in all.")
    print(f"Copy it to the machine, and run there with --wheels {options.gather}.")


@contextmanager
def _installed(wheels_folder: Path | None) -> Iterator[list[Path]]:
    """Install these wheels for the block, and yield the folders that hold their packages."""
    if wheels_folder is None:
        yield []
        return
    with tempfile.TemporaryDirectory() as target:
        wheels.install(wheels_folder, Path(target))
        sys.path.insert(0, target)
        try:
            yield [Path(target)]
        finally:
            sys.path.remove(target)


def _run(options: argparse.Namespace, packages: list[Path], start: float) -> record.Run:
    scale = options.seconds / DEADLINES["tests"]
    deadlines = {part: start + scale * seconds for part, seconds in DEADLINES.items()}
    missing = [_NEEDED[name] for name in _NEEDED if not importlib.util.find_spec(name)]
    if missing:
        raise Refusal(f"nothing can run without {', '.join(missing)}")
    libraries = options.libraries or parts.PACKAGES
    versions = {name: installed_version(parts.PACKAGES[name]) for name in libraries}
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    for earlier in ("run.json", "log.txt"):
        (output / earlier).unlink(missing_ok=True)
    search_path = os.getenv("PYTHONPATH", "").split(os.pathsep)
    inherited = [Path(folder).resolve() for folder in search_path if folder]
    checkout = environments.checkout(after=[*packages, *inherited])
    with tempfile.TemporaryDirectory() as folder, checkout as env:
        variables = _caching_bytecode(env, Path(folder, "bytecode")) | _OFFLINE
        launcher = Launcher(variables, Path(folder), output / "log.txt")
        run: record.Run = {
            "device": options.device,
            "date": datetime.date.today().isoformat(),
            "commit": options.commit or commit_of_checkout(),
            "narrowed": _narrowed(options),
            "machine": _machine(launcher, options.device, deadlines["machine"]),
            "libraries": versions,
            "seconds": {},
        } | {part: {part: {"status": "cut short"}} for part in record.PARTS}
        print(f"On {run['machine']['hardware']}, with torch {run['machine']['torch']}.")
        absent = [parts.PACKAGES[name] for name, version in versions.items() if not version]
        if absent:
            print(f"Not installed, so what needs them is not run: {', '.join(absent)}.")
        plan = parts.Plan(
            launcher,
            options.device,
            {name: bool(version) for name, version in versions.items()},
            options.benchmarks or list(parts.BENCHMARKS),
            options.tests or ["tests"],
            options.jobs,
        )
        for part in record.PARTS:
            record.save(run, output / "run.json")
            print(f"{part}: ", end="", flush=True)
            began = time.monotonic()
            run[part] = getattr(parts, part)(plan, deadlines[part])
            run["seconds"][part] = round(time.monotonic() - began)
            _tell(run, part)
    record.save(run, output / "run.json")
    print(f"run.json and log.txt are in {output}.")
    return run


def _caching_bytecode(variables: dict[str, str], cache: Path) -> dict[str, str]:
    """Return the variables with this folder for bytecode, if they forbid writing it elsewhere.

    Containers often do, and hold none. Each process would then compile torch again.
    """
    changed = dict(variables)
    if changed.pop("PYTHONDONTWRITEBYTECODE", ""):
        changed["PYTHONPYCACHEPREFIX"] = str(cache)
    return changed


def _narrowed(options: argparse.Namespace) -> str:
    given = {name: getattr(options, name) for name in _NARROWING}
    return " ".join(f"--{name} {' '.join(values)}" for name, values in given.items() if values)


def _machine(launcher: Launcher, device: str, deadline: float) -> dict[str, object]:
    """Describe the machine from another process, since a broken driver can hang its first call."""
    file = launcher.folder / "machine.json"
    (ended,) = launcher.run([["-m", "compat_matrix.machine", device, str(file)]], deadline)
    if ended.code != 0:
        why = ended.outcome().get("note", "torch did not start in time")
        raise Refusal(f"--device {device} cannot be used: {why}")
    return dict(json.loads(file.read_text()))


def _tell(run: record.Run, part: str) -> None:
    print(f"{record.counts(run[part].values())}, in {run['seconds'][part]} s")
    for name, outcome in run[part].items():
        if outcome["status"] == "failed":
            print(f"  {name}: {outcome['note']}")
    not_run = [outcome for outcome in run[part].values() if outcome["status"] == "not run"]
    for note in sorted({outcome["note"] for outcome in not_run}):
        print(f"  not run: {note}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are stopped
    sys.exit(main())
