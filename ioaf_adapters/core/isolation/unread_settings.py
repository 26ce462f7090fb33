"""Finds the settings of a model that no query reads, such as a tally or a flag to stop.

A program may write `model.batches_done += 1` between two calls of an attack. That makes no other
model of it, so both calls belong to one evaluation. After `model.bits = 1` they do not, if
`forward` or a hook that is a part of the model reads `bits`. The grouping of calls asks this module
which of the two it is, whenever a setting has changed between calls.
"""

import itertools
import re

from ..walker.hooks import follow_hooks
from ..walker.kinds import Record
from ..walker.outline import Outline
from ..walker.reachable import Reachable


def unread_settings(outline: Outline, paths: set[str]) -> set[str]:
    """Return those of these settings' paths that lie in an attribute which no query can read."""
    reachable = Reachable().walk([outline.source, *outline.modules])
    follow_hooks(outline.forward_hooks(), reachable, companions=Reachable())
    unread_in_modules = {
        path
        for path, (module, name) in outline.attributes.items()
        if not reachable.may_read_from(module, name)
    }
    unread_in_records = _unread_in_records(reachable)
    unread = set()
    for path in paths:
        steps = re.split(r"(?=[.\[])", path)  # Each step starts with "." or "[".
        last_name = steps[-1][1:]
        paths_on_the_way = itertools.accumulate(steps)
        if last_name in unread_in_records or not unread_in_modules.isdisjoint(paths_on_the_way):
            unread.add(path)
    return unread


def _unread_in_records(reachable: Reachable) -> set[str]:
    """Return the attributes of plain records, such as `args.stop`, that no query reads."""
    of_records: set[str] = set()
    of_others: set[str] = set()
    for instance in reachable.instances:
        if isinstance(instance, Record):
            of_records.update(vars(instance))
        else:
            of_others.update(vars(instance))
    return {name for name in of_records - of_others if not reachable.may_read(name)}
