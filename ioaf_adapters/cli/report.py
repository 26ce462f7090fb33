"""`ioaf report FILE...` combines saved reports, and shows them or prints them in another format."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from ..reporting import Report, ReportError, files
from ..reporting.notices import encodable
from ..reporting.storage import refusing_if_out_of_memory

# Each of these formats has an option `--NAME`, and a method `Report.to_NAME`.
_HELP_BY_FORMAT = {
    "markdown": "print the tables in Markdown",
    "latex": "print a table for a paper in LaTeX (booktabs), with the paragraph as a comment",
    "csv": "print the table for a paper as CSV",
    "paragraph": "print a paragraph for the evaluation section of a paper",
}
_CURVES_BY_SUFFIX = {
    ".csv": Report.curves_to_csv,
    ".tex": Report.curves_to_latex,
    ".svg": Report.curves_to_svg,
}


def add_command(commands: Any) -> None:
    """Declare the subcommand and its arguments."""
    parser = commands.add_parser(
        "report",
        help="combine saved reports, and show the result",
        description="Combine saved reports, and show the result. Nothing is measured again.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="a report that was saved as JSON")
    parser.add_argument("--html", metavar="FILE", help="write one self-contained web page to FILE")
    parser.add_argument(
        "--curves",
        metavar="FILE",
        type=_path_for_curves,
        help="write the curves of accuracy against eps to FILE: a .csv, .tex (pgfplots) or .svg",
    )
    printed = parser.add_mutually_exclusive_group()
    for name, help_text in _HELP_BY_FORMAT.items():
        printed.add_argument(f"--{name}", action="store_true", help=help_text)
    printed.add_argument(
        "--details", action="store_true", help="show the details of every evaluation"
    )
    parser.set_defaults(command=run)


@refusing_if_out_of_memory("the report")
def run(options: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    report = Report.combine(map(Report.load, options.files))
    for flag, path in (("--html", options.html), ("--curves", options.curves)):
        if path and os.path.realpath(path) in map(os.path.realpath, options.files):
            raise ReportError(f"{flag} would overwrite the report {path}")
    if options.curves:
        files.write(_curves(report, options.curves.suffix.lower()), options.curves)
    if options.html:
        files.write(report.to_html(), Path(options.html))

    for name in _HELP_BY_FORMAT:
        if getattr(options, name):
            text = getattr(report, f"to_{name}")()
            print(encodable(text.removesuffix("\n"), sys.stdout))
            return 0
    if options.details or not (options.html or options.curves):
        report.show(details=options.details)
    return 0


def _path_for_curves(name: str) -> Path:
    path = Path(name)
    if path.suffix.lower() not in _CURVES_BY_SUFFIX:
        raise argparse.ArgumentTypeError(f"{name} must end in .csv, .tex or .svg")
    return path


def _curves(report: Report, suffix: str) -> str:
    try:
        return _CURVES_BY_SUFFIX[suffix](report)
    except ValueError as error:  # The report has no curve.
        raise ReportError(str(error)) from None
