"""`@ioaf.watch`, on functions that return the point, the perturbation or a count."""

import gc
import inspect

import oracle
import pytest
import torch
from drivers import audited, bare, findings, triggered
from flawed import ThroughNumpy
from oracle import Observer, broken, share
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters.handwritten.observing.query import Backward


def pgd(model, x, y, eps, steps=30):
    """Plain PGD."""
    point = x
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(point), y), point)
        point = (x + (point + eps / 2 * gradient.sign() - x).clamp(-eps, eps)).clamp(0, 1)
    return point.detach()


def perturbation(model, x, y, eps):
    return "delta", pgd(model, x, y, eps) - x


def count(model, x, y, eps):
    return int((model(pgd(model, x, y, eps)).argmax(1) == y).sum())


@pytest.mark.costly_except("pgd")
@pytest.mark.parametrize("attack", [pgd, perturbation, count])
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.slow
def test_each_kind_of_result(attack, as_function, models, digits):
    model, (x, y) = models("kwta"), digits(96)
    observer = Observer(model)
    returned = bare(lambda: pgd(observer, x, y, 0.15))
    expected = observer.saw_broken(x, y, 0.15) | broken(model, returned, y)
    given = (lambda points: model(points)) if as_function else model
    call = nn.Module.__call__

    result, evaluation = audited(lambda: ioaf.watch(attack)(given, x, y, eps=0.15), probes=False)

    assert (evaluation["attack"], evaluation["eps"]) == (attack.__name__, 0.15)
    assert evaluation["accuracy"]["reported"] == share(~broken(model, returned, y))
    assert evaluation["accuracy"]["best_point"] == share(~expected)
    assert "I3" in triggered(evaluation) and nn.Module.__call__ is call
    if attack is count:
        assert result == (~broken(model, returned, y)).sum() and not evaluation["fixed"]
    else:
        points = result if attack is pgd else x + result[1]
        assert torch.equal(broken(model, points, y), expected)
        assert oracle.valid(points, x, 0.15).all()


def test_no_gradient_outlives_its_call(models, digits):
    model, (x, y), watched = models("standard"), digits(2), ioaf.watch(pgd)

    def count_kept():
        gc.collect()
        return sum(type(value) is Backward for value in gc.get_objects())

    with ioaf.audit(probes=False, strict=True):
        watched(model, x, y, 0.1, 3)
        after_first = count_kept()
        for _ in range(3):
            watched(model, x, y, 0.1, 3)
        assert count_kept() == after_first


def test_watching_changes_nothing(models, digits):
    model, (x, y), watched = models("random"), digits(8), ioaf.watch(pgd)
    expected = bare(lambda: (pgd(model, x, y, 0.1, 5), torch.rand(1)))
    found, evaluation = audited(lambda: (watched(model, x, y, 0.1, 5), torch.rand(1)), fix=False)
    assert all(map(torch.equal, found, expected)) and "I2" in triggered(evaluation)
    assert (watched.__doc__, inspect.signature(watched)) == (pgd.__doc__, inspect.signature(pgd))


def test_a_single_step_and_a_search_without_gradients(models, digits):
    model, (x, y) = models("standard"), digits(16)

    @ioaf.watch
    def guess(model, x, y, eps):
        for _ in range(20):
            point = (x + eps * torch.randn_like(x).sign()).clamp(0, 1)
            model(point)
        return point

    for attack, absent in ((guess, "I1"), (ioaf.watch(lambda *args: pgd(*args, 1)), "I4")):
        points, evaluation = audited(lambda attack=attack: attack(model, x, y, 0.3))
        assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))
        assert evaluation["indicators"][absent]["status"] == "not_applicable"
        assert evaluation["norm"] == "Linf"
        assert findings(evaluation) == ({"single-step"} if absent == "I4" else set())


def test_a_loop_that_dies_for_want_of_a_gradient_is_i1(models, digits):
    model = nn.Sequential(ThroughNumpy(), models("standard")).eval()
    with ioaf.audit() as run, pytest.raises(RuntimeError, match="not have been used in the graph"):
        ioaf.watch(pgd)(model, *digits(8), 0.1)
    assert triggered(run.report.to_dict()["evaluations"][0]) == {"I1"}


def test_a_function_that_is_no_attack_is_listed_as_unchecked(digits):
    result, evaluation = audited(lambda: ioaf.watch(lambda x: x + 1)(digits(2)[0]))
    assert result.min() == 1 and evaluation["verdict"] == "not_checked"


def test_a_loss_over_rescaled_copies_is_judged_on_the_plain_one(models, digits):
    @ioaf.watch
    def attack(model, x, y, eps):
        point = x.clone()
        for _ in range(5):
            point.requires_grad_()
            loss = sum(functional.cross_entropy(model(point / it), y) for it in (1, 2, 4))
            point = point.detach() + 0.04 * torch.autograd.grad(loss, point)[0].sign()
            point = point.clamp(x - eps, x + eps).clamp(0, 1)
        return point

    model, (x, y) = models("standard"), digits(32)
    points, evaluation = audited(lambda: attack(model, x, y, 0.1), fix=False, probes=False)
    assert not evaluation["targeted"] and evaluation["eps"] == 0.1
    assert evaluation["accuracy"]["reported"] == share(~broken(model, points, y))


def test_a_loss_over_several_models_is_judged_on_their_sum(models, digits):
    def attack(first, second, x, y, eps):
        return pgd(lambda it: first(it) + second(it), x, y, eps, 4)

    first, second, (x, y) = models("standard"), models("adversarial"), digits(16)
    points, evaluation = audited(lambda: ioaf.watch(attack)(first, second, x, y, 0.15), fix=False)
    fallen = broken(lambda it: first(it) + second(it), points, y)
    assert evaluation["accuracy"]["reported"] == share(~fallen) != share(~broken(first, points, y))


@pytest.mark.parametrize("name", ["eps", "budget", "momentum"])
def test_the_name_of_a_bound_decides_nothing(name, models, digits):
    scope = {"pgd": pgd}
    exec(f"def attack(model, x, y, {name}): return pgd(model, x, y, {name} / 2, 1)", scope)
    attack = ioaf.watch(scope["attack"])
    _, evaluation = audited(lambda: attack(models("standard"), *digits(8), 0.2), probes=False)
    assert evaluation["eps"] == pytest.approx(0.1)  # Its one step goes half as far as it projects.


def test_a_stated_threat_model_is_not_inferred(models, digits):
    model, (x, y) = models("standard"), digits(16)
    attack = ioaf.watch(eps=0.05, norm="Linf", bounds=(0, 1))(pgd)
    points, evaluation = audited(lambda: attack(model, x, y, 0.1, 4), probes=False)
    assert (evaluation["eps"], evaluation["inferred"]) == (0.05, ["labels"])
    assert "outside-ball" in findings(evaluation) and oracle.valid(points, x, 0.05).all()


def test_the_defended_model_decides_success(models, digits):
    model, (x, y) = models("standard"), digits(48)

    def defended(points):
        return model(functional.avg_pool2d(points, 3, 1, 1))

    attack = ioaf.watch(model=defended)(pgd)
    points, evaluation = audited(lambda: attack(model, x, y, 0.1, 6), fix=False, probes=False)
    assert evaluation["accuracy"]["reported"] == share(~broken(defended, points, y))
    assert evaluation["on_target"] and not torch.equal(
        broken(model, points, y), broken(defended, points, y)
    )


@pytest.mark.parametrize("most", [36, 10])
def test_a_bound_that_is_no_ball(most, models, digits):
    def feasible(clean, points):
        return (points != clean).flatten(1).sum(1) <= most

    @ioaf.watch(feasible=feasible)
    def sticker(model, x, y):
        point = x.clone()
        for _ in range(12):
            point.requires_grad_()
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model(point), y), point)
            point = point.detach()
            point[..., 9:15, 11:17] += 0.4 * gradient[..., 9:15, 11:17].sign()
            point = point.clamp(0, 1)
        return point

    model, (x, y) = models("standard"), digits(16)
    points, evaluation = audited(lambda: sticker(model, x, y))
    assert (evaluation["norm"], evaluation["eps"]) == (None, None) and feasible(x, points).all()
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))
    assert findings(evaluation) == (set() if most == 36 else {"outside-ball"})


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"eps": "8/255"}, "eps must be a number"),
        ({"eps": -1}, "not negative"),
        ({"norm": "L3"}, "unknown norm"),
        ({"bounds": (1, 0)}, "from low to high"),
        ({"bounds": 1}, "two numbers"),
        ({"model": "resnet"}, "model must map"),
        ({"feasible": True}, "feasible must be a function"),
    ],
)
def test_bad_arguments_are_refused_at_once(stated, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ioaf.watch(**stated)


def test_a_feasibility_test_that_fails_costs_the_program_nothing(models, digits):
    model, (x, y) = models("standard"), digits(8)
    with ioaf.audit() as run:
        points = ioaf.watch(feasible=lambda clean, points: 0.5)(pgd)(model, x, y, 0.1, 3)
    assert torch.equal(points, pgd(model, x, y, 0.1, 3))
    assert "one flag for each" in run.report.evaluations[0].reason
