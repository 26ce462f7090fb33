"""Our checks take few passes, in few batch sizes, and a descent does not wait for its device."""

import copy
import math
import weakref

import numpy as np
import oracle
import pytest
import torch
import torchattacks as ta
from oracle import Counter, broken
from second_device import DEVICE, SecondDevice
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.attacks import Problem, Surrogate, moves
from ioaf_adapters.attacks.surrogates import Landscape
from ioaf_adapters.core import Goal, Model, Threat


def evaluate(attack, x, y, batch_size, **options):
    with ioaf.audit(strict=True, **options) as run:
        points = torch.cat(list(map(attack, x.split(batch_size), y.split(batch_size))))
    (evaluation,) = run.report.evaluations
    return run.report, evaluation, points


@pytest.mark.costly_except("32-16-10-0.1", "100-100")
@pytest.mark.parametrize("eps", [0.1, 0.002])
@pytest.mark.parametrize(
    ("samples", "batch_size", "steps"),
    [(32, 16, 10), (100, 100, 5), (120, 8, 20), (300, 64, 2), (40, 1, 10)],
)
def test_a_sound_model_gets_80_passes_or_half_of_the_attacks(
    samples, batch_size, steps, eps, models, digits
):
    model = Counter(models("adversarial"))
    attack = ta.PGD(model, eps, eps / 4, steps)
    _, evaluation, _ = evaluate(attack, *digits(samples), batch_size)
    calls = math.ceil(samples / batch_size)
    assert evaluation.passes == steps * calls
    assert evaluation.own_passes == len(model.batches) - steps * calls
    assert evaluation.own_passes - 2 * calls <= max(80, steps * calls / 2)
    assert max(model.batches) == batch_size
    assert evaluation.overstatement.samples > 0


def test_the_batch_sizes_do_not_grow_with_the_calls(models, digits):
    model = Counter(models("standard"))
    evaluate(ta.PGD(model, 0.1, 0.05, 10), *digits(600), 12, thresholds={"query_floor": 9000})
    assert len(model.batches) > 50 * 12 + 100
    assert len(set(model.batches)) <= 8


def test_a_larger_floor_of_queries_brings_more_passes(models, digits):
    attack = ta.FGSM(models("adversarial"), 0.16)
    _, usual, _ = evaluate(attack, *digits(96), 12)
    _, larger, _ = evaluate(attack, *digits(96), 12, thresholds={"query_floor": 12_000})
    assert larger.own_passes > 2 * usual.own_passes
    assert larger.overstatement.proved > usual.overstatement.proved


@pytest.mark.parametrize("first", range(0, 80, 8))
def test_a_tiny_eps_is_not_taken_for_scores_that_saturate(first, models, digits):
    x, y = digits(first + 16)
    attack = ta.PGD(models("adversarial"), 0.002, 0.0005, 20)
    _, evaluation, _ = evaluate(attack, x[first:], y[first:], 8)
    assert "saturated-scores" not in evaluation.finding_codes


def linear_task(device):
    """Return 80 samples of a linear model, of which only rows 40 to 59 can be broken."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).eval().to(device)
    model[1].weight.data *= 10
    x = torch.rand(4000, 1, 8, 8, device=device) * 0.8 + 0.1
    y = model(x).argmax(1)
    is_robust = oracle.linear_robust(model[1], x, y, 0.02).bool()
    survives_weak_attack = ~broken(model, weak_attack(model)(x, y), y)
    robust = is_robust.nonzero()[:, 0]
    breakable = (~is_robust & survives_weak_attack).nonzero()[:, 0]
    rows = torch.cat([robust[:40], breakable[:20], robust[40:60]])
    return model, x[rows], y[rows]


def weak_attack(model):
    return ta.PGD(model, 0.02, 0.002, 2, random_start=False)


@pytest.mark.parametrize("query_floor", [3000, 6000])
def test_the_near_misses_of_a_late_call_are_attacked(query_floor, device, tmp_path):
    """Under the larger floor the second call is attacked, so the third waits for the fourth."""
    model, x, y = linear_task(device)
    report, evaluation, _ = evaluate(
        weak_attack(model), x, y, 20, thresholds={"query_floor": query_floor}
    )
    report.save_examples(tmp_path / "examples.npz")
    with np.load(tmp_path / "examples.npz") as file:
        rows = file["0/samples"]
        points = torch.from_numpy(file["0/points"]).to(x)
    assert len(rows) >= 5 and rows.min() >= 40 and rows.max() < 60
    assert oracle.valid(points, x[rows], 0.02, math.inf).all()
    assert broken(model, points, y[rows]).all()
    assert evaluation.overstatement.proved == len(rows) / 80


_BIASES = weakref.WeakKeyDictionary()


class WithBiasOfBatch(nn.Module):
    """Adds a bias that the program sets for each batch, in a place that no digest covers."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x):
        return self.model(x) + _BIASES[self]


def test_no_sample_is_attacked_under_the_settings_of_another_batch(device):
    """The last batch's bias would break every earlier sample whose label it does not favour."""
    linear, x, y = linear_task(device)
    is_robust = oracle.linear_robust(linear[1], x, y, 0.02).bool()
    x, y = x[is_robust], y[is_robust]
    model = WithBiasOfBatch(linear)
    attack = weak_attack(model)
    with ioaf.audit(strict=True) as run:
        for number, (inputs, labels) in enumerate(zip(x.split(15), y.split(15), strict=True)):
            _BIASES[model] = torch.zeros(10, device=device)
            if number == 3:
                _BIASES[model][0] = 1000
                labels = torch.zeros_like(labels)
            attack(inputs, labels)
    (evaluation,) = run.report.evaluations
    assert evaluation.accuracy.best_point == 1
    assert evaluation.overstatement.proved == 0


BALLS = {"Linf": (math.inf, 0.1), "L2": (2, 1.0), "L1": (1, 5.0), "L0": (0, 5)}


@pytest.mark.parametrize("norm", BALLS)
@pytest.mark.parametrize("move", [moves.FIRM_RIVAL, moves.SOFT_ODDS, moves.FINE_SEARCH])
def test_the_steps_of_our_attacks_read_nothing_back_from_the_device(move, norm):
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    x = torch.rand(6, 1, 4, 4)
    y = network(x).argmax(1)

    def reads(steps):
        with SecondDevice() as device, torch.no_grad():
            model = copy.deepcopy(network).to(DEVICE)
            high = torch.ones(1, 1, 1, 1).to(DEVICE)
            threat = Threat(x.to(DEVICE), *BALLS[norm], 0.0, high)
            problem = Problem(Model(model, model), threat, Goal(y.to(DEVICE)), seed=0)
            landscape = Landscape(Surrogate(problem, inset=True), True, 1.0, softens=True)
            batch = problem.batch(problem.all_rows).towards((y + 1) % 4)
            move.attack(landscape, steps)(batch)
            assert problem.model.passes >= steps
            return device.reads

    assert reads(20) == reads(3)
