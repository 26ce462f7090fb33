"""Prints a benchmark's tables and headline figures, and stores them with their origin.

Every benchmark reports through one `Results` object. With `--record`, that object writes
benchmarks/results/NAME.json when the run has finished, and render.py makes docs/results.md from
those files. The manual may quote only what someone can repeat, so `--record` refuses a run that
an option has narrowed, and a checkout whose code has uncommitted changes.

A long benchmark resumes from a cache, whose entries may come from an earlier commit or another
machine. Each entry therefore keeps its own origin, and the record lists all that were used.
"""

import datetime
import functools
import json
import os
import platform
import shutil
import subprocess
import time
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"

UNKNOWN = "unknown"
_DIRTY = "-dirty"
# A change to these paths may change a figure. The benchmarks take models and drivers from tests/.
_CODE = ("ioaf_adapters", "patches", "tests", "benchmarks/*.py")
# These options only say where files are, so they do not narrow a run.
_LOCATIONS = ("folder", "published", "camvid", "json", "keep")

_cached_origins = set()  # This has the origin of each cache entry that the process has used.


@dataclass(frozen=True, order=True)
class Origin:
    """An origin says when, with which code and on which machine something was measured."""

    date: str
    commit: str
    machine: str


@functools.cache
def current_origin():
    """Return the origin of this process, as it was at the first call."""
    return Origin(datetime.date.today().isoformat(), _commit(), _machine())


def _commit():
    if not shutil.which("git") or not (ROOT / ".git").exists():
        return UNKNOWN
    commit = _git("rev-parse", "--short", "HEAD")
    if not commit:
        return UNKNOWN
    if _git("status", "--porcelain", "--", *_CODE):
        return commit + _DIRTY
    return commit


def _git(*arguments):
    finished = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    return finished.stdout.strip()


def _machine():
    versions = f"Python {platform.python_version()}, torch {metadata.version('torch')}"
    return f"{_processor()} with {_cores()} cores, {platform.system()}, {versions}"


def _processor():
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        for line in cpu_info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cores():
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count()


def fill_cache(path, write):
    """Call `write(path)` unless that cache entry exists, and note the entry's origin."""
    origin_file = path.with_name(path.name + ".origin")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
        origin_file.write_text(json.dumps(asdict(current_origin())))
    if origin_file.exists():
        _cached_origins.add(Origin(**json.loads(origin_file.read_text())))
    else:
        _cached_origins.add(Origin(UNKNOWN, UNKNOWN, UNKNOWN))


def parse_options(parser, arguments=None):
    """Add `--record` to a benchmark's parser, and return the options of its command line.

    A run that cannot be recorded is refused here, before it has taken any time.
    """
    parser.add_argument(
        "--record", action="store_true", help="store the results in benchmarks/results"
    )
    options = parser.parse_args(arguments)
    if not options.record:
        return options
    for name, value in vars(options).items():
        if name not in ("record", *_LOCATIONS) and value != parser.get_default(name):
            parser.error(f"only a full run is recorded: leave `{name}` at its default")
    commit = current_origin().commit
    if commit == UNKNOWN or commit.endswith(_DIRTY):
        parser.error("a record names its commit: run it in a git checkout, and commit the code")
    return options


def markdown_row(cells):
    return "| " + " | ".join(cells) + " |"


def markdown_heading(columns):
    return markdown_row(columns) + "\n" + markdown_row(["---"] * len(columns))


@dataclass
class Table:
    """A table has cells of text. Its `method` says in a few sentences how they were measured."""

    title: str
    method: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)


class Results:
    """Collects what one run of benchmarks/NAME.py measures, and prints each row as it arrives.

    `title` is the benchmark's heading in the manual. `arguments` are those of a full run, with
    placeholders for its folders.
    """

    def __init__(self, name, title, options, arguments=""):
        self._name = name
        self._title = title
        self._command = f"python benchmarks/{name}.py {arguments}".strip()
        self._is_recorded = options.record
        self._origin = current_origin()
        self._start = time.monotonic()
        self._tables = {}
        self._figures = {}
        self._targets = {}
        self._printed_title = None

    def add_row(self, table, cells):
        """Add a row to the table of this title, which begins with its first row."""
        if len(cells) != len(table.columns):
            raise ValueError(f"{table.title!r} has {len(table.columns)} columns, not {len(cells)}")
        cells = [str(cell) for cell in cells]
        self._tables.setdefault(table.title, table).rows.append(cells)
        if self._printed_title != table.title:
            self._printed_title = table.title
            print(f"\n{table.title}\n\n{markdown_heading(table.columns)}")
        print(markdown_row(cells), flush=True)

    def add_figure(self, description, value):
        """Add a headline figure, which is one that the manual may quote in a sentence."""
        self._figures[description] = str(value)

    def check_target(self, description, is_met):
        """Note a target that guards against regressions. Targets are printed, and never stored."""
        self._targets[description] = is_met

    @property
    def meets_targets(self):
        return all(self._targets.values())

    def finish(self):
        """Print the figures and the targets, and write the record if that was asked for."""
        print()
        for description, value in self._figures.items():
            print(f"{description}: {value}")
        for description, is_met in self._targets.items():
            outcome = "met" if is_met else "MISSED"
            print(f"{outcome}: {description}")
        if self._is_recorded:
            self._write()

    def _write(self):
        origins = sorted({self._origin, *_cached_origins})
        record = {
            "title": self._title,
            "command": self._command,
            "origins": [asdict(origin) for origin in origins],
            "seconds": round(time.monotonic() - self._start),
            "figures": self._figures,
            "tables": [asdict(table) for table in self._tables.values()],
        }
        RESULTS.mkdir(exist_ok=True)
        path = RESULTS / f"{self._name}.json"
        path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        print(f"Wrote {path}. Run `python benchmarks/render.py` to update docs/results.md.")
