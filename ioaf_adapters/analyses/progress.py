"""A progress bar that stays visible while the model's own output is muted."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ..reporting.notices import Stderr

Show = Callable[[str, float], None]
"""Takes what is being done, and the share that is done."""


@contextmanager
def bar(title: str, shown: bool) -> Iterator[Show]:
    doing = TextColumn("{task.description}", markup=False)
    columns = TextColumn(title), BarColumn(), TimeElapsedColumn(), doing
    console = Console(file=cast(IO[str], Stderr(sys.stderr)))
    with Progress(
        *columns, console=console, disable=not shown, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        console.show_cursor()  # SIGTERM ends the process without leaving this block
        task = progress.add_task("", total=1)
        yield lambda doing, done: progress.update(task, description=doing, completed=done)
        progress.update(task, description="done", completed=1)
