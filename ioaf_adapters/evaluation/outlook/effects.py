"""What a statement may do when it runs, together with the user's functions that it names.

A statement updates weights if it

- calls a `step`, unless its function builds an optimiser and never asks for `parameters`, as an
  attack does for its perturbation;
- changes a parameter in place, as in `p.data -= rate * p.grad` or `weight.copy_(solution)`;
- or calls a `fit`, a trainer's `train`, or a function such as `train` that is yet to be imported.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType, FunctionType

from torch import nn
from torch.optim import Optimizer

from ...core.isolation.code_names import class_members
from ..steps import holds_weights
from .bytecode import Chain, Statement, statements_of
from .scopes import UNKNOWN, Scope, fields_of, is_a

_FITS = re.compile(r"(.*\.)?(partial_)?fit(_generator)?|.*trainer\.train", re.IGNORECASE)
_UNDEFINED_TRAINING = re.compile(r"(re)?train(_(model|step|epoch|one_epoch))?|fine_?tune")
_OPTIMISERS = frozenset({"optim", "SGD", "Adam", "AdamW", "RMSprop", "LBFGS"})
_WEIGHTS = frozenset({"parameters", "named_parameters", "params", "param_groups"})
_IN_PLACE = frozenset({"add_", "sub_", "addcdiv_", "lerp_"})
_MOST_FUNCTIONS = 200  # We follow so many from one statement.


@dataclass
class Effects:
    """A statement itself `steps`, whereas it `trains` through a function that it calls.

    It `surely_trains` unless that function has an argument to switch its training off. It
    `continues_training` if it names an optimiser that exists already. `reads` has the globals
    and enclosing variables that its functions read, and `attributes` all that they take.
    """

    steps: bool = False
    trains: bool = False
    surely_trains: bool = False
    continues_training: bool = False
    reads: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)

    @property
    def updates(self) -> bool:
        return self.steps or self.trains


class Reader:
    """Reads the statements of one running function. It never enters one called `attack`."""

    def __init__(self, scope: Scope, attack: str) -> None:
        self.scope = scope
        self._attack = attack
        self._known: dict[Statement, Effects] = {}

    def effects(self, statement: Statement) -> Effects:
        if statement not in self._known:
            self._known[statement] = self.effects_without(statement, frozenset())
        return self._known[statement]

    def effects_without(self, statement: Statement, skipped: frozenset[str]) -> Effects:
        """Leave out the functions with the `skipped` names."""
        chains = [chain for chain in statement.chains if chain[-1] not in skipped]
        effects = Effects(
            steps=_steps(statement, self.scope),
            trains=_fits_directly(statement) or any(_fits(chain, self.scope) for chain in chains),
            continues_training=_names_optimiser(statement, self.scope),
        )
        effects.surely_trains = effects.trains
        skipped |= {self._attack}
        queue = list(self._callees(statement, self.scope))
        met: set[CodeType] = set()
        for scope in queue:
            if scope.code in met or scope.code.co_name in skipped or len(met) > _MOST_FUNCTIONS:
                continue
            met.add(scope.code)
            for inner in statements_of(scope.code):
                fits = _fits_directly(inner) or any(_fits(chain, scope) for chain in inner.chains)
                if fits or _steps(inner, scope):
                    effects.trains = True
                    effects.surely_trains |= not _is_optional(inner, scope)
                effects.continues_training |= _names_optimiser(inner, scope)
                effects.reads |= inner.shared_variables
                effects.attributes.update(inner.attributes)
                queue += self._callees(inner, scope)
        return effects

    def _callees(self, statement: Statement, scope: Scope) -> Iterator[Scope]:
        for code in statement.nested_code:
            yield Scope(code, scope.variables, scope.globals)
        unresolved = set(statement.attributes)
        for chain in statement.chains:
            value = scope.value(chain)
            if value is not UNKNOWN:
                unresolved -= set(chain[1:])
                yield from scope.functions_behind(value)
            elif chain[0] in self._definitions:
                yield Scope(self._definitions[chain[0]], self.scope.variables, self.scope.globals)
        for name in unresolved:
            yield from self._methods.get(name, ())

    @cached_property
    def _definitions(self) -> dict[str, CodeType]:
        """These are the functions and classes that the code defines, perhaps only further on."""
        constants = self.scope.code.co_consts
        return {code.co_name: code for code in constants if isinstance(code, CodeType)}

    @cached_property
    def _methods(self) -> dict[str, list[Scope]]:
        """An object that we cannot look up may be of any class that the program has at hand."""
        values = [*self.scope.variables.values(), *self.scope.globals.values()]
        values += [item for value in values if type(value) is list for item in fields_of(value)]
        kinds = (value if is_a(value, type) else type(value) for value in values)
        bases = {id(base): base for kind in kinds for base in kind.__mro__}
        methods: dict[str, list[Scope]] = defaultdict(list)
        for base in bases.values():
            for name, member in class_members(base):
                if is_a(member, FunctionType):
                    methods[name] += self.scope.functions_behind(member)
        return methods


def _steps(statement: Statement, scope: Scope) -> bool:
    if "step" not in statement.attributes:
        return _changes_parameter(statement, scope)
    for chain in (chain for chain in statement.chains if chain[-1] == "step"):
        owner = scope.value(chain[:-1] or chain)
        method = scope.value(chain)
        if is_a(owner, Optimizer) and holds_weights(owner):
            return True
        is_setting = method is not UNKNOWN and not callable(method)
        if is_setting or any(
            scope.functions_behind(method)
        ):  # The user's own `step` is read in turn.
            return False
    names = scope.code.co_names
    return _OPTIMISERS.isdisjoint(names) or not _WEIGHTS.isdisjoint(names)


def _is_optional(statement: Statement, scope: Scope) -> bool:
    """Return whether a test of an argument can jump over the statement."""
    statements = statements_of(scope.code)
    number = statements.index(statement)
    skipping = (earlier for earlier in statements[:number] if (earlier.target or 0) > number)
    conditions = filter(None, (branch.condition for branch in skipping))
    return any(condition.chain[0] in scope.arguments for condition in conditions)


def _changes_parameter(statement: Statement, scope: Scope) -> bool:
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


def _fits(chain: Chain, scope: Scope) -> bool:
    name = ".".join(chain)
    value = scope.value(chain)
    if _UNDEFINED_TRAINING.fullmatch(name):
        return value is UNKNOWN and name not in scope.arguments
    is_function = value is UNKNOWN or callable(value)
    return is_function and bool(_FITS.fullmatch(name)) and not any(scope.functions_behind(value))


def _fits_directly(statement: Statement) -> bool:
    """Return whether it is like `SVC().fit(points, labels)`, or `head.weight.copy_(solution)`."""
    if {"weight", "copy_"} <= set(statement.attributes):
        return True
    of_variables = {name for chain in statement.chains for name in chain}
    return any(map(_FITS.fullmatch, set(statement.attributes) - of_variables))


def _names_optimiser(statement: Statement, scope: Scope) -> bool:
    parts = (chain[:length] for chain in statement.chains for length in range(1, len(chain) + 1))
    values = map(scope.value, parts)
    return any(is_a(value, Optimizer) and holds_weights(value) for value in values)
