"""`ioaf run` watches a program without editing it. This module has its command line.

All arguments are checked before the program starts, so that no long run ends with a report that
cannot be saved. They then become a `Plan`, and the package `runner` does the rest.
"""

import argparse
import ast
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..evaluation.options import parse_thresholds
from ..reporting import tell
from ..reporting.privacy import public_command
from ..runner import imports
from ..runner.launch import launch
from ..runner.output import path_for_this_rank
from ..runner.plan import Plan
from . import arguments

_USAGE = "ioaf run [options] SCRIPT [ARGS...]\n       ioaf run [options] -m MODULE [ARGS...]"
_DESCRIPTION = (
    "Run a program as Python would, watch its attacks, and report whether its robust accuracies "
    "can be believed."
)
_EXIT_STATUSES = (
    "A program that fails keeps its exit status. Otherwise the status is 1 if --check fails, 2 if "
    "a file could not be saved, and 3 if no attack was seen."
)


def add_command(commands: Any) -> None:
    """Declare the subcommand and its arguments."""
    parser = commands.add_parser(
        "run",
        usage=_USAGE,
        allow_abbrev=False,
        help="watch the attacks of a program without editing it",
        description=_DESCRIPTION,
        epilog=_EXIT_STATUSES,
    )
    _add_program_options(parser.add_argument_group("how the program runs"))
    _add_measuring_options(parser.add_argument_group("what is measured"))
    _add_handwritten_options(parser.add_argument_group("hand-written attacks"))
    _add_report_options(parser.add_argument_group("the report"))
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(command=run, usage_error=parser.error)


def _add_flag(group: Any, flag: str, help_text: str) -> None:
    group.add_argument(flag, action="store_true", help=help_text)


def _add_program_options(group: Any) -> None:
    group.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="run a module with its arguments, as python -m does",
    )
    _add_flag(group, "--fix", "give the program the best points, and fix known defects")
    _add_flag(group, "--cpu", "run code and checkpoints that need CUDA on the CPU")
    _add_flag(group, "--legacy", "restore what old code needs, such as np.int and TensorFlow 1")
    _add_flag(group, "--no-progress", "do not show on stderr how far our long checks are")
    group.add_argument(
        "--max-samples",
        type=int,
        metavar="N",
        help="end the program when an evaluation that has N samples asks for more",
    )


def _add_measuring_options(group: Any) -> None:
    _add_flag(group, "--repair", "also attack each evaluation harder, from its best points")
    _add_flag(group, "--checks", "also run the sanity checks and the masking metrics")
    _add_flag(group, "--search", "also search for an adaptive attack on each evaluation")
    _add_flag(group, "--no-probes", "skip the counter-attack, and the indicators I1, I2 and I6")
    group.add_argument(
        "--threshold",
        type=_threshold,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a threshold, such as tolerance=0.02; this may be repeated",
    )
    group.add_argument(
        "--reject",
        type=int,
        metavar="CLASS",
        help="give the number of the class by which the model rejects an input",
    )
    group.add_argument(
        "--margin",
        type=_function,
        metavar="FILE:FUNC",
        help="name a function of (output, y) that is below zero where the attacker has won",
    )
    group.add_argument(
        "--ignore-index",
        type=int,
        metavar="LABEL",
        help="give the label of the pixels that do not count in a segmentation",
    )


def _add_handwritten_options(group: Any) -> None:
    group.add_argument(
        "--watch",
        type=_function,
        action="append",
        default=[],
        metavar="FILE:FUNC",
        help="name a function that is an attack; this may be repeated",
    )
    group.add_argument("--norm", choices=["Linf", "L2", "L1"], help="state the attack's norm")
    group.add_argument(
        "--eps", type=arguments.positive, help="state the attack's eps, such as 8/255"
    )
    group.add_argument(
        "--bounds",
        type=arguments.bounds,
        metavar="LOW,HIGH",
        help="state the range of valid inputs, as in --bounds=-1,1",
    )


def _add_report_options(group: Any) -> None:
    group.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        default="ioaf-report.json",
        help="save the report to FILE (default: %(default)s)",
    )
    group.add_argument("--name", type=arguments.name, help="give the model this name in the report")
    _add_flag(group, "--pictures", "keep pictures of a few inputs in the report")
    group.add_argument(
        "--examples",
        metavar="FILE",
        help="save the adversarial examples that the attack missed to FILE, as npz",
    )
    group.add_argument(
        "--proof",
        metavar="FILE",
        help="save every adversarial example behind the table to FILE, for ioaf verify",
    )
    _add_flag(group, "--check", "exit with status 1 unless every verdict is no_known_failure")


def run(options: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    command = _program_command(options)
    if options.max_samples is not None and options.max_samples < 1:
        options.usage_error("--max-samples must be 1 or more")
    if options.margin and options.reject is not None:
        options.usage_error("--margin alone says what a success is, so leave --reject out")
    output = _output_path(options.output)
    examples = _output_path(options.examples) if options.examples else None
    proof = _output_path(options.proof) if options.proof else None
    outputs = {"the report": output, "the examples": examples, "the proof": proof}
    conflict = arguments.why_not_written(outputs, inputs={command[0]: "the script"})
    if conflict:
        tell(conflict)
        raise SystemExit(2)

    values: dict[str, Any] = vars(options) | {
        "output": output,
        "examples": examples,
        "proof": proof,
        "command": public_command(command),
        "threshold": dict(options.threshold),
    }
    plan = Plan(**{field.name: values[field.name] for field in fields(Plan)})
    return launch(plan, command, is_module=bool(options.module))


def _program_command(options: argparse.Namespace) -> list[str]:
    """Return the script or the module to run, followed by its arguments."""
    command = [*(options.module or ()), *options.program]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        options.usage_error("give a script, or -m and a module")
    if not options.module and not os.path.exists(command[0]):
        options.usage_error(f"there is no file {command[0]}")
    return command


def _output_path(name: str) -> str:
    """Return an absolute path, since the program may change its working directory."""
    return str(path_for_this_rank(Path(name).absolute()))


# Each of these functions parses the value of one kind of option.


def _threshold(text: str) -> tuple[str, float]:
    name, equals_sign, number = text.partition("=")
    if not equals_sign:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as tolerance=0.02")
    value = arguments.number(number)
    if value.is_integer():  # Some thresholds are counts.
        value = int(value)
    try:
        parse_thresholds({name: value})
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name, value


def _function(text: str) -> str:
    """Check that FILE:FUNC exists, and return it with the file's real path."""
    file, _, name = text.rpartition(":")
    if file and not os.path.exists(file):
        raise argparse.ArgumentTypeError(f"there is no file {file}")
    try:
        functions = dict(imports.definitions(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not FILE:FUNC with a Python file") from None
    if name not in functions:
        defined = ", ".join(functions)
        raise argparse.ArgumentTypeError(f"{file} has no {name!r}: it defines {defined}")
    return f"{os.path.realpath(file)}:{name}"
