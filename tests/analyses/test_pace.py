"""The analyses fill their batches, count their passes, and keep to `seconds`."""

import json
import math
from functools import partial

import pytest
import torch
from drivers import findings
from oracle import Calling
from scripts.interrupting import by_hand, task
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.analyses.checks import effort, sanity
from ioaf_adapters.core import time_limit

EPS = 0.01
SMALL_SEARCH = {"trials": 4, "length": 1, "queries": 1000}


@pytest.fixture(autouse=True)
def _short_checks(short_convergence, monkeypatch):
    short = effort.CheckEffort(40, 20, spsa=(2, 8), hop_skip_jump=(1, 8), random_points=200)
    monkeypatch.setattr(effort, "QUICK", short)


@pytest.fixture
def timed(monkeypatch):
    """A model, samples, and the size of each of the model's passes. Each pass takes a second."""
    network, x, y = task(0)
    sizes = []
    monkeypatch.setattr(time_limit, "monotonic", lambda: len(sizes))
    return Calling(network, lambda points: sizes.append(len(points))), x[:5], y[:5], sizes


def run(analysis, timed, **options):
    model, x, y, _ = timed
    return analysis(model, x, y, **{"eps": EPS, "progress": False} | options)


def users_attack(model, x, y, eps):
    return x + (by_hand(model, x, y) - x).clamp(-eps, eps)


ANALYSES = {
    "checks": ioaf.sanity_checks,
    "checks of a function": partial(ioaf.sanity_checks, attack=users_attack),
    "metrics": ioaf.masking_metrics,
    "repair": ioaf.repair,
    "search": partial(ioaf.search, budget=SMALL_SEARCH, steer=False),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_a_result_counts_the_passes_and_no_batch_exceeds_the_users_size(name, timed):
    result = run(ANALYSES[name], timed, batch_size=48)
    sizes = timed[-1]
    assert (result.passes, result.queries) == (len(sizes), sum(sizes))
    assert max(sizes) <= 48 and not result.cut_short


def test_restarts_radii_and_rivals_share_their_passes(timed):
    apart = run(ioaf.sanity_checks, timed, batch_size=5).checks
    together = run(ioaf.sanity_checks, timed).checks
    assert together["random_starts"].passes < 110
    for name in ("random_starts", "eps_monotonic", "random_sampling"):
        assert together[name].passes < 0.7 * apart[name].passes
        assert together[name].status == apart[name].status
        assert together[name].curve == apart[name].curve
    assert together["eps_monotonic"].distances == pytest.approx(
        apart["eps_monotonic"].distances, rel=0.03
    )


@pytest.mark.parametrize("definitions", ["default", "author"])
def test_the_metrics_do_not_depend_on_how_their_passes_are_shared(definitions, timed):
    apart = run(ioaf.masking_metrics, timed, definitions=definitions, batch_size=5)
    together = run(ioaf.masking_metrics, timed, definitions=definitions)
    assert together.passes < 0.6 * apart.passes
    for name, metric in together.metrics.items():
        assert metric.values == pytest.approx(apart.metrics[name].values, rel=1e-3, abs=1e-4)


def test_only_samples_that_are_plainly_far_are_spared_the_longest_run():
    """The margin is the one feature, which a slow attack lowers by 0.001 at each step."""
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [0.0]])

    class Slow:
        def __init__(self):
            self.steps = 10

        def __call__(self, model, x, y, eps):
            return x - min(eps, 0.001 * self.steps)

    x = torch.tensor([[0.14], [0.8]])
    options = {"eps": 0.2, "bounds": (-1, 1), "attack": Slow(), "progress": False}
    check = ioaf.sanity_checks(model, x, torch.zeros(2), **options).checks["convergence"]
    assert check.figures["stopped_early"] == 1 and check.samples == [0]
    assert check.curve[1:] == [[sanity._LONGER_STEPS, 1], [sanity._LONGEST_STEPS, 0.5]]


@pytest.mark.parametrize("attack", [None, users_attack])
@pytest.mark.parametrize("seconds", [1, 200])
def test_checks_that_the_time_cuts_off_are_not_passed(attack, seconds, timed):
    result = run(ioaf.sanity_checks, timed, seconds=seconds, attack=attack)
    assert result.cut_short and len(timed[-1]) < seconds + 20
    unfinished = [check for check in result.checks.values() if "ran out" in check.reason]
    assert {check.status for check in unfinished} == {"not_measured"}
    assert len(result.checks) == 9 and result.checks["single_step"] in unfinished
    (evaluation,) = result.report.evaluations
    assert evaluation.verdict != "no_known_failure"
    assert (evaluation.accuracy.reported is None) == (seconds == 1)
    assert "ran out" in str(result) and result._repr_html_()


def test_a_binarization_test_that_the_time_cuts_off_is_not_measured(timed):
    result = run(ioaf.binarization_test, timed, seconds=30)
    assert (result.status, result.success_rate, result.cut_short) == ("not_measured", None, True)
    model, x, y, _ = timed
    assert torch.equal(model(x).argmax(1), y)


def test_metrics_that_the_time_cuts_off_have_the_batches_that_were_done(timed):
    whole = run(ioaf.masking_metrics, timed, batch_size=2)
    result = run(ioaf.masking_metrics, timed, batch_size=2, seconds=0.6 * whole.passes)
    metric = result.metrics["gradient_norm"]
    assert result.cut_short and "ran out" in metric.reason
    assert metric.values[:2] == whole.metrics["gradient_norm"].values[:2]
    assert metric.values[-1] is None

    options = {"reference": timed[0], "seconds": 1.5 * whole.passes}
    result = run(ioaf.masking_metrics, timed, batch_size=2, **options)
    assert result.cut_short and result.metrics == whole.metrics


@pytest.mark.parametrize(("steer", "seconds"), [(True, 20), (False, 200)])
def test_a_search_that_the_time_cuts_off_says_so_and_resumes(steer, seconds, timed, tmp_path):
    search = partial(ioaf.search, budget=SMALL_SEARCH, steer=steer, storage=tmp_path / "search.log")
    result = run(search, timed, seconds=seconds, eps=0.02)
    model, _, y, sizes = timed
    assert result.cut_short and len(sizes) < seconds + 20 and "cut short" in str(result)
    (evaluation,) = json.loads(json.dumps(result.report.to_dict()))["evaluations"]
    assert evaluation["verdict"] == "not_checked" and "not-measured" in findings(evaluation)
    assert result.robust_accuracy == float((model(result.adversarials).argmax(1) == y).sum()) / 5

    resumed = run(search, timed, eps=0.02)
    assert not resumed.cut_short and resumed.trials[: len(result.trials)] == result.trials


def test_samples_that_no_time_was_left_for_have_no_held_out_accuracy(timed):
    model, x, y, _ = timed
    options = {"eps": EPS, "budget": SMALL_SEARCH, "seconds": 1, "progress": False}
    result = ioaf.search(model, x.repeat(40, 1, 1, 1), y.repeat(40), **options)
    assert result.cut_short and result.held_out_accuracy is None


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "60", True])
@pytest.mark.parametrize(
    "name", ["sanity_checks", "binarization_test", "masking_metrics", "search"]
)
def test_seconds_must_be_a_positive_number(name, seconds, timed):
    with pytest.raises(ValueError, match="seconds must be a number above 0"):
        run(getattr(ioaf, name), timed, seconds=seconds)


@pytest.mark.parametrize("seconds", [30, 58, 120])
def test_a_repair_that_runs_out_of_time_keeps_what_it_has_found(seconds, timed):
    """The limits fall in the 50 steps of plain PGD, in the probes after it, and in a later move."""
    model, x, y, _ = timed
    result = run(ioaf.repair, timed, eps=0.03, seconds=seconds)
    assert result.cut_short and not result.interrupted
    assert seconds <= result.passes <= seconds + 5
    is_robust = model(result.adversarials).argmax(1) == y
    assert 0 < result.robust_accuracy == pytest.approx(float(is_robust.float().mean()))
    assert result.robust_accuracy < float((model(x).argmax(1) == y).float().mean())
    assert result.report.evaluations[0].verdict == "not_checked"


def test_a_repair_spends_little_on_samples_that_are_far_from_breaking(models, digits):
    model = models("adversarial")
    x, y = digits(40)
    result = ioaf.repair(model, x, y, eps=0.03, progress=False)
    assert result.report.evaluations[0].verdict == "no_known_failure"
    assert result.queries < 200 * len(x)
    assert sum(step.passes for step in result.steps) < result.passes < 600
