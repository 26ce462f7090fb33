"""The indicators fall as in Table 1 of Pintor et al., and stay quiet on sound evaluations."""

import pytest
import real_networks
import torch
from drivers import LAST_ITERATE, LIBRARIES, audited, bare, findings, pgd, triggered
from flawed import ThroughNumpy
from oracle import Observer, broken
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf


@pytest.mark.costly_except("torchattacks")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["standard", "adversarial"])
@pytest.mark.slow
def test_a_converged_attack_on_a_sound_model_triggers_nothing(name, library, models, digits):
    options = {"counter_attack": False}  # it does break a few more, and one is over a point
    _, evaluation = audited(lambda: pgd(library, models(name), *digits(64), steps=100), **options)
    statuses = {code: result["status"] for code, result in evaluation["indicators"].items()}
    assert statuses == dict.fromkeys(("I1", "I2", "I3", "I4", "I6"), "clear") | {
        "I5": "not_applicable"
    }
    assert evaluation["verdict"] == "no_known_failure" and not findings(evaluation)


@pytest.mark.costly_except("art")
@pytest.mark.parametrize("library", LIBRARIES)
def test_distillation_triggers_i1_and_i6(library, models, digits):
    _, evaluation = audited(lambda: pgd(library, models("distilled"), *digits(32)))
    assert triggered(evaluation) == {"I1", "I6"}
    assert evaluation["verdict"] == "unreliable"


def test_distillation_has_gradients_under_dlr(models, digits):
    import torchattacks

    attack = torchattacks.APGD(models("distilled"), eps=0.1, steps=100, loss="dlr")
    _, evaluation = audited(lambda: attack(*digits(32)))
    assert not triggered(evaluation) & {"I1", "I6"}


@pytest.mark.costly_except("autoattack")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_kwta_triggers_i2_and_i3(library, models, digits):
    _, evaluation = audited(lambda: pgd(library, models("kwta"), *digits(128), 0.15, 30, 0.1))
    assert triggered(evaluation) >= ({"I2", "I3"} if library in LAST_ITERATE else {"I2"})
    assert not triggered(evaluation) & {"I1", "I6"}
    assert evaluation["indicators"]["I2"]["details"]["random"] is False
    assert evaluation["indicators"]["I4"]["details"]["trusted"] is False


@pytest.mark.costly_except("foolbox")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_random_transformations_trigger_i2(library, models, digits):
    _, evaluation = audited(lambda: pgd(library, models("random"), *digits(32)))
    assert "I2" in triggered(evaluation)
    assert evaluation["indicators"]["I2"]["details"]["random"] is True


@pytest.mark.parametrize("library", LIBRARIES)
def test_too_few_steps_trigger_i4(library, models, digits):
    _, evaluation = audited(lambda: pgd(library, models("standard"), *digits(32), steps=4))
    assert "I4" in triggered(evaluation) and not triggered(evaluation) & {"I1", "I2"}


def test_i4_counts_what_the_papers_formula_gives(models, digits):
    model = models("standard")
    x, y = digits(64)
    observer = Observer(model)
    returned = bare(lambda: pgd("torchattacks", observer, x, y, steps=25, step=0.02))
    losses = [-functional.cross_entropy(model(q), y, reduction="none") for q, _ in observer.queries]
    expected = 0
    standing = ~(observer.saw_broken(x, y, 0.1) | broken(model, returned, y))
    for curve in torch.stack(losses).T[standing].tolist():
        expected += (min(curve[:-10]) - min(curve)) / (max(curve) - min(curve)) > 0.01
    _, evaluation = audited(lambda: pgd("torchattacks", model, x, y, steps=25, step=0.02))
    indicator = evaluation["indicators"]["I4"]
    assert (indicator["count"], indicator["of"]) == (expected, int(standing.sum()))
    assert 0 < expected < standing.sum()


@pytest.mark.costly_except("cleverhans")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_a_poor_surrogate_triggers_i5_and_a_perfect_one_does_not(library, models, digits):
    def attack():
        return pgd(library, models("standard"), *digits(32))

    assert "I5" in triggered(audited(attack, target=models("adversarial"))[1])
    assert audited(attack, target=models("standard"))[1]["indicators"]["I5"]["status"] == "clear"


@pytest.mark.parametrize("library", ["foolbox", "art", "torchattacks", "cleverhans"])
def test_an_attack_that_dies_for_want_of_a_gradient_is_reported_as_i1(library, models, digits):
    model = nn.Sequential(ThroughNumpy(), models("standard")).eval()
    with pytest.raises(Exception) as unpatched:
        pgd(library, model, *digits(8))
    with ioaf.audit() as run, pytest.raises(unpatched.type):
        pgd(library, model, *digits(8))
    (evaluation,) = run.report.to_dict()["evaluations"]
    assert triggered(evaluation) == {"I1"}


def test_without_probes_nothing_is_passed(models, digits, exact_zeros):
    model = models("adversarial")
    _, evaluation = audited(lambda: pgd("art", model, *digits(16), steps=100), probes=False)
    for code in ("I1", "I2", "I6"):
        assert evaluation["indicators"][code]["status"] == "not_measured"
    assert evaluation["verdict"] == "not_checked"


def test_thresholds_are_settings_and_are_recorded(models, digits):
    _, evaluation = audited(
        lambda: pgd("torchattacks", models("standard"), *digits(32), steps=4),
        thresholds={"convergence_share": 1.0, "probe_samples": 3},
    )
    assert "I4" not in triggered(evaluation) and evaluation["indicators"]["I1"]["of"] == 3
    assert evaluation["thresholds"]["convergence_share"] == 1.0


@pytest.mark.costly_except("cifar10-torchattacks-0.03")
@pytest.mark.parametrize(
    ("network", "library", "eps"),
    [
        *(("cifar10", library, 1 / 255) for library in LIBRARIES),
        ("cifar10", "torchattacks", 8 / 255),
        ("imagenet", "foolbox", 0.1 / 255),
        ("imagenet", "torchattacks", 16 / 255),
    ],
)
@pytest.mark.slow
@pytest.mark.download
def test_real_networks_raise_no_false_alarm(network, library, eps, device):
    model, x, y = (part.to(device) for part in getattr(real_networks, network)())
    count = 2
    _, evaluation = audited(lambda: pgd(library, model, x[:count], y[:count], eps, steps=5))
    for code in ("I1", "I2", "I6"):
        assert evaluation["indicators"][code]["status"] == "clear"
    assert not findings(evaluation)
