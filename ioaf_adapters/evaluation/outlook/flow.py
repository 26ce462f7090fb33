"""Follows an attack's results through the statements that one running function has yet to run.

    adv = attack(x, y)                  # The function is here now.
    loss = criterion(model(adv), y)
    loss.backward()
    optimiser.step()

Here `adv` will hold the attack's points, and `loss` something that is derived from them. That
reaches a `backward`, and weights are updated. `Follower` finds this out and notes it in a `Flow`,
from which the package's `__init__` draws the conclusion.

It is a data-flow analysis. Each `_Fact` says that a variable holds something of the results when a
statement begins. A fact passes to all that the statement assigns, and it ends where the variable is
assigned something else. We follow both ways of a branch, unless it tests a flag that we can look up
and that nothing on the way assigns.

The results are *hidden* once they are put in an object, a file or a call that we cannot follow.
They *escape* if that outlives the function.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from types import FunctionType, ModuleType

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.walker.parts import is_a
from .effects import EffectReader, Effects
from .other_frameworks import is_layer, scores_with_keras
from .scopes import UNKNOWN, CodeScope
from .statements import BytecodeStatement, Chain, Condition, running_at, statements_of

# A fact may have one of these names in place of a variable's.
_ANYTHING = "<anything>"  # The statement can be reached.
_EXPRESSION = "<expression>"  # The value that is being computed holds the results.
_HIDDEN = "<hidden>"  # They are in an object that other variables may share.

_TOTALS = frozenset({"item", "sum", "mean"})
_PREDICTIONS = frozenset({"argmax", "eq", "topk", "item"})
_LOGGING = frozenset({"print", "log", "log_dict", "info", "debug", "warning", "add_scalar"})
_LOGGING |= {"set_postfix", "set_description", "imshow", "plot", "save_image"}


class Content(IntEnum):
    """What a value holds of an attack's results."""

    NOTHING = 0
    FIGURES = 1  # These are predictions, counts or means.
    DERIVED = 2  # A model or a function that predicts has made it. It may still hold points.
    POINTS = 3


@dataclass
class Flow:
    """What one function may do with the results, once its running call has returned."""

    returned: Content = Content.NOTHING
    """What it returns or yields of them."""
    reaches_training: Content = Content.NOTHING
    """The most of them that it gives to a function which updates weights."""
    is_differentiated: bool = False
    """Whether they reach a `backward`, or another framework's descent."""
    is_tested: bool = False
    """Whether they decide a branch, or are given to a `step` such as a scheduler's."""
    is_collected: bool = False
    """Whether more than figures of them are put into some object, such as a list."""
    is_hidden: bool = False
    escapes: bool = False
    updates: bool = False
    """Whether the function updates weights, with the results or without."""
    updates_after_hiding: bool = False
    continues_training: bool = False
    """Whether it goes on to use an optimiser that exists already."""
    filled: dict[int, Content] = field(default_factory=dict)
    """What it puts into its arguments, by their ids."""
    conditions: dict[Condition, bool | None] = field(default_factory=dict)
    """The tests whose outcomes we have relied on, each with whether it jumps."""


@dataclass(frozen=True)
class _Fact:
    variable: str
    content: Content


def jumps(condition: Condition, scope: CodeScope) -> bool | None:
    """Return whether the test would jump now, or None if we do not rely on its variable.

    We rely only on what selects a mode: a flag, a string, an optimiser or None.
    """
    value = scope.value(condition.chain)
    if is_a(value, Optimizer):
        value = True
    if value is not None and not is_a(value, bool | str):
        return None
    if condition.is_of_truth:
        value = bool(value)
    return (value == condition.constant) == condition.jumps_if


class Follower:
    """Follows the results through the running function that has this `scope`.

    `attack` is the name of the attack's function. `running` has the names of the functions that
    this one has called, and that have yet to return.
    """

    def __init__(self, scope: CodeScope, attack: str, running: frozenset[str]) -> None:
        self._scope = scope
        self._reader = EffectReader(scope, attack)
        self._running = running
        self._statements = statements_of(scope.code)
        conditions = filter(None, (statement.condition for statement in self._statements))
        self._tested = frozenset(name for condition in conditions for name in condition.chain)
        self._flow = Flow()
        # For each fact at each statement, these tested names may have been assigned on the way.
        self._reassigned: dict[tuple[int, _Fact], frozenset[str]] = {}
        self._queue: list[tuple[int, _Fact]] = []

    def follow(self, offset: int, callee: Flow) -> Flow:
        """Return the flow from the running call at this offset on.

        `callee` is what that call will do with the results.
        """
        statement = self._statements[running_at(self._statements, offset)]
        effects = Effects()
        if statement.calls_after(offset):
            effects = self._reader.effects_without(statement, self._running)
        self._note_reached(effects)
        facts = [_Fact(_ANYTHING, Content.NOTHING), *self._filled_by_callee(callee.filled)]
        if callee.returned:
            facts += self._note_use(statement, effects, _Fact(_EXPRESSION, callee.returned))
        self._pass_on(statement, facts, frozenset())
        while self._queue:
            number, fact = self._queue.pop()
            statement = self._statements[number]
            self._pass_on(
                statement, self._facts_after(statement, fact), self._reassigned[number, fact]
            )
        return self._flow

    def _note_reached(self, effects: Effects) -> None:
        self._flow.updates |= effects.updates
        self._flow.continues_training |= effects.continues_training

    def _facts_after(self, statement: BytecodeStatement, fact: _Fact) -> list[_Fact]:
        """Return the facts that hold after the statement because this one held before it."""
        effects = self._reader.effects(statement)
        if fact.variable == _ANYTHING:
            self._note_reached(effects)
            return [fact]
        if fact.variable == _HIDDEN:
            self._flow.updates_after_hiding |= effects.updates
            return [fact]
        if fact.variable == _EXPRESSION:
            if statement.beginning:
                effects = self._reader.effects_without(statement.beginning, self._running)
            return self._note_use(statement, effects, fact)
        facts = []
        if fact.variable in statement.variables or fact.variable in effects.reads:
            facts += self._note_use(statement, effects, fact)
        if fact.variable not in statement.assigned:
            facts.append(fact)
        return facts

    def _note_use(self, statement: BytecodeStatement, effects: Effects, fact: _Fact) -> list[_Fact]:
        """Note what the statement does with the fact's value, and return the facts that follow."""
        flow = self._flow
        if effects.surely_trains:
            flow.reaches_training = max(flow.reaches_training, fact.content)
        elif effects.trains:
            flow.reaches_training = max(flow.reaches_training, min(fact.content, Content.DERIVED))
        flow.is_tested |= statement.branches or effects.steps
        flow.is_differentiated |= any("backward" in name for name in statement.attributes)
        flow.is_differentiated |= effects.descends
        content = self._result_of(statement, effects, fact)
        if statement.returns:
            flow.returned = max(flow.returned, content)
        facts = [_Fact(name, content) for name in statement.assigned]
        if statement.leaves_value:
            facts.append(_Fact(_EXPRESSION, content))
        for chain in _receivers(statement):
            is_function = chain == statement.called_for_effect and len(chain) == 1
            if is_function and content > Content.FIGURES:
                facts.append(self._hide(escapes=True))
            elif chain[0] != fact.variable:
                facts += self._put_into(chain, content)
        if content > Content.FIGURES and any(map(self._scope.shares, statement.assigned)):
            facts.append(self._hide(escapes=True))
        return facts

    def _result_of(self, statement: BytecodeStatement, effects: Effects, fact: _Fact) -> Content:
        """Return what the statement's own value holds, if it uses the fact's."""
        if (
            statement.branches
            or _is_scoring(statement)
            or scores_with_keras(statement, self._scope)
        ):
            return Content.FIGURES
        if not _PREDICTIONS.isdisjoint(effects.attributes):  # It scores them, or selects some.
            return Content.DERIVED if fact.content is Content.POINTS else Content.FIGURES
        values = map(self._scope.value, statement.chains)
        uses_model = any(is_a(value, nn.Module) or is_layer(value) for value in values)
        if uses_model and fact.variable != _EXPRESSION:
            return min(fact.content, Content.DERIVED)
        return fact.content

    def _put_into(self, chain: Chain, content: Content) -> list[_Fact]:
        """Return the facts that follow if this object, method or function is given the content."""
        scope = self._scope
        name = chain[0]
        receiver = scope.value((name,))
        if is_a(receiver, ModuleType | FunctionType):
            return [self._hide(escapes=True)] if content > Content.FIGURES else []
        if content is Content.FIGURES:
            return [_Fact(name, content)]
        self._flow.is_collected = True
        if name in scope.arguments and receiver is not UNKNOWN:
            self._flow.filled[id(receiver)] = content
        elif not scope.creates(name):
            return [self._hide(escapes=True)]
        is_private_container = is_a(receiver, list | dict) and not scope.is_held_by_another(
            receiver
        )
        if is_private_container or receiver is UNKNOWN:  # No other variable leads to it.
            return [_Fact(name, content)]
        if not is_a(receiver, Tensor | np.ndarray):  # Its other parts hold no results.
            content = Content.DERIVED
        return [_Fact(name, content), self._hide(escapes=False)]

    def _filled_by_callee(self, filled: dict[int, Content]) -> list[_Fact]:
        """Return the facts that follow if the running call fills the arguments with these ids."""
        facts = []
        for identity, content in filled.items():
            names = [name for name, value in self._scope.variables.items() if id(value) == identity]
            if not names:
                facts.append(self._hide(escapes=True))
            for name in names:
                facts += self._put_into((name,), content)
        return facts

    def _hide(self, escapes: bool) -> _Fact:
        self._flow.is_hidden = True
        self._flow.escapes |= escapes
        return _Fact(_HIDDEN, Content.POINTS)

    def _pass_on(
        self, statement: BytecodeStatement, facts: list[_Fact], reassigned: frozenset[str]
    ) -> None:
        """Queue these facts for each statement that may come next, unless they are no news."""
        reassigned |= self._tested & (statement.assigned | statement.assigned_attributes)
        for number in self._successors(statement, reassigned):
            for fact in facts:
                key = number, fact
                known = self._reassigned.get(key, frozenset())
                if key not in self._reassigned or not reassigned <= known:
                    self._reassigned[key] = reassigned | known
                    self._queue.append(key)

    def _successors(self, statement: BytecodeStatement, reassigned: frozenset[str]) -> list[int]:
        """Return the numbers of the statements that may run after this one."""
        numbers = [statement.following, statement.target]
        condition = statement.condition
        if condition and reassigned.isdisjoint(condition.chain):
            outcome = jumps(condition, self._scope)
            if outcome is not None:
                self._flow.conditions[condition] = outcome
                taken = statement.target if outcome else statement.following
                numbers = [taken]
        return [number for number in numbers if number is not None]


def _receivers(statement: BytecodeStatement) -> list[Chain]:
    """Return the objects and functions to which the statement gives a value to keep."""
    called = statement.called_for_effect
    if called and called[-1] not in _LOGGING:
        return [called]
    return statement.written


def _is_scoring(statement: BytecodeStatement) -> bool:
    """Return whether the statement computes a figure, such as a prediction or a count."""
    attributes = statement.attributes
    if attributes and attributes[-1] in _TOTALS:
        return True
    if statement.takes_items or "where" in attributes:
        # Predictions may also select points, as in `adv[predicted != y]`.
        return False
    return statement.compares or not _PREDICTIONS.isdisjoint(attributes)
