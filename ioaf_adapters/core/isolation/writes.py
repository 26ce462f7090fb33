"""Reads off a function's bytecode which objects it may write to.

An object is known only by the attribute or variable name through which the code reaches it. The
code is followed once from top to bottom, with a stack that holds these names in place of values.
In doubt an object counts as written. The one blind spot is a native function that writes to its
argument, and that is not listed here.
"""

import dis
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from .code_names import nested_code

ARGUMENT = "<argument>"
"""The name of what a caller, a default or a `partial` passes to a function."""

_WRITING_METHODS = frozenset(
    """add append appendleft clear difference_update discard extend extendleft fill insert
    intersection_update itemset move_to_end partition pop popitem popleft put register_buffer
    register_parameter add_module remove resize reverse rotate setdefault sort step subtract update
    zero_grad __delitem__ __setattr__ __setitem__""".split()  # noqa: SIM905
)
_FUNCTIONS_THAT_WRITE_ARGUMENTS = frozenset(
    """batch_norm copyto delattr fill_diagonal heapify heappop heappush heappushpop heapreplace
    insort insort_left insort_right instance_norm memmove put_along_axis putmask readinto
    setattr setitem shuffle vector_to_parameters __setattr__ __setitem__""".split()  # noqa: SIM905
)
_FUNCTIONS_OF_NUMPY_THAT_WRITE = frozenset({"at", "place", "put"})
_FUNCTIONS_WITH_NEW_RESULTS = frozenset(
    """argmax argmin argpartition argsort cat cdist clone concatenate conv1d conv2d conv3d
    cosine_similarity deepcopy dot einsum empty empty_like full layer_norm len linear matmul mean mm
    norm ones ones_like range size softmax stack sum topk zeros zeros_like""".split()  # noqa: SIM905
)
# These run only where other code assigns to their object, which counts as a write to all of it.
_SETTERS = ("__setitem__", "__setattr__", "__delitem__")
_CALLED_THROUGH_OBJECT = ("forward", "__call__", "<lambda>")

_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_GLOBAL", "LOAD_NAME")
_VARIABLE_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_NAME")
_CONSUMERS = ("POP_", "JUMP", "END_", "IMPORT_")
_NO_NEXT_INSTRUCTION = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_", "RAISE_")
_UNPACKING = ("FOR_ITER", "UNPACK_", "BEFORE_WITH", "SETUP_WITH")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


class Reference(NamedTuple):
    """The object of this name, or with `is_part` an item, an attribute or a view of it."""

    name: str
    is_part: bool = False


Value = frozenset[Reference]
"""All that a value on the stack may be."""

_UNKNOWN: Value = frozenset()


def _parts_of(values: Iterable[Iterable[Reference]]) -> Value:
    return frozenset(Reference(name, is_part=True) for value in values for name, _ in value)


def _own_names(value: Iterable[Reference]) -> set[str]:
    return {reference.name for reference in value if not reference.is_part}


@dataclass
class Writes:
    """What some code does to objects.

    - `written` are the objects that it changes in place.
    - `assigned` are the attributes and outer variables that it binds, and `assigned_outside` those
      of them that are not attributes of `self`.
    - `sources` says what a name may stand for: a value that is assigned to it, or the result of
      the function of that name.
    - `arguments` holds what is passed to each function.
    - `writers` are the functions that change an argument in place.
    - `changing_self` are the methods that change their whole object, as `setattr(self, ...)` does.
    """

    written: set[Reference] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    assigned_outside: set[str] = field(default_factory=set)
    sources: defaultdict[str, set[Reference]] = field(default_factory=lambda: defaultdict(set))
    arguments: defaultdict[str, set[Reference]] = field(default_factory=lambda: defaultdict(set))
    writers: set[str] = field(default_factory=set)
    changing_self: set[CodeType] = field(default_factory=set)


def writes_of(codes: Iterable[CodeType]) -> Writes:
    """Return what these functions may write, also through each other's arguments and results."""
    total = Writes()
    for writes in map(_writes_in, set(codes)):
        total.written |= writes.written
        total.assigned |= writes.assigned
        total.assigned_outside |= writes.assigned_outside
        total.writers |= writes.writers
        total.changing_self |= writes.changing_self
        for name, references in writes.sources.items():
            total.sources[name] |= references
        for name, references in writes.arguments.items():
            total.arguments[name] |= references
    for callee, passed in total.arguments.items():
        if callee in total.writers or not total.writers.isdisjoint(_CALLED_THROUGH_OBJECT):
            total.written |= _parts_of([passed]) | passed
    total.written = _with_sources(total.written, total.sources)
    return total


def _with_sources(
    references: Iterable[Reference], sources: dict[str, set[Reference]]
) -> set[Reference]:
    """Return these references, and all that their names may stand for."""
    reached = set(references)
    pending = list(reached)
    while pending:
        name, is_part = pending.pop()
        for source in sources.get(name, ()):
            reference = Reference(source.name, is_part or source.is_part)
            if reference not in reached:
                reached.add(reference)
                pending.append(reference)
    return reached


@lru_cache(maxsize=4096)
def _writes_in(code: CodeType) -> Writes:
    """Return what one function writes, with its local variables traced back to outer names."""
    if code.co_name in _SETTERS:
        return Writes()
    inner = Writes()
    parts = nested_code(code)
    variables = {name for part in parts for name in (*part.co_varnames, *part.co_cellvars)}
    for part in parts:
        _Interpreter(part, variables, inner).run()
    local_names = set(map(_local, variables))
    local_sources = {name: inner.sources[name] for name in local_names}

    def traced(references: Iterable[Reference]) -> set[Reference]:
        reached = _with_sources(references, local_sources)
        return {reference for reference in reached if reference.name not in local_names}

    writes = Writes(traced(inner.written), inner.assigned - local_names)
    writes.assigned_outside = inner.assigned_outside - local_names
    for name in inner.sources.keys() - local_names:
        writes.sources[name] = traced(inner.sources[name])
    for name, passed in inner.arguments.items():
        writes.arguments[name] = traced(passed)
    _note_parameters(code, _with_sources(inner.written, local_sources), writes)
    return writes


def _local(name: str) -> str:
    """Keep a local variable apart from an attribute of the same name."""
    return f"<local {name}>"


def _note_parameters(code: CodeType, written: set[Reference], writes: Writes) -> None:
    """Add to `writes` whether the function changes its own object, or one of its arguments."""
    if Reference(_local("self")) in written:
        writes.changing_self.add(code)
    declared = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = [_local(name) for name in declared if name not in ("self", "cls")]
    written_names = {reference.name for reference in written}
    if written_names.isdisjoint(parameters):
        return
    writes.written.add(Reference(ARGUMENT, is_part=True))
    if code.co_name in _CALLED_THROUGH_OBJECT:
        del parameters[0]  # That is the batch, which is no state of the model.
    if not written_names.isdisjoint(parameters):
        writes.writers.add(code.co_name)


class _Interpreter:
    """Runs one code object on references, and adds what it does to `writes`."""

    def __init__(self, code: CodeType, variables: set[str], writes: Writes) -> None:
        self._code = code
        self._variables = variables
        self._writes = writes
        self._stack: list[Value] = []
        keyword_lists = (value for value in code.co_consts if isinstance(value, tuple))
        self._passes_out = any("out" in keywords for keywords in keyword_lists)

    def run(self) -> None:
        stacks_at_targets: dict[int, list[Value]] = {}
        continues = True
        delayed_effect = 0
        for instruction in dis.get_instructions(self._code):
            if instruction.offset in stacks_at_targets:
                self._join(stacks_at_targets[instruction.offset], continues)
            if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
                change = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                height = max(0, len(self._stack) + change)
                stacks_at_targets[instruction.argval] = [*self._stack, _UNKNOWN][:height]
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            if instruction.opname == "PRECALL":  # Python 3.11 splits a call into two instructions.
                delayed_effect = effect
            else:
                self._execute(instruction, effect + delayed_effect)
                delayed_effect = 0
            continues = not instruction.opname.startswith(_NO_NEXT_INSTRUCTION)

    def _join(self, jumped: list[Value], continues: bool) -> None:
        """Merge the stack with which a jump arrives here."""
        if continues and len(jumped) == len(self._stack):
            self._stack = [left | right for left, right in zip(jumped, self._stack, strict=True)]
        else:
            self._stack = jumped

    def _pop(self, count: int) -> list[Value]:
        """Return the top values, lowest first. An exception handler starts with unknown ones."""
        values = [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)]
        return values[::-1]

    def _execute(self, instruction: dis.Instruction, effect: int) -> None:
        operation = instruction.opname
        if operation.startswith(_VARIABLE_LOADS + _VARIABLE_STORES):
            self._access_variables(instruction, effect)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            self._load_attribute(instruction, effect)
        elif operation.startswith(("STORE_", "DELETE_")):
            self._store(instruction, self._pop(-effect))
        elif operation.startswith("CALL") and "INTRINSIC" not in operation:
            self._call(self._pop(1 - effect))
        elif operation.startswith(("BINARY_", "INPLACE_", "COMPARE_")):
            self._compute(instruction, self._pop(1 - effect))
        elif operation.startswith(("COPY", "DUP_", "SWAP", "ROT_")):
            self._shuffle(instruction, effect)
        elif operation in ("RETURN_VALUE", "YIELD_VALUE"):
            self._writes.sources[self._code.co_name].update(*self._stack[-1:])
            self._pop(-effect)
        elif operation == "GET_ITER":  # A comprehension gets its iterable under this name.
            self._writes.sources[_local(".0")].update(*self._stack[-1:])
        elif operation.startswith(_UNPACKING):
            self._unpack(operation, effect)
        elif effect > 0:
            self._stack += [_UNKNOWN] * effect
        elif operation.startswith(_CONSUMERS):
            self._pop(-effect)
        elif effect < 0 or operation.startswith("BUILD_"):
            self._stack.append(_parts_of(self._pop(1 - effect)))

    def _access_variables(self, instruction: dis.Instruction, effect: int) -> None:
        """Since Python 3.13, one instruction may load or store two variables."""
        names = instruction.argval
        if isinstance(names, str):
            names = (names,)
        verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
        if verbs == ["LOAD"]:
            self._stack += [_UNKNOWN] * (effect - 1)
        for verb, name in zip(verbs, names, strict=True):
            if name in self._variables and not instruction.opname.endswith(("_GLOBAL", "_NAME")):
                name = _local(name)
            if verb == "LOAD":
                self._stack.append(frozenset({Reference(name)}))
            else:
                self._writes.sources[name].update(*self._pop(1))
                self._writes.assigned.add(name)
                self._writes.assigned_outside.add(name)

    def _load_attribute(self, instruction: dis.Instruction, effect: int) -> None:
        name = instruction.argval
        count = 3 if instruction.opname == "LOAD_SUPER_ATTR" else 1
        owner = self._pop(count)[-1]
        if name in _WRITING_METHODS or _is_in_place(name):
            self._writes.written |= owner
        self._stack += [_UNKNOWN] * (effect + count - 1)
        if name == "__dict__":
            self._stack.append(owner)
        else:
            self._stack.append(_parts_of([owner]) | {Reference(name)})

    def _store(self, instruction: dis.Instruction, operands: list[Value]) -> None:
        operation = instruction.opname
        if operation.endswith("_ATTR"):
            self._writes.assigned.add(instruction.argval)
            self._writes.sources[instruction.argval].update(*operands[:-1])
            if operands[-1] != {Reference(_local("self"))}:
                self._writes.assigned_outside.add(instruction.argval)
                if instruction.argval == "data":
                    self._writes.written |= operands[-1]
        elif operation in ("STORE_SUBSCR", "STORE_SLICE"):
            self._writes.written |= operands[1]
        elif operation == "DELETE_SUBSCR":
            self._writes.written |= operands[0]

    def _call(self, operands: list[Value]) -> None:
        callee, *arguments = [value for value in operands if value] or [_UNKNOWN]
        names = _own_names(callee)
        passed = _UNKNOWN.union(*arguments)
        for name in names:
            self._writes.arguments[name] |= passed
        if self._passes_out or not names.isdisjoint(_FUNCTIONS_THAT_WRITE_ARGUMENTS):
            self._writes.written |= passed
        elif _writes_first_argument(callee):
            self._writes.written.update(*arguments[:1])
        if names and names <= _FUNCTIONS_WITH_NEW_RESULTS:
            self._stack.append(_UNKNOWN)
        elif names == {"vars"}:
            self._stack.append(passed)
        else:
            self._stack.append(callee | _parts_of(arguments))

    def _compute(self, instruction: dis.Instruction, operands: list[Value]) -> None:
        operation = instruction.opname
        if operation in ("BINARY_SUBSCR", "BINARY_SLICE") or instruction.argrepr == "[]":
            self._stack.append(_parts_of(operands[:1]))
        elif operation.startswith("INPLACE_") or _is_augmented(instruction):
            self._writes.written |= operands[0]
            self._stack.append(operands[0])
        else:
            self._stack.append(_UNKNOWN)

    def _shuffle(self, instruction: dis.Instruction, effect: int) -> None:
        operation = instruction.opname
        if operation == "COPY":
            values = self._pop(instruction.argval)
            self._stack += [*values, values[0]]
        elif operation == "SWAP":
            lowest, *between, top = self._pop(instruction.argval)
            self._stack += [top, *between, lowest]
        elif operation.startswith("DUP_"):
            self._stack += self._pop(effect) * 2
        elif operation in _ROTATIONS:
            *lower, top = self._pop(_ROTATIONS[operation])
            self._stack += [top, *lower]

    def _unpack(self, operation: str, effect: int) -> None:
        (whole,) = self._pop(1)
        if operation == "FOR_ITER":
            self._stack += [whole, _parts_of([whole])]
        else:
            self._stack += [_parts_of([whole])] * (effect + 1)


def _writes_first_argument(callee: Value) -> bool:
    """Return whether it is a function such as `np.put` or `nn.init.zeros_`, and not a method."""
    names = _own_names(callee)
    owners = {reference.name for reference in callee}
    if not owners.isdisjoint(("np", "numpy")):
        return not names.isdisjoint(_FUNCTIONS_OF_NUMPY_THAT_WRITE)
    return not owners.isdisjoint(("torch", "init", "utils")) and any(map(_is_in_place, names))


def _is_in_place(name: str) -> bool:
    """PyTorch ends the name of an operation that works in place with one underscore."""
    return name.endswith("_") and not name.endswith("__")


def _is_augmented(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
