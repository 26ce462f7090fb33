"""The loss curves and the pictures show the samples that a finding is about."""

import pytest
import torch
import torchattacks
from oracle import broken

import ioaf_adapters as ioaf


def shown(evaluation):
    return [item.sample for item in (*evaluation.curves, *evaluation.pictures)]


@pytest.mark.parametrize("batch_size", [60, 4])
def test_a_weak_attack_shows_what_it_missed(batch_size, models, digits):
    model = models("adversarial")
    x, y = digits(60)
    attack = torchattacks.PGD(model, eps=0.2, alpha=0.04, steps=3, random_start=False)
    with ioaf.audit(strict=True, pictures=True) as run:
        points = torch.cat(list(map(attack, x.split(batch_size), y.split(batch_size))))
    (evaluation,) = run.report.evaluations
    was_broken = broken(model, points, y)
    assert was_broken.any() and (len(evaluation.curves), len(evaluation.pictures)) == (6, 4)
    assert not was_broken[shown(evaluation)].any()
    missed = [row for row, share in enumerate(evaluation.records["counter_attack"]) if share == 0]
    assert missed
    assert all(curve.sample in missed for curve in evaluation.curves[: len(missed)])
    assert all(evaluation.records["I4"][curve.sample] for curve in evaluation.curves[len(missed) :])
    for picture in evaluation.pictures[: len(missed)]:
        assert picture.predicted != picture.label == y[picture.sample]


def test_a_sound_attack_shows_its_closest_survivors(models, digits):
    model = models("adversarial")
    x, y = digits(60)
    with ioaf.audit(strict=True, counter_attack=False, thresholds={"convergence_share": 1}) as run:
        points = torchattacks.PGD(model, eps=0.12, alpha=0.02, steps=60)(x, y)
    (evaluation,) = run.report.evaluations
    top = model(points).topk(2).values
    margins = (top[:, 0] - top[:, 1]).masked_fill(broken(model, points, y), torch.inf)
    assert not evaluation.triggered and margins.isinf().any()
    assert shown(evaluation) == margins.argsort()[:6].tolist()


def test_a_repair_pictures_what_plain_pgd_missed(models, digits):
    model = models("distilled")
    x, y = digits(20)
    result = ioaf.repair(model, x, y, eps=0.1, budget=100, pictures=True)
    (evaluation,) = result.report.evaluations
    predicted = model(result.adversarials).argmax(1)
    assert len(evaluation.pictures) == 4
    for picture in evaluation.pictures:
        assert evaluation.records["best_point"][picture.sample] == 1
        assert picture.predicted == predicted[picture.sample] != y[picture.sample]
