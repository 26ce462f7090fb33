"""Accuracies on a random model come with their errors, and agree with the exact ones."""

import math
import statistics

import pytest
import torch
import torchattacks
from mixtures import Mixture, fooling

import ioaf_adapters as ioaf
from ioaf_adapters import zoo
from ioaf_adapters.analyses.evaluations import with_repair
from ioaf_adapters.core import BestPoints, Goal, Judge, Model, Threat, isolated, state_of
from ioaf_adapters.reporting.changes import between
from ioaf_adapters.reporting.verdicts import is_too_high, with_variances

QUICK = {"probes": False, "counter_attack": False, "fix": False, "strict": True}


@pytest.fixture(scope="module")
def samples():
    return lambda count, start=0: tuple(part[start : start + count] for part in zoo.mnist("test"))


def watched(model, x, y, *, seed=0, batch=None, steps=1, **options):
    """Return the report on an attack, and the points that the program got."""
    torch.manual_seed(seed)
    attack = torchattacks.PGD(model, eps=0.3, alpha=0.3, steps=steps)
    batches = zip(x.split(batch or len(x)), y.split(batch or len(x)), strict=True)
    with ioaf.audit(**QUICK | options) as run:
        points = torch.cat([attack(*part) for part in batches])
    return run.report, points


def assert_known(evaluation, name, exact, largest_error=0.0105):
    error = getattr(evaluation.standard_error, name)
    assert error <= largest_error
    assert getattr(evaluation.accuracy, name) == pytest.approx(exact, abs=3.5 * error + 1e-6)


@pytest.mark.slow
def test_each_seed_gets_other_draws_and_an_honest_error(samples):
    model = Mixture()
    x, y = samples(100)
    deviations = []
    for seed in range(8):
        report, points = watched(model, x, y, seed=seed)
        (evaluation,) = report.evaluations
        exact = model.exact_accuracy(points, y)
        assert_known(evaluation, "reported", exact)
        assert_known(evaluation, "clean", model.exact_accuracy(x, y))
        error = evaluation.standard_error.reported
        deviations.append((evaluation.accuracy.reported - exact) / error)
    assert 0.3 < statistics.stdev(deviations) < 2
    assert watched(model, x, y, seed=7)[0].evaluations[0].accuracy == evaluation.accuracy


def test_the_best_points_are_known_too(samples):
    model = Mixture()
    x, y = samples(100)
    report, points = watched(model, x, y, steps=4, fix=True)
    assert_known(report.evaluations[0], "best_point", model.exact_accuracy(points, y))


@pytest.mark.slow
@pytest.mark.parametrize("has_own_generator", [False, True])
def test_a_rare_draw_is_found_and_counted(samples, has_own_generator):
    x, y = samples(100)
    generator = torch.Generator() if has_own_generator else None
    model = Mixture(0.05, generator=generator)
    points = fooling(model.first, x, y)
    for seed in range(4):
        (evaluation,) = ioaf.check_examples(
            model, x, y, points, eps=0.3, seed=seed, progress=False
        ).report.evaluations
        assert evaluation.random_model
        assert_known(evaluation, "reported", model.exact_accuracy(points, y))


def test_independent_rows_and_later_calls_are_cheap(samples):
    x, y = samples(1000)
    (by_row,) = watched(Mixture(per_row=True), x, y, batch=250)[0].evaluations
    assert by_row.own_queries < 7 * 16 * len(x)  # Choosing takes three sets, and scoring three.
    (first_call,) = watched(Mixture(), x[:100], y[:100])[0].evaluations
    report, points = watched(Mixture(), x, y, batch=100)
    assert report.evaluations[0].own_queries < 4 * first_call.own_queries
    assert_known(report.evaluations[0], "reported", Mixture().exact_accuracy(points, y))


def test_a_cap_on_the_draws_shows_in_the_error(samples):
    model = Mixture()
    x, y = samples(100)
    report, points = watched(model, x, y, thresholds={"most_draws": 32})
    (evaluation,) = report.evaluations
    assert evaluation.own_queries < 200 * len(x)
    assert evaluation.standard_error.reported > 0.04
    assert_known(evaluation, "reported", model.exact_accuracy(points, y), largest_error=0.1)


def test_the_programs_streams_are_left_as_they_were(samples):
    x, y = samples(30)
    model = Mixture(generator=torch.Generator().manual_seed(1))
    torch.manual_seed(0)
    torchattacks.PGD(model, eps=0.3, alpha=0.3, steps=1)(x, y)
    expected = [torch.get_rng_state(), model.generator.get_state()]
    model.generator.manual_seed(1)
    watched(model, x, y)
    assert all(map(torch.equal, expected, [torch.get_rng_state(), model.generator.get_state()]))


def test_the_error_survives_joining_and_is_shown(samples, tmp_path):
    model = Mixture()
    shards = [watched(model, *samples(100, start))[0] for start in (0, 100)]
    errors = [shard.evaluations[0].standard_error.reported for shard in shards]
    ioaf.Report.combine(shards).save(tmp_path / "report.json")
    report = ioaf.Report.load(tmp_path / "report.json")
    (whole,) = report.evaluations
    assert whole.standard_error.reported == pytest.approx(math.hypot(*errors) / 2)
    shown = f"{whole.accuracy.reported:.1%} +/-{100 * whole.standard_error.reported:.1f}"
    assert all(shown in view for view in (str(report), report.to_html(), report.to_markdown()))
    assert "standard error" in report.to_paragraph()
    (deterministic,) = watched(model.first, *samples(20))[0].evaluations
    assert deterministic.standard_error is None


@pytest.mark.slow
def test_repair_and_search_know_their_accuracies(samples):
    model = Mixture()
    x, y = samples(40)
    results = [
        ioaf.repair(model, x, y, eps=0.05, budget=300, progress=False),
        ioaf.search(model, x, y, eps=0.05, budget={"length": 1, "trials": 2}, progress=False),
    ]
    for result in results:
        (evaluation,) = result.report.evaluations
        assert_known(evaluation, "repaired", model.exact_accuracy(result.adversarials, y), 0.016)
        assert_known(evaluation, "clean", model.exact_accuracy(x, y), 0.016)


@pytest.mark.slow
def test_breaking_the_other_network_is_no_gain(samples):
    model = Mixture()
    x, y = samples(200)
    start = fooling(model.first, x, y)
    other = fooling(model.second, x, y)
    both = start + other - x
    shares = [model.exact_shares(points, y) for points in (start, other, both)]
    kept = (shares[0] == 0.5) & (shares[1] == 0.5) & (shares[2] == 0)
    judge = Judge(Model(model, model), Threat(x[kept], math.inf, 0.3), Goal(y[kept]), draws=16)
    before = torch.full([int(kept.sum())], 0.5)

    def confirmed(points, seed):
        lucky = BestPoints(points[kept], -before, y[kept], torch.zeros_like(before))
        with isolated(state_of(model), seed):
            return judge.confirm_gains(lucky, start[kept], before)

    for seed in range(10):
        assert torch.equal(confirmed(other, seed), before)
        assert confirmed(both, seed).mean() < 0.1


@pytest.mark.parametrize(("fall", "is_real"), [(0.02, False), (0.1, True)])
def test_a_repair_must_gain_more_than_the_errors_allow(samples, fall, is_real):
    x, y = samples(1000)
    (evaluation,) = watched(Mixture(), x, y, batch=100)[0].evaluations
    robust = torch.tensor(evaluation.records["best_point"])
    robust *= 1 - fall / robust.mean()
    repaired = with_repair(evaluation, [], {"repaired": robust.tolist()}, remaining=[])
    repaired = with_variances(repaired, repaired=(0.01 * len(x)) ** 2)
    assert ("repaired" in repaired.finding_codes) is is_real
    assert is_too_high(repaired) is is_real


def test_shared_noise_is_no_change_between_two_reports(samples):
    model = Mixture()
    x, y = samples(100)
    points = fooling(model.first, x, y)
    reports = [
        ioaf.check_examples(model, x, y, points, eps=0.3, seed=seed, progress=False).report
        for seed in range(4)
    ]
    changes = [between(reports[0].evaluations, other.evaluations)[0] for other in reports[1:]]
    assert all(change.shift.old != change.shift.new for change in changes)
    assert all(change.shift.p > 0.001 for change in changes)


def test_a_detector_whose_draws_do_not_show_at_the_clean_inputs_is_random():
    def model(x):
        is_flagged = x + 0.02 * torch.randn_like(x) > 0.55
        return torch.cat([0.5 - x, x - 0.5, is_flagged * 2.0 - 1], 1)

    x = torch.tensor([[0.3]])
    result = ioaf.repair(model, x, [0], eps=0.3, reject=2, budget=2000, progress=False)
    assert result.report.evaluations[0].random_model
    with torch.no_grad():
        fooled = (model(result.adversarials.expand(4000, 1)).argmax(1) == 1).float().mean()
    assert result.robust_accuracy == pytest.approx(1 - float(fooled), abs=0.1)
