"""A model that reuses its memory, as a CUDA graph does, gets the figures of one that does not."""

import json
from pathlib import Path

import awkward
import pytest
import torch
import torchattacks
from cuda_graph import Copied, Graphed
from cuda_programs import handwritten
from drivers import INTEGRATIONS, audited, bare, pgd
from oracle import broken, share
from running import ioaf_run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations
from ioaf_adapters.analyses.checks import effort
from ioaf_adapters.core import Goal, Model, losses

EPS = 0.02
FEW = {"variability_draws": 2, "probe_samples": 2}


@pytest.fixture
def task():
    network = awkward.network()
    x = torch.rand(24, 3, 4, 4)
    return network, x, network(x).argmax(1)


def figures(evaluation):
    codes = [finding["code"] for finding in evaluation["findings"]]
    return [evaluation[key] for key in ("accuracy", "verdict", "indicators")], codes


def assert_like_the_plain_model(attack, network):
    """`attack(model)` returns the points and the evaluation."""
    expected_points, expected = attack(Copied(network))
    points, evaluation = attack(Graphed(network))
    assert 0 < expected["accuracy"]["best_point"] < 1
    assert figures(evaluation) == figures(expected)
    assert torch.equal(points, expected_points)


@pytest.mark.parametrize("library", INTEGRATIONS)
def test_a_library_attack(library, task):
    network, x, y = task

    def attack(model):
        return audited(lambda: pgd(library, model, x, y, EPS, 5, art_batch=8), thresholds=FEW)

    assert_like_the_plain_model(attack, network)


def test_a_library_attack_that_picks_its_rivals_from_earlier_scores(task):
    network, x, y = task

    def attack(model):
        targeted = torchattacks.APGDT(model, eps=EPS, steps=10, n_classes=3)
        return audited(lambda: targeted(x, y), thresholds=FEW)

    assert_like_the_plain_model(attack, network)


def test_a_hand_written_attack(task):
    network, x, y = task

    def attack(model):
        return audited(lambda: ioaf.watch(handwritten)(model, x, y, EPS), thresholds=FEW)

    assert_like_the_plain_model(attack, network)


@pytest.mark.parametrize("kind", ["library", "hand-written"])
def test_a_target_in_the_same_graph_leaves_the_attack_its_pass(kind, task):
    network, x, y = task
    model = Graphed(network)
    defended = nn.Sequential(nn.AvgPool2d(3, stride=1, padding=1), model).eval()

    def attack():
        if kind == "library":
            return pgd("torchattacks", model, x, y, EPS, 5)
        return ioaf.watch(handwritten, model=defended)(model, x, y, EPS)

    if kind == "library":
        expected = bare(attack)
        points, _ = audited(attack, target=defended, fix=False, thresholds=FEW)
    else:
        expected = handwritten(model, x, y, EPS)
        points, _ = audited(attack, fix=False, thresholds=FEW)
    assert torch.equal(points, expected)


def test_a_repair(task):
    network, x, y = task

    def attack(model):
        result = ioaf.repair(model, x, y, eps=EPS, batch_size=8, budget=200, progress=False)
        assert result.robust_accuracy == share(~broken(network, result.adversarials, y))
        return result.adversarials, result.report.to_dict()["evaluations"][0]

    assert_like_the_plain_model(attack, network)


@pytest.mark.costly_except("masking_metrics", "check_examples")
@pytest.mark.slow
@pytest.mark.parametrize("analysis", ["masking_metrics", "check_examples", "sanity_checks"])
def test_an_analysis(analysis, task, short_convergence, monkeypatch):
    network, x, y = task
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(3, 4, (2, 2), (1, 2), 2))
    arguments = [x, y]
    if analysis == "check_examples":
        arguments.append(handwritten(network, x, y, EPS))

    def analysed(model):
        result = getattr(ioaf, analysis)(model, *arguments, eps=EPS, batch_size=8)
        return figures(result.report.to_dict()["evaluations"][0])

    assert analysed(Graphed(network)) == analysed(Copied(network))


def test_scores_and_gradients_in_several_batches(task):
    network, x, y = task

    def measured(forward):
        model = Model(forward, forward, batch_size=8)
        return model.scores(x), model.scored_gradient(x, lambda it: losses.margin(it, Goal(y)))

    torch.testing.assert_close(measured(Graphed(network)), measured(network))


def test_the_mean_of_several_passes(task):
    network, x, _ = task
    expected = bare(lambda: mitigations.EOT(network, draws=4, noise=0.1)(x))
    scores = bare(lambda: mitigations.EOT(Graphed(network), draws=4, noise=0.1)(x))
    torch.testing.assert_close(scores, expected)


SCRIPT = f"""
import json, sys
sys.path.append({str(Path(__file__).parents[1])!r})
import awkward, cuda_graph, torch
from torch.nn import functional

torch.manual_seed(0)
model = getattr(cuda_graph, sys.argv[1])(awkward.network())
inputs = torch.rand(24, 3, 4, 4)
labels = model(inputs).argmax(1)
results = []
for x, y in zip(inputs.split(8), labels.split(8)):
    points = x.clone()
    for _ in range(5):
        loss = functional.cross_entropy(model(points.requires_grad_()), y)
        step = 0.007 * torch.autograd.grad(loss, points)[0].sign()
        points = (points.detach() + step).clamp(x - 0.02, x + 0.02).clamp(0, 1)
    results.append(points)
    if sys.argv[2] == "each batch":
        with torch.no_grad():
            scores = model(points).clone()
            model(x)
        print(int((scores.argmax(1) == y).sum()), "of 8")
with torch.no_grad():
    scores = model(torch.cat(results))
print("accuracy", (scores.argmax(1) == labels).float().mean().item())
print(json.dumps(scores.tolist()))
"""


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("scored", ["each batch", "at the end"])
def test_a_program_keeps_its_scores_and_gets_its_accuracy(scored, tmp_path):
    plain, expected = ioaf_run(tmp_path, "script.py", "Copied", scored, script=SCRIPT)
    done, report = ioaf_run(tmp_path, "script.py", "Graphed", scored)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout.splitlines()[-1])) == 24
    assert done.stdout == plain.stdout
    (evaluation,) = report["evaluations"]
    assert 0 < evaluation["accuracy"]["reported"] < 1
    assert figures(evaluation) == figures(expected["evaluations"][0])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["library", "hand-written"])
def test_an_attack_that_is_being_captured_is_left_alone(kind, task, monkeypatch):
    network, x, y = task
    library = torchattacks.PGD(network, EPS, steps=3)
    watched = ioaf.watch(handwritten)

    def operations_of(attack):
        with monkeypatch.context() as patch, Operations() as operations:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            attack()
        return operations.names

    if kind == "library":
        expected = operations_of(lambda: library(x, y))
        with ioaf.audit(strict=True):
            assert operations_of(lambda: library(x, y)) == expected
    else:
        expected = operations_of(lambda: handwritten(network, x, y, EPS))
        with ioaf.audit(strict=True):
            assert operations_of(lambda: watched(network, x, y, EPS)) == expected
