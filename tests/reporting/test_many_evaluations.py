"""The work on a report grows linearly with its evaluations, and the shortcuts lose nothing."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from many_evaluations import STUDIES, evaluation, evaluations_of, operations

import ioaf_adapters as ioaf
from ioaf_adapters.reporting.candidates import ValueIndex, all_groups, numbers_in

PACKAGE = str(Path(ioaf.__file__).parent)
SAMPLES = 6
COUNTS = (30, 60, 90)  # A view gives its first 30 evaluations more room than the others.


def executed_lines(operation):
    """Return how many of the package's lines the operation runs. Each turn of a loop counts."""
    lines = 0

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line

    def trace_package(frame, event, argument):
        return count_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    earlier_trace = sys.gettrace()
    sys.settrace(trace_package)
    try:
        operation()
    finally:
        sys.settrace(earlier_trace)
    return lines


@pytest.mark.slow
@pytest.mark.costly_except("values", "seeds", "shards")
@pytest.mark.parametrize("study", STUDIES)
def test_later_evaluations_take_no_more_work_than_earlier_ones(study, tmp_path):
    lines_by_operation = {}
    for count in COUNTS:
        for name, operation in operations(evaluations_of(study, count, SAMPLES), tmp_path).items():
            lines_by_operation.setdefault(name, []).append(executed_lines(operation))
    if study == "models with their own attacks":  # Its CSV has a row and a column for each.
        del lines_by_operation["CSV"]
    growth = {
        name: (large - medium) / (medium - small)
        for name, (small, medium, large) in lines_by_operation.items()
    }
    # Linear work gives 1, and quadratic work 5/3. Columns of attacks fill their grids unevenly.
    most_growth = 1.25 if "attacks" in study else 1.05
    assert {name: ratio for name, ratio in growth.items() if ratio > most_growth} == {}


@pytest.mark.parametrize("tolerance", [0, 0.1, 1])
def test_the_index_keeps_every_group_within_the_tolerance(tolerance):
    draws = random.Random(0)

    def some_values():
        return {name: draws.randint(-15, 15) / 10 for name in draws.sample("abc", 2)}

    groups = [some_values() for _ in range(200)]
    index = ValueIndex(tolerance)
    for number, values in enumerate(groups):
        index.add(number, values)
    for values in groups:
        kept = set(numbers_in(index.narrow(all_groups(len(groups)), values)))
        for number, others in enumerate(groups):
            distance = max(abs(values[name] - others[name]) for name in values.keys() & others)
            assert number in kept or distance > tolerance


def test_a_sweep_in_any_order_gets_the_examples_of_every_smaller_ball():
    sweep = evaluations_of("values of eps", 30, 40)
    random.Random(0).shuffle(sweep)
    report = ioaf.Report(sweep)
    worst_by_eps = {case["eps"]: case["accuracy"] for case in report.worst_case()}
    for judged in report.evaluations:
        results = [other.records["best_point"] for other in sweep if other.eps <= judged.eps]
        accuracy = sum(map(min, zip(*results, strict=True))) / judged.samples
        proved = judged.overstatement.proved if judged.overstatement else 0
        assert judged.accuracy.reported - proved == pytest.approx(accuracy)
        assert worst_by_eps[round(judged.eps, 6)] == pytest.approx(accuracy)


def test_an_evaluations_own_example_does_not_hide_a_weaker_one_of_another():
    def with_results(**columns):
        made_up = evaluation(1)
        return replace(made_up, records=made_up.records | columns)

    countered = with_results(best_point=[1.0], counter_attack=[0.0], repaired=[0.0])
    other = with_results(best_point=[0.25])
    judged = ioaf.Report([countered, other]).evaluations
    assert [attack.records["other_attacks"] for attack in judged] == [[0.25], [0.0]]
