"""The `ioaf` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .._version import __version__
from ..reporting import Report, ReportError, files, tell
from ..reporting.notices import drop_unwritten, encodable, explain, printable
from ..reporting.storage import refusing_if_out_of_memory
from . import compare, doctor, run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It quotes the arguments.


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command is run.run:  # the program's errors are its own
        return run.run(options)
    try:
        status = options.command(options) or 0
        print(end="", flush=True)
    except (ReportError, OSError, ModuleNotFoundError) as error:
        drop_unwritten(sys.stdout)
        if isinstance(error, BrokenPipeError):  # as under `| head`
            return 0
        tell(explain(error))
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    purpose = "Tells whether a robust accuracy can be believed."
    parser = _Parser(prog="ioaf", description=purpose)
    parser.add_argument("--version", action="version", version=f"ioaf-adapters {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="check five evaluations of small MNIST models")
    demo.add_argument("-o", "--output", metavar="FILE", help="also save the report as JSON")
    demo.set_defaults(command=_demo)

    report = commands.add_parser("report", help="show saved reports, combined")
    report.add_argument("files", nargs="+", metavar="FILE")
    report.add_argument("--html", metavar="FILE", help="write one self-contained page")
    printed = report.add_mutually_exclusive_group()
    for flag, words in {
        "--markdown": "print Markdown tables",
        "--latex": "print the paper's table for booktabs, and the paragraph as a comment",
        "--csv": "print the paper's table as CSV",
        "--paragraph": "print a paragraph for the paper's evaluation section",
        "--details": "show the details of every evaluation",
    }.items():
        printed.add_argument(flag, action="store_true", help=words)
    report.set_defaults(command=_report)
    compare.add_command(commands)
    run.add_command(commands)

    check = commands.add_parser("doctor", help="check the installed attack libraries")
    check.set_defaults(command=lambda _: doctor.run())
    return parser


def _demo(options: argparse.Namespace) -> None:
    if options.output and (fault := files.why_unwritable(Path(options.output))):
        raise OSError(f"{options.output} cannot be written: {fault}")
    from . import demo  # imports torch

    report = demo.run()
    if options.output:
        report.save(options.output)


@refusing_if_out_of_memory("the report")
def _report(options: argparse.Namespace) -> None:
    report = Report.combine(map(Report.load, options.files))
    if options.html:
        if os.path.realpath(options.html) in map(os.path.realpath, options.files):
            raise ReportError(f"--html would overwrite the report {options.html}")
        files.write(report.to_html(), Path(options.html))
    for view in ("markdown", "latex", "csv", "paragraph"):
        if getattr(options, view):
            print(encodable(getattr(report, f"to_{view}")().removesuffix("\n"), sys.stdout))
            return
    if options.details or not options.html:
        report.show(details=options.details)
