"""Reads from a function's bytecode which objects it may change in place.

Before we query a model we copy its state, but a bank of a million features is worth copying only
if the model writes to it. This method writes to `bank`, and only reads `mean`:

    def forward(self, x):
        row = self.bank[self.position]
        row.copy_(x[0] - self.mean)

An object is known only by the attribute or variable name through which the code reaches it. We run
the code once from top to bottom, on a stack that holds such names in place of values. Above, `row`
then stands for a part of `bank`, and `copy_` writes to it.

In doubt an object counts as written, but there are two blind spots. One is a native function that
writes to its argument, and that is not listed here. The other is an expression with three or more
alternatives, such as `a or b or c`, of which we follow only the last two.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from .instructions import (
    VARIABLE_STORES,
    Instruction,
    instructions_of,
    locals_of,
    nested_code,
    parameters_of,
)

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
# The code that calls one of these functions does not use its name.
_CALLED_THROUGH_OBJECT = ("forward", "__call__", "<lambda>")

# An instruction is matched against these by the start of its name.
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_GLOBAL", "LOAD_NAME")
_CONSUMERS = ("POP_", "JUMP", "END_", "IMPORT_")
_UNPACKING = ("FOR_ITER", "UNPACK_", "ENTER_WITH")


class Reference(NamedTuple):
    """The object of this name, or with `is_part` an item, an attribute or a view of it."""

    name: str
    is_part: bool = False


Value = frozenset[Reference]
"""All the objects that one value on the stack may be."""

_UNKNOWN: Value = frozenset()


def _parts_of(*values: Iterable[Reference]) -> Value:
    """Return a value that may be a part of any of these."""
    return frozenset(Reference(name, is_part=True) for value in values for name, _ in value)


def _whole_names(value: Value) -> set[str]:
    """Return the names of the objects that the value may be as a whole."""
    return {reference.name for reference in value if not reference.is_part}


def _local(name: str) -> str:
    """Return a name for a local variable that no attribute can have."""
    return f"<local {name}>"


@dataclass
class Writes:
    """What some code does to objects."""

    written: set[Reference] = field(default_factory=set)
    """The objects that it changes in place."""
    assigned: set[str] = field(default_factory=set)
    """The attributes and outer variables that it binds."""
    assigned_outside: set[str] = field(default_factory=set)
    """Those of the assigned names that are not attributes of `self`."""
    sources: defaultdict[str, set[Reference]] = field(default_factory=lambda: defaultdict(set))
    """What each name may stand for: a value assigned to it, or the result of its function."""
    arguments: defaultdict[str, set[Reference]] = field(default_factory=lambda: defaultdict(set))
    """What is passed to the function of each name."""
    writers: set[str] = field(default_factory=set)
    """The names of the functions that change an argument in place."""
    changing_self: set[CodeType] = field(default_factory=set)
    """The methods that change their whole object, as `setattr(self, ...)` does."""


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
    any_call_may_write = not total.writers.isdisjoint(_CALLED_THROUGH_OBJECT)
    for callee, passed in total.arguments.items():
        if any_call_may_write or callee in total.writers:
            total.written |= _parts_of(passed) | passed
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
    with_locals = Writes()
    parts = nested_code(code)
    variables = {name for part in parts for name in locals_of(part)}
    for part in parts:
        _Interpreter(part, variables, with_locals).run()
    local_names = set(map(_local, variables))
    local_sources = {name: with_locals.sources[name] for name in local_names}

    def traced(references: Iterable[Reference]) -> set[Reference]:
        reached = _with_sources(references, local_sources)
        return {reference for reference in reached if reference.name not in local_names}

    writes = Writes(
        written=traced(with_locals.written),
        assigned=with_locals.assigned - local_names,
        assigned_outside=with_locals.assigned_outside - local_names,
    )
    for name in with_locals.sources.keys() - local_names:
        writes.sources[name] = traced(with_locals.sources[name])
    for name, passed in with_locals.arguments.items():
        writes.arguments[name] = traced(passed)
    _note_written_parameters(code, _with_sources(with_locals.written, local_sources), writes)
    return writes


def _note_written_parameters(code: CodeType, written: set[Reference], writes: Writes) -> None:
    """Add to `writes` whether the function changes its own object, or one of its arguments."""
    if Reference(_local("self")) in written:
        writes.changing_self.add(code)
    parameters = [_local(name) for name in parameters_of(code) if name not in ("self", "cls")]
    written_names = {reference.name for reference in written}
    if written_names.isdisjoint(parameters):
        return
    writes.written.add(Reference(ARGUMENT, is_part=True))
    if code.co_name in _CALLED_THROUGH_OBJECT:
        del parameters[0]  # That is the batch, which is no state of the model.
    if not written_names.isdisjoint(parameters):
        writes.writers.add(code.co_name)


class _Interpreter:
    """Runs one code object on references, and adds what it does to `writes`.

    `variables` are the names that are local to the function which the code is a part of.
    """

    def __init__(self, code: CodeType, variables: set[str], writes: Writes) -> None:
        self._code = code
        self._variables = variables
        self._writes = writes
        self._stack: list[Value] = []
        # If any call has the keyword `out`, we take every call to write to its arguments.
        keyword_lists = (value for value in code.co_consts if isinstance(value, tuple))
        self._passes_out = any("out" in keywords for keywords in keyword_lists)

    def run(self) -> None:
        stacks_at_targets: dict[int, list[Value]] = {}
        falls_through = True
        for instruction in instructions_of(self._code):
            arriving = stacks_at_targets.pop(instruction.offset, None)
            if arriving is not None:
                self._stack = _merged(self._stack, arriving) if falls_through else arriving
            if instruction.jump_effect is not None:
                height = max(0, len(self._stack) + instruction.jump_effect)
                stacks_at_targets[instruction.argument] = [*self._stack, _UNKNOWN][:height]
            self._execute(instruction)
            falls_through = instruction.falls_through

    def _pop(self, count: int) -> list[Value]:
        """Return the top values, lowest first. An exception handler starts with unknown ones."""
        values = [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)]
        return values[::-1]

    def _push_unknown(self, count: int) -> None:
        self._stack += [_UNKNOWN] * count

    def _execute(self, instruction: Instruction) -> None:
        name = instruction.name
        effect = instruction.effect
        if name.startswith(_VARIABLE_LOADS):
            self._push_unknown(effect - 1)
            self._stack.append(frozenset({Reference(self._variable(instruction))}))
        elif name in VARIABLE_STORES:
            self._store_variable(self._variable(instruction))
        elif name in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            self._load_attribute(instruction)
        elif name.startswith(("STORE_", "DELETE_")):
            self._store_in_object(instruction, self._pop(-effect))
        elif name == "CALL":
            self._call(self._pop(1 - effect))
        elif name.startswith(("BINARY_", "INPLACE_", "COMPARE_")):
            self._compute(name, self._pop(1 - effect))
        elif name in ("COPY", "SWAP", "ROTATE"):
            self._shuffle(name, self._pop(instruction.argument))
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            self._writes.sources[self._code.co_name].update(*self._stack[-1:])
            self._pop(-effect)
        elif name == "GET_ITER":  # A comprehension gets its iterable under the name ".0".
            self._writes.sources[_local(".0")].update(*self._stack[-1:])
        elif name.startswith(_UNPACKING):
            self._unpack(instruction)
        elif effect > 0:
            self._push_unknown(effect)
        elif name.startswith(_CONSUMERS):
            self._pop(-effect)
        elif effect < 0 or name.startswith("BUILD_"):
            self._stack.append(_parts_of(*self._pop(1 - effect)))

    def _variable(self, instruction: Instruction) -> str:
        """Return our name for the variable that the instruction loads or stores."""
        is_global = instruction.name.endswith(("_GLOBAL", "_NAME"))
        if instruction.argument in self._variables and not is_global:
            return _local(instruction.argument)
        return instruction.argument

    def _store_variable(self, name: str) -> None:
        self._writes.sources[name].update(*self._pop(1))
        self._writes.assigned.add(name)
        self._writes.assigned_outside.add(name)

    def _load_attribute(self, instruction: Instruction) -> None:
        attribute = instruction.argument
        operand_count = 3 if instruction.name == "LOAD_SUPER_ATTR" else 1
        owner = self._pop(operand_count)[-1]
        if attribute in _WRITING_METHODS or _is_in_place(attribute):
            self._writes.written |= owner
        self._push_unknown(instruction.effect + operand_count - 1)
        if attribute == "__dict__":
            self._stack.append(owner)
        else:
            self._stack.append(_parts_of(owner) | {Reference(attribute)})

    def _store_in_object(self, instruction: Instruction, operands: list[Value]) -> None:
        """Assign or delete an attribute or an item."""
        if instruction.name.endswith("_ATTR"):
            attribute = instruction.argument
            *assigned_values, owner = operands
            self._writes.assigned.add(attribute)
            self._writes.sources[attribute].update(*assigned_values)
            if owner != {Reference(_local("self"))}:
                self._writes.assigned_outside.add(attribute)
                if attribute == "data":  # This replaces the values of a tensor.
                    self._writes.written |= owner
        elif instruction.name in ("STORE_SUBSCR", "STORE_SLICE"):
            self._writes.written |= operands[1]
        elif instruction.name == "DELETE_SUBSCR":
            self._writes.written |= operands[0]

    def _call(self, operands: list[Value]) -> None:
        # The callee may have an empty slot on either side, and comes before all its arguments.
        known_operands = [value for value in operands if value]
        if not known_operands:
            known_operands = [_UNKNOWN]
        callee, *arguments = known_operands
        names = _whole_names(callee)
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
            self._stack.append(callee | _parts_of(*arguments))

    def _compute(self, operation: str, operands: list[Value]) -> None:
        left = operands[0]
        if operation in ("BINARY_SUBSCR", "BINARY_SLICE"):
            self._stack.append(_parts_of(left))
        elif operation == "INPLACE_OP":
            self._writes.written |= left
            self._stack.append(left)
        else:
            self._stack.append(_UNKNOWN)

    def _shuffle(self, operation: str, values: list[Value]) -> None:
        """Put values that were taken off the stack back in the order that the operation gives."""
        if operation == "COPY":
            self._stack += [*values, values[0]]
        elif operation == "SWAP":
            lowest, *between, top = values
            self._stack += [top, *between, lowest]
        else:
            *lower, top = values
            self._stack += [top, *lower]

    def _unpack(self, instruction: Instruction) -> None:
        (whole,) = self._pop(1)
        if instruction.name == "FOR_ITER":
            self._stack += [whole, _parts_of(whole)]
        else:
            self._stack += [_parts_of(whole)] * (instruction.effect + 1)


def _merged(earlier: list[Value], jumped: list[Value]) -> list[Value]:
    """Return the stack where two paths meet. If their heights differ, the jump's is right."""
    if len(earlier) != len(jumped):
        return jumped
    return [left | right for left, right in zip(earlier, jumped, strict=True)]


def _writes_first_argument(callee: Value) -> bool:
    """Return whether it is a function such as `np.put` or `nn.init.zeros_`, and not a method."""
    names = _whole_names(callee)
    owners = {reference.name for reference in callee}
    if not owners.isdisjoint(("np", "numpy")):
        return not names.isdisjoint(_FUNCTIONS_OF_NUMPY_THAT_WRITE)
    return not owners.isdisjoint(("torch", "init", "utils")) and any(map(_is_in_place, names))


def _is_in_place(name: str) -> bool:
    """PyTorch ends the name of an operation that works in place with one underscore."""
    return name.endswith("_") and not name.endswith("__")
