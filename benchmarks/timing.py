"""What the speed benchmarks share: their command line, their clock and their table."""

import argparse
import contextlib
import json
import logging
import sys
import time
import warnings
from pathlib import Path

import torch

import ioaf_adapters as ioaf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import drivers

OPTIONS = argparse.Namespace()  # filled by `start`


def parser(description, cases, libraries):
    made = argparse.ArgumentParser(description=description)
    names = [case.__name__ for case in cases]
    made.add_argument("cases", nargs="*", default=names, help=f"by default: {' '.join(names)}")
    made.add_argument("--device", default="cpu")
    made.add_argument("--libraries", nargs="+", choices=drivers.INTEGRATIONS, default=libraries)
    made.add_argument("--rounds", type=int, help="of which each result is the median")
    made.add_argument("--json", type=Path, help="a file to add each row to, as a line of JSON")
    return made


def start(parser):
    parser.parse_args(namespace=OPTIONS)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def clock():
    if OPTIONS.device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(run, context=contextlib.nullcontext):
    with context():
        drivers.seed()
        before = clock()
        run()
        return clock() - before


@contextlib.contextmanager
def patched(**options):
    """Unlike `audit`, this carries an evaluation on from one block to the next."""
    ioaf.patch_all(strict=True, **options)
    yield
    ioaf.unpatch_all()


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")


def row(name, target, values):
    """`values` maps each column to a result, which should not exceed the target, if any."""
    cells = [
        f"{each:.2f}" + " **missed**" * (target is not None and round(each, 2) > target)
        for each in values.values()
    ]
    aim = "none" if target is None else f"{target:.2f}"
    print(f"| {name} | {aim} | {' | '.join(cells)} |", flush=True)
    if OPTIONS.json:
        with OPTIONS.json.open("a") as file:
            print(json.dumps({"name": name, "target": target, "values": values}), file=file)
