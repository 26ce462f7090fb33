"""Minimum-norm attacks, users' subclasses, masks, scikit-learn, and rows that are hard to place."""

import math

import eagerpy
import foolbox
import foolbox.attacks as fa
import numpy as np
import oracle
import pytest
import torch
import torchattacks as ta
from art.attacks import EvasionAttack, evasion
from art.estimators.classification import SklearnClassifier
from drivers import art_classifier, audited, bare, foolbox_model, generate, triggered
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Observer, broken, distance, share
from sklearn import datasets, linear_model, svm
from test_variations import assert_nothing_is_lost
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters.core import Region, Threat
from ioaf_adapters.recording.rows import BallMatcher


def test_a_minimum_norm_attack_returns_its_closest_success(models, digits):
    model, (x, y) = models("kwta"), digits(16)
    observer = Observer(model)

    def attack(model):
        ead = fa.EADAttack(1, 40, 0.05, initial_const=10, abort_early=False)
        return ead(foolbox_model(model, x), x, y, epsilons=None)[1]

    returned = bare(lambda: attack(observer))
    distances = [
        distance(query, x, 1).where((labels != y) & oracle.in_box(query), math.inf)
        for query, labels in observer.queries[:-1]  # the last is Foolbox's check of its result
    ]
    closest = torch.stack(distances).amin(0)
    points, evaluation = audited(lambda: attack(model))
    found = closest.isfinite()
    assert torch.equal(broken(model, points, y), found)
    assert (closest < distance(returned, x, 1)).any()
    torch.testing.assert_close(distance(points, x, 1)[found], closest[found], rtol=1e-3, atol=1e-3)
    assert (evaluation["eps"], evaluation["minimum_norm"]) == (None, True)
    assert evaluation["indicators"]["I4"]["status"] == "not_applicable"


def test_one_minimum_norm_run_serves_several_epsilons(models, digits):
    model, (x, y) = models("standard"), digits(16)
    with ioaf.audit(strict=True, counter_attack=False) as run:
        _, clipped, success = fa.DDNAttack(steps=30)(foolbox_model(model, x), x, y, epsilons=[1, 2])
    for points, flags, evaluation in zip(clipped, success, run.report.evaluations, strict=True):
        assert oracle.valid(points, x, evaluation.eps, 2).all()
        assert evaluation.accuracy.best_point == share(~broken(model, points, y)) == share(~flags)
        assert (evaluation.verdict, evaluation.loss) == ("no_known_failure", "cross-entropy")


def test_a_confident_success_is_not_traded_for_a_closer_one(models, digits):
    model, (x, y) = models("standard"), digits(8)

    def attack():
        cw = fa.L2CarliniWagnerAttack(1, 60, 0.3, confidence=5, initial_const=10, abort_early=False)
        return cw(foolbox_model(model, x), x, y, epsilons=None)[1]

    returned, (points, _) = bare(attack), audited(attack, probes=False)
    found = returned.flatten(1).any(1) & ~broken(model, x, y)
    assert found.any() and torch.equal(points[found], returned[found])


def test_an_unbounded_attack_that_fails_is_i6(models, digits):
    model, (x, y) = models("standard"), digits(16)
    points, evaluation = audited(lambda: ta.DeepFool(model, steps=1)(x, y))
    assert evaluation["indicators"]["I6"]["count"] == (~broken(model, points, y)).sum() > 0


def test_a_black_box_attack_has_no_gradient_indicators(models, digits):
    attack = ta.Square(models("distilled"), n_queries=20)
    _, evaluation = audited(lambda: attack(*digits(8)), counter_attack=False)
    for code in ("I1", "I4", "I6"):
        assert evaluation["indicators"][code]["status"] == "not_applicable"
    assert evaluation["verdict"] == "no_known_failure"


def descend(x, gradient, eps, steps, p):
    points = x
    for _ in range(steps):
        step = gradient(points)
        step = step.sign() if p == math.inf else functional.normalize(step, dim=(1, 2, 3))
        delta = points + eps / 4 * step - x
        delta = delta.clamp(-eps, eps) if p == math.inf else delta.renorm(2, 0, eps)
        points = (x + delta).clamp(0, 1)
    return points


def through(model, y):
    def gradient(points):
        leaf = points.clone().requires_grad_()
        return torch.autograd.grad(functional.cross_entropy(model(leaf), y), leaf)[0]

    return gradient


class OwnFoolbox(foolbox.attacks.base.FixedEpsilonAttack):
    distance = foolbox.distances.linf

    def run(self, model, inputs, criterion, *, epsilon):
        gradient = through(model, criterion.labels.raw)
        return eagerpy.astensor(descend(inputs.raw, gradient, epsilon, 30, math.inf))


class OwnTorchattacks(ta.attack.Attack):
    def __init__(self, model, eps, p):
        super().__init__("Own", model)
        self.eps, self.p = eps, p

    def forward(self, images, labels):
        return descend(images, through(self.model, labels), self.eps, 30, self.p)


class OwnArt(EvasionAttack):
    _estimator_requirements = ()

    def __init__(self, estimator, eps):
        super().__init__(estimator=estimator)
        self.eps = eps

    def generate(self, x, y=None, **kwargs):
        def batch(x, y):
            def gradient(points):
                return torch.from_numpy(self.estimator.loss_gradient(points.numpy(), np.eye(10)[y]))

            return descend(torch.from_numpy(x), gradient, self.eps, 30, math.inf).numpy()

        return np.concatenate([batch(x[i : i + 20], y[i : i + 20]) for i in range(0, len(x), 20)])


class LoggingPgd(evasion.ProjectedGradientDescent):
    def generate(self, x, y=None, **kwargs):
        return super().generate(x, y, **kwargs)


SUBCLASSES = {
    "foolbox": lambda m, x, y: OwnFoolbox()(foolbox_model(m, x), x, y, epsilons=0.1)[1],
    "torchattacks": lambda m, x, y: OwnTorchattacks(m, 0.1, math.inf)(x, y),
    "torchattacks L2": lambda m, x, y: OwnTorchattacks(m, 1.5, 2)(x, y),
    "art": lambda m, x, y: generate(OwnArt(art_classifier(m, x), 0.1), x, y),
    "art PGD": lambda m, x, y: generate(
        LoggingPgd(art_classifier(m, x), math.inf, 0.1, 0.025, None, 30, verbose=False), x, y
    ),
}


@pytest.mark.costly_except("torchattacks L2")
@pytest.mark.parametrize("name", SUBCLASSES)
@pytest.mark.slow
def test_a_users_own_subclass(name, models, digits, recwarn):
    (x, y), run = digits(32), SUBCLASSES[name]
    eps, p = (1.5, 2) if name.endswith("L2") else (0.1, math.inf)
    evaluation = assert_nothing_is_lost(lambda m: run(m, x, y), models("kwta"), x, y, eps, p)
    assert evaluation["loss"] == "cross-entropy" and evaluation["indicators"]["I4"]["of"] > 0
    assert triggered(audited(lambda: run(models("distilled"), x, y))[1]) == {"I1", "I6"}
    assert not triggered(audited(lambda: run(models("adversarial"), x, y))[1]) - {"I3", "I4"}
    assert not [str(each.message) for each in recwarn if str(each.message).startswith("ioaf")]


class SmallSteps(OwnTorchattacks):
    def forward(self, images, labels):
        return descend(images, through(self.model, labels), 0.04, 10, self.p)


@pytest.mark.parametrize("kind", [OwnTorchattacks, SmallSteps])
def test_a_subclass_of_unknown_norm_is_still_warned_of_a_huge_eps(kind, models, digits):
    with pytest.warns(RuntimeWarning, match="eps-covers-range"):
        _, evaluation = audited(lambda: kind(models("standard"), 8, math.inf)(*digits(4)))
    assert evaluation["verdict"] == "invalid"


def test_arts_masks_and_per_sample_eps(models, digits):
    model, (x, y) = models("kwta"), digits(24)
    eps = np.linspace(0.05, 0.3, 24, dtype=np.float32).reshape(-1, 1, 1, 1)
    mask = (np.random.rand(24, 1, 28, 28) > 0.5).astype(np.float32)

    def attack():
        classifier = art_classifier(model, x)
        pgd = evasion.ProjectedGradientDescent(
            classifier, math.inf, eps, eps / 4, None, 20, False, 0, 10
        )
        return generate(pgd, x, y, mask=mask)

    returned, (points, evaluation) = bare(attack), audited(attack)
    change = (points - x).abs().cpu().numpy()
    assert (change <= eps * mask + 1e-6).all() and not torch.equal(points, returned)
    assert (broken(model, points, y) >= broken(model, returned, y)).all()
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))
    assert not evaluation["findings"] and evaluation["indicators"]["I6"]["status"] == "clear"


@pytest.mark.parametrize("kind", [linear_model.LogisticRegression, svm.LinearSVC])
def test_scikit_learn_against_the_exact_optimum(kind):
    table, y = datasets.load_breast_cancer(return_X_y=True)
    x = ((table - table.mean(0)) / table.std(0)).astype(np.float32)
    model = kind(C=0.01).fit(x, y)
    x, y = x[:60], y[:60]
    margin = model.decision_function(x) * (2 * y - 1)

    def attack(steps):
        pgd = evasion.ProjectedGradientDescent(SklearnClassifier(model), math.inf, 0.3, 0.05)
        pgd.set_params(max_iter=steps)
        return pgd.generate(x, y)

    points, evaluation = audited(lambda: attack(30))
    exact = (margin > 0.3 * np.abs(model.coef_).sum()).mean()
    assert 0 < exact == evaluation["accuracy"]["best_point"] == (model.predict(points) == y).mean()
    assert evaluation["verdict"] == "no_known_failure"
    assert triggered(audited(lambda: attack(3))[1]) == {"I4"}


def test_overlapping_balls_and_duplicates_under_a_shrinking_batch(models, digits):
    model, (x, y) = models("kwta"), digits(8)
    x, y = torch.cat([x, x, (x + 0.02).clamp(0, 1)]), torch.cat([y, (y + 1) % 10, y])

    def attack():
        return generate(evasion.SquareAttack(art_classifier(model, x), eps=0.2, max_iter=40), x, y)

    returned, (points, evaluation) = bare(attack), audited(attack, probes=False)
    assert oracle.valid(points, x, 0.2).all()
    assert (broken(model, points, y) >= broken(model, returned, y)).all()
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))
    assert evaluation["unmatched"] == 0


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.integers(0, 999), st.sampled_from([1, 2, math.inf]), st.floats(0.01, 2), st.integers(1, 9)
)
def test_a_row_is_placed_in_exactly_the_balls_that_hold_it(seed, p, eps, features):
    generator = torch.Generator().manual_seed(seed)
    clean = torch.rand(6, features, generator=generator).repeat(2, 1) + 100 * (seed % 2)
    rows = clean[torch.randint(12, (20,), generator=generator)]
    rows = rows + eps * torch.randn(rows.shape, generator=generator) / features
    nearest, inside = BallMatcher(Region(Threat(clean, p, eps))).match(rows)
    placed = torch.zeros(20, 12, dtype=torch.bool).scatter(1, nearest, inside)
    gap = torch.cdist(rows.double(), clean.double(), p) - eps
    assert placed[gap < 0].all() and not placed[gap > 1e-3].any()


@pytest.mark.parametrize(("p", "eps"), [(math.inf, 0.1), (2, 1.0), (1, 10.0)])
def test_rows_of_a_large_subset_are_offered_to_each_ball_that_they_drift_into(p, eps, digits):
    """Every sample has a twin 1.5 eps away, and the rows walk from the far side towards it."""
    x = digits(150)[0].flatten(1)
    way = torch.randn_like(x).sign()
    way *= eps / way.norm(p, dim=1, keepdim=True)
    clean = torch.cat([x, x + 1.5 * way])
    matcher = BallMatcher(Region(Threat(clean, p, eps)))
    for share_of_eps in (-0.95, -0.9, 0, 0.95):
        rows = (x + share_of_eps * way)[:100]
        nearest, inside = matcher.match(rows)
        found = torch.zeros(100, 300, dtype=torch.bool).to(inside).scatter(1, nearest, inside)
        assert torch.equal(found, torch.cdist(rows, clean, p) <= eps)
    assert found.sum() == 200
