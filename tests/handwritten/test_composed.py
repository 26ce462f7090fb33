"""Loops that are composed at random get their own accuracy or none, whatever their names."""

import composing
import pytest
from running import by_pattern, ioaf_run

pytestmark = pytest.mark.slow

SEED, LOOPS, RENAMED = 1, 40, 10


def outcome(folder, count, names):
    text, loops = composing.script(SEED, count, names)
    done, report = ioaf_run(folder, "--no-probes", "script.py", script=text)
    seen = by_pattern(done, report, {name: lines for name, (_, lines) in loops.items()})
    return {name: (loops[name][0], *seen[name]) for name in loops}


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("composed"), LOOPS, 0)


def test_no_accuracy_is_wrong_and_no_gradient_vanishes(loops):
    for parts, printed, evaluations in loops.values():
        assert evaluations or parts["gradient"] == "none", parts
        for each in evaluations:
            if (reported := each["accuracy"]["reported"]) is None:
                assert each["verdict"] in ("not_checked", "invalid"), parts
            else:
                assert reported == pytest.approx(printed), parts


def test_most_are_measured_in_their_own_ball(loops):
    def is_measured(parts, _, evaluations):
        balls = [(each["eps"], each["accuracy"]["reported"] is None) for each in evaluations]
        return balls == [(pytest.approx(composing.bound(parts)), False)]

    assert sum(is_measured(*each) for each in loops.values()) >= 0.7 * LOOPS


def test_other_names_change_nothing(loops, tmp_path):
    def summary(evaluations):
        keys = ("norm", "eps", "samples", "accuracy", "verdict", "indicators")
        return [[each[key] for key in keys] for each in evaluations]

    for name, (parts, _, evaluations) in outcome(tmp_path, RENAMED, 1).items():
        assert summary(evaluations) == summary(loops[name][2]), parts
