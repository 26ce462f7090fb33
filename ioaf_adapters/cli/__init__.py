"""The `ioaf` command: parses the command line, and runs one of the subcommands beside this file.

Each subcommand's module has an `add_command` that declares its arguments, and names the function
that runs it. A bad file or a missing package costs one line of explanation and exit status 2.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from .._version import __version__
from ..evaluator.request import Refusal
from ..reporting import ReportError, tell
from ..reporting.notices import drop_unwritten, explain, printable
from ..sources import SourceError
from . import compare, demo, doctor, evaluate, report, run, verify

_COULD_NOT_RUN = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The message quotes the arguments, which may hold a terminal's control codes.
        super().error(printable(message))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with `sys.argv`, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] in (["evaluate"], ["verify"]):
        words = evaluate.with_lists_joined(words)
    options = _parser().parse_args(words, argparse.Namespace(words=words))
    if options.command is run.run:  # The errors of the watched program are not ours to explain.
        return run.run(options)
    try:
        status = options.command(options)
        print(end="", flush=True)  # A failure to write has to show here, and not at exit.
    except (ReportError, SourceError, Refusal, OSError, ModuleNotFoundError) as error:
        drop_unwritten(sys.stdout)
        if isinstance(error, BrokenPipeError):  # The reader has seen enough, as `head` does.
            return 0
        tell(explain(error))
        return _COULD_NOT_RUN
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ioaf", description="Find out whether a robust accuracy can be believed.")
    parser.add_argument("--version", action="version", version=f"ioaf-adapters {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.add_command(commands)
    evaluate.add_command(commands)
    verify.add_command(commands)
    report.add_command(commands)
    compare.add_command(commands)
    run.add_command(commands)
    doctor.add_command(commands)
    return parser
