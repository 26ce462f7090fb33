"""Cuts a function's bytecode into statements, each with the variables that it reads and writes.

The source is of no use here: `python -c` has none, and a file may be edited while it runs.
A jump ends a statement too, so one line with a conditional expression gives several.
"""

import dis
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

Chain = tuple[str, ...]
"""A variable and the attributes that are taken of it: ("self", "optimiser", "step")."""

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_PADDING = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME", "TO_BOOL"})
_LOADS = frozenset({"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_NAME"})
_SHARED_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_DEREF"})
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_STORES = frozenset({"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"})
# Each of these writes into an object, which lies so deep in the stack.
_WRITES = {"STORE_ATTR": 1, "STORE_SUBSCR": 2, "STORE_SLICE": 3}
_RETURNS = frozenset({"RETURN_VALUE", "YIELD_VALUE"})
_EXITS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_GOTOS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"})


@dataclass(frozen=True)
class Operation:
    """One instruction. `effect` is by how many values it makes the stack grow."""

    name: str
    argument: Any
    symbol: str
    offset: int
    line: int
    effect: int
    is_jump: bool

    @property
    def loads_variable(self) -> bool:
        return self.name in _LOADS or self.name in _SHARED_LOADS

    @property
    def stores(self) -> bool:
        return self.name in _STORES or self.name in _WRITES


@dataclass(frozen=True)
class Condition:
    """A test of one variable, such as `train`, `optimiser is None` or `phase == "train"`.

    The code jumps if "the value equals `constant`" is `jumps_if`. If the test `is_of_truth`, that
    is asked of `bool(value)`.
    """

    chain: Chain
    constant: object
    jumps_if: bool
    is_of_truth: bool = False


class Statement:
    """`following` is the number of the next statement, and `target` of the one that it jumps to.

    If a jump lies within the arguments of its call, the function is named in its `beginning`.
    """

    def __init__(self, operations: list[Operation]) -> None:
        self.operations = operations
        self.last = operations[-1]
        self.following: int | None = None
        self.target: int | None = None
        self.beginning: Statement | None = None

    @cached_property
    def chains(self) -> list[Chain]:
        places = (place for place, step in enumerate(self.operations) if step.loads_variable)
        return [self._chain_at(place) for place in places]

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(chain[0] for chain in self.chains)

    @cached_property
    def shared_variables(self) -> frozenset[str]:
        """These are the globals that it reads, and the variables of enclosing functions."""
        return frozenset(self._arguments(_SHARED_LOADS))

    @cached_property
    def attributes(self) -> list[str]:
        return self._arguments(_ATTRIBUTES)

    @cached_property
    def assigned(self) -> frozenset[str]:
        return frozenset(self._arguments(_STORES))

    @cached_property
    def assigned_attributes(self) -> frozenset[str]:
        return frozenset(self._arguments(frozenset({"STORE_ATTR"})))

    @cached_property
    def nested_code(self) -> list[CodeType]:
        return [step.argument for step in self.operations if isinstance(step.argument, CodeType)]

    @cached_property
    def written(self) -> list[Chain]:
        """These are the objects whose items or attributes it sets."""
        places = [place for place, step in enumerate(self.operations) if step.name in _WRITES]
        if places and self.is_augmented:
            return self.chains[:1]
        return [chain for place in places for chain in self._written_at(place)]

    @cached_property
    def called_for_effect(self) -> Chain | None:
        """This is the function or method that it calls, if it throws the result away."""
        chains = (self.beginning or self).chains
        if self.last.name == "POP_TOP" and chains and not self.leaves_value:
            return chains[0]
        return None

    @cached_property
    def is_augmented(self) -> bool:
        """This is true of an assignment such as `a -= b`."""
        symbols = (step.symbol for step in self.operations if step.name == "BINARY_OP")
        is_spelled_out = any(step.name.startswith("INPLACE_") for step in self.operations)
        return is_spelled_out or any(symbol.endswith("=") for symbol in symbols)

    @cached_property
    def compares(self) -> bool:
        return any(step.name == "COMPARE_OP" for step in self.operations)

    @cached_property
    def takes_items(self) -> bool:
        return any(step.name == "BINARY_SUBSCR" or step.symbol == "[]" for step in self.operations)

    @property
    def returns(self) -> bool:
        return self.last.name in _RETURNS

    @property
    def branches(self) -> bool:
        return self.last.name.startswith("POP_JUMP")

    @cached_property
    def leaves_value(self) -> bool:
        """This is true if what it computes may be a part of the next statement's expression.

        A value that is returned waits on the stack while a `with`, a loop or a `finally` ends.
        """
        if self.last.name != "POP_TOP":
            return not _uses_up_value(self.last)
        is_set_aside = any(step.name in ("SWAP", "ROT_TWO") for step in self.operations)
        return is_set_aside or sum(step.effect for step in self.operations) > 0

    def calls_after(self, offset: int) -> bool:
        return any(step.offset > offset and step.name[:4] == "CALL" for step in self.operations)

    @cached_property
    def condition(self) -> Condition | None:
        if not self.branches or not self.operations[0].loads_variable:
            return None
        chain = self.chains[0]
        rest = self.operations[len(chain) : -1]
        jump = self.last.name
        if jump.endswith("NONE") and not rest:
            return Condition(chain, None, jumps_if=not jump.endswith("NOT_NONE"))
        jumps_if_true = jump.endswith("TRUE")
        if not rest:
            return Condition(chain, True, jumps_if_true, is_of_truth=True)
        if len(rest) != 2 or rest[0].name != "LOAD_CONST":
            return None
        constant, test = rest
        if (test.name, test.argument) in (("COMPARE_OP", "=="), ("IS_OP", 0)):
            return Condition(chain, constant.argument, jumps_if_true)
        if (test.name, test.argument) in (("COMPARE_OP", "!="), ("IS_OP", 1)):
            return Condition(chain, constant.argument, not jumps_if_true)
        return None

    def _arguments(self, names: frozenset[str]) -> list[str]:
        return [step.argument for step in self.operations if step.name in names]

    def _chain_at(self, place: int) -> Chain:
        names = [self.operations[place].argument]
        for step in self.operations[place + 1 :]:
            if step.name not in _ATTRIBUTES:
                break
            names.append(step.argument)
        return tuple(names)

    def _written_at(self, place: int) -> list[Chain]:
        depth = 0
        for earlier in reversed(range(place)):
            step = self.operations[earlier]
            depth += step.effect
            if step.loads_variable and depth >= _WRITES[self.operations[place].name]:
                return [self._chain_at(earlier)]
        return []


@lru_cache(maxsize=1024)
def statements_of(code: CodeType) -> list[Statement]:
    """Return the statements in the order of their offsets. No jump leads to an `except` block."""
    operations = list(_without_loop_ends(_operations(code)))
    targets = {step.argument for step in operations if step.is_jump}
    statements = [Statement(part) for part in _cut(operations, targets)]
    first_on_line: dict[int, Statement] = {}
    for number, statement in enumerate(statements):
        last = statement.last
        if statement.calls_after(0) and sum(step.effect for step in statement.operations) < 0:
            statement.beginning = first_on_line.get(last.line)
        first_on_line.setdefault(statement.operations[0].line, statement)
        if last.is_jump:
            statement.target = number_at(statements, last.argument)
        if last.name not in _EXITS | _GOTOS and number + 1 < len(statements):
            statement.following = number + 1
    _drop_failed_assertions(statements)
    return statements


def _drop_failed_assertions(statements: list[Statement]) -> None:
    """Under pytest, the message of an `assert` names each function in it, and calls none."""
    failing: set[int] = set()
    for number in reversed(range(len(statements))):
        statement = statements[number]
        successors = {statement.following, statement.target} - {None}
        raises = statement.last.name == "RAISE_VARARGS" and "AssertionError" in statement.variables
        if raises or (successors and successors <= failing):
            failing.add(number)
        elif statement.branches and statement.following in failing:
            statement.following = None


def number_at(statements: list[Statement], offset: int) -> int:
    """Return the number of the first statement that ends at this offset or after it."""
    place = bisect_left(statements, offset, key=lambda statement: statement.last.offset)
    return min(place, len(statements) - 1)


def running_at(statements: list[Statement], offset: int) -> int:
    """Return the number of the statement that a frame with this `f_lasti` is in.

    That offset may point at the cache which follows an instruction.
    """
    place = bisect_right(statements, offset, key=lambda statement: statement.operations[0].offset)
    return max(0, place - 1)


def _operations(code: CodeType) -> Iterator[Operation]:
    lines = dict(dis.findlinestarts(code))
    line = 0
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        offset = instruction.offset
        line = lines.get(offset) or line
        if "_FAST" in name and isinstance(instruction.argval, tuple):  # Python 3.13 fuses two.
            halves = re.findall("(?:LOAD|STORE)_FAST", name)
            for half, variable in zip(halves, instruction.argval, strict=True):
                effect = 1 if half == "LOAD_FAST" else -1
                yield Operation(half, variable, "", offset, line, effect, is_jump=False)
        elif name not in _PADDING:
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            is_jump = instruction.opcode in _JUMPS
            symbol = instruction.argrepr
            yield Operation(name, instruction.argval, symbol, offset, line, effect, is_jump)


def _without_loop_ends(operations: Iterator[Operation]) -> Iterator[Operation]:
    """From Python 3.12 on, a comprehension ends by restoring the variables that it has used."""
    has_ended = False
    restored = 0
    for step in operations:
        if step.name == "END_FOR":
            has_ended = True
        elif has_ended and step.name == "SWAP":
            restored = step.argument - 1
        elif restored and step.name == "STORE_FAST":
            restored -= 1
            has_ended = False
        elif not has_ended or step.name not in ("POP_TOP", "POP_ITER"):
            has_ended = False
            restored = 0
            yield step


def _cut(operations: list[Operation], targets: set[int]) -> Iterator[list[Operation]]:
    part: list[Operation] = []
    further_stores = 0  # An assignment to `a, b` has one.
    for step, following in pairwise(operations):
        part.append(step)
        if step.name == "UNPACK_SEQUENCE":
            further_stores += step.argument - 1
        elif step.stores and (further_stores > 0 or following.name in _STORES):
            further_stores = max(0, further_stores - 1)
            continue
        # A jump may lead to padding, which lies between the two.
        is_target = not targets.isdisjoint(range(step.offset + 1, following.offset + 1))
        if step.is_jump or is_target or _uses_up_value(step):
            yield part
            part = []
            further_stores = 0
    yield [*part, operations[-1]]


def _uses_up_value(step: Operation) -> bool:
    return step.stores or step.name == "POP_TOP" or step.name in _RETURNS or step.name in _EXITS
