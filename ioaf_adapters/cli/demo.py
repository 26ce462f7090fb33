"""`ioaf demo` checks five everyday evaluations of small MNIST models.

The work is in `demo_evaluations.py`, which imports torch and so is loaded only when it is needed.
"""

import argparse
from pathlib import Path
from typing import Any

from ..reporting import files


def add_command(commands: Any) -> None:
    """Declare the subcommand and its arguments."""
    parser = commands.add_parser(
        "demo",
        help="check five evaluations of small MNIST models",
        description="Attack small MNIST models, and show how far each accuracy is too high.",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also save the report to FILE, as JSON"
    )
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    if options.output:
        reason = files.why_unwritable(Path(options.output))
        if reason:
            raise OSError(f"{options.output} cannot be written: {reason}")
    from . import demo_evaluations

    report = demo_evaluations.run_and_show()
    if options.output:
        report.save(options.output)
    return 0
