"""Marks the moment before a pass through a model, at which long work of ours shows and may end."""

from . import progress, skipping, time_limit


def before_pass() -> None:
    """End the work if Ctrl-C or a time limit asks for that. Otherwise move the progress bar."""
    skipping.stop_if_requested()
    time_limit.stop_if_late()
    progress.note_pass()
