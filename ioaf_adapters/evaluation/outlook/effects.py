"""Tells whether a statement trains a model, itself or through the user's functions that it names.

`flow` asks this about each statement that may run after an attack. For `update(model, adv, y)` we
look up the function `update`, read its statements, and go on into the functions that those name.

A statement updates weights if it

- calls a `step`, unless its function builds an optimiser and never asks for `parameters`, as an
  attack does for its perturbation;
- changes a parameter in place, as in `p.data -= rate * p.grad` or `weight.copy_(solution)`;
- trains in TensorFlow or JAX (see `other_frameworks`);
- or calls a `fit`, a trainer's `train`, or a function such as `train` that is yet to be imported.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ...core.walker.parts import class_members, is_a
from ..steps import STEPS, is_optimiser_of_weights
from .other_frameworks import descends
from .scopes import UNKNOWN, CodeScope, fields_of, is_compiled
from .statements import BytecodeStatement, Chain, statements_of

_FITS = re.compile(
    r"(.*\.)?((partial_)?fit(_generator)?|train_on_batch)|.*trainer\.train", re.IGNORECASE
)
_UNDEFINED_TRAINING = re.compile(r"(re)?train(_(model|step|epoch|one_epoch))?|fine_?tune")
_OPTIMISERS = frozenset({"optim", "SGD", "Adam", "AdamW", "RMSprop", "LBFGS"})
_WEIGHTS = frozenset({"parameters", "named_parameters", "params", "param_groups"})
_IN_PLACE = frozenset({"add_", "sub_", "addcdiv_", "lerp_"})
_MOST_FUNCTIONS = 200  # We follow so many from one statement.


@dataclass
class Effects:
    """What one statement may do when it runs, with all the user's functions that it calls."""

    steps: bool = False
    """Whether the statement itself steps an optimiser or changes a parameter."""
    descends: bool = False
    """Whether it does so in TensorFlow or JAX, with a gradient from the values that it reads."""
    trains: bool = False
    """Whether it calls a function that updates weights."""
    surely_trains: bool = False
    """Whether it trains, and that function has no argument to switch its training off."""
    continues_training: bool = False
    """Whether it names an optimiser that exists already."""
    reads: set[str] = field(default_factory=set)
    """The globals and the variables of enclosing functions that its functions read."""
    attributes: set[str] = field(default_factory=set)
    """All the attributes that its functions read."""

    @property
    def updates(self) -> bool:
        """Whether it updates weights in either way."""
        return self.steps or self.trains


class EffectReader:
    """Finds the effects of the statements of one running function.

    `attack` is the name of the attack's own function. We never enter that, since its
    optimiser's steps are no training.
    """

    def __init__(self, scope: CodeScope, attack: str) -> None:
        self.scope = scope
        self._attack = attack
        self._known: dict[BytecodeStatement, Effects] = {}

    def effects(self, statement: BytecodeStatement) -> Effects:
        """Return what the statement may do."""
        if statement not in self._known:
            self._known[statement] = self.effects_without(statement, frozenset())
        return self._known[statement]

    def effects_without(self, statement: BytecodeStatement, skipped: frozenset[str]) -> Effects:
        """Return what the statement may do, apart from the functions with the `skipped` names."""
        chains = [chain for chain in statement.chains if chain[-1] not in skipped]
        trains = _calls_fit(statement, chains, self.scope)
        effects = Effects(
            steps=_steps(statement, self.scope),
            descends=descends(statement, self.scope),
            trains=trains,
            surely_trains=trains,
            continues_training=_names_optimiser(statement, self.scope),
        )
        skipped |= {self._attack}
        queue = list(self._callees(statement, self.scope))
        met: set[CodeType] = set()
        for scope in queue:
            if scope.code in met or scope.code.co_name in skipped or len(met) > _MOST_FUNCTIONS:
                continue
            met.add(scope.code)
            for inner in statements_of(scope.code):
                if _calls_fit(inner, inner.chains, scope) or _steps(inner, scope):
                    effects.trains = True
                    effects.surely_trains |= not _is_optional(inner, scope)
                effects.continues_training |= _names_optimiser(inner, scope)
                effects.reads |= inner.shared_variables
                effects.attributes.update(inner.attributes)
                queue += self._callees(inner, scope)
        return effects

    def _callees(self, statement: BytecodeStatement, scope: CodeScope) -> Iterator[CodeScope]:
        """Yield the user's functions that a statement in this scope may call."""
        for code in statement.nested_code:
            yield CodeScope(code, scope.variables, scope.globals)
        unresolved = set(statement.attributes)
        for chain in statement.chains:
            value = scope.value(chain)
            if value is not UNKNOWN:
                unresolved -= set(chain[1:])
                yield from scope.functions_behind(value)
            elif chain[0] in self._definitions:
                yield CodeScope(
                    self._definitions[chain[0]], self.scope.variables, self.scope.globals
                )
        for name in unresolved:
            yield from self._methods.get(name, ())

    @cached_property
    def _definitions(self) -> dict[str, CodeType]:
        """The functions and classes that the code defines, perhaps only further on."""
        constants = self.scope.code.co_consts
        return {code.co_name: code for code in constants if isinstance(code, CodeType)}

    @cached_property
    def _methods(self) -> dict[str, list[CodeScope]]:
        """The methods of all classes that the program has at hand, by name.

        An object that we cannot look up may be of any of these classes.
        """
        values = [*self.scope.variables.values(), *self.scope.globals.values()]
        values += [item for value in values if type(value) is list for item in fields_of(value)]
        bases = {id(base): base for value in values for base in _class_of(value).__mro__}
        methods: dict[str, list[CodeScope]] = defaultdict(list)
        for base in bases.values():
            for name, member in class_members(base):
                if is_a(member, FunctionType) or is_compiled(member):
                    methods[name] += self.scope.functions_behind(member)
        return methods


def _class_of(value: Any) -> type:
    """Return the value's class, or the value itself if it is one."""
    return value if is_a(value, type) else type(value)


def _steps(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether the statement itself steps an optimiser of weights, or changes a parameter."""
    if descends(statement, scope):
        return True
    if "step" not in statement.attributes:
        return _changes_parameter(statement, scope)
    for chain in statement.chains:
        if chain[-1] != "step":
            continue
        owner_chain = chain[:-1] if len(chain) > 1 else chain
        owner = scope.value(owner_chain)
        method = scope.value(chain)
        if is_optimiser_of_weights(owner):
            return True
        if method is not UNKNOWN and not callable(method):  # It is a setting, such as a step size.
            return False
        if any(scope.functions_behind(method)):  # The user's own `step` is read in turn.
            return False
    names = scope.code.co_names
    return _OPTIMISERS.isdisjoint(names) or not _WEIGHTS.isdisjoint(names)


def _is_optional(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether a test of an argument can jump over the statement."""
    statements = statements_of(scope.code)
    number = statements.index(statement)
    for earlier in statements[:number]:
        jumps_over = earlier.target is not None and earlier.target > number
        if jumps_over and earlier.condition and earlier.condition.chain[0] in scope.arguments:
            return True
    return False


def _changes_parameter(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether the statement is like `p -= rate * p.grad`, or assigns `p.data`."""
    sets_data = "data" in statement.assigned_attributes
    if statement.is_augmented or not _IN_PLACE.isdisjoint(statement.attributes):
        changed = statement.chains[:1]
    elif sets_data:
        changed = statement.written
    else:
        return False
    return any(
        chain[0] in _parameter_variables(scope.code)
        or "weight" in chain[1:]
        or is_a(scope.value(chain[:1]), nn.Parameter)
        for chain in changed
    )


@lru_cache(maxsize=1024)
def _parameter_variables(code: CodeType) -> frozenset[str]:
    """Return the variables of the loops over a model's parameters."""
    statements = statements_of(code)
    variables: set[str] = set()
    for source, loop, assignment in zip(statements, statements[1:], statements[2:], strict=False):
        names = {*source.attributes, *source.variables}
        if loop.last.name == "FOR_ITER" and not _WEIGHTS.isdisjoint(names):
            variables |= assignment.assigned
    return frozenset(variables)


def _calls_fit(statement: BytecodeStatement, chains: list[Chain], scope: CodeScope) -> bool:
    """Return whether the statement trains through code that we cannot read."""
    if any(STEPS.is_training_operation(scope.value(chain)) for chain in chains):
        return True
    return _fits_directly(statement) or any(_is_unread_fit(chain, scope) for chain in chains)


def _is_unread_fit(chain: Chain, scope: CodeScope) -> bool:
    """Return whether the chain has the name of a training function, and is none of the user's."""
    name = ".".join(chain)
    value = scope.value(chain)
    if _UNDEFINED_TRAINING.fullmatch(name):
        return value is UNKNOWN and name not in scope.arguments
    is_function = value is UNKNOWN or callable(value)
    return is_function and bool(_FITS.fullmatch(name)) and not any(scope.functions_behind(value))


def _fits_directly(statement: BytecodeStatement) -> bool:
    """Return whether it is like `SVC().fit(points, labels)`, or `head.weight.copy_(solution)`."""
    if {"weight", "copy_"} <= set(statement.attributes):
        return True
    of_variables = {name for chain in statement.chains for name in chain}
    return any(map(_FITS.fullmatch, set(statement.attributes) - of_variables))


def _names_optimiser(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether the statement uses an optimiser of weights that exists already."""
    starts = (chain[:length] for chain in statement.chains for length in range(1, len(chain) + 1))
    return any(map(is_optimiser_of_weights, map(scope.value, starts)))
