"""Holds what speed.py, costs.py and passes.py share: a command line, a clock and rows.

Each of those scripts consists of *cases*, which are functions that the command line names.
`compat_matrix.gpu` runs some cases with `--json`, and reads the rows that they add to that file.
"""

import argparse
import contextlib
import json
import logging
import sys
import time
import warnings
from pathlib import Path

import record
import torch

import ioaf_adapters as ioaf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import drivers

OPTIONS = argparse.Namespace()  # `start` fills this from the command line.


def make_parser(description, cases, libraries):
    """Return a parser whose defaults are all these cases, by name, and these libraries."""
    parser = argparse.ArgumentParser(description=description)
    names = list(cases)
    parser.add_argument("cases", nargs="*", default=names, help=f"by default: {' '.join(names)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--libraries", nargs="+", choices=drivers.INTEGRATIONS, default=list(libraries)
    )
    parser.add_argument("--rounds", type=int, help="the rounds of which each result is the median")
    parser.add_argument("--json", type=Path, help="a file to add each row to, as a line of JSON")
    return parser


def start(parser):
    """Read the command line into `OPTIONS`, and make the process quiet and single-threaded."""
    vars(OPTIONS).update(vars(record.parse_options(parser)))
    for name in OPTIONS.cases:
        if name not in parser.get_default("cases"):
            parser.error(f"there is no case {name!r}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def run_cases(cases, results):
    """Run the cases that the command line names, and mark the end of each in the `--json` file."""
    for name in OPTIONS.cases:
        began = time.monotonic()
        cases[name](results)
        ioaf.reset()  # The next case must not count the evaluations of this one.
        _add_json_line({"finished": name, "seconds": round(time.monotonic() - began)})


def clock(device):
    """Return CPU seconds on the CPU. On a GPU, wait for it, and return wall-clock seconds."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(run, context=contextlib.nullcontext):
    """Return the seconds that `run()` takes from a fixed seed, inside a new `context()`."""
    with context():
        drivers.seed()
        before = clock(OPTIONS.device)
        run()
        return clock(OPTIONS.device) - before


@contextlib.contextmanager
def patched(**options):
    """Watch a block. Unlike `audit`, this carries an evaluation on from one block to the next."""
    ioaf.patch_all(strict=True, **options)
    yield
    ioaf.unpatch_all()


def add_row(results, title, method, name, values, target=None):
    """Add a row to the table with this title and method, and to the `--json` file.

    `values` maps each column to a number, which should not exceed the `target`.
    """
    table = record.Table(title, method, ["case", *values])
    results.add_row(table, [name, *(f"{value:.2f}" for value in values.values())])
    if target is not None:
        is_met = round(max(values.values()), 2) <= target
        results.check_target(f"at most {target:.2f}: {name}", is_met=is_met)
    add_json_row(name, values, target)


def add_json_row(name, values, target=None):
    """Add a row to the `--json` file, if there is one. A GPU run keeps these rows."""
    _add_json_line({"name": name, "target": target, "values": values})


def _add_json_line(line):
    if OPTIONS.json:
        with OPTIONS.json.open("a") as file:
            print(json.dumps(line), file=file)
