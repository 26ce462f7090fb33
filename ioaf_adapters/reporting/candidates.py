"""This module finds the few groups that an evaluation may belong to, among thousands.

`proofs`, `same_samples` and `shards` each put an evaluation into the first group that it fits. To
try every group would take quadratic time, so they first rule out most groups with the indices
here. An index never rules out a group that fits, and the caller tests the groups that are left.

Groups are known by their numbers. A set of them is an integer with a bit for each number, so that
one operation rules out any number of groups.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from .data import Evaluation

GroupSet = int

_INDEXED_VALUES = 32  # So many of a group's values tell it from others, and take little memory.
_BIN_WIDTH = 1.01  # A bin is this many tolerances wide, which leaves room for rounding.


def only(number: int) -> GroupSet:
    """Return the set that has this one group."""
    return 1 << number


def all_groups(count: int) -> GroupSet:
    """Return the set of the first `count` groups."""
    return only(count) - 1


def numbers_in(groups: GroupSet) -> Iterator[int]:
    """Yield the number of each group in the set, the lowest first."""
    while groups:
        lowest_bit = groups & -groups
        yield lowest_bit.bit_length() - 1
        groups ^= lowest_bit


def largest_magnitude(values: Iterable[Any]) -> float:
    """Return the largest absolute value among those that are not None, or else 0."""
    return max(map(abs, filter(None, values)), default=0)


class SettingsIndex:
    """This rules out the groups whose model is known to be set differently from an evaluation's.

    Only the `model_settings` from one attack library can be compared.
    """

    def __init__(self) -> None:
        self._by_library: defaultdict[str, GroupSet] = defaultdict(int)
        self._by_settings: defaultdict[tuple[str, str], GroupSet] = defaultdict(int)

    def add(self, number: int, evaluation: Evaluation) -> None:
        """Note that the evaluation has joined this group."""
        if evaluation.model_settings:
            self._by_library[evaluation.library] |= only(number)
            self._by_settings[evaluation.library, evaluation.model_settings] |= only(number)

    def narrow(self, groups: GroupSet, evaluation: Evaluation) -> GroupSet:
        """Return those of the groups that have the evaluation's settings, or none that we know."""
        if not evaluation.model_settings:
            return groups
        same = self._by_settings[evaluation.library, evaluation.model_settings]
        unknown = ~self._by_library[evaluation.library]
        return groups & (same | unknown)


class ValueIndex:
    """This rules out groups that have another value under some name, such as a sample's margin.

    Two values within the `tolerance` never rule a group out, since they fall into the same bin or
    into neighbouring ones.
    """

    def __init__(self, tolerance: float) -> None:
        self._bin_width = _BIN_WIDTH * tolerance or 1
        self._by_name: defaultdict[Hashable, GroupSet] = defaultdict(int)
        self._by_bin: defaultdict[tuple[Hashable, float], GroupSet] = defaultdict(int)

    def add(self, number: int, values: Mapping[Any, float]) -> None:
        """Note the first of a group's values. If any of those changes, add them again."""
        group = only(number)
        for name, value in islice(values.items(), _INDEXED_VALUES):
            self._by_name[name] |= group
            self._by_bin[name, value // self._bin_width] |= group

    def narrow(self, groups: GroupSet, values: Mapping[Any, float]) -> GroupSet:
        """Return the groups, less some of those that differ from one of these values."""
        for name, value in values.items():
            if groups.bit_count() <= 1:  # To test one group is cheaper than to go on.
                break
            if name not in self._by_name:
                continue
            middle = value // self._bin_width
            near = 0
            for neighbour in (middle - 1, middle, middle + 1):
                near |= self._by_bin.get((name, neighbour), 0)
            groups &= near | ~self._by_name[name]
        return groups
