"""Lists the instructions of a function in one form, whichever Python compiled it.

Each release of Python changes its bytecode. For example, `a += b` is `INPLACE_ADD` in Python 3.10,
and `BINARY_OP` with an argument afterwards. This module hides such differences from all our code
that reads bytecode. An instruction keeps the name that `dis` gives it, with these exceptions:

| our name | stands for |
| --- | --- |
| `LOAD_FAST`, `STORE_FAST` | their variants. A fused pair (since 3.13) is split in two. |
| `LOAD_ATTR` | `LOAD_METHOD` too |
| `CALL` | every kind of call |
| `INTRINSIC` | `CALL_INTRINSIC_*` (since 3.12), which calls nothing of the program's |
| `INPLACE_OP` | every augmented assignment |
| `BINARY_SUBSCR` | the `BINARY_OP` that takes an item (since 3.14) too |
| `JUMP` | every unconditional jump |
| `POP_JUMP_IF_*` | their forward and backward variants (3.11) too |
| `COPY`, `SWAP`, `ROTATE` | `DUP_*` and `ROT_*` (3.10) too. The argument is the depth. |
| `ENTER_WITH` | `SETUP_WITH` (3.10) and `BEFORE_WITH` (3.11 to 3.13) |

Instructions that do nothing of interest, such as `NOP`, are left out.
"""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

VARIABLE_STORES = frozenset({"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"})

_JUMP_OPCODES = frozenset(dis.hasjrel + dis.hasjabs)
_PADDING = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME", "TO_BOOL"})
_EXITS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_OUR_NAMES = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "JUMP_ABSOLUTE": "JUMP",
    "JUMP_FORWARD": "JUMP",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
    "SETUP_WITH": "ENTER_WITH",
    "BEFORE_WITH": "ENTER_WITH",
}
# Each of these becomes a list of instructions, given by their name, argument and stack effect.
_SHUFFLES_OF_PYTHON_3_10 = {
    "DUP_TOP": [("COPY", 1, 1)],
    "DUP_TOP_TWO": [("COPY", 2, 1), ("COPY", 2, 1)],
    "ROT_TWO": [("SWAP", 2, 0)],
    "ROT_THREE": [("ROTATE", 3, 0)],
    "ROT_FOUR": [("ROTATE", 4, 0)],
}


class Instruction(NamedTuple):
    """One instruction of a function.

    `argument` is what it works on: a name, a constant, or the offset to which it jumps. `effect` is
    the number of values by which it makes the stack grow. A jump has that effect where it is not
    taken, and `jump_effect` where it is. For other instructions `jump_effect` is None.
    """

    name: str
    argument: Any
    effect: int
    offset: int
    line: int
    jump_effect: int | None = None

    @property
    def is_jump(self) -> bool:
        return self.jump_effect is not None

    @property
    def ends_function(self) -> bool:
        """Whether it returns or raises."""
        return self.name in _EXITS

    @property
    def falls_through(self) -> bool:
        """Whether the next instruction can run straight after this one."""
        return self.name != "JUMP" and not self.ends_function

    @property
    def loads_none(self) -> bool:
        return self.name == "LOAD_CONST" and self.argument is None


@lru_cache(maxsize=256)
def instructions_of(code: CodeType) -> tuple[Instruction, ...]:
    """Return the instructions of this code in order, without those of the code inside it."""
    raw_instructions = list(dis.get_instructions(code))
    landings = _landings(raw_instructions)
    line_starts = dict(dis.findlinestarts(code))
    instructions: list[Instruction] = []
    line = 0
    postponed_effect = 0
    for raw in raw_instructions:
        line = line_starts.get(raw.offset) or line
        if raw.opname in _PADDING:
            continue
        effect = dis.stack_effect(raw.opcode, raw.arg, jump=False) + postponed_effect
        postponed_effect = 0
        if raw.opname == "PRECALL":
            # Python 3.11 splits a call in two. We let the second half take all the arguments.
            postponed_effect = effect
            effect = 0
        if raw.opcode in _JUMP_OPCODES:
            target = landings.get(raw.argval, raw.argval)
            jump_effect = dis.stack_effect(raw.opcode, raw.arg, jump=True)
            jump = Instruction(_our_name(raw), target, effect, raw.offset, line, jump_effect)
            instructions.append(jump)
        else:
            instructions += (Instruction(*part, raw.offset, line) for part in _split(raw, effect))
    return tuple(instructions)


def _landings(raw_instructions: list[dis.Instruction]) -> dict[int, int]:
    """Map the offset of each padding to that of the next instruction which we keep."""
    landings = {}
    next_kept = raw_instructions[-1].offset
    for raw in reversed(raw_instructions):
        if raw.opname in _PADDING:
            landings[raw.offset] = next_kept
        else:
            next_kept = raw.offset
    return landings


def _split(raw: dis.Instruction, effect: int) -> list[tuple[str, Any, int]]:
    """Return the name, argument and stack effect of each instruction that this one becomes."""
    if raw.opname in _SHUFFLES_OF_PYTHON_3_10:
        return _SHUFFLES_OF_PYTHON_3_10[raw.opname]
    is_fused_pair = "_FAST" in raw.opname and isinstance(raw.argval, tuple)
    if is_fused_pair:
        names = re.findall("(?:LOAD|STORE)_FAST", raw.opname)
        effects = [1 if name == "LOAD_FAST" else -1 for name in names]
        return list(zip(names, raw.argval, effects, strict=True))
    return [(_our_name(raw), raw.argval, effect)]


def _our_name(raw: dis.Instruction) -> str:
    name = raw.opname
    if name.startswith("CALL"):
        return "INTRINSIC" if "INTRINSIC" in name else "CALL"
    if name.startswith("POP_JUMP"):
        return name.replace("_FORWARD", "").replace("_BACKWARD", "")
    if name.startswith("INPLACE_") or (name == "BINARY_OP" and raw.argrepr.endswith("=")):
        return "INPLACE_OP"
    if name == "BINARY_OP" and raw.argrepr == "[]":
        return "BINARY_SUBSCR"
    return _OUR_NAMES.get(name, name)


def jump_targets(instructions: Iterable[Instruction]) -> set[int]:
    """Return the offsets to which these instructions jump."""
    return {instruction.argument for instruction in instructions if instruction.is_jump}


def without_loop_ends(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Leave out what Python runs after a loop since 3.12, which would look like a statement.

    That code drops the iterator. After a comprehension it also restores the variables that the
    comprehension has used.
    """
    is_after_loop = False
    stores_left = 0
    for instruction in instructions:
        if instruction.name == "END_FOR":
            is_after_loop = True
        elif is_after_loop and instruction.name == "SWAP":
            stores_left = instruction.argument - 1
        elif stores_left and instruction.name == "STORE_FAST":
            stores_left -= 1
            is_after_loop = False
        elif not is_after_loop or instruction.name not in ("POP_TOP", "POP_ITER"):
            is_after_loop = False
            stores_left = 0
            yield instruction


def nested_code(code: CodeType) -> list[CodeType]:
    """Return this code, and that of the functions, lambdas and comprehensions inside it.

    The bodies of classes are left out. So are the named functions of a module, since a module's
    code only defines them.
    """
    parts = [code]
    for part in parts:
        for constant in part.co_consts:
            if not isinstance(constant, CodeType) or not constant.co_flags & inspect.CO_NEWLOCALS:
                continue
            if part.co_name != "<module>" or constant.co_name.startswith("<"):
                parts.append(constant)
    return parts


def parameters_of(code: CodeType, with_starred: bool = False) -> tuple[str, ...]:
    """Return the names of a function's parameters. `with_starred` adds `*args` and `**kwargs`."""
    count = code.co_argcount + code.co_kwonlyargcount
    if with_starred:
        count += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[:count]


def locals_of(code: CodeType) -> tuple[str, ...]:
    """Return the names of a function's own variables, with those that inner functions share."""
    return code.co_varnames + code.co_cellvars


def running_opname(frame: FrameType) -> str:
    """Return the name that `dis` gives to the instruction which a frame is running."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
