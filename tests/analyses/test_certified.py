"""`repair(certified=...)` brackets the truth, spends little on certificates, and tests them."""

import linear
import numpy as np
import pytest
import torch
import torchattacks
from oracle import broken, share
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf


@pytest.fixture
def task():
    """A linear model, whose `robust` flags are exact."""
    return linear.in_ball("Linf", 0.03)


def repaired(task, certified, model=None, **more):
    arguments = task.arguments | {"certified": certified, "progress": False} | more
    result = ioaf.repair(model or task.model, task.x, task.y, **arguments)
    return result, result.report.evaluations[0]


def test_exact_certificates_close_the_bracket_at_less_cost(task):
    plain, without = repaired(task, None)
    result, evaluation = repaired(task, task.robust.numpy())
    assert without.certified is None and "certified" not in without.records
    assert evaluation.certified == pytest.approx(share(task.robust))
    assert (
        result.robust_accuracy == pytest.approx(evaluation.certified) and evaluation.certified > 0.2
    )
    assert torch.equal(task.survives(result.adversarials), task.robust)
    assert evaluation.records["certified"] == task.robust.int().tolist()
    assert evaluation.verdict == "no_known_failure"
    assert set(evaluation.finding_codes) <= set(without.finding_codes)
    assert result.queries < 0.6 * plain.queries


def test_the_other_samples_get_the_whole_repair(task, tmp_path):
    some = task.robust & (torch.arange(len(task.x)) % 2 == 0)
    result, evaluation = repaired(task, some.tolist(), batch_size=16)
    assert evaluation.certified == pytest.approx(share(some))
    assert torch.equal(task.survives(result.adversarials), task.robust)
    result.report.save(tmp_path / "report.json")
    assert ioaf.Report.load(tmp_path / "report.json") == result.report


@pytest.mark.parametrize("is_masked", [False, True])
def test_false_certificates_fall_and_give_no_bound(is_masked, task):
    def rounding(x):
        return task.model((x * 4096).round() / 4096)

    model = rounding if is_masked else task.model
    result, evaluation = repaired(task, torch.ones(len(task.x)), model)
    fallen = int(broken(model, result.adversarials, task.y).sum())
    (message,) = (it.message for it in evaluation.findings if it.code == "certificate-broken")
    assert f"for {fallen} of the samples" in message and "unsound" in message
    assert evaluation.certified is None
    assert result.robust_accuracy == pytest.approx(share(task.robust), abs=0.011)
    assert "certificate-broken" in str(result)


def test_a_certified_prediction_that_is_wrong_is_named(task):
    row = int(task.robust.nonzero()[0])
    task.y[row] = (task.y[row] + 1) % 4
    _, evaluation = repaired(task, task.robust)
    assert f"(numbered {row})" in evaluation.findings[0].message
    assert "wrong without any attack" in evaluation.findings[0].message


def test_another_attack_can_break_a_certificate(task):
    with ioaf.audit(strict=True) as run:
        _, alone = repaired(task, np.ones(len(task.x), bool), budget=0, eps=1e-2)
        torchattacks.PGD(task.model, eps=1e-2, alpha=3e-3)(task.x, task.y)
    counted = run.report.evaluations[0]
    assert any(share == 0 for share in counted.records["other_attacks"])
    assert "certificate-broken" in counted.finding_codes
    assert counted.findings[0] not in alone.findings


def test_shards_add_up_and_a_stored_repair_keeps_its_flags(task, tmp_path):
    parts = [
        ioaf.repair(task.model, task.x[rows], task.y[rows], eps=0.03, certified=task.robust[rows])
        for rows in torch.arange(len(task.x)).chunk(2)
    ]
    (whole,) = ioaf.Report.combine(part.report for part in parts).evaluations
    assert whole.certified == pytest.approx(share(task.robust))

    first, _ = repaired(task, task.robust, storage=tmp_path / "state")
    again, _ = repaired(task, task.robust, storage=tmp_path / "state")
    assert torch.equal(first.adversarials, again.adversarials) and again.queries < first.queries
    with pytest.raises(ValueError, match="differs in its certified samples"):
        repaired(task, None, storage=tmp_path / "state")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (lambda n: [0, 3, 7], "for each of the"),
        (lambda n: True, "for each of the"),
        (lambda n: torch.rand(n), "radii >= eps"),
        (lambda n: ["safe"] * n, "array of flags"),
    ],
)
def test_what_is_no_flag_for_each_sample_is_refused(flags, words, task):
    with pytest.raises((TypeError, ValueError), match=words):
        repaired(task, flags(len(task.x)))


def test_a_loader_must_keep_the_order_of_the_flags(task):
    def repair(**order):
        loader = DataLoader(TensorDataset(task.x, task.y), batch_size=16, **order)
        return ioaf.repair(task.model, loader, eps=0.03, certified=task.robust)

    assert repair().report.evaluations[0].certified == pytest.approx(share(task.robust))
    with pytest.raises(ValueError, match="shuffle=False"):
        repair(shuffle=True)
