"""Compares what the bytecode says a function writes with what it writes when it runs."""

import copy
import heapq
import random
import types

import numpy as np
import pytest

from ioaf_adapters.core.bytecode.writes import writes_of


def state():
    return types.SimpleNamespace(
        log=[3, 1, 2], bank=np.zeros((2, 2)), table={"key": [0]}, count=0, other=[5]
    )


def push(items):
    items.append(1)


def table_of(owner):
    return owner.table


def appends(s):
    s.log.append(len(s.other) + s.bank[0, 0])


def assigns_an_item(s):
    s.table["new"] = len(s.other)


def adds_in_place(s):
    s.bank[0, 1:] += s.other[0]
    s.count += 1


def deletes_a_slice(s):
    del s.log[: len(s.other)]


def goes_through_a_variable(s):
    chosen = s.log if s.other else None
    chosen.pop()


def goes_through_a_loop(s):
    for _, values in s.table.items():
        values.append(sum(s.other))


def goes_through_a_comprehension(s):
    return [values.pop() for values in s.table.values() if s.other]


def goes_through_an_argument(s):
    push(
        s.log,
    )
    return max(s.other)


def goes_through_a_result(s):
    table_of(s)["key"].clear()
    return s.other[0]


def calls_a_native_function(s):
    heapq.heappush(s.log, 0)
    np.copyto(s.bank, 1)
    return random.choice(s.other)


def passes_out(s):
    np.add(1, 1, out=s.bank)


def writes_in_a_handler(s):
    try:
        with np.errstate():
            s.table["absent"]
    except KeyError:
        s.log += [1]
    finally:
        first, _ = s.bank, 0
        first.fill(2)


def writes_to_copies_alone(s):
    doubled = s.bank * 2
    doubled += s.bank
    doubled[0] = s.other[0]
    rows = []
    rows.append(s.log)
    copy.deepcopy(s.table).clear()


FUNCTIONS = [
    appends,
    assigns_an_item,
    adds_in_place,
    deletes_a_slice,
    goes_through_a_variable,
    goes_through_a_loop,
    goes_through_a_comprehension,
    goes_through_an_argument,
    goes_through_a_result,
    calls_a_native_function,
    passes_out,
    writes_in_a_handler,
    writes_to_copies_alone,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_names_that_count_as_written_are_those_that_change(function):
    before = vars(state())
    after = state()
    function(after)
    changed = {name for name in before if repr(before[name]) != repr(vars(after)[name])}
    writes = writes_of(code.__code__ for code in (function, push, table_of))
    named = {reference.name for reference in writes.written} | writes.assigned
    assert named & set(before) == changed
