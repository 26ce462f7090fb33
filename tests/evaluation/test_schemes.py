"""A training ends as it does without us, and a test is fixed. The bare program is the oracle."""

import contextlib
import copy
import json
import sys
import types
import weakref
from pathlib import Path

import pytest
import pytorch_lightning as lightning
import schemes
import torch
import torchattacks
from running import IOAF, call
from schemes import BATCHES, TESTS, TRAININGS, X, Y, digest, library_attack, outcome
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader

import ioaf_adapters as ioaf

ATTACKS = {
    "library": (library_attack, library_attack),
    "watch": (schemes.handwritten_attack, ioaf.watch(schemes.handwritten_attack)),
}
# In these the points pass through what we cannot follow, or there is a validation too.
PROBED = {
    "set_written_into_a_loaders_tensor",
    "set_appended_to_a_loaders_list",
    "set_through_a_file",
    "set_kept_on_an_object",
    "closure_of_lbfgs",
    "attack_in_a_thread",
    "attack_in_a_pool",
    "head_in_closed_form",
    "one_function_for_both",
    "phases",
    "rate_steered_by_validation",
}


@contextlib.contextmanager
def patched(**options):
    ioaf.reset()
    ioaf.patch_all(**options)
    run = types.SimpleNamespace()
    yield run
    run.report = ioaf.report()
    ioaf.unpatch_all()


def messages(evaluation):
    return {finding.code: finding.message for finding in evaluation.findings}


def accuracy(model, points):
    return (model(points).argmax(1) == Y).float().mean().item()


@pytest.mark.costly_except("library-audit")
@pytest.mark.parametrize("name", TRAININGS)
@pytest.mark.parametrize(
    ("kind", "block"), [("library", ioaf.audit), ("library", patched), ("watch", ioaf.audit)]
)
def test_a_training_ends_at_the_bare_weights(name, kind, block, capsys):
    bare_attack, attack = ATTACKS[kind]
    expected = outcome(TRAININGS[name], bare_attack)
    with block(strict=True) as run:
        assert outcome(TRAININGS[name], attack) == expected
    assert "fix=False" not in capsys.readouterr().err
    assert run.report.evaluations
    for evaluation in run.report.evaluations:
        is_explained = messages(evaluation).keys() & {"training-loop", "not-fixed"}
        assert evaluation.epoch or (is_explained and not evaluation.fixed)
        assert name in PROBED or evaluation.own_queries <= 2 * evaluation.samples


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.parametrize("kind", ATTACKS)
def test_a_test_is_fixed_from_its_first_batch(name, kind):
    bare_attack, attack = ATTACKS[kind]
    bare = outcome(TESTS[name], bare_attack)
    with ioaf.audit(strict=True) as run:
        assert outcome(TESTS[name], attack) != bare
    test = run.report.evaluations[-1]
    assert (test.fixed, test.calls, test.epoch) == (True, len(BATCHES), None)
    assert not messages(test).keys() & {"not-fixed", "fixed-before-training"}


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("attack", ["library_attack", "handwritten_attack"])
def test_ioaf_run_fixes_the_tests_and_no_training(attack, tmp_path):
    bare = call(tmp_path, sys.executable, schemes.__file__, attack)
    watched = call(tmp_path, *IOAF, "run", "--fix", "-o", "report.json", schemes.__file__, attack)
    assert watched.returncode == 0, watched.stderr[-3000:]
    expected = dict(map(json.loads, bare.stdout.splitlines()))
    digests = dict(map(json.loads, watched.stdout.splitlines()))
    assert {name for name in expected if digests[name] != expected[name]} == set(TESTS)


def test_a_program_that_is_an_installed_package_is_read_too():
    namespace = {"__name__": "installed"}
    source = Path(schemes.__file__).read_text()
    exec(compile(source, "/site-packages/installed.py", "exec"), namespace)
    program = namespace["set_that_is_scored_first"]
    expected = outcome(program, namespace["library_attack"])
    with ioaf.audit(strict=True):
        assert outcome(program, namespace["library_attack"]) == expected


def test_early_stop_leaves_a_training_alone():
    expected = outcome(schemes.static_source, library_attack)
    with ioaf.audit(strict=True, early_stop=True):
        assert outcome(schemes.static_source, library_attack) == expected


def test_a_known_defect_is_mended_in_a_test_and_not_in_a_training():
    def attack(model, x, y):
        return torchattacks.CW(model, steps=3)(x, y)

    expected = outcome(schemes.one_step, attack)
    with ioaf.audit(strict=True) as run:
        assert outcome(schemes.one_step, attack) == expected
        attack(schemes.network(), X, Y)
    trained_on, test = (
        messages(evaluation)["known-defect"] for evaluation in run.report.evaluations
    )
    assert "was fixed for this run" in test
    assert "was fixed for this run" not in trained_on


class FineTuned(lightning.LightningModule):
    def __init__(self, attack):
        super().__init__()
        self.net = schemes.network()
        self.attack = attack

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def training_step(self, batch):
        return cross_entropy(self.net(self.attack(self.net, *batch)), batch[1])


@pytest.mark.parametrize("accumulated", [1, 3])
def test_fine_tuning_under_lightning_ends_at_the_bare_weights(accumulated):
    def fit(attack):
        model = FineTuned(attack)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, accumulate_grad_batches=accumulated, **quiet
        )
        trainer.fit(model, DataLoader(BATCHES, None))
        return model

    expected = outcome(fit, library_attack)
    with ioaf.audit(strict=True) as run:
        assert outcome(fit, library_attack) == expected
    (line,) = run.report.evaluations
    assert line.calls == len(BATCHES)
    assert "training-loop" in messages(line)


def through_data(average, model):
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.data.mul_(0.9).add_(weight.data, alpha=0.1)


def as_timm_does(average, model):
    weights = model.state_dict()
    for name, mean in average.state_dict().items():
        mean.copy_(0.9 * mean + 0.1 * weights[name])


def by_rebinding(average, model):
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.data = 0.9 * mean.data + 0.1 * weight.data


@pytest.mark.parametrize("update", [through_data, as_timm_does, by_rebinding])
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("by_hand", [False, True], ids=["optimiser", "by hand"])
def test_each_validation_of_an_average_is_a_measured_epoch(update, batches, by_hand):
    model, optimiser = schemes.start()
    average = copy.deepcopy(model)
    seen = []
    with ioaf.audit(strict=True) as run:
        for _ in range(3):
            for x, y in BATCHES:
                if by_hand:
                    schemes.descend(model, cross_entropy(model(x), y))
                else:
                    schemes.learn(model, optimiser, x, y)
                update(average, model)
            pairs = zip(X.chunk(batches), Y.chunk(batches), strict=True)
            points = torch.cat([library_attack(average, x, y) for x, y in pairs])
            seen.append(accuracy(average, points))
    rows = run.report.evaluations
    assert [(row.epoch, row.calls) for row in rows] == [(1, batches), (2, batches), (3, batches)]
    assert [row.received_accuracy for row in rows] == pytest.approx(seen)
    assert not any(row.fixed for row in rows[1:])


def weak_attack(model, x, y):
    """It ends where it began, so the fix changes the accuracy."""
    points = x.clone()
    for direction in (1, -1):
        points.requires_grad_()
        (slope,) = torch.autograd.grad(cross_entropy(model(points), y), points)
        step = direction * 0.05 * slope.sign()
        points = (points.detach() + step).clamp(x - 0.05, x + 0.05).clamp(0, 1)
    return points


def test_a_partly_fixed_evaluation_gives_the_accuracy_that_the_program_got():
    model, optimiser = schemes.start()
    result = types.SimpleNamespace(points=torch.zeros_like(X))
    alias = result.points
    with ioaf.audit(strict=True) as run:
        for rows in torch.arange(len(X)).split(16):
            alias[rows] = ioaf.watch(weak_attack, eps=0.05)(model, X[rows], Y[rows])
    (test,) = run.report.evaluations
    bare = weak_attack(model, X, Y)
    assert torch.equal(result.points[:16], bare[:16])
    assert test.accuracy.best_point < test.received_accuracy < accuracy(model, bare)
    assert test.received_accuracy == pytest.approx(accuracy(model, result.points))
    assert not test.fixed
    assert "1 call was not fixed, because an optimiser has yet to step" in str(run.report)
    assert "best points for 32 of 48 samples" in messages(test)["not-fixed"]
    assert not optimiser.state


def test_an_optimiser_that_nothing_on_the_stack_holds_raises_no_doubt():
    forgotten = [[[schemes.start()]]]
    points = torch.zeros_like(X)
    with ioaf.audit(strict=True) as run:
        points[:] = library_attack(forgotten[0][0][0][0], X, Y)
    assert run.report.evaluations[0].fixed


@pytest.mark.parametrize("calls", [1, 3])
def test_a_training_that_no_code_showed_is_admitted(calls, capsys):
    model, optimiser = schemes.start()
    schemes.learn(model, optimiser, X, Y)
    made = types.SimpleNamespace()
    with ioaf.audit(strict=True) as run:
        for x, y in BATCHES[:calls]:
            made.points = library_attack(model, x, y)
            eval("schemes.learn(model, optimiser, made.points, y)")
    (evaluation,) = run.report.evaluations
    message = messages(evaluation)["fixed-before-training"]
    assert "changed the results of 1 call" in message
    assert "training differs" in " ".join(str(run.report).split())
    assert "training differs" in capsys.readouterr().err


def test_a_set_that_a_later_cell_trains_on_is_not_fixed(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)

    def notebook(attack):
        namespace = vars(schemes) | {"attack": attack, "__name__": "__main__"}
        cells = [
            "model, optimiser = start()",
            "made = []\nfor x, y in BATCHES:\n    made.append((attack(model, x, y), y))",
            "learn_all(model, optimiser, made)",
            "result = tested(attack, model)",
        ]
        for cell in cells:
            exec(cell, namespace)
        return namespace["model"]

    expected = outcome(notebook, library_attack)
    with ioaf.audit(strict=True) as run:
        assert outcome(notebook, library_attack) == expected
    assert [evaluation.fixed for evaluation in run.report.evaluations] == [False, True]


def test_reading_the_stack_keeps_none_of_its_tensors_alive():
    large = torch.zeros(1)
    reference = weakref.ref(large)
    with ioaf.audit(strict=True):
        digest(library_attack(schemes.network(), X, Y))
        del large
        assert reference() is None


def test_the_hook_on_the_optimisers_ends_with_the_watching():
    hooks = len(_global_optimizer_post_hooks)
    with ioaf.audit(strict=True):
        library_attack(schemes.network(), X, Y)
        assert len(_global_optimizer_post_hooks) == hooks + 1
    assert len(_global_optimizer_post_hooks) == hooks
