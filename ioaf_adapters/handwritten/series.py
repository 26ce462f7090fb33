"""Keeps what the calls of one hand-written attack have in common, and finds its settings.

A program calls its attack once for each batch, and may sweep over eps or the number of steps. Calls
with the same settings form an `AttackStage`, and so belong to one evaluation. But we see only the
values of variables, and one that changes between calls may be a mere counter of batches. So a
variable is a setting only if one of these holds:

- It is an argument, and no integer.
- It is an argument that has kept its value for two calls before it changes.
- The same inputs are attacked again, and it has another value.
"""

from collections import Counter
from collections.abc import Mapping

from ..reporting import Scalar
from .labels import Agreement
from .space import InputSpace
from .stages import AttackStage

_ENOUGH = 4  # On so many samples, a value that lasts two calls is no label or index.
_REMEMBERED = 64  # We remember the settings of so many of the first batches.

Values = Mapping[str, Scalar]


class Series:
    """Sorts the calls of the attack at one line of the program into stages."""

    def __init__(self) -> None:
        self.agreement = Agreement()
        self.settings: set[str] = set()
        self.targeted: dict[object, bool] = {}  # Each evaluation's first call was targeted or not.
        self.space: InputSpace | None = None  # An earlier call showed its ball in this space.
        self.keeps_to_ball = False  # The latest call returned a result, and kept to its ball.
        self._stages: list[AttackStage] = []
        self._eligible: set[str] = set()
        self._counters: set[str] = set()
        self._values_by_inputs: dict[int, Values] = {}
        self._last_inputs: int | None = None
        self._last_values: Values = {}
        self._lasted: Counter[str] = Counter()  # Each argument has lasted this many calls.

    def stage(
        self, arguments: Values, others: Values, eligible: set[str], inputs: int, samples: int
    ) -> AttackStage:
        """Return the stage of a call. `inputs` is a digest of its samples, in whatever order.

        Of the `others`, only those that are `eligible` may be settings.
        """
        values = {**others, **arguments}
        self._eligible |= eligible | arguments.keys()
        self.settings |= {name for name, value in arguments.items() if type(value) is not int}
        changed = _changed(values, self._last_values)
        if inputs == self._last_inputs:
            self.settings |= (changed & self._eligible) - self._counters
        elif inputs in self._values_by_inputs:
            since_last_visit = _changed(values, self._values_by_inputs[inputs])
            self.settings |= (since_last_visit & self._eligible) - self._counters
        else:
            self.settings |= {name for name in changed - self._counters if self._lasted[name] > 1}
            self._counters |= changed - self.settings
        for name in arguments:
            if name in changed:
                self._lasted[name] = 0
            if samples >= _ENOUGH:
                self._lasted[name] += 1
        self._last_inputs = inputs
        self._last_values = values
        if inputs in self._values_by_inputs or len(self._values_by_inputs) < _REMEMBERED:
            self._values_by_inputs[inputs] = values
        for stage in self._stages:
            if all(stage.values.get(name) == values.get(name) for name in self.settings):
                return stage
        self._stages.append(AttackStage(len(self._stages), values))
        return self._stages[-1]


def _changed(values: Values, before: Values) -> set[str]:
    return {name for name in values.keys() & before.keys() if values[name] != before[name]}
