"""`ioaf evaluate` goes from a model and a test set to a table. This module has its command line.

The options and the outputs are checked before the model is loaded. The package `evaluator` does
the work.
"""

import argparse
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from .. import sources
from ..analyses.repair import BUDGET
from ..evaluator.request import Refusal, Request
from ..reporting import tell
from ..reporting.gate import why_check_fails
from ..reporting.privacy import public_command
from ..sources.arguments import count, words_for_reading
from . import arguments

_CHECK_FAILED = 1
_NOT_SAVED = 2
_INTERRUPTED = 130

_DESCRIPTION = (
    "Measure a classifier's robust accuracy with ioaf.repair, and print the table for a paper. "
    "If it is killed, the same command resumes it. Under torchrun, the ranks share the work."
)
_EXIT_STATUSES = (
    "The status is 1 if --check fails, 2 if the model, the data or a file is bad, and 130 after "
    "Ctrl-C."
)
_NORMS = {"inf": "Linf", "2": "L2", "1": "L1", "0": "L0"}
_OPTIONS_WITH_LISTS = ("--eps", "--bounds", "--mean", "--std")
_NUMBERS = re.compile(r"-?[\d.][-+\d.,/eE]*")


def add_command(commands: Any) -> None:
    """Declare the subcommand and its arguments."""
    parser = commands.add_parser(
        "evaluate",
        usage="ioaf evaluate MODEL DATA --eps EPS [options]",
        allow_abbrev=False,
        help="measure the robust accuracy of a model on a test set, with no script",
        description=_DESCRIPTION,
        epilog=_EXIT_STATUSES,
    )
    _add_threat_options(parser.add_argument_group("the threat model"))
    _add_report_options(parser.add_argument_group("the results"))
    sources.add_arguments(parser)
    _add_work_options(parser.add_argument_group("how the attack runs"))
    parser.set_defaults(command=run, usage_error=parser.error)


def _add_threat_options(group: Any) -> None:
    group.add_argument(
        "--eps",
        type=_radii,
        action="extend",
        required=True,
        help="the radius, such as 8/255; each of several, as in --eps 2/255 4/255, gives a row",
    )
    group.add_argument(
        "--norm", type=_norm, default="Linf", help="Linf, L2, L1 or L0 (default: %(default)s)"
    )
    group.add_argument(
        "--bounds",
        type=_bounds_or_none,
        default=(0, 1),
        metavar="LOW,HIGH",
        help="the range of valid inputs, or none (default: 0,1)",
    )
    group.add_argument(
        "--reject",
        metavar="CLASS",
        help="the number of the class by which the model rejects an input, or FILE:FUNC for a "
        "function of its output that rejects above 0",
    )
    group.add_argument(
        "--certified",
        type=Path,
        metavar="FILE",
        help="an npy with True for each sample that a verifier has certified at this eps",
    )


def _add_report_options(group: Any) -> None:
    group.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="REPORT",
        default="ioaf-report.json",
        help="save the report to this file (default: %(default)s)",
    )
    group.add_argument(
        "--proof", type=Path, metavar="FILE", help="save every example to FILE, for ioaf verify"
    )
    group.add_argument("--name", type=arguments.name, help="give the model this name in the report")
    group.add_argument(
        "--pictures", action="store_true", help="keep pictures of a few inputs in the report"
    )
    group.add_argument(
        "--check",
        action="store_true",
        help="exit with status 1 unless every verdict is no_known_failure",
    )


def _add_work_options(group: Any) -> None:
    group.add_argument(
        "--budget",
        type=_whole_number,
        default=BUDGET,
        metavar="N",
        help="the most model queries for each sample and eps (default: %(default)s)",
    )
    group.add_argument(
        "--seed", type=_whole_number, default=0, metavar="N", help="the seed of the attacks"
    )
    group.add_argument(
        "--chunk-size",
        type=count,
        metavar="N",
        help="the most samples that are in memory at once (default: as many as take 256 MB)",
    )
    group.add_argument(
        "--no-clean-check",
        action="store_true",
        help="go on even if the clean accuracy points to a mistake",
    )
    group.add_argument(
        "--restart", action="store_true", help="discard the progress of an unfinished run"
    )
    group.add_argument("--no-progress", action="store_true", help="do not show the progress")


def with_lists_joined(words: Sequence[str]) -> list[str]:
    """Return the arguments with `--eps 1/255 2/255` as `--eps=1/255,2/255`, and so for all lists.

    argparse would take MODEL for a further eps, and a negative bound for an option.
    """
    joined: list[str] = []
    for word in words:
        option, equals_sign, values = (joined or [""])[-1].partition("=")
        if option not in _OPTIONS_WITH_LISTS or not _NUMBERS.fullmatch(word):
            joined.append(word)
        elif equals_sign:
            joined[-1] = f"{option}={values.removesuffix(',')},{word}"
        else:
            joined[-1] = f"{option}={word}"
    return joined


def run(options: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    if options.certified and len(set(options.eps)) > 1:
        options.usage_error("--certified holds for one eps, so give only that")
    if options.norm == "L0" and options.bounds is None:
        options.usage_error("L0 needs --bounds, which say how far a changed feature may go")
    if options.norm == "L0" and not all(eps.is_integer() for eps in options.eps):
        options.usage_error("under L0, eps counts features, and so must be a whole number")
    _check_outputs(options)
    try:
        with _stopping_at_ctrl_c():
            return _evaluate(options)
    except _Stopped:
        again = "without --restart" if options.restart else "again"
        tell(f"interrupted before the end. To resume, run the same command {again}")
        return _INTERRUPTED


def _evaluate(options: argparse.Namespace) -> int:
    from ..evaluator.ranks import Ranks  # These import torch.
    from ..evaluator.run import Evaluator

    ranks = Ranks()
    with redirect_stdout(sys.stderr):  # The user's code may print, and stdout is for the table.
        request = _request_of(options)
        subject = sources.opened(options)
        evaluator = Evaluator(subject, request, ranks)
        report = evaluator.run()
    if report is None:
        return 0
    report.show()
    tell(f"the report is in {options.output}")
    if evaluator.why_no_proof:
        tell(f"the proof was not saved: {evaluator.why_no_proof}")
        return _NOT_SAVED
    if options.proof:
        words = ["ioaf", "verify", str(options.proof), *words_for_reading(options)]
        if callable(request.reject):
            words.append(f"--reject={options.reject}")
        tell(f"the proof is in {options.proof}. To check it, run: {shlex.join(words)}")
    failure = why_check_fails(report.evaluations)
    if options.check and failure:
        tell(f"--check fails, since {failure}")
        return _CHECK_FAILED
    return 0


def _request_of(options: argparse.Namespace) -> Request:
    reject = options.reject
    if reject is not None:
        is_class = reject.removeprefix("-").isdecimal()
        reject = int(reject) if is_class else sources.function_named(reject)
    return Request(
        eps=sorted(set(options.eps)),
        norm=options.norm,
        bounds=options.bounds,
        reject=reject,
        certified=options.certified,
        budget=options.budget,
        seed=options.seed,
        name=options.name,
        pictures=options.pictures,
        output=options.output.absolute(),  # The user's code may change the working directory.
        proof=options.proof and options.proof.absolute(),
        command=public_command(["ioaf evaluate", *options.words[1:]]),
        chunk_size=options.chunk_size,
        checks_clean_accuracy=not options.no_clean_check,
        restart=options.restart,
        progress=not options.no_progress,
    )


def _check_outputs(options: argparse.Namespace) -> None:
    """Refuse an output that cannot be written, or would overwrite an input or the other output."""
    named = [options.model, options.data, options.reject, options.classes, options.certified]
    inputs = {}
    for text in map(str, filter(None, named)):
        for file in filter(os.path.isfile, (text, text.rpartition(":")[0])):
            inputs[file] = "an input"
    outputs = {"the report": options.output, "the proof": options.proof}
    conflict = arguments.why_not_written(outputs, inputs)
    if conflict:
        raise Refusal(conflict)


class _Stopped(BaseException):
    """The user has pressed Ctrl-C."""


@contextmanager
def _stopping_at_ctrl_c() -> Iterator[None]:
    """A repair would catch a KeyboardInterrupt, and store a batch that is only half attacked."""

    def stop(number: int, frame: object) -> NoReturn:
        raise _Stopped

    handler = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


# Each of these functions parses the value of one kind of option.


def _radii(text: str) -> list[float]:
    return [arguments.positive(radius) for radius in text.split(",")]


def _norm(text: str) -> str:
    norm = _NORMS.get(text.lower().removeprefix("l"))
    if norm is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not Linf, L2, L1 or L0")
    return norm


def _bounds_or_none(text: str) -> tuple[float, ...] | None:
    return None if text.lower() == "none" else tuple(arguments.bounds(text))


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
