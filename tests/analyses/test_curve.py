"""Robustness curves, against the exact distances of linear models."""

import csv
import io
import json
import math

import linear
import numpy as np
import oracle
import pytest
import torch
from flawed import Around
from reviewing import Reviewer
from scipy.optimize import linprog
from second_device import DEVICE, AsDefault, SecondDevice
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf
from ioaf_adapters.core import Model

ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1, "L0": 0}
LEVEL = 1 / 255


def curve_of(*arguments, **options):
    return ioaf.robustness_curve(*arguments, progress=False, **options)


def linear_task(samples=40, features=48, classes=6):
    """Many features lie on the edges of the box, as an image's do."""
    x = (1.4 * torch.rand(samples, features) - 0.2).clamp(0, 1)
    model = linear.layer(classes, x)
    return model, x, model(x).argmax(1)


def exact_distances(model, x, y, norm, bounds=(0, 1), mask=True):
    """Bisect on the most that any step within a radius gains on each other class."""
    lead, slopes = (values.double() for values in linear.leads(model, x, y))
    low, high = bounds or (-1e4, 1e4)
    up, down = (room.double() * mask for room in (high - x, x - low))
    if norm == "L2":
        return exact_l2_distances(lead, slopes, up, down, y)
    failed = torch.zeros(len(x), dtype=torch.float64)
    enough = failed + 1000
    for _ in range(50):
        middle = (failed + enough) / 2
        radii = middle.floor() if norm == "L0" else middle
        gain = linear.most(slopes, up, down, norm, radii[:, None])
        is_robust = linear.unbreakable(lead, gain, y)
        failed = middle.where(is_robust, failed)
        enough = enough.where(is_robust, middle)
    return enough.floor() if norm == "L0" else enough


def exact_l2_distances(lead, slopes, up, down, y):
    """The shortest step towards a class is a multiple of its slopes, clipped to the box."""
    low = torch.zeros_like(lead)
    high = low + 1000
    for _ in range(60):
        middle = (low + high) / 2
        steps = (middle[..., None] * slopes).clamp(-down[:, None], up[:, None])
        is_enough = (steps * slopes).sum(2) > lead
        low = low.where(is_enough, middle)
        high = middle.where(is_enough, high)
    return steps.norm(dim=2).where(high < 1000, math.inf).amin(1)


def assert_verified(curve, model, x, y):
    """Each distance is that of a point which fools the model, alone and in a batch."""
    points = curve.adversarials
    assert (model(points).argmax(1) != y).all()
    assert (torch.cat([model(point[None]) for point in points]).argmax(1) != y).all()
    lengths = (points - x).flatten(1).float().norm(ORDERS[curve.norm], dim=1)
    assert lengths.tolist() == pytest.approx(curve.distances.tolist(), rel=1e-5)


def verdict(curve):
    (evaluation,) = curve.report.evaluations
    return evaluation.verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "bounds"),
    [*((norm, (0, 1)) for norm in ORDERS), ("Linf", None), ("L2", None), ("L1", None)],
)
def test_each_distance_is_within_two_percent_of_the_closed_form(norm, bounds):
    model, x, y = linear_task()
    curve = curve_of(model, x, y, norm=norm, bounds=bounds)
    exact = exact_distances(model, x, y, norm, bounds)
    assert curve.distances.tolist() == pytest.approx(exact.tolist(), rel=0.02)
    assert_verified(curve, model, x, y)
    assert bounds is None or 0 <= curve.adversarials.min() <= curve.adversarials.max() <= 1
    assert curve.queries < 1000 * len(x) and curve.passes < 1000
    assert verdict(curve) == "no_known_failure"


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["Linf", "L1"])
def test_targeted_distances_are_those_of_a_linear_programme(norm):
    model, x, y = linear_task(60, 24, 4)
    targets = (y + 1) % 4
    curve = curve_of(model, x, y, norm=norm, targets=targets)
    assert torch.equal(model(curve.adversarials).argmax(1), targets)

    def exact(point, target):
        """The variables are the steps upwards, those downwards, and the distance."""
        slopes = (model.weight - model.weight[target]).numpy()
        leads = (model(point) - model(point)[target]).numpy()
        sizes = np.eye(48) if norm == "Linf" else np.ones((1, 48))
        rows = np.block([[slopes, -slopes, np.zeros((4, 1))], [sizes, -np.ones((len(sizes), 1))]])
        rooms = [(0, room) for room in [*(1 - point).tolist(), *point.tolist(), None]]
        return linprog([0] * 48 + [1], rows, [*-leads, *[0] * len(sizes)], bounds=rooms).fun

    assert curve.distances.tolist() == pytest.approx(list(map(exact, x, targets)), rel=0.02)


@pytest.mark.slow
@pytest.mark.costly_except("tags", "mask", "integer type", "subspace")
@pytest.mark.parametrize(
    "name",
    [
        "one probability",
        "tags",
        "detector",
        "mask",
        "integer type",
        "flags, L1",
        "further inputs",
        "subspace",
        "clipped manipulation",
        "flags added by a ReLU",
    ],
)
def test_the_curve_passes_through_the_exact_accuracy_of_other_tasks(name):
    task = linear.task(name)
    arguments = {"norm": "Linf"} | task.arguments
    eps = arguments.pop("eps")
    curve = curve_of(task.model, task.x, task.y, **arguments)
    is_within_eps = curve.distances <= eps
    assert not task.survives(curve.adversarials)[curve.distances.isfinite()].any()
    assert task.allows(curve.adversarials)[is_within_eps].all()
    assert not task.robust[is_within_eps].any()
    assert (curve.distances[~task.robust] <= 1.02 * eps).all()


def test_a_stated_margin_has_the_distances_of_a_regression():
    model = nn.Linear(20, 1)
    x = torch.randn(8, 20)
    y = model(x)[:, 0].detach()
    curve = curve_of(
        model, x, y, bounds=None, margin=lambda output, y: 0.5 - (output[:, 0] - y).abs()
    )
    exact = 0.5 / float(model.weight.detach().norm())
    assert curve.distances.tolist() == pytest.approx([exact] * 8, rel=0.02)


DEFENCES = {
    "rounding": {"before": lambda x: (x / LEVEL).round() * LEVEL},
    "saturation": {"after": lambda scores: (1000 * scores).softmax(1)},
    "a masked class": {"after": lambda scores: torch.cat([scores, 0 * scores[:, :1] - 1e9], 1)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFENCES)
def test_a_defence_that_hides_the_gradient_does_not_move_the_curve(name):
    twin, x, _ = linear_task(12)
    x = (x / LEVEL).round() * LEVEL
    y = twin(x).argmax(1)
    model = Around(twin, **DEFENCES[name])
    curve = curve_of(model, x, y, norm="Linf")
    exact = exact_distances(twin, x, y, "Linf").tolist()
    assert curve.distances.tolist() == pytest.approx(exact, rel=0.02, abs=LEVEL)
    assert_verified(curve, model, x, y)


@pytest.mark.slow
def test_the_points_of_a_random_model_succeed_on_most_fresh_draws():
    twin, x, y = linear_task(12, classes=2)
    spread = 0.02
    model = Around(twin, before=lambda x: x + spread * torch.randn_like(x))
    curve = curve_of(model, x, y, bounds=None)
    excess = curve.distances - exact_distances(twin, x, y, "L2", None)
    assert excess.abs().max() < 1.5 * spread
    draws = [model(curve.adversarials).argmax(1) != y for _ in range(400)]
    assert (torch.stack(draws).float().mean(0)[curve.distances > 0] > 0.5).all()
    assert verdict(curve) == "not_checked"


@pytest.mark.slow
def test_the_points_of_a_trained_network_outlast_coarser_arithmetic(models, digits):
    model = models("standard")
    x, y = digits(8)
    curve = curve_of(model, x, y, budget=300)
    assert_verified(curve, model, x, y)
    scores = model(curve.adversarials)
    lead = scores.amax(1) - scores.gather(1, y[:, None])[:, 0]
    assert (lead > 1e-3 * scores.abs().amax(1)).all()
    assert curve.queries <= 300 * len(x)


def test_the_result_has_accuracies_exports_and_a_stored_report(tmp_path):
    model, x, y = linear_task(10, 12, 2)
    y[0] = 1 - y[0]
    mask = torch.ones_like(x, dtype=torch.bool)
    mask[1] = False
    loader = DataLoader(TensorDataset(x, y), batch_size=4)
    curve = curve_of(model, loader, mask=mask, budget=300)
    assert curve.distances[:2].tolist() == [0, math.inf]
    assert torch.equal(curve.adversarials[:2], x[:2])
    nearest = float(curve.distances[2:].min())
    assert curve.accuracy(0) == 0.9 and curve.accuracy(math.inf) == 0.1
    assert curve.accuracy([0.999 * nearest, nearest]).tolist() == [0.9, 0.8]
    assert curve.accuracy(torch.zeros(2, 3)).shape == (2, 3)
    with pytest.raises(ValueError, match="0 or more"):
        curve.accuracy(-1)
    with pytest.raises(TypeError, match="must be a number"):
        curve.accuracy("8/255")

    plain = json.loads(json.dumps(curve.to_dict(), allow_nan=False))
    assert plain["distances"][:2] == [0, None] and plain["norm"] == "L2"
    assert "median" in str(curve) and "<svg" in curve._repr_html_()
    assert f"{nearest},80.0" in curve.to_csv()
    assert "addplot" in curve.to_latex() and "<svg" in curve.to_svg()
    curve.report.save(tmp_path / "report.json")
    (evaluation,) = ioaf.Report.load(tmp_path / "report.json").evaluations
    assert evaluation.records["distance"] == plain["distances"]
    assert (evaluation.verdict, evaluation.eps) == ("not_checked", None)


def test_the_examples_count_against_a_weak_attack_at_its_eps():
    model, x, y = linear_task(20)
    exact = exact_distances(model, x, y, "Linf").sort().values
    eps = float(exact[9:11].mean())
    with ioaf.audit() as run:
        ioaf.check_examples(model, x, y, x.clone(), eps=eps, progress=False)
        curve = curve_of(model, x, y, norm="Linf", budget=300)
    given, _ = run.report.evaluations
    is_beaten = [share == 0 for share in given.records["other_attacks"]]
    assert is_beaten == (curve.distances <= eps).tolist()
    assert sum(is_beaten) >= 9


def test_ctrl_c_returns_what_was_found_and_no_passing_verdict(monkeypatch):
    model, x, y = linear_task(10)
    count = Model.count

    def count_and_interrupt(self, rows):
        count(self, rows)
        if self.passes == 45:  # This is within the first descent.
            raise KeyboardInterrupt

    monkeypatch.setattr(Model, "count", count_and_interrupt)
    curve = curve_of(model, x, y)
    assert curve.interrupted and verdict(curve) == "not_checked"
    assert_verified(curve, model, x, y)


@pytest.mark.parametrize("limit", [{"seconds": 1e-6}, {"budget": 0}, {"budget": 40}])
def test_a_search_that_is_cut_short_is_not_checked(limit):
    model, x, y = linear_task(10)
    curve = curve_of(model, x, y, **limit)
    assert verdict(curve) == "not_checked" and curve.cut_short == ("seconds" in limit)
    is_broken = oracle.broken(model, curve.adversarials, y)
    assert torch.equal(is_broken, curve.distances.isfinite())


@pytest.mark.slow
def test_a_model_with_no_gradient_is_searched_and_not_checked():
    twin, x, y = linear_task(8, 12, 3)
    weight, bias = twin.weight.numpy(), twin.bias.numpy()

    def model(points):
        return torch.from_numpy(points.detach().numpy() @ weight.T + bias)

    curve = curve_of(model, x, y, norm="Linf")
    assert_verified(curve, model, x, y)
    assert curve.distances.mean() < 1.1 * exact_distances(twin, x, y, "Linf").mean()
    assert verdict(curve) == "not_checked"


def test_tasks_without_a_distance_for_each_sample_are_refused():
    images = torch.rand(4, 3, 8, 8)
    with pytest.raises(ValueError, match="robustness_curve does not take a segmentation"):
        curve_of(nn.Conv2d(3, 4, 1), images, torch.randint(4, (4, 8, 8)))
    model, x, y = linear_task(16)
    with pytest.raises(ValueError, match="depend on the others in its batch"):
        curve_of(lambda points: model(points - points.mean(0)), x, y)
    with pytest.raises(ValueError, match="budget must be"):
        curve_of(model, x, y, budget=-1)


@pytest.mark.slow
@pytest.mark.costly_except("L1-host")
@pytest.mark.parametrize("samples_on", ["host", "device"])
@pytest.mark.parametrize("case", [*ORDERS, "random", "no gradient"])
def test_the_model_may_be_on_another_device(case, samples_on):
    twin, x, y = linear_task(3, 8, 3)
    norm = case if case in ORDERS else "L2"
    exact = exact_distances(twin, x, y, norm)
    changes = {
        "random": {"before": lambda x: x + 1e-3 * torch.randn_like(x)},
        "no gradient": {"after": lambda scores: torch.tensor(scores.tolist(), device=DEVICE)},
    }
    with SecondDevice():
        model = Around(twin, **changes.get(case, {})).to(DEVICE)
        if samples_on == "device":
            x, y = x.to(DEVICE), y.to(DEVICE)
        with AsDefault():
            curve = curve_of(model, x, y, norm=norm, budget=200 if case in ORDERS else 800)
        assert curve.adversarials.device == x.device
        distances = curve.distances.tolist()
    assert distances == pytest.approx(exact.tolist(), rel=0.02 if case in ORDERS else 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["L2", "L0"])
def test_a_reviewer_can_confirm_a_curve_on_its_model_only(norm, models, digits, tmp_path, capsys):
    reviewer = Reviewer(tmp_path, capsys)
    x, y = digits(6)
    curve = curve_of(models("standard"), x, y, norm=norm, budget=200)
    curve.report.save_proof(reviewer.proof)
    assert reviewer.verify(models("standard"), x, y, "--batch-size", 1).status == 0
    assert reviewer.verify(models("adversarial"), x, y).status == 1


def test_the_export_counts_a_rejected_input_as_the_curve_does():
    task = linear.task("detector")
    reject = task.arguments["reject"]
    curve = ioaf.robustness_curve(
        task.model, task.x, task.y, norm="Linf", reject=reject, budget=200
    )
    is_rejected = reject(task.model(task.x)) > 0
    assert is_rejected.any() and (curve.distances[is_rejected] > 0).all()
    assert f"clean accuracy is {oracle.share(~is_rejected):.1%}" in " ".join(str(curve).split())
    for row in csv.DictReader(io.StringIO(curve.to_csv())):
        expected = 100 * curve.accuracy(float(row["eps"]))
        assert float(row["accuracy"]) == pytest.approx(expected, abs=1e-3)
