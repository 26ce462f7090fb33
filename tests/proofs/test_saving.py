"""A proof holds every example behind the table, whoever found it."""

import csv
import io
import warnings

import foolbox
import numpy as np
import pytest
import torch
import torchattacks
from drivers import INTEGRATIONS, foolbox_model, pgd
from oracle import broken, share, valid
from reviewing import Reviewer, percent
from running import IOAF, call, ioaf_run
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation import allowance, session

SAMPLES = 30
EPS = 0.15


@pytest.fixture
def reviewer(tmp_path, capsys):
    return Reviewer(tmp_path, capsys)


@pytest.fixture
def case(models, digits):
    return models("adversarial"), *digits(SAMPLES)


def best_known(report):
    return [
        round(float(row["best known"]), 1) for row in csv.DictReader(io.StringIO(report.to_csv()))
    ]


def assert_confirmed(report, reviewer, model, x, y, *flags):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report.save_proof(reviewer.proof)
    outcome = reviewer.verify(model, x, y, *flags)
    assert outcome.status == 0, outcome.text
    assert outcome.robust == best_known(report)
    return outcome


@pytest.mark.parametrize("library", INTEGRATIONS)
def test_the_attacks_own_examples_and_the_counter_attacks(library, case, reviewer):
    model, x, y = case
    with ioaf.audit(strict=True, fix=False) as run:
        points = [
            pgd(library, model, x[rows], y[rows], EPS, 2) for rows in torch.arange(30).split(10)
        ]
    reported = share(~broken(model, torch.cat(points).to(x), y))
    outcome = assert_confirmed(run.report, reviewer, *case)
    assert outcome.robust[0] < percent(reported)


def test_examples_of_other_attacks_smaller_balls_and_an_inner_repair(case, reviewer):
    model, x, y = case
    with ioaf.audit(strict=True, probes=False) as run:
        torchattacks.PGD(model, eps=EPS, alpha=0.03, steps=10)(x, y)
        torchattacks.FGSM(model, eps=EPS)(x, y)
        torchattacks.PGD(model, eps=0.2, alpha=1e-3, steps=2)(x, y)
        with ioaf.audit():
            result = ioaf.repair(model, x, y, eps=EPS, budget=100)
    outcome = assert_confirmed(run.report, reviewer, *case)
    assert outcome.robust == [percent(result.robust_accuracy)] * 2


def test_samples_that_were_attacked_again_or_in_shards(case, reviewer):
    model, x, y = case
    reports = []
    for rows in (slice(0, 16), slice(15, 30)):
        with ioaf.audit(strict=True, probes=False) as run:
            for _ in range(2):
                torchattacks.PGD(model, eps=0.2, alpha=0.05, steps=4)(x[rows], y[rows])
        reports.append(run.report)
    outcome = assert_confirmed(ioaf.Report.combine(reports), reviewer, *case)
    assert "30 samples, of 30 in DATA" in outcome.text


def test_a_program_that_normalises_is_verified_in_pixels(case, reviewer):
    model, x, y = case
    restoring = nn.Conv2d(1, 1, 1).to(x.device)
    nn.init.constant_(restoring.weight, 0.31)
    nn.init.constant_(restoring.bias, 0.13)
    on_normalised = nn.Sequential(restoring, model)
    with ioaf.audit(strict=True) as run:
        attack = torchattacks.PGD(on_normalised.eval(), eps=EPS, alpha=0.04, steps=3)
        attack.set_normalization_used([0.13], [0.31])
        attack((x - 0.13) / 0.31, y)
    assert_confirmed(run.report, reviewer, *case)


def test_a_minimum_norm_attack_is_held_to_its_distances(case, reviewer):
    model, x, y = case
    with ioaf.audit(strict=True) as run:
        foolbox.attacks.DDNAttack(steps=20)(foolbox_model(model, x), x, y, epsilons=None)
    run.report.save_proof(reviewer.proof)
    outcome = reviewer.verify(*case)
    assert outcome.status == 0 and "held to its own distance" in outcome.text

    def drop_most(header, _):
        for sample in header["claims"][0]["samples"][5:]:
            sample.pop("point", None)
            sample.update(robust=sample["clean"], distance=1e-4)

    reviewer.edit(drop_most)
    assert "The median is at most inf" in reviewer.verify(*case).text

    def shorten(header, _):
        for sample in header["claims"][0]["samples"]:
            sample["distance"] = 0.99 * sample.get("distance", 0)

    reviewer.edit(shorten)
    assert "farther than eps" in reviewer.verify(*case).text


ANALYSES = {
    "examples": lambda model, x, y: ioaf.check_examples(model, x, y, x, eps=EPS),
    "checks": lambda model, x, y: ioaf.sanity_checks(model, x, y, eps=EPS, seconds=3),
    "search": lambda model, x, y: ioaf.search(model, x, y, eps=EPS, seconds=3),
    "cut short": lambda model, x, y: ioaf.repair(model, x, y, eps=0.3, seconds=0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("analysis", ANALYSES)
def test_each_analysis_brings_its_examples(analysis, models, digits, reviewer):
    case = models("standard"), *digits(8)
    with ioaf.audit() as run:
        result = ANALYSES[analysis](*case)
    assert_confirmed(run.report, reviewer, *case)
    assert_confirmed(result.report, reviewer, *case)


def test_a_repairs_examples_are_saved_and_outlast_its_result(case, reviewer, tmp_path):
    model, x, y = case
    with ioaf.audit() as run:
        result = ioaf.repair(model, x, y, eps=EPS, budget=60)
    has_example = broken(model, result.adversarials, y) & ~broken(model, x, y)
    result.adversarials.mul_(255)
    run.report.save_examples(tmp_path / "examples.npz")
    with np.load(tmp_path / "examples.npz") as file:
        rows, points = (torch.from_numpy(file[f"0/{name}"]) for name in ("samples", "points"))
    assert rows.tolist() == has_example.nonzero()[:, 0].tolist()
    assert broken(model, points.to(x), y[rows]).all() and valid(points.to(x), x[rows], EPS).all()
    assert_confirmed(run.report, reviewer, *case)


@pytest.mark.parametrize("is_repair", [False, True])
def test_memory_is_limited_unless_a_proof_is_asked_for(is_repair, case, reviewer, monkeypatch):
    model, x, y = case
    monkeypatch.setattr(session, "Allowance", lambda: allowance.Allowance(3 * x[0].nbytes))

    def report(**options):
        with ioaf.audit(probes=False, **options) as run:
            if is_repair:
                ioaf.repair(model, x, y, eps=0.3, budget=0)
            else:
                for rows in torch.arange(SAMPLES).split(2):
                    torchattacks.FGSM(model, eps=0.3)(x[rows], y[rows])
        return run.report

    limited = report()
    assert limited.evaluations[0].examples.bytes <= 3 * x[0].nbytes
    with pytest.warns(RuntimeWarning, match=r"the proof lacks \d+ examples.*proof=True"):
        limited.save_proof(reviewer.proof)
    outcome = reviewer.verify(*case)
    assert outcome.status == 1 and "counts as broken, and has no example" in outcome.text
    assert_confirmed(report(proof=True), reviewer, *case)


def test_several_models_need_a_name_and_a_row_that_is_left_out_is_told(case, models, reviewer):
    model, x, y = case
    with ioaf.audit(probes=False) as run:
        for name in ("standard", "adversarial"):
            torchattacks.FGSM(models(name), eps=EPS)(x, y)
        ioaf.repair(model, x, y, eps=EPS, manipulation=torch.add, budget=0)
    with pytest.warns(RuntimeWarning, match="leaves out .* through a manipulation"):
        run.report.save_proof(reviewer.proof)
    outcome = reviewer.verify(*case)
    assert outcome.status == 2 and "'Sequential #1', 'Sequential #2'" in outcome.text
    outcome = reviewer.verify(*case, "--name", "Sequential #2")
    assert outcome.status == 0 and "Not checked: the proof leaves out" in outcome.text
    assert reviewer.verify(*case, "--name", "Sequential #1").status == 1


def test_a_loaded_an_empty_and_an_invalid_report_have_no_proof(case, tmp_path):
    model, x, y = case
    ioaf.repair(model, x, y, eps=EPS, budget=0).report.save(tmp_path / "report.json")
    invalid = ioaf.check_examples(model, x, y, 1 - x, eps=EPS).report
    refusals = {
        "holds no examples": ioaf.Report.load(tmp_path / "report.json"),
        "has no accuracy": ioaf.Report(),
        "is invalid": invalid,
    }
    for words, report in refusals.items():
        with pytest.raises(ValueError, match=words):
            report.save_proof(tmp_path / "proof.npz")
    assert not (tmp_path / "proof.npz").exists()


SCRIPT = """
    import multiprocessing
    import torch
    from ioaf_adapters import zoo

    def model():
        return zoo.load("adversarial")

    def data():
        return [part[:24] for part in zoo.mnist("test")]

    def evaluate(rows):
        network = model()
        x, y = (part[rows] for part in data())
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(3):
            torch.nn.functional.cross_entropy(network(x + delta), y).backward()
            delta.data = (delta + 0.05 * delta.grad.sign()).clamp(-0.15, 0.15)
            delta.data = (x + delta).clamp(0, 1) - x
            delta.grad.zero_()
        print((network(x + delta).argmax(1) == y).float().mean().item())

    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=evaluate, args=[slice(12)])
        child.start()
        child.join()
        evaluate(slice(12, 24))
"""


@pytest.mark.slow
def test_ioaf_run_saves_the_proof_of_all_its_processes(tmp_path):
    done, _ = ioaf_run(tmp_path, "--repair", "--proof", "proof.npz", "script.py", script=SCRIPT)
    assert done.returncode == 0, done.stderr
    (lowest,) = best_known(ioaf.Report.load(tmp_path / "report.json"))
    assert {path.name for path in tmp_path.iterdir()} == {"script.py", "report.json", "proof.npz"}
    done = call(tmp_path, *IOAF, "verify", "proof.npz", "script.py:model", "script.py:data")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f"robust accuracy at most {lowest}%") == 2
    assert "24 samples" in done.stdout


NORMALISED = """
    import torch

    torch.manual_seed(0)
    deviation = torch.tensor([0.2, 0.25, 0.3]).view(1, 3, 1, 1)
    low, high = -0.4 / deviation, 0.6 / deviation
    pixels = torch.randint(2, 256, (60, 3, 4, 4)) / 255
    pixels[:, :, 0] = 2 / 255  # No pixel is black, so nothing shows where the box begins.
    x = (pixels - 0.4) / deviation
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 10)).eval()
    y = model(x).argmax(1)

    def pgd(x, y, eps=8 / 255 / deviation):
        points = x.clone()
        for _ in range(2):
            points.requires_grad_()
            loss = torch.nn.functional.cross_entropy(model(points), y)
            points = points.detach() + eps * 0.6 * torch.autograd.grad(loss, points)[0].sign()
            points = torch.max(torch.min(points, x + eps), x - eps)
            points = torch.max(torch.min(points, high), low)
        return points

    print((model(pgd(x, y)).argmax(1) == y).float().mean().item())
"""


@pytest.mark.slow
def test_a_repair_keeps_to_a_box_that_the_program_did_not_state(tmp_path):
    flags = "--repair", "--examples", "found.npz"
    done, report = ioaf_run(tmp_path, *flags, "script.py", script=NORMALISED)
    (evaluation,) = report["evaluations"]
    assert evaluation["accuracy"]["repaired"] < evaluation["accuracy"]["reported"], done.stderr
    with np.load(tmp_path / "found.npz") as file:
        pixels = file["0/points"] * np.reshape([0.2, 0.25, 0.3], (3, 1, 1)) + 0.4
    assert -1e-6 < pixels.min() < pixels.max() < 1 + 1e-6
