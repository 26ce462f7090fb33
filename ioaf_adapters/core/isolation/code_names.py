"""The names that a function's code uses, read off its bytecode."""

import dis
import inspect
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

_RECORDING = frozenset({"append", "appendleft", "extend", "add", "update", "setattr", "print"})
_RECORDING |= {"__setitem__"}
_STORES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR"})
_USES_A_VALUE = ("STORE_FAST", "POP_JUMP", "JUMP_IF", "RETURN_VALUE", "YIELD")
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})


@dataclass(frozen=True)
class Names:
    """`used` are attributes, variables and string constants. Some of them are `stored` to.

    Those that are `consulted` feed a computation or a branch, unlike a log or a tally. With
    `dynamic`, the code may reach attributes that it does not name.
    """

    used: frozenset[str]
    globals: frozenset[str]
    imported: frozenset[str]
    stored: frozenset[str]
    consulted: frozenset[str]
    dynamic: bool
    gives_a_result: bool


def class_members(kind: type) -> list[tuple[str, Any]]:
    """Return what a class defines, as a list. Another thread may add to it, as `copy` does."""
    return list(vars(kind).items())


def nested_code(code: CodeType) -> list[CodeType]:
    """Return this code and the code inside it. Classes and a module's functions stand apart."""
    parts = [code]
    for part in parts:
        inner = [value for value in part.co_consts if isinstance(value, CodeType)]
        inner = [value for value in inner if value.co_flags & inspect.CO_NEWLOCALS]
        if part.co_name == "<module>":
            inner = [value for value in inner if value.co_name.startswith("<")]
        parts += inner
    return parts


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    lines: defaultdict[int, list[dis.Instruction]] = defaultdict(list)
    for part in nested_code(code):
        starts, line = dict(dis.findlinestarts(part)), 0
        for each in dis.get_instructions(part):
            lines[line := starts.get(each.offset) or line].append(each)
    steps = [each for line in lines.values() for each in line]
    used, consulted = _names(steps), (it for it in lines.values() if not _only_records(it))
    return Names(
        used=used,
        globals=_names([each for each in steps if each.opname.endswith("_GLOBAL")]),
        imported=_names([each for each in steps if each.opname == "IMPORT_NAME"]),
        stored=_names([each for each in steps if each.opname in _STORES]),
        consulted=_names([each for line in consulted for each in line]),
        dynamic=not used.isdisjoint(_BY_ANY_NAME),
        gives_a_result=_gives_a_result(code, used),
    )


def _names(steps: list[dis.Instruction]) -> frozenset[str]:
    return frozenset(each.argval for each in steps if isinstance(each.argval, str))


def _without_bare_returns(steps: list[dis.Instruction]) -> list[str]:
    pairs = pairwise([steps[0], *steps])
    is_bare = (it.opname == "RETURN_VALUE" and last.argrepr == "None" for last, it in pairs)
    return [each.opname for each, bare in zip(steps, is_bare, strict=True) if not bare]


def _only_records(line: list[dis.Instruction]) -> bool:
    operations = _without_bare_returns(line)
    records = not _STORES.isdisjoint(operations) or not _RECORDING.isdisjoint(_names(line))
    return records and not any(each.startswith(_USES_A_VALUE) for each in operations)


def passes_on_last_argument(code: CodeType) -> bool:
    """Return whether the function returns nothing but None, or its last argument as it got it."""
    if not code.co_argcount:
        return False
    last = code.co_varnames[code.co_argcount - 1]
    steps = list(dis.get_instructions(code))
    if any("STORE" in step.opname and last in str(step.argval) for step in steps):
        return False
    targets = {step.offset for step in steps if step.is_jump_target}
    return all(
        step.offset not in targets and _loads(before, last)
        for before, step in pairwise(steps)
        if step.opname == "RETURN_VALUE"
    )


def _loads(step: dis.Instruction, variable: str) -> bool:
    is_variable = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval == variable
    return is_variable or step.argrepr == "None"


def _gives_a_result(code: CodeType, used: frozenset[str]) -> bool:
    if code.co_name == "<lambda>" and not used.isdisjoint(_RECORDING):
        return False
    return "RETURN_VALUE" in _without_bare_returns(list(dis.get_instructions(code)))
