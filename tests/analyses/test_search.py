"""The search for adaptive attacks."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import awkward
import numpy as np
import oracle
import pytest
import torch
from oracle import broken, share
from second_device import DEVICE, SecondDevice
from test_repair import Apply
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters import adaptive
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.analyses.search import backbones
from ioaf_adapters.analyses.search.losses import AIMS, FORMULAS, LossChoice
from ioaf_adapters.analyses.search.stage import Stage

FORMATS = Path(__file__).parents[1] / "formats"
THREAT = {"eps": 0.25, "norm": "Linf", "bounds": [0, 1], "reject": None, "seed": 0}
SMALL = {"trials": 3, "length": 1, "samples": 4, "queries": 600}
BRIEF = {
    "PGD": {"step": 20, "rel_stepsize": 0.2},
    "APGD": {"n_iter": 20, "rho": 0.75},
    "FAB": {"n_iter": 10, "eta": 1.05, "beta": 0.9},
    "Square": {"n_queries": 300, "p_init": 0.5},
    "NES": {"step": 30, "rel_stepsize": 0.2, "n_samples": 100},
    "Descent": {"steps": 20, "first": 2.0},
    "RandomSearch": {"queries": 300, "first": 0.5},
    "C&W": {
        "confidence": 0.0,
        "max_iter": 20,
        "learning_rate": 0.3,
        "binary_search_steps": 1,
        "max_halving": 5,
        "max_doubling": 5,
    },
}


def alone(stage, model, x, y, **threat):
    attack = AdaptiveAttack(THREAT | threat, False, (), (stage,))
    return attack.run(model, x, y, progress=False)


@pytest.mark.parametrize("name", list(backbones.BACKBONES))
@pytest.mark.slow
def test_each_backbone_breaks_every_sample_within_the_ball(name, models, digits):
    model = models("standard")
    x, y = digits(4)
    x = 0.1 + 0.8 * x  # C&W works in tanh space, where it can hardly move a pixel that is 0 or 1
    assert not broken(model, x, y).any()
    loss = LossChoice("hinge", "difference" if name == "DeepFool" else "untargeted", 2)
    result = alone(Stage(name, BRIEF.get(name, {}), loss, seconds=60), model, x, y, eps=0.4)
    assert result.robust_accuracy == 0 and broken(model, result.adversarials, y).all()
    assert oracle.valid(result.adversarials, x, 0.4).all()


def test_arts_attack_works_on_a_device_that_art_does_not_know():
    model, x, y = awkward.built()
    stage = Stage("C&W", BRIEF["C&W"], LossChoice("hinge", "untargeted", 1), seconds=60)
    with SecondDevice():
        given = (argument.to(DEVICE) for argument in (model, x[:2], y[:2]))
        assert alone(stage, *given, eps=0.3).robust_accuracy == 0


@pytest.mark.parametrize("formula", FORMULAS)
def test_each_loss_points_the_right_way(formula, models, digits):
    for aim in AIMS:
        for probabilities in (False, True):
            stage = Stage("PGD", BRIEF["PGD"], LossChoice(formula, aim, 1, probabilities))
            assert alone(stage, models("standard"), *digits(8)).robust_accuracy < 0.7, stage


def test_the_robust_error_leaves_out_what_the_detector_rejects(models, digits):
    model = models("dnr")
    x, y = digits(40)
    result = alone(Stage("PGD", BRIEF["PGD"]), model, x, y, eps=0.1, reject=10)
    labels = torch.stack([model(points).argmax(1) for points in (x, result.adversarials)])
    wrong = ((labels != y) & (labels != 10)).any(0)
    accepted = (labels != 10).any(0)
    assert result.robust_error == pytest.approx(float(wrong.sum() / accepted.sum()))


@pytest.fixture
def two_backbones():
    every = dict(backbones.BACKBONES)
    for name in every.keys() - {"APGD", "Descent"}:
        del backbones.BACKBONES[name]
    yield
    backbones.BACKBONES.clear()
    backbones.BACKBONES.update(every)  # in their order, which a stored search's name depends on


def encoded(base):
    """Two channels, from which the image comes back. Only a learned stand-in has their shape."""
    mix = nn.Conv2d(2, 1, 1, bias=False).to(next(base.parameters()).device)
    mix.weight.data.fill_(1)
    code = Apply(lambda x: torch.cat([2 * x, -x], 1).detach())
    return nn.Sequential(code, mix, base).eval()


def test_a_learned_stand_in_is_found_saved_and_run_again(models, digits, two_backbones, tmp_path):
    model = encoded(models("standard"))
    x, y = digits(16)
    result = ioaf.search(model, x[:8], y[:8], eps=0.25, steer=False, budget=SMALL, progress=False)
    assert "BPDA by a learned" in str(result.attack) and result.robust_accuracy < 0.3
    result.attack.save(tmp_path / "attack.json")
    assert json.loads((tmp_path / "attack.json").read_text())["attack_format"] == 1
    loaded = AdaptiveAttack.load(tmp_path / "attack.json")
    assert str(loaded) == str(result.attack)
    assert share(~broken(model, loaded(model, x[8:], y[8:], progress=False), y[8:])) < 0.3
    (tmp_path / "attack.json.safetensors").write_bytes(b"junk")
    with pytest.raises(ValueError, match="damaged"):
        AdaptiveAttack.load(tmp_path / "attack.json")


def test_the_stored_sample_of_attack_format_1_runs(models, digits):
    attack = AdaptiveAttack.load(FORMATS / "attack-1.json")
    assert attack.run(encoded(models("standard")), *digits(6), progress=False).robust_accuracy < 0.4


def test_steering_starts_from_repair_and_holds_samples_out(device):
    model = nn.Linear(10, 3).to(device)
    x = torch.rand(200, 10, device=device)
    y = model(x).argmax(1)
    result = ioaf.search(model, x, y, eps=0.03, budget=SMALL, progress=False)
    robust = oracle.linear_robust(model, x, y, 0.03)
    assert torch.equal(broken(model, result.adversarials, y), ~robust)
    assert oracle.valid(result.adversarials, x, 0.03).all()
    assert result.robust_accuracy == share(robust)
    assert result.held_out_accuracy == pytest.approx(share(robust), abs=0.15)
    assert str(result.attack) == "repair"
    assert len(result.trials) == 3


def test_steering_spends_no_trial_on_gradients_that_are_not_there():
    weights = np.random.randn(20, 3).astype("float32")

    def model(x):
        return torch.from_numpy(x.detach().numpy() @ weights)

    x = torch.rand(8, 20)
    result = ioaf.search(model, x, model(x).argmax(1), eps=0.01, budget=SMALL, progress=False)
    assert len(result.trials) == 3
    assert {trial["stage"]["backbone"] for trial in result.trials} <= {"RandomSearch", "NES"}


def test_a_registered_backbone_that_crashes_is_recorded(models, digits, two_backbones):
    def broken_attack(model, x, y, eps, norm, loss, size):
        assert loss(model(x)).shape == y.shape and 1 <= size <= 3
        raise ArithmeticError("its own fault")

    adaptive.register_backbone("mine", broken_attack, {"size": (1, 3)})
    budget = SMALL | {"trials": 4}
    result = ioaf.search(
        models("standard"), *digits(4), eps=0.3, steer=False, budget=budget, progress=False
    )
    assert {trial.get("error") for trial in result.trials} == {
        None,
        "ArithmeticError: its own fault",
    }
    assert result.robust_accuracy == 0


def test_bad_arguments_are_explained(models, digits, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for options, message in (
        ({"budget": "huge"}, "choose from default, paper"),
        ({"budget": {"trials": 0}}, "above 0"),
        ({"budget": {"queries": 2.5}}, "queries must be a whole number"),
        ({"storage": tmp_path / "notes.txt"}, "holds no search"),
    ):
        with pytest.raises(ValueError, match=message):
            ioaf.search(models("standard"), *digits(2), eps=0.1, progress=False, **options)
    with pytest.raises(ValueError, match="not a saved attack"):
        AdaptiveAttack.load(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


WORKER = """
import dataclasses, json, os, sys, time, torch
import ioaf_adapters as ioaf
from ioaf_adapters import adaptive
from ioaf_adapters.analyses.search.backbones import BACKBONES
mode, calls = sys.argv[1], []

def slow(model, x, y, eps, norm, loss, size):
    calls.append(size)
    if mode == "die" and len(calls) == 4:
        os.kill(os.getpid(), 9)
    if mode == "share":  # wait for the other worker
        open(f"ready-{os.getpid()}", "w").close()
        while sum(name.startswith("ready") for name in os.listdir()) < 2:
            time.sleep(0.05)
    return x

adaptive.register_backbone("APGD2", slow, {"size": (0.0, 1.0)})
BACKBONES["APGD"] = BACKBONES.pop("APGD2")
for name in BACKBONES.keys() - {"APGD"}:
    del BACKBONES[name]
BACKBONES["APGD"] = dataclasses.replace(BACKBONES["APGD"], repeat=(1, 1), aims=("untargeted",))
model = torch.nn.Linear(3, 3)
model.weight.data, model.bias.data = torch.eye(3), torch.zeros(3)
budget = {"trials": 6, "length": 1, "samples": 3, "seconds": 20}
result = ioaf.search(model, torch.eye(3), torch.arange(3), eps=0.1, steer=False, budget=budget,
                     storage="search.log", progress=False)
print(json.dumps([calls, [trial["stage"]["parameters"]["size"] for trial in result.trials]]))
"""


def start(folder, mode):
    return subprocess.Popen(
        [sys.executable, "-c", WORKER, mode], cwd=folder, stdout=subprocess.PIPE
    )


@pytest.mark.slow
def test_a_killed_search_resumes_without_losing_a_trial(tmp_path):
    with start(tmp_path, "die") as first:
        assert first.wait() == -signal.SIGKILL
    calls, trials = json.loads(start(tmp_path, "resume").communicate()[0])
    assert len(calls) == 3 + 1 and len(set(trials)) == 6  # the trials left, and the winner's run


@pytest.mark.slow
def test_the_stored_sample_of_a_search_resumes(tmp_path):
    (tmp_path / "search.log").write_bytes((FORMATS / "search-1.log").read_bytes())
    calls, trials = json.loads(start(tmp_path, "resume").communicate()[0])
    assert len(calls) == 3 + 1 and len(trials) == 6


def test_a_search_that_was_stored_with_no_seconds_given_keeps_its_trials(tmp_path):
    (tmp_path / "search.log").write_bytes((FORMATS / "search-1-default.log").read_bytes())
    model = nn.Linear(3, 3)
    model.weight.data = torch.eye(3)
    model.bias.data = torch.zeros(3)
    options = {"budget": {"trials": 3, "length": 1}, "storage": tmp_path / "search.log"}
    result = ioaf.search(
        model, torch.eye(3), torch.arange(3), eps=0.1, steer=False, progress=False, **options
    )
    attacks = [trial["attack"][:12] for trial in result.trials[:2]]
    assert attacks == ["PGD(step=160", "NES(step=61,"]
    assert [trial["stage"]["seconds"] for trial in result.trials] == [0.04] * 3


def test_the_stored_sample_of_an_attack_with_queries_and_an_opening_runs(models, digits):
    attack = AdaptiveAttack.load(FORMATS / "attack-1-queries.json")
    assert "for each operation" in str(attack) and attack.stages[0].queries == 60
    assert attack.run(models("squeezed"), *digits(6), progress=False).robust_accuracy < 0.4


@pytest.mark.costly
@pytest.mark.slow
def test_two_workers_share_one_search(tmp_path):
    workers = [start(tmp_path, "share") for _ in range(2)]
    (first, trials), (second, _) = (
        json.loads(worker.communicate(timeout=200)[0]) for worker in workers
    )
    assert first[-1] == second[-1]  # they agree on the winner
    assert first[:-1] and second[:-1] and 6 <= len(first[:-1] + second[:-1]) <= 7
    assert set(trials) <= set(first + second)
