"""Training runs: the attacks that are trained on, each epoch's validation, and Lightning."""

import copy
import csv
import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytorch_lightning as lightning
import torch
import torchattacks
import torchmetrics
from browser import elements
from drivers import findings, seed
from oracle import broken
from running import ioaf_run
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

EPS, EPOCHS = 0.05, 4
BATCHES = list(zip(*(part[:640].split(32) for part in zoo.mnist("train")), strict=True))
HELD_OUT = [part[:60] for part in zoo.mnist("test")]


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def validate(model, batch=30, steps=10):
    attack = torchattacks.PGD(model.eval(), EPS, EPS / 4, steps)
    pairs = zip(*(part.split(batch) for part in HELD_OUT), strict=True)
    return 1 - torch.cat([broken(model, attack(x, y), y) for x, y in pairs]).float().mean().item()


def train(batch=30, optimiser=torch.optim.Adam, adversarial=True):
    """The weights, and each epoch's accuracy as the program sees it."""
    seed()
    model, accuracies = network(), []
    stepper = optimiser(model.parameters(), 3e-3)
    for _ in range(EPOCHS):
        for x, y in BATCHES:
            x = torchattacks.FGSM(model.train(), EPS)(x, y) if adversarial else x
            stepper.zero_grad()
            cross_entropy(model(x), y).backward()
            stepper.step()
        accuracies.append(validate(model, batch))
    return model, accuracies


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def fused(parameters, rate):
    return torch.optim.AdamW(parameters, rate, fused=True)


@pytest.mark.costly_except("two batches")
@pytest.mark.parametrize(
    "how",
    [{}, {"batch": 60}, {"adversarial": False}, {"optimiser": fused}],
    ids=["two batches", "one batch", "clean training", "fused optimiser"],
)
def test_each_epoch_is_a_row_and_the_training_is_one_line_and_untouched(how, recwarn):
    unwatched, accuracies = train(**how)
    with ioaf.audit(strict=True) as run:
        model, seen = train(**how)
    assert same_weights(model, unwatched) and seen[1:] == accuracies[1:] and not recwarn.list
    rows = list(csv.DictReader(io.StringIO(run.report.to_csv())))
    assert [(it["epoch"], it["samples"]) for it in rows] == [(it, "60") for it in "1234"]
    assert [float(it["PGD-10"]) / 100 for it in rows] == pytest.approx(seen, abs=1e-4)
    trained_on = [each for each in run.report.evaluations if not each.epoch]
    expected = [EPOCHS * len(BATCHES)] * how.get("adversarial", True)
    assert [each.calls for each in trained_on] == expected
    assert str(run.report).count("FGSM") == len(expected)
    assert "overfitting" not in str(run.report)


@pytest.fixture(scope="module")
def trained():
    with ioaf.audit(strict=True) as run:
        model, _ = train()
        torchattacks.PGD(model, EPS, EPS / 4, 30)(*HELD_OUT)
    return run.report


def test_later_epochs_share_a_small_budget_and_the_final_test_has_its_own(trained):
    _, *later = (each for each in trained.evaluations if each.epoch)
    final = trained.evaluations[-1]
    assert sum(it.own_queries - 2 * it.samples for it in later) <= len(later) * 400
    assert all(it.overstatement.samples and not it.fixed for it in later)
    assert final.epoch is None and final.fixed and final.own_queries > 2 * 400


def test_the_page_plots_the_epochs_and_a_saved_report_keeps_them(trained, tmp_path):
    trained.save(tmp_path / "report.json")
    loaded = ioaf.Report.load(tmp_path / "report.json")
    assert loaded == trained
    chart = loaded.to_html().partition("</svg>")[0].rpartition("<svg")[2]
    tags, words = elements(f"<svg{chart}")
    lines = [it["points"].split() for tag, it in tags if tag == "polyline"]
    assert list(map(len, lines[:3])) == [EPOCHS] * 3
    assert all(each in words for each in ("epoch", "clean", "PGD-10", "best known"))


def test_checkpoints_that_are_loaded_in_turn_are_no_epochs():
    model, states = network(), [train()[0].state_dict(), train(adversarial=False)[0].state_dict()]
    with ioaf.audit(strict=True, probes=False) as run:
        for state in states:
            model.load_state_dict(state)
            validate(model)
    assert [(it.epoch, it.samples, it.fixed) for it in run.report.evaluations] == [
        (None, 60, True)
    ] * 2


def test_a_collapse_is_reported_at_its_epoch(models, capsys):
    """The weights step from those of a robust network to those of an undefended one."""
    model, (x, y) = copy.deepcopy(models("adversarial")).cpu(), HELD_OUT
    stepper, accuracies = torch.optim.SGD(model.requires_grad_().parameters(), 1), []
    with ioaf.audit(strict=True) as run:
        for goal in ("adversarial", "adversarial", "standard", "standard"):
            for _ in range(40):
                for own, its in zip(model.parameters(), models(goal).parameters(), strict=True):
                    own.grad = 0.3 * (own.detach() - its.cpu()) + 1e-4 * torch.randn_like(own)
                stepper.step()
            points = torchattacks.PGD(model, 0.16, 0.04, 10)(x, y)
            accuracies.append(1 - broken(model, points, y).float().mean())
    assert min(accuracies[:2]) > 0.5 and max(accuracies[2:]) < 0.15
    flagged = [
        "catastrophic-overfitting" in findings(it) for it in run.report.to_dict()["evaluations"]
    ]
    assert flagged == [False, False, True, False]
    for view in (capsys.readouterr().err, str(run.report), run.report.to_html()):
        assert "collapses at epoch 3" in " ".join(view.split())


def test_an_epoch_that_only_a_single_step_cannot_break_is_estimated_near_zero(models, digits):
    """Distillation stands in for the overfitted weights: it masks FGSM, and is not robust."""
    model, (x, y) = copy.deepcopy(models("distilled")), digits(200)
    stepper = torch.optim.SGD(model.requires_grad_().parameters(), 1)
    with ioaf.audit(strict=True) as run:
        for _ in range(3):
            for _ in range(40):
                for each in model.parameters():
                    each.grad = 1e-5 * torch.randn_like(each)
                stepper.step()
            torchattacks.FGSM(model, 0.3)(x, y)
    points = torchattacks.PGD(ioaf.mitigations.Rescaled(model), 0.3, 0.03, 30)(x, y)
    last = run.report.evaluations[-1]
    assert broken(model, points, y).all() and last.epoch == 3 and last.accuracy.reported > 0.8
    assert last.accuracy.reported - last.overstatement.estimate < 0.15
    assert "overfitting begins" in run.report.to_paragraph()
    assert ">estimated<" in run.report.to_html()


def course(trained, *epochs):
    """A report of these clean, single-step and multi-step accuracies, on 1,000 samples."""
    sample, found = next(each for each in trained.evaluations if each.epoch), []
    for number, (clean, single, multi) in enumerate(epochs, 1):
        known = {"epoch": number, "samples": 1000, "records": {}, "overstatement": None}
        for attack, steps, share in (("FGSM", 1, single), ("PGD", 10, multi)):
            accuracy = replace(sample.accuracy, clean=clean, reported=share, best_point=share)
            known |= {"attack": attack, "settings": {"steps": steps}, "queries": 1000 * steps}
            found.append(replace(sample, accuracy=accuracy, **known))
    return ioaf.Report(found).to_paragraph()


def test_overfitting_is_the_gap_between_one_step_and_many(trained):
    sound = (0.8, 0.5, 0.45)
    assert "begins at epoch 3" in course(trained, sound, sound, (0.8, 0.9, 0.01), (0.8, 0.9, 0))
    assert "begins at epoch 2" in course(trained, sound, (0.8, 0.5, 0.16), (0.8, 0.8, 0.02))
    for harmless in (
        [sound, (0.1, 0.1, 0.1)],  # the training diverged
        [sound, (0.8, 0.5, 0.4), (0.8, 0.45, 0.35)],  # robust overfitting is slow
        [(0.9, 0.2, 0.0)] * 3,  # no defence
    ):
        assert "overfitting" not in course(trained, *harmless)


@pytest.mark.parametrize(("attacked", "is_told"), [(6, False), (60, True)])
def test_an_estimate_from_a_few_samples_raises_no_alarm(trained, attacked, is_told):
    sample = next(each for each in trained.evaluations if each.epoch)
    size = replace(sample.overstatement, proved=0.005, estimate=0.58, samples=attacked)
    accuracy = replace(sample.accuracy, clean=0.9, reported=0.68, best_point=0.68)
    known = {"attack": "FGSM", "settings": {}, "samples": 1000, "queries": 1000, "records": {}}
    epoch = replace(sample, accuracy=accuracy, overstatement=size, **known)
    assert ("overfitting" in ioaf.Report([epoch]).to_paragraph()) == is_told


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.metric = network(), torchmetrics.Accuracy("multiclass", num_classes=10)
        self.batches_seen = 0

    def forward(self, x):
        return self.net(x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)

    def training_step(self, batch):
        return cross_entropy(self(torchattacks.FGSM(self, EPS)(*batch)), batch[1])

    def validation_step(self, batch):
        with torch.enable_grad():
            points = torchattacks.PGD(self, EPS, EPS / 4, 10)(*batch)
        self.batches_seen += 1
        self.metric(self(points), batch[1])
        self.log("robust", self.metric)

    test_step = validation_step


def fit_and_test():
    seed()
    model, held_out = Lit(), DataLoader(TensorDataset(*HELD_OUT), 10)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, inference_mode=False, **quiet)
    trainer.fit(model, DataLoader(BATCHES, None), held_out)
    return model, trainer.test(model, held_out, verbose=False)[0]["robust"]


@pytest.mark.costly
def test_lightning_gives_one_evaluation_for_a_test_and_one_for_each_epoch():
    unwatched, _ = fit_and_test()
    with ioaf.audit(strict=True) as run:
        model, accuracy = fit_and_test()
    with ioaf.audit(strict=True) as plain:
        validate(model.net, batch=10)
    *epochs, test = (each for each in run.report.evaluations if each.records)
    assert same_weights(model, unwatched) and model.batches_seen == unwatched.batches_seen
    assert [(each.epoch, each.calls) for each in epochs] == [(1, 6), (2, 6), (3, 6)]
    assert (test.epoch, test.calls, test.samples, test.model_class) == (None, 6, 60, "Lit")
    assert test.accuracy.best_point == pytest.approx(accuracy)
    assert test.own_queries == pytest.approx(plain.report.evaluations[0].own_queries, rel=0.2)


def test_lightnings_sanity_check_leaves_an_earlier_evaluation_in_the_report():
    model = network().eval()
    model._trainer = SimpleNamespace(sanity_checking=False)
    x, y = HELD_OUT
    results = []
    with ioaf.audit(strict=True) as run:
        for is_sanity_check in (False, True):
            model._trainer.sanity_checking = is_sanity_check
            results.append(torchattacks.PGD(model, EPS, EPS / 4, 3)(x, y))
    (measured,) = (evaluation for evaluation in run.report.evaluations if evaluation.records)
    assert measured.calls == 1
    accuracy = 1 - broken(model, results[0], y).float().mean().item()
    assert measured.accuracy.best_point == pytest.approx(accuracy)


@pytest.mark.costly
@pytest.mark.slow
def test_a_hand_written_training_under_ioaf_run_with_a_name(tmp_path):
    script = """
        import torch
        from torch.nn.functional import cross_entropy
        from ioaf_adapters import zoo

        def pgd(net, x, y, steps):
            adv = x.clone()
            for _ in range(steps):
                (grad,) = torch.autograd.grad(cross_entropy(net(adv.requires_grad_()), y), adv)
                adv = (adv.detach() + 0.02 * grad.sign()).clamp(x - 0.05, x + 0.05).clamp(0, 1)
            return adv

        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
        stepper, (u, v) = torch.optim.SGD(net.parameters(), 0.1), zoo.mnist("test")
        teacher = zoo.load("standard")
        for epoch in range(3):
            for x, y in zip(*(part[:640].split(32) for part in zoo.mnist("train"))):
                adv = pgd(net, x, y, 3)
                with torch.no_grad():
                    soft = teacher(adv).softmax(1)
                loss = cross_entropy(net(adv + 0.01 * torch.randn_like(x)), soft)
                stepper.zero_grad(), loss.backward(), stepper.step()
            pairs = zip(u[:60].split(30), v[:60].split(30))
            print(sum((net(pgd(net, x, y, 8)).argmax(1) == y).sum().item() for x, y in pairs) / 60)
    """
    done, report = ioaf_run(tmp_path, "--name", "Linear, PGD-3", "script.py", script=script)
    epochs = [each for each in report["evaluations"] if each["epoch"]]
    assert [each["epoch"] for each in epochs] == [1, 2, 3] and len(report["evaluations"]) == 4
    printed = list(map(float, done.stdout.split()))
    assert [each["accuracy"]["reported"] for each in epochs] == pytest.approx(printed)
    assert "Accuracy of Linear, PGD-3 by epoch" in done.stderr
