"""The analyses' progress bar, which stays visible while the model's own output is muted."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ..reporting.notices import Stderr

Show = Callable[[str, float], None]
"""A function that updates the bar. It takes what is being done, and the share that is done."""


@contextmanager
def bar(title: str, shown: bool) -> Iterator[Show]:
    """Show a bar with this title on stderr, if it is to be `shown`, and yield what updates it."""
    console = Console(file=cast(IO[str], Stderr(sys.stderr)))
    progress = Progress(
        TextColumn(title),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not shown,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with progress:
        console.show_cursor()  # SIGTERM ends the process without leaving this block.
        task = progress.add_task("", total=1)

        def show(activity: str, done: float) -> None:
            progress.update(task, description=activity, completed=done)

        yield show
        show("done", 1)
