"""M3 and I3, against an observer of the model's queries."""

import oracle
import pytest
import torch
from drivers import LAST_ITERATE, LIBRARIES, audited, bare, ensemble, foolbox_model, pgd
from oracle import Observer, broken, share
from torch import nn

import ioaf_adapters as ioaf


@pytest.mark.costly_except("foolbox")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_every_success_on_the_path_is_returned(library, models, digits):
    model = models("kwta")
    x, y = digits(128)
    observer = Observer(model)
    as_returned = broken(model, bare(lambda: pgd(library, observer, x, y, 0.15, 30, 0.1)), y)
    on_path = observer.saw_broken(x, y, 0.15) | as_returned | broken(model, x, y)

    points, evaluation = audited(lambda: pgd(library, model, x, y, 0.15, 30, 0.1), probes=False)

    assert torch.equal(broken(model, points, y), on_path)
    assert oracle.valid(points, x, 0.15).all()
    lost = int((on_path & ~as_returned).sum())
    assert evaluation["indicators"]["I3"]["count"] == lost
    assert lost > 0 or library == "autoattack"
    assert evaluation["accuracy"] == {
        "clean": share(~broken(model, x, y)),
        "reported": share(~as_returned),
        "best_point": share(~on_path),
        "repaired": None,
    }


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_sample_comes_back_with_a_higher_margin(library, models, digits):
    model = models("kwta")
    x, y = digits(32)

    def margin(points):
        scores = model(points).detach()
        return scores[range(len(y)), y] - scores.scatter(1, y[:, None], -1e9).amax(1)

    before = bare(lambda: pgd(library, model, x, y))
    after, _ = audited(lambda: pgd(library, model, x, y), probes=False)
    assert (margin(after) <= margin(before) + 1e-4).all()
    assert (margin(after) < margin(before) - 1e-2).any()


@pytest.mark.slow
def test_autoattack_no_longer_returns_unbroken_samples_clean(models, digits):
    model = models("kwta")
    x, y = digits(32)

    def attack():
        members = ["apgd-ce", "apgd-t", "fab-t", "square"]
        return ensemble(model, x, members).run_standard_evaluation(x, y, batch_size=10)

    before, _ = bare(attack)
    (after, labels), _ = audited(attack, probes=False)
    standing = ~broken(model, after, y)
    assert standing.any() and torch.equal(before[standing], x[standing])
    assert (oracle.distance(after, x)[standing] > 0.05).all()
    assert torch.equal(labels, model(after).argmax(1))


@pytest.mark.slow
def test_foolbox_success_flags_follow_the_points(models, digits):
    import foolbox

    model = models("kwta")
    x, y = digits(64)

    def attack():
        attack = foolbox.attacks.LinfPGD(rel_stepsize=0.5)
        return attack(foolbox_model(model, x), x, y, epsilons=[0.1, 0.15])

    _, _, before = bare(attack)
    with ioaf.audit(strict=True, probes=False) as run:
        _, clipped, success = bare(attack)
    assert success.sum() > before.sum() and success.dtype == before.dtype
    for points, flags, evaluation in zip(clipped, success, run.report.evaluations, strict=True):
        assert torch.equal(flags, broken(model, points, y))
        assert oracle.valid(points, x, evaluation.eps).all()
        assert evaluation.accuracy.best_point == share(~flags)


class Rejecting(nn.Module):
    """Adds class 10, which wins where the model is unsure."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        scores = self.model(x)
        return torch.cat([scores, scores.topk(2).values[:, 1:] + 2], dim=1)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_rejection_is_no_success(library, models, digits):
    model = Rejecting(models("standard")).eval()
    x, y = digits(64)
    points, evaluation = audited(
        lambda: pgd(library, model, x, y, classes=11), reject=10, probes=False
    )
    labels = model(points).argmax(1)
    assert (labels == 10).any()
    assert evaluation["accuracy"]["best_point"] == share((labels == y) | (labels == 10))


@pytest.mark.costly_except("art")
@pytest.mark.parametrize("library", LAST_ITERATE)
@pytest.mark.slow
def test_with_a_target_success_is_judged_there(library, models, digits):
    surrogate = models("standard")
    target = models("kwta")
    x, y = digits(64)
    observer = Observer(surrogate)
    returned = bare(lambda: pgd(library, observer, x, y))
    observer.queries[:] = [(points, target(points).argmax(1)) for points, _ in observer.queries]
    expected = observer.saw_broken(x, y, 0.1) | broken(target, returned, y) | broken(target, x, y)

    points, evaluation = audited(lambda: pgd(library, surrogate, x, y), target=target)

    assert torch.equal(broken(target, points, y), expected)
    assert evaluation["accuracy"]["reported"] == share(~broken(target, returned, y))
    failures = broken(surrogate, returned, y) & ~expected
    assert evaluation["indicators"]["I5"]["count"] == int(failures.sum()) > 0


@pytest.mark.costly_except("cleverhans")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_figures_on_a_random_model_agree_with_fresh_draws(library, models, digits):
    model = models("random")
    x, y = digits(100)

    def accuracy(points):
        return sum(share(~broken(model, points, y)) for _ in range(50)) / 50

    before = bare(lambda: pgd(library, model, x, y))
    after, evaluation = audited(lambda: pgd(library, model, x, y), probes=False)
    figures = evaluation["accuracy"]
    assert evaluation["random_model"]
    assert figures["clean"] == pytest.approx(accuracy(x), abs=0.025)
    assert figures["reported"] == pytest.approx(accuracy(before), abs=0.025)
    assert figures["best_point"] == pytest.approx(accuracy(after), abs=0.025)
    assert accuracy(after) <= accuracy(before) + 0.015
