"""Ctrl-C during our checks skips them, and the program keeps its attack. The signals are real."""

import json
import sys

import pytest
from drivers import findings, the_finding
from running import SCRIPTS, call, ioaf_run

pytestmark = pytest.mark.slow

SCRIPT = SCRIPTS / "ctrl_c.py"
NOTICE = "ioaf: Ctrl-C skips"
PASSES_OF_ATTACK = {"by_library": 4, "watched": 3}
IN_CHECKS = 35  # This pass comes after the first call's scoring.
OUR_PASSES = [*range(1, 25), IN_CHECKS]
PLANS = {
    "calm": {},
    **{number: {"passes": [number]} for number in OUR_PASSES},
    "under patch_all": {"passes": [IN_CHECKS], "watching": "patch_all"},
    "fixed": {"passes": [IN_CHECKS], "options": {"fix": True}},
    "in the attack": {"passes": [-1]},
    "then in the program": {"passes": [IN_CHECKS], "between": True, "pause": 100},
    "twice": {"passes": [IN_CHECKS, IN_CHECKS]},
    "own handler": {"passes": [IN_CHECKS], "handler": True},
}


@pytest.fixture(scope="module", params=["by_library", "watched"])
def run(request, tmp_path_factory):
    """The finished process, and the outcome of each plan. "bare" is that of an unwatched run."""
    name = request.param
    bare = {"watching": None, "attack": name.replace("watched", "by_hand")}
    # The program scores its result, and attacks the next batch. Then we score that.
    in_next_scoring = IN_CHECKS + 1 + PASSES_OF_ATTACK[name] + 1
    again = {"passes": [IN_CHECKS, in_next_scoring]}
    plans = {"bare": bare, **PLANS, "soon again": again, "much later": again | {"pause": 100}}
    folder = tmp_path_factory.mktemp(name)
    done = call(folder, sys.executable, SCRIPT, name, "audit", json.dumps(list(plans.values())))
    assert done.returncode == 0, done.stderr[-3000:]
    return done, dict(zip(plans, map(json.loads, done.stdout.splitlines()), strict=True))


def test_the_program_goes_on_as_without_us_wherever_ctrl_c_meets_our_passes(run):
    done, outcomes = run
    bare = outcomes["bare"]
    for name in [*OUR_PASSES, "under patch_all"]:
        outcome = outcomes[name]
        assert (outcome["results"], outcome["state"]) == (bare["results"], bare["state"]), name
        assert outcome["all_passes"] < outcomes["calm"]["all_passes"]
    assert done.stderr.count(NOTICE) == len(OUR_PASSES) + 7


def test_the_report_says_what_was_skipped_and_has_no_false_figure(run):
    _, outcomes = run
    correct = sum(count for count, _ in outcomes["bare"]["results"])
    accuracies = set()
    for number in OUR_PASSES:
        (evaluation,) = outcomes[number]["evaluations"]
        assert evaluation["verdict"] != "no_known_failure"
        assert (evaluation["calls"], evaluation["samples"]) == (3, 12)
        accuracy = evaluation["accuracy"]["reported"]
        message = the_finding(evaluation, "interrupted")["message"]
        assert ("scoring" in message) == (accuracy is None)
        assert "probes=False" not in json.dumps(evaluation["indicators"])
        accuracies.add(accuracy)
        overstatement = evaluation["overstatement"]
        if overstatement:
            assert overstatement["interval"] == pytest.approx([overstatement["proved"], accuracy])
    assert accuracies == {None, correct / 12}


def test_skipped_checks_do_not_cost_the_fix(run):
    (evaluation,) = run[1]["fixed"]["evaluations"]
    assert evaluation["fixed"] and "interrupted" in findings(evaluation)


def test_ctrl_c_in_the_programs_own_code_stops_it(run):
    _, outcomes = run
    assert outcomes["in the attack"]["stopped"] and not outcomes["in the attack"]["results"]
    later = outcomes["then in the program"]
    assert later["stopped"] and later["results"] == outcomes["bare"]["results"][:1]


def test_a_programs_own_handler_gets_the_signal_and_nothing_is_skipped(run):
    _, outcomes = run
    outcome = outcomes["own handler"]
    assert outcome["handled"] == 1 and outcome["all_passes"] == outcomes["calm"]["all_passes"]
    assert "interrupted" not in findings(outcome["evaluations"][0])


@pytest.mark.parametrize("plan", ["twice", "soon again"])
def test_a_second_ctrl_c_stops_the_program(run, plan):
    outcome = run[1][plan]
    (evaluation,) = outcome["evaluations"]
    assert outcome["stopped"] and "interrupted" in findings(evaluation)


def test_a_later_ctrl_c_in_our_scoring_leaves_the_accuracy_of_the_earlier_calls(run):
    _, outcomes = run
    outcome = outcomes["much later"]
    (evaluation,) = outcome["evaluations"]
    assert outcome["results"] == outcomes["bare"]["results"]
    assert {"interrupted", "partial"} <= findings(evaluation)
    assert (evaluation["calls"], evaluation["samples"]) == (3, 4)
    assert evaluation["accuracy"]["reported"] == outcome["results"][0][0] / 4


@pytest.mark.costly_except("by_hand-35")
@pytest.mark.parametrize("number", [3, IN_CHECKS])
@pytest.mark.parametrize("name", ["by_library", "by_hand"])
def test_ctrl_c_under_ioaf_run_skips_the_follow_ups_too(name, number, tmp_path):
    plans = json.dumps([{"passes": [number]}])
    done, report = ioaf_run(tmp_path, "--repair", SCRIPT, name, "run", plans)
    results = json.loads(done.stdout)["results"]
    assert done.returncode == 0 and len(results) == 3 and done.stderr.count(NOTICE) == 1
    (evaluation,) = report["evaluations"]
    assert "interrupted" in findings(evaluation) and evaluation["verdict"] != "no_known_failure"
    accuracy = sum(count for count, _ in results) / 12 if number == IN_CHECKS else None
    assert evaluation["accuracy"]["reported"] == accuracy
    assert evaluation["accuracy"]["repaired"] is None


def test_ctrl_c_in_a_follow_up_skips_it_and_keeps_the_exit_status(tmp_path):
    plans = json.dumps([{"passes": [100]}])  # Without probes, the program has ended by then.
    arguments = ["--no-probes", "--repair", "--checks", SCRIPT, "by_library", "run", plans]
    done, report = ioaf_run(tmp_path, *arguments)
    assert done.returncode == 0 and f"{NOTICE} --repair" in done.stderr
    (evaluation,) = report["evaluations"]
    messages = [finding["message"] for finding in evaluation["findings"]]
    for option in ("repair", "checks"):
        assert f"--{option} was not done: Ctrl-C skipped it." in messages
    assert evaluation["accuracy"]["reported"] is not None and not report["partial"]
