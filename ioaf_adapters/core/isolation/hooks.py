"""Keeps our queries from the hooks with which the program observes its model.

A hook that collects features or counts passes would otherwise collect and count ours too. So it is
not called for our queries. Any other hook is a part of the model: it runs, and what it writes is
undone. `walker/hooks.py` tells the two apart.
"""

from contextlib import ExitStack
from typing import Any

from ..walker.hooks import follow_hooks, hook_tables, is_our_hook
from ..walker.reachable import Reachable
from .threads import ByThread, Threads, substitute


def mute_or_follow_hooks(
    undo: ExitStack, model: Reachable, threads: Threads, companions: Reachable | None
) -> None:
    """Mute the observing hooks until `undo` closes, and extend the walk of `model` to the others.

    `companions` is the program's other code that we run, which may read what a hook keeps. It is
    None if we cannot see all such code, and then no hook is muted.
    """
    handled: set[int] = set()
    while True:  # A hook may lead to a further module, which has hooks of its own.
        tables = [table for table in hook_tables(model) if id(table) not in handled]
        if not tables:
            return
        handled.update(map(id, tables))
        entries = [(table, key, hook) for table in tables for key, hook in list(table.items())]
        observers = follow_hooks([hook for _, _, hook in entries], model, companions)
        for table, key, hook in entries:
            if id(hook) in observers:
                substitute(undo, table, key, ByThread(threads, ours=_do_nothing, theirs=hook))
            elif threads.is_alone and not is_our_hook(hook):
                undo.callback(table.setdefault, key, hook)  # It may remove itself once it has run.


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
