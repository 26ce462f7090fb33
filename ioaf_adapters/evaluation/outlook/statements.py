"""Cuts a function's bytecode into statements, each with the variables that it reads and writes.

`flow` follows an attack's results from statement to statement, and `effects` asks whether a
statement updates weights. For `loss = criterion(self.model(adv), y)` they need to know that it
reads `criterion`, `self.model`, `adv` and `y`, that it assigns `loss`, and what may run next.

A statement ends where its value is stored, dropped or returned. A jump ends a statement too, so one
line with a conditional expression gives several. Statements are numbered in the order of the code.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType

from ...core.bytecode.instructions import (
    VARIABLE_STORES,
    Instruction,
    instructions_of,
    jump_targets,
    without_loop_ends,
)

Chain = tuple[str, ...]
"""A variable and the attributes that are taken of it: ("self", "optimiser", "step")."""

_SHARED_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_DEREF"})
_VARIABLE_LOADS = _SHARED_LOADS | {"LOAD_FAST", "LOAD_NAME"}
# Each of these instructions writes into an object, which lies so deep in the stack.
_DEPTH_OF_WRITTEN = {"STORE_ATTR": 1, "STORE_SUBSCR": 2, "STORE_SLICE": 3}
_STORES = VARIABLE_STORES.union(_DEPTH_OF_WRITTEN)
_RETURNS = frozenset({"RETURN_VALUE", "YIELD_VALUE"})


@dataclass(frozen=True)
class Condition:
    """A test of one variable, such as `train`, `optimiser is None` or `phase == "train"`.

    The test compares the value of `chain` with `constant`, or its `bool` if it `is_of_truth`. The
    code jumps if the outcome is `jumps_if`.
    """

    chain: Chain
    constant: object
    jumps_if: bool
    is_of_truth: bool = False


class BytecodeStatement:
    """A run of instructions that no jump enters or leaves, except at its ends."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.instructions = instructions
        self.last = instructions[-1]
        self.following: int | None = None
        """The number of the next statement, if that can run straight after this one."""
        self.target: int | None = None
        """The number of the statement to which this one may jump."""
        self.beginning: BytecodeStatement | None = None
        """The statement that names the called function, if a jump lies within the arguments."""

    @cached_property
    def chains(self) -> list[Chain]:
        """The variables that it reads, in order, each with the attributes that it takes."""
        numbered = enumerate(self.instructions)
        return [self._chain_at(index) for index, step in numbered if step.name in _VARIABLE_LOADS]

    @cached_property
    def variables(self) -> frozenset[str]:
        """The variables that it reads."""
        return frozenset(chain[0] for chain in self.chains)

    @cached_property
    def shared_variables(self) -> frozenset[str]:
        """The globals that it reads, and the variables of enclosing functions."""
        return frozenset(self._arguments_of(_SHARED_LOADS))

    @cached_property
    def attributes(self) -> list[str]:
        """The attributes that it reads, of any object and in order."""
        return self._arguments_of({"LOAD_ATTR"})

    @cached_property
    def assigned(self) -> frozenset[str]:
        """The variables that it assigns."""
        return frozenset(self._arguments_of(VARIABLE_STORES))

    @cached_property
    def assigned_attributes(self) -> frozenset[str]:
        return frozenset(self._arguments_of({"STORE_ATTR"}))

    @cached_property
    def nested_code(self) -> list[CodeType]:
        """The code of the functions, lambdas and comprehensions that it creates."""
        return [step.argument for step in self.instructions if isinstance(step.argument, CodeType)]

    @cached_property
    def written(self) -> list[Chain]:
        """The objects whose items or attributes it sets."""
        numbered = enumerate(self.instructions)
        stores = [index for index, step in numbered if step.name in _DEPTH_OF_WRITTEN]
        if stores and self.is_augmented:
            return self.chains[:1]
        return list(filter(None, map(self._chain_written_at, stores)))

    @cached_property
    def called_for_effect(self) -> Chain | None:
        """The function or method that it calls, if it throws the result away."""
        chains = self.beginning.chains if self.beginning else self.chains
        if self.last.name == "POP_TOP" and chains and not self.leaves_value:
            return chains[0]
        return None

    @cached_property
    def is_augmented(self) -> bool:
        """Whether it is an assignment such as `a -= b`."""
        return self._has("INPLACE_OP")

    @cached_property
    def compares(self) -> bool:
        return self._has("COMPARE_OP")

    @cached_property
    def takes_items(self) -> bool:
        return self._has("BINARY_SUBSCR")

    @property
    def returns(self) -> bool:
        """Whether it returns or yields its value."""
        return self.last.name in _RETURNS

    @property
    def branches(self) -> bool:
        """Whether its value decides which statement runs next."""
        return self.last.name.startswith("POP_JUMP")

    @cached_property
    def stack_effect(self) -> int:
        """The number of values by which it makes the stack grow."""
        return sum(step.effect for step in self.instructions)

    @cached_property
    def leaves_value(self) -> bool:
        """Whether what it computes may be a part of the next statement's expression."""
        if self.last.name != "POP_TOP":
            return not _uses_up_value(self.last)
        # A value that is returned waits on the stack while a `with`, a loop or a `finally` ends.
        is_set_aside = self._has("SWAP")
        return is_set_aside or self.stack_effect > 0

    def calls_after(self, offset: int) -> bool:
        """Return whether it makes a call after the instruction at this offset."""
        return any(step.offset > offset and step.name == "CALL" for step in self.instructions)

    @cached_property
    def condition(self) -> Condition | None:
        """The test on which it branches, if that is a plain test of one variable."""
        if not self.branches or self.instructions[0].name not in _VARIABLE_LOADS:
            return None
        chain = self.chains[0]
        comparison = self.instructions[len(chain) : -1]
        jump = self.last.name
        if jump.endswith("NONE") and not comparison:
            return Condition(chain, None, jumps_if=not jump.endswith("NOT_NONE"))
        jumps_if_true = jump.endswith("TRUE")
        if not comparison:
            return Condition(chain, True, jumps_if=jumps_if_true, is_of_truth=True)
        if len(comparison) != 2 or comparison[0].name != "LOAD_CONST":
            return None
        constant, test = comparison
        if (test.name, test.argument) in (("COMPARE_OP", "=="), ("IS_OP", 0)):
            return Condition(chain, constant.argument, jumps_if=jumps_if_true)
        if (test.name, test.argument) in (("COMPARE_OP", "!="), ("IS_OP", 1)):
            return Condition(chain, constant.argument, jumps_if=not jumps_if_true)
        return None

    def _has(self, name: str) -> bool:
        return any(step.name == name for step in self.instructions)

    def _arguments_of(self, names: Collection[str]) -> list[str]:
        return [step.argument for step in self.instructions if step.name in names]

    def _chain_at(self, index: int) -> Chain:
        """Return the chain that starts with the variable which this instruction loads."""
        names = [self.instructions[index].argument]
        for step in self.instructions[index + 1 :]:
            if step.name != "LOAD_ATTR":
                break
            names.append(step.argument)
        return tuple(names)

    def _chain_written_at(self, index: int) -> Chain | None:
        """Go back from the store at this index to the load of the object that it writes into."""
        wanted_depth = _DEPTH_OF_WRITTEN[self.instructions[index].name]
        depth = 0
        for earlier in reversed(range(index)):
            step = self.instructions[earlier]
            depth += step.effect
            if step.name in _VARIABLE_LOADS and depth >= wanted_depth:
                return self._chain_at(earlier)
        return None


@lru_cache(maxsize=1024)
def statements_of(code: CodeType) -> list[BytecodeStatement]:
    """Return the statements in the order of their offsets. No jump leads to an `except` block."""
    instructions = list(without_loop_ends(instructions_of(code)))
    statements = [BytecodeStatement(part) for part in _cut(instructions)]
    first_on_line: dict[int, BytecodeStatement] = {}
    for number, statement in enumerate(statements):
        last = statement.last
        if statement.calls_after(0) and statement.stack_effect < 0:
            statement.beginning = first_on_line.get(last.line)
        first_on_line.setdefault(statement.instructions[0].line, statement)
        if last.is_jump:
            statement.target = _number_at(statements, last.argument)
        if last.falls_through and number + 1 < len(statements):
            statement.following = number + 1
    _drop_failed_assertions(statements)
    return statements


def running_at(statements: list[BytecodeStatement], offset: int) -> int:
    """Return the number of the statement that a frame with this `f_lasti` is in.

    That offset may point at the cache which follows an instruction.
    """
    after = bisect_right(statements, offset, key=lambda statement: statement.instructions[0].offset)
    return max(0, after - 1)


def _number_at(statements: list[BytecodeStatement], offset: int) -> int:
    """Return the number of the first statement that ends at this offset or after it."""
    number = bisect_left(statements, offset, key=lambda statement: statement.last.offset)
    return min(number, len(statements) - 1)


def _cut(instructions: list[Instruction]) -> Iterator[list[Instruction]]:
    """Yield the instructions of each statement."""
    targets = jump_targets(instructions)
    part: list[Instruction] = []
    further_stores = 0  # An assignment to `a, b` has one.
    for step, following in pairwise(instructions):
        part.append(step)
        if step.name == "UNPACK_SEQUENCE":
            further_stores += step.argument - 1
        elif step.name in _STORES and (further_stores > 0 or following.name in VARIABLE_STORES):
            further_stores = max(0, further_stores - 1)
            continue
        # A jump may lead to the end of a loop, which we have left out between the two.
        is_before_target = not targets.isdisjoint(range(step.offset + 1, following.offset + 1))
        if step.is_jump or is_before_target or _uses_up_value(step):
            yield part
            part = []
            further_stores = 0
    yield [*part, instructions[-1]]


def _uses_up_value(step: Instruction) -> bool:
    if step.name in _STORES or step.name in _RETURNS:
        return True
    return step.name == "POP_TOP" or step.ends_function


def _drop_failed_assertions(statements: list[BytecodeStatement]) -> None:
    """Unlink the statements that run only when an `assert` has failed.

    Under pytest, the message of an `assert` names each function in it, although it calls none.
    """
    failing: set[int] = set()
    for number in reversed(range(len(statements))):
        statement = statements[number]
        successors = {statement.following, statement.target} - {None}
        raises = statement.last.name == "RAISE_VARARGS" and "AssertionError" in statement.variables
        if raises or (successors and successors <= failing):
            failing.add(number)
        elif statement.branches and statement.following in failing:
            statement.following = None
