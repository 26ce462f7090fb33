"""Finds the plain values on a model that no query reads, such as a tally or a flag to stop."""

import itertools
import re
from types import CodeType
from typing import Any

from ..model_state import ModelState
from .code_names import names_in
from .reachable import Reachable, Record


def unread_settings(state: ModelState, settings: set[str]) -> set[str]:
    """Return those of these settings that lie in an attribute which no query can read."""
    changing_hooks = [hook for hook in state.forward_hooks() if not _observes(hook)]
    reachable = Reachable().walk([state.source, *state.modules, *changing_hooks])
    of_modules = {
        path
        for path, (module, name) in state.attributes.items()
        if not reachable.reads(module, name)
    }
    of_records = _unread_in_records(reachable)
    unread = set()
    for setting in settings:
        steps = re.split(r"(?=[.\[])", setting)
        if steps[-1][1:] in of_records or not of_modules.isdisjoint(itertools.accumulate(steps)):
            unread.add(setting)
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
    return {name for name in of_records - of_others if not reachable.names(name)}


def _observes(hook: Any) -> bool:
    """A hook that returns nothing is taken to be there to see the passes."""
    code = getattr(hook, "__code__", None)
    return isinstance(code, CodeType) and not names_in(code).gives_a_result
