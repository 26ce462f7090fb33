"""The arguments of `ioaf run`."""

import argparse
import ast
import math
import os
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

from ..evaluation.options import parse_thresholds
from ..reporting import files, tell
from ..reporting.privacy import public_command
from ..runner import imports
from ..runner.launch import launch
from ..runner.output import own_path
from ..runner.plan import Plan

_USAGE = "ioaf run [options] SCRIPT [ARGS...]\n       ioaf run [options] -m MODULE [ARGS...]"


def _number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is no number, such as 0.3 or 8/255") from None


def _positive(text: str) -> float:
    if not 0 < (value := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def _bounds(text: str) -> list[float]:
    bounds = [_number(each) for each in text.split(",")]
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not LOW,HIGH, such as 0,1")
    return bounds


def _threshold(text: str) -> tuple[str, float]:
    name, equals, number = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as tolerance=0.02")
    value = _number(number)
    value = int(value) if value.is_integer() else value
    try:
        parse_thresholds({name: value})
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name, value


def _name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _function(text: str) -> str:
    file, _, name = text.rpartition(":")
    try:
        names = dict(imports.definitions(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not FILE:FUNC with a Python file") from None
    if name not in names:
        raise argparse.ArgumentTypeError(f"{file} has no {name!r}: it defines {', '.join(names)}")
    return f"{os.path.realpath(file)}:{name}"


def add_command(commands: Any) -> None:
    purpose = "watch a program without editing it"
    parser = commands.add_parser("run", usage=_USAGE, allow_abbrev=False, help=purpose)
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", default="ioaf-report.json", help="default: %(default)s")
    add("--name", type=_name, help="of the model, as the report's table is to show it")
    for flag, words in {
        "--fix": "return the best points to the program, and fix known defects",
        "--check": "exit 1 unless every verdict is no_known_failure",
        "--repair": "repair each evaluation, starting from its best points",
        "--checks": "run the sanity checks and the masking metrics on each evaluation",
        "--search": "search for an adaptive attack on each evaluation",
        "--no-probes": "only watch: no counter-attack, and no I1, I2 or I6",
        "--pictures": "keep pictures of a few inputs in the report",
        "--cpu": "run CUDA-only code and checkpoints on the CPU",
        "--legacy": "restore removed names that old code needs",
    }.items():
        add(flag, action="store_true", help=words)
    add("--max-samples", type=int, metavar="N", help="end after the batch that reaches N samples")
    setting = {"action": "append", "default": [], "metavar": "NAME=VALUE"}
    add("--threshold", type=_threshold, help="such as tolerance=0.02", **setting)
    add("--examples", metavar="FILE", help="save the examples that the attack missed, as npz")
    add("--reject", type=int, metavar="CLASS", help="the class that means rejected")
    repeated = {"action": "append", "default": [], "metavar": "FILE:FUNC"}
    add("--watch", type=_function, help="name a hand-written attack", **repeated)
    add("--norm", choices=["Linf", "L2", "L1"], help="of hand-written attacks")
    add("--eps", type=_positive, help="of hand-written attacks, such as 8/255")
    add("--bounds", type=_bounds, metavar="LOW,HIGH", help="as in --bounds=-1,1")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(command=run, refuse=parser.error)


def _refuse(message: str) -> NoReturn:
    tell(message)
    raise SystemExit(2)


def run(options: argparse.Namespace) -> int:
    command = [*(options.module or ()), *options.program]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        options.refuse("give a script, or -m and a module")
    if not options.module and not os.path.exists(command[0]):
        options.refuse(f"there is no file {command[0]}")
    if options.max_samples is not None and options.max_samples < 1:
        options.refuse("--max-samples must be 1 or more")
    output = own_path(Path(options.output).absolute())
    examples = options.examples and str(own_path(Path(options.examples).absolute()))
    taken = {os.path.realpath(command[0]): "the script"}
    for path in map(Path, filter(None, [output, examples])):
        if fault := files.why_unwritable(path):
            _refuse(f"{path} cannot be written: {fault}")
        if other := taken.get(real := os.path.realpath(path)):
            _refuse(f"{path} is {other}, and would be overwritten")
        taken[real] = "the report"
    given: Any = vars(options) | {"output": str(output), "examples": examples}
    given["command"] = public_command(command)
    given["threshold"] = dict(options.threshold)
    plan = Plan(**{field.name: given[field.name] for field in fields(Plan)})
    return launch(plan, command, is_module=bool(options.module))
