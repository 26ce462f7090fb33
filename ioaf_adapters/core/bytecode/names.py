"""Reads which names a function uses, and whether it returns a result.

A name is that of an attribute or a variable, or a string constant, which may be the key of a
dictionary. Take this method:

    def forward(self, x):
        self.log.append(x)
        return self.net(x) * SCALE

It uses `log`, `append`, `net` and `SCALE`, so the model walker follows these names and no others.
It *consults* `net` and `SCALE`, since its result depends on them. It does not consult `log`,
since the only line with that name merely records something. A model that writes to what it consults
changes with each query, whereas one that only keeps a log does not.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType

from .instructions import Instruction, instructions_of, jump_targets, nested_code, parameters_of

_RECORDING_FUNCTIONS = frozenset(
    {"append", "appendleft", "extend", "add", "update", "setattr", "print", "__setitem__"}
)
_OUTER_STORES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"})
_LASTING_STORES = _OUTER_STORES | {"STORE_SUBSCR"}
_GLOBAL_ACCESSES = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"})
_PREFIXES_THAT_USE_A_VALUE = ("STORE_FAST", "POP_JUMP", "JUMP_IF", "RETURN_VALUE", "YIELD")
_ACCESS_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})


@dataclass(frozen=True)
class Names:
    """The names in one function, with those in the functions that are defined inside it."""

    used: frozenset[str]
    """All its attributes, variables and string constants."""
    globals: frozenset[str]
    """The global variables that it reads, assigns or deletes."""
    imported: frozenset[str]
    """The modules that it imports."""
    stored: frozenset[str]
    """The attributes, globals and variables of closures that it assigns."""
    consulted: frozenset[str]
    """The names that feed a computation or a branch, unlike that of a log or a tally."""
    is_dynamic: bool
    """Whether it may reach attributes that it does not name, as `getattr` does."""
    gives_a_result: bool
    """Whether it plainly returns something other than None. Stored digests depend on this."""

    @cached_property
    def stored_globals(self) -> frozenset[str]:
        """The global variables that it may assign."""
        return self.stored & self.globals


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the names that this code uses, sorted by what it does with them."""
    lines: defaultdict[int, list[Instruction]] = defaultdict(list)
    for part in nested_code(code):
        for instruction in instructions_of(part):
            lines[instruction.line].append(instruction)
    instructions = [instruction for line in lines.values() for instruction in line]
    consulted: set[str] = set()
    for line in lines.values():
        if not _only_records(line):
            consulted |= _names(line)
    used = _names(instructions)
    return Names(
        used=used,
        globals=_names(step for step in instructions if step.name in _GLOBAL_ACCESSES),
        imported=_names(step for step in instructions if step.name == "IMPORT_NAME"),
        stored=_names(step for step in instructions if step.name in _LASTING_STORES),
        consulted=frozenset(consulted),
        is_dynamic=not used.isdisjoint(_ACCESS_BY_ANY_NAME),
        gives_a_result=_gives_a_result(code, used),
    )


def _names(instructions: Iterable[Instruction]) -> frozenset[str]:
    return frozenset(step.argument for step in instructions if isinstance(step.argument, str))


def _only_records(line: list[Instruction]) -> bool:
    """Return whether a line stores or logs a value, and neither keeps, tests nor returns one."""
    operations = _operations_but_bare_returns(line)
    if any(name.startswith(_PREFIXES_THAT_USE_A_VALUE) for name in operations):
        return False
    stores = not _LASTING_STORES.isdisjoint(operations)
    return stores or not _RECORDING_FUNCTIONS.isdisjoint(_names(line))


def _operations_but_bare_returns(instructions: Sequence[Instruction]) -> list[str]:
    """Return the names of these instructions, but for each `return` that gives None."""
    operations = [instructions[0].name]
    for previous, instruction in pairwise(instructions):
        if not (instruction.name == "RETURN_VALUE" and previous.loads_none):
            operations.append(instruction.name)
    return operations


def _gives_a_result(code: CodeType, used: frozenset[str]) -> bool:
    if _is_recording_lambda(code, used):
        return False
    return "RETURN_VALUE" in _operations_but_bare_returns(instructions_of(code))


def _is_recording_lambda(code: CodeType, used: frozenset[str]) -> bool:
    """Return whether it is like `lambda *args: log.append(args)`, which returns None."""
    return code.co_name == "<lambda>" and not used.isdisjoint(_RECORDING_FUNCTIONS)


def may_give_a_result(code: CodeType) -> bool:
    """Return whether the function may return something other than None.

    Unlike `Names.gives_a_result`, this also sees a value that jumps to the `return`, as `y` does
    in `return y if flag else None`.
    """
    names = names_in(code)
    if names.gives_a_result:
        return True
    if _is_recording_lambda(code, names.used):
        return False
    instructions = instructions_of(code)
    returns = (step.offset for step in instructions if step.name == "RETURN_VALUE")
    return not jump_targets(instructions).isdisjoint(returns)


def passes_on_last_argument(code: CodeType) -> bool:
    """Return whether the function returns nothing but None, or its last argument as it got it."""
    if not code.co_argcount:
        return False
    last_argument = code.co_varnames[code.co_argcount - 1]
    instructions = instructions_of(code)
    if any("STORE" in step.name and last_argument in str(step.argument) for step in instructions):
        return False
    targets = jump_targets(instructions)
    for previous, instruction in pairwise(instructions):
        if instruction.name != "RETURN_VALUE":
            continue
        if instruction.offset in targets:  # The jump may bring any value.
            return False
        if not previous.loads_none and not _loads_variable(previous, last_argument):
            return False
    return True


def _loads_variable(instruction: Instruction, variable: str) -> bool:
    return instruction.name in ("LOAD_FAST", "LOAD_DEREF") and instruction.argument == variable


def outside_names(code: CodeType) -> set[str]:
    """Return the names through which this code, without the code inside it, can get a value.

    These are its attributes, globals, parameters, string constants and the variables of enclosing
    functions. Unlike `Names.used` they include no local variable. Stored digests depend on them.
    """
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    return {*code.co_names, *code.co_freevars, *parameters_of(code), *strings}


def assigned_outside_names(code: CodeType) -> set[str]:
    """Return those of the `outside_names` that this code assigns."""
    stores = (step for step in instructions_of(code) if step.name in _OUTER_STORES)
    return {step.argument for step in stores} - set(code.co_cellvars)
